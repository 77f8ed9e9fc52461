"""What is particular to `sqlite`: its files, its commits, and damage."""

import asyncio
import random
import re
import sqlite3
import subprocess
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest

from par_host import ParError, SessionHeader
from par_host.testing.storage.harness import batch, contents, create, listed, opened, opened_twice, refused, take
from par_host.testing.storage.listing import ListingContract
from par_host.toolkit.stores import sqlite as support
from par_providers.storage import sqlite
from par_providers.storage.sqlite.schema import digest

SQLITE = {"use": "sqlite"}
FILE = Path(".par/sessions.db")


def connect(path=FILE):
    return closing(sqlite3.connect(path, isolation_level=None))


def sql(statement, path=FILE):
    with connect(path) as connection:
        return connection.execute(statement).fetchall()


def stored_bytes():
    """Read by another process, since closing the files here would drop SQLite's locks."""
    return subprocess.run(["cat", *FILE.parent.iterdir()], capture_output=True, check=True).stdout


@pytest.fixture
def connections(monkeypatch):
    """The real connections that the store makes. The first is its writer."""
    made, real = [], sqlite3.connect

    def connect(path, *args, **more):
        connection = real(path, *args, **more)
        made.extend([connection] * (path != ":memory:"))
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    return made


async def test_files_appear_at_the_path_on_first_use_and_are_private():
    async with opened({**SQLITE, "path": "deep/er/my #1?.db"}) as storage:
        assert storage.location == f"sqlite:{Path('deep/er/my #1?.db').resolve()}"
        assert not list(Path().iterdir())
        await create(storage, "s", "a")
        modes = {path.name: path.stat().st_mode & 0o777 for path in Path("deep/er").iterdir()}
    assert modes == {f"my #1?.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-leases")}


async def test_concurrent_appends_share_one_synced_commit(connections):
    async with opened(SQLITE) as storage:
        leases = await asyncio.gather(*(create(storage, str(n)) for n in range(50)))
        assert connections[0].execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchall() == [
            ("wal", 2)
        ]
        sql("PRAGMA wal_checkpoint(TRUNCATE)")
        await asyncio.gather(*(storage.append(lease, batch(lease.session_id, 0, "a")) for lease in leases))
        log = Path(f"{FILE}-wal").read_bytes()
    # A log is a 32-byte header, then frames. The second word of a frame is zero unless it ends a commit.
    assert sum(log[at + 4 : at + 8] != bytes(4) for at in range(32, len(log), 24 + 4096)) == 1


async def test_reads_do_not_wait_for_a_commit():
    async with opened(SQLITE) as storage:
        lease = await create(storage, "s", "a")
        with connect() as rival:
            rival.execute("BEGIN IMMEDIATE")
            writing = asyncio.ensure_future(storage.append(lease, batch("s", 1, "b")))
            await asyncio.sleep(0.02)
            assert await contents(storage, "s") == ["a"]
            writing.cancel()
            await asyncio.sleep(0.02)
            assert not writing.done(), "its commit has begun, so the lease must not be freed yet"
        await asyncio.wait([writing])
        assert writing.cancelled()
        assert await contents(storage, "s") == ["a", "b"]


async def test_a_locked_file_fails_in_bounded_time_and_recovers(monkeypatch):
    monkeypatch.setattr(support, "BUSY_SECONDS", 0.05)
    async with opened(SQLITE) as storage:
        lease = await create(storage, "s", "private words")
        with connect() as rival, pytest.raises(ParError, match="keeps it locked") as caught:
            rival.execute("BEGIN IMMEDIATE")
            await storage.append(lease, batch("s", 1, "b"))
        assert caught.value.retryable
        await storage.delete(lease)
        assert b"private words" not in stored_bytes()


@pytest.mark.parametrize("deleter_stays", [True, False])
async def test_a_deletion_does_not_wait_for_a_backup_and_any_host_scrubs_after_it(deleter_stays, monkeypatch):
    monkeypatch.setattr(support, "_SCRUB_INTERVAL", 0.01)
    async with asyncio.timeout(20), AsyncExitStack() as hosts, opened(SQLITE) as other:
        storage = await hosts.enter_async_context(opened(SQLITE))
        lease, kept = await create(storage, "private-id", "private words"), await create(other, "kept")
        with connect() as backup:
            backup.execute("BEGIN")
            backup.execute("SELECT count(*) FROM events").fetchall()
            await storage.delete(lease)
            await other.append(kept, batch("kept", 0, "a"))
            assert await listed(other) == ["kept"]
            if not deleter_stays:
                await hosts.aclose()
            assert backup.execute("SELECT substr(record, 19) FROM events").fetchall() == [("private words",)]
        while Path(f"{FILE}-scrub").exists():
            await asyncio.sleep(0.01)
        assert b"private" not in stored_bytes()


async def test_a_deletion_writes_no_more_pages_in_a_large_store():
    async def pages_written(storage):
        lease = await create(storage, "s", "a", "b")
        sql("PRAGMA wal_checkpoint(TRUNCATE)")
        with connect() as backup:  # This keeps the log, which has each page that is written.
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM store").fetchall()
            await storage.delete(lease)
            await storage.release(lease)
            return Path(f"{FILE}-wal").stat().st_size // 4096

    async with opened(SQLITE) as storage:
        among_none = await pages_written(storage)
        await asyncio.gather(*(create(storage, f"{n:0100}") for n in range(1500)))
        assert 0 < await pages_written(storage) < 2 * among_none


async def test_a_full_disk_fails_only_what_does_not_fit(connections):
    async with opened(SQLITE) as storage:
        big, small = await create(storage, "big"), await create(storage, "small")
        connections[0].execute("PRAGMA max_page_count = 20").fetchall()
        too_much = batch("big", 0, "a", "x" * 200_000)
        failure, _ = await asyncio.gather(
            storage.append(big, too_much), storage.append(small, batch("small", 0, "a")), return_exceptions=True
        )
        assert failure.code == "storage_failure" and "Free some space" in failure.remedy
        assert (await contents(storage, "big"), await contents(storage, "small")) == ([], ["a"])
        connections[0].execute("PRAGMA max_page_count = 1000").fetchall()
        await storage.append(big, too_much)


async def test_a_read_may_exceed_the_longest_sqlite_string(connections):
    records = [f"{seq:500}" for seq in range(30)]
    async with opened(SQLITE) as storage:
        await create(storage, "s", *records)
        connections[1].setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2000)
        assert await contents(storage, "s") == records


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("Dear diary, " * 50), "not a database"),
        (lambda path: sql("CREATE TABLE sessions (mine)", path), "another kind"),
    ],
)
async def test_a_foreign_file_is_refused_and_left_alone(make, cause):
    path = Path("theirs.db")
    make(path)
    before = path.read_bytes()
    async with opened({**SQLITE, "path": "theirs.db"}) as storage:
        with pytest.raises(ParError, match=f"theirs.db .*{cause}.*Set `path`") as caught:
            await storage.list()
        assert caught.value.code == "storage_failure"
        assert path.read_bytes() == before
        path.unlink()
        assert await storage.list() == []


async def test_a_path_that_cannot_be_written_is_explained():
    Path("file").touch()
    Path("folder").mkdir()
    async with opened({**SQLITE, "path": "file/sessions.db"}) as storage:
        for call in (storage.acquire("s", 0), storage.stat("s")):
            with refused("storage_failure", "No folder can be made.", naming="Set `path`"):
                await call
    async with opened({**SQLITE, "path": "folder"}) as storage:
        with refused("storage_failure", "It is a folder.", naming="Set `path`"):
            await storage.stat("s")


async def test_a_newer_format_is_refused():
    async with opened(SQLITE) as storage:
        await create(storage, "s")
    sql("PRAGMA user_version = 99")
    async with opened(SQLITE) as storage:
        with refused("unsupported_format", "It is newer.", naming="Upgrade"):
            await storage.stat("s")


async def test_migrations_run_once_each_and_atomically():
    async def values(*migrations):
        database = support.SqliteDatabase(Path("notes.db"), support.Schema("notebook", 7, migrations))
        try:
            return await database.read("SELECT * FROM notes")
        finally:
            await database.close()

    first, second = ["CREATE TABLE notes (n)", "INSERT INTO notes VALUES (1)"], ["UPDATE notes SET n = n + 1"]
    assert await values(first) == [(1,)]
    with pytest.raises(ParError, match="syntax error"):
        await values(first, [*second, "nonsense"])
    assert await values(first, second) == await values(first, second) == [(2,)]


@pytest.mark.parametrize("header", ["'{'", "CAST(x'ff' AS TEXT)", "(SELECT header FROM headers WHERE id = 'good')"])
async def test_a_damaged_header_harms_only_its_session(header):
    async with opened(SQLITE) as storage:
        lease, _ = await create(storage, "bad", "a"), await create(storage, "good")
        sql(f"UPDATE headers SET header = {header}, scope = 'ana' WHERE id = 'bad'")
        assert [(s.header.id, s.header.scope) for s in await storage.list()] == [("bad", "ana"), ("good", "default")]
        with refused("session_corrupt", "The header is damaged.", naming="'bad'"):
            await storage.stat("bad")
        await storage.delete(lease)
        assert await listed(storage) == ["good"]


async def test_a_listing_of_due_sessions_notices_a_mended_header():
    async with opened(SQLITE) as storage:
        await create(storage, "s", wake_at=1)
        sql("UPDATE headers SET header = 'x' || header")
        assert await storage.list(due_by=1)
        sql("UPDATE headers SET header = substr(header, 2)")
        assert await storage.list(due_by=1) == [await storage.stat("s")]


@pytest.mark.parametrize("seq", [0, 3, 6])
@pytest.mark.parametrize("damage", ["DELETE FROM events", "UPDATE events SET record = CAST(x'ff' AS TEXT)"])
async def test_a_lost_record_is_reported_with_its_position(damage, seq):
    async with opened(SQLITE) as storage:
        await create(storage, "s", *"abcdefg")
        sql(f"{damage} WHERE seq = {seq}")
        with refused("session_corrupt", "A record is lost.", naming=f"'s' is damaged: record {seq} "):
            await contents(storage, "s")
        assert await storage.read("s", 0, seq) == list("abcdefg"[:seq])


async def test_a_truncated_file_is_reported_as_damage():
    async with opened(SQLITE) as storage:
        await create(storage, "s", "x" * 50_000)
    FILE.write_bytes(FILE.read_bytes()[:20_000])
    async with opened(SQLITE) as storage:
        with refused("session_corrupt", "The file is cut short.", naming="backup"):
            await contents(storage, "s")


async def test_deleting_interleaved_sessions_leaves_no_text():
    """With plain DELETE under secure_delete, copies of some of these records stay in the file."""
    chance = random.Random(1)
    logs = {str(n): [f"<text {n}>" * chance.choice([1, 5, 20, 60]) for _ in range(30)] for n in range(60)}
    async with opened(SQLITE) as storage:
        leases = await asyncio.gather(*(create(storage, name) for name in logs))
        for seq in range(30):
            await asyncio.gather(*map(storage.append, leases, (batch(name, seq, logs[name][seq]) for name in logs)))
        chance.shuffle(leases)
        for lease in leases[1:]:
            await storage.delete(lease)
            assert f"<text {lease.session_id}>".encode() not in stored_bytes()
        assert await contents(storage, leases[0].session_id) == logs[leases[0].session_id]


@pytest.mark.release
async def test_the_space_of_deleted_sessions_is_used_again_and_rows_that_move_leave_no_copy():
    chance, logs, leases, sizes = random.Random(1), {}, {}, []

    async def add(name):
        logs[name] = [f"{name}{seq}" * chance.choice([1, 5, 20, 60]) for seq in range(chance.randrange(6))]
        leases[name] = await create(storage, name, *logs[name], header=SessionHeader(name, f"user{name}"), wake_at=1)

    async def delete(name):
        await storage.delete(leases[name])
        await storage.release(leases.pop(name))
        del logs[name]

    async with opened(SQLITE) as storage:
        await asyncio.gather(*(add(f"<old {n}>") for n in range(20)))
        old = {name: await storage.stat(name) for name in logs}
        for round in range(40):
            await asyncio.gather(*(add(f"<{round} {n}>") for n in range(200)))
            await asyncio.gather(*map(delete, chance.sample(sorted(logs.keys() - old), len(logs) - 100)))
            assert {name.decode() for name in re.findall(rb"<\w+ \d+>", stored_bytes())} == logs.keys()
            sizes.append(FILE.stat().st_size)
        assert sql("SELECT min(place) > 1000 FROM states") == [(1,)], "The oldest sessions have moved."
        assert sizes[-1] < 1.25 * sizes[19]
        assert {name: await storage.stat(name) for name in old} == old
        assert {name: await contents(storage, name) for name in await listed(storage, due_by=1)} == logs
        await storage.append(leases["<old 0>"], batch("<old 0>", len(logs["<old 0>"]), "more"))
        assert await contents(storage, "<old 0>") == [*logs["<old 0>"], "more"]
    assert sql("PRAGMA integrity_check") == [("ok",)]


async def test_names_with_the_same_digest_stay_apart():
    seen = {}
    one, two = next(
        (seen[d], name) for name in map(str, range(10**6)) if seen.setdefault(d := digest(name), name) != name
    )
    async with opened(SQLITE) as storage:
        lease, _ = [await create(storage, name, name, header=SessionHeader(name, name)) for name in (one, two)]
        assert (await listed(storage, scope=two), await contents(storage, two)) == ([two], [two])
        await storage.delete(lease)
        assert (await storage.stat(one), await contents(storage, two)) == (None, [two])


class TestListingsThatWalkTheOrderedIds(ListingContract):
    @pytest.fixture
    def mount(self, monkeypatch):
        monkeypatch.setattr(sqlite, "SORTED_AT_ONCE", 0)
        return SQLITE


async def test_changes_are_incremental_and_tied_to_one_store():
    async with opened(SQLITE) as storage, opened({**SQLITE, "path": "other.db"}) as other:
        lease, _, _ = await create(storage, "a"), await create(storage, "b", "x"), await create(other, "c")
        cursor = (await storage.changes(None)).cursor
        revision = await storage.append(lease, batch("a", 0, "x"))
        changes = await storage.changes(cursor)
        assert (changes.revisions, changes.complete) == ({"a": revision}, False)
        assert (await storage.changes((await other.changes(None)).cursor)).complete


async def test_links_to_one_file_share_its_leases():
    async with opened(SQLITE) as storage:
        await create(storage, "s")
        Path("link.db").symlink_to(FILE)
        Path("folder").symlink_to(".par")
        for path in ("link.db", "folder/sessions.db"):
            async with opened({**SQLITE, "path": path}) as linked:
                assert linked.location == storage.location
                assert await linked.acquire("s", 0) is None


async def test_leases_take_no_descriptors_and_closing_returns_all():
    def descriptors():
        return len(list(Path("/dev/fd").iterdir()))

    before = descriptors()
    async with opened_twice(SQLITE) as (storage, other):
        await create(storage, "s")
        in_use = descriptors()
        for n in range(200):
            await take(other, str(n))
        assert descriptors() == in_use
    assert descriptors() <= before
    for call in (storage.stat("s"), storage.acquire("s", 0)):
        with refused("storage_failure", "The host has stopped.", naming="closed"):
            await call


async def test_deleting_a_scope_leaves_none_of_its_names():
    """With plain DELETE under secure_delete, or with names in the indexes, four of these scopes leave copies."""
    chance = random.Random(1)
    headers = [
        SessionHeader(f"{chance.getrandbits(32):x}{'-' * chance.choice([0, 20, 200])}<{n}>", f"user<{n}>")
        for n in chance.choices(range(20), k=600)
    ]
    async with opened(SQLITE) as storage:
        leases = await asyncio.gather(*(create(storage, header.id, header=header) for header in headers))
        chance.shuffle(leases)
        batches = [batch(lease.session_id, 0, "x", status="s" * chance.randrange(1, 40)) for lease in leases]
        await asyncio.gather(*map(storage.append, leases, batches))
        for n in range(19):
            await asyncio.gather(*(storage.delete(lease) for lease in leases if lease.session_id.endswith(f"<{n}>")))
            assert f"<{n}>".encode() not in stored_bytes()
        kept = sorted(header.id for header in headers if header.scope == "user<19>")
        assert await listed(storage) == await listed(storage, scope="user<19>") == kept
    assert sql("PRAGMA integrity_check") == [("ok",)]
