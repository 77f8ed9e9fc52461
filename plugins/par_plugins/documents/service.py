"""The `documents` service."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from par_host import ALL_SCOPES, DEFAULT_SCOPE, AnyScope, Context, Ingested, ParError, Passage, SearchMode
from par_plugins.documents import citations
from par_plugins.documents.config import Config, Name
from par_plugins.documents.formats import Formats
from par_plugins.documents.ingestion import Ingestion
from par_plugins.documents.store import ChunkStore, chunks_of

_MAX_DEPTH = 1000  # A search looks this far past the chunks of a file that is only half stored.
_NAME = TypeAdapter(Name)


class Documents:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config = ctx, config
        self._one_file_at_a_time = asyncio.Lock()

    async def ingest(
        self, *paths: str | os.PathLike[str], scope: AnyScope = DEFAULT_SCOPE, collection: str | None = None
    ) -> AsyncIterator[Ingested]:
        tops = [_absolute(path) for path in paths]
        store = ChunkStore(self._ctx.memory, DEFAULT_SCOPE if scope is ALL_SCOPES else scope, self._named(collection))
        formats = await asyncio.to_thread(Formats, self._config.loaders)
        ingestion = Ingestion(self._ctx, self._config, formats, store, self._one_file_at_a_time)
        async with aclosing(ingestion.run(tops)) as results:
            async for result in results:
                yield result

    async def search(
        self,
        query: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 5,
        mode: SearchMode = "auto",
    ) -> Sequence[Passage]:
        name, shared = self._named(collection), self._config.shared_scope

        async def within(scope: AnyScope, depth: int = limit) -> list[Passage]:
            hits = await self._ctx.memory.search(
                query, scope=scope, collection=chunks_of(name), metadata=metadata, limit=depth, mode=mode
            )
            found = [each for hit in hits if (each := await ChunkStore(self._ctx.memory, hit.scope, name).passage(hit))]
            if len(found) < limit and len(hits) == depth < _MAX_DEPTH:
                return await within(scope, min(depth * 4, _MAX_DEPTH))
            return found[:limit]

        own = await within(scope)
        others = await within(shared) if shared and scope not in (shared, ALL_SCOPES) else []
        if not (own and others):
            return own or others
        # Two searches' scores do not compare, so they take turns by rank.
        ranked = [replace(each, score=1 / rank) for found in (own, others) for rank, each in enumerate(found, 1)]
        return sorted(ranked, key=lambda each: -each.score)[:limit]

    async def sources(self, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Passage]:
        return await citations.of_latest_turn(self._ctx, session_id, scope)

    def _named(self, collection: str | None) -> str:
        if collection is None:
            return self._config.collection
        try:
            return _NAME.validate_python(collection, strict=True)
        except ValidationError:
            remedy = "Use 1 to 200 characters, with no control ones."
            raise ParError(f"{collection!r:.80} names no collection.", remedy=remedy) from None


def _absolute(path: str | os.PathLike[str]) -> Path:
    # An empty one, as from a variable that is not set, would mean the whole working directory.
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise ParError(f"{path!r:.80} is not a path.", remedy="Give each file or folder as an argument of its own.")
    return Path(os.path.abspath(os.path.expanduser(path)))
