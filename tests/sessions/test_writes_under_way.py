"""What is read, and what a deletion leaves, while writes are slow or fail."""

import asyncio

import pytest

from par_host.testing.agents.rig import Rig, until
from support.agents import failing


@pytest.fixture
async def rig():
    rig = Rig("sessions", {"use": "log"})
    async with rig.stack:
        yield rig


async def note(host, id, **more):
    async with host.sessions.exclusive(id, create=True, kind="notes", **more) as session:
        session.append("notes/set", {}, status="completed")
    return session.header


async def test_a_read_waits_for_the_last_write_of_a_closing_session(rig):
    async with rig.host() as host:
        session = await host.sessions.create("s")
        rig.store.writable.clear()
        session.append("notes/set", {})
        closing = asyncio.create_task(host.sessions.close(session))
        await until(lambda: host.sessions.get("s") is None)
        asyncio.get_running_loop().call_later(0.02, rig.store.writable.set)
        tip, events, _ = await asyncio.gather(host.sessions.tip("s"), host.sessions.read("s"), closing)
        assert (tip.seq, len(events)) == (1, 1)


async def test_a_read_does_not_show_what_failed_to_be_written(rig):
    async with rig.host() as host:
        await note(host, "s")
        session = await host.sessions.open("s")
        rig.store.failing_all = "before commit"
        session.append("notes/set", {}, status="failed")
        with failing("storage_failure"):
            await host.sessions.flush(session)
        tip, events = await host.sessions.tip("s"), await host.sessions.read("s")
        rig.store.failing_all = None
        assert (tip.status, len(events)) == ("completed", 1)


async def test_a_session_that_waited_for_a_deleted_ones_id_does_not_adopt_its_children(rig):
    async with rig.host() as late:
        asked, granted, acquire = asyncio.Event(), asyncio.Event(), rig.store.acquire

        async def slowly(id, wait):
            asked.set()
            await granted.wait()
            return await acquire(id, wait)

        rig.store.acquire = slowly
        making = asyncio.create_task(note(late, "s"))
        await asked.wait()
        await asyncio.sleep(0.003)  # Sessions are dated in milliseconds.
        async with rig.host() as host:
            await note(host, "child", parent=await note(host, "s"))
            rig.store.writes_left = 2  # It dies once it has noted the deletion and removed the parent.
            with failing("storage_failure"):
                await host.sessions.delete("s")
        await asyncio.sleep(0.003)
        granted.set()
        await making
    async with asyncio.timeout(5), rig.hasty(worker=True) as host:
        while "control" in (kinds := [header.kind async for header in host.sessions.headers()]):
            await asyncio.sleep(0.005)
        assert kinds == ["notes"]
