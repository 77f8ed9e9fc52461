"""`events`: live notifications within this process. What must last goes in a session."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import ConfigDict, Field

from par_host.services.definition import Definition
from par_host.services.messages import Usage
from par_host.services.runs import RunContext, new_id
from par_host.services.session_log import now_ms
from par_host.services.values import value_type


class Event(Definition):
    """Subclass it, with a namespaced `type`, to publish your own."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    type: ClassVar[str] = "event"
    id: str = Field(default_factory=lambda: new_id("evt"))
    """The same at every delivery, so that a subscriber can tell a repeat."""
    time: int = Field(default_factory=now_ms)
    """Milliseconds since 1970, as in a session's log."""
    session_id: str | None = None
    run_id: str | None = None
    agent: str | None = None
    scope: str | None = None

    @classmethod
    def of(cls, run: RunContext, **fields: Any) -> Self:
        return cls(session_id=run.session_id, run_id=run.id, agent=run.agent, scope=run.scope, **fields)


E = TypeVar("E", bound=Event)


class ModelRequested(Event):
    """One attempt begins."""

    type: ClassVar[str] = "model/requested"
    model: str


class ModelResponded(Event):
    type: ClassVar[str] = "model/responded"
    model: str
    finish: str
    usage: Usage | None
    seconds: float


class ModelTruncated(Event):
    """The response just announced was cut off at the token limit."""

    type: ClassVar[str] = "model/truncated"
    model: str


class ModelFailed(Event):
    type: ClassVar[str] = "model/failed"
    model: str
    code: str
    seconds: float


class ModelFellBack(Event):
    """A call that failed on `model` with `code` goes on to the model `to`."""

    type: ClassVar[str] = "model/fell_back"
    model: str
    to: str
    code: str


class ToolInvoked(Event):
    """A tool's body begins."""

    type: ClassVar[str] = "tool/invoked"
    call_id: str
    name: str


class ToolProgressed(Event):
    type: ClassVar[str] = "tool/progressed"
    call_id: str
    name: str
    message: str
    fraction: float | None = None


class ToolCompleted(Event):
    type: ClassVar[str] = "tool/completed"
    call_id: str
    name: str
    seconds: float


class ToolFailed(Event):
    """A call gave an error result, whether or not its body ran."""

    type: ClassVar[str] = "tool/failed"
    call_id: str
    name: str
    code: str
    seconds: float


class ApprovalRequested(Event):
    """Of this and the other approval events, `session_id` is the session to resume."""

    type: ClassVar[str] = "approval/requested"
    approval_id: str
    tool: str
    call_id: str


class ApprovalEscalated(Event):
    type: ClassVar[str] = "approval/escalated"
    approval_id: str
    tool: str
    to: tuple[str, ...]
    by: str


class ApprovalDecided(Event):
    type: ClassVar[str] = "approval/decided"
    approval_id: str
    tool: str
    approved: bool
    by: str


class ApprovalExpired(Event):
    """It comes when the expiry is recorded, as the run is resumed or abandoned."""

    type: ClassVar[str] = "approval/expired"
    approval_id: str
    tool: str


class TurnStarted(Event):
    """A run begins a turn, or takes up an unfinished one."""

    type: ClassVar[str] = "turn/started"


class TurnEnded(Event):
    """It may come a moment before the session is free and the turn's end is stored."""

    type: ClassVar[str] = "turn/ended"
    status: str
    """`completed`, `waiting`, `failed` or `cancelled`. An open set."""
    code: str | None = None
    """Of the error, if it failed."""
    seconds: float


class TurnContinued(Event):
    """An answer that was cut at the token limit goes on."""

    type: ClassVar[str] = "turn/continued"


class AgentHandedOff(Event):
    type: ClassVar[str] = "agent/handed_off"
    to: str


class OutputValidated(Event):
    type: ClassVar[str] = "agent/output_validated"
    attempts: int


class ShutdownInitiated(Event):
    """Every plugin is still up, and running work has yet to finish."""

    type: ClassVar[str] = "host/shutdown_initiated"


class ShutdownCompleted(Event):
    """The last event. Plugins have stopped, so only the application's own subscribers hear it."""

    type: ClassVar[str] = "host/shutdown_completed"


class SessionCompacted(Event):
    """A span of the surface gave way to a summary, or to a note that it was dropped."""

    type: ClassVar[str] = "session/compacted"
    reason: str
    """`threshold`, `window` or `overflow`."""
    summarized: bool
    messages: int
    tokens: int
    """An estimate of how many that freed."""


class SessionDeleted(Event):
    type: ClassVar[str] = "session/deleted"


class DeprecatedUsed(Event):
    type: ClassVar[str] = "host/deprecated_used"
    name: str
    since: str
    removed_in: str
    use: str


@value_type(frozen=True, slots=True)
class DeadLetter:
    """An event that one subscriber did not take."""

    id: str
    event: Event
    subscriber: str
    reason: str
    """`failed`, `timeout`, `overflow` or `shutdown`."""
    error: str | None
    attempts: int
    time: int


class EventService(Protocol):
    """Any thread may publish; the rest is for the host's loop. `EventsContract` tests what is required here."""

    @property
    def published(self) -> int:
        """How many events were published since the start."""

    @property
    def dropped(self) -> Mapping[str, int]:
        """How many dead letters were made since the start, by reason, whether or not they are still kept."""

    def wants(self, kind: type[Event]) -> bool:
        """Whether anyone subscribes to this kind. Ask first on a hot path, to spare building the event."""

    def publish(self, event: Event) -> None:
        """Never blocks, never raises, and runs no handler itself."""

    def subscribe(
        self, kind: type[E], handler: Callable[[E], Awaitable[None] | None], /, **where: object
    ) -> Callable[[], None]:
        """Deliver events of this class and its subclasses, in order, until the returned undo is called.

        `where` keeps those whose fields equal the values given; a field that `kind` lacks is an `unknown_field`.
        A subscriber that waits delays no other. One that raises, or takes too long, gets the event again before any
        later one, a bounded number of times; then the event is a dead letter, as is one that its queue cannot hold.
        A handler runs on the host's loop and inherits only the kernel's context variables, named `par_host.*`.
        A plugin's subscriptions end with it, once they have had a bounded time to catch up.
        """

    def listen(self, kind: type[E], /, **where: object) -> AbstractAsyncContextManager[AsyncIterator[E]]:
        """Subscribe for the length of a block, and read with `async for`. Each event comes once.

        When the host, or the plugin that listens, has stopped, the iterator gives what it still holds and ends.
        """

    def dead_letters(self) -> Sequence[DeadLetter]:
        """A bounded number of the newest, oldest first. `erase_scope` removes a tenant's, and those still to come."""

    def replay(self, letter_id: str) -> None:
        """Take a dead letter off the list and queue its event again, for the subscriber that missed it alone.

        Raises `unknown_dead_letter`, or `subscriber_gone`, which leaves the letter on the list.
        """
