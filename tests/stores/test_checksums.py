"""A change to a database's row is noticed, even where it leaves a valid event."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, Host, ParError, RecordBatch, SessionHeader
from par_host.toolkit import checksums
from stores.behind import host_on, sql
from support.agents import failing
from support.cli import par

databases = pytest.mark.parametrize(
    "new_store", ["sqlite", pytest.param("postgres", marks=pytest.mark.real)], indirect=True
)
ONE = "WHERE record LIKE '%pay 1 to ana%'"


async def fill(store):
    async with host_on(store) as host:
        for id in "ana", "ben":
            async with host.sessions.exclusive(id, create=True, kind=f"of_{id}") as session:
                for n in range(3):
                    session.append("user/message", {"content": f"pay {n} to {id}"}, "append")


@databases
@pytest.mark.parametrize(
    "new",
    [
        "replace(record, 'pay 1', 'pay 9')",
        "replace(record, 'user/message', 'used/message')",
        "replace(record, '\"time\":1', '\"time\":2')",
        "(SELECT record FROM events WHERE record LIKE '%pay 1 to ben%')",
        "(SELECT record FROM events WHERE record LIKE '%pay 2 to ana%')",
    ],
)
async def test_a_changed_event_is_found_and_never_served(store, new):
    await fill(store)
    await sql(store, f"UPDATE events SET record = {new} {ONE}")
    async with host_on(store) as host:
        found = await host.sessions.verify("ana")
        assert ([damage.seq for damage in found], found.unchecked) == ([1], [])
        for attempt in host.sessions.open, host.sessions.read, host.sessions.fork:
            with failing("session_corrupt"):
                await attempt("ana")
        copy = await host.sessions.open((await host.sessions.salvage("ana")).id)
        assert [message.text for message in copy.surface.messages] == ["pay 0 to ana", "pay 2 to ana"]
        assert not await host.sessions.verify("ben")


@databases
async def test_a_changed_header_is_found(store):
    await fill(store)
    table = "headers" if store["use"] == "sqlite" else "sessions"
    await sql(store, f"UPDATE {table} SET header = replace(header, 'of_ana', 'of_anb')")
    async with host_on(store) as host:
        assert [damage.seq for damage in await host.sessions.verify("ana")] == [None]
        assert not await host.sessions.verify("ben")


def test_no_changed_byte_passes_not_even_for_an_old_record():
    record = '{"seq":0,"type":"a/b","time":1,"data":{}}'
    [stored] = checksums.sealed_records(RecordBatch(SessionHeader("s"), 0, [record], 1))
    assert checksums.checked_records("s", 0, [stored]) == [record]
    for at in range(len(stored)):
        for other in {*map(chr, range(128))} - {stored[at]}:
            with pytest.raises(ParError):
                checksums.checked_records("s", 0, [stored[:at] + other + stored[at + 1 :]])


async def test_verify_names_the_events_that_the_release_stored():
    await asyncio.to_thread(shutil.unpack_archive, Path(__file__).parents[1] / "formats/v1/sqlite/files.zip", ".par")
    async with Host.from_dict({}) as host:
        async with host.sessions.exclusive("chat", scope=ALL_SCOPES) as session:
            new = session.append("test/note", {})
        found = await host.sessions.verify("chat", scope=ALL_SCOPES)
        assert (found, found.unchecked) == ([], [*range(new.seq)])


def test_the_command_says_which_events_it_cannot_vouch_for():
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/v1/sqlite/files.zip", ".par")
    Path("compose.toml").write_text("")
    ran = par("sessions", "verify", "chat")
    assert ran.code == 0
    assert re.search(r"chat: no checksum on \d+ events from seq 0 to \d+", ran.err)
    assert "checksum" not in par("sessions", "verify", par("sessions", "fork", "chat").out.strip()).err
