"""One session: its header, its events and what they add up to.

Times are whole milliseconds since the epoch. docs/sessions.md lists the event types and their data.
"""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import field
from operator import itemgetter
from typing import Any, Final, Literal, Protocol, Self, TypeAlias

from par_host.errors import ParError
from par_host.services.messages import Message, ToolCall, Usage
from par_host.services.scopes import DEFAULT_SCOPE, check_name
from par_host.services.values import value_type

LOG_VERSION: Final = 1
PLUGIN_PREFIX: Final = "plugin:"
"""A session whose id begins with this is a plugin's own, and no client of the server can name it."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


@value_type(frozen=True, slots=True)
class SessionHeader:
    """What is fixed when a session is created."""

    id: str
    scope: str = DEFAULT_SCOPE
    kind: str = "conversation"
    created_at: int = field(default_factory=now_ms)
    parent: str | None = None
    inherited: int | None = None
    """For a fork, how many events it copied from `parent`. None for a child that began empty, and with no parent."""
    depth: int = 0
    """How many such children lie between this session and the one that a caller began."""
    version: int = LOG_VERSION
    name: str | None = None
    """Only a store sees this set. It then holds the session's id, and `id` holds a key made of that and the scope."""

    def __post_init__(self) -> None:
        check_name("session id", self.id)
        check_name("scope", self.scope)
        check_name("kind", self.kind)
        for id in self.parent, self.name:
            if id is not None:
                check_name("session id", id)
        for number in (self.created_at, self.depth, self.version, 0 if self.inherited is None else self.inherited):
            if type(number) is not int or not 0 <= number < 2**63:
                raise ParError(f"A session header cannot hold {number!r}.", remedy="Use a whole number, 0 or more.")

    def to_json(self) -> str:
        """One line for storage to keep as it is, so that a later field needs no change in any backend."""
        fields = [name for name in self.__slots__ if name != "name" or self.name]
        return json.dumps({name: getattr(self, name) for name in fields}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises `session_corrupt`. A later version's fields are passed over, so that its sessions can be listed."""
        try:
            return cls(*_values({"name": None, **json.loads(text)}))
        except (ValueError, LookupError, TypeError, ParError) as error:
            raise ParError(
                f"A session's header is damaged ({type(error).__name__}: {error}).",
                category="external_failure",
                code="session_corrupt",
                remedy="Restore the session from a backup, or delete it.",
            ) from error


_values = itemgetter(*SessionHeader.__slots__)


@value_type(frozen=True, slots=True)
class Replace:
    """Put the new message in place of the span from seq `start` to seq `end`, both on the surface and included."""

    start: int
    end: int


SurfaceIntent: TypeAlias = Literal["append"] | Replace


@value_type(frozen=True, slots=True)
class SessionEvent:
    """One entry of a log. `data` is the reader's own copy."""

    seq: int
    type: str
    time: int
    data: dict[str, Any]
    surface_intent: SurfaceIntent | None = None


@value_type(frozen=True, slots=True)
class Surface:
    """What the model sees. Results follow their calls in call order, whenever they were logged."""

    messages: tuple[Message, ...] = ()
    seqs: tuple[int, ...] = ()
    """The event behind each message."""
    pending: tuple[ToolCall, ...] = ()
    """Calls with no result yet. With none, `messages` is a valid request."""
    started: frozenset[str] = frozenset()
    """The ids of the pending calls whose tool may have begun."""


TurnStatus: TypeAlias = Literal["running", "waiting", "completed", "failed", "cancelled", "interrupted"]


@value_type(frozen=True, slots=True)
class TurnState:
    """Where a session's latest turn stands."""

    number: int
    start: int
    """The seq of its `turn/start`."""
    agent: str
    status: TurnStatus = "running"
    steps: int = 0
    usage: Usage | None = None
    """None while no response has reported any."""


class LogicalSession(Protocol):
    """One open log. Within a host, one id in one scope is one object."""

    @property
    def id(self) -> str: ...

    @property
    def header(self) -> SessionHeader: ...

    @property
    def seq(self) -> int:
        """The seq that the next event gets. They count from 0, with no gaps."""

    @property
    def surface(self) -> Surface: ...

    @property
    def turn(self) -> TurnState | None: ...

    @property
    def request_header(self) -> Mapping[str, Any] | None:
        """A copy of the latest `request/header` data."""

    @property
    def status(self) -> str | None: ...

    @property
    def wake_at(self) -> int | None: ...

    def append(
        self,
        type: str,
        data: Mapping[str, Any],
        surface_intent: SurfaceIntent | None = None,
        *,
        status: str | None = None,
        wake_at: int | None = None,
    ) -> SessionEvent:
        """Validate and order an event, and start its write. One that is refused (`invalid_event`) changes nothing.

        Messages need a `surface_intent`, and other events take none. `status` and `wake_at` are stored atomically
        with the event; a `status` without a `wake_at` clears the latter.
        A `File` among a user's `content` or a result's `files` is stored first, and the event gets its `to_part()`.
        """

    def repair(self) -> None:
        """Answer each pending call with "not started" or "outcome unknown". For the one who runs the turn."""

    async def event_at(self, seq: int) -> SessionEvent | None: ...

    async def snapshot_events(self, start: int = 0, stop: int | None = None) -> Sequence[SessionEvent]:
        """Events `start` up to but without `stop`, flushed or not, as far as they exist."""

    async def find_request(self, request_id: str) -> int | None:
        """The seq of the `turn/start` that carries this request id, or of the rewind that undid its turn."""
