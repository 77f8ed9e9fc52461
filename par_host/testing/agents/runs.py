"""Streams, cancellation, turns that meet, and shutdown."""

import asyncio
from typing import Any

from par_host import ModelRequest, ParError, TextDelta, ToolContext
from par_host.testing.agents.rig import (
    CANCELLED,
    Rig,
    ServiceContract,
    Work,
    cancel,
    logged,
    promises,
    refused,
    said,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.rig import ONE_WRITER, started

STREAMED = "The promise of streams (a stream shows the turn as it goes, and ends as the turn does)"
DRAINED = "The promise of shutdown (running turns finish, and no new one is admitted)"

call = ScriptedModel.call


class RunTests(ServiceContract):
    @promises(STREAMED)
    async def test_a_stream_shows_the_turn_as_it_goes(self, rig: Rig) -> None:
        work, shown = Work(), []
        async with rig.host(call("wait"), "all good", tools=[work.wait]) as host, host.agents.stream("a", "go") as run:
            async for event in run:
                shown.append(getattr(event, "text", event.type))
                if event.type == "tool_started":
                    work.opened.set()
            result = await run.result()
        known = ["step_started", "tool_started", "tool_finished", "step_started", "all ", "good"]
        same([each for each in shown if each in known], known, "the events")
        same((result.text, result.session_id), ("all good", run.session_id), "the result")

    @promises(STREAMED)
    async def test_a_retry_withdraws_its_deltas_and_stores_one_answer(self, rig: Rig) -> None:
        def break_off(request: ModelRequest) -> ParError:
            request.emit(TextDelta("par"))
            return ParError("Cut.", retryable=True, details={"retry_after": 0.001})

        async with rig.host(break_off, "whole") as host:
            async with host.agents.stream("a", "go", session_id="s") as run:
                shown = [getattr(e, "text", e.type) async for e in run if e.type in ("text_delta", "attempt_reset")]
            same(shown, ["par", "attempt_reset", "whole"], "the events")
            same([data["content"] for data in await logged(host, "s", "assistant/message")], ["whole"], "the log")

    @promises(CANCELLED)
    async def test_leaving_a_stream_early_cancels_its_tools(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), tools=[work.wait]) as host:
            async with host.agents.stream("a", "go", session_id="s"):
                await until(lambda: work.waits)
            assert work.cancelled, "the tool was left running"
            assert await rig.store.is_free("s"), "the session was not freed"
            same([end["status"] for end in await logged(host, "s", "turn/end")], ["cancelled"], "the turn's end")

    @promises(CANCELLED)
    async def test_cancel_ends_the_iteration_quietly_and_result_says_so(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), tools=[work.wait]) as host, host.agents.stream("a", "go") as run:
            await until(lambda: work.waits)
            run.cancel()
            assert "tool_finished" in [event.type async for event in run], "the tool's end was not shown"
            with refused("cancelled", "the result of a cancelled run"):
                await run.result()

    @promises(CANCELLED)
    async def test_cancel_keeps_the_finished_result_and_records_the_other(self, rig: Rig) -> None:
        work = Work()
        async with rig.host([call("add", a=1), call("wait")], "hi", tools=[work.add, work.wait]) as host:
            turn = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
            await until(
                lambda: work.waits and (live := host.sessions.get("s")) and len(live.surface.pending) == 1, turn
            )
            await cancel(turn)
            assert work.cancelled, "the tool was left running"
            await host.agents.invoke("a", "hello", session_id="s")
        kept, cut, hello = said(rig.model.requests[1])[2:]
        same((kept, hello), (("tool", "1"), ("user", "hello")), "the next request")
        assert "outcome unknown" in cut[1], f"of the cancelled call, the model was told {cut}"

    @promises(ONE_WRITER)
    async def test_a_second_turn_waits_and_sees_the_first(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), "1", "2", tools=[work.wait]) as host:
            first = asyncio.create_task(host.agents.invoke("a", "one", session_id="s"))
            await until(lambda: work.waits, first)
            second = await started(host.agents.invoke("a", "two", session_id="s"))
            work.opened.set()
            same([result.text for result in await asyncio.gather(first, second)], ["1", "2"], "the answers")
        same(said(rig.model.requests[2])[-2:], [("assistant", "1"), ("user", "two")], "the second turn's request")

    @promises(ONE_WRITER)
    async def test_reentering_ones_own_turn_fails_at_once(self, rig: Rig) -> None:
        seen = list[Any]()

        async def again(tool: ToolContext[None]) -> None:
            for session_id in (tool.session_id, None):
                try:
                    seen.append((await host.agents.invoke("a", "inner", session_id=session_id)).text)
                except ParError as error:
                    seen.append(error.code)

        async with rig.host(call("again"), "elsewhere", "end", tools=[again]) as host:
            await host.agents.invoke("a", "go")
        same(seen, ["session_reentered", "elsewhere"], "a tool's turns in its own session and in a new one")

    @promises(DRAINED)
    async def test_closing_the_host_lets_a_turn_finish_and_admits_no_other(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), "done", tools=[work.wait]) as host:
            agents = host.agents
            turn = asyncio.create_task(agents.invoke("a", "go"))
            await until(lambda: work.waits, turn)
            closing = await started(host.close())
            for _ in range(100):  # on a busy machine, the wait above may have given the drain no time
                await asyncio.sleep(0)
            try:
                with refused("host_stopping", "a turn begun during shutdown"):
                    await agents.invoke("a", "late")
            finally:
                work.opened.set()
            await closing
            same((await turn).text, "done", "the running turn's answer")
