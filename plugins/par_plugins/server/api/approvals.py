"""Listing and deciding approvals, and continuing what waited for them."""

import asyncio
from contextlib import suppress
from typing import Any

from pydantic import Field

from par_host import Approval, Context, ParError, SessionHeader
from par_plugins.server.access import caller
from par_plugins.server.api.table import Body, Call, Items, Query, Table
from par_plugins.server.config import Name

table = Table()
_LOOK_AGAIN = 0.2
"""Seconds between looks at a run that has yet to stop for its decision."""


class ApprovalFilter(Query):
    session_id: Name | None = None
    pending: bool = True


class Decision(Body):
    approve: bool
    reason: str | None = Field(default=None, max_length=10_000)
    arguments: dict[str, Any] | None = None
    resume: bool = True


@table.add("GET", "/api/approvals")
async def list_approvals(call: Call, query: ApprovalFilter) -> Items[Approval]:
    """The oldest first. With `pending=false`, the decided ones too."""
    return Items(await call.ctx.approvals.list(scope=call.scope, session_id=query.session_id, pending=query.pending))


@table.add("GET", "/api/approvals/{id}")
async def get_approval(call: Call, id: str) -> Approval:
    """One approval."""
    return await call.ctx.approvals.get(id, scope=call.scope)


@table.add("POST", "/api/approvals/{id}/decide")
async def decide_approval(call: Call, id: str, body: Decision) -> Approval:
    """Decide, with the token's name and roles.

    With `resume`, the turn or workflow run goes on in the background.
    """
    ctx, who = call.ctx, caller(call.request)
    approval = await ctx.approvals.decide(
        id,
        approve=body.approve,
        by=who.name,
        roles=who.roles,
        reason=body.reason or "",
        arguments=body.arguments,
        resume=body.resume,  # so that a worker does it if this process dies first
        scope=who.scope,
    )
    with suppress(ParError):  # the decision stands, and a failure to go on is logged
        if body.resume:
            tip = await ctx.sessions.tip(approval.session_id, scope=approval.scope)
            if tip.status == "waiting":
                await call.background.begin(_go_on(ctx, tip.header), tip.header.id, approval.scope, tip.seq)
            elif tip.status == "running":
                call.background.spawn(_go_on(ctx, tip.header))
    return approval


async def _go_on(ctx: Context, asker: SessionHeader) -> None:
    """A run that is still going may have looked at the approval already, and be about to wait for it."""
    while True:
        try:
            async with ctx.sessions.exclusive(asker.id, scope=asker.scope) as session:
                if session.status not in ("waiting", "running"):  # one that is running, and was free, has crashed
                    return
            break
        except ParError as error:
            if error.code != "session_busy":
                raise
            await asyncio.sleep(_LOOK_AGAIN)
    if asker.kind == "conversation":
        await ctx.agents.resume(asker.id, scope=asker.scope)
    elif ctx.workflows:
        await ctx.workflows.resume(asker.id, scope=asker.scope)
