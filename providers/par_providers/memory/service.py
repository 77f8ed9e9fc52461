"""The `memory` service, on any `Store`."""

import asyncio
import math
import re
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, get_args

from par_host import (
    DEFAULT_COLLECTION,
    DEFAULT_SCOPE,
    AnyScope,
    Context,
    Memory,
    MemoryFields,
    MemoryUpserted,
    ParError,
    RunContext,
    SearchMode,
    StoredMemory,
    check_name,
    new_id,
    now_ms,
)
from par_host.toolkit.search_terms import one_line
from par_providers.memory.checks import (
    MAX_CONTENT,
    MAX_FOUND,
    MAX_LISTED,
    checked,
    checked_whole,
    count,
    filter_of,
    known,
    require,
)
from par_providers.memory.store import Entry, Filter, Hit, Store, Vector, conflict, text_of

MAX_EMBEDDED = 8000
"""Only this many characters of a text are embedded, since endpoints refuse what is past their window."""
BATCH = 256
FUSION_K = 60
OVER_FETCH = 3
QUERY_READ = 8000
"""How many characters of a query count."""
INDEX_LINE = 80


class Embedder:
    def __init__(self, ctx: Context, model: str | None) -> None:
        self._ctx, self.model = ctx, model

    async def entries(self, memories: Sequence[Memory]) -> list[Entry]:
        if not self.model:
            return [Entry(memory, None) for memory in memories]
        texts: dict[str, dict[str, None]] = {}  # Each scope may have a key of its own.
        for memory in memories:
            if text := text_of(memory):
                texts.setdefault(memory.scope, {})[text] = None
        vectors: dict[tuple[str, str], Vector] = {}
        for scope, unique in texts.items():
            listed = list(unique)
            for start in range(0, len(listed), BATCH):
                batch = listed[start : start + BATCH]
                vectors.update(zip([(scope, text) for text in batch], await self.vectors(batch, scope), strict=True))
        return [Entry(memory, vectors.get((memory.scope, text_of(memory)))) for memory in memories]

    async def vectors(self, texts: Sequence[str], scope: str | None = None) -> list[Vector]:
        model = self.required()
        if (providers := self._ctx.get("providers")) is None:
            raise ParError(
                f"The embedding model {model} needs the `providers` service.",
                code="no_embedding_model",
                remedy="Enable [services.providers], or remove `embedding_model`.",
            )
        run = RunContext(scope=scope) if scope else None
        found = await providers.embed(model, [_beginning(text) for text in texts], run=run)
        return await asyncio.to_thread(lambda: [_unit(model, values) for values in found])

    def required(self) -> str:
        if not self.model:
            raise ParError(
                "The memory service has no embedding model.",
                code="no_embedding_model",
                remedy='Set embedding_model = "<provider>/<model>" under [services.memory].',
            )
        return self.model


def model_changed(stored: str, wanted: str) -> ParError:
    cause = f"were embedded by {stored}" if stored else "were stored with no embedding model"
    return ParError(
        f"Some memories {cause}, and the model is now {wanted}.",
        code="embedding_model_changed",
        remedy="Run `par memory reembed`. Search by keyword works meanwhile.",
    )


def _unit(model: str, values: Sequence[float]) -> Vector:
    length = math.hypot(*values) or 1.0
    if not math.isfinite(length):
        raise ParError(
            f"The embedding model {model} gave a number that is not finite.",
            category="external_failure",
            remedy="Check the model, or use another.",
        )
    return Vector(f"{model} ({len(values)})", array("f", [value / length for value in values]))


class Memories:
    """Its plugin requires `events`, has `providers` as optional, and calls `erase` from an `erase_scope` hook."""

    def __init__(self, ctx: Context, store: Store, embedding_model: str | None) -> None:
        self._events, self._store, self._embedder = ctx.events, store, Embedder(ctx, embedding_model)

    async def add(
        self,
        content: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str = DEFAULT_COLLECTION,
        **fields: Unpack[MemoryFields],
    ) -> Memory:
        return (await self._put(new_id("mem"), content, scope, collection, fields))[0]

    async def upsert(
        self,
        id: str,
        content: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str = DEFAULT_COLLECTION,
        **fields: Unpack[MemoryFields],
    ) -> Memory:
        memory, created = await self._put(id, content, scope, collection, fields)
        if self._events.wants(MemoryUpserted):
            self._events.publish(
                MemoryUpserted(
                    scope=memory.scope, collection=collection, memory_id=id, content=content, created=created
                )
            )
        return memory

    async def upsert_many(self, memories: Iterable[Memory]) -> int:
        require(isinstance(memories, Iterable), "memories", "a list of `Memory` objects")
        now, given = now_ms(), 0
        latest: dict[tuple[str, str], Memory] = {}
        for given, unchecked in enumerate(memories, 1):
            memory = checked(unchecked, now)
            if (earlier := latest.get((memory.scope, memory.id))) and earlier.collection != memory.collection:
                raise conflict(memory.id, earlier.collection)
            latest[memory.scope, memory.id] = memory
            if given % 500 == 0:
                await asyncio.sleep(0)
        if latest:
            await self._store.put(await self._embedder.entries([*latest.values()]))
        return given

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Memory | None:
        found = await self._store.select(filter_of(scope, id=check_name("memory id", id)), 2)
        if len(found) > 1:
            raise ParError(
                f"Several scopes have a memory with the id {id!r}.", code="memory_ambiguous", remedy="Name the scope."
            )
        return found[0] if found else None

    async def update(
        self, id: str, content: str | None = None, *, scope: AnyScope = DEFAULT_SCOPE, **fields: Unpack[MemoryFields]
    ) -> Memory:
        changes: dict[str, Any] = {**known(fields)} if content is None else {**known(fields), "content": content}
        while True:  # This retries until no other writer comes between the read and the write.
            if (old := await self.get(id, scope=scope)) is None:
                raise _not_found(id)
            new = checked(replace(old, **changes), now_ms())
            [entry] = [Entry(new, None)] if text_of(new) == text_of(old) else await self._embedder.entries([new])
            if stored := await self._store.replace(old, entry):
                return stored

    async def delete(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        memory = await self.get(id, scope=scope)
        if not (memory and await self._store.delete(Filter(memory.scope, id=id))):
            raise _not_found(id)

    async def delete_many(
        self,
        *,
        collection: str,
        scope: AnyScope = DEFAULT_SCOPE,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> int:
        return await self._store.delete(filter_of(scope, check_name("collection", collection), metadata, source))

    async def list(
        self,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = DEFAULT_COLLECTION,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> Sequence[Memory]:
        where = filter_of(scope, collection, metadata)
        return await self._store.select(where, count("limit", limit, 1, MAX_LISTED), count("offset", offset, 0, 10**12))

    async def search(
        self,
        query: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = DEFAULT_COLLECTION,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 5,
        mode: SearchMode = "auto",
    ) -> Sequence[Memory]:
        where, limit = filter_of(scope, collection, metadata), count("limit", limit, 1, MAX_FOUND)
        require(mode in get_args(SearchMode), "mode", "auto, keyword, vector or hybrid")
        require(isinstance(query, str) and len(query) <= MAX_CONTENT, "query", f"at most {MAX_CONTENT:,} characters")
        if mode == "auto":
            mode = "hybrid" if self._embedder.model else "keyword"
        if mode != "keyword":
            self._embedder.required()
        if not (query := one_line(query)[:QUERY_READ].encode(errors="replace").decode()):
            return []
        if mode == "keyword":
            hits = await self._store.by_keyword(query, where, limit)
        elif mode == "vector":
            hits = await self._by_vector(query, where, limit)
        else:
            wide = limit * OVER_FETCH
            rankings = await asyncio.gather(
                self._store.by_keyword(query, where, wide), self._by_vector(query, where, wide)
            )
            hits = _fused(rankings)[:limit]
        used = {(memory.scope, memory.id): memory for memory in await self._store.use(hits, now_ms())} if hits else {}
        return [replace(used[hit[:2]], score=hit.score) for hit in hits if hit[:2] in used]

    async def render_index(
        self, *, scope: AnyScope = DEFAULT_SCOPE, collection: str | None = DEFAULT_COLLECTION, limit: int = 50
    ) -> str:
        return "\n".join(map(_line, await self.list(scope=scope, collection=collection, limit=limit)))

    async def reembed(self, progress: Callable[[int, int], None] | None = None) -> int:
        # A model may change the length of its vectors and keep its name.
        [probe] = await self._embedder.vectors(["memory"])
        done, total = 0, await self._store.count_stale(probe.model)
        while memories := await self._store.stale(probe.model, BATCH):
            entries = await self._embedder.entries(memories)
            if any(vector and vector.model != probe.model for _, vector in entries):
                raise ParError(
                    f"The embedding model {self._embedder.model} gave vectors of different lengths.",
                    category="external_failure",
                    remedy="Check the model, then run `par memory reembed` again.",
                )
            await self._store.set_vectors(entries)
            done += len(entries)
            if progress:
                progress(done, max(done, total))
        return done

    async def export(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator[StoredMemory]:
        keys = await self._store.keys(filter_of(scope))
        for start in range(0, len(keys), BATCH):
            for memory, vector in await self._store.fetch(keys[start : start + BATCH]):
                yield StoredMemory(memory, *vector or ())

    async def import_(self, memories: Sequence[StoredMemory]) -> int:
        given = {(entry.memory.scope, entry.memory.id): entry for entry in map(checked_whole, memories)}
        here = {(entry.memory.scope, entry.memory.id): entry for entry in await self._store.fetch([*given])}
        if news := [new for key, entry in given.items() if (new := self._merged(entry, here.get(key)))]:
            await self._store.put(news)
            await self._store.set_history([entry.memory for entry in news])  # A repeat makes up for a crash before it.
        return len(news)

    def _merged(self, new: Entry, old: Entry | None) -> Entry | None:
        """What to store, unless it is here already."""
        if old is None:
            return new
        (memory, vector), (ours, our_vector) = new, old
        if memory.collection != ours.collection:
            raise conflict(ours.id, ours.collection)
        if ours.updated_at > memory.updated_at:
            return None
        used = max(memory.last_used_at or 0, ours.last_used_at or 0) or None
        memory = replace(memory, last_used_at=used, usage_count=max(memory.usage_count, ours.usage_count))
        if our_vector and text_of(ours) == text_of(memory):
            is_current = our_vector.model.startswith(f"{self._embedder.model} (")
            if is_current or not vector or vector.model == our_vector.model:
                vector = our_vector
        return None if memory == ours and vector is our_vector else Entry(memory, vector)

    async def erase(self, scope: str) -> None:
        await self._store.erase(scope)

    async def _put(
        self, id: str, content: str, scope: Any, collection: str, fields: MemoryFields
    ) -> tuple[Memory, bool]:
        memory = checked(Memory(id, content, scope=scope, collection=collection, **known(fields)), now_ms())
        [kept] = await self._store.put(await self._embedder.entries([memory]))
        return (replace(memory, **kept._asdict()), False) if kept else (memory, True)

    async def _by_vector(self, query: str, where: Filter, limit: int) -> Sequence[Hit]:
        [vector] = await self._embedder.vectors([query], where.scope)
        if (other := await self._store.other_model(vector.model)) is not None:
            raise model_changed(other, vector.model)
        return await self._store.by_vector(vector, where, limit)


def _fused(rankings: Iterable[Sequence[Hit]]) -> Sequence[Hit]:
    """Reciprocal-rank fusion. A tie goes to the earlier ranking."""
    scores: dict[tuple[str, str], float] = {}
    for ranking in rankings:
        for rank, hit in enumerate(ranking, 1):
            scores[hit[:2]] = scores.get(hit[:2], 0) + 1 / (FUSION_K + rank)
    return sorted((Hit(*key, score) for key, score in scores.items()), key=lambda hit: -hit.score)


def _line(memory: Memory) -> str:
    start = one_line(memory.content.lstrip()[: 20 * INDEX_LINE])
    text = one_line(memory.summary) or start[:INDEX_LINE] + "…" * (len(start) > INDEX_LINE)
    categories = f" [{', '.join(memory.categories)}]" if memory.categories else ""
    return one_line(f"- {memory.id}{categories}: {text}")


def _not_found(id: str) -> ParError:
    return ParError(
        f"There is no memory with the id {id!r}.",
        code="memory_not_found",
        remedy="Check the id and the scope: `par memory list` shows them.",
    )


def _beginning(text: str) -> str:
    """A cut leaves out its word and any number before it, since no guard knows half of an address or a card number."""
    if len(text) <= MAX_EMBEDDED:
        return text
    margin = MAX_EMBEDDED - 256
    return text[:margin] + re.sub(r"[\d\s().+-]*\S*$", "", text[margin:MAX_EMBEDDED], count=1)
