"""`jsonl` files that were torn, damaged or edited."""

import asyncio
import json
from codecs import BOM_UTF8
from pathlib import Path
from types import SimpleNamespace

import pytest

from par_host import ALL_SCOPES, Host, ParError, SessionHeader
from par_host.testing.storage.harness import batch, contents, create, listed, opened, refused, state, take
from par_providers.storage.jsonl import reading
from support.cli import par

JSONL = {"use": "jsonl"}
FILE = Path(".par/sessions/s.session.jsonl")
RECORDS = ['{"n":0}', "one", '{"n":"二"}', "", '{"commit":{},"record":4}']


@pytest.fixture
async def storage():
    """Holds `s`, of Ana's, in batches of two and three records."""
    async with opened(JSONL) as storage:
        lease = await create(storage, "s", *RECORDS[:2], header=SessionHeader("s", "ana"), status="old", wake_at=5)
        await storage.append(lease, batch("s", 2, *RECORDS[2:], status='new},"text":'))
        await storage.release(lease)
        yield storage


def lines():
    return FILE.read_bytes().splitlines(keepends=True)


async def append(storage, start, *records):
    lease = await take(storage, "s")
    try:
        await storage.append(lease, batch("s", start, *records))
    finally:
        await storage.release(lease)


async def readable(storage, count=5):
    found = {}
    for seq in range(count):
        try:
            [found[seq]] = await storage.read("s", seq, seq + 1)
        except ParError as error:
            assert (error.code, error.details) == ("session_corrupt", {"session_id": "s", "seq": seq})
    return found


async def test_a_cut_at_any_byte_is_hidden_until_a_writer_mends_it(storage):
    whole, kept = FILE.read_bytes(), b"".join(lines()[:3])
    for size in range(len(kept) - 1, len(whole) - 1):
        FILE.write_bytes(torn := whole[:size] + bytes(size % 3))  # a power cut may add zeros
        stored = await state(storage, "s")
        assert (stored.seq, stored.status, stored.wake_at) == (2, "old", 5)
        assert await contents(storage, "s") == RECORDS[:2]
        assert await storage.list() == [stored]
        assert FILE.read_bytes() == torn
        await append(storage, 2, "next")
        assert FILE.read_bytes().startswith(kept)
        assert [json.loads(line)["text"] for line in lines()[3:]] == ["next"]


async def test_a_torn_end_is_named_once_and_kept_until_the_session_is_deleted(storage, caplog):
    FILE.write_bytes(FILE.read_bytes()[:-9])
    dropped, aside = b"".join(lines()[3:]), FILE.with_name("s.torn")
    for _ in range(2):
        assert (await state(storage, "s")).seq == 2
    [warning] = caplog.messages
    assert "'s' of the scope 'ana' has a torn end from seq 2" in warning
    await append(storage, 2, "next")
    assert aside.read_bytes().split() == dropped.split() and str(aside) in caplog.messages[-1]
    FILE.write_bytes(FILE.read_bytes()[:-2])
    dropped += b"\n" + lines()[-1]
    await append(storage, 2, "again")
    assert aside.read_bytes().split() == dropped.split()
    await storage.delete(await take(storage, "s"))
    assert not [path for path in FILE.parent.rglob("*") if path.is_file() and path.stat().st_size]


async def test_a_write_that_is_under_way_is_no_torn_end(storage, caplog, monkeypatch):
    whole = FILE.read_bytes()
    FILE.write_bytes(whole[:-9])
    with FILE.open("ab", buffering=0) as file, monkeypatch.context() as patch:
        # The writer gets its turn only when the reader pauses.
        clock = SimpleNamespace(time=lambda: FILE.stat().st_mtime, sleep=lambda _: file.write(whole[-9:]))
        patch.setattr(reading, "time", clock, raising=False)
        assert (await storage.stat("s")).seq == 2
    assert not caplog.messages and await contents(storage, "s") == RECORDS


async def test_a_torn_end_that_cannot_be_kept_is_not_cut(storage):
    FILE.write_bytes(torn := FILE.read_bytes()[:-9])
    FILE.with_name("s.torn").mkdir()
    with refused("storage_failure", "The end has nowhere to go."):
        await append(storage, 2, "next")
    assert FILE.read_bytes() == torn


def test_the_verify_command_names_a_torn_end():
    async def write():
        async with Host.from_dict({"services": {"session_storage": JSONL}}) as host:
            session = await host.sessions.create(id="chat")
            for _ in range(2):
                session.append("app/note", {})
                await host.sessions.flush(session)

    asyncio.run(write())
    Path("compose.toml").write_text('[services.session_storage]\nuse = "jsonl"')
    assert "torn" not in par("sessions", "verify").err
    [file] = FILE.parent.glob("*.jsonl")
    file.write_bytes(file.read_bytes()[:-9])
    ran = par("sessions", "verify")
    assert ran.code == 0 and "'chat' of the scope 'default' has a torn end from seq 1" in ran.err


async def test_an_empty_batch_leaves_the_mending_to_the_next(storage):
    FILE.write_bytes(FILE.read_bytes()[:-9])
    lease = await take(storage, "s")
    await storage.append(lease, batch("s", 2))
    await storage.append(lease, batch("s", 2, "next"))
    assert await contents(storage, "s") == [*RECORDS[:2], "next"]


async def test_a_cut_in_the_first_batch_is_damage_since_no_crash_leaves_one(storage):
    kept = b"".join(lines()[:3])
    for size in range(len(kept) - 1):
        FILE.write_bytes(kept[:size])
        with refused("session_corrupt", f"Cut at {size}.", naming="'s'"):
            await storage.stat("s")
        assert await listed(storage) == ["s"]


@pytest.mark.parametrize("ending", [b"\n", b""])
async def test_no_altered_byte_of_the_last_batch_passes_for_a_torn_tail(storage, ending):
    whole = FILE.read_bytes()[:-1] + ending
    for at in range(len(b"".join(lines()[:3])), len(whole)):
        FILE.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with refused("session_corrupt", f"Byte {at} was altered.", naming="'s' is damaged at seq"):
            await contents(storage, "s")


@pytest.mark.parametrize("seq", range(5))
@pytest.mark.parametrize("damage", [lambda line: line[:-4] + b"\n", lambda line: line[:-3] + b"\xff}\n"])
async def test_a_damaged_record_costs_no_other(storage, damage, seq):
    FILE.write_bytes(b"".join(damage(line) if n == seq else line for n, line in enumerate(lines(), -1)))
    with refused("session_corrupt", "A record is damaged.", naming=f"'s' is damaged at seq {seq}:"):
        await contents(storage, "s")
    assert await readable(storage) == {n: record for n, record in enumerate(RECORDS) if n != seq}
    assert [stored.seq for stored in await storage.list(scope="ana")] == [5]


@pytest.mark.parametrize(
    ("order", "seq"), [([0, 1, 2, 4, 5], 2), ([0, 1, 2, 2, 3, 4, 5], 2), ([0, 1, 6, 2, 3, 4, 5], 1), ([0, 1, 3, 4], 1)]
)
async def test_a_line_removed_repeated_or_added_is_reported(storage, order, seq):
    choices = [*lines(), b"a note\n"]
    FILE.write_bytes(b"".join(choices[n] for n in order))
    with refused("session_corrupt", "The lines are wrong.", naming=f"at seq {seq}:"):
        await contents(storage, "s")


async def test_a_writer_leaves_a_damaged_tail_alone(storage):
    FILE.write_bytes(damaged := FILE.read_bytes().replace(b"new", b"now"))
    for start in (2, 5):
        with refused("session_corrupt", "The last commit is damaged.", naming="seq 4"):
            await append(storage, start, "next")
    assert FILE.read_bytes() == damaged


async def test_bisection_steps_over_damage(storage):
    records = [*RECORDS, *(f"<{seq}>".ljust(9000 if seq % 7 == 0 else 900) for seq in range(5, 200))]
    await append(storage, 5, *records[5:])
    lost = {*range(60, 140), 150}
    FILE.write_bytes(b"".join(line.replace(b"<", b"[") if n in lost else line for n, line in enumerate(lines(), -1)))
    assert await readable(storage, 200) == {seq: record for seq, record in enumerate(records) if seq not in lost}


@pytest.mark.parametrize(
    "save",
    [
        lambda data: BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data + b"\n \n\t",
        lambda data: data.rstrip(),
        lambda data: BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n").rstrip(),
    ],
)
async def test_a_file_saved_by_an_editor_reads_like_a_clean_one(storage, save, caplog):
    before = await state(storage, "s")
    FILE.write_bytes(save(FILE.read_bytes()))
    assert await storage.list() == [await storage.stat("s")] == [before]
    await append(storage, 5, "next")
    assert await contents(storage, "s") == [*RECORDS, "next"]
    assert not caplog.messages and not FILE.with_name("s.torn").exists()


@pytest.mark.parametrize("name", ["t", "会" * 256], ids=["short", "long"])
async def test_a_damaged_header_is_listed_but_for_no_tenant(storage, name):
    lease = await create(storage, name, "a", header=SessionHeader(name, "ben"))
    [file] = set(FILE.parent.glob("*.jsonl")) - {FILE}
    file.write_bytes(file.read_bytes().replace(b'"ben"', b'"ana"').replace(b'"id"', b"?"))
    with refused("session_corrupt", "The header is damaged.", naming=name):
        await storage.stat(name)
    _, placeholder = await storage.list()
    assert (placeholder.header.id, placeholder.seq) == (name, 1)
    for scope in ("ana", "ben", "default"):
        assert name not in await listed(storage, scope=scope)
        assert await listed(storage, scope="(unknown)") == [name], "so that an erase can name it"
    assert await storage.read(name, 0, 9) == ["a"]
    await storage.delete(lease)
    assert [path for path in FILE.parent.rglob("*") if path.is_file() and path.stat().st_size] == [FILE]


async def test_a_newer_format_is_refused_and_harms_nothing_else(storage):
    await create(storage, "t", "a")
    FILE.write_bytes(newer := FILE.read_bytes().replace(b'"par_session":2', b'"par_session":3'))
    for call in (storage.stat("s"), storage.read("s", 0, 1), append(storage, 5, "next")):
        with refused("unsupported_format", "It is newer.", naming="format 3"):
            await call
    assert FILE.read_bytes() == newer
    assert (await listed(storage), await listed(storage, scope="ana")) == (["s", "t"], ["s"])
    assert set((await storage.changes(None)).revisions) == {"s", "t"}


@pytest.mark.parametrize(("text", "seq"), [(b"note-1", 1), (b"note-3", 3), (b"created_at", None)])
async def test_verify_and_salvage_read_round_the_damage(text, seq):
    async with Host.from_dict({"services": {"session_storage": JSONL}}) as host:
        session = await host.sessions.create(id="s")
        for n in range(4):
            session.append("app/note", {"text": f"note-{n}"})
            await host.sessions.flush(session)
        await host.sessions.close(session)
        [file] = FILE.parent.glob("*.jsonl")
        file.write_bytes(file.read_bytes().replace(text, text.upper()))
        assert seq in [damage.seq for damage in await host.sessions.verify("s", scope=ALL_SCOPES)]
        await host.sessions.salvage("s", "copy", scope=ALL_SCOPES)
        events = await host.sessions.read("copy", scope=ALL_SCOPES)
        assert [e.data["text"] for e in events if e.type == "app/note"] == [f"note-{n}" for n in range(4) if n != seq]
