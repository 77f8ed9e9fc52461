"""One writer at a time."""

import asyncio
import pickle
import sys
import time
from contextlib import suppress
from typing import Any

from par_host import Lease, ParError, Plugin, SessionStorage
from par_host.testing.contract import Contract
from par_host.testing.storage.harness import (
    PATIENCE,
    Table,
    batch,
    contents,
    create,
    opened,
    opened_twice,
    refused,
    state,
    take,
)

_HOLDER = """
import asyncio, pickle, sys
sys.path[:], pickled = pickle.load(sys.stdin.buffer)
from par_host.testing.storage.harness import create, opened

async def main():
    async with opened(pickle.loads(pickled)) as storage:
        await create(storage, "s", "acknowledged")
        print("holding", flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


class LeaseContract(Contract):
    lease_life: float | None = None
    """Seconds after which a lease that is not renewed ends, or 0 if none does. By default the mount's `lease`, or 3."""

    async def test_a_living_holder_keeps_its_lease(self, mount: Table) -> None:
        life = float(mount.get("lease", 3)) if self.lease_life is None else self.lease_life
        async with opened_twice(mount) as (storage, other):
            leases = [await create(storage, "s"), await take(storage, "not yet written")]
            await asyncio.sleep(2 * life)  # Twice, since a store may renew only once.
            for lease in leases:
                await _still_held(lease, storage, other)

    async def test_a_lease_excludes_everyone_else(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            lease = await create(storage, "s", "a")
            for rival in (storage, other):
                assert await rival.acquire("s", 0) is None, "A held lease must be refused, in its own host too."
            began = time.monotonic()
            assert await other.acquire("s", 0.1) is None, "A lease still held after `wait` must give None."
            assert time.monotonic() - began > 0.07, "`acquire` must not give up before `wait` has passed."
            assert await contents(other, "s") == ["a"], "Reads must need no lease."
            await take(other, "another")
            await storage.release(lease)
            await take(other, "s")

    async def test_one_of_many_racers_wins(self, mount: Table) -> None:
        async with opened_twice(mount) as hosts:
            leases = await asyncio.gather(*(hosts[n % 2].acquire("s", 0) for n in range(10)))
            assert sum(lease is not None for lease in leases) == 1, "Exactly one of those who race must get the lease."

    async def test_waiters_get_the_lease_one_at_a_time(self, mount: Table) -> None:
        async def extend(storage: SessionStorage) -> None:
            lease = await take(storage, "s", PATIENCE)
            seq = (await state(storage, "s")).seq
            await asyncio.sleep(0.002)
            assert (await state(storage, "s")).seq == seq, "Nobody may write while another holds the lease."
            await storage.append(lease, batch("s", seq, "x"))
            await storage.release(lease)

        async with opened_twice(mount) as hosts:
            await hosts[0].release(await create(hosts[0], "s"))
            await asyncio.gather(*(extend(hosts[n % 2]) for n in range(8)))
            assert (await state(hosts[0], "s")).seq == 8, "Every waiter must get its turn."

    async def test_a_busy_holder_does_not_starve_a_waiter(self, mount: Table) -> None:
        async def one_turn(storage: SessionStorage) -> None:
            turns.append(lease := await take(storage, "s", PATIENCE))
            await storage.release(lease)

        turns = list[object]()
        async with opened_twice(mount) as (storage, other):
            await one_turn(other)  # so that it is connected
            for _ in range(4):  # since one that merely polls is sometimes lucky
                lease = await take(storage, "s")
                turns.clear()
                waiter = asyncio.ensure_future(one_turn(other))
                for pause in 0.03, 0.2, 1:  # On a busy machine, the waiter may be slow to get in line.
                    await asyncio.sleep(pause)
                    await storage.release(lease)
                    lease = await take(storage, "s", PATIENCE)
                    if served := bool(turns):
                        break
                await storage.release(lease)
                await waiter
                assert served, "A holder that releases and asks again must not starve a waiter."

    async def test_a_stale_lease_can_do_nothing(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            stale = await create(storage, "s", "a")
            await storage.release(stale)
            for successor in (None, storage, other):
                lease = await take(successor, "s") if successor else None
                for records in ("b", ""):
                    with refused("lease_lost", "An append with a lease that is no longer held must be refused."):
                        await storage.append(stale, batch("s", 1, *records))
                with refused("lease_lost", "A deletion with a lease that is no longer held must be refused."):
                    await storage.delete(stale)
                await storage.release(stale)
                if successor and lease:
                    assert await other.acquire("s", 0) is None, "Releasing twice must not free somebody else's lease."
                    await successor.release(lease)
            assert await contents(other, "s") == ["a"], "A stale lease must change nothing."

    async def test_a_lease_is_for_one_session(self, mount: Table) -> None:
        async with opened(mount) as storage:
            mine, _ = await create(storage, "mine"), await create(storage, "theirs")
            with refused(None, "A lease must not write another session."):
                await storage.append(mine, batch("theirs", 0, "a"))
            assert not any(stored.seq for stored in await storage.list()), "A refused batch must leave no record."

    async def test_deleting_keeps_the_lease(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            await storage.delete(await create(storage, "s", "a"))
            assert await other.acquire("s", 0) is None, "A lease must last until it is released, even past `delete`."

    async def test_a_cancelled_acquire_holds_nothing(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            for pause in (0, 0.02):
                for ticks in range(4):  # cancel it before, at and after the moment when the lease becomes its own
                    lease = await take(storage, "s", PATIENCE)
                    waiter = asyncio.ensure_future(other.acquire("s", PATIENCE))
                    await asyncio.sleep(pause)
                    await storage.release(lease)
                    if await _cancel(waiter, ticks) and (won := waiter.result()):
                        await other.release(won)
                    free = await storage.acquire("s", 1)
                    assert free is not None, "A cancelled `acquire` must keep neither the lease nor a place in line."
                    await storage.release(free)

    async def test_a_cancelled_append_is_whole_or_absent(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            await storage.release(await create(storage, "s"))
            neighbour = await create(storage, "neighbour")
            for ticks in range(8):
                lease, seq = await take(storage, "s"), (await state(storage, "s")).seq
                doomed = asyncio.ensure_future(storage.append(lease, batch("s", seq, "a", "b")))
                beside = asyncio.ensure_future(storage.append(neighbour, batch("neighbour", ticks, "x")))
                await _cancel(doomed, ticks)
                await storage.release(lease)
                lease, seen = await take(other, "s"), await state(other, "s")
                assert seen.seq in (seq, seq + 2), "A cancelled append must store all of its batch or none."
                await asyncio.wait([beside], timeout=PATIENCE)
                assert beside.done() and not beside.cancelled() and not beside.exception(), (
                    "Cancelling one append must not harm another in the same commit."
                )
                assert await other.stat("s") == seen, "A cancelled append must not land after its lease was released."
                await other.release(lease)

    async def test_a_killed_process_loses_its_lease_and_no_append(self, mount: Table) -> None:
        table = dict(mount)
        if isinstance(use := table.get("use"), Plugin):
            table["use"] = f"{use.function.__module__}:{use.function.__name__}"
        async with opened(mount) as storage:
            if storage.location is None:  # no other process can reach it
                async with opened(mount) as separate:
                    await create(separate, "s", "a")
                    assert await storage.stat("s") is None, "A store that hosts share must have a `location`."
                return
            older = await take(storage, "older")  # It must outlast the dead holder's, however long that lasts.
            pipe = asyncio.subprocess.PIPE
            holder = await asyncio.create_subprocess_exec(sys.executable, "-c", _HOLDER, stdin=pipe, stdout=pipe)
            assert holder.stdin and holder.stdout, "The other process must have its pipes."
            try:
                holder.stdin.write(pickle.dumps((sys.path, pickle.dumps(table))))
                assert await holder.stdout.readline(), "Another process must be able to use the same mount."
                assert await storage.acquire("s", 0) is None, "A lease must exclude other processes."
            finally:
                with suppress(ProcessLookupError):
                    holder.kill()
                await holder.communicate()
            assert await storage.acquire("s", PATIENCE), "A dead process must lose its leases."
            assert await contents(storage, "s") == ["acknowledged"], "An append that returned must survive a kill."
            await _still_held(older, storage, storage)


async def _still_held(lease: Lease, storage: SessionStorage, rival: SessionStorage) -> None:
    promise = "A lease must last while its holder lives, even an idle one. Renew it in the background."
    assert await rival.acquire(lease.session_id, 0) is None, f"{promise} A rival got it."
    try:
        is_new = await storage.stat(lease.session_id) is None
        await storage.append(lease, batch(lease.session_id, 0, "late", create=is_new))
    except ParError as error:
        raise AssertionError(f"{promise} {error}") from error


async def _cancel(call: asyncio.Future[Any], ticks: int) -> bool:
    """Cancel after so many turns of the loop. True if the call had finished by then."""
    for _ in range(ticks):
        await asyncio.sleep(0)
    in_time = call.cancel()
    await asyncio.wait([call])
    assert call.cancelled() == in_time, "CancelledError must pass unchanged."
    return not in_time
