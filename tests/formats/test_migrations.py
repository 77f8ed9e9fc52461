"""The chain that upgrades records, tried on two made-up later versions."""

from contextlib import contextmanager

import pytest

from par_host import Host
from par_providers.sessions import records
from support.agents import failing


def renaming(old, new):
    return lambda record: {**record, "data": {new: record["data"][old]}}


@contextmanager
def release(version):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "LOG_VERSION", version)
        patch.setattr(records, "MIGRATIONS", {1: renaming("v1", "v2"), 2: renaming("v2", "v3")})
        yield


async def extend(version):
    with release(version):
        async with Host.from_dict({}) as host, host.sessions.exclusive("s", create=True) as session:
            session.append("test/note", {f"v{version}": version})
            return [event.data for event in await session.snapshot_events()]


async def test_a_log_of_several_versions_reads_as_the_newest():
    await extend(1)
    assert await extend(2) == [{"v2": 1}, {"v2": 2}]
    assert await extend(3) == [{"v3": 1}, {"v3": 2}, {"v3": 3}]


async def test_an_earlier_release_refuses_a_later_record_and_does_not_call_it_damage():
    await extend(1)
    await extend(2)
    async with Host.from_dict({}) as host:
        for attempt in (host.sessions.open, host.sessions.read, host.sessions.verify, host.sessions.salvage):
            with failing("unsupported_format"):
                await attempt("s")
        await host.sessions.delete("s")
