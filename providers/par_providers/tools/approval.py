"""Asking for a call's approval, and waking the run that waits for one."""

import inspect
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from par_host import (
    ActiveRun,
    Approval,
    ApprovalPolicy,
    Context,
    ParError,
    RunContext,
    ToolRequest,
    ToolResult,
)
from par_providers.tools.revision import Revision, differing
from par_providers.tools.tool import Tool
from par_providers.tools.values import as_result, failure, parse

_REFUSALS = ("approval_required", "approval_mismatch", "event_too_large")


class ApprovalCheck:
    """Whether one call may run, and with which arguments."""

    def __init__(self, ctx: Context, run: RunContext, call_id: str, by_model: bool) -> None:
        self._ctx, self._approvals, self._run, self._id, self._by_model = ctx, ctx.approvals, run, call_id, by_model
        self.id: str | None = None
        """Of the call's approval, once it has one."""
        self.may_be_pending = run.resumed
        """Whether the call may have an approval that is pending."""
        self.refusal: ToolResult | None = None
        """Once there is one, it answers every further attempt."""
        self.revision: Revision | None = None
        """If the decider changed the arguments."""
        self.passes_again = False
        """Whether the call waits only for another pass through the hooks."""
        self._granted: dict[str, Any] | None = None

    async def review(self, tool: Tool, arguments: dict[str, Any]) -> dict[str, Any] | ToolResult:
        """The arguments to run with, or the result in place of a run. Raises if the approval cannot be stored."""
        if self.refusal:
            return self.refusal
        if self.revision:
            arguments = arguments | self.revision.shown
        try:
            policy = await self._policy(tool, arguments)
        except Exception as error:
            cause = failure(error, "The approval function").content.rstrip(".")
            return ToolResult(f"{cause}. The tool was not started.", True, "approval_failed")
        if self._approvals is None:
            text = "The tool needs approval, and the approvals service is disabled. It was not started."
            return ToolResult(text, True, "approval_required") if policy else arguments
        if self.id:  # A retry with changed arguments still needs approval.
            policy = policy or ApprovalPolicy()
        was_pending, self.may_be_pending = self.may_be_pending, True
        try:
            approval = await self._approvals.review(self._request(tool, arguments), policy)
        except ParError as error:
            if error.code not in _REFUSALS:
                raise
            self.may_be_pending = was_pending and error.code != "approval_mismatch"
            return failure(error)
        self.may_be_pending = approval is not None and approval.status == "pending"
        if approval is None:
            return arguments
        self.id = approval.id
        if approval.status == "approved":
            return await self._approved(approval, arguments)
        if approval.status == "pending":
            return ToolResult("The call waits for approval.", waiting_for=(approval,))
        self.refusal = _refusal(approval)
        return self.refusal

    async def _approved(self, approval: Approval, arguments: dict[str, Any]) -> dict[str, Any] | ToolResult:
        """Changed arguments are granted only when they arrive here, past the hooks, the schema and the policy."""
        if self._granted is None and not self.passes_again:
            if self.revision:
                self.revision.take(arguments)
                self._granted = self.revision.granted
            elif changed := await self._changed(approval, arguments):
                self.revision = Revision(arguments, dict(approval.arguments), changed)
            else:
                self._granted = dict(approval.arguments)
        if self._granted is not None:
            return self._granted
        if self.revision and (names := ", ".join(self.revision.refused)):
            text = f"A hook undoes the decider's change of {names}, or converts it each time. The tool was not started."
            self.refusal = as_result(ToolResult(text, True, "approval_mismatch"))
            return self.refusal
        self.passes_again = True
        return ToolResult("The call is made again with changed arguments.", waiting_for=(approval,))

    async def _changed(self, approval: Approval, arguments: dict[str, Any]) -> list[str]:
        """What the decider changed. The request is read, since a hook may give other arguments now than it did then."""
        if not (changed := differing(approval.arguments, arguments)):
            return []
        try:
            events = await self._ctx.sessions.read(approval.id, 0, 1, scope=approval.scope)
        except ParError as error:
            if error.code != "session_not_found":  # Another service may keep its approvals elsewhere.
                raise
            events = ()
        asked = [event.data["arguments"] for event in events if event.type == "approval/requested"]
        return differing(approval.arguments, asked[0]) if asked else changed

    async def withdraw(self) -> None:
        """The call has ended, so nobody should be left deciding on it. A failure must not cost the call its result."""
        if self._approvals and (session := self._run.session):
            with suppress(ParError):
                await self._approvals.withdraw(self._id, scope=session.header.scope)

    def _request(self, tool: Tool, arguments: dict[str, Any]) -> ToolRequest:
        return ToolRequest(self._id, tool.spec.name, arguments, self._run, self._by_model)

    async def _policy(self, tool: Tool, arguments: dict[str, Any]) -> ApprovalPolicy | None:
        answer: object = tool.approval
        if callable(answer):
            # The function sees what the tool would: 500 for "500", and a default for what was left out.
            defaults = {name: p.default for name, p in tool.signature.parameters.items() if p.default is not p.empty}
            checked = defaults | tool.schema.keywords(parse(arguments), to_json(arguments))
            answer = answer(self._request(tool, checked))
            answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, bool):
            return ApprovalPolicy() if answer else None
        if isinstance(answer, ApprovalPolicy):
            return answer
        raise ParError(f"The approval function returned {type(answer).__name__}, not a bool or an ApprovalPolicy.")


class DueApprovals:
    """An approval falls due when it is decided with `resume`, expires or needs a reminder. Its run is woken."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    async def advance(self, run: ActiveRun) -> None:
        session, deadline = run.session, None
        try:
            approval = await self._ctx.approvals.get(session.id, scope=session.header.scope)
            deadline = approval.expires_at if approval.status == "pending" else None
            await self._ctx.runs.wake(approval.session_id, scope=approval.scope)
        except ParError as error:
            if error.code not in ("session_not_found", "approval_not_found"):
                raise
        session.append("worker/done", {}, status=session.status or "completed", wake_at=deadline)

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        raise ParError("An approval cannot be cancelled by itself.", remedy="Reject it, or cancel the run that asked.")


def _refusal(approval: Approval) -> ToolResult:
    if approval.status == "rejected":
        reason = f" Reason: {approval.reason}" if approval.reason else ""
        text = f"The call was rejected, and the tool was not started.{reason}"
    elif approval.status == "expired":
        text = "Nobody decided on the call before its approval expired. The tool was not started."
    else:
        text = "The request for approval was withdrawn. The tool was not started."
    return as_result(ToolResult(text, True, f"approval_{approval.status}"))
