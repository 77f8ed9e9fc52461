"""What the `sqlite` memory service adds to the contract: its file, its caches, and its way with common words."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import pytest

from par_host import Host, Memory, ParError, plugin
from par_providers.memory import sqlite_store, sqlite_vectors

FILE = Path(".par/memory.db")


class Letters:
    """A text's vector counts its first letters of the alphabet: as many as the model's name says."""

    async def embed(self, model_name, texts):
        return [[text.count(letter) for letter in "abcdefgh"[: int(model_name[0])]] for text in texts]


@plugin(requires=["providers"])
def letters(ctx):
    ctx.providers.register("letters", Letters())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hosting(model=None, **config):
    config |= {"embedding_model": f"letters/{model}"} if model else {}
    return Host.from_dict({"services": {"memory": config}, "plugins": {"letters": {"use": letters}}})


async def found(host, query, **options):
    return [memory.id for memory in await host.memory.search(query, **options)]


@pytest.mark.parametrize(
    ("version", "broken", "words", "sessions_work"),
    [
        ((3, 34, 1), "", "version 3.35 or newer", True),
        ((3, 35, 0), "fts5", "the FTS5 extension", True),
        ((3, 35, 0), "json", "the JSON extension", False),
        ((3, 7, 17), "", "or newer", False),
    ],
)
async def test_a_lesser_sqlite_is_refused_before_anything_is_written(
    monkeypatch, version, broken, words, sessions_work
):
    class Lacking(sqlite3.Connection):
        def execute(self, sql, *parameters):
            return super().execute(sql.replace(broken, "absent") if broken else sql, *parameters)

    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Lacking))
    async with Host.from_dict({"providers": {"mock": {}}, "agents": {"a": {"model": "mock/echo"}}}) as host:
        with pytest.raises(ParError, match=words) as caught:
            await host.memory.add("a fact")
        assert caught.value.code == "unsupported_sqlite" and not FILE.exists()
        with nullcontext() if sessions_work else pytest.raises(ParError, match=words):
            await host.agents.invoke("a", "Hi")
        assert Path(".par/sessions.db").exists() == sessions_work


async def test_only_a_write_makes_the_file():
    async with hosting("3", path="kept/facts.db") as host:
        assert await found(host, "abc") == await host.memory.list() == []
        assert await host.memory.delete_many(collection="facts") == await host.memory.reembed() == 0
        await host.erase("ana")
        assert not Path("kept").exists()
        await host.memory.add("abc")
        assert Path("kept/facts.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.real
def test_starting_and_keyword_search_import_no_more_than_they_need():
    script = """if True:
        import asyncio, sys, par_host
        async def main():
            async with par_host.Host.from_dict({}) as host:
                assert "par_providers.memory.service" not in sys.modules
                sys.modules["numpy"] = None
                await host.memory.add("trains")
                assert await host.memory.search("train")
        asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


async def test_vector_search_without_numpy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.delitem(sys.modules, sqlite_vectors.__name__)
    async with hosting("3") as host:
        await host.memory.add("abc")
        with pytest.raises(ParError, match=r"\.\[vectors\]"):
            await host.memory.search("abc")


async def test_a_damaged_file_is_named():
    async with hosting() as host:
        await host.memory.add("abc")
    with FILE.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * (FILE.stat().st_size - 4096))
    async with hosting() as host:
        with pytest.raises(ParError, match=r"memory\.db cannot be used.*a new file\.$"):
            await host.memory.search("abc")


async def test_a_stopped_service_refuses():
    async with hosting() as host:
        memory = host.memory
    with pytest.raises(ParError, match="is closed"):
        await memory.add("late")
    assert not FILE.exists()


async def test_erased_text_leaves_the_file_even_if_it_was_deleted_or_replaced_before():
    async with hosting("3") as host:
        await host.memory.upsert_many(Memory(str(n), f"kept {n}", scope="ben") for n in range(300))
        for id in ("zqxone", "zqxtwo", "zqxthree"):
            await host.memory.upsert(id, f"{id} abc", scope="zqxana", metadata={id: id}, source=id)
        await host.memory.update("zqxone", "other", scope="zqxana")
        await host.memory.delete_many(collection="facts", scope="zqxana")
        assert any(b"zqx" in path.read_bytes() for path in FILE.parent.glob("memory.db*"))
        await host.erase("zqxana")
        assert not any(b"zqx" in path.read_bytes() for path in FILE.parent.glob("memory.db*"))
        assert await found(host, "7", scope="ben", mode="keyword") == ["7"]


async def test_terms_of_another_version_are_made_again():
    async with hosting() as host:
        await host.memory.upsert("a", "trains", summary="北京的火车")
    with closing(sqlite3.connect(FILE)) as db, db:
        db.execute("UPDATE state SET terms_version = 'older'")
        db.execute("UPDATE texts SET terms = 'stale'")
    async with hosting() as host:
        assert [await found(host, query) for query in ("train", "去北京吗", "stale")] == [["a"], ["a"], []]


async def test_common_words_still_rank_and_fill_and_filters_reach_old_matches(monkeypatch):
    monkeypatch.setattr(sqlite_store, "SCORED", 10)
    async with hosting() as host:
        await host.memory.upsert("old", "ana walks", metadata={"old": True})
        await host.memory.upsert("both", "ana birthday")
        await host.memory.upsert("rare", "ben birthday")
        await host.memory.upsert_many(Memory(str(n), "ana sings" if n < 30 else "cy sings") for n in range(100))
        assert await found(host, "When is Ana's birthday?", limit=3) == ["both", "rare", "29"]
        assert await found(host, "When is Ana's birthday?", metadata={"old": True}) == ["old"]


@pytest.mark.parametrize("other", ["ben", "buckeroo"])  # The second has the checksum of "plumless", and so its keys.
async def test_other_scopes_change_no_score(other):
    async def ranking():
        return [(each.id, each.score) for each in await host.memory.search("train ferry", scope="plumless")]

    async with hosting() as host:
        texts = ["train", "ferry", "ferry ferry to the far island", "ferry home", "bus", "tram", "cab"]
        await host.memory.upsert_many(Memory(text, text, scope="plumless") for text in texts)
        alone = await ranking()
        assert [id for id, _ in alone[:2]] == ["train", "ferry"]
        await host.memory.upsert_many(Memory(str(n), "train " * 30, scope=other) for n in range(50))
        assert await ranking() == alone


async def test_cached_vectors_follow_another_writer():
    async with hosting("3") as reader, hosting("3") as writer:
        await writer.memory.upsert_many(Memory(f"c{n}", "c" * 9 + "a") for n in range(40))
        for round in range(30):  # past the room that the copy has
            await writer.memory.upsert("moving", "ab"[round % 2])
            assert (await found(reader, "a", mode="vector", limit=1) == ["moving"]) == (round % 2 == 0)
        await writer.memory.delete("moving")
        await writer.memory.upsert("far", "c", metadata={"far": 1})
        assert "moving" not in await found(reader, "b", mode="vector")
        assert await found(reader, "a", mode="vector", metadata={"far": 1.0}) == ["far"]


async def test_the_cache_is_bounded_across_scopes(monkeypatch):
    monkeypatch.setattr(sqlite_vectors, "CACHE_BYTES", 500)
    async with hosting("3") as host:
        await host.memory.upsert_many(Memory(str(n), "abc", scope=str(n)) for n in range(10))
        for n in [*range(10), 0]:
            assert await found(host, "a", scope=str(n), mode="vector") == [str(n)]
        assert 0 < sum(copy.matrix.nbytes for copy in host.memory.load()._store._vectors._copies.values()) <= 500


async def test_a_model_may_be_added_removed_and_changed():
    async def mend(model, cause, needed):
        async with hosting(model) as host:
            with pytest.raises(ParError, match=f"{cause}.*par memory reembed") as caught:
                await host.memory.search("a")
            assert caught.value.code == "embedding_model_changed"
            assert await found(host, "aa", mode="keyword") == ["first"]
            assert await host.memory.reembed() == needed
            assert await found(host, "a", mode="vector", limit=1) == ["first"]

    async with hosting() as host:
        await host.memory.upsert("first", "aa")
    await mend("3", "no embedding model", 1)
    async with hosting() as host:
        await host.memory.upsert("second", "bb")
        assert await found(host, "aa") == ["first"]
    await mend("3", "no embedding model", 1)
    await mend("4", "letters/3", 2)


@pytest.mark.real
async def test_processes_write_and_search_one_file_at_once():
    script = """if True:
        import asyncio, sys, par_host
        async def main():
            async with par_host.Host.from_dict({}) as host:
                await host.memory.upsert("shared", "beacon")
                for n in range(20):
                    await host.memory.add(f"note {n}")
                    assert await host.memory.search("beacon")
        asyncio.run(main())"""
    children = [await asyncio.create_subprocess_exec(sys.executable, "-c", script) for _ in range(3)]
    assert [await child.wait() for child in children] == [0, 0, 0]
    async with hosting() as host:
        assert len(await host.memory.list(limit=100)) == 61
        assert (await host.memory.get("shared")).usage_count == 60
