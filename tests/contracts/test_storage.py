"""The storage contract notices a backend that breaks it."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from par_host import StorageChanges, plugin, testing
from support.built_ins import memory_storage
from support.contracts import failures

MemoryStorage = type(memory_storage())


class Strips(MemoryStorage):
    async def read(self, *span):
        return [record.strip() for record in await super().read(*span)]


class HidesDeletions(MemoryStorage):
    async def changes(self, cursor):
        return replace(await super().changes(cursor), complete=cursor is None)


class Polls(MemoryStorage):
    async def acquire(self, session_id, wait):
        while (lease := await super().acquire(session_id, 0)) is None:
            await asyncio.sleep(0.005)
        return lease


class KeepsTheLeaseOfACancelledWaiter(MemoryStorage):
    async def acquire(self, session_id, wait):
        return await asyncio.shield(super().acquire(session_id, wait))


class KeepsAFile(MemoryStorage):
    async def append(self, lease, batch):
        Path("log").write_text("".join(batch.records))
        return await super().append(lease, batch)


class LosesARecord(MemoryStorage):
    async def append(self, lease, batch):
        return await super().append(lease, replace(batch, records=batch.records[:-1]))


class AdmitsTwoWriters(MemoryStorage):
    async def acquire(self, session_id, wait):
        self.latest = await super().acquire(session_id, 0) or self.latest
        return self.latest


class LeaksAcrossScopes(MemoryStorage):
    async def list(self, *, scope=None, **filters):
        return await super().list(**filters)


class ReturnsAStaleRevision(MemoryStorage):
    async def append(self, lease, batch):
        before = await self.stat(lease.session_id)
        revision = await super().append(lease, batch)
        return before.revision if before else revision


class NeverRenews(MemoryStorage):
    life = 0.02

    async def acquire(self, session_id, wait):
        if lease := await super().acquire(session_id, wait):
            self.lapsing = asyncio.create_task(self.lapse(lease))
        return lease

    async def lapse(self, lease):
        """This is a task because the suite ends those, while a timer could fire as its loop closes."""
        await asyncio.sleep(self.life)
        await self.release(lease)


class RenewsOnce(NeverRenews):
    life = 0.03


class DoesNothing:
    location = None

    async def nothing(self, *arguments, **filters):
        return None

    async def empty(self, *arguments, **filters):
        return []

    async def changes(self, cursor):
        return StorageChanges("", {}, complete=True)

    stat = acquire = release = append = delete = nothing
    read = list = empty


def mounting(backend):
    return {"use": plugin(provides="session_storage")(lambda ctx: backend())}


@pytest.mark.parametrize(
    ("backend", "test", "promise"),
    [
        (Strips, "records_are_opaque", "must come back unchanged"),
        (HidesDeletions, "changes_miss_nothing", "missed a deletion"),
        (Polls, "does_not_starve_a_waiter", "must not starve"),
        (KeepsTheLeaseOfACancelledWaiter, "cancelled_acquire_holds_nothing", "must keep neither"),
        (KeepsAFile, "removes_one_session_and_its_text", "must leave no text"),
        (LosesARecord, "round_trips", "exactly the header and state that were appended"),
        (AdmitsTwoWriters, "excludes_everyone_else", "A held lease must be refused"),
        (LeaksAcrossScopes, "matches_every_filter", "what matches every filter"),
        (ReturnsAStaleRevision, "changes_with_each_append", "`append` must give the revision"),
        (DoesNothing, "round_trips", "must be granted"),
    ],
)
def test_the_broken_promise_is_named(backend, test, promise):
    [message] = failures(testing.StorageContract, mounting(backend), test).values()
    assert promise in message


@pytest.mark.parametrize("backend", [NeverRenews, RenewsOnce])
def test_a_lease_that_lapses_is_noticed(backend):
    class Suite(testing.StorageContract):
        lease_life = 0.02

    [message] = failures(Suite, mounting(backend), "living_holder").values()
    assert "must last while its holder lives" in message
