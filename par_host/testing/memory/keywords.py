"""Keyword search."""

from typing import Any

import pytest

from par_host import Memory, SearchMode
from par_host.testing.memory.rig import FILTERS, MemoryTests, Rig, found, ids
from par_host.testing.sessions.rig import refused

FINDS = "The promise of keyword search (some shared words are enough, and no character is an operator)"
RANKS = "The promise of ranking (the best first, each with its score)"
UNSEEN = "The promise about memories without text (never embedded, and no search finds them)"

SEARCHES = {
    # A text: the queries that find it, and those that do not.
    "Ana prefers night trains": (["Does she prefer to fly or take a train?", "ANA's"], ["tra*", "tra:*", "pref"]),
    "Move rack-17 at six o'clock": (["rack-17", "17", "o'clock", "-rack", "!rack", "NOT rack"], ["racket", "170"]),
    "I write C++, never C#": (["c++", "c#", '"write', "(write*", "^write", "write & zebra", "write'\\"], ["c"]),
    "left right snake_case": (["left\x00right", "\ud800right", "snake", "NEAR(snake zebra)", "x:snake"], ["leftright"]),
    "She was running libraries": (["runs", "library", "zebra AND run", "zebra <-> run"], ["runner"]),
    "Café STRAßE Łódź": (["cafe", "cafe\u0301", "strasse", "lodz"], ["caf", "", " ", '"', "*", "\x00", "'", "|", "%"]),
    "周末去图书馆借小说": (["图书馆", "小说", "书", "图书馆在哪里"], ["天气"]),
    "ガス 서울에서 किताब 👍": (["ガス", "서울", "किताब", "👍"], ["कातिब", "👎"]),
    "To be or not to be": (["to be or not to be"], []),
}


class KeywordTests(MemoryTests):
    async def test_words_find_a_memory(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert_many(Memory(f"m{n}", text) for n, text in enumerate(SEARCHES))
            for n, (text, (hits, misses)) in enumerate(SEARCHES.items()):
                for query in (*hits, *misses):
                    is_found = f"m{n}" in await found(memory, query, limit=20)
                    assert is_found == (query in hits), f"{FINDS}: {query!r} in {text!r}"
            assert await found(memory, "zebra") == [], FINDS
            with refused("no_embedding_model", FINDS):
                await memory.search("trains", mode="vector")
            with refused("no_embedding_model", FINDS):
                await memory.search("trains", mode="hybrid")

    async def test_a_long_text_is_found_by_its_last_word(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert("long", f"{'x' * 5000} {' '.join(f'w{n}' for n in range(20_000))} zebra")
            assert await found(memory, "zebra") == ["long"], FINDS

    async def test_more_and_rarer_words_rank_higher(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            texts = {f"c{n}": f"office note {n}" for n in range(8)} | {f"f{n}": f"filler line {n}" for n in range(12)}
            texts |= {"both": "office wifi password", "rare": "guest wifi code", "loud": "office office office"}
            await memory.upsert_many(Memory(id, text) for id, text in texts.items())
            hits = await memory.search("What is the office wifi?", mode="keyword")
            assert len(hits) == 5 and ids(hits[:2]) == ["both", "rare"], f"{RANKS}: {ids(hits)}"
            scores = [one.score for one in hits if one.score is not None]
            assert len(scores) == 5 and scores == sorted(scores, reverse=True) and scores[0] > scores[-1], RANKS

    async def test_a_common_word_hides_no_rarer_or_older_match(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            texts = {"old": "ana walks", "both": "ana birthday", "rare": "ben birthday"}
            await memory.upsert_many(Memory(id, text, metadata={id: True}) for id, text in texts.items())
            await memory.upsert_many(Memory(str(n), "ana sings") for n in range(2100))
            hits = await found(memory, "When is Ana's birthday?", limit=3)
            assert sorted(hits[:2]) == ["both", "rare"] and len(hits) == 3, f"{RANKS}: {hits}"
            assert await found(memory, "When is Ana's birthday?", metadata={"old": True}) == ["old"], FILTERS

    @pytest.mark.parametrize("mode", ["keyword", "vector", "hybrid"])
    async def test_filters_come_before_the_limit(self, rig: Rig, mode: SearchMode) -> None:
        async with rig:
            memory = await rig.memory(None if mode == "keyword" else "plain")
            cases: dict[str, dict[str, Any]] = {
                "scope": {"scope": "ana"},
                "collection": {"collection": "notes"},
                "metadata": {"metadata": {"kind": "rare"}},
            }
            crowd = [Memory(f"m{n}", "cat cat", metadata={"kind": "common"}) for n in range(300)]
            weak = [Memory(f"{name}{n}", "cat car rain bread", **to) for name, to in cases.items() for n in (1, 2)]
            await memory.upsert_many([*crowd[:150], *weak, *crowd[150:]])
            for name, where in cases.items():
                hits = await found(memory, "cat", limit=2, mode=mode, **where)
                assert sorted(hits) == [f"{name}1", f"{name}2"], f"{FILTERS}: {mode} search by {name} gave {hits}"
            assert len(await found(memory, "cat", limit=400, mode=mode, collection=None)) == 304, FILTERS

    @pytest.mark.parametrize("model", [None, "plain"])
    async def test_a_memory_without_text_is_never_found(self, rig: Rig, model: str | None) -> None:
        async with rig:
            memory = await rig.memory(model)
            await memory.upsert("cat", "", metadata={"cat": "cat"}, categories=["cat"], source="cat")
            assert not rig.embedder.texts and ids(await memory.list(metadata={"cat": "cat"})) == ["cat"], UNSEEN
            await memory.upsert("summed", "", summary="cat")
            await memory.upsert("emptied", "cat")
            await memory.update("emptied", "")
            assert await found(memory, "cat") == ["summed"], UNSEEN
            assert not model or await memory.reembed() == 0, UNSEEN
