"""The surface, turns and repair."""

import asyncio
import itertools

from par_host import Replace, TurnState, Usage
from par_host.testing.sessions import logs
from par_host.testing.sessions.logs import add, answer, asks, call, end, is_valid_request, result, start, texts, user
from par_host.testing.sessions.rig import ASKED, DUE, RECORDED, VALID, Rig, RigContract, refused


class SurfaceTests(RigContract):
    async def test_results_follow_their_calls_in_call_order(self, rig: Rig) -> None:
        async with rig as sessions:
            for order in itertools.permutations([result("a"), result("b"), result("c"), user("Note.")]):
                async with sessions.exclusive(None, create=True) as session:
                    add(session, asks("a", "b", "c"), *order)
                    found = texts(session)
                    assert found == ["", "found a", "found b", "found c", "Note."], f"{VALID}: the order is {found}"
                    events = await session.snapshot_events()
                    behind = [events[seq].data["content"] for seq in session.surface.seqs]
                    assert behind == found, f"{ASKED}: `seqs` does not name the event behind each message"

    async def test_the_surface_tells_pending_calls_from_started_ones(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create(), asks("a", "b", "c"))
            assert not session.surface.started, f"{RECORDED}: a call counts as started with no record"
            add(session, call("a"), call("b"), call("direct"), result("a"), result("direct", None))
            assert [call.id for call in session.surface.pending] == ["b", "c"], f"{VALID}: `pending` is wrong"
            assert session.surface.started == {"b"}, f"{RECORDED}: `started` is wrong"
            assert texts(session) == ["", "found a"], f"{VALID}: a call that no model made reached the surface"

    async def test_every_window_is_replaced_or_refused(self, rig: Rig) -> None:
        log = [user("Go."), asks("a", "b"), result("b"), result("a"), answer("Seen."), user("More."), asks("c", "d")]
        async with rig as sessions:

            async def attempt(span: Replace) -> None:
                async with sessions.exclusive(None, create=True) as session:
                    before = add(session, *log, result("d")).surface
                    first, last = (before.seqs.index(seq) if seq < 8 else -1 for seq in (span.start, span.end))
                    # Only these positions lie between one exchange and the next.
                    if first in (0, 1, 4, 5) and last in (0, 3, 4, 5) and first <= last:
                        add(session, user("Summary.", span))
                        expected = (*before.seqs[:first], 8, *before.seqs[last + 1 :])
                        assert session.surface.seqs == expected, f"{ASKED}: {span} replaced something else"
                    else:
                        with refused("invalid_event", f"{VALID}: {span} is no span, or parts a call from its result"):
                            add(session, user("Summary.", span))
                        assert session.surface == before, f"{VALID}: the refused {span} changed the surface"
                    session.repair()
                    assert is_valid_request(session.surface.messages), f"{VALID}: not so after {span}"

            await asyncio.gather(*[attempt(Replace(*ends)) for ends in _pairs(9)])

    async def test_spans_go_by_position_and_hide_nothing_from_the_log(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create(), user("0"), user("1"), user("2"), user("3", Replace(0, 0)))
            for span in (Replace(1, 3), Replace(0, 1)):
                with refused("invalid_event", f"{ASKED}: {span} runs backwards, or from a replaced message"):
                    add(session, user("4", span))
            assert texts(add(session, user("4", Replace(3, 1)))) == ["4", "2"], f"{ASKED}: spans go by position"
            events = await session.snapshot_events()
            assert [event.data["content"] for event in events] == [*"01234"], f"{ASKED}: a replaced event was lost"
            assert events[4].surface_intent == Replace(3, 1), f"{ASKED}: the intent was not kept"

    async def test_a_result_replaces_only_the_result_of_its_own_call(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create(), user("Go."), asks("a", "b"), result("a"), result("b"))
            for draft in (
                *(result("a", Replace(*ends)) for ends in _pairs(4) if ends != (2, 2)),
                asks("c", intent=Replace(0, 0)),
            ):
                with refused("invalid_event", f"{VALID}: {draft} would leave a call or a result alone"):
                    add(session, draft)
            add(session, result("a", Replace(2, 2), "pruned"))
            assert texts(session) == ["Go.", "", "pruned", "found b"], f"{ASKED}: the result was not replaced"

    async def test_the_turn_follows_its_events(self, rig: Rig) -> None:
        async with rig as sessions:
            session = await sessions.create()
            first, spent = answer("", usage={"input_tokens": 3}), Usage(4, 2)
            for drafts, expected in (
                ([logs.note(0)], None),
                ([start(), answer("")], TurnState(1, 1, "assistant", "running", 1)),
                ([first, logs.WAIT], TurnState(1, 1, "assistant", "waiting", 2, Usage(3))),
                ([logs.RESUME, end("failed")], TurnState(1, 1, "assistant", "failed", 2, Usage(3))),
                (
                    [logs.RESUME, answer("", usage={"input_tokens": 1, "output_tokens": 2}), end()],
                    TurnState(1, 1, "assistant", "completed", 3, spent),
                ),
                ([start(agent="other")], TurnState(2, 10, "other")),
            ):
                assert add(session, *drafts).turn == expected, f"{ASKED}: the turn is {session.turn}, not {expected}"

    async def test_every_prefix_of_a_log_gives_a_valid_request(self, rig: Rig) -> None:
        whole = (*logs.TWO_TURNS, user("Summary.", Replace(1, 9)), asks("d", "e"), result("e"))
        prefixes = {f"cut at {length}": whole[:length] for length in range(len(whole) + 1)}
        async with rig as sessions:
            await logs.write_all(sessions, {**prefixes})
            other = await rig.another()
            for id, drafts in prefixes.items():
                session = await other.open(id)
                kept = [(e.type, e.data, e.surface_intent) for e in await session.snapshot_events(0, len(drafts))]
                assert kept == list(drafts), f"{VALID}: repair may only append ({id})"
                assert not session.surface.pending, f"{VALID}: calls are left pending ({id})"
                assert is_valid_request(session.surface.messages), f"{VALID}: not so when {id}"
                assert not session.turn or session.turn.status != "running", f"{VALID}: the turn was not ended ({id})"

    async def test_repair_says_how_each_call_was_left_exactly_once(self, rig: Rig) -> None:
        async with rig as sessions:
            await logs.write(sessions, "s", start(), asks("a", "b", "c"), call("b"), call("c"), result("b"))
            other = await rig.another()
            for service in (sessions, sessions, other):
                session, again = await asyncio.gather(service.open("s"), service.open("s"))
                session.repair()
                added = await session.snapshot_events(5)
                assert [(event.type, event.data.get("call_id"), event.data.get("code")) for event in added] == [
                    ("tool/result", "a", "not_started"),
                    ("tool/result", "c", "outcome_unknown"),
                    ("turn/end", None, None),
                ], f"{RECORDED}: repair added {added}"
                _, a, b, c = session.surface.messages
                assert "not started" in a.text.lower(), f"{VALID}: the model must read 'not started'"
                assert "outcome unknown" in c.text.lower(), f"{RECORDED}: the model must read 'outcome unknown'"
                assert [m.is_error for m in (a, b, c)] == [True, False, True], f"{RECORDED}: repairs are errors"
                assert session.turn and session.turn.status == "interrupted", f"{VALID}: the turn must be interrupted"
                await service.close(session)
                await service.close(again)

    async def test_ending_a_cut_off_turn_leaves_it_due(self, rig: Rig) -> None:
        async with rig as sessions:
            session = await sessions.create("s")
            session.append(*start(), status="running", wake_at=5)
            await sessions.close(session)
            await sessions.close(await sessions.open("s"))
            stored = await rig.store.stored("s")
            assert (stored.status, stored.wake_at) == ("interrupted", 5), f"{DUE}: repair left {stored}"

    async def test_a_live_turn_is_left_alone(self, rig: Rig) -> None:
        async with rig as sessions, sessions.exclusive("s", create=True) as session:
            before = logs.state(add(session, start(), asks("a"), call("a")))
            await sessions.close(await sessions.open("s"))
            assert logs.state(session) == before, f"{RECORDED}: `open` repaired a turn that is running"

    async def test_a_waiting_turn_is_left_alone(self, rig: Rig) -> None:
        async with rig as sessions:
            await logs.write(sessions, "s", start(), asks("a"), logs.WAIT)
            session = await (await rig.another()).open("s")
            assert session.seq == 3 and session.surface.pending, f"{RECORDED}: `open` repaired a waiting turn"
            add(session, logs.RESUME, call("a"), result("a"), end())

    async def test_exclusive_leaves_a_cut_off_turn_to_its_holder(self, rig: Rig) -> None:
        async with rig as sessions:
            await logs.write(sessions, "s", start(), asks("a", "b"), call("b"))
            async with (await rig.another()).exclusive("s") as session:
                assert session.seq == 3 and session.surface.started == {"b"}, f"{RECORDED}: the turn was touched"
                session.repair()
                assert is_valid_request(session.surface.messages), f"{VALID}: not so after `repair`"
                assert session.turn and session.turn.status == "running", f"{VALID}: `repair` must not end the turn"


def _pairs(count: int) -> list[tuple[int, int]]:
    return [(first, last) for first in range(count) for last in range(count)]
