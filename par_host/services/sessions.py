"""`sessions`: append-only logs, of which a feature never learns where they are stored."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from par_host.services.definition import optional_member
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_log import LogicalSession, SessionEvent, SessionHeader
from par_host.services.values import value_type

S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)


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


@value_type(frozen=True, slots=True)
class Damage:
    seq: int | None
    """The position in the log, or None for the header."""
    cause: str


@value_type(frozen=True, slots=True)
class Imported:
    header: SessionHeader
    created: bool
    added: int
    """How many events were new to the store."""


@value_type(frozen=True, slots=True)
class SessionTip:
    """Where a session stands."""

    header: SessionHeader
    seq: int
    status: str | None
    wake_at: int | None


class SessionService(Protocol):
    """The only registry of live sessions. Each `create`, `open`, `fork` and `claim` is paired with one `close`.

    An id belongs to its scope. Under `ALL_SCOPES`, one that several scopes have raises `session_ambiguous`.
    """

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

        Raises `session_not_found`, and `session_busy` after a bounded wait.
        """

    def exclusive(
        self,
        id: str | None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        create: bool = False,
        kind: str = "conversation",
        parent: SessionHeader | None = None,
        wait: float | None = None,
    ) -> AbstractAsyncContextManager[LogicalSession]:
        """Hold a session for a turn: other `exclusive` blocks wait, in this host too. Leaving flushes and closes.

        With `create`, a missing session is made, of this `kind` and `parent`, and stored with its first event.
        A turn that was cut off is left as it is, for the holder to continue or end.
        `wait` is the seconds to wait for it, in place of the service's own.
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

    async def due(self, kind: str | None = None) -> Sequence[SessionTip]:
        """Every session, in any scope, whose `wake_at` has come: the longest due first. It takes no lease."""

    async def claim(self, kind: str) -> LogicalSession | None:
        """Lease the session of this kind, in any scope, that has been due longest and that nobody holds."""

    async def flush(self, session: LogicalSession) -> None:
        """Return once all that was appended is durable. After a failure the events stay queued for the next try."""

    async def close(self, session: LogicalSession) -> None:
        """Flush. The last close frees the lease, even if the flush fails. A surplus one is harmless."""

    async def delete(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """Remove a session for good, with its children at any depth but not its forks.

        Raises `session_not_found`, `session_busy` while someone holds one of them, and `session_in_use` for a
        descendant of unfinished work. If it is cut off, the session is whole or gone, and a repeat takes the rest.
        """

    def register_projection_port(self, port: ProjectionPort[S]) -> Projection[S]:
        """A port that fails harms no other projection and no append."""

    def ids(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        """The id of each of `headers`. Under `ALL_SCOPES`, one may repeat."""

    def headers(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[SessionHeader]:
        """Of every stored session, of any kind and in any state, in order of id and then of scope."""

    @optional_member
    def tips(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[SessionTip]:
        """Of every stored session, from the store's listing alone, a page at a time and in no particular order."""

    async def tip(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionTip:
        """With no lease, and no event read. Raises `session_not_found`."""

    async def read(
        self, id: str, start: int = 0, stop: int | None = None, *, scope: AnyScope = DEFAULT_SCOPE
    ) -> Sequence[SessionEvent]:
        """As `snapshot_events`, with no lease and no repair. Raises `session_not_found` and `session_corrupt`."""

    @optional_member
    async def read_file(self, id: str, digest: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bytes:
        """The bytes of a `{"file": digest}` in one of its events. Raises `session_not_found` and `file_not_found`."""

    def export(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        """The session as JSON lines without line ends: one about it, then one for each event. It takes no lease.

        The first event that names a file has its bytes.
        """

    async def import_(
        self, lines: Iterable[str] | AsyncIterable[str], *, id: str | None = None, scope: str | None = None
    ) -> Imported:
        """Store one exported session, whole or not at all, under its own id and scope unless given others.

        Of a session that is here already, only new events are added. Raises `invalid_export`, and `session_exists`
        if the id is another session's in that scope, or the two have diverged.
        """

    async def verify(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Damage]:
        """Read the whole log, without a lease, and report all that is wrong with it.

        The result may also have `unchecked`: the seqs of the events that were stored with no checksum.
        """

    async def salvage(self, id: str, copy_id: str | None = None, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionHeader:
        """Store what is readable as a new, valid session. The original is left as it is."""

    def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> LogicalSession | None:
        """The session, if it is open in this host."""

    def list(self, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[LogicalSession]:
        """The sessions that are open in this host."""
