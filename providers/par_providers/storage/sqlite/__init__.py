"""`sqlite`: all sessions in one file, which any number of processes on one machine can share."""

import json
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_json

from par_host import (
    ALL_SCOPES,
    AnyScope,
    Context,
    Lease,
    ParError,
    RecordBatch,
    SessionHeader,
    StorageChanges,
    StoredSession,
    check_counts,
    lease_lost,
    plugin,
    session_corrupt,
)
from par_host.toolkit import FileLeases, GroupCommit, SignalHub, SqliteDatabase, checksums
from par_providers.storage.sqlite.schema import LIVE, SCHEMA, digest, parent_digest


class Config(BaseModel):
    path: Path = Field(default=Path(".par/sessions.db"), description="The database file, on a local disk.")


_FIELDS = ", ".join(f"json_extract(value, '$[{column}]')" for column in range(13))
_APPEND = f"INSERT INTO batches SELECT {_FIELDS} FROM json_each(?)"
_APPEND_ONE = "INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_ERASE = f"""DELETE FROM states WHERE key IN (SELECT states.key FROM json_each(?) AS asked CROSS JOIN {LIVE}
    WHERE id_digest = json_extract(value, '$[0]') AND headers.id = json_extract(value, '$[1]'))"""
_NAMED = f"{LIVE} WHERE id_digest = :digest AND id = :id"
# Stored text is fetched as bytes, so that damage to it is ours to report.
_COLUMNS = "headers.id, scope, states.kind, CAST(header AS BLOB), seq, revision, updated_at, status, wake_at"
_STAT = f"SELECT {_COLUMNS} FROM {_NAMED}"
_READ = f"""SELECT seq, (SELECT CAST(group_concat(record, char(10)) AS BLOB) FROM (
        SELECT record FROM events WHERE session = states.key AND seq >= :start AND seq < :stop ORDER BY seq))
    FROM {_NAMED}"""
_CHILDREN = f"SELECT {_COLUMNS} FROM {LIVE} WHERE parent_digest IN (SELECT value FROM json_each(?))"
_MARK = "states.key || ':' || revision"
_DUE = f"""SELECT group_concat({_MARK}) FROM states INDEXED BY states_due
    WHERE wake_at <= :due_by AND (:kind IS NULL OR kind = :kind)"""
_MARKED = f"""SELECT {_MARK}, {_COLUMNS} FROM {LIVE}
    WHERE states.key IN (SELECT CAST(value AS INTEGER) FROM json_each(?))"""
_LAST = "(SELECT ifnull(max(key), 0) FROM {})".format
_CHANGES = f"""WITH now AS (
        SELECT epoch, {_LAST("headers")} AS header, {_LAST("events")} AS event, {_LAST("deletions")} AS deletion
        FROM store),
    answer AS (SELECT *, epoch != :epoch OR header < :header OR event < :event OR deletion < :deletion
        OR (deletion > :deletion AND NOT :deletions) AS complete FROM now)
    SELECT epoch || ':' || header || ':' || event || ':' || deletion, complete, CASE WHEN complete
        THEN (SELECT json_group_object(id, revision) FROM {LIVE})
        ELSE (SELECT json_group_object(id, revision) FROM {LIVE} WHERE states.key IN (
            SELECT key FROM states WHERE key > :header UNION ALL SELECT session FROM events WHERE key > :event))
    END, (SELECT json_group_array(created_at) FROM deletions WHERE key > :deletion AND NOT complete) FROM answer"""
_CURSOR = re.compile(r"([0-9A-F]+):([0-9]{1,18}):([0-9]{1,18}):([0-9]{1,18})")
SORTED_AT_ONCE = 2000
"""A listing sorts so many sessions itself. With more to choose from, it walks an index of ids that is in memory."""
_ORDERED_AT_ONCE = 20_000
_LARGEST = 2**63 - 1
_FEW = 16
"""So many records are read on the event loop. Decoding them there takes longer than that in any case."""


class SqliteStorage:
    def __init__(self, path: Path) -> None:
        self._database = SqliteDatabase(path, SCHEMA)
        self._leases = FileLeases(Path(f"{path}-leases"))
        self._signals = signals = SignalHub.over_sockets(Path(f"{path}-signals"))
        self.available, self.publish, self.subscribe = signals.available, signals.publish, signals.subscribe
        self._appends = GroupCommit(self._commit_appends)
        self._deletions = GroupCommit(self._commit_deletions)
        self._due: dict[str | None, dict[str, StoredSession]] = {}
        """For each `kind` asked, the last listing of due sessions, by key and revision."""
        self._ordered_up_to, self._ordered_in_epoch = 0, ""
        self._writer_id, self._writes = os.urandom(10).hex(), count()

    @property
    def location(self) -> str:
        return f"sqlite:{self._database.path}"

    async def stat(self, session_id: str) -> StoredSession | None:
        for _, _, _, header, *state in await self._database.look_up(_STAT, _named(session_id)):
            if (parsed := _header(session_id, header)) is None:
                raise session_corrupt(session_id, "its header cannot be read")
            return StoredSession(parsed, *state)
        return None

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        check_counts(start=start, stop=stop)
        span = _named(session_id) | {"start": min(start, _LARGEST), "stop": min(stop, _LARGEST)}
        try:
            rows = await (self._database.look_up if stop - start <= _FEW else self._database.read)(_READ, span)
            tail, lines = rows[0] if rows else (0, None)
            stop = max(start, min(stop, tail))
            records: list[str] = [] if lines is None else lines.decode().split("\n")
            if len(records) == stop - start:
                return checksums.checked_records(session_id, start, records)
        except UnicodeDecodeError:
            pass
        except ParError as error:
            if error.details.get("sqlite") != "SQLITE_TOOBIG":
                raise
        # Too much for one SQLite string, or damaged. Halving cures the one and locates the other.
        if stop - start <= 1:
            raise session_corrupt(session_id, f"record {start} is missing or cannot be read")
        middle = (start + stop) // 2
        return [*await self.read(session_id, start, middle), *await self.read(session_id, middle, stop)]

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
            if not (scope is ALL_SCOPES and status is None and after is None):
                due = [one for one in due if one.header.id > (after or "") and one.matches(scope, kind, status, due_by)]
            return sorted(due, key=attrgetter("header.id"))[:limit]
        indexed: dict[str, Any] = {}
        if scope is not ALL_SCOPES:
            indexed = {"scope_digest = ?": digest(scope)}
        elif kind is not None:
            indexed = {"states.kind = ?": kind}
        source, id = LIVE, "headers.id"
        probe = f"SELECT 1 FROM states WHERE {next(iter(indexed), 1)} LIMIT 1 OFFSET {SORTED_AT_ONCE}"
        if await self._database.read(probe, [*indexed.values()]):
            await self._order_ids()
            source, id = f"ordered CROSS JOIN {LIVE} AND states.key = ordered.key", "ordered.id"
        # The plus keeps SQLite from choosing the index of kinds over the narrower one of scopes.
        filters = {"scope = ?": None if scope is ALL_SCOPES else scope, "+states.kind = ?": kind, "status = ?": status}
        given = {test: value for test, value in filters.items() if value is not None} | indexed
        rows = await self._database.read(
            f"SELECT {_COLUMNS} FROM {source} WHERE {' AND '.join([*given, id])} > ? ORDER BY {id} LIMIT ?",
            [*given.values(), after or "", min(limit, _LARGEST)],
        )
        return [_listed(*row) for row in rows]

    async def children(self, scope: str, parents: Sequence[str]) -> Sequence[StoredSession]:
        digests = json.dumps([parent_digest(scope, parent) for parent in parents])
        return [_listed(*row) for row in await self._database.read(_CHILDREN, [digests])]

    async def changes(self, cursor: str | None) -> StorageChanges:
        return await self._changes(cursor, deletions=False)

    async def changes_and_deletions(self, cursor: str | None) -> StorageChanges:
        return await self._changes(cursor, deletions=True)

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        return await self._leases.acquire(session_id, wait)

    async def release(self, lease: Lease) -> None:
        self._leases.release(lease)

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        header = batch.header
        self._check_lease(lease, header.id)
        batch.check()
        if not batch.records and not batch.create:
            return await self._check_tail(batch)
        revision = f"{self._writer_id}{next(self._writes):x}"
        row: list[Any] = [header.id, batch.start, checksums.sealed_records(batch), digest(header.id)]
        row += [revision, batch.updated_at, batch.status, batch.wake_at]
        row += (
            [header.scope, digest(header.scope), header.kind, checksums.sealed_header(header)]
            if batch.create
            else [None] * 4
        )
        row.append(parent_digest(header.scope, header.parent) if batch.create else None)
        try:
            await self._appends.submit(row)
        except ParError as error:
            if error.details.get("sqlite") == "SQLITE_CONSTRAINT":
                await self._check_tail(batch)
                raise session_corrupt(header.id, f"it has records past its end at {batch.start}") from error
            raise
        return revision

    async def delete(self, lease: Lease) -> None:
        self._check_lease(lease, lease.session_id)
        await self._deletions.submit(lease.session_id)

    async def close(self) -> None:
        try:
            await self._signals.close()
            await self._appends.drain()
            await self._deletions.drain()
            await self._database.close()
        finally:
            self._leases.close()

    def _check_lease(self, lease: Lease, session_id: str) -> None:
        if not self._leases.holds(lease, session_id):
            raise lease_lost(session_id)

    async def _check_tail(self, batch: RecordBatch) -> str:
        """Give the stored revision, or raise if the batch does not fit."""
        rows = await self._database.read(f"SELECT seq, revision FROM {_NAMED}", _named(batch.header.id))
        tail, revision = rows[0] if rows else (None, "")
        if conflict := batch.conflict(tail):
            raise conflict from None
        return str(revision)

    async def _list_due(self, kind: str | None, due_by: int) -> Sequence[StoredSession]:
        """Hosts ask for this all the time, so only the rows that have changed since the last time are fetched."""
        [(listed,)] = await self._database.read(_DUE, {"due_by": due_by, "kind": kind})
        marks, known = listed.split(",") if listed else (), self._due.get(kind, {})
        # A damaged header, which is listed with no time of creation, can be mended without a new revision.
        due = {mark: one for mark in marks if (one := known.get(mark)) and one.header.created_at}
        if len(due) < len(marks):
            changed = to_json([mark for mark in marks if mark not in due]).decode()
            for mark, *row in await self._database.read(_MARKED, [changed]):
                if (stored := _listed(*row)).matches(ALL_SCOPES, None, None, due_by):  # It may have changed again.
                    due[mark] = stored
        self._due[kind] = due
        return [*due.values()]

    async def _order_ids(self) -> None:
        """Bring `ordered` up to date. It is a temporary table, since no index in the file may hold names."""
        read = self._database.read
        [(epoch, last)] = await read(f"SELECT epoch, {_LAST('states')} FROM store")
        if epoch != self._ordered_in_epoch:
            await read(
                "CREATE TEMP TABLE IF NOT EXISTS ordered (id TEXT, key INTEGER, PRIMARY KEY (id, key)) WITHOUT ROWID"
            )
            await read("DELETE FROM ordered WHERE key NOT IN (SELECT key FROM states)")
            self._ordered_in_epoch = epoch
        while (done := self._ordered_up_to) < last:  # This goes in steps, so that other reads can come between.
            step = min(done + _ORDERED_AT_ONCE, last)
            rows = f"SELECT id, states.key FROM {LIVE} WHERE states.key > ? AND states.key <= ? ORDER BY id"
            await read(f"INSERT OR IGNORE INTO ordered {rows}", [done, step])
            self._ordered_up_to = max(self._ordered_up_to, step)

    async def _changes(self, cursor: str | None, *, deletions: bool) -> StorageChanges:
        epoch, *keys = found.groups() if (found := _CURSOR.fullmatch(cursor or "")) else ("", 0, 0, 0)
        since = dict(zip(("header", "event", "deletion"), map(int, keys), strict=True))
        [(issued, complete, revisions, deleted)] = await self._database.read(
            _CHANGES, {"epoch": epoch, "deletions": deletions, **since}
        )
        return StorageChanges(issued, json.loads(revisions), bool(complete), tuple(json.loads(deleted)))

    async def _commit_appends(self, rows: Sequence[Sequence[Any]]) -> None:
        if len(rows) > 1:
            await self._database.write(_APPEND, [to_json(rows).decode()])
        else:  # The usual case needs neither the unpacking nor a temporary table.
            id, start, records, *rest = rows[0]
            await self._database.write(_APPEND_ONE, [id, start, to_json(records).decode(), *rest])

    async def _commit_deletions(self, ids: Sequence[str]) -> None:
        await self._database.write(_ERASE, [to_json([(digest(id), id) for id in ids]).decode()])
        await self._database.empty_log()


def _named(session_id: str) -> dict[str, Any]:
    return {"id": session_id, "digest": digest(session_id)}


def _listed(id: str, scope: str, kind: str, header: bytes, *state: Any) -> StoredSession:
    return StoredSession(_header(id, header) or SessionHeader(id, scope, kind, created_at=0), *state)


@lru_cache(256)  # A piece of work looks at its few sessions again and again.
def _header(session_id: str, stored: bytes) -> SessionHeader | None:
    with suppress(ParError, UnicodeDecodeError):
        if (header := checksums.checked_header(session_id, stored.decode())).id == session_id:
            return header
    return None


@plugin(provides="session_storage", per_run=False)
async def sqlite(ctx: Context, config: Config) -> AsyncIterator[SqliteStorage]:
    storage = SqliteStorage(Path(os.path.realpath(config.path)))  # Every link to a file must find the same leases.
    try:
        yield storage
    finally:
        await storage.close()
