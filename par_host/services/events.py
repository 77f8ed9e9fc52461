"""`events`: live notifications within this process. What must last goes in a session."""

from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from par_host.services.messages import Usage
from par_host.services.runs import RunContext


class Event(BaseModel):
    """Subclass it, with a namespaced `type`, to publish your own."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    type: ClassVar[str] = "event"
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


class ModelFailed(Event):
    type: ClassVar[str] = "model/failed"
    model: str
    code: str
    seconds: float


class ToolInvoked(Event):
    """A tool's body begins."""

    type: ClassVar[str] = "tool/invoked"
    call_id: str
    name: str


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


class SessionDeleted(Event):
    type: ClassVar[str] = "session/deleted"


class DeprecatedUsed(Event):
    type: ClassVar[str] = "host/deprecated_used"
    name: str
    since: str
    removed_in: str
    use: str


class EventService(Protocol):
    def wants(self, kind: type[Event]) -> bool:
        """Whether anyone subscribes to this kind. Ask first on a hot path, to spare building the event."""

    def publish(self, event: Event) -> None:
        """Never blocks and never raises."""

    def subscribe(self, kind: type[E], handler: Callable[[E], Awaitable[None] | None]) -> Callable[[], None]:
        """Deliver events of this class and its subclasses, in order, until the returned undo is called."""
