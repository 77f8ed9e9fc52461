"""Export and import, for a service that is a `MemoryArchive`."""

from dataclasses import replace
from typing import Any

from par_host import ALL_SCOPES, Memory, StoredMemory
from par_host.testing.memory.records import FIELDS
from par_host.testing.memory.rig import MemoryTests, Rig, found, outage
from par_host.testing.sessions.rig import refused

COPIED = "The promise of the archive (a copy loses no times, usage or vectors, and calls no model)"


class ArchiveTests(MemoryTests):
    async def test_an_import_keeps_what_is_newer_and_loses_nothing(self, rig: Rig) -> None:
        async def exported(**options: Any) -> list[StoredMemory]:
            return [replace(each, vector=[*each.vector]) async for each in memory.export(**options)]

        async with rig:
            memory: Any = await rig.memory("plain")
            if not hasattr(memory, "export"):
                return
            await memory.upsert("b", "cat", **FIELDS)
            await memory.upsert_many([Memory("a", "car"), Memory("bare", ""), Memory("b", "rain", scope="ana")])
            await memory.search("kitten", limit=1)
            before, rig.embedder.before = await exported(), outage
            cat, car, _ = before
            assert [each.memory for each in before] == [await memory.get(id) for id in ("b", "a", "bare")], COPIED
            assert len(cat.vector) == 5 and len(await exported(scope=ALL_SCOPES)) == 4, COPIED
            await memory.delete_many(collection="facts")
            assert [await memory.import_(before) for _ in "12"] == [3, 0] and await exported() == before, COPIED
            time = cat.memory.updated_at + 10**6
            cases: list[tuple[StoredMemory, dict[str, Any], int, dict[str, Any], StoredMemory]] = [
                # Whose vector comes, with which changes; how many are stored, with which changes and whose vector.
                (car, {"content": "old", "updated_at": 0}, 0, {}, cat),
                (StoredMemory(cat.memory), {"usage_count": 0, "last_used_at": None}, 0, {}, cat),
                (replace(car, model="other/m (5)"), {"usage_count": 7}, 1, {"usage_count": 7}, cat),
                (cat, {"last_used_at": time}, 1, {"usage_count": 7, "last_used_at": time}, cat),
                (car, {"content": "car"}, 1, {"usage_count": 7, "last_used_at": time, "content": "car"}, car),
            ]
            for source, changes, count, kept, vector in cases:
                assert await memory.import_([replace(source, memory=replace(cat.memory, **changes))]) == count, COPIED
                assert (await exported())[0] == replace(vector, memory=replace(cat.memory, **kept)), (
                    f"{COPIED}: {changes}"
                )
            with refused("memory_conflict", COPIED):
                await memory.import_([replace(cat, memory=replace(cat.memory, collection="other"))])
            wrong: Any = {"usage_count": -1}, {"created_at": None}, {"last_used_at": 2**63}, {"id": ""}
            spoilt = [StoredMemory(replace(cat.memory, **each)) for each in wrong]
            for one in cat.memory, replace(cat, vector=[1.0]), replace(cat, vector=[float("nan")] * 5), *spoilt:
                with refused("invalid_input", f"{COPIED}: {one}"):
                    await memory.import_([one])
            rig.embedder.before = None
            assert sorted(await found(memory, "sedan", mode="vector")) == ["a", "b"], COPIED
