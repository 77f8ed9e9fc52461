"""A deletion takes a session's children along, and one that stops half-way leaves no parent without them."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pytest

from par_host import ParError, SessionDeleted, SessionService
from par_host.testing.sessions.rig import Rig, RigContract, at_once, refused

FAMILY = "Promise 9 (a session's children are part of it, for delete and erase)"
TREE = {"root": None, 'a"\\é': "root", "b": "root", "a1": 'a"\\é', "a2": "a1"}


async def make(sessions: SessionService, id: str, parent: str | None = None, scope: str = "ana", **state: Any) -> None:
    above = (await sessions.tip(parent, scope=scope)).header if parent else None
    async with sessions.exclusive(id, scope=scope, create=True, parent=above) as session:
        session.append("test/note", {}, **state)


async def plant(sessions: SessionService, scope: str = "ana") -> None:
    for id, parent in TREE.items():
        await make(sessions, id, parent, scope)


async def left(sessions: SessionService, scope: str = "ana") -> set[str]:
    return {id async for id in sessions.ids(scope=scope)}


class FamilyTests(RigContract):
    @pytest.mark.parametrize("indexed", [True, False])
    async def test_a_delete_takes_the_family_and_no_other(self, rig: Rig, indexed: bool) -> None:
        async with rig as sessions:
            if not indexed:
                vars(rig.store)["children"] = None
            await plant(sessions)
            await plant(sessions, "ben")
            for source in "root", "a1":
                await sessions.close(await sessions.fork(source, None, f"fork of {source}", scope="ana"))
            await make(sessions, "its child", "fork of root")
            listings = rig.store.calls["list"]
            await sessions.delete("root", scope="ana")
            if getattr(rig.store, "children", None):
                assert rig.store.calls["list"] == listings, "A deletion costs what its family holds."
            assert await left(sessions) == {"fork of root", "fork of a1", "its child"}, FAMILY
            assert await left(sessions, "ben") == {*TREE}, FAMILY

    async def test_a_busy_member_spares_the_whole_family(self, rig: Rig, impatient: Mapping[str, Any]) -> None:
        async with rig as sessions:
            await plant(sessions)
            other = await rig.another(impatient)
            async with sessions.exclusive("a2", scope="ana") as held:
                with refused("session_busy", FAMILY):
                    await other.delete("root", scope="ana")
            async with other.exclusive("unstored", create=True, parent=held.header):
                with refused("session_busy", FAMILY):
                    await other.delete("root", scope="ana")
            assert await left(sessions) == {*TREE}, FAMILY

    async def test_a_part_of_unfinished_work_is_not_deleted_alone(self, rig: Rig) -> None:
        async with rig as sessions:
            await plant(sessions)
            for state in {"status": "waiting"}, {"status": "interrupted", "wake_at": 2**50}:
                await make(sessions, "root", **state)
                with refused("session_in_use", FAMILY):
                    await sessions.delete("a1", scope="ana")
            await make(sessions, "root", status="completed")
            await sessions.delete("a1", scope="ana")
            assert await left(sessions) == {*TREE} - {"a1", "a2"}, FAMILY

    @pytest.mark.parametrize("erases", [False, True])
    async def test_a_kill_at_any_write_leaves_each_parent_its_children(self, rig: Rig, erases: bool) -> None:
        async with rig as sessions:
            host = await rig.host()
            for writes in itertools.count():
                await plant(sessions)
                doomed = await rig.host()
                rig.stores[-1].writes_left = writes
                with suppress(ParError):
                    await (doomed.erase("ana") if erases else doomed.sessions.delete("root", scope="ana"))
                if not (found := await left(sessions)):
                    break
                assert all(id in found for id, parent in TREE.items() if parent in found), f"{FAMILY}: {found}"
                await (host.erase("ana") if erases else sessions.delete("root", scope="ana"))
                assert await left(sessions) == set(), f"{FAMILY}: a repeat takes the rest"
            assert writes >= len(TREE), FAMILY

    async def test_an_erase_spares_only_what_a_busy_session_needs(self, rig: Rig, impatient: Mapping[str, Any]) -> None:
        async with rig as sessions:
            await plant(sessions)
            async with sessions.exclusive("a1", scope="ana"):
                with refused("erase_incomplete", FAMILY):
                    await (await rig.host(impatient)).erase("ana")
            assert await left(sessions) == {"a1", "a2"}, FAMILY

    async def test_each_deletion_is_published(self, rig: Rig) -> None:
        async with rig:
            host = await rig.host()
            for scope in "ana", "ben":
                await plant(host.sessions, scope)
            async with host.events.listen(SessionDeleted) as events, at_once(FAMILY):
                await host.sessions.delete("root", scope="ana")
                await host.erase("ben")
                told = [await anext(events) for _ in range(2 * len(TREE))]
            assert {(e.scope, e.session_id) for e in told} == {*itertools.product(("ana", "ben"), TREE)}, FAMILY
