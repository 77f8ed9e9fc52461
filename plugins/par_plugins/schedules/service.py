"""The `ScheduleService`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    AnyScope,
    Caller,
    CallerAccess,
    Context,
    ListSessions,
    ParError,
    Schedule,
    ScheduledRun,
    ScheduleRecord,
    Workflow,
    WorkflowStep,
    check_name,
    now_ms,
)
from par_host.toolkit import list_records
from par_plugins.schedules import cron
from par_plugins.schedules.store import KIND, Job, Store
from par_plugins.schedules.ticker import Ticker

NAME = r"^[A-Za-z0-9_-]{1,64}$"
MAX_BYTES = 256 * 1024


class Config(BaseModel):
    jobs: dict[Annotated[str, Field(pattern=NAME)], Annotated[Schedule, AfterValidator(cron.checked)]] = Field(
        default_factory=dict, description="By name. They run in the default scope."
    )
    max_jobs: int = Field(
        default=20, ge=0, description="A tenant of the server can add jobs until its scope has these."
    )
    min_interval: float = Field(default=300, ge=0, description="The least seconds between the ticks of a tenant's job.")


class Schedules:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config, self._store = ctx, config, Store(ctx.sessions)
        self.ticker = Ticker(ctx, self._store, self._permit, self.check)

    async def set(
        self, name: str, schedule: Schedule, *, scope: str = DEFAULT_SCOPE, caller: Caller | None = None
    ) -> ScheduleRecord:
        self._check_name(name, scope, caller)
        try:
            if not isinstance(schedule, Schedule) or len(schedule.model_dump_json().encode()) > MAX_BYTES:
                raise ValueError(f"A job must be a `Schedule` of at most {MAX_BYTES:,} bytes")
            cron.checked(schedule)
        except ValueError as error:
            raise ParError(f"{error}.", code="invalid_schedule", remedy="Correct it.") from None
        tenant = caller if caller and caller.scope is not ALL_SCOPES else None
        if caller:
            await self._may_run(caller, schedule)
        if tenant and cron.shortest_gap(schedule) < (least := self._config.min_interval):
            raise _denied(f"A job's ticks must be {least:g} seconds apart.", "schedule_too_frequent", "min_interval")
        for fault in await self.check(schedule):
            raise fault
        # A workflow's inputs stay, since what its steps need of them may change before a tick.
        if schedule.agent and (mask := getattr(self._ctx.workflows, "mask_prompt", None)):
            schedule = schedule.model_copy(update={"input": await mask(schedule.agent, schedule.input, scope)})
        async with self._store.lock("*", scope), self._store.lock(name, scope):
            old = await self._store.get(name, scope)
            if old and not await self._sees(caller, old):
                raise _locked(name)
            if tenant and not old and len(await self._stored(scope)) >= (most := self._config.max_jobs):
                raise _denied(f"A scope can have {most} jobs.", "too_many_schedules", "max_jobs")
            job = old.model_copy() if old else Job(name=name, schedule=schedule, since=now_ms())
            job.since = job.since if job.same_times(schedule) and not job.composed else now_ms()
            job.schedule, job.composed, job.cancelled = schedule, False, False
            job.caller = {"name": tenant.name, "staff": tenant.staff} if tenant else None
            job.submits = False  # The state before it still does.
            await self._store.put(job, scope, cron.next_tick(schedule, max(job.since, job.through)))
        return await self._record(job, scope, caller)

    async def remove(self, name: str, *, scope: str = DEFAULT_SCOPE, caller: Caller | None = None) -> bool:
        self._check_name(name, scope, caller)
        async with self._store.lock(name, scope):
            if not ((job := await self._store.get(name, scope)) and await self._sees(caller, job)):
                return False
            await self._store.delete(job, scope)
        if await self.ticker.last_task(job, scope):
            await self._ctx.tasks.cancel(job.task_id, scope=scope)
        return True

    async def list(self, *, scope: AnyScope = DEFAULT_SCOPE, caller: Caller | None = None) -> Sequence[ScheduleRecord]:
        _check_scope(scope, caller)
        jobs = await self._stored(scope)
        for name, schedule in self._config.jobs.items() if scope in (ALL_SCOPES, DEFAULT_SCOPE) else ():
            job = jobs.setdefault((DEFAULT_SCOPE, name), Job(name=name, schedule=schedule, since=now_ms()))
            job.since = job.since if job.same_times(schedule) else now_ms()
            job.schedule, job.composed = schedule, True
        seen = [key for key in sorted(jobs) if await self._sees(caller, jobs[key])]
        return [await self._record(jobs[key], key[0], caller) for key in seen]

    async def check(self, schedule: Schedule) -> Sequence[ParError]:
        try:
            if schedule.agent is not None:
                self._ctx.agents.get(schedule.agent)
                return ()
            name = self._ctx.workflows.get(str(schedule.workflow)).name
            step = WorkflowStep(id="job", workflow=name, inputs=dict.fromkeys(schedule.inputs, ""))
            return await self._ctx.workflows.check(Workflow(name=f"schedule-{name}"[:64], steps=[step]))
        except ParError as error:
            return [error]

    async def _stored(self, scope: AnyScope) -> dict[tuple[str, str], Job]:
        async def read(id: str, scope: str) -> tuple[str, Job] | None:
            return (scope, job) if (job := await self._store.read(id, scope)) else None

        request = ListSessions(scope=scope, kind=KIND, limit=1000)
        found = await list_records(self._ctx, "schedule", request, read, every_page=True)
        return {(scope, job.name): job for scope, job in sorted(found, key=lambda each: each[1].number)}

    async def _record(self, job: Job, scope: str, caller: Caller | None) -> ScheduleRecord:
        last = None
        if job.tick and (task := await self.ticker.last_task(job, scope)):
            last = ScheduledRun(job.tick, task.id, task.status, task.output, task.error, task.approvals)
        elif job.tick and (job.error or job.submits):
            last = ScheduledRun(job.tick, job.task_id, "failed" if job.error else "pending", error=job.error)
        if last and last.error and caller and not caller.staff:
            error = ParError(last.error["message"], category=last.error["category"], code=last.error["code"])
            shown = self._access(caller).shown_error(error, from_log=True)
            last = replace(last, error={"category": shown.category, "code": shown.code, "message": shown.message})
        goes_on = job.name in self._config.jobs if job.composed else not job.cancelled
        next_run = cron.next_tick(job.schedule, max(job.since, job.through)) if goes_on else None
        return ScheduleRecord(job.name, scope, job.schedule, job.composed, next_run, last, job.skipped)

    def _check_name(self, name: str, scope: str, caller: Caller | None) -> None:
        _check_scope(check_name("scope", scope), caller)
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            remedy = "Use up to 64 letters, digits, `_` and `-`."
            raise ParError(f"A job cannot have the name {repr(name)[:80]}.", code="invalid_schedule", remedy=remedy)
        if scope == DEFAULT_SCOPE and name in self._config.jobs:
            raise _locked(name)

    def _access(self, caller: Caller) -> CallerAccess:
        if (server := self._ctx.get("server")) is None:
            raise ParError("Only the server knows what a caller may do.", remedy="Mount [plugins.server].")
        access: CallerAccess = server.access(caller)
        return access

    async def _may_run(self, caller: Caller, schedule: Schedule) -> None:
        if schedule.agent is not None:
            await self._access(caller).chat(schedule.agent, None)
        else:
            await self._access(caller).run_workflow(str(schedule.workflow), None, schedule.inputs)

    async def _permit(self, job: Job, scope: str) -> None:
        """What was exposed when the job was set may be hidden by now."""
        if job.caller and self._ctx.get("server"):
            await self._may_run(Caller(job.caller["name"], scope, staff=job.caller["staff"]), job.schedule)

    async def _sees(self, caller: Caller | None, job: Job) -> bool:
        """A user sees what users have set, and what the application has set and a user could have."""
        if caller is None or caller.staff or (job.caller and not job.caller["staff"]):
            return True
        try:
            await self._may_run(caller, job.schedule)
        except ParError:
            return False
        return not job.composed


def _check_scope(scope: AnyScope, caller: Caller | None) -> None:
    if caller and caller.scope not in (ALL_SCOPES, scope):
        cause, remedy = "This caller cannot reach that scope.", "Pass the caller's own."
        raise ParError(cause, category="permission_denied", code="scope_not_allowed", remedy=remedy)


def _denied(cause: str, code: str, key: str) -> ParError:
    remedy = f"Ask for less, or change `{key}` in [plugins.schedules]."
    return ParError(cause, category="permission_denied", code=code, remedy=remedy)


def _locked(name: str) -> ParError:
    cause, remedy = (
        f"The job {name!r} is the application's own.",
        "Choose another name, or change it where it was made.",
    )
    return ParError(cause, category="permission_denied", code="schedule_locked", remedy=remedy)
