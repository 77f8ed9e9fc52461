"""`session_storage`: where logs are kept. Only `sessions` and `session_query` may require it.

A record is opaque text: one line of valid Unicode, with no NUL, CR or LF. A backend returns it unchanged and knows
nothing of what it means. Every failure is a `ParError`: with the codes named below, `session_corrupt` for damage,
`unsupported_format` for a store written by a newer release, and otherwise `storage_failure`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from par_host.errors import ParError
from par_host.services.scopes import ALL_SCOPES, AnyScope
from par_host.services.session_log import SessionHeader
from par_host.services.values import value_type

UNKNOWN_SCOPE = "(unknown)"
"""The scope under which a listing shows a session whose header is too damaged to tell."""


@value_type(frozen=True, slots=True)
class StoredSession:
    """What storage knows of a session without reading its records."""

    header: SessionHeader
    seq: int
    """The number of records."""
    revision: str
    """Changes with every append and at no other time. A session deleted and made again repeats none."""
    updated_at: int
    status: str | None = None
    wake_at: int | None = None

    def matches(self, scope: AnyScope, kind: str | None, status: str | None, due_by: int | None) -> bool:
        """The filters of `list`, for a backend that has no query language to put them in."""
        return (
            scope in (ALL_SCOPES, self.header.scope)
            and kind in (None, self.header.kind)
            and status in (None, self.status)
            and (due_by is None or (self.wake_at is not None and self.wake_at <= due_by))
        )


@value_type(frozen=True, slots=True)
class RecordBatch:
    """One atomic write. The session's `updated_at`, `status` and `wake_at` become those given here."""

    header: SessionHeader
    start: int
    """The seq of the first record, which must be the number stored so far."""
    records: Sequence[str]
    updated_at: int
    status: str | None = None
    wake_at: int | None = None
    create: bool = False
    """Make the session, which must not exist yet. `start` is 0, and `records` may be empty."""

    def check(self) -> None:
        """Refuse what could be stored but not read back the same."""
        for number in (self.start, self.updated_at, 0 if self.wake_at is None else self.wake_at):
            if type(number) is not int or not -(2**63) <= number < 2**63:
                raise _refused(f"A batch cannot hold {number!r}.", "Use whole numbers for seqs and times.")
        for seq, record in enumerate(self.records, self.start):
            if not _is_line(record):
                raise _refused(
                    f"Record {seq} of the session {self.header.id!r} is not one line of valid Unicode.",
                    "Escape NUL, CR, LF and lone surrogates.",
                )

    def conflict(self, stored: int | None) -> ParError | None:
        """Why the batch does not fit a session of `stored` records (None if it is missing), if it does not."""
        session_id, expected = self.header.id, 0 if self.create else stored
        if self.create and stored is not None:
            return ParError(
                f"The session {session_id!r} exists already.",
                code="session_exists",
                remedy="Open it, or use another id.",
            )
        if self.start == expected:
            return None
        found = "no longer exists" if expected is None else f"continues at seq {expected}"
        return ParError(
            f"A write begins at seq {self.start}, but the session {session_id!r} {found}.",
            category="external_failure",
            code="seq_conflict",
            remedy="Close the session and open it again.",
            details={"expected": expected},
        )


@value_type(frozen=True, slots=True)
class StorageChanges:
    """The answer to "what changed since this cursor?". It may report too much, never too little."""

    cursor: str
    revisions: Mapping[str, str]
    """By session id."""
    complete: bool
    """Every session is listed, so any other is gone. That is how deletions are reported, and always allowed."""
    deleted: Collection[int] = ()
    """The `created_at` of each session that was deleted, since a store keeps no such id. `changes` never gives any."""


class Lease(Protocol):
    """The sole right to write one session. Whatever else it holds is the backend's own."""

    @property
    def session_id(self) -> str: ...


class SessionStorageReader(Protocol):
    """Reads take no lease, change nothing, and see every append that has returned, in any process."""

    @property
    def location(self) -> str | None:
        """Names this store, with no secret, so that an index can tell it from others. None if it is not durable."""

    async def stat(self, session_id: str) -> StoredSession | None: ...

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        """Records `start` up to but without `stop`, as far as they exist; none for an unknown session."""

    async def list(
        self,
        *,
        scope: AnyScope = ALL_SCOPES,
        kind: str | None = None,
        status: str | None = None,
        due_by: int | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> Sequence[StoredSession]:
        """Sessions that match every filter, in code-point order of id, from the id after `after`.

        `due_by` keeps those whose `wake_at` is set and not later.

        A store may also have `children(scope, parents)`, which gives at least the sessions of that scope whose
        `header.parent` is one of these. That spares a deletion the listing of the scope.
        """

    async def changes(self, cursor: str | None) -> StorageChanges:
        """What changed since `cursor` was issued. None, or a cursor that is not this store's, gives everything.

        A store may also have `changes_and_deletions(cursor)`, which is the same but may report a deletion in `deleted`.
        That spares an index the complete listing.
        """


class SessionStorageWriter(Protocol):
    """Writes need a lease. Calls for one lease never overlap; calls for different leases do, and share commits."""

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        """Lease an id, which need not exist. Give None if someone else still holds it after `wait` seconds.

        A holder that releases and asks again must not starve a waiter. A dead process loses its leases.
        """

    async def release(self, lease: Lease) -> None:
        """Free the lease. Doing so twice, or after it was lost, is harmless and frees nobody else's."""

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        """Store all of the batch or none of it, and return the new revision once it would survive a power cut.

        Raises `lease_lost` if the lease is no longer held, `session_exists` if `batch.create` finds a session, and
        `seq_conflict` if `batch.start` is not the stored tail or the session is missing. A batch that neither
        creates nor has records changes nothing. Once a cancelled call has returned, its write can no longer land.
        """

    async def delete(self, lease: Lease) -> None:
        """Remove the session, if it exists, and leave none of its text in any file that the backend writes.

        It must not wait for a backup. If one keeps the text alive, remove the text once the backup has ended.
        The lease stays held. Raises `lease_lost`.
        """


class SessionStorage(SessionStorageReader, SessionStorageWriter, Protocol):
    """What a `session_storage` plugin yields."""


def check_counts(**counts: object) -> None:
    """Refuse a `start`, `stop` or `limit` that is not a whole number, 0 or more."""
    for name, count in counts.items():
        if type(count) is not int or count < 0:
            raise _refused(f"`{name}` cannot be {count!r}.", "Use a whole number, 0 or more.")


def lease_lost(session_id: str) -> ParError:
    """The error for a write whose lease was released, has expired or is for another session."""
    return ParError(
        f"The lease on the session {session_id!r} is not held.",
        category="external_failure",
        code="lease_lost",
        remedy="Open the session again.",
    )


def _is_line(record: str) -> bool:
    try:
        return not ("\n" in record or "\r" in record or "\0" in record) and (record.isascii() or bool(record.encode()))
    except UnicodeEncodeError:
        return False


def _refused(message: str, remedy: str) -> ParError:
    return ParError(message, code="storage_failure", remedy=remedy)


def session_corrupt(session_id: str, damage: str) -> ParError:
    """The error for damage that a store finds in one session."""
    return ParError(
        f"The session {session_id!r} is damaged: {damage}.",
        category="external_failure",
        code="session_corrupt",
        remedy="Restore the session from a backup, or delete it.",
    )
