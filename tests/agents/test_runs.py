"""Streams, cancellation, repeats and shutdown."""

import asyncio

import anyio
import pytest

from par_host import ToolContext
from support.agents import Gate, call, failing, logged, running


async def quick() -> str:
    return "quick done"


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


async def test_input_over_the_limit_is_refused_and_cannot_be_resumed():
    async with running("fine") as (host, _):
        with failing("event_too_large"):
            await host.agents.invoke("a", "x" * 33 * 2**20, session_id="s")
        with failing("nothing_to_resume"):
            await host.agents.resume("s")
        assert (await host.agents.invoke("a", "go", session_id="s")).text == "fine"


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
