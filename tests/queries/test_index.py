import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, Host, ListSessions, ParError, SearchSessions
from par_host.testing.contract import service_of
from par_host.testing.sessions.rig import CancelledAt, WatchedStorage
from par_host.testing.storage.harness import files_holding
from par_providers.queries import catching_up, indexed

INDEX = Path(".par/index")
SECRET = "Zanzibarian giraffes 秘密"
TRACES = ["Zanzibarian", "anzibarian", "iraff", "秘密", "tenant-q", "private-id"]  # FTS5 may share a first letter


async def say(host, id, *texts, scope="default"):
    async with host.sessions.exclusive(id, scope=scope, create=True) as session:
        for text in texts:
            session.append("user/message", {"content": text}, "append")


async def found(host, text):
    page = await host.session_query.query(SearchSessions(text, scope=ALL_SCOPES, limit=1000))
    return sorted(hit.id for hit in page.items)


def index_traces():
    held = b""
    for path in INDEX.iterdir():
        with suppress(FileNotFoundError):  # a journal comes and goes
            held += path.read_bytes() if path.stat().st_size else b""
    return [trace for trace in TRACES if trace.encode() in held]


def alter(path, sql):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(sql)


@asynccontextmanager
async def watched():
    async with Host.from_dict({}) as owner:
        store = WatchedStorage(service_of(owner, "session_storage"))
        async with Host.from_dict({}, instances={"session_storage": store}) as host:
            yield host, store


def test_mounting_loads_and_makes_nothing():
    program = """if True:
        import asyncio, sys
        from par_host import Host
        async def main():
            async with Host.from_dict({}):
                heavy = ("Stemmer", "snowballstemmer", "sqlite3")
                print([name for name in sys.modules if ".queries." in name or name in heavy])
        asyncio.run(main())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['par_providers.queries.sqlite']\n"
    assert not list(Path().iterdir())


async def test_only_a_query_makes_or_changes_the_index():
    async with Host.from_dict({}) as host:
        await say(host, "a", "one")
        await say(host, "b", "one", scope="ana")
        await host.sessions.delete("a")
        await host.erase("ana")
    assert not INDEX.exists()
    async with Host.from_dict({}) as host:
        await found(host, "one")
        [path] = INDEX.glob("*.db")
        before = path.read_bytes()
        await say(host, "a", "two")
    assert path.read_bytes() == before
    assert not path.stat().st_mode & 0o077


async def test_each_store_has_its_own_index_in_the_folder_given():
    for name, store in {"a": {"path": "a.db"}, "b": {"path": "b.db"}, "c": {"use": "memory"}}.items():
        services = {"session_storage": store, "session_query": {"path": "elsewhere"}}
        async with Host.from_dict({"services": services}) as host:
            await say(host, name, "word")
            assert await found(host, "word") == [name]
    assert len(list(Path("elsewhere").glob("*.db"))) == 2


async def test_a_folder_that_cannot_be_used():
    Path("file").touch()
    async with Host.from_dict({"services": {"session_query": {"path": "file"}}}) as host:
        with pytest.raises(ParError, match="Set `path`"):
            await found(host, "word")


async def test_only_new_events_are_read():
    async with watched() as (host, store):
        await say(host, "a", *["old"] * 300)
        await found(host, "old")
    async with watched() as (host, store):
        assert (await found(host, "old"), store.records_read) == (["a"], 0)
        await say(host, "a", "new")
        store.records_read = 0
        assert (await found(host, "new"), store.records_read) == (["a"], 2)  # with the last known one, to compare


async def test_a_log_imported_again_with_a_word_changed():
    async with Host.from_dict({}) as host, Host.from_dict({}) as other:
        await say(host, "a", "secret", "end")
        assert await found(host, "secret") == ["a"]
        lines = [line.replace("secret", "blank") async for line in other.sessions.export("a")]
        await other.sessions.delete("a")
        await other.sessions.import_(lines)
        assert (await found(host, "secret"), await found(host, "blank")) == ([], ["a"])


async def test_spoilt_indexes_are_rebuilt():
    def overwrite(start):
        data = path.read_bytes()
        path.write_bytes(data[:start] + b"\xa5" * (len(data) - start))

    async with Host.from_dict({}) as host:
        await say(host, "a", "word")
        await found(host, "word")
        [path] = INDEX.glob("*.db")
        for spoil in (
            path.unlink,
            lambda: shutil.rmtree(INDEX),
            lambda: overwrite(0),
            lambda: overwrite(8192),
            lambda: path.write_bytes(path.read_bytes()[:9000]),
            lambda: alter(path, "UPDATE state SET version = '0'; DELETE FROM texts"),
            lambda: alter(path, "DROP TABLE texts"),
            lambda: alter(path, "UPDATE sessions SET summary = '{'"),
        ):
            spoil()
            assert await found(host, "word") == ["a"]


@pytest.mark.parametrize("use", ["sqlite", "scan"])
async def test_a_damaged_header_is_listed_until_it_is_mended(use):
    async def damage():
        async with Host.from_dict({"services": {"session_query": {"use": use}}}) as host:
            return {info.id: info.damage for info in (await host.session_query.query(ListSessions())).items}

    async with Host.from_dict({}) as host:
        for id in ("a", "ab", "b"):
            await say(host, id, "word")
    alter(".par/sessions.db", "UPDATE headers SET header = 'x' || header WHERE id LIKE 'ab-%'")
    listed = await damage()
    assert "header" in listed.pop("ab") and listed == {"a": None, "b": None}
    alter(".par/sessions.db", "UPDATE headers SET header = substr(header, 2) WHERE id LIKE 'ab-%'")
    assert await damage() == dict.fromkeys(["a", "ab", "b"])


async def test_an_interrupted_build_resumes(monkeypatch):
    monkeypatch.setattr(catching_up, "BATCH_CHARACTERS", 1000)
    async with watched() as (host, store):
        await say(host, "a", *[f"word{number}" for number in range(1000)])
        building = asyncio.create_task(found(host, "word999"))
        while store.records_read < 700:
            await asyncio.sleep(0)
        building.cancel()
        await asyncio.wait([building])
    async with watched() as (host, store):
        assert await found(host, "word0") == await found(host, "word999") == ["a"]
        assert 0 < store.records_read < 500


async def test_cancelling_a_query_at_any_point_spoils_nothing():
    async with Host.from_dict({}) as host:
        for nth in range(100):
            await say(host, "a", f"word{nth}")
            cancelled = CancelledAt(found(host, "word0"), nth, late=False)
            await asyncio.wait([asyncio.ensure_future(cancelled)])
            assert await found(host, f"word{nth}") == ["a"]
            if not cancelled.reached:
                break
    assert 5 < nth < 99


async def two_tenants(host):
    for number in range(12):  # a query each time, for many segments and freed pages
        await say(host, f"private-id{number % 3}", *[f"{SECRET} {number} " * 40] * 3, scope="tenant-q")
        await say(host, f"kept{number % 2}", f"ordinary {number} " * 200)
        await found(host, "giraffe")
    assert index_traces() == TRACES


@pytest.mark.parametrize("store", ["sqlite", pytest.param("jsonl", marks=pytest.mark.real)])
async def test_erase_leaves_no_trace(store):
    tree = {"services": {"session_storage": {"use": store}}}
    async with Host.from_dict(tree) as host, Host.from_dict(tree) as other:
        await two_tenants(other)
        await host.erase("tenant-q")
        assert index_traces() == []
        assert await asyncio.gather(*map(files_holding, TRACES[1:4])) == [[], [], []]
        assert (await found(other, "giraffe"), await found(other, "ordinary")) == ([], ["kept0", "kept1"])


@pytest.mark.parametrize("fate", ["moved", "damaged", "noticed"])
async def test_erase_reaches_what_an_index_has_lost_track_of(fate, monkeypatch):
    monkeypatch.setattr(indexed, "PAUSE_SECONDS", 60)
    async with Host.from_dict({}) as host:
        await say(host, "private-id", SECRET, scope="tenant-q")
        await found(host, "giraffe")
    [path] = INDEX.glob("*.db")
    if fate == "moved":
        path.rename(path.with_name(f"sessions-{'0' * 16}.db"))
    elif fate == "damaged":
        path.write_bytes(b"x" + path.read_bytes()[1:])
    async with Host.from_dict({}) as host:
        if fate == "noticed":
            await host.sessions.delete("private-id", scope="tenant-q")
            await found(host, "giraffe")
        assert index_traces()
        await host.erase("tenant-q")
        assert index_traces() == []


@pytest.mark.parametrize("pause", [0.01, 60], ids=["while running", "on stopping"])
async def test_deleted_sessions_leave_the_index_unasked(pause, monkeypatch):
    monkeypatch.setattr(indexed, "PAUSE_SECONDS", pause)
    async with Host.from_dict({}) as host:
        await two_tenants(host)
        for number in range(3):
            await host.sessions.delete(f"private-id{number}", scope="tenant-q")
        async with asyncio.timeout(20):
            while pause < 1 and index_traces():
                await asyncio.sleep(0.01)
    assert index_traces() == []


WORKER = """
import asyncio, json, sys
from par_host import Host, SearchSessions

async def main(name):
    async with Host.from_dict({}) as host:
        for number in range(int(sys.argv[2])):
            async with host.sessions.exclusive(f"{name}{number % 5}", create=True) as session:
                session.append("assistant/message", {"content": f"{name} n{number}"}, "append")
            page = await host.session_query.query(SearchSessions(f"{name} n{number}"))
            print(json.dumps([hit.id for hit in page.items]), flush=True)

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.real
async def test_processes_share_an_index_and_outlive_a_killed_one():
    def start(name, rounds):
        return subprocess.Popen([sys.executable, "-c", WORKER, name, str(rounds)], stdout=subprocess.PIPE, text=True)

    with start("x", 25) as x, start("y", 25) as y, start("z", 10**6) as victim:
        try:
            for _ in range(8):
                assert victim.stdout.readline()
        finally:
            victim.kill()
        for name, worker in {"x": x, "y": y}.items():
            assert list(map(json.loads, worker.stdout)) == [[f"{name}{number % 5}"] for number in range(25)]
    answers = []
    for use in ("sqlite", "scan"):
        async with Host.from_dict({"services": {"session_query": {"use": use}}}) as host:
            answers.append(await host.session_query.query(SearchSessions("n3")))
    assert answers[0] == answers[1] and len(answers[0].items) == 3


@pytest.mark.parametrize("by_itself", [True, False])
async def test_a_deletion_does_not_make_the_index_list_the_whole_store(by_itself):
    async with watched() as (host, store), Host.from_dict({}) as other:
        for id in "abc":
            await say(host, id, "word")
        assert await found(host, "word") == ["a", "b", "c"]
        answers = []

        async def changes_and_deletions(cursor):
            answers.append(await store.real.changes_and_deletions(cursor))
            return answers[-1]

        store.changes_and_deletions = changes_and_deletions
        await (host if by_itself else other).sessions.delete("b")
        await asyncio.sleep(0)
        assert await found(host, "word") == ["a", "c"]
        assert [(changes.complete, dict(changes.revisions)) for changes in answers] == [(False, {})]


async def test_an_open_session_that_the_index_had_whole_shows_what_it_adds():
    async with watched() as (host, store), host.sessions.exclusive("a", create=True) as session:
        session.append("user/message", {"content": "old"}, "append")
        await host.sessions.flush(session)
        assert await found(host, "old") == ["a"]
        shutil.rmtree(INDEX)
        assert await found(host, "old") == ["a"]
        store.writable.clear()
        try:
            session.append("user/message", {"content": "new"}, "append")
            assert [await found(host, "new") for _ in range(2)] == [["a"], ["a"]]
        finally:
            store.writable.set()
