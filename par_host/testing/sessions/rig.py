"""Hosts that share one real store, which a test can watch, hold up and make fail."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Coroutine, Generator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Literal

import pytest

from par_host import DEFAULT_SCOPE, Host, Lease, ParError, RecordBatch, SessionService, SessionStorage, StoredSession
from par_host.testing.contract import StoreContract, open_store
from par_host.toolkit import ScopedStorage

VALID = "Promise 1 (any prefix of the log yields a valid model request)"
RECORDED = "Promise 2 (no side effect without a record, and none repeated in silence)"
ON_DISK = "Promise 3 (what was returned is on disk)"
ASKED = "Promise 4 (what the model was asked is in the log)"
ONE_WRITER = "Promise 5 (one writer at a time)"
LOADS = "Promise 6 (what append accepts, load accepts)"
OWN_IDS = "Promise 7 (the runtime owns the ids)"
SCOPED = "The promise of scopes (each has its own ids, and sees the same whether or not others exist)"
DUE = "The promise of due work (status and wake_at are stored with their event, and one holder claims it)"
TAIL = "The promise of checkpoints (reopening a long session reads only its tail)"

PATIENCE = 10
"""Seconds after which something that should happen at once is taken to hang."""


class WatchedStorage:
    """Every call first yields to the loop, as one to a remote store would."""

    def __init__(self, real: SessionStorage) -> None:
        self.real = real
        self.records_read = 0
        self.leases: dict[str, Lease] = {}
        self.failing: dict[str, Literal["before commit", "after commit"]] = {}
        """The sessions whose writes fail, by id, and when."""
        self.failing_all: Literal["before commit", "after commit"] | None = None
        self.writable = asyncio.Event()
        self.writable.set()
        self.calls = Counter[str]()
        self.has_crashed = False
        self.writes_left: int | None = None
        """After so many more appends and deletions, the host crashes."""
        self._held: dict[int, Lease] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    async def _called(self, name: str) -> None:
        self.calls[name] += 1
        await asyncio.sleep(0)

    async def list(self, **filters: Any) -> Sequence[StoredSession]:
        await self._called("list")
        return await self.real.list(**filters)

    async def stat(self, session_id: str) -> StoredSession | None:
        await self._called("stat")
        return await self.real.stat(session_id)

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        await self._called("read")
        records = await self.real.read(session_id, start, stop)
        self.records_read += len(records)
        return records

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        await self._called("acquire")
        if self.has_crashed:
            raise _disk_is_full()
        if lease := await self.real.acquire(session_id, wait):
            self.leases[session_id] = self._held[id(lease)] = lease
        return lease

    async def release(self, lease: Lease) -> None:
        await self._called("release")
        self._held.pop(id(lease), None)
        await self.real.release(lease)

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        await self._called("append")
        await self.writable.wait()
        await self._count_write()
        failing = self.failing_all or self.failing.get(batch.header.name or batch.header.id)
        revision = "" if failing == "before commit" else await self.real.append(lease, batch)
        if failing:
            raise _disk_is_full()
        return revision

    async def delete(self, lease: Lease) -> None:
        await self._called("delete")
        await self._count_write()
        if self.has_crashed:
            raise _disk_is_full()
        await self.real.delete(lease)

    async def _count_write(self) -> None:
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                await self.crash()

    async def lose_leases(self) -> None:
        while self._held:
            await self.real.release(self._held.popitem()[1])

    async def crash(self) -> None:
        """To all other hosts, this one has now died: it holds no lease, and writes nothing more."""
        self.has_crashed, self.failing_all = True, "before commit"
        await self.lose_leases()

    async def key(self, session_id: str, scope: str | None = None) -> str:
        """What the store calls a session, or would call it. A test need give the scope only if several have the id."""
        scoped = ScopedStorage(self.real)
        log = scoped.log(session_id, scope or await scoped.scope_of(session_id) or DEFAULT_SCOPE)
        await log.stat()
        return log.key

    async def find(self, session_id: str, scope: str | None = None) -> StoredSession | None:
        return await ScopedStorage(self.real).describe(await self.key(session_id, scope))

    async def stored(self, session_id: str, scope: str | None = None) -> StoredSession:
        stored = await self.find(session_id, scope)
        assert stored, f"{ON_DISK}: the session {session_id!r} is not in the store"
        return stored

    async def records(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        return await self.real.read(await self.key(session_id), start, stop)

    async def is_free(self, session_id: str, wait: float = 0) -> bool:
        for key in {session_id, await self.key(session_id)}:
            if not (lease := await self.real.acquire(key, wait)):
                return False
            await self.real.release(lease)
        return True

    async def put(self, batch: RecordBatch, *, plain: bool = False) -> None:
        """Write behind the service's back. With `plain`, the session lies under its id, as format 1 left it."""
        log = ScopedStorage(self.real).log(batch.header.id, batch.header.scope)
        await log.stat()
        lease = await self.real.acquire(log.id if plain else log.key, PATIENCE)
        assert lease, f"{ONE_WRITER}: the lease of a closed session was kept"
        await log.append(lease, batch)
        await self.real.release(lease)


def _disk_is_full() -> ParError:
    return ParError("The disk is full.", category="external_failure", code="storage_failure", retryable=True)


class Rig:
    """`async with rig as sessions` starts the first host, whose store is `rig.store`."""

    def __init__(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> None:
        self._mount, self._storage = mount, storage
        self._stack = AsyncExitStack()
        self.stores: list[WatchedStorage] = []
        """One for each host, in the order of their start."""

    @property
    def store(self) -> WatchedStorage:
        return self.stores[0]

    async def __aenter__(self) -> SessionService:
        try:
            return await self.another()
        except BaseException:
            await self._stack.aclose()
            raise

    async def __aexit__(self, *exception: object) -> None:
        for store in self.stores:
            store.failing.clear()
            store.writable.set()
        await self._stack.aclose()

    async def another(self, mount: Mapping[str, Any] | None = None) -> SessionService:
        """The service of a further host, which has read nothing yet."""
        return (await self.host(mount)).sessions

    async def host(self, mount: Mapping[str, Any] | None = None) -> Host:
        if self.stores and self.store.real.location is None:
            real = self.store.real
        else:
            real = await open_store(self._stack, self._storage)
        self.stores.append(WatchedStorage(real))
        tree = {"services": {"sessions": dict(mount or self._mount)}}
        host = Host.from_dict(tree, instances={"session_storage": self.stores[-1]})
        return await self._stack.enter_async_context(host)


class RigContract(StoreContract):
    @pytest.fixture
    def impatient(self, mount: Mapping[str, Any]) -> Mapping[str, Any]:
        """`mount`, set to give up on a busy session almost at once."""
        return {**mount, "wait": 0.02}

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> Rig:
        return Rig(mount, storage)


@contextmanager
def refused(code: str, broken: str) -> Iterator[None]:
    try:
        yield
    except ParError as error:
        assert error.code == code, f"{broken} (expected {code}, got {error.code}: {error})"
    else:
        raise AssertionError(f"{broken} (expected {code}, and nothing was raised)")


@asynccontextmanager
async def at_once(broken: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE):
            yield
    except TimeoutError:
        raise AssertionError(f"{broken} (still waiting after {PATIENCE} seconds)") from None


async def started(work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
    """A task that has had time to reach whatever it waits for."""
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=0.02)
    return task


class CancelledAt(Awaitable[None]):
    """Runs `work` and cancels it at its nth suspension: during it, or (`late`) when what it awaited is done."""

    def __init__(self, work: Coroutine[Any, Any, object], nth: int, *, late: bool) -> None:
        self._work, self._nth, self._late = work, nth, late
        self.reached = False

    def __await__(self) -> Generator[Any, Any, None]:
        error: BaseException | None = None
        for count in itertools.count():
            try:
                awaited = self._work.throw(error) if error else self._work.send(None)
            except StopIteration:
                return
            self.reached |= (now := count == self._nth)
            if now and not self._late and (task := asyncio.current_task()):
                task.cancel()
            try:
                yield awaited
                error = asyncio.CancelledError() if now else None
            except BaseException as thrown:
                error = thrown
