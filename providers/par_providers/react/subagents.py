"""An agent as a tool. Its session is a child named after the call, so that making the call again continues it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import to_json

from par_host import Agent, ChildEvent, ParError, RunContext, ToolContext, ToolResult
from par_host.toolkit.json_data import NotData, as_data, decimals_in
from par_providers.react.registry import KIND, AgentRegistry
from par_providers.react.request import TurnRequest, parts_of

_UNRECORDED = ("storage_failure", "lease_lost", "seq_conflict")
_CUT = {
    "length": "the agent reached its limit of tokens",
    "refusal": "the agent's model refused to go on",
    "iteration_limit": "the agent ran out of steps",
}


def child_id(call_id: str) -> str:
    """The session of the sub-agent that serves a call."""
    return f"s_{call_id}"


def tool_of(agent: Agent, registry: AgentRegistry) -> Callable[..., Awaitable[ToolResult]]:
    async def ask(
        input: Annotated[str, Field(description="The task, with all that it needs to know.")], tool: ToolContext[Any]
    ) -> ToolResult:
        if _depth(tool.run) >= registry.config.max_depth:
            cause = f"Agents may be nested only {registry.config.max_depth} deep."
            raise ParError(cause, code="depth_limit", remedy="Do the task yourself.")
        runs, parent = registry.ctx.runs, tool.run.session
        call = TurnRequest(child := child_id(tool.call_id), tool.scope, tool.deps, parent=tool.run)
        call.agent, call.input, call.request_id = agent.name, parts_of(input), tool.call_id
        if (active := runs.current()) and isinstance(outer := active.args, TurnRequest):
            call.options, call.variables, call.stream = outer.options, outer.variables, outer.stream
        call.listener = lambda event: tool.run.emit(ChildEvent(agent.name, child, event, call_id=tool.call_id))
        header = parent.header if parent else None
        call.task = runs.start(KIND, call.session_id, scope=tool.scope, args=call, parent=header, tell_parent=False)
        try:
            result = await call.outcome()
        except ParError as error:
            if error.code in _UNRECORDED and not call.active:  # An earlier try may have left it open.
                registry.hold(asyncio.create_task(_end_child(registry, call), context=contextvars.Context()))
            return _failure(call, error)
        if result.approvals or registry.agents.get(result.agent, agent).output_type is None:
            note = f"\n[This is not a whole answer: {_CUT[result.finish]}.]" if result.finish in _CUT else ""
            return ToolResult(result.text + note, usage=result.usage, waiting_for=result.approvals)
        try:
            data = as_data(result.output)
        except NotData as error:
            return _failure(call, ParError(f"JSON cannot carry the agent's output: {error}.", code="invalid_result"))
        return ToolResult(to_json(data).decode(), usage=result.usage, is_json=True, decimals=decimals_in(data))

    return ask


async def _end_child(registry: AgentRegistry, call: TurnRequest) -> None:
    while True:
        try:
            await registry.ctx.runs.cancel(call.session_id, scope=call.scope)
            return
        except ParError as error:
            if error.code not in _UNRECORDED or registry.ctx.stopping:
                return
        await asyncio.sleep(0.5)


def _failure(call: TurnRequest, error: ParError) -> ToolResult:
    """A new call would begin a new child, so the parent's model must hear what this one has done already."""
    session = call.active.session if call.active else None
    usage = session.turn.usage if session and session.turn else None
    if error.code in _UNRECORDED:
        text = "The agent's work could not be recorded: outcome unknown. Find out what it did before you call it again."
        return ToolResult(text, True, "outcome_unknown", usage)
    messages = session.surface.messages if session else ()
    called = ", ".join(dict.fromkeys(each.name for message in messages for each in message.tool_calls))
    note = f" It had called {called}, whose effects stand: a new call would not know of them." if called else ""
    return ToolResult(f"{error}{note}", True, error.code, usage)


def _depth(run: RunContext) -> int:
    """How many agents wait for this run. A workflow that does is none."""
    if run.parent:
        return _depth(run.parent) + bool(run.parent.agent)
    return run.session.header.depth if run.session and run.agent else 0
