"""Earlier conversations, found by a question."""

import re
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from par_host import (
    RunContext,
    SearchHit,
    SearchSessions,
    SessionQueryService,
)

MAX_QUERY = 1000
MAX_WORDS = 16
SESSIONS_PER_WORD = 100

_FILLERS = """a about again ago am an and any are as at be been before but by can could did discuss discussed do does
    earlier for from had has have he her him his how i if in into is it its me mention mentioned my of on or our please
    remember said say she should so talk talked tell than that the their them then there these they this those to told
    us was we were what when where which who why will with would you your"""
_UNSPACED = re.compile("([\u0e01-\u0eff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3]+)")
_WORD = re.compile(r"\w(?:\S*[\w+#])?")
_SUFFIX = re.compile("['\u2019](?:s|d|m|ll|re|ve)\\b")


async def find_sessions(index: SessionQueryService, run: RunContext, question: str) -> list[SearchHit]:
    """The index wants every word, so it is also asked for each alone. A session scores more for a rarer word."""
    words = _keywords(question)
    visible = set(run.session.surface.seqs) if run.session else set()
    scores: Counter[str] = Counter()
    best: dict[str, tuple[int, SearchHit]] = {}
    for text in dict.fromkeys([" ".join(words)[:MAX_QUERY], *words]):
        page = await index.query(SearchSessions(text, scope=run.scope, limit=SESSIONS_PER_WORD))
        hits = [hit for hit in page.items if hit.id != run.session_id or hit.seq not in visible]  # such as the question
        for hit in hits:
            weight = 2 * SESSIONS_PER_WORD - len(hits)
            scores[hit.id] += weight
            if hit.id not in best or weight > best[hit.id][0]:
                best[hit.id] = weight, hit
    return [best[id][1] for id, _ in scores.most_common()]


def _keywords(question: str) -> list[str]:
    """Text with no spaces counts in pairs of characters. Words such as "what" count only if there are no others."""
    words: list[str] = []
    for number, part in enumerate(_UNSPACED.split(_SUFFIX.sub("", question.lower()))):
        words += [part[at : at + 2] for at in range(max(1, len(part) - 1))] if number % 2 else _WORD.findall(part)
    fillers = _FILLERS.split()
    telling = dict.fromkeys([word for word in words if word not in fillers] or words)
    return sorted(telling, key=len, reverse=True)[:MAX_WORDS]


def excerpt(hit: SearchHit) -> dict[str, Any]:
    try:
        date = datetime.fromtimestamp(hit.session.updated_at / 1000, UTC).date().isoformat()
    except (ValueError, OverflowError, OSError):  # an imported session may claim any time
        date = None
    return {"session_id": hit.id, "title": hit.session.title, "date": date, "excerpt": hit.snippet}
