"""Performing an agent, tool or approval step under its session's lease. Doing so twice repeats nothing."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from par_host import (
    Approval,
    ApprovalPolicy,
    Context,
    LogicalSession,
    ParError,
    RunContext,
    ToolRequest,
    ToolResult,
    Work,
    now_ms,
)
from par_host.toolkit import observe
from par_host.toolkit.json_data import NotData, as_data, with_decimals
from par_providers.workflows.outcomes import REFUSALS, Failed, StepSuspended, facts
from par_providers.workflows.places import standing_aside
from par_providers.workflows.step_log import StepLog, conversation_id

_HOST_TROUBLE = ("host_stopping", "host_not_running", "session_busy", "lease_lost", "seq_conflict", "storage_failure")


class StepExecutor:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.deps: dict[str, Callable[[RunContext], Any]] = {}

    async def perform(self, session: LogicalSession, log: StepLog) -> None:
        """Until the step has ended or waits. Raises a `ParError` if this host cannot do it."""
        work = Work("workflow_step", log.start["workflow"], session.header, log.start["path"])
        with await observe(self._ctx, work):
            await self._perform(session, log)
            work.status, work.code = log.status, (log.end or {}).get("error", {}).get("code")

    async def _perform(self, session: LogicalSession, log: StepLog) -> None:
        start = log.start
        run = RunContext(session, scope=session.header.scope, resumed=session.seq > 1)
        if start["kind"] != "approval" and (factory := self.deps.get(start["workflow"])):
            run.deps = await made if inspect.isawaitable(made := factory(run)) else made
        while log.end is None:
            if log.retry_at:
                with standing_aside():
                    await asyncio.sleep((log.retry_at - now_ms()) / 1000)
            try:
                log.finish(session, "completed", output=await self._attempt(run, log))
            except StepSuspended as unfinished:
                if (wait := unfinished.to_json()) != log.wait or session.status != "waiting":
                    log.apply(session.append("step/wait", wait, status="waiting"))
                return
            except Failed as failed:
                if log.failures < start["retries"] and await self._may_repeat(session, failed.error["code"]):
                    at = now_ms() + round(min(start["retry_delay"] * 2**log.failures, 60) * 1000)
                    log.apply(session.append("step/retry", {"error": failed.error, "at": at}, status="running"))
                    run.resumed = True
                else:
                    log.finish(session, "failed", error=failed.error)

    async def abandon(self, session: LogicalSession, log: StepLog, failure: ParError | None = None) -> None:
        """End a step that will never finish, so that nobody is left deciding on it."""
        ctx, scope = self._ctx, session.header.scope
        if ctx.approvals:
            await ctx.approvals.withdraw(_call_id(session), scope=scope)
        if log.start["kind"] in ("agent", "tool"):  # a tool may be an agent, whose session is named after the call
            turn = conversation_id(session.id if log.start["kind"] == "agent" else _call_id(session))
            try:
                await ctx.agents.cancel(turn, scope=scope)
            except ParError as error:
                if error.code in _HOST_TROUBLE:  # Otherwise it has not begun.
                    raise
        await ctx.runs.cancel_children(session)
        if failure:
            log.finish(session, "failed", error=facts(log.start["path"], failure))
        else:
            log.finish(session, "cancelled")

    async def _attempt(self, run: RunContext, log: StepLog) -> Any:
        start = log.start
        if start["kind"] == "approval":
            return await self._ask_person(run, start)
        work = self._call_tool(run, log) if start["kind"] == "tool" else self._ask_agent(run, start)
        try:
            async with asyncio.timeout(start["timeout"]):
                return await work
        except TimeoutError:
            error = ParError(f"It did not finish within {start['timeout']:g} seconds.", category="timeout")
            raise Failed(facts(start["path"], error)) from None

    async def _call_tool(self, run: RunContext, log: StepLog) -> Any:
        start, session, tools = log.start, run.session, self._ctx.tools
        assert session
        if logged := log.result:
            marks = {key: logged[key] for key in ("is_json", "is_none", "decimals") if key in logged}
            result = ToolResult(logged["content"], logged["is_error"], logged["code"], **marks)
        elif log.called and not self._is_idempotent(log.called):
            raise StepSuspended(unresolved=[start["path"]])
        else:
            tools.list([start["name"]])  # a host that lacks the tool leaves the step to one that has it
            result = await tools.call(start["name"], start["input"], run=run, call_id=_call_id(session))
            if result.waiting_for:
                raise _waiting_for(result.waiting_for)
        value: Any = result.content
        if result.is_error and (code := result.code):
            error = ParError(value, category="timeout" if code == "timeout" else "external_failure", code=code)
            raise Failed(facts(start["path"], error))
        if result.is_json:
            with suppress(ValueError):  # a hook may have rewritten it
                value = from_json(value, allow_inf_nan=False)
        return None if result.is_none and value == "" else with_decimals(value, result.decimals)

    async def _ask_agent(self, run: RunContext, start: Mapping[str, Any]) -> Any:
        """The same request each time, so that a retry or a resume continues the turn and repeats none of its tools."""
        assert run.session
        agents = self._ctx.agents
        agents.get(start["name"])
        try:
            result = await agents.invoke(
                start["name"],
                start["input"],
                output_type=start["output_schema"],
                session_id=conversation_id(run.session.id),
                request_id=run.session.id,
                scope=run.scope,
                deps=run.deps,
                parent=run,
            )
        except ParError as error:
            if error.code in (*_HOST_TROUBLE, "deps_required", "unknown_tool"):
                raise
            raise Failed(facts(start["path"], error)) from None
        if result.status == "waiting":
            raise _waiting_for(result.approvals)
        if (
            result.output is None
            and start["output_schema"] is None
            and agents.get(result.agent or start["name"]).output_type is None
        ):
            return result.text
        try:
            return as_data(result.output)
        except NotData as error:
            cause = f"JSON cannot carry the agent's output: {error}."
            raise Failed(facts(start["path"], ParError(cause, code="invalid_result"))) from None

    async def _ask_person(self, run: RunContext, start: Mapping[str, Any]) -> Any:
        assert run.session
        call = ToolRequest(_call_id(run.session), f"{start['workflow']}/{start['path']}", {}, run)
        policy = ApprovalPolicy(start["roles"], start["timeout"], start["input"], start.get("confirmation", False))
        approval = await self._ctx.approvals.review(call, policy)
        assert approval
        if approval.status == "pending":
            raise _waiting_for([approval])
        if approval.status == "approved":
            return {"approved": True, "by": approval.by, "reason": approval.reason}
        cause = {"rejected": f"{approval.by} rejected it. {approval.reason}", "expired": "Nobody decided in time."}
        message = cause.get(approval.status, "The request was withdrawn.").strip()
        error = ParError(message, category="permission_denied", code=f"approval_{approval.status}")
        raise Failed(facts(start["path"], error))

    async def _may_repeat(self, session: LogicalSession, code: str) -> bool:
        """Not after a person's no, nor if a tool that is not idempotent began: failing, it may have had its effect."""
        if code in (*REFUSALS, "cancelled"):
            return False
        log = StepLog.of(await session.snapshot_events())
        return not log.called or self._is_idempotent(log.called)

    def _is_idempotent(self, tool: str) -> bool:
        return self._ctx.tools.list([tool])[0].idempotent


def _call_id(session: LogicalSession) -> str:
    return f"call_{session.id}"


def _waiting_for(approvals: Sequence[Approval]) -> StepSuspended:
    return StepSuspended.of_all(StepSuspended([approval.id], deadline=approval.expires_at) for approval in approvals)
