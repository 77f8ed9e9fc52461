"""Appending, reading and deleting."""

import asyncio
from itertools import pairwise
from typing import Any

from par_host import RecordBatch, SessionHeader, StoredSession
from par_host.testing.contract import Contract
from par_host.testing.storage.harness import (
    Table,
    batch,
    contents,
    create,
    files_holding,
    listed,
    opened,
    opened_twice,
    refused,
    state,
    take,
)

AWKWARD_TEXT = (
    *("a", "A", "a ", " a", "a.", "a/b", "a\\b", "a%2Fb", "a_b", "%", "*", "a:b", "{a}", ".", "..", "../up", "/root"),
    *("CON", "null", "1", "01", "1.0", "'; --", '"', "\\u0000", "\u00e9", "e\u0301", "会话", "\u2028", "\x85"),
    *("\ufeff", "\uffff", "\U0001f600", "x" * 256, "x" * 255 + "y", "\U0001f600" * 256),
)


class RecordContract(Contract):
    async def test_a_session_round_trips(self, mount: Table) -> None:
        header = SessionHeader("s", "user:ana", "task", 2**53 + 1, parent="p", inherited=2, depth=3, version=7)
        async with opened_twice(mount) as (storage, other):
            first = batch("s", 0, "a", "b", header=header, create=True, updated_at=2**53 + 3, status="new", wake_at=0)
            revision = await storage.append(await take(storage, "s"), first)
            assert await other.stat("s") == StoredSession(header, 2, revision, 2**53 + 3, "new", 0), (
                "`stat` must give exactly the header and state that were appended, with the revision returned."
            )
            assert await contents(other, "s") == ["a", "b"], "Records must come back unchanged and in order."

    async def test_an_unknown_session_reads_as_nothing(self, mount: Table) -> None:
        async with opened(mount) as storage:
            await take(storage, "s")
            assert await storage.stat("s") is None, "`stat` must give None for an id that was only leased."
            assert await contents(storage, "s") == [], "`read` must give no records for an unknown session."
            assert await listed(storage) == [], "Neither a lease nor a read may create a session."

    async def test_a_session_may_begin_empty(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            lease = await create(storage, "s")
            assert (await state(other, "s")).seq == 0, "A session created without records must exist, at seq 0."
            assert await contents(other, "s") == [], "A session created without records must have none."
            await storage.append(lease, batch("s", 0, "a"))
            assert await contents(other, "s") == ["a"], "An empty session must continue at seq 0."

    async def test_any_valid_name_is_kept_apart_from_all_others(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            headers = [SessionHeader(name, name, name) for name in AWKWARD_TEXT]
            await asyncio.gather(*(create(storage, h.id, h.id, header=h, status=h.id) for h in headers))
            for header in headers:
                name = header.id
                assert (await state(other, name)).header == header, f"The header of {name!r} must round-trip."
                assert await contents(other, name) == [name], f"The id {name!r} must have a log of its own."
                for key in ("scope", "kind", "status"):
                    assert await listed(other, **{key: name}) == [name], f"`{key}` must match {name!r} exactly."
            assert await listed(other) == sorted(AWKWARD_TEXT), "Listings must be in code-point order of id."
            for name, following in pairwise(sorted(AWKWARD_TEXT)):
                assert await listed(other, after=name, limit=1) == [following], "`after` must use code-point order."
            assert set((await other.changes(None)).revisions) == set(AWKWARD_TEXT), "`changes` must give exact ids."

    async def test_records_are_opaque(self, mount: Table) -> None:
        records = ["", *AWKWARD_TEXT, '{"b": 1.0,  "a": "\\ud800\\n"}', "[not json", "\t\x01\x0b\x0c\x1a\x1e\x7f", ""]
        async with opened_twice(mount) as (storage, other):
            await create(storage, "s", *records)
            assert await contents(other, "s") == records, "A record is any line of text, and must come back unchanged."
            for seq, record in enumerate(records):
                assert list(await other.read("s", seq, seq + 1)) == [record], f"Record {record!r} must read alone too."

    async def test_a_record_may_be_large(self, mount: Table) -> None:
        large = ("x" * 1000 + '\u00e9"\\') * 17_000
        async with opened_twice(mount) as (storage, other):
            await create(storage, "s", "before", large, "after")
            intact = await contents(other, "s") == ["before", large, "after"]
            assert intact, "A record of 17 MB must come back unchanged."

    async def test_ranges_are_exact(self, mount: Table) -> None:
        records = [str(seq) for seq in range(2500)]
        spans = [(0, 0), (0, 1), (1, 4), (3, 3), (4, 2), (9, 12), (0, 2500), (2499, 9000), (2500, 2501), (9000, 9001)]
        async with opened(mount) as storage:
            lease = await create(storage, "s", *records[:3])
            await storage.append(lease, batch("s", 3, *records[3:]))
            for start, stop in [*spans, (2490, 2**63 - 1)]:
                assert list(await storage.read("s", start, stop)) == records[start:stop], (
                    f"`read({start}, {stop})` must give the records from start up to but without stop that exist."
                )

    async def test_negative_and_fractional_ranges_are_refused(self, mount: Table) -> None:
        spans: list[tuple[Any, Any]] = [(-1, 2), (0, -1), (0.5, 2), (0, 1.5)]
        async with opened(mount) as storage:
            await create(storage, "s", "a", "b")
            for start, stop in spans:
                with refused(None, f"`read({start}, {stop})` must be refused."):
                    await storage.read("s", start, stop)

    async def test_an_empty_batch_changes_nothing(self, mount: Table) -> None:
        async with opened(mount) as storage:
            lease = await create(storage, "s", "a", status="old", wake_at=5)
            before = await state(storage, "s")
            revision = await storage.append(lease, batch("s", 1, updated_at=9, status="new"))
            assert await storage.stat("s") == before, "An empty batch must change nothing."
            assert revision == before.revision, "An empty batch must return the revision that stands."

    async def test_a_batch_off_the_tail_is_refused_whole(self, mount: Table) -> None:
        async with opened(mount) as storage:
            lease = await create(storage, "s", *["a"] * 137, status="old", wake_at=5)
            before = await state(storage, "s")
            for start, records in [(0, "xy"), (136, "xy"), (138, "xy"), (138, "")]:
                with refused("seq_conflict", "A repeated seq or a gap must be refused.", naming="137"):
                    await storage.append(lease, batch("s", start, *records, updated_at=9, status="new"))
            assert await storage.stat("s") == before, "A refused batch must not change the session's state."
            await storage.append(lease, batch("s", 137, "b"))
            assert (await contents(storage, "s"))[136:] == ["a", "b"], "A refused batch must leave no record."

    async def test_only_create_makes_a_session(self, mount: Table) -> None:
        async with opened(mount) as storage:
            lease = await take(storage, "s")
            with refused("seq_conflict", "An append to a missing session must be refused."):
                await storage.append(lease, batch("s", 0, "a"))
            with refused(None, "A new session must begin at seq 0."):
                await storage.append(lease, batch("s", 1, "a", create=True))
            assert await storage.stat("s") is None, "A refused batch must not reserve the id."

    async def test_a_session_is_created_once(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            for name, records in [("full", ["a"]), ("empty", [])]:
                await storage.release(await create(storage, name, *records))
                before, lease = await state(storage, name), await take(other, name)
                with refused("session_exists", "Creating a session that exists must be refused."):
                    await other.append(lease, batch(name, 0, "b", header=SessionHeader(name, "other"), create=True))
                assert await storage.stat(name) == before, "A refused creation must leave the session as it was."

    async def test_callers_share_no_list_with_the_store(self, mount: Table) -> None:
        async with opened(mount) as storage:
            given = ["a", "b"]
            await storage.append(await take(storage, "s"), RecordBatch(SessionHeader("s"), 0, given, 1, create=True))
            given.clear()
            if isinstance(returned := await storage.read("s", 0, 2), list):
                returned.clear()
            assert await contents(storage, "s") == ["a", "b"], "Changing a list given or returned must not alter a log."

    async def test_state_and_records_change_together(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            lease = await create(storage, "s", status="0", updated_at=0, wake_at=0)
            for seq in range(2, 42, 2):
                step = batch("s", seq - 2, "a", "b", status=str(seq), updated_at=seq, wake_at=seq)
                writing = asyncio.ensure_future(storage.append(lease, step))
                while not writing.done():
                    seen = await state(other, "s")
                    assert (seen.status, seen.updated_at, seen.wake_at) == (str(seen.seq), seen.seq, seen.seq), (
                        "A batch's records, status and times must become visible together."
                    )
                    assert len(await contents(other, "s")) % 2 == 0, "A reader must never see part of a batch."
                    await asyncio.sleep(0)
                await writing
                assert (await state(other, "s")).seq == seq, "A reader must see every append that has returned."
            await storage.append(lease, batch("s", 40, "c"))
            seen = await state(other, "s")
            assert (seen.status, seen.wake_at, seen.updated_at) == (None, None, 1), (
                "`status`, `wake_at` and `updated_at` must become those of the latest batch, even None or earlier."
            )

    async def test_one_conflict_fails_no_other_session(self, mount: Table) -> None:
        async with opened(mount) as storage:
            leases = await asyncio.gather(*(create(storage, str(n), "a") for n in range(20)))
            batches = [batch(str(n), 1, "b") for n in range(20)]
            batches[5], batches[12] = batch("5", 7, "b"), batch("12", 0, "b", create=True)
            outcomes = await asyncio.gather(*map(storage.append, leases, batches), return_exceptions=True)
            failed = {n: getattr(got, "code", got) for n, got in enumerate(outcomes) if not isinstance(got, str)}
            assert failed == {5: "seq_conflict", 12: "session_exists"}, "Each append must get its own outcome."
            for n in range(20):
                assert await contents(storage, str(n)) == (["a"] if n in failed else ["a", "b"]), (
                    "Appends that overlap a refused one must each be stored exactly once."
                )

    async def test_another_host_continues_at_the_tail(self, mount: Table) -> None:
        async with opened_twice(mount) as hosts:
            await hosts[1].release(await create(hosts[1], "s"))
            for seq in range(4):
                storage = hosts[seq % 2]
                lease = await take(storage, "s")
                await storage.append(lease, batch("s", seq, str(seq)))
                await storage.release(lease)
            for storage in hosts:
                assert await contents(storage, "s") == list("0123"), "Hosts that take turns must extend one log."

    async def test_a_store_outlives_its_host_if_it_has_a_location(self, mount: Table) -> None:
        async with opened(mount) as storage:
            await create(storage, "s", "a")
            location, before = storage.location, await state(storage, "s")
        async with opened(mount) as storage:
            assert storage.location == location, "`location` must stay the same for the same store."
            assert await storage.stat("s") == (None if location is None else before), (
                "A store with a location must keep its sessions and revisions, and a durable store must have one."
            )
            await take(storage, "s")  # closing a host frees its leases

    async def test_deletion_removes_one_session_and_its_text(self, mount: Table) -> None:
        secret = "what-ana-told-us"
        async with opened_twice(mount) as (storage, other):
            await create(storage, "s2", "kept")
            lease = await create(storage, "s", secret, secret * 2000, status="due", wake_at=1)
            await contents(other, "s")
            await storage.delete(lease)
            assert await other.stat("s") is None, "`stat` must not find a deleted session."
            assert await contents(other, "s") == [], "A deleted session must have no records."
            assert await listed(other) == ["s2"], "A deleted session must not be listed."
            assert await listed(other, due_by=9) == [], "A deleted session must not be due."
            assert await contents(other, "s2") == ["kept"], "Deleting one session must not touch another."
            holders = await files_holding(secret)
            assert not holders, f"A deleted session must leave no text in the store's files, but did in {holders}."
            await storage.delete(lease)  # deleting what is missing is harmless
            await storage.append(lease, batch("s", 0, "new", create=True))
            assert await contents(other, "s") == ["new"], "A session made again must hold none of the old records."

    async def test_a_cancelled_read_raises_the_cancellation(self, mount: Table) -> None:
        for ticks in range(4):
            async with opened(mount) as storage:  # a new host each time, so that its first use is what is cancelled
                reading = asyncio.ensure_future(storage.read("s", 0, 1))
                for _ in range(ticks):
                    await asyncio.sleep(0)
                in_time = reading.cancel()
                await asyncio.wait([reading])
                assert reading.cancelled() == in_time, "CancelledError must pass through a read unchanged."
                assert await storage.stat("s") is None, "A store must stay usable after a cancelled read."
