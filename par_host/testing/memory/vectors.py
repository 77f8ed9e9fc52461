"""Vector and hybrid search, and changes of the embedding model."""

from collections.abc import Sequence

import pytest

from par_host import ALL_SCOPES, Memory, MemoryService, ParError
from par_host.testing.memory.rig import DURABLE, MemoryTests, Rig, found, ids, outage, stored
from par_host.testing.sessions.rig import refused

NEAREST = "The promise of vector search (the nearest in meaning first, by the angle between vectors)"
FUSES = "The promise of hybrid search (it finds what either way finds, and first what both do)"
CURRENT = "The promise of current vectors (a memory's vector is that of its present text)"
ONE_MODEL = "The promise about a change of model (a clear error until `reembed` has run, and no memory is lost)"
RESUMES = "The promise of `reembed` (it reports progress, and takes up where it stopped)"

TEXTS = {"pet": "cat", "ride": "car", "sky": "rain", "food": "bread"}


async def _fill(memory: MemoryService) -> None:
    await memory.upsert_many(Memory(id, text) for id, text in TEXTS.items())


async def _nearest(memory: MemoryService, query: str) -> str:
    return "".join(await found(memory, query, mode="vector", limit=1))


class VectorTests(MemoryTests):
    async def test_vectors_find_the_same_meaning(self, rig: Rig) -> None:
        async with rig:
            host = await rig.host("plain")
            assert await found(host.memory, "kitten", mode="vector") == [], NEAREST
            await _fill(host.memory)
            await host.memory.upsert("long", "cat " * 9 + "car " * 9)
            hits = await host.memory.search("kitten", mode="vector", limit=2)
            assert ids(hits) == ["pet", "long"] and (hits[0].score or 0) > (hits[1].score or 0), NEAREST
            assert (await stored(host.memory, "pet", NEAREST)).usage_count == 1, f"{NEAREST}: it counts as a use"
            assert await found(host.memory, "kitten", mode="keyword") == [], NEAREST
            await host.close()
            rig.embedder.texts.clear()
            assert await _nearest(await rig.memory("plain"), "drizzle") == "sky", DURABLE
            assert rig.embedder.texts == ["drizzle"], f"{DURABLE}: vectors are stored, not made again"

    async def test_the_nearest_of_many_come_in_order(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory("plain")
            await memory.upsert_many(
                Memory(str(n * 77 % 300), "cat " * 9 + "car " * (n * 77 % 300)) for n in range(300)
            )
            assert await found(memory, "kitten", mode="vector") == [*"01234"], NEAREST

    async def test_hybrid_joins_both_rankings(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory("plain")
            texts = {"both": "feline bread x17", "meaning": "cat", "word": "x17 car car car"}
            texts |= {f"far{n}": "rain" for n in range(9)}
            await memory.upsert_many(Memory(id, text) for id, text in texts.items())
            hits = await found(memory, "kitten x17", mode="hybrid", limit=3)
            assert hits[:1] == ["both"] and sorted(hits) == ["both", "meaning", "word"], f"{FUSES}: {hits}"
            used = {one.id: one.usage_count for one in await memory.list() if one.usage_count}
            assert used == dict.fromkeys(hits, 1), f"{FUSES}: only its results count as used, and once"
            assert await found(memory, "kitten x17", limit=3) == hits, f"{FUSES}: `auto` is hybrid with a model"

    async def test_vectors_follow_every_change(self, rig: Rig) -> None:
        async with rig:
            memory, other = await rig.memory("plain"), await rig.memory("plain")
            await memory.upsert_many([Memory("mixed", "cat car rain bread"), Memory("a", "cat")])

            async def means(word: str | None, after: str) -> None:
                for reader in (memory, other):
                    for query in ("kitten", "sedan", "storm", "loaf"):
                        wanted = "a" if query == word else "mixed"
                        assert await _nearest(reader, query) == wanted, f"{CURRENT}: {query} after {after}"

            await means("kitten", "a batch")
            await memory.update("a", "car")
            await means("sedan", "an update")
            await memory.update("a", metadata={"n": 1})
            await means("sedan", "an update of metadata")
            await memory.upsert("a", "rain")
            await means("storm", "an upsert")
            await memory.update("a", "", summary="bread")
            await means("loaf", "an update of the summary")
            await memory.delete("a")
            await memory.upsert("a", "")
            await means(None, "a deletion")

    async def test_a_failed_embedding_changes_nothing(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory("plain")
            before = await memory.upsert("a", "cat")
            rig.embedder.before = outage
            for write in (memory.update, memory.upsert):
                with refused("embedder_down", CURRENT):
                    await write("a", "car")
            assert list(await memory.list()) == [before], CURRENT
            assert await found(memory, "cat", mode="keyword") == ["a"], f"{CURRENT}: keywords need no model"

    @pytest.mark.parametrize(("old", "new"), [("plain", "turned"), ("plain", "wide"), (None, "plain")])
    async def test_a_change_of_model_needs_reembed(self, rig: Rig, old: str | None, new: str) -> None:
        async with rig:
            first = await rig.host(old)
            await _fill(first.memory)
            await first.memory.upsert("note", "car rain", scope="ana", collection="notes")
            if old is None:
                with refused("no_embedding_model", ONE_MODEL):
                    await first.memory.reembed()
            await first.close()
            memory = await rig.memory(new)
            with refused("embedding_model_changed", ONE_MODEL):
                await memory.search("kitten", mode="vector")
            with refused("embedding_model_changed", ONE_MODEL):
                await memory.search("kitten", mode="hybrid")
            assert await found(memory, "cat", mode="keyword") == ["pet"], ONE_MODEL
            before = await memory.list(scope=ALL_SCOPES, collection=None)
            told: list[tuple[int, int]] = []
            assert await memory.reembed(lambda done, total: told.append((done, total))) == 5, ONE_MODEL
            assert told[-1:] == [(5, 5)], RESUMES
            assert await memory.list(scope=ALL_SCOPES, collection=None) == before, ONE_MODEL
            assert [await _nearest(memory, word) for word in ("kitten", "sedan", "storm", "loaf")] == [*TEXTS], (
                ONE_MODEL
            )
            assert await found(memory, "sedan", scope="ana", collection="notes") == ["note"], ONE_MODEL
            assert await memory.reembed() == 0, RESUMES
            if old:
                with refused("embedding_model_changed", f"{ONE_MODEL}: back on the old one"):
                    await (await rig.memory(old)).search("kitten")

    async def test_an_interrupted_reembed_resumes(self, rig: Rig) -> None:
        async with rig:
            await (await rig.memory("plain")).upsert_many(Memory(f"m{n}", f"cat {n}") for n in range(600))
            memory, reached = await rig.memory("wide"), [0]

            def interrupt(done: int, total: int) -> None:
                reached[0] = done
                rig.embedder.before = outage if done else None

            with pytest.raises(ParError):
                await memory.reembed(interrupt)
            rig.embedder.before = None
            memory = await rig.memory("wide")
            with refused("embedding_model_changed", f"{ONE_MODEL}: half way"):
                await memory.search("kitten")
            assert await memory.reembed() == 600 - reached[0] < 600, RESUMES
            assert len(await found(memory, "kitten")) == 5, RESUMES

    async def test_a_write_during_reembed_keeps_its_own_vector(self, rig: Rig) -> None:
        async with rig:
            writer = await rig.memory()
            await writer.upsert_many([Memory("mixed", "cat car"), Memory("a", "cat")])

            async def overtake(texts: Sequence[str]) -> None:
                rig.embedder.before = None
                await writer.update("a", "car")

            memory = await rig.memory("plain")
            rig.embedder.before = overtake
            await memory.reembed()
            await memory.reembed()
            assert [await _nearest(memory, word) for word in ("sedan", "kitten")] == ["a", "mixed"], CURRENT
