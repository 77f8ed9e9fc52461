"""`sessions`: append-only logs, of which a feature never learns where they are stored.

Times are whole milliseconds since the epoch. docs/sessions.md lists the event types and their data.
"""

import enum
import json
import re
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Protocol, Self, TypeAlias, TypeVar

from par_host.errors import ParError
from par_host.services.messages import Message, ToolCall, Usage

S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)


class _AllScopes(enum.Enum):
    ALL_SCOPES = "ALL_SCOPES"


DEFAULT_SCOPE: Final = "default"
ALL_SCOPES: Final = _AllScopes.ALL_SCOPES
"""Reach any tenant's sessions. What is created under it goes to the default scope."""
AnyScope: TypeAlias = str | _AllScopes

LOG_VERSION: Final = 1
_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,256}")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def check_name(what: str, value: object) -> str:
    """Ids, scopes, kinds and statuses obey one rule, so that every store can hold them."""
    if isinstance(value, str) and _NAME.fullmatch(value):
        return value
    raise ParError(
        f"{repr(value)[:80]} is not a valid {what}.",
        remedy="Use a string of 1 to 256 characters, with no control ones.",
    )


@dataclass(frozen=True, slots=True)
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

    def __post_init__(self) -> None:
        check_name("session id", self.id)
        check_name("scope", self.scope)
        check_name("kind", self.kind)
        if self.parent is not None:
            check_name("session id", self.parent)
        for number in (self.created_at, self.depth, self.version, 0 if self.inherited is None else self.inherited):
            if type(number) is not int or not 0 <= number < 2**63:
                raise ParError(f"A session header cannot hold {number!r}.", remedy="Use a whole number, 0 or more.")

    def to_json(self) -> str:
        """One line for storage to keep as it is, so that a later field needs no change in any backend."""
        return json.dumps({name: getattr(self, name) for name in self.__slots__}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises `session_corrupt`. A later version's fields are passed over, so that its sessions can be listed."""
        try:
            stored = json.loads(text)
            return cls(**{name: stored[name] for name in cls.__slots__})
        except (ValueError, LookupError, TypeError, ParError) as error:
            raise ParError(
                f"A session's header is damaged ({type(error).__name__}: {error}).",
                category="external_failure",
                code="session_corrupt",
                remedy="Restore the session from a backup, or delete it.",
            ) from error


@dataclass(frozen=True, slots=True)
class Replace:
    """Put the new message in place of the span from seq `start` to seq `end`, both on the surface and included."""

    start: int
    end: int


SurfaceIntent: TypeAlias = Literal["append"] | Replace


@dataclass(frozen=True, slots=True)
class SessionEvent:
    """One entry of a log. `data` is the reader's own copy."""

    seq: int
    type: str
    time: int
    data: dict[str, Any]
    surface_intent: SurfaceIntent | None = None


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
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
    """One open log. Within a host, one id is one object."""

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
        """

    def repair(self) -> None:
        """Answer each pending call with "not started" or "outcome unknown". For the one who runs the turn."""

    async def event_at(self, seq: int) -> SessionEvent | None: ...

    async def snapshot_events(self, start: int = 0, stop: int | None = None) -> Sequence[SessionEvent]:
        """Events `start` up to but without `stop`, flushed or not, as far as they exist."""

    async def find_request(self, request_id: str) -> int | None:
        """The seq of the `turn/start` that carries this request id."""


class ProjectionPort(Protocol[S]):
    """A state folded from a log. Both methods are quick and pure: they may run again for the same events."""

    def initial(self, header: SessionHeader, /) -> S: ...

    def apply(self, state: S, event: SessionEvent, /) -> S:
        """The state after this event. It may be the same object, changed."""


class Projection(Protocol[S_co]):
    """A registered port."""

    async def state(self, session: LogicalSession | str, *, scope: AnyScope = DEFAULT_SCOPE) -> S_co:
        """The state after every event so far, replaying those not yet seen. Raises `projection_failed`.

        It is kept with an open session. For an id, within `scope`, the stored log is replayed, without a lease.
        """

    def remove(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Damage:
    seq: int | None
    """The position in the log, or None for the header."""
    cause: str


@dataclass(frozen=True, slots=True)
class Imported:
    header: SessionHeader
    created: bool
    added: int
    """How many events were new to the store."""


@dataclass(frozen=True, slots=True)
class SessionTip:
    """Where a session stands."""

    header: SessionHeader
    seq: int
    status: str | None
    wake_at: int | None


class SessionService(Protocol):
    """The only registry of live sessions. Each `create`, `open`, `fork` and `claim` is paired with one `close`."""

    async def create(
        self,
        id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        kind: str = "conversation",
        parent: LogicalSession | None = None,
    ) -> LogicalSession:
        """Make and lease a session. A child takes its parent's scope. Raises `session_exists`."""

    async def open(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> LogicalSession:
        """Lease a session, or share this host's lease. A turn that a crash cut off is repaired and ended.

        Raises `session_not_found`, also for another scope's, and `session_busy` after a bounded wait.
        """

    def exclusive(
        self,
        id: str | None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        create: bool = False,
        kind: str = "conversation",
        parent: SessionHeader | None = None,
    ) -> AbstractAsyncContextManager[LogicalSession]:
        """Hold a session for a turn: other `exclusive` blocks wait, in this host too. Leaving flushes and closes.

        With `create`, a missing session is made, of this `kind` and `parent`, and stored with its first event.
        A turn that was
        cut off is left as it is, for the holder to continue or end.
        Raises as `open` does, and `session_reentered` inside one's own block.
        """

    async def fork(
        self,
        source: LogicalSession | str,
        boundary: int | None = None,
        child_id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> LogicalSession:
        """Make and lease a copy of the events up to and including seq `boundary`, by default all.

        The source needs no lease; `scope` is for one named by id. A turn that is open at the boundary is repaired
        and ended in the copy. Raises `session_not_found`, `invalid_boundary` and `session_exists`.
        """

    async def claim(self, kind: str) -> LogicalSession | None:
        """Lease some session of this kind, in any scope, whose `wake_at` has come and that nobody holds."""

    async def flush(self, session: LogicalSession) -> None:
        """Return once all that was appended is durable. After a failure the events stay queued for the next try."""

    async def close(self, session: LogicalSession) -> None:
        """Flush. The last close frees the lease, even if the flush fails. A surplus one is harmless."""

    async def delete(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """Remove a session for good. Raises `session_not_found`, and `session_busy` while someone holds it."""

    def register_projection_port(self, port: ProjectionPort[S]) -> Projection[S]:
        """A port that fails harms no other projection and no append."""

    def ids(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        """Every stored session, of any kind and in any state, in order of id."""

    async def tip(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionTip:
        """With no lease, and no event read. Raises `session_not_found`."""

    async def read(
        self, id: str, start: int = 0, stop: int | None = None, *, scope: AnyScope = DEFAULT_SCOPE
    ) -> Sequence[SessionEvent]:
        """As `snapshot_events`, with no lease and no repair. Raises `session_not_found` and `session_corrupt`."""

    def export(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        """The session as JSON lines without line ends: one about it, then one for each event. It takes no lease."""

    async def import_(
        self, lines: Iterable[str] | AsyncIterable[str], *, id: str | None = None, scope: str | None = None
    ) -> Imported:
        """Store one exported session, whole or not at all, under its own id and scope unless given others.

        Of a session that is here already, only new events are added. Raises `invalid_export`, and `session_exists`
        if the id is another session's or the two have diverged.
        """

    async def verify(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Damage]:
        """Read the whole log, without a lease, and report all that is wrong with it."""

    async def salvage(self, id: str, copy_id: str | None = None, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionHeader:
        """Store what is readable as a new, valid session. The original is left as it is."""

    def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> LogicalSession | None:
        """The session, if it is open in this host."""

    def list(self, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[LogicalSession]:
        """The sessions that are open in this host."""
