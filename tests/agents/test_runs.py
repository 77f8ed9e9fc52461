"""Streams, cancellation, repeats and shutdown."""

import asyncio

import anyio
import pytest

from par_host import ParError, TextDelta, ToolContext
from support.agents import Gate, call, cancelled, failing, logged, running, said


async def quick() -> str:
    return "quick done"


async def test_a_stream_shows_the_turn_as_it_goes():
    async with running(call("quick"), "all good", tools=[quick]) as (host, _), host.agents.stream("a", "go") as run:
        events = [event async for event in run]
        result = await run.result()
    kinds = ["step_started", "tool_started", "tool_finished", "step_started", "text_delta", "text_delta"]
    assert [event.type for event in events] == kinds
    assert events[-2].text + events[-1].text == result.text == "all good"
    assert result.session_id == run.session_id


async def test_a_retry_withdraws_its_deltas_and_stores_one_answer():
    def break_off(request):
        request.emit(TextDelta("par"))
        raise ParError("Cut.", retryable=True, details={"retry_after": 0.001})

    async with running(break_off, "whole") as (host, _):
        async with host.agents.stream("a", "go", session_id="s") as run:
            events = [getattr(event, "text", event.type) async for event in run]
        assert events == ["step_started", "par", "attempt_reset", "whole"]
        assert [event.data["content"] for event in await logged(host, "s", "assistant/message")] == ["whole"]


async def test_iterating_raises_what_the_turn_raised():
    async with running(ParError("No.", code="nope")) as (host, _), host.agents.stream("a", "go") as run:
        with failing("nope"):
            [event async for event in run]


async def test_leaving_a_stream_early_cancels_its_tools():
    gate = Gate()
    async with running(call("wait"), tools=[gate.wait]) as (host, _):
        async with host.agents.stream("a", "go", session_id="s"):
            await gate.entered.wait()
        assert gate.cancelled
        assert host.sessions.list() == []
        assert (await logged(host, "s"))[-1].data == {"status": "cancelled"}


async def test_cancel_ends_the_iteration_quietly_and_result_says_so():
    gate = Gate()
    async with running(call("wait"), tools=[gate.wait]) as (host, _), host.agents.stream("a", "go") as run:
        await gate.entered.wait()
        run.cancel()
        assert [event.type async for event in run] == ["step_started", "tool_started", "tool_finished"]
        with failing("cancelled"):
            await run.result()


async def test_cancel_keeps_the_finished_result_and_records_the_other():
    gate = Gate()
    async with running([call("quick"), call("wait")], "hi", tools=[quick, gate.wait]) as (host, model):
        task = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
        await gate.entered.wait()
        while len(host.sessions.get("s").surface.pending) > 1:
            await asyncio.sleep(0)
        await cancelled(task)
        assert gate.cancelled
        assert (await host.agents.invoke("a", "hello", session_id="s")).text == "hi"
    kept, cut, hello = said(model.requests[1])[2:]
    assert (kept, hello) == (("tool", "quick done"), ("user", "hello"))
    assert "cancelled" in cut[1]
    assert "outcome unknown" in cut[1]


async def test_a_cancel_at_any_moment_leaves_the_session_usable_and_runs_no_tool_unrecorded():
    ran = []

    async def effect(tool: ToolContext[None]) -> None:
        ran.append(tool.call_id)
        await asyncio.sleep(0)

    def model(request):
        return [call("effect"), call("effect")] if request.messages[-1].role == "user" else "done"

    tables = {"services": {"session_storage": {"use": "memory"}}}
    async with running(*[model] * 1000, tools=[effect], **tables) as (host, _):
        for ticks in range(60):
            task = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
            for _ in range(ticks):
                await asyncio.sleep(0)
            for _ in range(1 + ticks % 3):
                task.cancel()
                await asyncio.sleep(0)
            await asyncio.wait([task])
            assert task.cancelled() or task.result().text == "done"
            assert (await host.agents.invoke("a", "go", session_id="s")).text == "done"
        recorded = [event.data["call_id"] for event in await logged(host, "s", "tool/call")]
    assert len(set(ran)) == len(ran)
    assert set(ran) <= set(recorded)


async def test_a_cancel_scope_that_cancels_at_every_await_still_frees_the_session():
    gate = Gate()
    async with running(call("wait"), "fine", tools=[gate.wait]) as (host, _):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: host.agents.invoke("a", "go", session_id="s"))
            await gate.entered.wait()
            group.cancel_scope.cancel()
        assert (await host.agents.invoke("a", "next", session_id="s")).text == "fine"


async def test_a_timeout_around_invoke_is_a_timeout():
    async with running(lambda request: asyncio.Event().wait()) as (host, _):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await host.agents.invoke("a", "go")


async def test_a_second_turn_waits_and_sees_the_first():
    async with running(call("quick"), "1", "2", tools=[quick]) as (host, model):
        await asyncio.gather(*(host.agents.invoke("a", text, session_id="s") for text in ("one", "two")))
    assert said(model.requests[2])[-2:] == [("assistant", "1"), ("user", "two")]


async def test_reentering_ones_own_turn_fails_at_once():
    async def again(tool: ToolContext[None]) -> str:
        with failing("session_reentered"):
            await host.agents.invoke("a", "inner", session_id=tool.session_id)
        return (await host.agents.invoke("a", "inner")).text

    async with running(call("again"), "elsewhere", "end", tools=[again]) as (host, model):
        await host.agents.invoke("a", "go")
    assert said(model.requests[2])[-1] == ("tool", "elsewhere")


async def test_a_repeated_request_returns_its_result_even_after_later_turns_and_a_restart():
    async with running("one", "two") as (host, _):
        first = await host.agents.invoke("a", "go", session_id="s", request_id="r")
        await host.agents.invoke("a", "more", session_id="s")
    async with running() as (host, _):
        assert await host.agents.invoke("a", "go", session_id="s", request_id="r") == first
        async with host.agents.stream("a", "go", session_id="s", request_id="r") as run:
            assert [event.text async for event in run] == ["one"]
        with failing("request_conflict"):
            await host.agents.invoke("a", "other", session_id="s", request_id="r")


async def test_a_repeat_without_a_session_id_finds_the_session_within_its_scope():
    async with running("one", "two") as (host, _):
        first = await host.agents.invoke("a", "go", request_id="r")
        assert await host.agents.invoke("a", "go", request_id="r") == first
        assert (await host.agents.invoke("a", "go", request_id="r", scope="other")).text == "two"


async def test_a_repeat_joins_the_running_turn_for_longer_than_the_wait():
    gate = Gate()
    async with running(call("wait"), "once", tools=[gate.wait], services={"sessions": {"wait": 0}}) as (host, _):
        both = asyncio.gather(*(host.agents.invoke("a", "go", session_id="s", request_id="r") for _ in "12"))
        await gate.entered.wait()
        with failing("session_busy"):
            await host.agents.invoke("a", "other", session_id="s")
        gate.opened.set()
        assert [result.text for result in await both] == ["once", "once"]
    assert gate.runs == 1


async def test_a_repeat_continues_a_failed_turn_without_repeating_its_tool_or_input():
    async with running(call("quick"), ParError("Down.", code="down"), "done", tools=[quick]) as (host, model):
        with failing("down"):
            await host.agents.invoke("a", "go", session_id="s", request_id="r")
        assert (await host.agents.invoke("a", "go", session_id="s", request_id="r")).text == "done"
    assert said(model.requests[2]) == [("user", "go"), ("assistant", ""), ("tool", "quick done")]


async def test_a_failed_request_is_not_continued_once_the_conversation_has_moved_on():
    async with running(ParError("Down.", code="down"), "two") as (host, _):
        with failing("down"):
            await host.agents.invoke("a", "go", session_id="s", request_id="r")
        await host.agents.invoke("a", "next", session_id="s")
        with failing("request_superseded"):
            await host.agents.invoke("a", "go", session_id="s", request_id="r")


async def test_input_over_the_limit_is_refused_and_cannot_be_resumed():
    async with running("fine") as (host, _):
        with failing("event_too_large"):
            await host.agents.invoke("a", "x" * 33 * 2**20, session_id="s")
        with failing("nothing_to_resume"):
            await host.agents.resume("s")
        assert (await host.agents.invoke("a", "go", session_id="s")).text == "fine"


async def test_closing_the_host_lets_a_turn_finish_and_admits_no_other():
    gate = Gate()
    async with running(call("wait"), "done", tools=[gate.wait]) as (host, _):
        turn = asyncio.create_task(host.agents.invoke("a", "go"))
        await gate.entered.wait()
        closing = asyncio.create_task(host.close())
        await asyncio.sleep(0.02)
        with failing("host_stopping"):
            await host.agents.invoke("a", "late")
        gate.opened.set()
        await closing
        assert (await turn).text == "done"


async def test_a_turn_that_outlasts_the_drain_is_cancelled_and_can_be_resumed():
    gate = Gate()
    async with running(call("wait"), tools=[gate.wait], services={"agents": {"drain_timeout": 0.01}}) as (host, _):
        turn = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
        await gate.entered.wait()
    with failing("cancelled"):
        await turn
    async with running("later", tools=[gate.wait]) as (host, _):
        assert (await host.agents.resume("s")).text == "later"
    assert gate.runs == 1
