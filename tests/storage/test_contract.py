"""Both backends keep the contract, and the contract notices a backend that does not."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from par_host import plugin
from par_host.testing import storage as suite
from par_host.testing.storage.harness import batch, create, opened, refused, take
from par_providers.storage.memory import MemoryStorage


class TestMemory(suite.StorageContract):
    @pytest.fixture
    def mount(self):
        return {"use": "memory"}


class TestSqlite(suite.StorageContract):
    @pytest.fixture
    def mount(self):
        return {"use": "sqlite"}


@pytest.mark.parametrize("use", ["memory", "sqlite"])
async def test_what_could_not_be_read_back_is_refused(use):
    async with opened({"use": use}) as storage:
        lease = await create(storage, "s")
        for record in ("a\nb", "a\r", "\0", "\ud800"):
            with refused("storage_failure", "Not a line.", naming="Record 1"):
                await storage.append(lease, batch("s", 0, "fine", record))
        for fields in ({"updated_at": 1.5}, {"wake_at": 2**63}):
            with refused("storage_failure", "Not a time."):
                await storage.append(await take(storage, str(fields)), batch(str(fields), 0, create=True, **fields))
        with refused("storage_failure", "Not a limit."):
            await storage.list(limit=-1)
        assert [(stored.header.id, stored.seq) for stored in await storage.list()] == [("s", 0)]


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


@pytest.mark.parametrize(
    ("backend", "test", "promise"),
    [
        (Strips, "test_records_are_opaque", "must come back unchanged"),
        (HidesDeletions, "test_changes_miss_nothing", "missed a deletion"),
        (Polls, "test_a_busy_holder_does_not_starve_a_waiter", "must not starve"),
        (KeepsTheLeaseOfACancelledWaiter, "test_a_cancelled_acquire_holds_nothing", "must keep neither"),
        (KeepsAFile, "test_deletion_removes_one_session_and_its_text", "must leave no text"),
    ],
)
def test_the_contract_names_the_broken_promise(backend, test, promise):
    broken = plugin(provides="session_storage")(lambda ctx: backend())
    with pytest.raises(AssertionError, match=promise):
        getattr(suite.StorageContract(), test)({"use": broken})
