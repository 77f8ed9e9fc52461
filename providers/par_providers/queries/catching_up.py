"""Bringing an index level with its store. Each batch is a transaction, so an interrupted run loses at most one."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Protocol

from par_host import ParError, StorageChanges, StoredSession
from par_host.toolkit import ScopedStorage
from par_providers.queries.answers import View
from par_providers.queries.reading import UNREADABLE, Logs, Texts
from par_providers.queries.summary import Key, Summary, mark_of
from par_providers.queries.tables import UNFINISHED, Batch

BATCH_SESSIONS = 250
BATCH_CHARACTERS = 2**21


class Index(View, Protocol):
    async def compare(self, changes: StorageChanges, damaged_too: bool) -> tuple[list[str], list[str]]:
        """The sessions that are gone, and those to read."""

    async def indexed(self, names: Collection[str]) -> dict[str, tuple[Summary, str]]:
        """What it has of the sessions that are about to be read, each with its revision."""

    async def write(self, batch: Batch) -> list[str]:
        """Gives the sessions that it left out, because another host has changed them since `indexed`."""

    async def first_hit(self, key: Key, phrases: Sequence[str]) -> tuple[int, str] | None: ...


class CatchUp:
    def __init__(self, logs: Logs, index: Index) -> None:
        self._logs, self._index = logs, index
        self._batch, self._size = Batch(), 0
        self._lost: set[str] = set()
        self.removed = False

    async def run(self, cursor: str | None, *, damaged_too: bool) -> None:
        storage = self._logs.storage.raw
        changes = await getattr(storage, "changes_and_deletions", storage.changes)(cursor)
        logs = {key: each for key, each in changes.revisions.items() if not key.startswith(ScopedStorage.FILES)}
        changes = replace(changes, revisions=logs)
        self._batch.removed, stale = await self._index.compare(changes, damaged_too)
        if stale or self._batch.removed or changes.cursor != cursor:
            await self.update(stale, changes.cursor)

    async def update(self, stale: list[str], cursor: str | None = None) -> None:
        """Makes the index agree with the store about these sessions, and then moves its cursor."""
        while True:
            await self._update_all(stale)
            self._batch.cursor = None if self._lost else cursor
            await self._commit()
            if not self._lost:
                return
            stale, self._lost = list(self._lost), set()

    async def _update_all(self, stale: list[str]) -> None:
        for start in range(0, len(stale), BATCH_SESSIONS):
            if start:
                await self._commit()
            group = stale[start : start + BATCH_SESSIONS]
            known = await self._index.indexed(group)
            for name in group:
                await self._update(name, known.get(name))
                await asyncio.sleep(0)  # a store in memory never yields

    async def _update(self, name: str, known: tuple[Summary, str] | None) -> None:
        """`name` is what the store calls the session."""
        try:
            if stored := await self._logs.storage.describe(name):
                if known and known[1] == stored.revision and known[0].is_of(stored.header) and not known[0].damage:
                    return
                if known and not await self._only_grew(*known, stored):
                    self._batch.removed.append(name)
                    known = None
                await self._read(name, known[0] if known else Summary.of(stored.header), stored)
                return
        except ParError as error:
            if error.code != "session_not_found":
                raise
        self._batch.put.pop(name, None)
        self._batch.removed.append(name)

    async def _read(self, name: str, summary: Summary, stored: StoredSession) -> None:
        texts: Texts = []
        async for more in self._logs.advance(summary, stored):
            texts += more
            self._size += sum(len(text) + 100 for _, text in more)
            if self._size > BATCH_CHARACTERS:
                self._batch.put[name] = (summary, UNFINISHED, texts)
                await self._commit()
                if name in self._lost:
                    return
                texts = []
        finished = summary.damage or summary.events == stored.seq
        self._batch.put[name] = (summary, stored.revision if finished else UNFINISHED, texts)

    async def _only_grew(self, summary: Summary, revision: str, stored: StoredSession) -> bool:
        appended = revision not in (UNFINISHED, stored.revision)
        if not summary.is_of(stored.header) or stored.seq < summary.events + appended:
            return False
        if not summary.events:
            return True
        try:
            last = await self._logs.sessions.read(summary.id, summary.events - 1, summary.events, scope=summary.scope)
        except ParError as error:
            if error.code not in UNREADABLE:
                raise
            return False
        return [mark_of(event) for event in last] == [summary.last]

    async def _commit(self) -> None:
        batch, self._batch, self._size = self._batch, Batch(), 0
        self.removed |= bool(batch.removed)
        self._lost.update(await self._index.write(batch))
