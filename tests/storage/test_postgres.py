"""`postgres`: its settings, formats, cursors and errors."""

import asyncio
import sys
import traceback
from contextlib import asynccontextmanager

import pytest

from par_host import CompositionError, Host, ParError
from par_host.testing.storage.harness import batch, contents, create, listed, opened, opened_twice, take
from par_host.toolkit import PostgresDatabase
from par_providers.storage.postgres import store
from support.agents import failing
from support.postgres import postgres_dsn, shared_postgres

real = pytest.mark.real


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error.details)


@pytest.fixture
def mount():
    return {"use": "postgres", "dsn": postgres_dsn()}


def sql(mount, statement):
    return shared_postgres().sql(statement, mount["dsn"])


@asynccontextmanager
async def outsider(mount):
    import asyncpg

    connection = await asyncpg.connect(mount["dsn"], server_settings={"search_path": "par"})
    try:
        yield connection
    finally:
        await connection.close()


async def until_blocked(connection):
    blocked = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    async with asyncio.timeout(20):
        while not await connection.fetchval(blocked):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "dsn",
    [
        "host=127.0.0.1 password=my hunter2",
        "host= password=hunter2",
        "Host=127.0.0.1;Password=hunter2",
        "ana:hunter2@127.0.0.1/db",
        "mysql://ana:hunter2@127.0.0.1/db",
        "postgresql://ana:hunter2",
        *(f"postgresql://ana:12{mark}hunter2@127.0.0.1/db" for mark in "@/?#["),
    ],
)
async def test_a_malformed_dsn_is_refused_without_being_shown(dsn):
    with pytest.raises(CompositionError, match="percent-encoded") as caught:
        async with Host.from_dict({"services": {"session_storage": {"use": "postgres", "dsn": dsn}}}):
            pass
    assert "hunter2" not in told(caught.value)


async def test_without_the_extra_it_starts_and_then_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    dsn = " postgresql://ana:hunter2@127.0.0.1:1/db?password=hunter2\n"
    async with opened({"use": "postgres", "dsn": dsn, "schema": "chat"}) as storage:
        assert storage.location == "postgres:127.0.0.1:1/db/chat"
        for call in (storage.stat("s"), storage.acquire("s", 0)):
            with failing("missing_extra") as caught:
                await call
            assert 'pip install ".[postgres]"' in caught.value.remedy


@real
async def test_a_wrong_dsn_names_its_fault_and_no_secret():
    server = shared_postgres()
    for dsn, words in [
        (server.dsn().replace(server.password, "hunter2"), "password authentication failed"),
        (server.dsn("absent"), '"absent" does not exist'),
        (server.dsn() + "?ssl_min_protocol_version=hunter2", "cannot be used"),
        (server.new_database("ENCODING 'LATIN1' TEMPLATE template0"), "has the encoding LATIN1"),
    ]:
        async with opened({"use": "postgres", "dsn": dsn}) as storage:
            for call in (storage.stat("s"), storage.acquire("s", 0)):
                with failing("storage_failure") as caught:
                    await call
                assert words in caught.value.message and not caught.value.retryable
                assert "hunter2" not in told(caught.value) and server.password not in told(caught.value)


@real
async def test_connections_are_few_and_come_with_first_use(mount):
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database() AND usename IS NOT NULL"
    async with opened({**mount, "pool_size": 2}) as storage:
        assert sql(mount, others) == "0"
        await asyncio.gather(*(create(storage, str(n), "a") for n in range(300)))
        await asyncio.gather(*(contents(storage, str(n)) for n in range(300)))
        assert sql(mount, others) == "3"  # the pool, and one for the leases
        assert sql(mount, "SELECT count(DISTINCT xmin::text) < 10 FROM par.events") == "t"  # commits were shared


@real
async def test_the_owner_of_a_schema_needs_no_other_right(mount):
    sql(mount, "CREATE ROLE ana LOGIN PASSWORD 'p@ss'; CREATE SCHEMA \"user\" AUTHORIZATION ana")
    dsn = "postgresql://ana:p%40ss@" + mount["dsn"].partition("@")[2]
    async with opened({**mount, "dsn": dsn, "schema": "user"}) as own, opened({**mount, "dsn": dsn}) as denied:
        await own.delete(await create(own, "s", "a"))
        assert (await own.changes(None)).revisions == {}
        with failing("storage_failure") as caught:
            await denied.stat("s")
        assert "owner of the schema par" in caught.value.remedy


@real
async def test_commits_wait_for_the_disk_whatever_the_default(mount):
    sql(mount, f"ALTER DATABASE {mount['dsn'].rpartition('/')[2]} SET synchronous_commit = off")
    assert sql(mount, "SHOW synchronous_commit") == "off"
    async with opened(mount) as storage:
        lease = await create(storage, "s")
        sql(mount, "ALTER TABLE par.events ADD mode text DEFAULT current_setting('synchronous_commit')")
        await storage.append(lease, batch("s", 0, "a"))
    assert sql(mount, "SELECT mode FROM par.events") == "on"


@real
async def test_hosts_that_start_together_run_each_migration_once(mount):
    steps = ["CREATE TABLE runs (step int); SELECT pg_sleep(0.1)", *(f"INSERT INTO runs VALUES ({n})" for n in (2, 3))]

    async def runs(*migrations):
        database = PostgresDatabase(
            PostgresDatabase.Config(dsn=mount["dsn"]), PostgresDatabase.Format("test store", migrations)
        )
        try:
            return [step for (step,) in await database.read("SELECT step FROM runs")]
        finally:
            await database.close()

    assert await asyncio.gather(*(runs(steps[0]) for _ in range(6))) == [[]] * 6
    with failing("storage_failure"):
        await runs(*steps, "SELECT 1 / 0")
    assert await runs(steps[0]) == []
    assert await asyncio.gather(*(runs(*steps) for _ in range(6))) == [[2, 3]] * 6


@real
async def test_a_newer_format_is_refused_and_left_alone(mount):
    async with opened(mount) as storage:
        await create(storage, "s", "a")
    sql(mount, "UPDATE par.par_formats SET version = 99")
    async with opened(mount) as storage:
        for call in (storage.stat("s"), storage.acquire("s", 0)):
            with failing("unsupported_format"):
                await call
    assert sql(mount, "SELECT version, right(record, 1) FROM par.par_formats, par.events") == "99|a"


@real
async def test_changes_report_a_late_commit_and_otherwise_nothing(mount):
    async with opened_twice(mount) as (slow, quick), outsider(mount) as blocker:
        late = await create(slow, "late")
        await create(slow, "still")
        async with blocker.transaction():
            await blocker.execute("SELECT FROM sessions WHERE id = 'late' FOR UPDATE")
            writing = asyncio.create_task(slow.append(late, batch("late", 0, "a")))
            await until_blocked(blocker)
            await create(quick, "early", "a")
            cursor = (await quick.changes(None)).cursor
            quiet = await quick.changes(cursor)
            assert (quiet.revisions, quiet.complete) == ({}, False)
        revision = await writing
        changes = await quick.changes(quiet.cursor)
        assert (changes.revisions, changes.complete) == ({"late": revision}, False)
        async with opened({**mount, "schema": "another"}) as another:
            assert (await another.changes(changes.cursor)).complete


@real
async def test_a_takeover_waits_for_a_write_that_passed_the_fence(mount):
    async with opened_twice(mount) as (first, second), outsider(mount) as blocker:
        lease = await create(first, "s")
        async with blocker.transaction():
            await blocker.execute("SELECT FROM sessions FOR UPDATE")
            writing = asyncio.create_task(first.append(lease, batch("s", 0, "in time")))
            await until_blocked(blocker)
            sql(mount, "UPDATE par.hosts SET expires = '-infinity'")
            taking = asyncio.create_task(take(second, "s"))
            assert not (await asyncio.wait([taking], timeout=0.3))[0]
        await taking
        assert await contents(second, "s") == ["in time"]
        await writing
        for call in (first.append(lease, batch("s", 1, "too late")), first.delete(lease)):
            with failing("lease_lost"):
                await call
        await first.release(lease)
        assert await first.acquire("s", 0) is None
        assert await contents(second, "s") == ["in time"]


@real
async def test_waiters_are_served_in_order_and_leave_nothing_behind(mount):
    async def turn(storage, number):
        lease = await take(storage, "s", 20)
        served.append(number)
        await storage.release(lease)

    async with opened_twice(mount) as hosts, outsider(mount) as watcher:
        lease, served, turns = await take(hosts[0], "s"), [], []
        for number in range(6):
            turns.append(asyncio.create_task(turn(hosts[number % 3 == 0], number)))
            while await watcher.fetchval("SELECT cardinality(line) FROM leases") < number + 2:
                await asyncio.sleep(0.002)
        await hosts[0].release(lease)
        await asyncio.gather(*turns)
        assert served == list(range(6))
        assert await watcher.fetchval("SELECT count(*) FROM leases") == 0


@real
async def test_a_connection_that_another_host_has_used_is_refused(mount):
    async with opened({**mount, "dsn": mount["dsn"] + "?par.host=7"}) as storage:  # as a hidden pooler leaves it
        with failing("storage_failure") as caught:
            await storage.acquire("s", 0)
        assert "session pooling" in caught.value.remedy


@real
async def test_damage_is_located_and_harms_no_other_session(mount):
    async with opened(mount) as storage:
        leases = {name: await create(storage, name, *(name + n for n in "012")) for name in ("gap", "head", "ok", "up")}
        sql(mount, "DELETE FROM par.events WHERE record LIKE '%gap1'")
        sql(mount, "UPDATE par.sessions SET header = '{' WHERE id = 'head'")
        sql(mount, "UPDATE par.sessions SET seq = 2 WHERE id = 'up'")
        for call, words in [(contents(storage, "gap"), "record 1"), (storage.stat("head"), "header")]:
            with failing("session_corrupt") as caught:
                await call
            assert words in caught.value.message
        appends = (storage.append(leases[name], batch(name, seq, "x")) for name, seq in [("up", 2), ("ok", 3)])
        damaged, revision = await asyncio.gather(*appends, return_exceptions=True)
        assert (damaged.code, revision) == ("session_corrupt", (await storage.stat("ok")).revision)
        assert await listed(storage) == list(leases)


@real
async def test_what_the_server_would_refuse_fails_alone(mount, monkeypatch):
    monkeypatch.setattr(store, "MAX_COMMIT_BYTES", 100)
    async with opened(mount) as storage:
        leases = {name: await create(storage, name) for name in "abc"}
        with pytest.raises(ParError, match="session id"):
            await storage.acquire("\0", 0)
        for c in (batch("c", 0, "é" * 60), batch("c", 0, "x", status="\0"), batch("c", 0, "x", status="\ud800")):
            seq = (await storage.stat("a")).seq
            batches = [batch("a", seq, "x" * 60), batch("b", seq, "x" * 60 * (c.status is None)), c]
            outcomes = await asyncio.gather(*map(storage.append, leases.values(), batches), return_exceptions=True)
            assert [getattr(outcome, "code", None) for outcome in outcomes] == [None, None, "storage_failure"]
