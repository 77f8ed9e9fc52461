"""What the sessions service does with whole stored logs, without opening them."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    AnyScope,
    Damage,
    Imported,
    ParError,
    RecordBatch,
    SessionEvent,
    SessionHeader,
    SessionStorage,
    SessionTip,
    StoredSession,
    check_name,
    new_id,
    now_ms,
)
from par_host.toolkit import ScopedStorage, StoredLog
from par_providers.sessions import records
from par_providers.sessions.files import Files, named_by, named_in
from par_providers.sessions.leases import Key, Leases, may_exist, must_be_new, not_found, taken
from par_providers.sessions.reading import PAGE, LogReader
from par_providers.sessions.rebuilding import Salvage, first_line, parse_export
from par_providers.sessions.removal import Removal
from par_providers.sessions.session import Session, check_seq

Copies = Mapping[str, Callable[[], Awaitable[bytes | None]]]
"""By digest, what gives the bytes of a file, or None if they are lost."""


class Archive:
    removal: Removal

    def __init__(self, storage: SessionStorage, wait: float) -> None:
        self._storage, self._leases = ScopedStorage(storage), Leases(storage, wait)
        self._live: dict[Key, Session] = {}
        self._block_of: dict[Key, object] = {}
        self._closing: dict[Key, asyncio.Task[ParError | None]] = {}

    async def _in_memory(self, key: Key) -> Session | None:
        """None if the store must be read: the session is not live, or is only kept for a write that has failed."""
        if key not in self._live and key in self._closing:  # Its last events are on their way.
            await asyncio.wait([self._closing[key]])
        live = self._live.get(key)
        return live if live and (key in self._block_of or not live._writer.in_doubt) else None

    async def headers(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[SessionHeader]:
        found = [stored.header async for stored in self._storage.list(scope)]
        found = [header for header in found if not header.id.startswith(ScopedStorage.FILES)]
        for header in sorted(found, key=attrgetter("id", "scope")):
            yield header

    async def ids(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        async for header in self.headers(scope=scope):
            yield header.id

    async def tips(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[SessionTip]:
        async for stored in self._storage.list(scope):
            if not stored.header.id.startswith(ScopedStorage.FILES):
                yield SessionTip(stored.header, stored.seq, stored.status, stored.wake_at)

    async def tip(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionTip:
        scope = await self._scope_of(id, scope)
        found = await self._in_memory((scope, id)) or await _existing(self._storage.log(id, scope))
        return SessionTip(found.header, found.seq, found.status, found.wake_at)

    async def read(
        self, id: str, start: int = 0, stop: int | None = None, *, scope: AnyScope = DEFAULT_SCOPE
    ) -> Sequence[SessionEvent]:
        scope = await self._scope_of(id, scope)
        if live := await self._in_memory((scope, id)):
            return await live.snapshot_events(start, stop)
        stored = await _existing(log := self._storage.log(id, scope))
        stop = stored.seq if stop is None else min(check_seq(stop), stored.seq)
        return await LogReader(log, stored.header).events(check_seq(start), stop)

    async def read_file(self, id: str, digest: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bytes:
        return await self._files((await self._stored(id, scope))[1].header).read(check_name("file id", digest))

    async def export(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[str]:
        log, stored = await self._stored(id, scope)
        reader = LogReader(log, stored.header)
        copy, seen = partial(self._copy, stored.header), set[str]()
        yield first_line(stored)
        for start in range(0, stored.seq, PAGE):
            for event in await reader.events(start, min(start + PAGE, stored.seq)):
                line, carried = records.line_of(event), []
                for digest in named_by(event.type, event.data):
                    if digest not in seen and (data := await copy(digest)) is not None:
                        carried.append(f'"{digest}":"{b64encode(data).decode()}"')
                    seen.add(digest)
                yield f'{line[:-1]},"files":{{{",".join(carried)}}}}}' if carried else line

    async def import_(
        self, lines: Iterable[str] | AsyncIterable[str], *, id: str | None = None, scope: str | None = None
    ) -> Imported:
        batch, carried = await parse_export(lines)
        renamed = {name: value for name, value in (("id", id), ("scope", scope)) if value is not None}
        header = replace(batch.header, **renamed)  # type: ignore[arg-type]
        batch = replace(batch, header=header)

        log = self._storage.log(header.id, header.scope)
        async with self._leases.held(log, may_exist, self._leases.wait) as (lease, stored):
            if stored:
                if replace(stored.header, version=header.version) != header:
                    raise taken(header.id)
                await self._check_prefix(log, stored, batch.records)
                batch = replace(batch, start=stored.seq, records=batch.records[stored.seq :], create=False)
            copies = {digest: partial(asyncio.sleep, 0, data) for digest, data in carried.items()}
            async with AsyncExitStack() as making:
                await self._store_files(header, copies, None if stored else making)
                if batch.create or batch.records:
                    await log.append(lease, batch)
        return Imported(header, batch.create, len(batch.records))

    async def _check_prefix(self, log: StoredLog, stored: StoredSession, incoming: Sequence[str]) -> None:
        reader, shared = LogReader(log, stored.header), min(stored.seq, len(incoming))
        for start in range(0, shared, PAGE):
            for event in await reader.events(start, min(start + PAGE, shared)):
                if event != reader.decode(incoming[event.seq], event.seq)[0]:
                    raise ParError(
                        f"The session {stored.header.id!r} is here already, and differs from seq {event.seq} on.",
                        code="session_exists",
                        remedy="Import it under another id.",
                    )

    async def verify(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Damage]:
        header, log = await self._walk(id, scope, keep=False)
        for digest, seq in log.files.items():
            if await self._files(header).find(digest, even_damaged=True) is None:
                log.damage.append(Damage(seq, f"its file {digest} is missing or damaged"))
        return log.damage

    async def salvage(self, id: str, copy_id: str | None = None, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionHeader:
        copy_id = new_id("s") if copy_id is None else check_name("session id", copy_id)
        source, log = await self._walk(id, scope, keep=True)
        header, now = SessionHeader(copy_id, source.scope, source.kind, depth=source.depth), now_ms()
        log.answer_pending(now)
        if log.state.turn_is_open:
            log.add("turn/end", now, {"status": "interrupted"})
        log.add("session/salvaged", now, {"source": id, "damaged": [damage.seq for damage in log.damage]})
        status = log.state.turn.status if log.state.turn else None
        copy = self._storage.log(copy_id, header.scope)
        copies = {digest: partial(self._files(source).find, digest, even_damaged=True) for digest in log.files}
        async with self._leases.held(copy, must_be_new, 0) as (lease, _), AsyncExitStack() as making:
            await self._store_files(header, copies, making)
            await copy.append(lease, RecordBatch(header, 0, log.records, now, status, create=True))
        return header

    def _files(self, header: SessionHeader) -> Files:
        return Files(self._storage, self._leases, header)

    def _copies(self, source: SessionHeader, lines: Iterable[str]) -> Copies:
        return {digest: partial(self._copy, source, digest) for digest in named_in(lines)}

    async def _copy(self, source: SessionHeader, digest: str) -> bytes | None:
        """Raises if the bytes are gone because their session has been deleted meanwhile."""
        if (data := await self._files(source).find(digest)) is None:
            await self._stored(source.id, source.scope)
        return data

    async def _store_files(self, header: SessionHeader, copies: Copies, making: AsyncExitStack | None) -> None:
        """One at a time, ahead of the events. A session that is new must be stored by the time that `making` ends."""
        if copies and making:
            await making.enter_async_context(self.removal.making(header))
        for digest, fetch in copies.items():
            if (data := await fetch()) is not None:
                await self._files(header).write(digest, data)

    async def _walk(self, id: str, scope: AnyScope, *, keep: bool) -> tuple[SessionHeader, Salvage]:
        log, scope = Salvage(keep=keep), await self._scope_of(id, scope)
        source = self._storage.log(id, scope)
        try:
            stored = await self._stat(source, strict=keep)
        except ParError as error:  # A listing still shows a session whose header is damaged, as well as it can.
            if error.code != "session_corrupt":
                raise
            if (listed := await source.describe()) is None or listed.header.scope != scope:
                raise not_found(id, scope) from None
            stored = listed
            log.damage.append(Damage(None, error.message))
        LogReader(source, stored.header)  # This refuses a newer format, which is no damage.

        async def walk(start: int, stop: int) -> None:
            try:
                found = await source.read(start, stop)
            except ParError as error:
                if error.code != "session_corrupt":
                    raise
                found = ()
            if len(found) == stop - start:
                for position, record in enumerate(found, start):
                    log.offer(position, record)
            elif stop - start == 1:
                log.lose(start, "the record is missing, changed or unreadable")
            else:
                await walk(start, middle := (start + stop) // 2)
                await walk(middle, stop)

        for start in range(0, stored.seq, PAGE):
            await walk(start, min(start + PAGE, stored.seq))
            await asyncio.sleep(0)
        return stored.header, log

    async def _stored(self, id: str, scope: AnyScope) -> tuple[StoredLog, StoredSession]:
        log = self._storage.log(id, await self._scope_of(id, scope))
        return log, await self._stat(log)

    async def _stat(self, log: StoredLog, *, strict: bool = True) -> StoredSession:
        """What storage has, once it has all that this host has appended. If not `strict`, a failed write is no bar."""
        if live := self._live.get((log.scope, log.id)):
            with suppress(*() if strict else (ParError,)):
                await live._writer.flush()
        return await _existing(log)

    async def _scope_of(self, id: str, scope: AnyScope, *, if_new: str | None = None) -> str:
        """The scope that a caller means, with both names checked. Only `ALL_SCOPES` has to ask the store."""
        check_name("session id", id)
        if scope is not ALL_SCOPES:
            return check_name("scope", scope)
        if found := await self._storage.scope_of(id, [key[0] for key in self._live if key[1] == id]) or if_new:
            return found
        raise not_found(id, scope)


async def _existing(log: StoredLog) -> StoredSession:
    if stored := await log.stat():
        return stored
    raise not_found(log.id, log.scope)
