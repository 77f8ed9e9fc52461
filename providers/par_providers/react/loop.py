"""The ReAct loop: ask the model, run the tools that it calls, and again until it answers."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from par_host import (
    Agent,
    AttemptReset,
    Context,
    LogicalSession,
    ModelRequest,
    ParError,
    RunResult,
    Step,
    StepStarted,
    ToolCall,
    ToolResult,
    ToolSpec,
    Turn,
    TurnEnded,
    TurnStarted,
)
from par_providers.react import journal, overflow

SETTINGS = ("temperature", "top_p", "max_tokens", "stop")


class Loop:
    """Drives a turn that is open in the log until it has ended there, however it ends."""

    def __init__(self, ctx: Context, agent: Agent, session: LogicalSession, turn: Turn, *, stream: bool) -> None:
        self._ctx, self._agent, self._session, self._turn, self._stream = ctx, agent, session, turn, stream
        self._run = turn.run

    async def run(self) -> RunResult:
        events, began, status, code = self._ctx.events, time.perf_counter(), "completed", None
        if events.wants(TurnStarted):
            events.publish(TurnStarted.of(self._run))
        try:
            return await self._finish()
        except asyncio.CancelledError:
            status = "cancelled"
            raise
        except BaseException as error:
            status, code = "failed", ParError.wrap(error, "The turn").code
            raise
        finally:
            if events.wants(TurnEnded):
                events.publish(TurnEnded.of(self._run, status=status, code=code, seconds=time.perf_counter() - began))

    async def _finish(self) -> RunResult:
        try:
            answer = await self._answer()
        except BaseException as error:
            with suppress(ParError):  # if the log cannot take it, whoever opens the session next repairs it
                journal.abort_turn(self._session, error)
            raise
        journal.end_turn(self._session, "completed")
        assert self._session.turn
        return journal.result(self._session.id, answer, self._session.turn.usage)

    async def _answer(self) -> dict[str, Any]:
        """The data of the turn's last response."""
        if answer := await journal.logged_answer(self._session):
            return answer
        await self._continue_calls()
        for remaining in reversed(range(self._agent.max_iterations)):
            step = await self._prepare_step()
            answer = await self._ask(step)
            calls = self._session.surface.pending if "tool_calls" in answer else ()
            if not calls or answer["finish"] in journal.CUT_SHORT:  # a call that was cut off is never run
                return answer
            if remaining:
                await self._call_tools(calls, step.tools)
        raise ParError(
            f"The agent {self._agent.name!r} was still calling tools after {self._agent.max_iterations} model calls.",
            category="internal",
            code="iteration_limit",
            remedy="Raise its max_iterations, or resume the session.",
        )

    async def _prepare_step(self) -> Step:
        agent, turn = self._agent, self._turn
        assert self._session.turn
        settings = {name: value for name in SETTINGS if (value := getattr(agent, name)) is not None}
        number = self._session.turn.steps + 1
        step = Step(self._run, self._session, number, agent.model, turn.instructions, list(turn.tools), settings)
        await self._ctx.hooks.call("prepare_step", step, options=self._run.options)
        return step

    async def _ask(self, step: Step) -> dict[str, Any]:
        """Nothing is flushed here: the writes so far overlap with the model call."""
        run, session = self._run, self._session
        journal.note_request(step)
        run.emit(StepStarted(step.number))
        while True:
            messages, tools = session.surface.messages, tuple(step.tools)
            request = ModelRequest(
                step.model, messages, step.instructions, tools, step.settings, self._stream, run.emit, run
            )
            began = time.perf_counter()
            try:
                response = await self._ctx.providers.complete(request)
            except ParError as error:
                if not overflow.make_room(session, error):
                    raise
                run.emit(AttemptReset())
            else:
                return journal.note_response(session, response, time.perf_counter() - began)

    async def _continue_calls(self) -> None:
        """Take up the calls of a turn that was cut off. One that had begun runs again only if it is idempotent."""
        surface = self._session.surface
        if not surface.pending:
            return
        offered = {tool["name"] for tool in (self._session.request_header or {}).get("tools", ())}
        tools = [tool for tool in self._turn.tools if tool.name in offered]
        idempotent = {tool.name for tool in tools if tool.idempotent}

        def safe(call: ToolCall) -> bool:
            return call.id not in surface.started or call.name in idempotent

        # Calls that run in turn may count on the ones before them.
        calls = filter(safe, surface.pending) if self._agent.parallel_tools else takewhile(safe, surface.pending)
        await self._call_tools(list(calls), tools)

    async def _call_tools(self, calls: Sequence[ToolCall], offered: Sequence[ToolSpec]) -> None:
        """The tools service logs each call and its result; the surface keeps the results in call order."""
        allowed = {tool.name for tool in offered}

        def call_tool(call: ToolCall) -> Coroutine[Any, Any, ToolResult]:
            return self._ctx.tools.call(call.name, call.arguments, run=self._run, call_id=call.id, allowed=allowed)

        if self._agent.parallel_tools and len(calls) > 1:
            await _together([asyncio.create_task(call_tool(call)) for call in calls])
        else:
            for call in calls:
                if (await call_tool(call)).code in ("timeout", "outcome_unknown"):  # it may be running still
                    break
        self._session.repair()


async def _together(tasks: list[asyncio.Task[ToolResult]]) -> None:
    """Await all. On a failure or a cancellation, cancel the rest once and let them log how they ended."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running)
        failures = [error for task in tasks if not task.cancelled() and (error := task.exception())]
    if failures:
        raise failures[0]
