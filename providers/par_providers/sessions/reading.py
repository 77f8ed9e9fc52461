"""Reading a stored log, and no more of it than is needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from par_host import LOG_VERSION, ParError, SessionEvent, SessionHeader, StoredSession, now_ms
from par_host.toolkit import StoredLog
from par_providers.sessions.leases import Key
from par_providers.sessions.records import Invalid, decode, may_have_checkpoint, newer_format
from par_providers.sessions.state import LogState

PAGE = 512


def check_version(id: str, version: int) -> None:
    if version > LOG_VERSION:
        raise newer_format(f"The session {id!r}", version)


class LogReader:
    """One stored session. Any damage that it meets is `session_corrupt`, with the id and the position."""

    def __init__(self, log: StoredLog, header: SessionHeader) -> None:
        check_version(header.id, header.version)
        self._log, self._id = log, header.id

    async def records(self, start: int, stop: int) -> Sequence[str]:
        """Exactly this range, which the session is known to have."""
        records = await self._log.read(start, stop) if start < stop else ()
        if len(records) != max(stop - start, 0):
            raise self._damage(start + len(records), "the record is missing")
        return records

    def decode(self, record: str, seq: int) -> tuple[SessionEvent, Any]:
        try:
            return decode(record, seq)
        except Invalid as error:
            raise self._damage(seq, str(error)) from None

    async def events(self, start: int, stop: int) -> Sequence[SessionEvent]:
        return [self.decode(record, seq)[0] for seq, record in enumerate(await self.records(start, stop), start)]

    async def replay(self, length: int) -> tuple[LogState, list[str]]:
        """The state after `length` events, with all of their records, each one checked."""
        state = LogState()
        records: list[str] = []
        for start in range(0, length, PAGE):
            page = await self.records(start, min(start + PAGE, length))
            self.fold(state, page)
            records += page
        return state, records

    async def load(self, length: int) -> tuple[LogState, str | None]:
        """The state after `length` events, and the last record. It reads back only to the latest checkpoint."""
        state, start = LogState(), length
        tail: deque[str] = deque()
        last = None
        while start and not state.seq:
            for record in reversed(await self.records(max(start - PAGE, 0), start)):
                last = last or record
                if may_have_checkpoint(record) and (checkpoint := self.decode(record, start - 1)[1]):
                    with self._checking(start - 1):
                        state.restore(start - 1, checkpoint, await self._named_by(checkpoint, start))
                    break
                tail.appendleft(record)
                start -= 1
        self.fold(state, tail)
        return state, last

    def fold(self, state: LogState, records: Iterable[str]) -> None:
        for record in records:
            event, checkpoint = self.decode(record, state.seq)
            try:
                state.apply(event, len(record))
            except Invalid as error:
                raise self._damage(event.seq, str(error)) from None
            if checkpoint:
                with self._checking(event.seq):
                    state.passed(checkpoint)

    async def read_requests(self, state: LogState) -> None:
        """Follow the checkpoints back, until `state.requests` has every request id."""
        while (seq := state.unread_requests) is not None:
            (record,) = await self.records(seq, seq + 1)
            with self._checking(seq):
                checkpoint = self.decode(record, seq)[1]
                for request_id, start in checkpoint["requests"].items():
                    state.requests.setdefault(request_id, start)
                if (earlier := checkpoint["earlier_requests"]) is not None and earlier >= seq:
                    raise ValueError("it points forward")
                state.unread_requests = earlier

    async def _named_by(self, checkpoint: Any, stop: int) -> dict[int, tuple[SessionEvent, int]]:
        wanted = deque(sorted({*checkpoint["surface"], *checkpoint.get("rewinds", ()), checkpoint["header"]} - {None}))
        if wanted and wanted[0] < 0:
            raise ValueError("it names a negative seq")
        events = {}
        while wanted:
            seqs = [wanted.popleft()]
            while wanted and wanted[0] - seqs[-1] <= 16 and len(seqs) < PAGE:  # near ones share a read
                seqs.append(wanted.popleft())
            records = await self.records(seqs[0], min(seqs[-1] + 1, stop))
            for seq in seqs:
                record = records[seq - seqs[0]]
                events[seq] = (self.decode(record, seq)[0], len(record))
        return events

    @contextmanager
    def _checking(self, seq: int) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ParError) as error:
            if isinstance(error, ParError) and error.code != "invalid_input":
                raise
            raise self._damage(seq, f"its checkpoint cannot be used ({type(error).__name__}: {error})") from error

    def _damage(self, seq: int, cause: str) -> ParError:
        return ParError(
            f"The session {self._id!r} is damaged at seq {seq}: {cause}.",
            category="external_failure",
            code="session_corrupt",
            remedy="Copy what is readable with `par sessions verify --salvage`, or restore it from a backup.",
            details={"session_id": self._id, "seq": seq},
        )


class CachedState(NamedTuple):
    header: SessionHeader
    revision: str
    state: LogState
    last_record: str | None


class StateCache:
    """The states of recently closed sessions, so that the next turn need not read its history again.

    It is bounded in sessions and in bytes. The one unused for longest goes first.
    """

    def __init__(self, most_sessions: int, most_bytes: float) -> None:
        self._most_sessions, self._most_bytes = most_sessions, most_bytes
        self._entries: dict[Key, tuple[CachedState, int]] = {}
        self._bytes = 0

    def put(self, cached: CachedState) -> None:
        self.drop(key := (cached.header.scope, cached.header.id))
        if (size := _size(cached)) > self._most_bytes:
            return
        if now_ms() <= cached.header.created_at:  # A session made again just now would have the same header.
            cached = cached._replace(last_record=None)
        self._entries[key] = cached, size
        self._bytes += size
        while len(self._entries) > self._most_sessions or self._bytes > self._most_bytes:
            self.drop(next(iter(self._entries)))

    def drop(self, key: Key) -> CachedState | None:
        cached, size = self._entries.pop(key, (None, 0))
        self._bytes -= size
        return cached

    async def take(self, stored: StoredSession, reader: LogReader) -> tuple[LogState, str | None]:
        """The session's state and last record: as kept, caught up with another host's events, or loaded."""
        cached = self.drop((stored.header.scope, stored.header.id))
        if cached and cached.header == stored.header:
            if cached.revision == stored.revision:
                return cached.state, cached.last_record
            if cached.last_record and 0 < stored.seq - cached.state.seq <= PAGE:
                known, *news = await reader.records(cached.state.seq - 1, stored.seq)
                if known == cached.last_record:  # Otherwise the log was cut or restored, and has grown again.
                    reader.fold(cached.state, news)
                    return cached.state, news[-1]
        return await reader.load(stored.seq)


def _size(cached: CachedState) -> int:
    state = cached.state
    return state.weight + 100 * len(state.requests) + len(state.header_json or "") + len(cached.last_record or "")
