"""What an append accepts, and what comes back."""

import random
from contextlib import suppress
from dataclasses import FrozenInstanceError
from datetime import date
from typing import Any

from par_host import Citation, Image, Message, ParError, Replace, ToolCall, TurnState, Usage, now_ms
from par_host.testing.sessions import logs
from par_host.testing.sessions.logs import add, answer, asks, call, end, header, note, result, start, state, user
from par_host.testing.sessions.rig import ASKED, LOADS, OWN_IDS, RECORDED, VALID, Rig, RigContract, refused


def nested(levels: int) -> Any:
    value: Any = "core"
    for _ in range(levels):
        value = [value]
    return value


def bad_events() -> dict[str, Any]:
    cycle: list[Any] = []
    cycle += [cycle, cycle]
    values = [float("nan"), float("-inf"), {1: "a"}, {None: 1}, object(), date.min, b"bytes", {1}, Usage(), cycle]
    return {
        **{f"the value {value!r}": note(value) for value in values},
        "a number of 5,000 digits": note(10**5000),
        "5,000 levels": note(nested(5000)),
        "a list as data": ("test/note", [1], None),
        **{f"the type {name!r}": (name, {}, None) for name in ("note", "", "/x", "x/", "a b/c", "a/b\n", 7, None)},
        **{f"the runtime's namespace in {name!r}": (name, {}, None) for name in ("turn/x", "tool/x", "session/x")},
        "a message with no intent": user("Hi.", None),
        "an unknown intent": ("user/message", {"content": "Hi."}, "prepend"),
        "a plugin's event on the surface": ("test/note", {"content": "Hi."}, "append"),
        "a message with no content": ("user/message", {}, "append"),
        "a number as content": ("user/message", {"content": 7}, "append"),
        "an empty call id": asks(""),
        "two calls with one id": asks("a", "a"),
        "a result that no call waits for": result("nobody"),
        "a header with no model": ("request/header", {"instructions": ""}, None),
        "True as a token count": answer("", usage={"input_tokens": True}),
        "a token count too large to add up": answer("", usage={"input_tokens": 10**4299}),
        "a turn inside a turn": start(),
        "an unknown ending": end("bored"),
        "a span of fractions": user("Hi.", Replace(1.0, 1.0)),  # type: ignore[arg-type]
    }


def any_value(chance: random.Random, levels: int = 3) -> Any:
    texts = ["", "a", "\x00", "\r\n", "\u2028", "\ud83d", "\ude00", "😀", '"', "\\", ',"checkpoint":{}', "checkpoint"]
    size = chance.randrange(3)
    match chance.randrange(5 if levels else 3):
        case 0:
            return "".join(chance.choices(texts, k=size))
        case 1:
            return chance.choice([None, True, -0.0, 5e-324, 1.7e308, float("inf"), 2**64, -(10**4299), 10**4300, b""])
        case 2:
            return chance.choice([chance.random(), chance.randrange(9), nested(chance.randrange(90, 110))])
        case 3:
            return [any_value(chance, levels - 1) for _ in range(size)]
    return {chance.choice(texts): any_value(chance, levels - 1) for _ in range(size)}


def any_event(chance: random.Random, seqs: tuple[int, ...]) -> logs.Draft:
    id, span = chance.choice("abc"), Replace(*chance.choices([0, *seqs], k=2))
    type, data, intent = chance.choice(
        [
            *(start(request_id=id), end(), end("failed"), logs.WAIT, logs.RESUME, header(model=id), user(id), note(0)),
            *(answer(id, usage={"input_tokens": 2}), asks(*chance.sample("abc", 2)), call(id), result(id), result(id)),
            *(result(id, None), result(id, span), user(id, span), answer(id, span), asks(id, intent=span)),
        ]
    )
    if chance.random() < 0.3:
        data = {**data, chance.choice([*data, "extra", "checkpoint"]): any_value(chance)}
    return type, data, intent


class EventTests(RigContract):
    async def test_events_are_numbered_timed_and_returned_exactly(self, rig: Rig) -> None:
        values: list[Any] = [
            None,
            True,
            1,
            1.0,
            -0.0,
            0.1,
            1e300,
            10**400,
            "\x00\r\n\x85\u2028\u2029😀",
            {"": []},
            nested(90),
        ]
        async with rig as sessions:
            session, before = await sessions.create("s"), now_ms()
            events = [session.append(*note(value)) for value in values]
            assert [event.seq for event in events] == [*range(session.seq)], f"{LOADS}: seqs count from 0, with no gap"
            assert all(before <= event.time <= now_ms() for event in events), f"{LOADS}: a time is not the append's"
            await sessions.close(session)
            cold = await (await rig.another()).open("s")
            assert list(await cold.snapshot_events()) == events, f"{LOADS}: a load gives other events than append did"
            assert repr(await logs.notes(cold)) == repr(values), f"{LOADS}: a value or its type changed"

    async def test_a_refused_event_changes_nothing(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create("s"), start(), user("Hello."))
            before = state(session)
            for what, draft in bad_events().items():
                with refused("invalid_event", f"{LOADS}: {what} must be refused"):
                    session.append(*draft, status="changed", wake_at=1)
                assert state(session) == before, f"{LOADS}: refusing {what} changed the session"
            wake_at: Any
            for wake_at in -1, 1.5, True, 2**63:
                with refused("invalid_event", f"{LOADS}: {wake_at} is no time"):
                    session.append(*note(0), wake_at=wake_at)
            with refused("invalid_input", f"{LOADS}: an empty status"):
                session.append(*note(0), status="")
            with refused("event_too_large", f"{LOADS}: an event over 32 MB must be refused"):
                session.append(*note("x" * 2**25))
            await sessions.close(session)
            async with (await rig.another()).exclusive("s") as cold:
                assert state(cold) == before, f"{LOADS}: a refused event reached the store"

    async def test_events_out_of_turn_are_refused(self, rig: Rig) -> None:
        cases = {
            "an end with no turn": [end()],
            "a wait with no turn": [logs.WAIT],
            "resuming no turn": [logs.RESUME],
            "a second end": [start(), end(), end()],
            "resuming a completed turn": [start(), end(), logs.RESUME],
            "a new turn while one waits": [start(), logs.WAIT, start()],
            "an end before the results": [start(), asks("a"), end()],
            "a new turn before the results": [asks("a"), start()],
            "a response before the results": [asks("a"), answer("Done.")],
            "a second result": [asks("a", "b"), result("a"), result("a")],
            "a pending call's result kept off the surface": [asks("a"), result("a", None)],
            "a handoff without context before the results": [start(), asks("a"), logs.handoff(context=False)],
            "a rewind within a turn": [start(), logs.rewind(0)],
            "a rewind to the future": [user("Hi."), logs.rewind(2)],
            "a rewind between a call and its result": [asks("a"), result("a"), logs.rewind(1)],
            "restoring a result alone": [asks("a"), result("a"), logs.rewind(0, (1, result("a")))],
            "restoring a message twice": [user("Hi."), logs.rewind(1, (0, user("Hi.")))],
            "restoring a later message": [user("Hi."), logs.rewind(0, (1, user("Hi.")))],
            "restoring a malformed message": [user("Hi."), logs.rewind(0, (0, ("user/message", {}, None)))],
        }
        async with rig as sessions:
            for what, (*before, last) in cases.items():
                session = add(await sessions.create(), *before)
                was = state(session)
                with refused("invalid_event", f"{VALID}: {what} must be refused"):
                    session.append(*last)
                assert state(session) == was, f"{LOADS}: refusing {what} changed the session"

    async def test_lone_surrogates_become_replacement_characters(self, rig: Rig) -> None:
        async with rig as sessions:
            await logs.write(sessions, "s", start(request_id="r\ud800"), user("a\ud83db😀"), note({"\udc00": 1}))
            for service in (sessions, await rig.another()):
                async with service.exclusive("s") as session:
                    found = logs.texts(session), await logs.notes(session)
                    assert found == (["a\ufffdb😀"], [{"\ufffd": 1}]), f"{LOADS}: a lone surrogate must become U+FFFD"
                    assert await session.find_request("r\ud800") == 0, f"{RECORDED}: a repeated request was missed"

    async def test_whatever_append_accepts_a_cold_load_accepts(self, rig: Rig) -> None:
        async with rig as sessions:
            other = await rig.another()
            for seed, tries in enumerate([40] * 8 + [1500]):
                chance, session, events = random.Random(seed), await sessions.create(), []
                for _ in range(tries):
                    with suppress(ParError):
                        events.append(session.append(*any_event(chance, session.surface.seqs)))
                assert tries / 10 < len(events) < tries, f"{LOADS}: {len(events)} of {tries} mixed events were accepted"
                live = state(session)
                await sessions.close(session)
                async with other.exclusive(session.id) as cold:
                    assert state(cold) == live, f"{LOADS}: the state differs after a load (seed {seed})"
                    assert list(await cold.snapshot_events()) == events, f"{LOADS}: the events differ (seed {seed})"
                    cold.repair()
                    assert logs.is_valid_request(cold.surface.messages), f"{VALID}: not so with seed {seed}"

    async def test_nothing_that_a_caller_holds_can_change_the_log(self, rig: Rig) -> None:
        async with rig as sessions:
            session, tools = await sessions.create(), [{"name": "look"}]
            event = session.append(*header(tools=tools))
            surface = add(session, user("One.")).surface
            add(session, user("Two."))
            (read,) = await session.snapshot_events(0, 1)
            for held in (tools, event.data["tools"], read.data["tools"], (session.request_header or {})["tools"]):
                held.clear()
            (read,) = await session.snapshot_events(0, 1)
            assert read.data == session.request_header == logs.HEADER, f"{ASKED}: a caller's edit reached the log"
            assert len(surface.messages) == 1, f"{ASKED}: a surface changed after it was handed out"
            for frozen, name in ((surface.messages[0], "content"), (surface, "messages"), (session.header, "scope")):
                with suppress(FrozenInstanceError):
                    setattr(frozen, name, ())
                assert getattr(frozen, name), f"{ASKED}: {name} can be assigned to"

    async def test_slices_are_exact_across_flushed_and_queued_events(self, rig: Rig) -> None:
        async with rig as sessions:
            session = await sessions.create()
            events = [session.append(*note(number)) for number in range(3)]
            await sessions.flush(session)
            rig.store.writable.clear()
            events += [session.append(*note(number)) for number in range(3, 6)]
            for first in (*range(8), 2**70):
                for stop in (*range(8), 2**70, None):
                    found = list(await session.snapshot_events(first, stop))
                    assert found == events[first:stop], f"{LOADS}: the slice {first}:{stop} is wrong"
                assert await session.event_at(first) == dict(enumerate(events)).get(first), f"{LOADS}: event {first}"
            wrong: Any
            for wrong in (-1, 1.5, "1", True):
                for read in (session.event_at, session.snapshot_events, lambda n: session.snapshot_events(0, n)):
                    with refused("invalid_input", f"{LOADS}: {wrong!r} is no seq"):
                        await read(wrong)

    async def test_a_request_can_be_rebuilt_from_the_log(self, rig: Rig) -> None:
        calls = [{"id": "ours", "name": "look", "arguments": "{broken", "provider_id": "theirs"}]
        async with rig as sessions:
            await logs.write(
                sessions,
                "s",
                header(model="mock/old"),
                ("user/message", {"content": ["See", {"image": "data:,x"}], "source": "skills"}, "append"),
                header(),
                answer("Hm.", tool_calls=calls, reasoning="Why?", provider="mock", state="signed", novel=1),
                ("tool/result", {"call_id": "ours", "content": "No.", "is_error": True}, "append"),
            )
            cold = await (await rig.another()).open("s")
            question, response, outcome = cold.surface.messages
            assert cold.request_header == logs.HEADER, f"{ASKED}: the header is not the latest"
            assert question == Message("user", ("See", Image("data:,x")), "skills"), f"{ASKED}: the input changed"
            assert outcome == Message("tool", ("No.",), call_id="ours", is_error=True), f"{ASKED}: the result changed"
            assert response == Message(
                "assistant", ("Hm.",), None, (ToolCall("look", "{broken", "ours", "theirs"),), "Why?", "mock", "signed"
            ), f"{OWN_IDS}: a provider's ids and state must be kept as data, beside ours"
            cited = [{"url": "u", "title": "T", "text": "x"}, {"url": "v"}]
            last = add(cold, answer("", citations=cited, omitted=["audio"])).surface.messages[-1]
            sources = Citation("u", "T", "x"), Citation("v")
            assert last == Message("assistant", (), citations=sources, omitted=("audio",)), f"{ASKED}: it changed"
            assert (await cold.snapshot_events(3))[0].data["novel"] == 1, f"{LOADS}: a further key was dropped"

    async def test_a_turn_keeps_its_handoffs_usage_steering_and_deferred_calls(self, rig: Rig) -> None:
        spent: logs.Draft = "turn/usage", {"usage": {"input_tokens": 3}}, None
        steers: logs.Draft = "user/message", {"content": "And?", "request_id": "r"}, "append"
        deferred: logs.Draft = "tool/deferred", {"call_id": "a"}, None
        async with rig as sessions:
            session = add(await sessions.create(), note(0), start(), spent, logs.handoff(), spent, steers, asks("a"))
            assert session.turn == TurnState(1, 1, "next", "running", 1, Usage(6)), f"{LOADS}: {session.turn}"
            assert await session.find_request("r") == 1, f"{LOADS}: a message that steers belongs to its turn"
            started = [add(session, draft).surface.started for draft in (logs.call("a"), deferred)]
            assert started == [{"a"}, set()], f"{LOADS}: a deferred call has not begun"
