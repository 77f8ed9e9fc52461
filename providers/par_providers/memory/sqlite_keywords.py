"""BM25 over FTS5, at a cost that common words do not raise by much.

Scoring a match costs many times more than counting it. So the rarest words of a query choose which memories are
scored, and the commoner ones only add to those scores, until they are needed to fill the list.
"""

import json
from collections.abc import Sequence

from par_providers.memory.sqlite_file import MemoryFile
from par_providers.memory.sqlite_tables import condition, span_of
from par_providers.memory.store import Filter, Hit

SCORED = 2000
"""The most matches that one statement scores: the newest that pass the filter."""
COUNTED = 5 * SCORED

_COUNTS = f"""SELECT value, (SELECT count(*) FROM (
    SELECT 1 FROM texts WHERE texts MATCH value AND texts.rowid BETWEEN ? AND ? LIMIT {COUNTED})) FROM json_each(?)"""


async def by_keyword(file: MemoryFile, terms: Sequence[str], where: Filter, limit: int) -> list[Hit]:
    span, (test, values) = span_of(where.scope, where.collection), condition(where)
    counts = dict(await file.rows(_COUNTS, [*span, json.dumps([f'"{term}"' for term in terms])]))
    common = sorted(filter(counts.get, counts), key=counts.__getitem__)
    sql = f"""SELECT scope, id, score FROM (
        SELECT scope, id, key, -bm25(texts) AS score FROM texts CROSS JOIN memories ON key = texts.rowid
        WHERE texts MATCH ? AND texts.rowid BETWEEN ? AND ? AND {test} ORDER BY texts.rowid DESC LIMIT ?
    ) ORDER BY score DESC, key DESC LIMIT ?"""
    scores: dict[tuple[str, str], float] = {}
    while common and len(scores) < limit:
        rare = [common.pop(0)]
        while common and sum(map(counts.__getitem__, [*rare, common[0]])) <= SCORED:
            rare.append(common.pop(0))
        any_rare = " OR ".join(rare)
        for query in [f"({any_rare}) AND ({' OR '.join(common)})", any_rare] if common else [any_rare]:
            for scope, id, score in await file.rows(sql, [query, *span, *values, max(SCORED, limit), limit]):
                scores.setdefault((scope, id), score)  # its first score counts the most words
    return sorted((Hit(*key, score) for key, score in scores.items()), key=lambda hit: -hit.score)[:limit]
