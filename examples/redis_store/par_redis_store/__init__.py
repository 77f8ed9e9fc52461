"""`redis`: sessions in a Redis server. store.lua is the half that runs there."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, Field, SecretStr
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

import par_host as par
from par_host import ALL_SCOPES, AnyScope, Lease, ParError, RecordBatch, SessionHeader, StoredSession
from par_host.toolkit import SignalHub, checksums
from par_redis_store.signals import PubSubTransport


class Config(BaseModel):
    url: SecretStr = Field(description="Such as redis://:password@host:port/0.")
    prefix: str = Field("par", pattern=r"^[\w.-]+$", description="Begins every key, so stores can share a server.")
    lease: float = Field(15, ge=0.1, le=3600, description="Seconds for which a dead host keeps its sessions.")


@dataclass(frozen=True)
class _Lease:
    session_id: str
    token: str = field(default_factory=lambda: par.new_id("lease"))


class RedisStorage:
    def __init__(self, client: Redis, config: Config) -> None:
        server = client.connection_pool.connection_kwargs
        address = server.get("path") or f"{server.get('host')}:{server.get('port', 6379)}"
        self.location = f"redis://{address}/{server.get('db', 0)}/{config.prefix}"
        self._script = client.register_script(files(__name__).joinpath("store.lua").read_text("utf-8"))
        self._prefix, self._life_ms = config.prefix, round(config.lease * 1000)
        self._renewals: dict[Lease, asyncio.Task[None]] = {}
        self._last_due: dict[tuple[str, ...], StoredSession] | None = None
        prefix = f"{config.prefix}:{server.get('db', 0)}:"  # a server's databases share its channels
        self._signals = signals = SignalHub(partial(PubSubTransport, config.url.get_secret_value(), prefix))
        self.available, self.publish, self.subscribe = signals.available, signals.publish, signals.subscribe

    async def stat(self, session_id: str) -> StoredSession | None:
        rows = await self._call("stat", session_id)
        return (
            StoredSession(checksums.checked_header(session_id, rows[0][1]), **json.loads(rows[0][2])) if rows else None
        )

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        par.check_counts(start=start, stop=stop)
        stored = await self._call("read", session_id, None, start, stop - 1) if start < stop else []
        return checksums.checked_records(session_id, start, stored)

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
        par.check_counts(limit=limit)
        if due_by is not None:
            due = (one for one in await self._due(due_by) if one.matches(scope, kind, status, due_by))
            return sorted((one for one in due if one.header.id > (after or "")), key=lambda one: one.header.id)[:limit]
        found: list[StoredSession] = []
        while len(found) < limit and (rows := await self._call("page", after or "")):
            page = [_listed(*row) for row in rows]
            found += [stored for stored in page if stored.matches(scope, kind, status, due_by)]
            after = rows[-1][0]
        return found[:limit]

    async def changes(self, cursor: str | None) -> par.StorageChanges:
        revisions = {stored.header.id: stored.revision for stored in await self.list(limit=sys.maxsize)}
        return par.StorageChanges("all", revisions, complete=True)

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        lease, deadline = _Lease(session_id), time.monotonic() + wait
        try:
            while not await self._call("queue", session_id, lease, self._life_ms):  # asking again keeps its place
                if time.monotonic() >= deadline:
                    await self.release(lease)
                    return None
                await asyncio.sleep(0.01)
        except BaseException:
            await self.release(lease)
            raise
        self._renewals[lease] = asyncio.create_task(self._renew(lease))
        return lease

    async def release(self, lease: Lease) -> None:
        if renewal := self._renewals.pop(lease, None):
            renewal.cancel()
        with suppress(ParError):  # if Redis is out of reach, the lease expires
            await self._call("release", lease.session_id, lease)
        if renewal:
            await asyncio.wait([renewal])

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        batch.check()
        state = {"seq": batch.start + len(batch.records), "revision": par.new_id("rev")}
        state |= {"updated_at": batch.updated_at, "status": batch.status, "wake_at": batch.wake_at}
        header, records = checksums.sealed_header(batch.header), checksums.sealed_records(batch)
        values = (int(batch.create), batch.start, header, json.dumps(state), *records)
        tail, standing = await self._call("append", batch.header.id, lease, *values)
        if conflict := batch.conflict(None if tail < 0 else tail):
            raise conflict
        return str(json.loads(standing)["revision"])

    async def delete(self, lease: Lease) -> None:
        await self._call("delete", lease.session_id, lease)

    async def close(self) -> None:
        await self._signals.close()
        await asyncio.gather(*map(self.release, tuple(self._renewals)))

    async def _due(self, due_by: int) -> Sequence[StoredSession]:
        """Every host asks for this all the time, so a row that has not changed is not parsed again."""
        if self._last_due is None:  # A store from before the sorted set gets it now, once.
            after = ""
            while after := await self._call("index", after):
                pass
        known, rows = self._last_due or {}, map(tuple, json.loads(await self._call("due", "", None, due_by)))
        self._last_due = {row: known.get(row) or _listed(*row) for row in rows}
        return [*self._last_due.values()]

    async def _renew(self, lease: Lease) -> None:
        while True:
            await asyncio.sleep(self._life_ms / 3000)
            with suppress(ParError):  # the next write finds out whether it was lost
                await self._call("renew", lease.session_id, lease, self._life_ms)

    async def _call(self, operation: str, id: str, lease: Lease | None = None, *values: Any) -> Any:
        names = ("ids", "headers", "states", "waking", "indexed", f"log:{id}", f"line:{id}", f"deadlines:{id}")
        arguments = [operation, id, lease.token if isinstance(lease, _Lease) else "", *values]
        call = asyncio.ensure_future(self._script([f"{self._prefix}:{name}" for name in names], arguments))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            while not call.done():  # or a write could land after its caller had moved on
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([call])
            call.exception()
            raise
        except (RedisError, UnicodeError) as error:
            if str(error).startswith("LEASELOST"):
                raise par.lease_lost(id) from None
            message, remedy = f"{self.location} failed: {str(error).rstrip('.')}.", "Check the server and `url`."
            raise ParError(message, category="external_failure", code="storage_failure", remedy=remedy) from error


def _listed(id: str, header: str, state: str) -> StoredSession:
    try:
        return StoredSession(SessionHeader.from_json(header), **json.loads(state))
    except ParError:  # One damaged session must not hide the rest.
        return StoredSession(SessionHeader(id, par.UNKNOWN_SCOPE, created_at=0), **json.loads(state))


@par.plugin(provides="session_storage")
async def redis(ctx: par.Context, config: Config) -> AsyncIterator[RedisStorage]:
    try:
        pool = BlockingConnectionPool.from_url(config.url.get_secret_value(), decode_responses=True, socket_timeout=10)
    except ValueError:  # whose text may quote the password
        raise ParError("`url` is not a Redis URL.", remedy="Write it as redis://:password@host:port/0.") from None
    storage = RedisStorage(Redis(connection_pool=pool), config)
    ctx.on_stop(pool.disconnect)
    yield storage
    await storage.close()
