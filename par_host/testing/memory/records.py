"""Storing, changing, listing and deleting memories."""

import time
from dataclasses import replace
from inspect import signature
from typing import Any

from par_host import ALL_SCOPES, DEFAULT_COLLECTION, DEFAULT_SCOPE, Memory, MemoryService, ParError
from par_host.testing.memory.rig import DURABLE, FILTERS, SCOPED, MemoryTests, Rig, found, ids, stored, tick
from par_host.testing.sessions.rig import refused

KEPT = "The promise of fidelity (a memory comes back as it was stored)"
REPLACES = "The promise of upsert (it replaces a memory, and keeps its collection, creation time and usage)"
WHOLE = "The promise of batches (all are stored or none)"
UPDATES = "The promise of update (only what is given changes)"
DELETES = "The promise of deletion (what matches goes, and nothing else)"
ORDERED = "The promise of listings (the last used first, then the most used, then the newest)"
COUNTS = "The promise of usage (each result of a search counts as used, and nothing else does)"
INDEXED = "The promise of the index (a line for each memory, in the order of the listing)"

FIELDS: dict[str, Any] = {
    "summary": "Travel",
    "metadata": {"z": 1, "a": [1.5, None, {"deep": True}], "big": 2**60 + 1},
    "categories": ["taste", "rail"],
    "source": "chat",
}
# No two are equal, and none contains another in a way that counts.
VALUES = [2, "2", 2.5, True, False, None, "null", "", ["a"], ["a", "b"], '["a"]', {"x": 1}, {"x": 1, "y": 2}]


def fields_of(memory: Memory) -> dict[str, Any]:
    return {**{name: getattr(memory, name) for name in FIELDS}, "categories": list(memory.categories)}


class RecordTests(MemoryTests):
    async def test_a_memory_comes_back_whole_after_a_restart(self, rig: Rig) -> None:
        async with rig:
            host = await rig.host()
            assert await host.memory.get("none") is None and not await host.memory.list(), KEPT
            added = await host.memory.add("Prefers trains", **FIELDS)
            assert (added.content, fields_of(added)) == ("Prefers trains", FIELDS), KEPT
            assert (added.scope, added.collection) == (DEFAULT_SCOPE, DEFAULT_COLLECTION), KEPT
            assert (added.last_used_at, added.usage_count, added.score) == (None, 0, None), KEPT
            assert added.created_at == added.updated_at, KEPT
            assert abs(added.created_at - time.time() * 1000) < 600_000, f"{KEPT}: times are in milliseconds"
            assert (await host.memory.add("Prefers trains")).id != added.id, f"{KEPT}: each add has a new id"
            assert await host.memory.get(added.id) == added, KEPT
            assert await (await rig.memory()).get(added.id) == added, DURABLE
            await host.close()
            memory = await rig.memory()
            assert await memory.get(added.id) == added, DURABLE
            assert await found(memory, "travel") == [added.id], DURABLE

    async def test_any_text_is_kept(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            for text in ("'; DROP TABLE memories; -- %_ $1", "\\u0000 \\x00 \\", "图书馆 👍"):
                fields: Any = {"summary": text, "metadata": {text: text}, "categories": [text], "source": text}
                one = await stored(memory, (await memory.add(text, **fields)).id, KEPT)
                assert (one.content, fields_of(one)) == (text, fields), f"{KEPT}: {text!r}"
                assert ids(await memory.list(metadata={text: text})) == [one.id], f"{FILTERS}: {text!r}"
                assert await memory.delete_many(collection="facts", source=text) == 1, f"{DELETES}: {text!r}"

    async def test_odd_text_is_kept_whole_or_refused(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            assert (await stored(memory, (await memory.add(" a\r\n\t")).id, KEPT)).content == " a\r\n\t", KEPT
            for text in ("left\x00right", "half \ud800"):
                cases: dict[str, Any] = {"content": text, "summary": text, "source": text, "metadata": {text: text}}
                for name, value in cases.items():
                    before = await memory.list()
                    try:
                        added = await memory.add(**{"content": "plain", name: value})
                    except ParError as error:
                        assert not error.retryable and await memory.list() == before, f"{KEPT}: {text!r} as {name}"
                    else:
                        assert getattr(await stored(memory, added.id, KEPT), name) == value, (
                            f"{KEPT}: {text!r} as {name}"
                        )

    async def test_bad_input_is_refused(self, rig: Rig) -> None:
        cycle: dict[str, Any] = {}
        cycle["a"] = [cycle]
        wrong: dict[str, list[Any]] = {
            "upsert": [("id", ""), ("content", 7), ("summary", None), ("source", 7), ("scope", ""), ("collection", "")],
            "add": [
                *(("metadata", each) for each in ([7], {1: 1}, {"a": {1}}, {"a": 1e999}, cycle)),
                ("categories", "ab"),
                ("categories", [7]),
            ],
            "list": [
                ("limit", 0),
                ("limit", True),
                ("offset", -1),
                ("scope", None),
                ("collection", ""),
                ("metadata", 7),
            ],
            "search": [("query", None), ("mode", "magic"), ("limit", 0)],
            "delete_many": [("collection", None), ("source", 7)],
            "upsert_many": [("memories", 7), ("memories", ["a"])],
            "get": [("id", None)],
        }
        sound = {"id": "a", "content": "text", "query": "text", "collection": "facts"}
        async with rig:
            memory = await rig.memory()
            for name, cases in wrong.items():
                given = {key: sound[key] for key in signature(getattr(MemoryService, name)).parameters if key in sound}
                for key, value in cases:
                    with refused("invalid_input", f"{KEPT}: `{name}` with the {key} {value!r}"):
                        await getattr(memory, name)(**given | {key: value})
            with refused("unknown_field", KEPT):
                await memory.add("text", sumary="misspelt")  # type: ignore[call-arg]
            assert not await memory.list(scope=ALL_SCOPES, collection=None), KEPT

    async def test_upsert_replaces(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            first = await memory.upsert("a", "trains", **FIELDS)
            await memory.search("trains")
            used = await stored(memory, "a", REPLACES)
            await tick()
            second = await memory.upsert("a", "ferries")
            assert await memory.get("a") == second, REPLACES
            assert (second.content, fields_of(second)) == ("ferries", fields_of(Memory("", ""))), REPLACES
            assert second.created_at == first.created_at < second.updated_at, REPLACES
            assert (second.usage_count, second.last_used_at) == (1, used.last_used_at), REPLACES
            with refused("memory_conflict", REPLACES):
                await memory.upsert("a", "planes", collection="other")
            assert list(await memory.list(collection=None)) == [second], REPLACES
            assert await found(memory, "trains travel planes") == [], f"{REPLACES}: its old words find it"
            assert await found(memory, "ferries") == ["a"], REPLACES

    async def test_a_batch_is_all_or_none(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            assert await memory.upsert_many([]) == 0, WHOLE
            old = await memory.upsert("a", "old")
            forged = Memory("b", "new", created_at=1, updated_at=1, last_used_at=1, usage_count=9, score=1, **FIELDS)
            assert await memory.upsert_many(iter([Memory("a", "new"), forged, Memory("a", "x", scope="ana")])) == 3
            a, b = await stored(memory, "a", WHOLE), await stored(memory, "b", WHOLE)
            assert (a.content, a.created_at, fields_of(b)) == ("new", old.created_at, FIELDS), REPLACES
            assert b.created_at >= old.created_at, f"{WHOLE}: the given times are passed over"
            assert (b.last_used_at, b.usage_count, b.score) == (None, 0, None), f"{WHOLE}: usage is passed over"
            batch = [Memory("a", "lost"), *(Memory(f"n{n}", "lost") for n in range(300))]
            with refused("memory_conflict", WHOLE):
                await memory.upsert_many([*batch, Memory("b", "lost", collection="other")])
            with refused("memory_conflict", f"{WHOLE}: one id in two collections"):
                await memory.upsert_many([Memory("c", "lost"), Memory("c", "lost", collection="other")])
            assert {one.content for one in await memory.list(collection=None)} == {"new"}, WHOLE
            await memory.upsert_many([Memory("c", "first"), Memory("c", "last")])
            assert (await stored(memory, "c", WHOLE)).content == "last", f"{REPLACES}: within a batch too"

    async def test_update_changes_only_what_is_given(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            first = await memory.upsert("a", "trains", collection="notes", **FIELDS)
            await tick()
            second = await memory.update("a", "ferries")
            assert second == replace(first, content="ferries", updated_at=second.updated_at), UPDATES
            assert second.updated_at > first.updated_at, UPDATES
            third = await memory.update("a", summary="Boats", metadata={"n": 1})
            assert third == replace(second, summary="Boats", metadata={"n": 1}, updated_at=third.updated_at), UPDATES
            assert await memory.get("a") == third, UPDATES
            for query, wanted in {"trains travel": [], "ferries": ["a"], "boats": ["a"]}.items():
                assert await found(memory, query, collection="notes", metadata={"n": 1}) == wanted, UPDATES
            blank = await memory.update("a", "", summary="", metadata={}, categories=[], source="")
            assert (blank.content, fields_of(blank)) == ("", fields_of(Memory("", ""))), (
                f"{UPDATES}: empty is given too"
            )
            with refused("memory_not_found", UPDATES):
                await memory.update("none", "text")

    async def test_deletion(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert_many(
                [
                    *(Memory(f"d{n}", "word", source="ab"[n % 2], metadata={"v": n // 2}) for n in range(6)),
                    Memory("bare", "word"),
                    Memory("note", "word", collection="notes", source="a"),
                    Memory("d0", "word", scope="ana", source="a"),
                ]
            )
            await memory.delete("d5")
            with refused("memory_not_found", DELETES):
                await memory.delete("d5")
            cases: list[tuple[dict[str, Any], int, str]] = [
                ({"source": "none"}, 0, "bare d0 d1 d2 d3 d4"),
                ({"source": ""}, 1, "d0 d1 d2 d3 d4"),
                ({"source": "a", "metadata": {"v": 1}}, 1, "d0 d1 d3 d4"),
                ({"source": "a"}, 2, "d1 d3"),
                ({}, 2, ""),
            ]
            for where, count, left in cases:
                assert await memory.delete_many(collection="facts", **where) == count, f"{DELETES}: {where}"
                assert sorted(await found(memory, "word", limit=9)) == left.split(), f"{DELETES}: {where}"
            assert await memory.delete_many(collection="facts", scope=ALL_SCOPES) == 1, SCOPED
            assert ids(await memory.list(scope=ALL_SCOPES, collection=None)) == ["note"], DELETES

    async def test_scopes_are_apart(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert("own", "secret word", scope="ana")
            for scope in (DEFAULT_SCOPE, "Ana", "an_", "an"):
                assert await memory.get("own", scope=scope) is None, SCOPED
                assert not await memory.list(scope=scope) and not await memory.search("word", scope=scope), SCOPED
                assert "secret" not in await memory.render_index(scope=scope), SCOPED
                with refused("memory_not_found", SCOPED):
                    await memory.update("own", "changed", scope=scope)
                with refused("memory_not_found", SCOPED):
                    await memory.delete("own", scope=scope)
            for scope in ("ana", "ben"):
                await memory.upsert("same", f"word of {scope}", scope=scope)
            assert (await stored(memory, "same", SCOPED, scope="ana")).content == "word of ana", SCOPED
            await memory.search("word", scope="ana")
            assert (await stored(memory, "same", SCOPED, scope="ben")).usage_count == 0, SCOPED
            assert sorted(await found(memory, "word", scope=ALL_SCOPES)) == ["own", "same", "same"], SCOPED
            assert (await stored(memory, "own", SCOPED, scope=ALL_SCOPES)).scope == "ana", SCOPED
            assert (await memory.update("own", "changed", scope=ALL_SCOPES)).scope == "ana", SCOPED
            for call in (memory.get, memory.update, memory.delete):
                with refused("memory_ambiguous", SCOPED):
                    await call("same", scope=ALL_SCOPES)
            await memory.delete("own", scope=ALL_SCOPES)
            await memory.delete("same", scope="ben")
            assert [one.scope for one in await memory.list(scope=ALL_SCOPES)] == ["ana"], SCOPED
            assert (await memory.add("new", scope=ALL_SCOPES)).scope == DEFAULT_SCOPE, SCOPED

    async def test_a_metadata_filter_means_equality(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            key = "a.b\"c'[0]"
            await memory.upsert("bare", "word", metadata={"a": {"b": 2}})
            await memory.upsert_many(Memory(f"m{n}", "word", metadata={key: v, "n": n}) for n, v in enumerate(VALUES))
            for n, value in enumerate(VALUES):
                assert ids(await memory.list(metadata={key: value})) == [f"m{n}"], f"{FILTERS}: {value!r}"
                assert await found(memory, "word", metadata={key: value}) == [f"m{n}"], f"{FILTERS}: {value!r}"
            assert ids(await memory.list(metadata={key: 2.0, "n": 0})) == ["m0"], f"{FILTERS}: 2.0 is 2"
            assert len(await memory.list(metadata={key: {"y": 2, "x": 1}})) == 1, f"{FILTERS}: keys have no order"
            assert not await memory.list(metadata={key: 2, "n": 1}), f"{FILTERS}: every value must be equal"
            assert len(await memory.list(metadata={})) == len(VALUES) + 1, FILTERS

    async def test_listings_follow_usage(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            for id, content in {"b": "pear plum", "d": "pear", "a": "fig", "e": "lime", "c": "kiwi"}.items():
                await memory.upsert(id, content)
                await tick()
            await memory.upsert("note", "pear", collection="notes")
            await memory.get("b")
            await memory.render_index()
            assert ids(await memory.list()) == list("ceadb"), ORDERED
            assert {one.usage_count for one in await memory.list()} == {0}, COUNTS
            for query, order in {"plum": "bcead", "pear": "bdcea", "fig": "abdce"}.items():
                await memory.search(query)
                await tick()
                assert ids(await memory.list()) == list(order), f"{ORDERED}: after a search for {query}"
            listed = await (await rig.memory()).list()
            assert [one.usage_count for one in listed] == [1, 2, 1, 0, 0], COUNTS
            assert all(one.updated_at == one.created_at and one.score is None for one in listed), COUNTS
            assert (listed[0].last_used_at or 0) > listed[0].created_at and listed[-1].last_used_at is None, COUNTS
            assert ids(await memory.list(limit=2, offset=1)) == ["b", "d"], ORDERED
            assert not await memory.list(offset=5), ORDERED
            assert ids(await memory.list(collection="notes")) == ["note"], FILTERS
            assert ids(await memory.list(collection=None)) == [*"abd", "note", *"ce"], ORDERED

    async def test_pages_of_equals_neither_skip_nor_repeat(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert_many(Memory(f"m{n}", "word") for n in range(60))
            pages = [ids(await memory.list(limit=7, offset=start)) for start in range(0, 60, 7)]
            assert len({id for page in pages for id in page}) == 60 and len(await memory.list()) == 50, ORDERED
            hits = await found(memory, "word", limit=3)
            assert {one.id for one in await memory.list(limit=60) if one.usage_count} == set(hits), COUNTS

    async def test_the_index(self, rig: Rig) -> None:
        async with rig:
            memory = await rig.memory()
            await memory.upsert("m1", "hidden", summary="Summed\nup", categories=["taste", "rail"])
            await tick()
            await memory.upsert("m2", "Opening\nwords " + "more " * 2000)
            await memory.upsert("m3", "elsewhere", collection="notes")
            lines = (await memory.render_index()).splitlines()
            assert len(lines) == 2 and len(lines[0]) < 1000 and "hidden" not in lines[1], INDEXED
            for line, words in zip(lines, ("m2 Opening", "m1 taste rail Summed"), strict=True):
                assert all(word in line for word in words.split()), f"{INDEXED}: {line!r}"
            assert (await memory.render_index(limit=1)).splitlines() == lines[:1], INDEXED
            assert "m3" in await memory.render_index(collection="notes"), INDEXED
