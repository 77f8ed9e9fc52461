"""The registry of live sessions, and the leases behind them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    UNKNOWN_SCOPE,
    AnyScope,
    Context,
    EventService,
    LogicalSession,
    ParError,
    ProjectionPort,
    SessionDeleted,
    SessionHeader,
    SessionStorage,
    SessionTip,
    check_name,
    new_id,
    now_ms,
)
from par_host.toolkit import StoredLog
from par_providers.sessions.archive import Archive
from par_providers.sessions.leases import AccessCheck, Key, KeyedLock, may_exist, must_be_new, must_exist, taken
from par_providers.sessions.projections import Fold, Projection
from par_providers.sessions.reading import CachedState, LogReader, StateCache
from par_providers.sessions.removal import Removal
from par_providers.sessions.session import Session, check_seq
from par_providers.sessions.state import LogState
from par_providers.sessions.writing import LogWriter

S = TypeVar("S")
logger = logging.getLogger("par_host.sessions")
_blocks: ContextVar[tuple[object, ...]] = ContextVar("exclusive_blocks", default=())


class Config(BaseModel):
    wait: float = Field(default=30, ge=0, description="Seconds to wait for a session that another holds.")
    warm_sessions: int = Field(default=1000, ge=0, description="How many closed sessions stay in memory.")
    warm_mb: float = Field(default=64, ge=0, description="How much message text these may hold together.")
    retention_days: float | None = Field(default=None, gt=0, description="Delete finished sessions idle this long.")


class Sessions(Archive):
    def __init__(self, storage: SessionStorage, events: EventService, config: Config) -> None:
        super().__init__(storage, config.wait)
        self._events, self._wait = events, config.wait
        self._cache = StateCache(config.warm_sessions, config.warm_mb * 2**20)
        self._opening, self._turns = KeyedLock(), KeyedLock()
        self._projections: list[Projection[Any]] = []
        self.removal = Removal(self._storage, self._leases, self._live, self._forget)

    def bind(self, owner: Context) -> "_PluginView":
        return _PluginView(self, owner)

    async def create(
        self,
        id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        kind: str = "conversation",
        parent: LogicalSession | None = None,
    ) -> Session:
        return await self._make(
            _new_header(id, scope, kind, parent.header if parent else None), None, is_new=id is None
        )

    async def fork(
        self,
        source: LogicalSession | str,
        boundary: int | None = None,
        child_id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> Session:
        if not isinstance(source, str):
            scope, source = source.header.scope, self._own(source).id
        log, stored = await self._stored(source, scope)
        length = stored.seq if boundary is None else check_seq(boundary) + 1
        if length > stored.seq:
            raise ParError(
                f"The session {source!r} has {stored.seq} events, so seq {boundary} is no boundary.",
                code="invalid_boundary",
                remedy="Give the seq of the last event to keep, or none to keep all.",
            )
        child = _new_header(child_id, stored.header.scope, stored.header.kind)
        header = replace(child, parent=source, inherited=length, depth=stored.header.depth)
        state, inherited = await LogReader(log, stored.header).replay(length)
        async with AsyncExitStack() as making:
            if copies := self._copies(stored.header, inherited):
                if await self._storage.log(header.id, header.scope).stat():
                    raise taken(header.id)
                await self._store_files(header, copies, making)
            return await self._make(header, (state, inherited), is_new=child_id is None)

    async def _make(
        self, header: SessionHeader, seed: tuple[LogState, Sequence[str]] | None, *, is_new: bool
    ) -> Session:
        log = self._storage.log(header.id, header.scope, is_new=is_new)
        if (header.scope, header.id) in self._opening and await log.stat():  # Whoever is ahead may wait for long.
            raise taken(header.id)
        try:
            session = await self._take(log, must_be_new, lambda: header, min(self._wait, 1))
        except ParError as error:
            if error.code == "session_busy":  # Another host is making it.
                raise taken(header.id) from None
            raise
        try:
            if seed:
                session._inherit(*seed)
            await session._writer.flush()
        except BaseException:
            await self._close_quietly(session)
            raise
        return session

    async def open(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Session:
        session = await self._take(self._storage.log(id, await self._scope_of(id, scope)), must_exist, None, self._wait)
        if session._holders == 1 and not session._writer.lost:  # So no turn is live.
            session._end_cut_off_turn()
        return session

    @asynccontextmanager
    async def exclusive(
        self,
        id: str | None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        create: bool = False,
        kind: str = "conversation",
        parent: SessionHeader | None = None,
        wait: float | None = None,
    ) -> AsyncIterator[Session]:
        wait = self._wait if wait is None else wait
        deadline, outer = time.monotonic() + wait, _blocks.get()
        if id is None and create:
            header = _new_header(None, scope, kind, parent)
            log = self._storage.log(header.id, header.scope, is_new=True)
        else:
            id = check_name("session id", id)
            scope = await self._scope_of(
                id, parent.scope if parent else scope, if_new=DEFAULT_SCOPE if create else None
            )
            log = self._storage.log(id, scope)
        if self._block_of.get(key := (log.scope, log.id)) in outer:
            raise ParError(
                f"A turn of the session {id!r} was started from inside one of its own, and would wait forever.",
                code="session_reentered",
                remedy="Use another session for the inner turn.",
            )
        if not await self._turns.acquire(key, wait):
            raise self._leases.busy(log.id)
        try:
            check, new = may_exist if create else must_exist, partial(_new_header, log.id, log.scope, kind, parent)
            session = await self._take(log, check, new, max(deadline - time.monotonic(), 0))
            self._block_of[key] = block = object()
            _blocks.set((*outer, block))
            try:
                yield session
            except BaseException:
                del self._block_of[key]
                await self._close_quietly(session)
                raise
            del self._block_of[key]
            if not session._holders and session._writer.queue:  # The host has stopped under the turn.
                await session._writer.flush()
            await self.close(session)
        finally:
            _blocks.set(outer)
            self._turns.release(key)

    async def due(self, kind: str | None = None) -> Sequence[SessionTip]:
        self._leases.check_running()
        return sorted(await self._storage.due(kind, now_ms()), key=attrgetter("wake_at"))

    async def claim(self, kind: str) -> Session | None:
        for tip in await self.due(check_name("kind", kind)):
            if session := await self._claim((tip.header.scope, tip.header.id), kind):
                return session
        return None

    async def _claim(self, key: Key, kind: str) -> Session | None:
        if key in self._live or key in self._opening or key in self._turns:
            return None
        try:
            session = await self._take(self._storage.log(key[1], key[0]), must_exist, None, 0)
        except ParError as error:
            if error.code in ("session_corrupt", "unsupported_format"):
                logger.error("A session that is due cannot be claimed: %s", error)
            elif error.code not in ("session_busy", "session_not_found"):
                raise
            return None
        if session.header.kind == kind and session.wake_at is not None and session.wake_at <= now_ms():
            return session
        await self.close(session)  # Another host did the work between the listing and the lease.
        return None

    async def flush(self, session: LogicalSession) -> None:
        own = self._own(session)
        own._check_open()
        await own._writer.flush()

    async def close(self, session: LogicalSession) -> None:
        own = self._own(session)
        # An extra `close` must not free an `exclusive` block's lease.
        turns_own = own._holders == 1 and own._key in self._block_of
        if not turns_own and (closing := self._let_go(own)):
            try:
                if failure := await asyncio.shield(closing):
                    raise failure
            except asyncio.CancelledError:
                if own.header.parent and not own._writer.revision:  # Whoever takes its parent next must find it.
                    await asyncio.wait([closing])
                raise
        elif own._holders:
            await own._writer.flush()

    async def delete(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        # Only an operator may delete a session whose header is damaged, since that may hide its scope.
        lenient = scope in (ALL_SCOPES, UNKNOWN_SCOPE)
        await self.removal.delete(id, await self._scope_of(id, scope), lenient=lenient)

    def register_projection_port(self, port: ProjectionPort[S]) -> Projection[S]:
        return Projection(port, self._projections, self._project)

    async def _project(self, projection: Projection[Any], session: LogicalSession | str, scope: AnyScope) -> Any:
        if not isinstance(session, str):
            return await self._own(session)._project(projection)
        log, stored = await self._stored(session, scope)
        read = LogReader(log, stored.header).events
        return await Fold(projection.port, stored.header).catch_up(read, lambda: stored.seq)

    def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Session | None:
        if scope is not ALL_SCOPES:
            return self._live.get((scope, id))
        if len(scopes := [key[0] for key in self._live if key[1] == id]) > 1:
            raise self._storage.ambiguous(id, scopes)
        return self._live[scopes[0], id] if scopes else None

    def list(self, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Session]:
        return [session for session in self._live.values() if scope in (ALL_SCOPES, session.header.scope)]

    async def shut_down(self) -> None:
        """Flush and close whatever is still open. One failure keeps no other session from being written."""
        self._leases.stopped = True
        for session in self.list(scope=ALL_SCOPES):
            session._holders = 1
            self._let_go(session)
        await self._leases.settle()

    async def _take(
        self, log: StoredLog, check: AccessCheck, new: Callable[[], SessionHeader] | None, wait: float
    ) -> Session:
        """Share the live session, or lease and load it.

        `new` makes its header once it is known not to exist, so that it is younger than one that was deleted meanwhile.
        """
        deadline, key = time.monotonic() + wait, (log.scope, log.id)
        await self._opening.acquire(key, None)  # Those ahead have their own deadlines.
        try:
            if session := self._live.get(key):
                check(log, True)
                session._holders += 1
                return session
            lease, stored = await self._leases.take(log, check, max(deadline - time.monotonic(), 0))
            try:
                header = stored.header if stored else new() if new else None
                assert header, "The check refuses a missing session unless it is to be made."
                reader = LogReader(log, header)
                state, last = await self._cache.take(stored, reader) if stored else (LogState(), None)
                self._leases.check_running()
            except BaseException:
                await self._leases.give_back(lease)
                raise
            writer = LogWriter(log, lease, header, stored, self._files(header))
            session = self._live[key] = Session(header, stored, state, last, reader, writer, self._projections)
            return session
        finally:
            self._opening.release(key)

    async def _close_quietly(self, session: Session) -> None:
        """For one who has an error to raise already."""
        try:
            await self.close(session)
        except ParError as error:
            logger.warning("The session %r was closed with events unwritten: %s", session.id, error)

    def _let_go(self, session: Session) -> "asyncio.Task[ParError | None] | None":
        """Drop one hold. After the last, the returned task writes what is left and frees the lease."""
        if session._holders != 1:
            session._holders = max(session._holders - 1, 0)
            return None
        session._holders = 0
        del self._live[session._key]
        closing = self._closing[session._key] = session._writer.close(partial(self._retire, session))
        return self._leases.tracked(closing)

    async def _retire(self, session: Session) -> None:
        writer = session._writer
        if self._closing.get(session._key) is asyncio.current_task():
            del self._closing[session._key]
        if writer.revision and not writer.queue and not writer.lost:
            self._cache.put(CachedState(session.header, writer.revision, session._state, session._last_record))
        await self._leases.release(writer.lease)

    def _forget(self, id: str, scope: str) -> None:
        self._cache.drop((scope, id))
        self._events.publish(SessionDeleted(session_id=id, scope=None if scope == UNKNOWN_SCOPE else scope))

    def _own(self, session: LogicalSession) -> Session:
        if not isinstance(session, Session) or (session._holders and self._live.get(session._key) is not session):
            raise ParError(
                f"{session!r} is not a session of this host.", remedy="Pass what its `create` or `open` returned."
            )
        return session


def _new_header(id: str | None, scope: AnyScope, kind: str, parent: SessionHeader | None = None) -> SessionHeader:
    id = new_id("s") if id is None else id
    if parent:
        return SessionHeader(id, parent.scope, kind, parent=parent.id, depth=parent.depth + 1)
    return SessionHeader(id, DEFAULT_SCOPE if scope is ALL_SCOPES else scope, kind)


class _PluginView:
    """The service as one plugin sees it: its projections go when it stops."""

    def __init__(self, sessions: Sessions, owner: Context) -> None:
        self._sessions, self._owner = sessions, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sessions, name)

    def register_projection_port(self, port: ProjectionPort[S]) -> Projection[S]:
        projection = self._sessions.register_projection_port(port)
        self._owner.on_stop(projection.remove)
        return projection
