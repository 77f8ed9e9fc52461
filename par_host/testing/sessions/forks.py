"""Forks and projections."""

import asyncio
from typing import Any

from par_host import ALL_SCOPES, SessionEvent, SessionHeader
from par_host.testing.sessions.logs import TWO_TURNS, WAIT, add, asks, note, start, user
from par_host.testing.sessions.rig import ON_DISK, SCOPED, VALID, Rig, RigContract, refused

FORKED = "The promise of forks (a copy up to the boundary, which then lives its own life)"
PROJECTED = "The promise of projections (the fold of every event, harmed by no other)"


class Seqs:
    def initial(self, header: SessionHeader) -> list[Any]:
        return [header.id]

    def apply(self, state: list[Any], event: SessionEvent) -> list[Any]:
        return [*state, event.data["value"]]


class Vandal(Seqs):
    def apply(self, state: list[Any], event: SessionEvent) -> list[Any]:
        event.data.clear()
        raise RuntimeError("broken")


class ForkTests(RigContract):
    async def test_a_fork_at_any_boundary_is_the_prefix_and_a_valid_request(self, rig: Rig) -> None:
        async with rig as sessions:
            parent = add(await sessions.create("p", scope="ana"), *TWO_TURNS)  # live, and not flushed
            events = list(await parent.snapshot_events())
            for boundary in range(len(events)):
                child = await sessions.fork(parent, boundary, f"c{boundary}")
                assert list(await child.snapshot_events(0, boundary + 1)) == events[: boundary + 1], FORKED
                assert not child.surface.pending, f"{VALID}: a fork at {boundary} has calls with no result"
                assert child.turn and child.turn.status != "running", f"{FORKED}: its turn must have ended"
                lineage = (child.header.parent, child.header.inherited, child.header.scope)
                assert lineage == ("p", boundary + 1, "ana"), f"{FORKED}: its header must record where it came from"
                assert (await rig.store.stored(child.id)).seq == child.seq, f"{ON_DISK}: a fork must be stored, once"
                await sessions.close(child)
            assert parent.seq == len(events), f"{FORKED}: the parent must not change"

    async def test_neither_side_sees_the_others_later_events_or_its_deletion(self, rig: Rig) -> None:
        async with rig as sessions:
            parent = add(await sessions.create("p"), user("shared"))
            await sessions.flush(parent)
            other = await rig.another()
            child = await other.fork("p", None, "c")  # while the first host holds the lease
            await sessions.close(add(parent, user("parent's")))
            await other.close(add(child, user("child's")))
            assert [e.data["content"] for e in await other.read("p")] == ["shared", "parent's"], FORKED
            await sessions.delete("p")
            reopened = await (await rig.another()).open("c")
            assert [message.text for message in reopened.surface.messages] == ["shared", "child's"], FORKED

    async def test_a_fork_takes_over_no_waiting_or_due_work(self, rig: Rig) -> None:
        async with rig as sessions:
            parent = add(await sessions.create("p"), start(), user("Go."), asks("a"))
            parent.append(*WAIT, status="waiting", wake_at=1)
            child = await sessions.fork(parent)
            assert (child.surface.pending, child.wake_at) == ((), None), f"{FORKED}: the parent's work would run twice"

    async def test_an_empty_session_forks_and_wrong_forks_are_refused(self, rig: Rig) -> None:
        async with rig as sessions:
            parent = await sessions.create("p", scope="ana")
            assert (await sessions.fork(parent, None, "c")).seq == 0, FORKED
            with refused("invalid_boundary", f"{FORKED}: a boundary past the end must be refused"):
                await sessions.fork(parent, 0, "d")
            with refused("invalid_input", f"{FORKED}: a negative boundary must be refused"):
                await sessions.fork(parent, -1, "d")
            with refused("session_exists", f"{FORKED}: it must not overwrite a session"):
                await sessions.fork(parent, None, "c")
            with refused("session_not_found", SCOPED):
                await sessions.fork("p", None, "d", scope="ben")
            assert [id async for id in sessions.ids(scope=ALL_SCOPES)] == ["c", "p"], "A refused fork leaves nothing."

    async def test_a_projection_sees_every_event_once_whenever_it_was_registered(self, rig: Rig) -> None:
        async with rig as sessions:
            early = sessions.register_projection_port(Seqs())
            session = add(await sessions.create("s", scope="ana"), note(0), note(1))
            late = sessions.register_projection_port(Seqs())
            replays = asyncio.gather(late.state(session), late.state(session))
            await asyncio.sleep(0)
            add(session, note(2))
            await replays
            await sessions.close(session)
            async with (await rig.another()).exclusive("s", scope="ana") as elsewhere:
                add(elsewhere, note(3))
            session = add(await sessions.open("s", scope="ana"), note(4))
            for projection in (early, late):
                assert await projection.state(session) == ["s", 0, 1, 2, 3, 4], PROJECTED
                assert await projection.state("s", scope="ana") == ["s", 0, 1, 2, 3, 4], PROJECTED
            assert await early.state(await sessions.fork(session, 1, "c")) == ["c", 0, 1], PROJECTED
            with refused("session_not_found", SCOPED):
                await early.state("s")
            late.remove()
            with refused("projection_removed", PROJECTED):
                await late.state(session)

    async def test_a_failing_projection_harms_no_other_and_no_append(self, rig: Rig) -> None:
        async with rig as sessions:
            broken, sound = sessions.register_projection_port(Vandal()), sessions.register_projection_port(Seqs())
            session = await sessions.create("s")
            assert session.append(*note(0)).data == {"value": 0}, PROJECTED
            assert await sound.state(add(session, note(1))) == ["s", 0, 1], PROJECTED
            with refused("projection_failed", f"{PROJECTED}: a failure must show when it is read"):
                await broken.state(session)
