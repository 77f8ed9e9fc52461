"""An agent as a tool. Its session is a child named after the call, so that making the call again continues it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from par_host import Agent, ChildEvent, ParError, RunContext, ToolContext, ToolResult
from par_providers.react.runs import Runs, current_call, outcome
from par_providers.react.shared import Call, Shared, parts_of
from par_providers.react.stopping import child_id
from par_providers.react.turns import Turns


def tool_of(agent: Agent, shared: Shared, runs: Runs) -> Callable[..., Awaitable[ToolResult]]:
    async def ask(
        input: Annotated[str, Field(description="The task, with all that it needs to know.")], tool: ToolContext[Any]
    ) -> ToolResult:
        if _depth(tool.run) >= shared.max_depth:
            cause = f"Agents may be nested only {shared.max_depth} deep."
            raise ParError(cause, code="depth_limit", remedy="Do the task yourself.")
        call = Call(child_id(tool.call_id), tool.scope, tool.deps, parent=tool.run)
        if outer := current_call.get():
            call.options, call.variables, call.stream = outer.options, outer.variables, outer.stream
        call.watchers.append(lambda event: tool.run.emit(ChildEvent(agent.name, call.session_id, event)))
        work = partial(Turns(shared, call).begin, agent, parts_of(input), tool.call_id)
        try:
            result = await outcome(runs.start(call, work, None))
        except ParError as error:
            turn = call.session.turn if call.session else None
            return ToolResult(str(error), True, error.code, usage=turn.usage if turn else None)
        return ToolResult(result.text, usage=result.usage, waiting_for=result.approvals)

    return ask


def _depth(run: RunContext) -> int:
    """How many agents wait for this run. A workflow that does is none."""
    if run.parent:
        return _depth(run.parent) + bool(run.parent.agent)
    return run.session.header.depth if run.session and run.agent else 0
