"""Ending a turn from outside: for new input, or by `cancel` from any process."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress

from par_host import ALL_SCOPES, AnyScope, LogicalSession, ParError, ToolCall
from par_providers.react import journal
from par_providers.react.shared import Call, Shared


def child_id(call_id: str) -> str:
    """The session of the sub-agent that serves a call."""
    return f"s_{call_id}"


def _control_id(session_id: str) -> str:
    return f"control_{hashlib.sha256(session_id.encode()).hexdigest()[:24]}"


async def make_way(shared: Shared, session: LogicalSession) -> None:
    """New input ends a turn that was cut off. None of its tools run: the model hears how each was left."""
    status = session.turn.status if session.turn else None
    if status == "waiting":
        raise ParError(
            f"The session {session.id!r} is waiting for a decision.",
            code="session_waiting",
            remedy="Decide and resume it, or cancel it, before you send more.",
        )
    if status == "running":
        await release(shared, session, session.surface.pending)
        journal.end_turn(session, "interrupted")
    session.repair()


async def release(shared: Shared, session: LogicalSession, calls: Sequence[ToolCall]) -> None:
    """These calls will never finish, so nobody should be asked about them, and no sub-agent should wait."""
    for call in calls:
        if shared.ctx.approvals:
            await shared.ctx.approvals.withdraw(call.id, scope=session.header.scope)
        if (agent := shared.agents.get(call.name)) and agent.as_tool:
            with suppress(ParError):  # it may not have begun
                await cancel(shared, child_id(call.id), session.header.scope)


async def cancel(shared: Shared, session_id: str, scope: AnyScope) -> bool:
    sessions = shared.ctx.sessions
    tip = await sessions.tip(session_id, scope=scope)
    if local := shared.holders.get(session_id):
        local.cancel()
        await asyncio.wait([local.task])
        if local.task.cancelled():
            return True
        tip = await sessions.tip(session_id, scope=scope)  # it had just ended, or begun to wait
    if tip.header.kind != "conversation" or (tip.status not in ("running", "waiting") and tip.wake_at is None):
        return False
    # Whoever runs the turn holds its session, so the request goes beside it. It spares any later turn.
    async with sessions.exclusive(_control_id(session_id), create=True, kind="control", parent=tip.header) as control:
        control.append("control/cancel", {"before": tip.seq})
    async with sessions.exclusive(session_id, scope=scope) as session:
        turn = session.turn if session.turn and session.turn.start < tip.seq else None
        unfinished = turn is not None and (turn.status in ("running", "waiting") or session.wake_at is not None)
        if turn and unfinished:
            await release(shared, session, session.surface.pending)
            if turn.status == "interrupted":
                session.append("turn/resume", {})
            journal.end_turn(session, "cancelled")
        await _forget(shared, session_id)
        return unfinished or turn is None or turn.status == "cancelled"


async def obey(shared: Shared, call: Call) -> None:
    """Cancel a run of this host if another process has asked for that."""
    with suppress(ParError):  # as a rule, there is no request
        requests = await shared.ctx.sessions.read(_control_id(call.session_id), scope=ALL_SCOPES)
        if any(request.data["before"] > (call.turn_start or 0) for request in requests) and not call.ended:
            call.cancel()
            await _forget(shared, call.session_id)


async def _forget(shared: Shared, session_id: str) -> None:
    with suppress(ParError):  # the other side was first
        await shared.ctx.sessions.delete(_control_id(session_id), scope=ALL_SCOPES)
