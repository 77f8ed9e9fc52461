"""Taking a workflow run as far as it can go under its lease: to its end, or to a wait."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from par_host import (
    ActiveRun,
    Context,
    LogicalSession,
    ParError,
    SessionTip,
    StepState,
    Work,
    WorkflowEnded,
    WorkflowStarted,
    now_ms,
)
from par_host.toolkit import observe
from par_host.toolkit.json_data import with_decimals
from par_host.toolkit.wire_json import as_logged
from par_providers.workflows import checking
from par_providers.workflows.engine import Engine
from par_providers.workflows.executor import StepExecutor
from par_providers.workflows.interpreter import Frame, Interpreter
from par_providers.workflows.outcomes import Failed, StepSuspended, facts
from par_providers.workflows.report import Report
from par_providers.workflows.run_log import KIND, UNSTORED_START, RunLog, RunLogs
from par_providers.workflows.step_log import append_end
from par_providers.workflows.steps import Steps

_CANCELLED = {"status": "cancelled"}


@dataclass
class RunRequest:
    start: Mapping[str, Any] | None = None
    """What to begin the run with, if it does not exist."""
    by_parent: bool = False
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    """This is set once the run is durable, and this host has it."""


class WorkflowHandler:
    def __init__(self, ctx: Context, engine: Engine, executor: StepExecutor) -> None:
        self._ctx, self._engine, self._executor = ctx, engine, executor
        self.logs = RunLogs(ctx)

    async def advance(self, run: ActiveRun) -> RunLog:
        ctx, session, request = self._ctx, run.session, run.args or RunRequest()
        header = session.header
        if session.seq == 0 and request.start and header.kind == KIND:
            first = session.append("workflow/start", request.start, status="running", wake_at=run.wake_at)
            log = RunLog.of(header, [first])
        else:
            log = await self.logs.held(session)
            if request.start:
                check_repeat(log, request.start)
            if log.has_ended and not (request.start and log.never_began):
                return log
            if log.closing:
                await self._end(session, log, log.closing)
                return log
            checking.raise_any(checking.name_faults(log.workflows, ctx))  # A host that lacks one leaves the run be.
            log.latest = session.append("workflow/resume", {}, status="running", wake_at=run.wake_at)
        await run.begin()
        request.begun.set()
        named = {"workflow": log.start["workflow"], "run_id": header.id, "session_id": header.id, "scope": header.scope}
        if ctx.events.wants(WorkflowStarted):
            ctx.events.publish(WorkflowStarted(**named))
        since = time.perf_counter()
        try:
            with await observe(ctx, work := Work("workflow", log.start["workflow"], header)):
                await self._advance(run, log)
                await ctx.sessions.flush(session)
                self.logs.keep(log)
                work.status, work.code = log.status, log.latest.data.get("error", {}).get("code")
        finally:
            if ctx.events.wants(WorkflowEnded):
                ctx.events.publish(WorkflowEnded(**named, status=log.status, seconds=time.perf_counter() - since))
        if not request.by_parent:
            await self._wake_owner(session)
        return log

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        if not (log := await self.logs.held(run.session)).has_ended:
            failure = {"status": "failed", "error": facts("", reason)}
            await self._end(run.session, log, _CANCELLED if reason.code == "cancelled" else failure)

    async def _end(self, session: LogicalSession, log: RunLog, end: dict[str, Any]) -> None:
        since = time.perf_counter()
        await self._close(session, log, end)
        await self._ctx.sessions.flush(session)
        self.logs.keep(log)
        named = {"workflow": log.start["workflow"], "run_id": session.id, "session_id": session.id}
        seconds = time.perf_counter() - since
        self._ctx.events.publish(WorkflowEnded(**named, scope=log.header.scope, status=log.status, seconds=seconds))
        await self._wake_owner(session)

    async def check(self, tip: SessionTip) -> list[ParError]:
        """A run keeps its definitions, so it needs only what their steps name."""
        if (log := await self.logs.read(tip.header.id, tip.header.scope)).has_ended:
            return []
        await self.look(log)  # It raises if the log of a step is damaged.
        return checking.name_faults(log.workflows, self._ctx)

    async def look(self, log: RunLog) -> list[StepState]:
        with suppress(Failed, StepSuspended):
            await self._walk(log, Frame("look", (), report=(report := Report())))
        if log.has_ended:
            report.close(log.latest.time)
        return report.states

    async def _advance(self, run: ActiveRun, log: RunLog) -> None:
        ctx, session = self._ctx, run.session
        try:
            output = await self._walk(log, Frame("run", (lambda: ctx.stopping,)))
            log.latest = append_end(session, "workflow/end", "", "completed", {"output": output})
        except Failed as failed:
            log.latest = append_end(session, "workflow/end", "", "failed", {"error": failed.error})
        except StepSuspended as suspended:
            if not ctx.stopping:  # Otherwise a step may have been held back, and the run stays due.
                log.append_wait(session, suspended, run.wake_at and suspended.deadline)
        except asyncio.CancelledError:
            if run.suspended:
                raise
            await self._close(session, log, _CANCELLED)

    async def _close(self, session: LogicalSession, log: RunLog, end: dict[str, Any]) -> None:
        """The end is announced first, since a run of which some steps are cancelled can never go on."""
        if log.closing or end.get("error", {}).get("code") not in UNSTORED_START:
            log.closing = log.closing or session.append("workflow/closing", end, wake_at=now_ms()).data
            await self._ctx.sessions.flush(session)
        with suppress(Failed, StepSuspended):
            await self._walk(log, Frame("close", ()))
        end = log.closing or end
        log.latest = append_end(session, "workflow/end", "", end["status"], end)

    async def _wake_owner(self, session: LogicalSession) -> None:
        """A task that waits has not seen what came of its run."""
        if parent := session.header.parent:
            with suppress(ParError):
                if (await self._ctx.sessions.tip(parent, scope=session.header.scope)).status != "running":
                    await self._ctx.runs.wake(parent, scope=session.header.scope)

    async def _walk(self, log: RunLog, frame: Frame) -> Any:
        steps = Steps(self._ctx, self._engine, self._executor, log.header, log.start["workflow"])
        idle = await log.idle_approvals(self._ctx) if log.unfinished and frame.mode == "run" else {}
        interpreter = Interpreter(log.workflows, steps, log.unfinished, idle.keys())
        inputs = with_decimals(log.start["inputs"], log.start.get("decimals", ()))
        return await interpreter.walk(log.start["workflow"], inputs, frame)


def digest(run_id: str, start: Mapping[str, Any]) -> str:
    """Of the inputs as they were given. A start keeps it if they were masked, so it is too short to give them away."""
    given = start.get("digest")
    return given or sha256(json.dumps(as_logged([run_id, start["inputs"]]), sort_keys=True).encode()).hexdigest()[:4]


def check_repeat(log: RunLog, start: Mapping[str, Any]) -> None:
    if "digest" in log.start or "digest" in start:
        is_same = digest(log.header.id, log.start) == digest(log.header.id, start)
    else:
        is_same = log.start["inputs"] == as_logged(start["inputs"])
    if not is_same or log.start["workflow"] != start["workflow"]:
        cause = f"The run id {log.header.id!r} was used with other inputs, or another workflow."
        raise ParError(cause, code="request_conflict", remedy="Give each run an id of its own.")
