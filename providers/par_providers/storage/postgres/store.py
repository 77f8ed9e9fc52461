"""The `session_storage` protocol, over the functions of the schema."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from par_host import (
    ALL_SCOPES,
    AnyScope,
    Lease,
    ParError,
    RecordBatch,
    SessionHeader,
    StorageChanges,
    StoredSession,
    check_counts,
    session_corrupt,
)
from par_host.toolkit import GroupCommit, PostgresDatabase, SignalHub, checksums
from par_providers.storage.postgres.leases import Leases, Ticket
from par_providers.storage.postgres.schema import PARENT

MAX_COMMIT_BYTES = 512 * 2**20
"""The server hangs up on a message of 1 GB."""

_APPEND = "SELECT * FROM store_batches($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
_DELETE = "SELECT * FROM remove_sessions($1, $2)"
_SESSIONS = "SELECT id, scope, kind, header, seq, revision, updated_at, status, wake_at FROM sessions"
_CHILDREN = f"{_SESSIONS} WHERE scope = $1 AND {PARENT} = ANY ($2::text[]) AND {PARENT} != 'null'"
_READ = """SELECT sessions.seq, events.seq, record FROM sessions
    LEFT JOIN events ON session = key AND events.seq >= $2 AND events.seq < least($3, sessions.seq)
    WHERE id = $1 ORDER BY events.seq"""
# The concatenation keeps the planner from walking a whole kind to find the few that are due.
_DUE = """SELECT array_agg(id), array_agg(revision) FROM sessions
    WHERE wake_at <= $1 AND ($2::text IS NULL OR kind || '' = $2)"""
_CHANGES = """SELECT *, ARRAY(SELECT created_at FROM deletions
    WHERE NOT complete AND (deleted_by >= $2 OR deleted_by = ANY ($3))) FROM changes_since($1, $2, $3)"""
_CURSOR = re.compile(r"([0-9a-f]{32}):([0-9]{1,18}):((?:[0-9]{1,18}(?:,[0-9]{1,18})*)?)")
_UNIQUE_VIOLATION = "23505"
_LARGEST = 2**63 - 1


@dataclass(slots=True)
class _Write:
    ticket: Ticket
    fields: Sequence[Any]
    size: int
    sent: bool = False
    found: Sequence[Any] = ()
    """Whether the lease was held, and then whatever else the function says."""


class PostgresStorage:
    def __init__(self, database: PostgresDatabase, lease_life: float) -> None:
        self._database = database
        self.postgres = database.config
        """By this, the query index finds its place beside the sessions."""
        self._leases = Leases(database, lease_life)
        self._signals = signals = SignalHub(partial(_notify_transport, database.config))
        self.available, self.publish, self.subscribe = signals.available, signals.publish, signals.subscribe
        self._appends = GroupCommit[_Write](partial(self._commit, _APPEND))
        self._deletions = GroupCommit[_Write](partial(self._commit, _DELETE))
        self._due: dict[str | None, dict[str, StoredSession]] = {}
        """For each `kind` asked, the last listing of due sessions, by id."""

    @property
    def location(self) -> str:
        return self._database.location

    async def stat(self, session_id: str) -> StoredSession | None:
        for _, _, _, header, *state in await self._database.read(f"{_SESSIONS} WHERE id = $1", session_id):
            if (parsed := _header(session_id, header)) is None:
                raise session_corrupt(session_id, "its header cannot be read")
            return StoredSession(parsed, *state)
        return None

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        check_counts(start=start, stop=stop)
        rows = await self._database.read(_READ, session_id, min(start, _LARGEST), min(stop, _LARGEST))
        records = [record for _, _, record in rows if record is not None]
        if rows and len(records) < min(stop, rows[0][0]) - start:
            gap = next((seq for seq, row in enumerate(rows, start) if row[1] != seq), start + len(records))
            raise session_corrupt(session_id, f"record {gap} is missing")
        return checksums.checked_records(session_id, start, records)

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
        check_counts(limit=limit)
        if due_by is not None:
            due = await self._list_due(kind, due_by)
            ids = sorted(id for id in due if id > (after or "") and due[id].matches(scope, kind, status, due_by))
            return [due[id] for id in ids[:limit]]
        filters = {"scope =": None if scope is ALL_SCOPES else scope, "kind =": kind, "status =": status}
        given = {test: value for test, value in filters.items() if value is not None} | {"id >": after or ""}
        where = " AND ".join(f"{test} ${place}" for place, test in enumerate(given, 2))
        query = f"{_SESSIONS} WHERE {where} ORDER BY id LIMIT $1"
        return [_listed(*row) for row in await self._database.read(query, min(limit, _LARGEST), *given.values())]

    async def children(self, scope: str, parents: Sequence[str]) -> Sequence[StoredSession]:
        named = [json.dumps(parent, ensure_ascii=False) for parent in parents]
        return [_listed(*row) for row in await self._database.read(_CHILDREN, scope, named)]

    async def changes(self, cursor: str | None) -> StorageChanges:
        changes = await self.changes_and_deletions(cursor)
        return await self.changes_and_deletions(None) if changes.deleted else changes

    async def changes_and_deletions(self, cursor: str | None) -> StorageChanges:
        era, horizon, running = found.groups() if (found := _CURSOR.fullmatch(cursor or "")) else ("", "0", "")
        [(issued, complete, ids, revisions, deleted)] = await self._database.read(
            _CHANGES, era, int(horizon), [int(n) for n in running.split(",") if n]
        )
        return StorageChanges(issued, dict(zip(ids or (), revisions or (), strict=True)), complete, tuple(deleted))

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        return await self._leases.acquire(session_id, wait)

    async def release(self, lease: Lease) -> None:
        await self._leases.release(lease)

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        header = batch.header
        ticket = self._leases.check(lease, header.id)
        batch.check()
        revision, text = os.urandom(12).hex(), "\n".join([*checksums.sealed_records(batch), ""])
        fields = (batch.start, len(batch.records), text, revision, batch.updated_at, batch.status, batch.wake_at)
        birth = (header.scope, header.kind, checksums.sealed_header(header)) if batch.create else (None, None, None)
        size = len(text if text.isascii() else text.encode())
        try:
            tail, standing = await self._submit(self._appends, _Write(ticket, fields + birth, size))
        except ParError as error:
            if error.details.get("sqlstate") == _UNIQUE_VIOLATION:
                raise session_corrupt(header.id, f"it has records past its end at {batch.start}") from None
            raise
        if conflict := batch.conflict(tail):
            raise conflict
        return revision if batch.records or batch.create else str(standing)

    async def delete(self, lease: Lease) -> None:
        await self._submit(self._deletions, _Write(self._leases.check(lease, lease.session_id), (), 0))

    async def close(self) -> None:
        try:
            await self._signals.close()
            await self._appends.drain()
            await self._deletions.drain()
            await self._leases.close()
        finally:
            await self._database.close()

    async def _list_due(self, kind: str | None, due_by: int) -> dict[str, StoredSession]:
        """Hosts ask for this all the time, so only the rows that have changed since the last time are fetched."""
        [(ids, revisions)] = await self._database.read(_DUE, due_by, kind)
        known, listed = self._due.get(kind, {}), zip(ids or (), revisions or (), strict=True)
        # A damaged header, which is listed with no time of creation, can be mended without a new revision.
        due = {
            id: one for id, now in listed if (one := known.get(id)) and one.revision == now and one.header.created_at
        }
        if changed := [id for id in ids or () if id not in due]:
            rows = await self._database.read(f"{_SESSIONS} WHERE id = ANY ($1)", changed)
            due |= {row[0]: _listed(*row) for row in rows}
        self._due[kind] = due
        return due

    async def _submit(self, commits: GroupCommit[_Write], write: _Write) -> Sequence[Any]:
        try:
            await commits.submit(write)
        except asyncio.CancelledError:
            if write.sent and not write.found:  # it may still be on its way, and only the lease's end can stop it
                await self._leases.release(write.ticket)
            raise
        held, *found = write.found
        if not held:
            raise self._leases.lapsed(write.ticket.session_id)
        return found

    async def _commit(self, query: str, writes: Sequence[_Write]) -> None:
        if sum(write.size for write in writes) > MAX_COMMIT_BYTES:  # a group is then committed one by one
            raise ParError(
                f"One write to PostgreSQL may hold {MAX_COMMIT_BYTES // 2**20} MB at most.",
                code="storage_failure",
                remedy="Fork or import a shorter session.",
            )
        writes = sorted(writes, key=lambda write: write.ticket.session_id)
        for write in writes:
            write.sent = True
        rows = [(write.ticket.session_id, write.ticket.name, *write.fields) for write in writes]
        for write, found in zip(writes, await self._database.write(query, *zip(*rows, strict=True)), strict=True):
            write.found = found


def _listed(id: str, scope: str, kind: str, header: str, *state: Any) -> StoredSession:
    return StoredSession(_header(id, header) or SessionHeader(id, scope, kind, created_at=0), *state)


def _notify_transport(config: PostgresDatabase.Config, deliver: Any) -> Any:
    from par_providers.storage.postgres.signals import NotifyTransport

    return NotifyTransport(config, deliver)


def _header(session_id: str, stored: str) -> SessionHeader | None:
    with suppress(ParError):
        if (header := checksums.checked_header(session_id, stored)).id == session_id:
            return header
    return None
