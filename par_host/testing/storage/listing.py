"""Listings, revisions and changes."""

import asyncio
from typing import Any

from par_host import ALL_SCOPES, SessionHeader, SessionStorage
from par_host.testing.contract import Contract
from par_host.testing.storage.harness import Table, batch, create, listed, opened, opened_twice, state, take


class _Follower:
    """Knows a store only through `changes`, as an index does."""

    def __init__(self, cursor: str | None = None) -> None:
        self.cursor = cursor
        self.revisions: dict[str, str] = {}

    async def catch_up(self, storage: SessionStorage) -> None:
        changes = await storage.changes(self.cursor)
        self.cursor = changes.cursor
        self.revisions = {**({} if changes.complete else self.revisions), **changes.revisions}

    async def check(self, storage: SessionStorage, what: str) -> None:
        await self.catch_up(storage)
        actual = {stored.header.id: stored.revision for stored in await storage.list()}
        assert self.revisions == actual, f"`changes` must never report too little, but missed {what}."


class ListingContract(Contract):
    async def test_a_listing_matches_every_filter(self, mount: Table) -> None:
        sessions = [
            ("e", "ana", "task", "running", 0),
            ("d", "ben", "task", "running", 10),
            ("c", "ana", "task", "done", None),
            ("b", "ana", "conversation", None, 20),
            ("a", "default", "conversation", None, None),
        ]
        cases: list[tuple[dict[str, Any], str]] = [
            ({}, "abcde"),
            ({"scope": ALL_SCOPES}, "abcde"),
            ({"scope": "ALL_SCOPES"}, ""),
            ({"scope": "default"}, "a"),
            ({"scope": "ana"}, "bce"),
            ({"kind": "task"}, "cde"),
            ({"status": "running"}, "de"),
            ({"due_by": 0}, "e"),
            ({"due_by": 19}, "de"),
            ({"due_by": 20}, "bde"),
            ({"due_by": 20, "limit": 1}, "b"),
            ({"due_by": 20, "kind": "task", "after": "d"}, "e"),
            ({"scope": "ana", "kind": "task", "status": "running", "due_by": 50}, "e"),
            ({"kind": "task", "limit": 2}, "cd"),
            ({"after": "bb"}, "cde"),
            ({"after": "e"}, ""),
            ({"limit": 0}, ""),
        ]
        async with opened_twice(mount) as (storage, other):
            for name, scope, kind, status, wake_at in sessions:
                header = SessionHeader(name, scope, kind)
                await create(storage, name, "x", header=header, status=status, wake_at=wake_at)
            for filters, expected in cases:
                assert await listed(other, **filters) == list(expected), (
                    f"`list` with {filters} must give {list(expected)}: what matches every filter, in order of id."
                )
            for stored in await other.list():
                assert stored == await other.stat(stored.header.id), "`list` and `stat` must agree."

    async def test_a_listing_follows_the_latest_batch(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            lease = await create(storage, "s", status="running", wake_at=5)
            for seq, (status, wake_at) in enumerate([("waiting", 50), (None, None), ("running", 7)]):
                await storage.append(lease, batch("s", seq, "x", status=status, wake_at=wake_at))
                expected = ["s"] if status == "running" else []
                assert await listed(other, status="running") == expected, "Only the latest status may match."
                assert await listed(other, due_by=10) == expected, "Only the latest `wake_at` may make a session due."

    async def test_a_store_that_finds_children_misses_none(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            for name, scope, parent in ("a", "ana", "p"), ("b", "ana", "é"), ("c", "ben", "p"), ("gone", "ana", "p"):
                lease = await create(storage, name, header=SessionHeader(name, scope, parent=parent))
            await storage.delete(lease)
            children: Any = getattr(other, "children", None)
            for scope, names in (("ana", "ab"), ("ben", "c")) if children else ():
                found = {stored.header.id: stored for stored in await children(scope, ["p", "é", "childless"])}
                assert [found.get(name) for name in (*names, "gone")] == [
                    await other.stat(n) for n in (*names, "gone")
                ], "`children` must give each stored session of the scope that has one of the parents."

    async def test_pages_cover_every_session_once(self, mount: Table) -> None:
        names = [str(n) for n in range(25)]
        async with opened(mount) as storage:
            await asyncio.gather(*(create(storage, name) for name in names))
            after = None
            for start in range(0, 25, 7):
                page = await listed(storage, after=after, limit=7)
                assert page == sorted(names)[start : start + 7], "A page must hold the `limit` ids that follow `after`."
                after = page[-1]

    async def test_a_listing_of_thousands_follows_every_change(self, mount: Table) -> None:
        async def make(name: str) -> None:
            await storage.release(await create(storage, name))

        names = [str(n) for n in range(2050)]
        async with opened(mount) as storage:
            for start in range(0, len(names), 50):
                await asyncio.gather(*map(make, names[start : start + 50]))
            assert await listed(storage) == sorted(names)[:1000], "By default, a page holds the first 1,000 ids."
            await storage.delete(await take(storage, "998"))
            await make("997a")
            for filters in {}, {"scope": "default"}, {"kind": "conversation"}:
                assert await listed(storage, after="996", **filters) == ["997", "997a", "999"], "A page is out of date."

    async def test_a_revision_changes_with_each_append_and_never_repeats(self, mount: Table) -> None:
        async with opened(mount) as storage:
            lease, revisions = await take(storage, "s"), []
            for _ in range(3):
                for seq in range(3):
                    revisions.append(await storage.append(lease, batch("s", seq, "same", create=seq == 0)))
                    assert (await state(storage, "s")).revision == revisions[-1], "`append` must give the revision."
                await storage.delete(lease)
            assert len(set(revisions)) == 9, "No revision may repeat, even in a session deleted and made again."

    async def test_nothing_else_changes_a_revision(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            lease = await create(storage, "s", "a")
            before = await state(storage, "s")
            await storage.release(lease)
            await take(other, "s")
            await other.read("s", 0, 1)
            await other.changes(None)
            await storage.delete(await create(storage, "neighbour", "b"))
            assert await other.stat("s") == before, "Leases, reads and other sessions must not change a revision."

    async def test_changes_miss_nothing(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            follower = _Follower()
            await follower.check(other, "that the store is empty")
            first = await create(storage, "first", "a")
            await follower.check(other, "a new session")
            early = follower.cursor, dict(follower.revisions)
            second = await create(storage, "second")
            await follower.check(other, "a new session without records")
            await storage.append(first, batch("first", 1, "b"))
            await follower.check(storage, "an append, given a cursor from another host")
            await follower.check(other, "that nothing changed")
            await storage.delete(first)
            await storage.append(first, batch("first", 0, "c", "d", create=True))
            await follower.check(other, "a session deleted and made again")
            await storage.delete(first)
            await follower.check(other, "a deletion")
            await storage.append(second, batch("second", 0, "e"))
            await follower.check(other, "an append after a deletion")
            follower.cursor, follower.revisions = early
            await follower.check(other, "something since an older cursor")
            await storage.delete(second)
            await follower.check(other, "the deletion of the last session")

    async def test_a_store_that_reports_deletions_misses_none(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):
            ask = getattr(other, "changes_and_deletions", other.changes)
            leases = [await create(storage, str(n), header=SessionHeader(str(n), created_at=n)) for n in range(3)]
            cursor = (await ask(None)).cursor
            for lease in leases[1:]:
                await storage.delete(lease)
            changes = await ask(cursor)
            assert list(changes.revisions) == ["0"] if changes.complete else {1, 2} <= set(changes.deleted), (
                "Deletions must show in a complete listing, or as their `created_at` in `deleted`."
            )

    async def test_a_repeated_listing_of_due_sessions_follows_every_change(self, mount: Table) -> None:
        async with opened_twice(mount) as (storage, other):

            async def check(what: str) -> None:
                due = [one for one in await other.list() if one.matches(ALL_SCOPES, None, None, 10)]
                assert list(await other.list(due_by=10)) == due, f"A listing by `due_by` missed {what}."

            await check("that nothing is due")
            lease = await create(storage, "b", "x", wake_at=5)
            await check("a new session")
            await create(storage, "a", wake_at=6)
            await storage.append(lease, batch("b", 1, "x", status="running", wake_at=5))
            await check("an append")
            await storage.delete(lease)
            await storage.append(lease, batch("b", 0, "x", create=True, header=SessionHeader("b", "ana"), wake_at=5))
            await check("a session deleted and made again")
            for seq, wake_at in enumerate([None, 50, 7], 1):
                await storage.append(lease, batch("b", seq, "x", wake_at=wake_at))
                await check(f"a `wake_at` of {wake_at}")
            await storage.delete(lease)
            await check("a deletion")

    async def test_changes_miss_no_commit_that_overlaps_them(self, mount: Table) -> None:
        async with opened_twice(mount) as hosts:

            async def write(n: int) -> None:
                lease = await create(hosts[n % 2], str(n))
                for seq in range(n):
                    await hosts[n % 2].append(lease, batch(str(n), seq, "x"))

            follower, writers = _Follower(), asyncio.gather(*map(write, range(12)))
            while not writers.done():
                await follower.catch_up(hosts[1])
                await asyncio.sleep(0)
            await writers
            await follower.check(hosts[1], "a commit that was under way when a cursor was issued")

    async def test_a_missing_or_foreign_cursor_gives_everything(self, mount: Table) -> None:
        async with opened(mount) as storage:
            await create(storage, "s", "a")
            everything = {"s": (await state(storage, "s")).revision}
            for cursor in (None, "", "nonsense", "9" * 30, "AB:99:99", '{"at": 9}', "会话"):
                changes = await storage.changes(cursor)
                assert changes.complete and dict(changes.revisions) == everything, (
                    f"The cursor {cursor!r} is not this store's, so it must give a complete listing."
                )
