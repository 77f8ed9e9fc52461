"""What others see of a write: events, erasure, and writers at the same time."""

import asyncio

import pytest

from par_host import ALL_SCOPES, Memory, MemoryUpserted
from par_host.testing.memory.records import FIELDS, REPLACES, fields_of
from par_host.testing.memory.rig import ERASED, MemoryTests, Rig, found, ids, stored
from par_host.testing.sessions.rig import at_once, refused

ANNOUNCES = "The promise of the upsert event (one for each upsert, filtered by scope and collection)"
CONCURRENT = "The promise about concurrent writers (none fails, and no write is lost)"


class SharingTests(MemoryTests):
    async def test_an_upsert_is_announced(self, rig: Rig) -> None:
        async with rig:
            host = await rig.host()
            memory = host.memory
            async with host.events.listen(MemoryUpserted, scope="ana", collection="plans") as events:
                await memory.upsert_many([Memory("bulk", "quiet", scope="ana", collection="plans")])
                await memory.upsert("plan", "another's", scope="ben", collection="plans")
                await memory.upsert("fact", "elsewhere", scope="ana")
                with refused("memory_conflict", REPLACES):
                    await memory.upsert("fact", "refused", scope="ana", collection="plans")
                for content, created in (("first", True), ("second", False)):
                    await memory.upsert("plan", content, scope="ana", collection="plans")
                    async with at_once(ANNOUNCES):
                        event = await anext(events)
                    assert (event.memory_id, event.content, event.created) == ("plan", content, created), ANNOUNCES

    @pytest.mark.parametrize("model", [None, "plain"])
    async def test_erasure(self, rig: Rig, model: str | None) -> None:
        async with rig:
            host, other = await rig.host(model), await rig.memory(model)
            await other.upsert_many(
                Memory(name, "cat", scope=scope, collection=name) for scope in ("ana", "anabel") for name in "xy"
            )
            for left in (["ana"] * 2 + ["anabel"] * 2, ["anabel"] * 2):
                for memory in (host.memory, other):
                    hits = await memory.search("kitten" if model else "cat", scope=ALL_SCOPES, collection=None)
                    assert sorted(one.scope for one in hits) == left, ERASED
                await host.erase("ana")
            assert not await other.list(scope="ana", collection=None), ERASED

    async def test_concurrent_writers(self, rig: Rig) -> None:
        async with rig:
            pair = [await rig.memory(), await rig.memory()]
            added = await asyncio.gather(*(memory.add("added") for memory in pair * 10))
            assert sorted(ids(await pair[0].list())) == sorted(ids(added)), CONCURRENT
            same = await asyncio.gather(*(memory.upsert("one", f"shared v{n}") for n, memory in enumerate(pair * 4)))
            assert len({one.created_at for one in same}) == 1, CONCURRENT
            await asyncio.gather(*(memory.search("shared") for memory in pair * 5))
            assert (await stored(pair[0], "one", CONCURRENT)).usage_count == 10, CONCURRENT
            changes = {"content": "changed", **FIELDS}
            await asyncio.gather(*(pair[n % 2].update("one", **{k: v}) for n, (k, v) in enumerate(changes.items())))
            one = await stored(pair[1], "one", CONCURRENT)
            assert (one.content, fields_of(one)) == ("changed", FIELDS), f"{CONCURRENT}: updates of different fields"
            for word in ("changed", "travel"):
                assert await found(pair[0], word) == ["one"], f"{CONCURRENT}: its words are those of both updates"
            batch = [Memory(f"b{n}", "batch") for n in range(50)]
            await asyncio.gather(pair[0].upsert_many(batch), pair[1].upsert_many(batch[::-1]))
            assert len(await pair[1].list(limit=100)) == 71, CONCURRENT
