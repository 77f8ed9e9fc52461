"""What becomes of a message whose session has a turn running, in any process: it is refused, interrupts or steers."""

import asyncio
import inspect
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from par_host import GuardrailError, ParError, RunContext, RunMessage, SessionEvent, SessionTip, Turn, new_id
from par_providers.react import client_tools, guardrails, handoff, journal, record, templates
from par_providers.react.handles import Detached
from par_providers.react.output import output_of
from par_providers.react.registry import AgentRegistry
from par_providers.react.request import TurnRequest, load_files, merged

_GLANCE = 0.05
_PATIENCE = 30
"""Seconds for which a session may be held by something that is no turn."""


async def run_turn(registry: AgentRegistry, call: TurnRequest, start: Callable[..., asyncio.Task[Any]]) -> Any:
    sessions, deadline = registry.ctx.sessions, time.monotonic() + _PATIENCE
    is_checked = False
    while True:
        try:
            return await start(wait=_GLANCE)
        except ParError as error:
            is_held = error.code == "session_busy" and call.active is None
            may_end = error.code == "session_waiting" and call.on_busy == "interrupt" and call.turn_start is None
            if not (is_held or may_end) or time.monotonic() > deadline:
                raise
            call.active = None
        try:
            tip = await sessions.tip(call.session_id, scope=call.scope)
        except ParError as error:
            if error.code != "session_not_found":
                raise
            continue  # Its first turn is being prepared.
        if tip.status != "running" and not may_end:
            continue
        if call.request_id and await _was_sent(registry, tip, call.request_id):  # A repeat is no second message.
            return await start(wait=math.inf)
        if call.on_busy == "reject":
            cause, remedy = f"A turn of {call.session_id!r} is running.", "Send this once it has ended, or cancel it."
            raise ParError(cause, category="timeout", code="session_busy", retryable=True, remedy=remedy)
        if call.on_busy == "interrupt":
            if not is_checked:
                await check(registry, call, tip.header.scope)
                is_checked, deadline = True, time.monotonic() + _PATIENCE
                continue  # The turn may have ended meanwhile, or be this request's own by now.
            await registry.ctx.runs.cancel(call.session_id, scope=tip.header.scope)
        elif follower := await _steer(registry, call, tip):
            return None if call.begun else await follower.result()
        deadline = time.monotonic() + _PATIENCE


async def check(registry: AgentRegistry, call: TurnRequest, scope: str) -> None:
    """Rehearse the start of the turn without its session, so that input which will be refused cancels nothing."""
    ctx, agent = registry.ctx, registry.agent(call.agent or "")
    ctx.check_options(options := merged(agent.options, call.options))
    output_of(agent.output_type if call.output_type is None else call.output_type, ctx.root)
    await load_files(ctx, parts := [*call.input], call.session_id, scope)
    theirs = [] if call.generate else client_tools.of_call(registry, agent, call)
    tools = [] if call.generate else [*handoff.tools_of(agent, registry), *theirs]
    client_tools.check_distinct(tools, names := [tool.name for tool in theirs])
    instructions = templates.filled(agent, call.variables, tools, "") if isinstance(agent.instructions, str) else ""
    run = RunContext(None, agent.name, scope, options, call.deps, parent=call.parent)
    turn = Turn(run, parts, instructions, tools, variables=dict(call.variables))
    turn.check_input = guardrails.input_check(agent, run, ctx.root)
    try:
        if run.deps is None and (factory := registry.deps.get(agent.name)):
            run.deps = await made if inspect.isawaitable(made := factory(run)) else made
    except Exception:
        return  # It may need the session, and the guardrails may need the deps.
    try:
        await ctx.hooks.call("prepare_turn", turn, options=options)  # A mask comes before the guardrails.
        client_tools.check_distinct(turn.tools, names)
        await turn.checked(turn.input)
    except ParError as error:
        if error.code != "hook_failed":  # Code that crashes may only lack the session.
            raise


async def _steer(registry: AgentRegistry, call: TurnRequest, tip: SessionTip) -> Detached | None:
    """None if the turn ended without the message. A holder that dies forgets what it has not logged."""
    id, scope = tip.header.id, tip.header.scope
    turn = await record.latest_start(partial(registry.ctx.sessions.read, id, scope=scope), tip.seq)
    assert turn is not None and call.agent
    request_id = call.request_id or new_id("steer")
    request = {"request_id": request_id, "digest": journal.digest(request_id, call.agent, call.input)}
    try:
        await registry.ctx.runs.send(id, RunMessage("steer", call.input, request_id, request), scope=scope, turn=turn)
    except ParError as error:
        if error.code != "run_ended":
            raise
        return None
    follower = Detached(registry, id, scope, turn)
    follower.cursor, follower.untaken = tip.seq, call.untaken

    def forward(message: RunMessage) -> None:  # As a request, its refusal does not fail the other caller's turn.
        follower.send(replace(message, request={"request_id": message.id}))

    call.forward = forward
    with suppress(ParError):  # What is not sent stays untaken.
        while call.messages:
            forward(call.messages.popleft())
    refusals: dict[str, ParError] = {}
    async for event in follower:
        if not isinstance(event, SessionEvent):
            if call.turn_start is not None and call.listener:
                call.listener(event)
        elif event.type == journal.REFUSED and (name := event.data["request_id"]) in (request_id, *call.untaken):
            refusals[name], call.ended = _refusal(event.data["error"]), True
        elif event.type == "user/message" and event.data.get("request_id") == request_id:
            call.turn_start = turn
            if call.begun:
                break
        if refusals and call.untaken.keys() <= refusals.keys():  # The sender is to know what became of each message.
            break
    if refusals:
        raise next(iter(refusals.values()))
    if call.turn_start is not None:
        return follower
    call.forward, call.messages = None, deque(replace(each, request={}) for each in call.untaken.values())
    return None


def _refusal(fields: dict[str, Any]) -> ParError:
    if fields["code"] == "guardrail_tripped":
        return GuardrailError(fields["message"], remedy=fields["remedy"])
    return ParError(**fields)


async def _was_sent(registry: AgentRegistry, tip: SessionTip, request_id: str) -> bool:
    for stop in range(tip.seq, 0, -record.PAGE):
        events = await registry.ctx.sessions.read(
            tip.header.id, max(stop - record.PAGE, 0), stop, scope=tip.header.scope
        )
        if any(e.type in ("turn/start", "user/message") and e.data.get("request_id") == request_id for e in events):
            return True
    return False
