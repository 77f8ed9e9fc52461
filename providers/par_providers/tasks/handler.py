"""Taking a task from status to status, under its lease."""

from typing import Any

from par_host import (
    TASK_TRANSITIONS,
    ActiveRun,
    Context,
    LogicalSession,
    ParError,
    SessionHeader,
    SessionTip,
    TaskChanged,
    TaskStatus,
    WorkflowRun,
    now_ms,
)
from par_providers.tasks import dependencies, reports, work
from par_providers.tasks.log import TaskLog

_UNFIT_INPUTS = ("invalid_inputs", "event_too_large", "masking_failed")


class TaskHandler:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._sessions = ctx, ctx.sessions

    async def priority(self, header: SessionHeader) -> int:
        events = await self._sessions.read(header.id, 0, 1, scope=header.scope)
        priority: int = events[0].data.get("task", {}).get("priority", 5) if events else 5
        return priority - 5

    async def advance(self, run: ActiveRun) -> None:
        if await self._settle(run.session, log := await TaskLog.held(run.session)):
            await self._run(run, log)

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        session = run.session
        if (log := await TaskLog.held(session)).has_ended:
            return
        if await self._find_run(log):
            if session.wake_at is None:  # A crash from here on leaves the task due, and it then ends as its run has.
                session.append("task/cancelling", {}, wake_at=now_ms())
                await self._sessions.flush(session)
            await work.workflows_of(self._ctx).cancel(log.run_id, scope=log.header.scope)
        if reason.code != "cancelled":
            has_begun = "failed" in TASK_TRANSITIONS[log.status]
            await self._end(session, log, "failed" if has_begun else "cancelled", error=_facts(reason))
        elif not await self._adopt_end(session, log):
            await self._end(session, log, "cancelled")

    async def check(self, tip: SessionTip) -> None:
        """Once its run has begun, that is checked in its place."""
        log = await TaskLog.read(self._sessions, tip.header.id, tip.header.scope)
        if not (log.has_ended or await self._find_run(log)):
            await work.check(work.workflows_of(self._ctx), log.task)

    async def admit(self, session: LogicalSession, log: TaskLog) -> None:
        """Store a new task. One that waits for no other is scheduled by the same commit."""
        if not log.dependencies:
            log.move(session, "scheduled", max(log.start_at, now_ms()))
        await self._sessions.flush(session)
        self._announce(log, None, "pending")
        if log.dependencies:
            await self._settle(session, log)
        else:
            self._announce(log, "pending", "scheduled")

    async def _settle(self, session: LogicalSession, log: TaskLog) -> bool:
        """Do all that is due and is not the work itself. Gives whether that is due."""
        if log.has_ended:
            await self._release(session, log)
            if session.wake_at is not None:
                await reports.deliver(self._ctx, log)
                session.append("worker/done", {}, status=log.status)
        elif log.status == "pending":
            if met := await dependencies.are_met(self._sessions, session, log):
                await self._move(session, log, "scheduled", max(log.start_at, now_ms()))
            elif met is False:
                cause = f"Its dependencies can no longer meet {log.task.dependency_mode}."
                error = {"category": "cancelled", "code": "dependency_failed", "message": cause}
                await self._end(session, log, "cancelled", error=error)
        elif log.start_at > now_ms():  # It was woken before its time.
            session.append("worker/postponed", {}, wake_at=log.start_at)
        return not log.has_ended and log.status != "pending" and log.start_at <= now_ms()

    async def _run(self, active: ActiveRun, log: TaskLog) -> None:
        """Until it has ended or waits. Meanwhile it stays due."""
        session, workflows = active.session, work.workflows_of(self._ctx)
        if not (begun := await self._find_run(log)):
            await work.check(workflows, log.task)  # a host that lacks a name leaves the task to one that has it
        if log.status != "running":
            await self._move(session, log, "running", active.wake_at)
            await active.begin()
        # A run keeps its definition, whatever has become of today's.
        plan = (begun.workflow, log.task.inputs) if begun and log.task.workflow else work.plan(workflows, log.task)
        try:
            run = await workflows.run(*plan, run_id=log.run_id, parent=log.header)
        except ParError as error:
            if error.code in _UNFIT_INPUTS and not await self._find_run(log):
                await self._end(session, log, "failed", error=_facts(error))
            elif not await self._adopt_end(session, log):
                raise
            return
        if run.status == "waiting":
            waits = {"approvals": [approval.id for approval in run.approvals], "unresolved": list(run.unresolved)}
            await self._move(session, log, "suspended" if run.unresolved else "waiting_input", run.deadline, **waits)
            # Whoever ended the run just now found this task still running, and so did not wake it.
            if (await self._sessions.tip(log.run_id, scope=log.header.scope)).status != "waiting":
                await self._adopt_end(session, log)
        else:
            await self._end(session, log, "completed", output=run.output)

    def _announce(self, log: TaskLog, before: TaskStatus | None, status: TaskStatus) -> None:
        if self._ctx.events.wants(TaskChanged):
            named: dict[str, Any] = {
                "session_id": log.header.id,
                "scope": log.header.scope,
                "run_id": log.record.run_id,
            }
            self._ctx.events.publish(TaskChanged(**named, previous=before, status=status))

    async def _find_run(self, log: TaskLog) -> WorkflowRun | None:
        if log.record.run_id and await dependencies.find(self._sessions, log.run_id, log.header.scope):
            return await work.workflows_of(self._ctx).status(log.run_id, scope=log.header.scope)
        return None

    async def _adopt_end(self, session: LogicalSession, log: TaskLog) -> bool:
        """End the task as its run has, if it has."""
        run = await self._find_run(log)
        if run is None or run.status == "running" or run.status == "waiting":
            return False
        # The run's end is stored first, since nothing would end the run after a crash between the two.
        if held := self._sessions.get(log.run_id, scope=log.header.scope):
            await self._sessions.flush(held)
        elif (await self._sessions.tip(log.run_id, scope=log.header.scope)).status == "running":
            return False
        await self._end(session, log, run.status, output=run.output, error=run.error)
        return True

    async def _end(self, session: LogicalSession, log: TaskLog, status: TaskStatus, **facts: Any) -> None:
        try:
            await self._move(session, log, status, now_ms(), **facts)
        except ParError as error:
            if error.code != "event_too_large":
                raise
            await self._move(session, log, "failed", now_ms(), error=_facts(error))
        await self._release(session, log)

    async def _release(self, session: LogicalSession, log: TaskLog) -> None:
        """An ended task stays due until its dependants know. Its report is left to a claim: a cancel begins no turn."""
        if session.wake_at is not None:
            await dependencies.release(self._ctx, log.header)
            if not log.ticket:
                session.append("worker/done", {}, status=log.status)

    async def _move(
        self, session: LogicalSession, log: TaskLog, status: TaskStatus, wake_at: int | None, **facts: Any
    ) -> None:
        before = log.status
        log.move(session, status, wake_at, **facts)
        await self._sessions.flush(session)
        self._announce(log, before, status)


def _facts(error: ParError) -> dict[str, str]:
    return {"category": error.category, "code": error.code, "message": error.message}
