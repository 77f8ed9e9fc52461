"""The states of recently closed sessions, so that the next turn need not read its history again."""

from typing import NamedTuple

from par_host import SessionHeader, StoredSession, now_ms
from par_providers.sessions.reading import PAGE, LogReader
from par_providers.sessions.state import LogState


class Warm(NamedTuple):
    header: SessionHeader
    revision: str
    state: LogState
    last_record: str | None


class WarmCache:
    """Bounded in sessions and in bytes; the one unused for longest goes first."""

    def __init__(self, most_sessions: int, most_bytes: float) -> None:
        self._most_sessions, self._most_bytes = most_sessions, most_bytes
        self._entries: dict[str, tuple[Warm, int]] = {}
        self._bytes = 0

    def put(self, warm: Warm) -> None:
        self.drop(warm.header.id)
        if (size := _size(warm)) > self._most_bytes:
            return
        if now_ms() <= warm.header.created_at:  # a session made again just now would have the same header
            warm = warm._replace(last_record=None)
        self._entries[warm.header.id] = warm, size
        self._bytes += size
        while len(self._entries) > self._most_sessions or self._bytes > self._most_bytes:
            self.drop(next(iter(self._entries)))

    def drop(self, session_id: str) -> Warm | None:
        warm, size = self._entries.pop(session_id, (None, 0))
        self._bytes -= size
        return warm

    async def take(self, stored: StoredSession, reader: LogReader) -> tuple[LogState, str | None]:
        """The session's state and last record: as kept, caught up with another host's events, or loaded."""
        warm = self.drop(stored.header.id)
        if warm and warm.header == stored.header:
            if warm.revision == stored.revision:
                return warm.state, warm.last_record
            if warm.last_record and 0 < stored.seq - warm.state.seq <= PAGE:
                known, *news = await reader.records(warm.state.seq - 1, stored.seq)
                if known == warm.last_record:  # else the log was cut or restored, and has grown again
                    reader.fold(warm.state, news)
                    return warm.state, news[-1]
        return await reader.load(stored.seq)


def _size(warm: Warm) -> int:
    state = warm.state
    return state.weight + 100 * len(state.requests) + len(state.header_json or "") + len(warm.last_record or "")
