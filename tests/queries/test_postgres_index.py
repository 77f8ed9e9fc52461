"""One index in PostgreSQL for several hosts: they fill it together, and what one deletes no other puts back."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, Host, ListSessions, ParError, SearchSessions, SumSessions, TraceLineage
from par_host.testing.storage.harness import files_holding
from par_providers.queries import catching_up, postgres, postgres_tables
from par_providers.queries.postgres_tables import PostgresTables
from support.postgres import pooled, postgres_dsn, shared_postgres

real = pytest.mark.real


@pytest.fixture
def dsn():
    return postgres_dsn()


@pytest.fixture(params=["beside its store", "over sqlite"])
def services(request, dsn):
    table = {"use": "postgres", "dsn": dsn}
    return {"session_storage": table} if request.param == "beside its store" else {"session_query": table}


def host_of(services, **more):
    return Host.from_dict({"services": {**services, **more}})


def kept(dsn):
    """The words in the index, and how many sessions it has."""
    texts = "SELECT string_agg(convert_from(text, 'UTF8'), ' ' ORDER BY text) FROM par.index_texts"
    return shared_postgres().sql(f"SELECT ({texts}), count(*) FROM par.index_sessions", dsn)


async def say(host, id, *texts, scope="ana"):
    async with host.sessions.exclusive(id, scope=scope, create=True) as session:
        for text in texts:
            session.append("user/message", {"content": text}, "append")


async def found(host, text):
    return [hit.id for hit in (await host.session_query.query(SearchSessions(text, scope=ALL_SCOPES))).items]


@asynccontextmanager
async def held_before(method, host, text, monkeypatch):
    """A search that waits, the first time that it comes to this step, until the block ends."""
    reached, free, step = asyncio.Event(), asyncio.Event(), getattr(PostgresTables, method)

    async def held(*arguments):
        monkeypatch.setattr(PostgresTables, method, step)
        reached.set()
        await free.wait()
        return await step(*arguments)

    monkeypatch.setattr(PostgresTables, method, held)
    search = asyncio.create_task(found(host, text))
    await reached.wait()
    try:
        yield search
    finally:
        free.set()
        await search


async def test_it_needs_a_database():
    with pytest.raises(ParError, match=r"Set services\.session_query\.dsn"):
        async with host_of({"session_query": {"use": "postgres"}}):
            pass


@real
async def test_by_default_no_file_has_text_and_any_host_deletes_from_the_index_at_once(dsn):
    store = {"session_storage": {"use": "postgres", "dsn": dsn}}
    async with host_of(store, session_query={"use": "sqlite"}) as earlier:
        await say(earlier, "a", "apple")
        assert await found(earlier, "apple") and await files_holding("apple")
    async with host_of(store) as host, host_of(store, session_query={"enabled": False}) as blind:
        await say(host, "b", "banana", scope="ben")
        await say(host, "c", "cherry", scope="ben")
        assert await found(host, "apple") == ["a"] and kept(dsn) == "apple banana cherry|3"
        assert not await files_holding("apple")
        await blind.erase("ana")
        await blind.sessions.delete("b", scope="ben")
        assert kept(dsn) == "cherry|1"


@real
async def test_keys_that_are_left_out_are_the_stores(dsn):
    store = {"session_storage": {"use": "postgres", "dsn": dsn, "schema": "chat"}}
    async with host_of(store, session_query={"use": "postgres", "schema": "par"}) as host:
        await say(host, "a", "apple")
        assert await found(host, "apple") == ["a"] and kept(dsn) == "apple|1"


@real
@pytest.mark.parametrize("how", ["erase", "delete"])
async def test_a_host_that_has_read_a_session_cannot_put_it_back(how, services, dsn, monkeypatch):
    async with host_of(services) as slow:
        await say(slow, "known", "apple")
        await say(slow, "known", "stays", scope="ben")
        assert await found(slow, "apple") == ["known"]
        await say(slow, "known", "apple again")
        await say(slow, "new", "apple too")
        async with held_before("write", slow, "apple", monkeypatch) as search:
            async with host_of(services) as other:
                for id in ("known", "new") * (how == "delete"):
                    await other.sessions.delete(id, scope="ana")
                if how == "erase":
                    await other.erase("ana")
            assert kept(dsn) == "stays|1"
        assert (search.result(), kept(dsn)) == ([], "stays|1")


@real
@pytest.mark.parametrize("step", ["compare", "write"])
async def test_a_slow_host_undoes_nothing_of_a_quick_one(step, services, dsn, monkeypatch):
    async with host_of(services) as slow, host_of(services) as quick:
        await say(quick, "a", "one")
        async with held_before(step, slow, "one", monkeypatch) as search:
            await say(quick, "a", "two")
            await say(quick, "b", "three")
            assert await found(quick, "three") == ["b"]
        assert (search.result(), kept(dsn)) == (["a"], "one three two|2")


@real
async def test_the_late_news_of_a_deletion_spares_a_session_that_was_made_again(services, dsn, monkeypatch):
    monkeypatch.setattr(postgres, "_PAUSE_SECONDS", 3600)  # So the news is passed on as the host stops.
    async with host_of(services) as reader, AsyncExitStack() as stack:
        writer = await stack.enter_async_context(host_of(services))
        await say(writer, "a", "old")
        assert await found(reader, "old") == ["a"]
        await writer.sessions.delete("a", scope="ana")
        await say(writer, "a", "new")
        async with held_before("find", reader, "new", monkeypatch) as search:
            await stack.aclose()
            assert kept(dsn) == "new|1"
        assert search.result() == ["a"]


@real
@pytest.mark.parametrize("how", ["erase", "delete"])
async def test_a_search_misses_nothing_that_another_stores_deletion_takes_from_the_index(how, dsn, monkeypatch):
    index = {"session_query": {"use": "postgres", "dsn": dsn}}
    async with host_of(index) as reader:
        await say(reader, "a", "apple")
        async with held_before("find", reader, "apple", monkeypatch) as search:
            async with host_of(index, session_storage={"use": "memory"}) as other:
                await say(other, "a", "another")
                await (other.erase("ana") if how == "erase" else other.sessions.delete("a", scope="ana"))
            assert kept(dsn) == "|0"
        assert search.result() == ["a"]


@real
async def test_a_search_ends_though_each_try_meets_an_erase(dsn, monkeypatch):
    index, find, erased = {"session_query": {"use": "postgres", "dsn": dsn}}, PostgresTables.find, 0

    async def after_an_erase(*arguments):
        nonlocal erased
        assert (erased := erased + 1) < 10
        await other.erase("ben")
        await say(other, "b", "banana", scope="ben")
        return await find(*arguments)

    async with host_of(index) as reader, host_of(index) as other:
        await say(other, "a", "apple")
        await say(other, "b", "banana", scope="ben")
        monkeypatch.setattr(PostgresTables, "find", after_an_erase)
        assert await found(reader, "apple") == ["a"] and erased


@real
async def test_a_lineage_is_found_although_its_rows_were_dropped_meanwhile(dsn, monkeypatch):
    index, find = {"session_query": {"use": "postgres", "dsn": dsn}}, PostgresTables.find

    async def erasing(*arguments):
        monkeypatch.setattr(PostgresTables, "find", find)
        await other.erase("ana")
        return await find(*arguments)

    async with host_of(index) as reader, host_of(index, session_storage={"use": "memory"}) as other:
        await say(reader, "a", "apple")
        monkeypatch.setattr(PostgresTables, "find", erasing)
        assert (await reader.session_query.query(TraceLineage("a", scope="ana"))).session.id == "a"


@real
async def test_hosts_that_write_delete_and_catch_up_at_once_agree_with_a_scan(dsn, monkeypatch):
    monkeypatch.setattr(catching_up, "BATCH_SESSIONS", 3)
    monkeypatch.setattr(catching_up, "BATCH_CHARACTERS", 250)

    async def work(host, number):
        rng = random.Random(number)
        for step in range(15):
            id = f"{number}-{rng.randrange(4)}"
            if rng.random() < 0.3:
                await say(host, id, "word")
                await host.sessions.delete(id, scope="ana")
                assert id not in await found(rng.choice(hosts), "word")
            else:
                await say(host, id, "word", mark := f"m{number}x{step}", "word word")
                assert await found(rng.choice(hosts), mark) == [id]

    async with AsyncExitStack() as stack:
        stores = [{"session_storage": {"use": "postgres", "dsn": each}} for each in (dsn, dsn, pooled(dsn))]
        hosts = [await stack.enter_async_context(host_of(store)) for store in stores]
        await asyncio.gather(*map(work, hosts, range(3)))
        scan = await stack.enter_async_context(host_of(stores[0], session_query={"use": "scan"}))
        for request in ListSessions(scope="ana"), SearchSessions("word", scope="ana"), SumSessions(scope="ana"):
            expected = await scan.session_query.query(request)
            assert [await host.session_query.query(request) for host in hosts] == [expected] * 3
        assert kept(dsn).endswith(f"|{expected.sessions}")


@real
async def test_stores_and_versions_that_share_a_schema_do_not_mix_and_an_erase_reaches_all(dsn, monkeypatch):
    index = {"session_query": {"use": "postgres", "dsn": dsn}}
    async with host_of(index) as one, host_of(index, session_storage={"use": "memory"}) as other:
        await say(one, "a", "apple")
        await say(other, "b", "apple")
        assert (await found(one, "apple"), await found(other, "apple")) == (["a"], ["b"])
        monkeypatch.setattr(postgres_tables, "version", lambda: "another stemmer")
        assert await found(one, "apple") == ["a"] and kept(dsn) == "apple apple apple|3"
        monkeypatch.undo()
        await one.erase("ana")
        assert kept(dsn) == "|0"
        assert await found(other, "apple") == ["b"]
    assert kept(dsn) == "|0"


@real
async def test_an_index_that_nobody_uses_is_dropped(dsn):
    index = {"session_query": {"use": "postgres", "dsn": dsn}}
    async with host_of(index) as host:
        await say(host, "a", "apple")
        await found(host, "apple")
    shared_postgres().sql("UPDATE par.index_states SET used_at = now() - interval '8 days'", dsn)
    async with host_of(index, session_storage={"use": "jsonl", "path": Path("other")}) as host, asyncio.timeout(20):
        while await found(host, "apple") or kept(dsn) != "|0":
            await asyncio.sleep(0.02)
    async with host_of(index) as host:
        assert await found(host, "apple") == ["a"]


@real
async def test_a_text_past_the_limits_of_a_tsvector_and_the_longest_names_are_found(dsn):
    rng = random.Random(1)
    id, scope = ("".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(256)) for _ in range(2))
    async with host_of({"session_storage": {"use": "postgres", "dsn": dsn}}) as host:
        await say(host, id, " ".join(f"{n:060}" for n in range(20_000)) + " rack-17", scope=scope)
        assert (await found(host, "rack-17"), await found(host, "17-rack")) == ([id], [])
