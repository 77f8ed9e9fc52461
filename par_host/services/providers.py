"""`providers`: models, found by "<provider>/<model>"."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeAlias

from par_host.services.definition import optional_member
from par_host.services.messages import Message, Usage
from par_host.services.runs import RunContext, RunEvent, ignore
from par_host.services.tools import ToolSpec
from par_host.services.values import value_type


@value_type()
class ModelRequest:
    """One model call. `call_next` hands on a copy, so a wrapper may assign to its own request."""

    model: str
    """"<provider>/<model>"."""
    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that are set of `temperature`, `top_p`, `max_tokens`, `stop`, `reasoning_effort` and `tool_choice`, and
    any of the provider's own. A provider that cannot honour one raises `unsupported_setting`."""
    stream: bool = False
    """Whether anyone wants deltas."""
    emit: Callable[[RunEvent], None] = field(default=ignore, repr=False)
    """Takes each delta. It never blocks and never raises."""
    run: RunContext = field(default_factory=RunContext)
    output_schema: Mapping[str, Any] | None = None
    """A JSON Schema that the final text should obey; tool calls stay possible. The caller still validates."""
    deadline: float | None = None
    """When, on the event loop's clock, a wrapper will cancel the attempt. That then counts as a timeout."""
    withheld_tools: Sequence[ToolSpec] = ()
    """The agent's tools, when it may call none. A provider may declare and forbid them, to keep its prompt stable."""
    logged: bool = False
    """Whether the caller logs the answer's usage in the run's turn. If not, the service does, as `turn/usage`."""
    id: str = ""
    """The service sets it for each call."""

    def call_id(self, position: int) -> str:
        """The id that the response's tool call at this position will get, for a `ToolCallDelta`."""
        return f"{self.id[:-4]}{position % 0x10000:04x}"

    @property
    def has_media(self) -> bool:
        """Whether a message holds an image or a file."""
        return any(map(attrgetter("_has_media"), self.messages))

    @property
    def forbids_calls(self) -> bool:
        """Whether the model must call no tool, not even a hosted one."""
        return self.settings.get("tool_choice") == "none" or (bool(self.withheld_tools) and not self.tools)

    @property
    def forces_call(self) -> bool:
        """Whether `tool_choice` is "required", or {"name": ...} for one tool."""
        choice = self.settings.get("tool_choice")
        return choice == "required" or (isinstance(choice, Mapping) and "name" in choice)

    def with_schema_in_instructions(self) -> "ModelRequest":
        """The same request for a server that cannot enforce its `output_schema`."""
        if self.output_schema is None:
            return self
        schema = json.dumps(self.output_schema, ensure_ascii=False, separators=(",", ":"), default=dict)
        wish = f"Your final answer must be only JSON that obeys this schema:\n{schema}"
        return replace(self, instructions="\n\n".join(filter(None, [self.instructions, wish])), output_schema=None)

    @property
    def provider(self) -> str:
        return self.model.partition("/")[0]

    @property
    def model_name(self) -> str:
        """The model as its provider knows it."""
        return self.model.partition("/")[2]

    def __copy__(self) -> "ModelRequest":
        twin = object.__new__(type(self))  # several times faster than the generic copy, and made once per wrapper
        twin.__dict__.update(self.__dict__)
        return twin


@value_type(frozen=True, slots=True)
class ModelResponse:
    """A whole answer. A stream that broke off is an error, never a response."""

    message: Message
    finish: Literal["stop", "tool_calls", "length", "refusal"] = "stop"
    """The tool calls of a response that ended in `length` or `refusal` are never run."""
    usage: Usage | None = None
    """None if the server did not say."""
    model: str = ""
    """The "<provider>/<model>" that answered. The registry sets it, and `message.provider`."""


@value_type()
class EmbeddingRequest:
    """One batch of texts on its way through `wrap_embedding_call`. A wrapper may assign to `texts`."""

    model: str
    texts: Sequence[str]
    run: RunContext = field(default_factory=RunContext)
    is_local: bool = False
    """Whether the provider says, by an attribute of this name, that the texts stay on this machine."""


class Embeddings(list[Sequence[float]]):
    """A vector for each text, and what they took. `usage` is None if the server did not say."""

    def __init__(self, vectors: Iterable[Sequence[float]], usage: Usage | None = None) -> None:
        super().__init__(vectors)
        self.usage = usage


PriceOf: TypeAlias = Callable[[str, Usage, RunContext], float | None]


class ModelProvider(Protocol):
    """What a `[providers.<name>]` plugin yields.

    It may also define `async check(model_name)` and `async check_request(request)`, which raise a `ParError` if a
    call is bound to fail, as for a missing key or too many tools. `par check` calls them; they use no network.
    With `with_api_key(key)`, which gives the same provider with that key, it serves `register_credentials`.
    With `takes(request, role, media_type)` it says what a "user" or "tool" message may hold, "image/*" being any
    `Image`. Without, it gets only the user's images: a tool's follow in a user message, and documents come as text.
    An attribute `price_list` names its vendor's id in `genai-prices`, or is "free".
    """

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt. If `request.stream`, pass text and reasoning to `request.emit` as they come.

        Fail with a `ParError` that is `retryable` only if the same request could succeed later. If the server
        refused an "image", a "text", the "state" of a message or the output "schema", say so in `details["refused"]`.
        """


class EmbeddingProvider(Protocol):
    """What a `[providers.<name>]` plugin may yield in place of a `ModelProvider`, or as well."""

    async def embed(self, model_name: str, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """Make one attempt: a vector for each text, in order. Long computing belongs off the event loop.

        Return `Embeddings` to report their usage.
        """


class ProviderService(Protocol):
    def register(self, name: str, provider: ModelProvider | EmbeddingProvider) -> Callable[[], None]:
        """Serve the models "<name>/...". Returns the undo."""

    async def check(self, model: str) -> None:
        """Raise a `ParError` if a call to this model is bound to fail."""

    @optional_member
    async def check_request(self, request: ModelRequest) -> None:
        """Raise a `ParError` if the provider is bound to refuse this request's tools or settings."""

    @optional_member
    def register_credentials(
        self, name: str, key_of: Callable[[RunContext], str | Awaitable[str]]
    ) -> Callable[[], None]:
        """Have `key_of(run)`, sync or async, give the API key for each call of this provider. Returns the undo.

        The key is never stored. If there is none, the call fails: it does not fall back on the provider's own key.
        """

    @optional_member
    def register_prices(self, price_of: PriceOf) -> Callable[[], None]:
        """Have `price_of(model, usage, run)` give a call's cost, or None to leave it to others. Returns the undo."""

    @optional_member
    async def cost(self, model: str, usage: Usage, *, run: RunContext | None = None) -> float | None:
        """Of one call: by the registered prices, else by the vendor's list. None if neither has the model."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Call a model through the `wrap_model_call` hooks, and give each of its tool calls a fresh id.

        What it spends counts in the turn of `request.run`, and in each turn above that one.
        """

    async def embed(
        self, model: str, texts: Sequence[str], *, run: RunContext | None = None
    ) -> Sequence[Sequence[float]]:
        """A vector for each text, in order and all of one length, asked for in batches, on behalf of `run`.

        Raises `embedding_unsupported` for a provider that has no `embed`.
        """
