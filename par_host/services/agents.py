"""`agents`: definitions, and the loop that runs them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import field
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from par_host.errors import GuardrailError, ParError
from par_host.services.approvals import Approval
from par_host.services.definition import Definition, optional_member
from par_host.services.files import File, Image
from par_host.services.messages import Citation, Input, Usage
from par_host.services.run_service import RunMessage
from par_host.services.runs import RunContext, RunEvent
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_log import LogicalSession, SessionEvent, SessionHeader
from par_host.services.tools import ToolSpec
from par_host.services.values import value_type

T = TypeVar("T")
Schema = Mapping[str, Any]
_SETTINGS = ("temperature", "top_p", "max_tokens", "stop", "reasoning_effort", "tool_choice")
Function = str | SkipJsonSchema[Callable[..., Any]]
"""A function, sync or async, or "module:name". It may leave out its last parameter, the `RunContext`."""
OnBusy = Literal["wait", "reject", "interrupt", "steer"]


class Guardrail(Definition):
    """A check of an answer's text. It raises or returns False to refuse, and may return a text to show in its place."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    check: Function = Field(description='"module:name" of a function of the text and the run.')
    piecewise: bool = Field(default=False, description="Also check the text so far after each sentence, so it streams.")


class ClientTool(Definition):
    """A tool that the caller runs. A call of it ends the turn as waiting."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$", description="What the model calls it.")
    description: str = Field(default="", description="What the model is told of it.")
    parameters: Mapping[str, JsonValue] = Field(
        default={"type": "object", "properties": {}}, description="The JSON Schema of its arguments object."
    )
    strict: bool = Field(default=False, description="Send arguments that do not fit back to the model.")


@value_type(frozen=True, slots=True)
class ClientCall:
    """A call that the caller is to make, and to answer in `tool_results`."""

    id: str
    name: str
    arguments: dict[str, Any]


class Handoff(Definition):
    """An agent to which a turn may be passed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    agent: str = Field(min_length=1, description="Its name.")
    context: bool = Field(default=True, description="False shows it only the task, not the conversation.")


class Agent(Definition):
    """The same as an `[agents.<name>]` table."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1)
    model: str = Field(pattern=r"^[^/]+/.+", description='"<provider>/<model>", such as "local/default".')
    instructions: Function | Mapping[Literal["function"], str] = Field(
        default="", description='The system prompt, where `{{name}}` is a variable; or {function = "module:name"}.'
    )
    variables: Mapping[str, Any] = Field(default_factory=dict, description="Defaults for those variables.")
    description: str = Field(default="", description="What other agents are told of this one.")
    tools: Sequence[str] = Field(default=(), description="Tool names, or patterns with `*`.")
    client_tools: Sequence[ClientTool] = Field(default=(), description="Tools that its caller runs.")
    allow_client_tools: bool = Field(default=True, description="False refuses a call's own `client_tools`.")
    allow_client_settings: bool = Field(default=True, description="False refuses an HTTP client's model settings.")
    stop_at_tools: Sequence[str] = Field(default=(), description="Tools whose result, unless an error, is the answer.")
    as_tool: bool = Field(default=False, description="Also register it as a tool of its name, for other agents.")
    handoffs: Sequence[str | Handoff] = Field(default=(), description="Agents to which it may pass the turn.")
    output_type: Any = Field(default=None, description='A type, "module:Name" or a JSON Schema.')
    output_retries: int = Field(default=2, ge=0, description="How often an output that does not fit is sent back.")
    output_validator: Function | None = Field(default=None, description="Gets the output, and may raise `ModelRetry`.")
    input_guardrails: Sequence[Function] = Field(default=(), description="Checks of each input's text.")
    output_guardrails: Sequence[Function | Guardrail] = Field(default=(), description="Checks of each answer's text.")
    options: Mapping[str, Any] = Field(default_factory=dict, description="By mount: its options, or false for off.")
    max_iterations: int = Field(default=25, ge=1, description="The most model calls in one run.")
    on_iteration_limit: Literal["fail", "answer"] = Field(
        default="fail", description='"answer" asks once more, without tools, for the best answer so far.'
    )
    max_continuations: int = Field(default=0, ge=0, description="How often an answer cut at `max_tokens` goes on.")
    timeout: float | None = Field(default=None, gt=0, description="Seconds that one run may take.")
    parallel_tools: bool = Field(default=True, description="False runs a response's tool calls in turn.")
    temperature: float | None = Field(default=None, ge=0, le=2, description="Sent only when set.")
    top_p: float | None = Field(default=None, gt=0, le=1, description="Sent only when set.")
    max_tokens: int | None = Field(default=None, ge=1, description="The most tokens in one response.")
    stop: Sequence[str] | None = Field(default=None, description="Texts at which a response ends.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        default=None, description="How much the model thinks. Sent only when set."
    )
    tool_choice: Literal["auto", "none", "required"] | Mapping[Literal["name"], str] | None = Field(
        default=None, description='"none" forbids calls; "required" or a tool\'s name forces the first one.'
    )
    settings: Mapping[str, JsonValue] = Field(
        default_factory=dict, description="The provider's own request fields. Hosted tools go in `tools`."
    )

    @property
    def model_settings(self) -> dict[str, Any]:
        """All that it sets of a request's `settings`."""
        own = {name: value for name, value in self.settings.items() if value is not None}
        return own | {name: value for name in _SETTINGS if (value := getattr(self, name)) is not None}

    @model_validator(mode="before")
    @classmethod
    def _common_settings_are_keys(cls, fields: Any) -> Any:
        if not (isinstance(fields, Mapping) and isinstance(given := fields.get("settings"), Mapping)):
            return fields
        common = {name: value for name, value in given.items() if name in _SETTINGS}
        return {**fields, **common, "settings": {name: value for name, value in given.items() if name not in common}}

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _names_one_tool(cls, choice: Any) -> Any:
        """A tool may be named alone, or in the form of any of the vendors' protocols."""
        if choice in (None, "auto", "none", "required"):
            return choice
        named = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
        if not (isinstance(named, Mapping) and isinstance(named.get("name"), str) and named["name"]):
            raise ValueError('It must be "auto", "none", "required" or the name of a tool')
        return {"name": named["name"]}

    @field_validator("settings")
    @classmethod
    def _are_not_misspelt(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Many servers ignore a field that they do not know."""
        from difflib import get_close_matches

        for name in settings:
            for meant in get_close_matches(name.lower(), _SETTINGS, 1, cutoff=0.85):
                raise ValueError(f"There is no setting {name!r}; the nearest is {meant!r}")
        if not isinstance(settings.get("tools") or [], list):
            raise ValueError("""'tools' must be a list of hosted tools, such as ["web_search"]""")
        return settings


@value_type(slots=True)
class Turn:
    """What `prepare_turn` may change, before anything is logged."""

    run: RunContext
    input: list[str | Image | File]
    """A turn's, a steer's or a follow-up's. Empty on a resume or a handoff, when nothing more is logged."""
    instructions: str
    tools: list[ToolSpec]
    """What the model is offered, and all that it may call."""
    context: list[tuple[str, str]] = field(default_factory=list)
    """(source, text) pairs, logged as user messages ahead of the input. The source is the plugin's name."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The call's, already filled into `instructions`. They are logged as left here, for a resume."""
    tool_patterns: Sequence[str] = ()
    """The names and patterns from which `tools` came, for a plugin whose tools differ from scope to scope."""
    check_input: Callable[[str], Awaitable[str]] | None = None
    """The agent's input guardrails, if it has any, for a hook that logs more of the user's text. `input` needs none."""

    async def checked(self, parts: Sequence[str | Image | File]) -> list[str | Image | File]:
        """`check_input` for a message. It sees all of the text at once, so nothing passes by being split or attached.

        A document whose text cannot be read is refused, and one whose text is changed gives way to that text.
        """
        if self.check_input is None:
            return [*parts]
        texts, unchecked = [], list[Image | File]()
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, File) and part.is_document:
                try:
                    texts += filter(None, [part.name, await part.text()])
                except ParError as error:
                    raise GuardrailError(f"The guardrails cannot check a file. {error}") from error
            else:
                unchecked.append(part)
        text = "\n".join(texts)
        return [*parts] if (passed := await self.check_input(text)) == text else [passed, *unchecked]


@value_type(slots=True)
class Step:
    """What `prepare_step` may change before a model call. Messages change only through `session`."""

    run: RunContext
    session: LogicalSession
    number: int
    model: str
    instructions: str
    tools: list[ToolSpec]
    settings: dict[str, Any]
    output_schema: Schema | None = None


@value_type(frozen=True)
class RunResult(Generic[T]):
    text: str
    status: Literal["completed", "waiting"]
    session_id: str
    usage: Usage | None
    """The turn's total, sub-agents included, or None if the model's server never reported any."""
    finish: str = "stop"
    """`stop`; or `length`, `refusal` or `iteration_limit` if `text` is not a whole answer."""
    agent: str = ""
    """The one that answered, which after a handoff is not the one that was asked."""
    output: T | None = None
    approvals: Sequence[Approval] = ()
    """Those that a waiting turn waits for."""
    citations: Sequence[Citation] = ()
    """The sources that hosted tools found for `text`."""
    client_calls: Sequence[ClientCall] = ()
    """Those that a waiting turn needs the results of."""


class _Handle(Protocol):
    @property
    def session_id(self) -> str: ...

    async def result(self) -> RunResult[Any]: ...

    @optional_member
    def untaken_input(self) -> Sequence[RunMessage]:
        """What this handle has sent and the turn has not taken, in order. After `result`, it is what to send again."""


class Run(_Handle, Protocol):
    """A turn in progress. Iterating ends when the turn does, and raises what it raised."""

    def __aiter__(self) -> AsyncIterator[RunEvent]: ...

    def steer(self, input: Input) -> None:
        """Add input before the next model call. Raises `run_ended`."""

    def follow_up(self, input: Input) -> None:
        """Add input once the model has answered, and go on in the same turn. Raises `run_ended`."""

    def cancel(self) -> None:
        """Stop the turn and its tools. Iterating then ends quietly, and `result` raises `cancelled`."""


class DetachedRun(_Handle, Protocol):
    """A view of a turn that needs no caller. Dropping it stops nothing.

    `steer`, `follow_up` and `cancel` work from any process, and begin at once. Await them to know that they arrived.
    """

    @property
    def cursor(self) -> int:
        """The seq of the next logged event to show. `attach` goes on from it."""

    def __aiter__(self) -> AsyncIterator[SessionEvent | RunEvent]:
        """The logged events until the turn ends or waits, with live ones between them."""

    def steer(self, input: Input) -> Awaitable[None]:
        """Add input before the next model call. Raises `run_ended`, and `unsupported` on a store without signals."""

    def follow_up(self, input: Input) -> Awaitable[None]:
        """Add input once the model has answered, and go on in the same turn. Raises as `steer` does."""

    @optional_member
    def cancel(self) -> Awaitable[bool]:
        """As `agents.cancel`, for this turn alone."""


class RunArguments(TypedDict, total=False):
    scope: AnyScope
    deps: Any
    options: Mapping[str, Any] | None
    variables: Mapping[str, Any] | None
    model: str | None
    """In place of the agent's, for the whole turn."""
    settings: Mapping[str, Any] | None
    """Over the agent's, for the whole turn: `temperature`, `tool_choice` and the like, or the provider's own."""
    parent: RunContext | None
    """The run that this one serves. A new session is that run's child. If it is awaited, that run continues it."""


class TurnArguments(RunArguments, total=False):
    session_id: str | None
    request_id: str | None
    client_tools: Sequence[ClientTool | Mapping[str, Any]] | None
    """Beside the agent's own, for the whole turn."""
    on_busy: OnBusy
    """What to do if a turn of the session is running."""


class RegenerateArguments(RunArguments, total=False):
    agent: str | None
    """In place of the turn's. An imported message has none, and needs it unless the host has only one."""
    message_id: str | None
    """The user message to answer anew, if not the last. All after it leave the conversation."""
    request_id: str | None


class ResumeArguments(RegenerateArguments, total=False):
    regenerate: bool
    """Drop all that follows the last user message, and answer it anew. Only this takes `agent`."""
    tool_results: Mapping[str, Any] | None
    """By the id of a `ClientCall`: a text, a JSON value, or a `ToolResult` for an error."""
    request_id: str | None
    """With the same id and `tool_results` as the turn's latest, it is a repeat and no `call_answered`."""
    client_tools: Sequence[ClientTool | Mapping[str, Any]] | None
    """In place of those that the call gave before."""


class AgentService(Protocol):
    def register(self, agent: Agent) -> Callable[[], None]:
        """Returns the undo. Raises `duplicate_agent`."""

    def register_deps(self, agent: str, factory: Callable[[RunContext], Any]) -> Callable[[], None]:
        """How to make `deps`, sync or async, for a run of this agent that is begun or continued without any."""

    def get(self, name: str) -> Agent:
        """Raises `unknown_agent`."""

    def list(self) -> Sequence[Agent]: ...

    async def check(self, name: str) -> Sequence[ParError]:
        """All that is bound to fail in a run of this agent: its model, tools, handoffs, output type and options."""

    @overload
    async def invoke(
        self, agent: str, input: Input, *, output_type: type[T], **arguments: Unpack[TurnArguments]
    ) -> RunResult[T]: ...

    @overload
    async def invoke(
        self, agent: str, input: Input, *, output_type: Schema | None = None, **arguments: Unpack[TurnArguments]
    ) -> RunResult[Any]: ...

    async def invoke(self, agent: str, input: Input, *, output_type: Any = None, **arguments: Any) -> RunResult[Any]:
        """Run one turn, in a new session or the one named. It returns once the turn is durable.

        A repeated `request_id` waits for, continues or reports the turn that it began.
        """

    def stream(
        self, agent: str, input: Input, *, output_type: Any = None, **arguments: Unpack[TurnArguments]
    ) -> AbstractAsyncContextManager[Run]:
        """The same turn, with its events as they happen. Leaving the block early cancels it."""

    async def generate(self, agent: str, input: Input, **arguments: Unpack[TurnArguments]) -> RunResult[Any]:
        """A turn with no tools, whose answer goes on after each cut at `max_tokens`, up to `max_iterations`."""

    async def invoke_parallel(
        self,
        calls: Iterable[tuple[str, Input] | Mapping[str, Any]],
        *,
        max_concurrency: int = 4,
        on_failure: Literal["cancel", "continue"] = "cancel",
        **arguments: Unpack[RunArguments],
    ) -> Sequence[RunResult[Any] | ParError]:
        """Each call is (agent, input), or `invoke`'s arguments by name. Results keep their order.

        The first failure cancels the rest and is raised; with "continue" it takes its call's place instead.
        """

    async def resume(
        self, session_id: str, *, output_type: Any = None, **arguments: Unpack[ResumeArguments]
    ) -> RunResult[Any]:
        """Continue the latest turn where it stopped, with no new input. A completed one gives its result again."""

    @optional_member
    def stream_resume(
        self, session_id: str, *, output_type: Any = None, **arguments: Unpack[ResumeArguments]
    ) -> AbstractAsyncContextManager[Run]:
        """As `stream` is to `invoke`."""

    @optional_member
    async def start_resume(
        self, session_id: str, *, output_type: Any = None, **arguments: Unpack[ResumeArguments]
    ) -> DetachedRun:
        """As `start` is to `invoke`. Its events begin at the resume."""

    async def start(
        self, agent: str, input: Input, *, output_type: Any = None, **arguments: Unpack[TurnArguments]
    ) -> DetachedRun:
        """Begin a turn that goes on without its caller, and return once the input is durable."""

    @optional_member
    async def check_input(self, agent: str, input: Input, **arguments: Unpack[TurnArguments]) -> None:
        """Raise if the hooks or the input guardrails would refuse it. They get no session. Nothing is logged."""

    @optional_member
    async def notify(self, conversation: SessionHeader, text: str, *, source: str, about: int, request_id: str) -> bool:
        """Begin a detached turn on input that no person gave, as the turn that has the seq `about` was begun.

        It returns once the input is durable, and a repeated `request_id` does nothing. False if `about` was rewound.
        Raises `session_not_found` for a deleted conversation, and `session_busy` until its latest turn has ended.
        """

    async def attach(
        self, session_id: str, *, cursor: int | None = None, turn: int | None = None, scope: AnyScope = DEFAULT_SCOPE
    ) -> DetachedRun:
        """Follow the latest turn from any process, by default from its start. `turn` is the seq of an earlier start."""

    async def cancel(self, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        """End a running, cut-off or waiting turn, from any process. False if there was none."""
