"""One call of `invoke`, `stream`, `start` or `resume`, and how its arguments combine with the agent's."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from par_host import (
    DEFAULT_SCOPE,
    ActiveRun,
    Agent,
    AnyScope,
    Context,
    File,
    Image,
    Input,
    LogicalSession,
    ParError,
    RunContext,
    RunEvent,
    RunMessage,
    RunResult,
    SessionHeader,
    ToolResult,
)
from par_providers.react.names import tool_name, transfer_name

Parts = list[str | Image | File]


@dataclass(frozen=True)
class Notice:
    """What `notify` adds to a call."""

    conversation: SessionHeader
    source: str
    about: int


@dataclass(eq=False)
class TurnRequest:
    """This holds one call's arguments, input queue and listener."""

    session_id: str
    scope: AnyScope = DEFAULT_SCOPE
    deps: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)
    output_type: Any = None
    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """These are laid over each agent's. None takes one of those away."""
    parent: RunContext | None = None
    agent: str | None = None
    """None for a resume, and for a regeneration, which find their input in the log."""
    input: Parts = field(default_factory=list)
    request_id: str | None = None
    client_tools: Sequence[Mapping[str, Any]] = ()
    other_tools: object = None
    """For a resume: client tools in place of the turn's, not yet checked."""
    tool_results: Mapping[str, ToolResult] = field(default_factory=dict)
    notice: Notice | None = None
    regenerate: bool = False
    other_agent: str | None = None
    """The one that is to regenerate the answer, if not the turn's own."""
    message_id: str | None = None
    """The user message whose answer is regenerated, if not the last."""
    on_busy: str = "wait"
    generate: bool = False
    stream: bool = False
    listener: Callable[[RunEvent], None] | None = None
    messages: deque[RunMessage] = field(default_factory=deque)
    dropped: list[str] = field(default_factory=list)
    """The kind of each message that the turn ended without."""
    untaken: dict[str, RunMessage] = field(default_factory=dict)
    """By id, what the caller has sent through its handle and the log is not known to have."""
    forward: Callable[[RunMessage], object] | None = None
    """Where messages go while the call steers another caller's turn."""
    ended: bool = False
    """Whether it takes no more input."""
    active: ActiveRun | None = None
    turn_start: int | None = None
    resumed_at: int | None = None
    begun: asyncio.Event | None = None
    """For `start`, this is set once the input is durable."""
    task: "asyncio.Task[RunResult[Any]]" = field(init=False)

    def emit(self, event: RunEvent) -> None:
        if self.active:
            self.active.emit(event)
        if self.listener:
            self.listener(event)

    def send(self, kind: Literal["steer", "follow_up"], input: Input) -> None:
        if self.ended or self.task.done():
            raise run_ended()
        (self.forward or self.messages.append)(message := RunMessage(kind, parts_of(input)))
        self.untaken[message.id] = message

    def earliest(self, kind: str) -> RunMessage | None:
        return next((message for message in self.messages if message.kind == kind), None)

    def end(self) -> None:
        self.ended = True
        if self.active:
            self.active.messages = None

    async def outcome(self, *, shielded: bool = False) -> RunResult[Any]:
        """The caller's own cancellation passes as it is. The run's alone is an error, not a cancelled caller."""
        caller = asyncio.current_task()
        assert caller
        before = caller.cancelling()
        try:
            return await (asyncio.shield(self.task) if shielded else self.task)
        except asyncio.CancelledError:
            if caller.cancelling() > before:
                raise
            cancelled = ParError("The run was cancelled.", category="cancelled", remedy="`resume` continues it.")
            raise self.reporting(cancelled) from None
        except ParError as error:
            self.reporting(error)
            raise

    def reporting(self, error: ParError) -> ParError:
        return with_dropped(error, self.dropped or [message.kind for message in self.untaken.values()])


def with_dropped(error: ParError, kinds: Sequence[str]) -> ParError:
    if kinds:
        error.details = {**error.details, "dropped_input": [*kinds]}
    return error


def input_dropped() -> ParError:
    return ParError("The turn stopped before it took this input.", code="input_dropped", remedy="Send it again.")


def run_ended() -> ParError:
    return ParError("The run has ended.", code="run_ended", remedy="Send the input as a new turn.")


def parts_of(input: Input) -> Parts:
    parts: list[Any] = list(input) if isinstance(input, Sequence) and not isinstance(input, str | bytes) else [input]
    for part in parts:
        if not isinstance(part, str | Image | File):
            raise ParError(
                f"Input cannot be a {type(part).__name__}.",
                remedy="Give a string, or a list of strings, Images and Files.",
            )
    if not any(not isinstance(part, str) or part.strip() for part in parts):
        raise ParError("The input is empty.", code="empty_input", remedy="Say something, or use `resume`.")
    if len(parts) > 1 or not isinstance(parts[0], str):
        check_sizes(parts)
    return parts


def check_sizes(parts: Sequence[object]) -> None:
    """What a session would refuse is refused before anything is logged."""
    sizes = [p.size if isinstance(p, File) else len(p.url) * 3 // 4 for p in parts if isinstance(p, Image | File)]
    if max(sizes, default=0) > File.MAX_BYTES or sum(sizes) > 3 * File.MAX_BYTES:
        limit = File.MAX_BYTES // 2**20
        cause = f"The attachments are over the limit of {limit} MB each, or {3 * limit} MB in one message."
        raise ParError(cause, code="file_too_large", remedy="Send fewer or smaller ones.")


async def load_files(ctx: Context, parts: Parts, session_id: str, scope: str) -> None:
    """Each is from a message of another session, or from an event of this one."""
    for at, part in enumerate(parts):
        if isinstance(part, File) and not part.is_loaded:
            try:
                await part.read()
            except ParError as error:
                if error.code != "file_not_found":
                    raise
                read = partial(ctx.sessions.read_file, session_id, scope=scope)
                parts[at] = file = File.from_part(part.to_part(), read)
                await file.read()


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Options, laid over each other mount by mount."""
    both = {**base, **over}
    for name in base.keys() & over.keys():
        if isinstance(base[name], Mapping) and isinstance(over[name], Mapping):
            both[name] = {**base[name], **over[name]}
    return both


def checked_settings(model: str | None, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """A call's settings as they are logged. They follow the rules of an agent's keys."""
    try:
        agent = Agent(name="any", model="any/model" if model is None else model, settings=settings or {})
    except ParError as error:
        cause = error.message.replace("This Agent", "This call")
        raise ParError(cause, code="invalid_settings", remedy="Correct these values.") from None
    return dict.fromkeys(settings or ()) | agent.model_settings


def step_settings(agent: Agent, given: Mapping[str, Any], session: LogicalSession) -> dict[str, Any]:
    """The call's settings over the agent's. A forced call holds for one step only, or the model could never answer."""
    settings = agent.model_settings
    if given:
        settings = {name: value for name, value in {**settings, **given}.items() if value is not None}
    if settings.get("tool_choice", "auto") not in ("auto", "none"):
        assert session.turn
        if session.turn.steps if "tool_choice" in given else _has_spoken(agent, session):
            del settings["tool_choice"]
        elif isinstance(choice := settings["tool_choice"], Mapping):
            settings["tool_choice"] = {"name": tool_name(choice["name"])}
    return settings


def _has_spoken(agent: Agent, session: LogicalSession) -> bool:
    """Whether the agent has replied since the latest input, or since it was handed the turn."""
    for message in reversed(session.surface.messages):
        if message.role == "assistant":
            return all(tool_name(call.name) != transfer_name(agent.name) for call in message.tool_calls)
        if message.role == "user" and message.source is None:
            break
    return False
