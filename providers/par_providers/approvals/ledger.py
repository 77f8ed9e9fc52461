"""Approvals in their sessions: read by anyone, and changed only under the lease."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from par_host import AnyScope, Context, ListSessions, LogicalSession, ParError, SessionHeader
from par_host.toolkit import list_records
from par_providers.approvals import changes
from par_providers.approvals.record import Record, fold

KIND = "approval"
READS_PER_QUERY = 4
"""About so many approvals are read in the time of one query."""
logger = logging.getLogger("par_host.approvals")
_SESSION_STATUS = {"pending": "waiting", "withdrawn": "cancelled"}


class Ledger:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self.changes = ctx, changes.Changes(ctx.sessions, self.find)

    async def find(self, id: str, scope: AnyScope) -> Record | None:
        try:
            header = (await self._ctx.sessions.tip(id, scope=scope)).header
            if header.kind != KIND or header.inherited is not None:
                return None
            scope = header.scope
            record = fold(header, await self._ctx.sessions.read(id, scope=scope))
            if live := self._ctx.sessions.get(id, scope=scope):  # nobody may act on a decision that is not yet durable
                await self._ctx.sessions.flush(live)
            return record
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return None

    async def get(self, id: str, scope: AnyScope) -> Record:
        if record := await self.find(id, scope):
            return record
        raise _not_found(id)

    async def create(self, id: str, parent: SessionHeader, data: dict[str, Any]) -> bool:
        """False if it is there already."""
        async with self._ctx.sessions.exclusive(id, create=True, kind=KIND, parent=parent) as session:
            if new := session.seq == 0:
                session.append("approval/requested", data, status="waiting", wake_at=data["expires_at"])
        return new

    @asynccontextmanager
    async def held(self, seen: Record, *, to_change: bool = True) -> AsyncIterator[tuple[LogicalSession, Record]]:
        """The approval as it stands under the lease. What the block appends is durable once it is left."""
        id, scope = seen.logged.id, seen.logged.scope
        try:
            async with self._ctx.sessions.exclusive(id, scope=scope) as session:
                if not (record := fold(session.header, await session.snapshot_events())):
                    raise _not_found(id)
                if to_change and record.pending:
                    await self.changes.note(record)
                yield session, record
        except ParError as error:
            if error.code == "session_not_found":
                raise _not_found(id) from None
            raise

    async def all(self, scope: AnyScope, session_id: str | None, *, waiting: bool) -> list[Record]:
        """The scope's, or with a `session_id` at least that session's."""
        request = ListSessions(scope=scope, kind=KIND, status="waiting" if waiting else None, limit=1000)
        if session_id is not None and self._ctx.session_query:
            with suppress(ParError):  # The scope's list copes with damage and with any id, or says what is wrong.
                request = replace(request, ids=await self._ids_below(session_id, request))
        if request.ids == []:
            return []
        return await list_records(self._ctx, "approval", request, self.find, every_page=True)

    async def _ids_below(self, session_id: str, wanted: ListSessions) -> list[str] | None:
        """The approvals among a session's descendants. None as soon as those are more work than all that are wanted."""
        query, counted, ids = self._ctx.session_query.query, 0, []
        requests = [ListSessions(scope=wanted.scope, kind=None, parent=session_id, limit=100)]
        for request in requests:
            while (due := READS_PER_QUERY * (len(requests) - 1)) > counted:
                page = await query(replace(wanted, limit=min(max(due - counted, counted), 1000)))
                if page.cursor is None:
                    return None
                wanted, counted = replace(wanted, cursor=page.cursor), counted + len(page.items)
            page = await query(request)
            for child in page.items:
                if child.kind == KIND:
                    ids.append(child.id)
                elif child.kind == changes.KIND:
                    ids += await self.changes.noted(child.id, child.scope)
                elif (
                    child.inherited is None and child.id != session_id
                ):  # A fork stands alone; imports can make a cycle.
                    requests.append(replace(request, scope=child.scope, parent=child.id, cursor=None))
            if page.cursor:
                requests.append(replace(request, cursor=page.cursor))
        return ids


def write(session: LogicalSession, record: Record, type: str, data: dict[str, Any], wake_at: int | None = None) -> None:
    record.apply(type, data)
    session.append(type, data, status=_SESSION_STATUS.get(record.logged.status, "completed"), wake_at=wake_at)


def _not_found(id: str) -> ParError:
    return ParError(f"There is no approval {id!r}.", code="approval_not_found", remedy="Check the id and the scope.")
