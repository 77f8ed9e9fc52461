"""`providers`: models, found by "<provider>/<model>"."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from par_host.services.messages import Message, Usage
from par_host.services.runs import RunContext, RunEvent, ignore
from par_host.services.tools import ToolSpec


@dataclass
class ModelRequest:
    """One model call. `call_next` hands on a copy, so a wrapper may assign to its own request."""

    model: str
    """"<provider>/<model>"."""
    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of `temperature`, `top_p`, `max_tokens` and `stop` that are set."""
    stream: bool = False
    """Whether anyone wants deltas."""
    emit: Callable[[RunEvent], None] = field(default=ignore, repr=False)
    """Takes each delta. It never blocks and never raises."""
    run: RunContext = field(default_factory=RunContext)
    output_schema: Mapping[str, Any] | None = None
    """A JSON Schema that the final text should obey; tool calls stay possible. The caller still validates."""
    deadline: float | None = None
    """When, on the event loop's clock, a wrapper will cancel the attempt. That then counts as a timeout."""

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


@dataclass(frozen=True, slots=True)
class ModelResponse:
    """A whole answer. A stream that broke off is an error, never a response."""

    message: Message
    finish: Literal["stop", "tool_calls", "length", "refusal"] = "stop"
    """The tool calls of a response that ended in `length` or `refusal` are never run."""
    usage: Usage | None = None
    """None if the server did not say."""
    model: str = ""
    """The "<provider>/<model>" that answered. The registry sets it, and `message.provider`."""


class ModelProvider(Protocol):
    """What a `[providers.<name>]` plugin yields.

    It may also define `async check(model_name)`, which raises a `ParError` if a call is bound to fail, as for a
    missing key. `par check` calls that; it uses no network.
    """

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt. If `request.stream`, pass text and reasoning to `request.emit` as they come.

        Fail with a `ParError` that is `retryable` only if the same request could succeed later.
        """


class EmbeddingProvider(Protocol):
    """What a `[providers.<name>]` plugin may yield in place of a `ModelProvider`, or as well."""

    async def embed(self, model_name: str, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """Make one attempt: a vector for each text, in order. Long computing belongs off the event loop."""


class ProviderService(Protocol):
    def register(self, name: str, provider: ModelProvider | EmbeddingProvider) -> Callable[[], None]:
        """Serve the models "<name>/...". Returns the undo."""

    async def check(self, model: str) -> None:
        """Raise a `ParError` if a call to this model is bound to fail."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Call a model through the `wrap_model_call` hooks, and give each of its tool calls a fresh id."""

    async def embed(self, model: str, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """A vector for each text, in order and all of one length, asked for in batches.

        Raises `embedding_unsupported` for a provider that has no `embed`.
        """
