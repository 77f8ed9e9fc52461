"""Reading logs through `sessions`, a page at a time, as far as they can be read."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from par_host import (
    ALL_SCOPES,
    AnyScope,
    ParError,
    SessionEvent,
    SessionHeader,
    SessionService,
    SessionStorage,
    StoredSession,
)
from par_host.toolkit import ScopedStorage
from par_host.toolkit.search_terms import has_phrases, snippet_of
from par_providers.queries.summary import Key, Summary, mark_of

PAGE = 256
STEP_CHARACTERS = 2**21
"""A page with more text is given in parts, since an index writes each in one statement."""
UNREADABLE = ("session_corrupt", "unsupported_format")
Texts = list[tuple[int, str]]
"""Searchable texts, each with its seq."""


@dataclass
class Found:
    summary: Summary
    hit: tuple[int, str] | None = None
    """In a search, the seq and the snippet of the first match."""


class Logs:
    def __init__(self, sessions: SessionService, storage: SessionStorage) -> None:
        self.sessions, self.storage = sessions, ScopedStorage(storage)
        self._indexed: dict[Key, tuple[SessionHeader, int]] = {}

    def live(self, scope: AnyScope) -> dict[Key, StoredSession]:
        """This host's open sessions, as they will be stored, but for those that an index is known to have whole."""
        found, indexed = {}, {}
        for it in self.sessions.list(scope=ALL_SCOPES):
            header = it.header
            if (known := self._indexed.get(key := (header.scope, header.id))) == (header, it.seq):
                indexed[key] = known
            elif scope in (ALL_SCOPES, header.scope):
                found[key] = StoredSession(header, it.seq, "", 0, it.status, it.wake_at)
        self._indexed = indexed
        return found

    def note_indexed(self, key: Key, session: StoredSession) -> None:
        """What an index has is stored, so any later catch-up finds it too."""
        self._indexed[key] = session.header, session.seq

    async def pages(
        self, id: str, scope: AnyScope, start: int, stop: int, *, backward: bool = False
    ) -> AsyncIterator[Sequence[SessionEvent]]:
        """Damage raises only once every event on the way to it has been given."""
        size = PAGE
        while True:
            low, high = (max(start, stop - size), stop) if backward else (start, min(start + size, stop))
            try:
                events = await self.sessions.read(id, low, high, scope=scope)
            except ParError as error:
                if error.code not in UNREADABLE or high - low <= 1:
                    raise
                size = (high - low) // 2
                continue
            yield events[::-1] if backward else events
            start, stop = (start, low) if backward else (high, stop)
            if start >= stop or len(events) < high - low:
                return
            await asyncio.sleep(0)  # a store in memory never yields

    async def advance(self, summary: Summary, target: StoredSession) -> AsyncIterator[Texts]:
        """Bring a summary up to `target`, giving the texts on the way. Raises `session_not_found`."""
        summary.status, summary.wake_at, summary.damage = target.status, target.wake_at, None
        try:
            async for events in self.pages(summary.id, summary.scope, summary.events, target.seq):
                texts, size = list[tuple[int, str]](), 0
                for event in events:
                    if text := summary.add(event):
                        texts.append((event.seq, text))
                    if (size := size + len(text)) > STEP_CHARACTERS or event is events[-1]:
                        summary.last = mark_of(event)
                        yield texts
                        texts, size = [], 0
        except ParError as error:
            if error.code not in UNREADABLE:
                raise
            where = "" if "seq" in error.details else f" It cannot be read from seq {summary.events} on."
            summary.damage = error.message + where

    async def finish(self, found: Found, target: StoredSession, phrases: Sequence[str]) -> bool:
        """Read and search the rest of a session. False if it has been deleted."""
        try:
            async for texts in self.advance(found.summary, target):
                if phrases and texts and not found.hit:
                    found.hit = await asyncio.to_thread(_first_hit, texts, phrases)
            if found.hit and not found.summary.is_current(found.hit[0]):  # It was rewound, so the search begins again.
                found.hit = None
                async for texts in self.advance(Summary.of(target.header), target):
                    current = [each for each in texts if found.summary.is_current(each[0])]
                    found.hit = found.hit or await asyncio.to_thread(_first_hit, current, phrases)
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return False
        return True


def _first_hit(texts: Texts, phrases: Sequence[str]) -> tuple[int, str] | None:
    return next(((seq, snippet_of(text, phrases)) for seq, text in texts if has_phrases(text, phrases)), None)
