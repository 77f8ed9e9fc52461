"""Queries over an index with this host's unflushed events on top, and taking deleted text out of it."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from par_host import AnyScope, ParError, SessionService, SessionStorage, StoredSession
from par_providers.queries import tables
from par_providers.queries.answers import View, answer
from par_providers.queries.catching_up import CatchUp, Index
from par_providers.queries.index_file import IndexFile
from par_providers.queries.reading import Found, Logs
from par_providers.queries.requests import Position, Request, Selection
from par_providers.queries.summary import Key, Summary
from par_providers.queries.tables import Deleted, Unusable

logger = logging.getLogger("par_host.queries")
NAME_LENGTH = 16
PAUSE_SECONDS = 1.0
"""How long deletions gather before the file is scrubbed of them, at least."""


class Indexed:
    def __init__(self, sessions: SessionService, storage: SessionStorage, folder: Path) -> None:
        self._logs, self._index = Logs(sessions, storage), IndexFile(file_of(storage, folder))
        self._first = True
        self._deleted: set[Deleted] = set()
        self._untidy, self._stopping = False, asyncio.Event()
        self._tidying: asyncio.Task[None] | None = None

    async def query(self, request: Request) -> Any:
        with suppress(Unusable):  # and it has been discarded
            return await answer(request, self._logs, self._view)
        try:
            return await answer(request, self._logs, self._view)
        except Unusable as error:
            raise ParError(
                f"The session index cannot be built: {error}.",
                category="external_failure",
                code="storage_failure",
                remedy='It needs a working disk and an SQLite with FTS5. Or set use = "scan".',
            ) from error

    def forget(self, id: str, scope: str | None) -> None:
        self._deleted.add((scope, id))
        self._tidy_soon()

    async def erase(self, scope: str) -> None:
        await _purge(self._index, (), scope)
        if own := self._index.path:  # a store that was moved has left an index under its old name
            await erase_from_folder(own.parent, scope, but=own)

    async def close(self) -> None:
        self._stopping.set()
        try:
            if self._tidying:
                await self._tidying
        finally:
            await self._index.close()

    @asynccontextmanager
    async def _view(self, scope: AnyScope) -> AsyncIterator[View]:
        index, live = self._index, self._logs.live(scope)  # first, so that one which closes meanwhile is in either
        async with index.held():
            try:
                await self._catch_up()
                yield Overlay(self._logs, index, live, await index.run(tables.summaries, live) if live else {})
            except Unusable as error:
                logger.info("The session index is being rebuilt: %s", error)
                await index.discard()
                raise

    async def _catch_up(self) -> None:
        cursor = await self._index.run(tables.prepare)
        if deleted := set(self._deleted):
            recheck = await self._any_stored(deleted)
            await self._index.run(tables.drop, deleted, recheck=recheck)
            self._deleted -= deleted
            cursor = None if recheck else cursor
        catch_up = CatchUp(self._logs, self._index)
        await catch_up.run(cursor, damaged_too=self._first)  # mending a log need not change its revision
        self._first = False
        if catch_up.removed:
            self._tidy_soon()

    async def _any_stored(self, deleted: Collection[Deleted]) -> bool:
        """Whether one of these deleted sessions may have been made again. The caller holds the index."""
        try:
            return any([scope is None or await self._logs.storage.log(id, scope).stat() for scope, id in deleted])
        except ParError:
            return True

    def _tidy_soon(self) -> None:
        self._untidy = True
        if self._tidying is None or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy(), name="par-index")

    async def _tidy(self) -> None:
        pause = PAUSE_SECONDS
        while self._untidy:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            deleted, self._deleted, self._untidy, began = self._deleted, set(), False, time.monotonic()
            try:
                await _purge(self._index, deleted, None, self._any_stored)
            except ParError as error:
                logger.warning("Deleted sessions remain in the index: %s", error)
            pause = max(PAUSE_SECONDS, 10 * (time.monotonic() - began))  # a scrub rewrites the whole file


def file_of(storage: SessionStorage, folder: Path) -> Path | None:
    if storage.location is None:
        return None
    name = hashlib.sha256(storage.location.encode(errors="surrogatepass")).hexdigest()[:NAME_LENGTH]
    return folder / f"sessions-{name}.db"


async def erase_from_folder(folder: Path, scope: str, but: Path | None = None) -> None:
    for path in {path.with_suffix(".db") for path in folder.glob(f"sessions-{'[0-9a-f]' * NAME_LENGTH}.db*")} - {but}:
        index = IndexFile(path)
        try:
            await _purge(index, (), scope)
        finally:
            await index.close()


async def _purge(
    index: IndexFile,
    deleted: Collection[Deleted],
    scope: str | None,
    any_stored: Callable[[Collection[Deleted]], Awaitable[bool]] | None = None,
) -> None:
    if index.exists():
        async with index.held():
            try:
                await index.run(tables.prepare)
                await index.run(tables.drop, deleted, scope, recheck=any_stored is None or await any_stored(deleted))
                await index.run(tables.scrub)
            except (Unusable, ParError):  # as on a full disk
                await index.discard()


class Overlay:
    def __init__(self, logs: Logs, index: Index, live: dict[Key, StoredSession], known: dict[Key, Summary]) -> None:
        self._logs, self._index = logs, index
        self._known = {key: summary for key, summary in known.items() if summary.is_of(live[key].header)}
        self._ahead = {key: it for key, it in live.items() if key not in self._known or it.seq > known[key].events}
        for key in live.keys() - self._ahead.keys():
            logs.note_indexed(key, live[key])

    async def find(
        self, selection: Selection, before: Position | None, limit: int | None, phrases: Sequence[str]
    ) -> list[Found]:
        indexed = await self._index.find(selection, before, limit and limit + len(self._ahead), phrases)
        found = [one for one in indexed if one.summary.key not in self._ahead]
        for key, target in self._ahead.items():
            if selection.ids is not None and target.header.id not in selection.ids:
                continue
            one = Found(deepcopy(self._known.get(key)) or Summary.of(target.header))
            if phrases and key in self._known:
                one.hit = await self._index.first_hit(key, phrases)
            if await self._logs.finish(one, target, phrases) and one.summary.passes(selection, before):
                found.append(one)
        return found
