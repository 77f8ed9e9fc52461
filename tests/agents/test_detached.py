"""Runs that need no caller: starting, following, steering and cancelling them."""

import asyncio

import pytest

from par_host import ALL_SCOPES, ParError, SessionEvent, capabilities, plugin
from support.agents import Gate, call, failing, running, said
from support.runs import POLL, Bank, events, quick
from support.serving import eventually


@pytest.fixture
def gate():
    return Gate()


async def at_gate(host, gate, **arguments):
    run = await host.agents.start("a", "go", session_id="s", **arguments)
    await gate.entered.wait()
    return run


async def shown(run):
    return [event async for event in run]


def seqs(seen):
    return [event.seq for event in seen if isinstance(event, SessionEvent)]


def deltas(seen):
    return "".join(event.text for event in seen if event.type == "text_delta")


async def open_requests(host):
    return await host.sessions.due("control")


async def test_start_returns_once_the_input_is_durable(gate):
    async def think(request):
        return await gate.wait()

    async with quick(think) as (host, _), quick() as (other, _):
        run = await host.agents.start("a", "go")
        assert [e.data["content"] for e in await events(other, run.session_id, "user/message")] == ["go"]
        gate.opened.set()
        assert (await run.result()).text == "through"


async def test_a_refused_start_raises_and_a_failed_run_does_so_in_its_result():
    async with quick() as (host, _), quick() as (other, _):
        with failing("unknown_agent"):
            await host.agents.start("b", "go")
        with failing("empty_input"):
            await host.agents.start("a", " ")
        run = await host.agents.start("a", "go", session_id="s")
        assert (await shown(run))[-1].data["status"] == "failed"
        for view in run, await other.agents.attach("s"):
            with failing("script_exhausted"):
                await view.result()


async def test_a_repeated_start_is_a_view_of_the_same_turn(gate):
    async with quick(call("wait"), "done", tools=[gate.wait]) as (host, model):
        runs = await asyncio.gather(*[host.agents.start("a", "go", request_id="r") for _ in range(2)])
        runs.append(await host.agents.start("a", "go", request_id="r"))
        gate.opened.set()
        await runs[0].result()
        runs.append(await host.agents.start("a", "go", request_id="r"))
        assert [(await run.result()).text for run in runs] == ["done"] * 4
        assert seqs(await shown(runs[-1])) == seqs(await events(host, runs[0].session_id))
        with failing("request_conflict"):
            await host.agents.start("a", "other", request_id="r")
        model.assert_done()


@pytest.mark.parametrize("local", [True, False])
async def test_attach_goes_on_from_a_cursor_with_no_gap_or_repeat(gate, local):
    async with quick(call("wait"), "all is well", tools=[gate.wait]) as (host, _), quick() as (other, _):
        run, seen = await at_gate(host, gate), []
        async for event in run:
            seen.append(event)
            if event.type == "assistant/message":
                break
        rest = await (host if local else other).agents.attach("s", cursor=run.cursor)
        following = asyncio.create_task(shown(rest))
        await asyncio.sleep(POLL)
        gate.opened.set()
        seen += await following
        assert seqs(seen) == seqs(await events(host, "s"))
        assert deltas(seen) == "all is well" or not local  # Another host may be heard only after the step.
        assert [event.type for event in seen[-2:]] == ["assistant/message", "turn/end"]
        assert await rest.result() == await run.result()


async def test_a_view_shows_one_turn_up_to_its_end_or_wait():
    async with quick("one", call("pay", amount=5)) as (host, _):
        Bank().open_in(host)
        first = await host.agents.start("a", "go", session_id="s")
        view = await host.agents.attach("s")
        second = await shown(await host.agents.start("a", "more", session_id="s"))
        assert (second[0].type, second[-1].type) == ("turn/start", "turn/wait")
        assert seqs(await shown(first)) + seqs(second) == seqs(await events(host, "s"))
        assert seqs(await shown(await host.agents.attach("s"))) == seqs(second)
        assert (await view.result()).text == "one"


async def test_another_scope_can_neither_follow_nor_cancel(gate):
    async with quick(call("wait"), "done", tools=[gate.wait]) as (host, _):
        await at_gate(host, gate, scope="ana")
        for reach in host.agents.attach, host.agents.cancel:
            with failing("session_not_found"):
                await reach("s", scope="bob")
        gate.opened.set()
        for scope in "ana", ALL_SCOPES:
            assert (await (await host.agents.attach("s", scope=scope)).result()).text == "done"


@pytest.mark.parametrize("local", [True, False])
async def test_cancel_stops_a_running_turn_and_spares_the_next(gate, local):
    async def slowly(request):
        await asyncio.sleep(5 * POLL)
        return "next"

    async with quick(call("wait"), slowly, tools=[gate.wait]) as (host, _), quick() as (other, _):
        run, agents = await at_gate(host, gate, scope="ana"), (host if local else other).agents
        assert await agents.cancel("s", scope="ana")
        assert gate.cancelled
        for view in run, await agents.attach("s", scope="ana"):
            with failing("cancelled"):
                await view.result()
        assert not await agents.cancel("s", scope="ana")
        assert await open_requests(other) == []
        assert (await (await host.agents.start("a", "more", session_id="s", scope="ana")).result()).text == "next"


async def test_cancel_reaches_a_turn_whose_caller_waits_in_another_host(gate):
    async with quick(call("wait"), tools=[gate.wait]) as (host, _), quick() as (other, _):
        invoked = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
        await gate.entered.wait()
        assert await other.agents.cancel("s")
        with failing("cancelled"):
            await invoked


async def test_cancels_that_meet_let_the_tool_clean_up(gate):
    cleaning, cleaned = Gate(), []

    async def wait() -> str:
        try:
            return await gate.wait()
        finally:
            await cleaning.wait()
            cleaned.append(True)

    async with quick(call("wait"), tools=[wait]) as (host, _), quick() as (other, _):
        await at_gate(host, gate)
        first = asyncio.create_task(host.agents.cancel("s"))
        await cleaning.entered.wait()
        cancels = asyncio.gather(first, host.agents.cancel("s"), other.agents.cancel("s"))
        await eventually(lambda: open_requests(other))
        await asyncio.sleep(5 * POLL)
        cleaning.opened.set()
        assert all(await cancels)
        assert cleaned
        assert await open_requests(host) == []


async def test_steering_and_follow_ups_reach_the_model_through_the_hooks(gate):
    def shout(ctx):
        @ctx.hooks.add
        async def prepare_turn(turn):
            turn.input = [part.upper() for part in turn.input]

    plugins = {"shout": {"use": plugin(shout)}}
    async with quick(call("wait"), "one", "two", tools=[gate.wait], plugins=plugins) as (host, model):
        run = await at_gate(host, gate)
        run.follow_up("then")
        (await host.agents.attach("s")).steer("now")
        gate.opened.set()
        assert (await run.result()).text == "two"
    assert said(model.requests[1])[2:] == [("tool", "through"), ("user", "NOW")]
    assert said(model.requests[2])[4:] == [("assistant", "one"), ("user", "THEN")]


@pytest.mark.parametrize("end", ["cancelled", "failed"])
async def test_input_that_a_turn_never_took_is_reported_without_its_content(gate, caplog, end):
    async def fail(request):
        await gate.wait()
        raise ParError("No.", code="failed")

    async with quick(fail, "done") as (host, model), quick() as (other, _):
        run, view = await at_gate(host, gate), await other.agents.attach("s")
        await view.steer("secret one")
        await run.follow_up("secret two")
        await run.cancel() if end == "cancelled" else gate.opened.set()
        for handle in run, view:
            with failing(end) as caught:
                await handle.result()
            assert caught.value.details["dropped_input"] == ["steer", "follow_up"]
        seen = [event async for event in view if event.type == "input/refused"]
        assert [event.data["error"]["code"] for event in seen] == ["input_dropped"] * 2
        assert (await host.agents.resume("s")).text == "done"
        assert "took a follow_up" in caplog.text
        assert "secret" not in f"{await host.sessions.read('s')} {said(model.requests[-1])} {caplog.text}"


async def test_input_is_reported_if_a_cancel_comes_while_the_hooks_have_it(gate):
    async with running("one") as (host, _):

        @host.hooks.add
        async def prepare_turn(turn):
            if turn.input == ["more"]:
                await gate.wait()

        async with host.agents.stream("a", "Hi") as run:
            run.follow_up("more")
            await gate.entered.wait()
            run.cancel()
            with failing("cancelled") as caught:
                await run.result()
        assert caught.value.details["dropped_input"] == ["follow_up"]


async def test_without_signals_only_the_holders_host_can_steer(gate):
    async with quick(call("wait"), "done", tools=[gate.wait]) as (host, _):
        run = await at_gate(host, gate)
        with capabilities.override("unix_sockets", False):
            async with quick() as (other, _):
                with failing("unsupported"):
                    (await other.agents.attach("s")).steer("left")
        gate.opened.set()
        assert (await run.result()).text == "done"


async def test_steering_during_the_last_model_call_is_answered_and_later_is_refused(gate):
    async def think(request):
        return await gate.wait()

    async with quick(think, "turned") as (host, model), quick() as (other, _):
        run, view = await at_gate(host, gate), await host.agents.attach("s")
        await (await other.agents.attach("s")).steer("right")
        gate.opened.set()
        assert (await run.result()).text == "turned"
        for handle in run, view, await host.agents.attach("s"), await other.agents.attach("s"):
            for send in handle.steer, handle.follow_up:
                with failing("run_ended"):
                    send("late")
    assert said(model.requests[1])[1:] == [("assistant", "through"), ("user", "right")]


async def test_shutdown_lets_a_detached_run_finish(gate):
    async with quick(call("wait"), "done", tools=[gate.wait]) as (host, _):
        run = await at_gate(host, gate)
        asyncio.get_running_loop().call_later(3 * POLL, gate.opened.set)
    assert (await run.result()).text == "done"


async def test_a_start_repeated_in_another_host_does_not_wait_for_the_end(gate):
    async with quick(call("wait"), "done", tools=[gate.wait]) as (host, _), quick() as (other, model):
        await at_gate(host, gate, request_id="r")
        try:
            async with asyncio.timeout(20):
                view = await other.agents.start("a", "go", session_id="s", request_id="r")
        finally:
            gate.opened.set()
        assert (await view.result()).text == "done"
    assert model.requests == []


async def test_two_repeats_of_a_request_that_another_host_runs_both_follow_it():
    gate, quick = Gate(), {"agents": {"poll_interval": 0.01}}
    async with running(call("wait"), "once", tools=[gate.wait]) as (first, _), running(services=quick) as (second, _):
        await first.agents.start("a", "go", request_id="r")
        await gate.entered.wait()
        views = await asyncio.gather(*(second.agents.start("a", "go", request_id="r") for _ in "12"))
        gate.opened.set()
        assert [(await view.result()).text for view in views] == ["once", "once"]
