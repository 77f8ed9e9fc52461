"""The `Store` on a SQLite file, which several processes may share. Only a write makes the file."""

import asyncio
import json
import math
from array import array
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from par_host import Memory
from par_host.toolkit.search_terms import terms_version
from par_providers.memory import sqlite_tables as tables
from par_providers.memory.sqlite_tables import CACHE, MemoryFile, condition, span_of
from par_providers.memory.store import Entry, Filter, Hit, Inherited, Vector, query_terms

if TYPE_CHECKING:
    from par_providers.memory.sqlite_vectors import Vectors

# Two ranges of an index, where `!=` would read all of it.
_STALE = "SELECT {0} FROM memories WHERE model < :model UNION ALL SELECT {0} FROM memories WHERE model > :model"
_FETCH = f"""SELECT {tables.COLUMNS}, model, data FROM (SELECT key AS place, value FROM json_each(?))
    CROSS JOIN memories ON id = json_extract(value, '$[1]') AND scope = json_extract(value, '$[0]')
    LEFT JOIN vectors USING (key) ORDER BY place"""
SCORED = 2000
"""The most matches that one statement scores: the newest that pass the filter."""
COUNTED = 5 * SCORED
_K1, _B = 1.2, 0.75  # These are the usual constants of BM25.

_MATCHES = """FROM texts CROSS JOIN memories ON memories.key = texts.rowid
    WHERE texts MATCH {} AND texts.rowid BETWEEN ? AND ? AND {}"""


class SqliteStore:
    def __init__(self, path: Path, *, closed: bool = False) -> None:
        self._file = MemoryFile(path, tables.SCHEMA, closed)
        self._vectors: Vectors | None = None
        self._prepared = False

    async def put(self, entries: Sequence[Entry]) -> Sequence[Inherited | None]:
        await self._prepare()
        return await self._file.transact(tables.put, entries)

    async def replace(self, old: Memory, new: Entry) -> Memory | None:
        await self._prepare()
        return await self._file.transact(tables.replace, old, new)

    async def select(self, where: Filter, limit: int, offset: int = 0) -> Sequence[Memory]:
        test, values = tables.condition(where)
        sql = f"""SELECT {tables.COLUMNS} FROM memories WHERE {test}
            ORDER BY last_used_at DESC, usage_count DESC, created_at DESC, key DESC LIMIT ? OFFSET ?"""
        return [tables.memory_of(row) for row in await self._file.rows(sql, [*values, limit, offset])]

    async def keys(self, where: Filter) -> Sequence[tuple[str, str]]:
        test, values = tables.condition(where)
        return await self._file.rows(f"SELECT scope, id FROM memories WHERE {test} ORDER BY key", values)

    async def fetch(self, keys: Sequence[tuple[str, str]]) -> Sequence[Entry]:
        rows = await self._file.rows(_FETCH, [json.dumps([[*key] for key in keys], ensure_ascii=False)])
        return [Entry(tables.memory_of(row), data and Vector(model, array("f", data))) for *row, model, data in rows]

    async def set_history(self, memories: Sequence[Memory]) -> None:
        await self._file.transact(tables.set_history, memories)

    async def delete(self, where: Filter) -> int:
        return 0 if self._file.absent() else await self._file.transact(tables.delete, where)

    async def erase(self, scope: str) -> None:
        mark = await self._file.transact(tables.erase, scope)
        self._vectors = None
        if mark:
            await self._file.compact()
            await self._file.empty_log()
            await self._file.transact(tables.scrubbed, mark)

    async def by_keyword(self, query: str, where: Filter, limit: int) -> Sequence[Hit]:
        if self._file.absent():
            return []
        await self._prepare()
        return await by_keyword(self._file, query_terms(query), where, limit)

    async def by_vector(self, query: Vector, where: Filter, limit: int) -> Sequence[Hit]:
        if self._vectors is None:
            # Importing numpy is slow, so it happens off the event loop.
            module = await asyncio.to_thread(import_module, "par_providers.memory.sqlite_vectors")
            self._vectors = self._vectors or module.Vectors(self._file)
        return [] if self._file.absent() else await self._vectors.nearest(query, where, limit)

    async def use(self, hits: Sequence[Hit], now: int) -> Sequence[Memory]:
        return await self._file.transact(tables.use, hits, now, durable=False)

    async def other_model(self, model: str) -> str | None:
        rows = await self._file.rows(f"{_STALE.format('model')} LIMIT 1", {"model": model})
        return str(rows[0][0]) if rows else None

    async def count_stale(self, model: str) -> int:
        return sum(count for (count,) in await self._file.rows(_STALE.format("count(*)"), {"model": model}))

    async def stale(self, model: str, limit: int) -> Sequence[Memory]:
        rows = await self._file.rows(f"{_STALE.format(tables.COLUMNS)} LIMIT :limit", {"model": model, "limit": limit})
        return [tables.memory_of(row) for row in rows]

    async def set_vectors(self, entries: Sequence[Entry]) -> None:
        await self._file.transact(tables.set_vectors, entries)

    async def close(self) -> None:
        self._vectors = None
        await self._file.close()

    async def _prepare(self) -> None:
        """Before terms are read or written: another release may have made them in another way."""
        if not self._prepared:
            await self._file.read(CACHE)
            if await self._file.read("SELECT 1 FROM state WHERE terms_version != ?", [terms_version()]):
                await self._file.transact(tables.remake_terms, terms_version())
            self._prepared = True


async def by_keyword(file: MemoryFile, terms: Sequence[str], where: Filter, limit: int) -> list[Hit]:
    """BM25 is worked out here, since FTS5's own takes its statistics from every scope in the file."""
    span, (test, values) = span_of(where.scope, where.collection), condition(where)
    own, names = condition(Filter(where.scope, where.collection))
    matches = _MATCHES.format("json_quote(value)", own)
    sql = f"SELECT value, (SELECT count(*) FROM (SELECT 1 {matches} LIMIT {COUNTED})) FROM json_each(?)"
    counts = {term: count for term, count in await file.rows(sql, [*span, *names, json.dumps(terms)]) if count}
    if not counts:
        return []
    [(total,)] = await file.rows(f"SELECT count(*) FROM memories WHERE {own}", names)
    weights = [math.log(1 + (max(total - count, 0) + 0.5) / (count + 0.5)) for count in counts.values()]
    # Each term has its own space on either side, so that `replace` finds neighbours too.
    frequencies = ", ".join(["(size - length(replace(spaced, ?, ''))) / ?"] * len(counts))
    sql = f"""SELECT scope, id, key, words, {frequencies}
        FROM (SELECT *, length(spaced) AS size, length(spaced) - plain - 1 AS words FROM (
            SELECT scope, id, key, length(terms) AS plain, ' ' || replace(terms, ' ', '  ') || ' ' AS spaced
            {_MATCHES.format("?", test)} ORDER BY texts.rowid DESC LIMIT ?))"""
    sought = [each for term in counts for each in (f" {term} ", len(term) + 2)]
    found: dict[tuple[str, str, int], tuple[int, list[int]]] = {}
    common = sorted(counts, key=counts.__getitem__)
    while common and len(found) < limit:
        rare = [common.pop(0)]
        while common and sum(map(counts.__getitem__, [*rare, common[0]])) <= SCORED:
            rare.append(common.pop(0))
        queries = [_any(rare)]
        if common and counts[rare[0]] > SCORED:  # Not all its matches are scored, so those with more words are sought.
            queries.append(f"{_any(rare)} AND {_any(common)}")
        for query in queries:
            rows = await file.rows(sql, [*sought, query, *span, *values, max(SCORED, limit)])
            found |= {(scope, id, key): (words, times) for scope, id, key, words, *times in rows}
    usual = sum(words for words, _ in found.values()) / max(len(found), 1)

    def score(words: int, times: list[int]) -> float:
        damping = _K1 * (1 - _B + _B * words / usual)
        return sum([weight * n * (_K1 + 1) / (n + damping) for weight, n in zip(weights, times, strict=True) if n])

    ranked = sorted(((score(*match), key, scope, id) for (scope, id, key), match in found.items()), reverse=True)
    return [Hit(scope, id, value) for value, _, scope, id in ranked[:limit]]


def _any(terms: Sequence[str]) -> str:
    return '("' + '" OR "'.join(terms) + '")'
