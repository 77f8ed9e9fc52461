"""Telling which of a workflow run's many approvals have changed, without reading each.

A change is first noted in one session beside the run. A host keeps the approvals it has read, and follows that log.
A run of any kind also notes there each approval that is asked in a session which does not descend from its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from par_host import ParError, SessionEvent, SessionHeader, SessionService
from par_providers.approvals.record import Record

KIND = "approval_changes"
CACHED_RUNS = 64


@dataclass
class _Cache:
    records: dict[str, Record] = field(default_factory=dict)
    changed_at: dict[str, int] = field(default_factory=dict)
    """For each approval, the seq that its latest change was about to take."""
    last: SessionEvent | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Changes:
    def __init__(self, sessions: SessionService, find: Callable[[str, str], Awaitable[Record | None]]) -> None:
        self._sessions, self._find = sessions, find
        self._caches: dict[SessionHeader, _Cache] = {}

    async def note(self, record: Record) -> None:
        """Call this under the approval's lease and before the change, so that no crash can hide one."""
        approval = record.logged
        if approval.session_id == record.asked_in:  # In a workflow it is a step that asks, and never the run.
            return
        if (run := await self._header(approval.session_id, approval.scope)) and run.kind == "workflow":
            await self._append(run, approval.id, record.seq)

    async def note_request(self, id: str, run_id: str, scope: str) -> None:
        if run := await self._header(run_id, scope):
            await self._append(run, id, 0)

    async def noted(self, log_id: str, scope: str) -> list[str]:
        return [event.data["id"] for event in await self._sessions.read(log_id, scope=scope)]

    async def _append(self, run: SessionHeader, id: str, seq: int) -> None:
        async with self._sessions.exclusive(_log_id(run), create=True, kind=KIND, parent=run) as session:
            session.append("approval/changing", {"id": id, "seq": seq}, status="completed")
        if session.seq == 1 and await self._header(run.id, run.scope) != run:  # The run was deleted meanwhile.
            with suppress(ParError):
                await self._sessions.delete(session.id, scope=run.scope)

    async def _header(self, id: str, scope: str) -> SessionHeader | None:
        try:
            return (await self._sessions.tip(id, scope=scope)).header
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return None

    async def current(self, run: SessionHeader, ids: Sequence[str], *, announced: bool) -> dict[str, Record]:
        """Those of these approvals that the run has asked for, as they stand.

        An announcement is not noted as a change. With `announced`, an approval that lacked one is read again.
        """
        cache = self._caches.pop(run, None) or _Cache()
        self._caches[run] = cache
        if len(self._caches) > CACHED_RUNS:
            del self._caches[next(iter(self._caches))]
        async with cache.lock:
            return await self._refresh(cache, run, ids, announced)

    async def _refresh(
        self, cache: _Cache, run: SessionHeader, ids: Sequence[str], announced: bool
    ) -> dict[str, Record]:
        news = await self._read(run, cache.last.seq if cache.last else 0)
        if cache.last and cache.last not in news[:1]:  # The log was deleted or restored.
            cache.records, cache.changed_at, cache.last = {}, {}, None
            news = await self._read(run, 0)
        for event in news:
            cache.last, cache.changed_at[event.data["id"]] = event, event.data["seq"]
        records = {}
        for id in ids:
            record = cache.records.get(id)
            if record is None or record.seq <= cache.changed_at.get(id, -1) or (announced and not record.announced):
                record = await self._find(id, run.scope)
            if record and record.logged.session_id == run.id:
                records[id] = record
        cache.records = records
        return records

    async def _read(self, run: SessionHeader, start: int) -> Sequence[SessionEvent]:
        try:
            return await self._sessions.read(_log_id(run), start, scope=run.scope)
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return ()


def _log_id(run: SessionHeader) -> str:
    return f"changes_{sha256(f'{run.id} {run.created_at}'.encode()).hexdigest()[:24]}"
