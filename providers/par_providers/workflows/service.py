"""The `WorkflowService`, the same under either engine."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    AnyScope,
    Context,
    ListSessions,
    ParError,
    RunContext,
    SessionHeader,
    StepState,
    Workflow,
    WorkflowRun,
    check_name,
    new_id,
)
from par_host.toolkit import list_records
from par_host.toolkit.json_data import NotData, as_data, decimals_in
from par_providers.workflows import checking
from par_providers.workflows.engine import Engine
from par_providers.workflows.executor import StepExecutor
from par_providers.workflows.handler import RunRequest, WorkflowHandler, check_repeat, digest
from par_providers.workflows.masking import Masking
from par_providers.workflows.places import stand_aside, standing_aside
from par_providers.workflows.resolving import resolve
from par_providers.workflows.run_log import KIND, RunLog, not_found

Inputs = Mapping[str, Any] | None


class Workflows:
    def __init__(self, ctx: Context, engine: Engine, executor: StepExecutor) -> None:
        self._ctx, self._deps, self.handler = ctx, executor.deps, WorkflowHandler(ctx, engine, executor)
        self._defined: dict[str, Workflow] = {}
        self._owner: Context | None = None
        for workflow in ctx.entries.values():
            self.register(workflow)

    def bind(self, owner: Context) -> "Workflows":
        view = copy(self)
        view._owner = owner
        return view

    def register(self, workflow: Workflow) -> Callable[[], None]:
        if workflow.name in self._defined:
            cause = f"The workflow {workflow.name!r} exists already."
            raise ParError(cause, code="duplicate_workflow", remedy="Rename one.")
        checking.raise_any(checking.definition_faults(workflow))
        return self._keep(self._defined, workflow.name, workflow)

    def register_deps(self, workflow: str, factory: Callable[[RunContext], Any]) -> Callable[[], None]:
        return self._keep(self._deps, workflow, factory)

    def get(self, name: str) -> Workflow:
        if name not in self._defined:
            raise ParError.unknown("workflow", str(name), self._defined, "A [workflows.<name>] table defines one.")
        return self._defined[name]

    async def check(self, workflow: str | Workflow) -> Sequence[ParError]:
        return self._plan(workflow)[1]

    async def run(
        self,
        workflow: str | Workflow,
        inputs: Inputs = None,
        *,
        run_id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
        parent: SessionHeader | None = None,
    ) -> WorkflowRun:
        scope = parent.scope if parent else scope
        run_id, request = await self._first(workflow, inputs, run_id, scope)
        request.by_parent = parent is not None
        return await self._outcome(run_id, scope, self._begin(run_id, scope, request, parent))

    async def start(
        self,
        workflow: str | Workflow,
        inputs: Inputs = None,
        *,
        run_id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> WorkflowRun:
        run_id, request = await self._first(workflow, inputs, run_id, scope)
        task = self._begin(run_id, scope, request)
        if request.start:  # Otherwise it is durable already, and may be in other hands for long.
            begun = asyncio.create_task(request.begun.wait())
            try:
                await asyncio.wait([begun, task], return_when="FIRST_COMPLETED")
            finally:
                begun.cancel()
            if not request.begun.is_set():
                await self._ended(run_id, scope, task)
        task.add_done_callback(partial(_report, run_id))
        run = await (await self.handler.logs.read(run_id, scope)).shown(self._ctx)
        if held := self._ctx.sessions.get(run_id, scope=run.scope):  # A repeat may have seen what is not yet on disk.
            await self._ctx.sessions.flush(held)
        return run

    async def resume(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        scope = (await self.handler.logs.read(run_id, scope)).header.scope
        return await self._outcome(run_id, scope, self._begin(run_id, scope, RunRequest()))

    async def resolve(self, run_id: str, step: str, action: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        log = await self.handler.logs.read(run_id, scope)
        paths = log.wait.get("unresolved", [])
        if log.status == "running":  # after a crash, no host has yet found what was cut off
            states = await self.handler.look(log)
            paths = [it.path for it in states if it.kind == "tool" and it.status in ("running", "unresolved")]
        await resolve(self._ctx, log, paths, step, action)

    async def cancel(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        log = await self.handler.logs.read(run_id, scope)
        return not log.has_ended and await self._ctx.runs.cancel(run_id, scope=log.header.scope)

    async def status(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        return await (await self._asked_after(run_id, scope)).shown(self._ctx)

    async def steps(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[StepState]:
        return await self.handler.look(await self._asked_after(run_id, scope))

    async def runs(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: str | None = None, limit: int = 50
    ) -> Sequence[WorkflowRun]:
        request = ListSessions(scope=scope, kind=KIND, status=status, limit=limit)
        gone = ("run_not_found", "approval_not_found")
        return await list_records(
            self._ctx, "workflow run", request, lambda id, scope: self.status(id, scope=scope), gone=gone
        )

    async def mask_prompt(self, agent: str, prompt: str, scope: str) -> str:
        """For tasks and schedules, which store a prompt before its run begins."""
        return await Masking(self._ctx, scope).prompt(agent, prompt)

    standing_aside, stand_aside = staticmethod(standing_aside), staticmethod(stand_aside)
    """For tasks, which a step may wait for too."""

    async def _asked_after(self, run_id: str, scope: AnyScope) -> RunLog:
        if not (log := await self.handler.logs.read(run_id, scope)).has_ended:
            stand_aside()
        return log

    def _plan(self, workflow: str | Workflow) -> tuple[dict[str, Workflow], list[ParError]]:
        """The workflow, followed by all that it may run; and what is wrong with any of them."""
        root = workflow if isinstance(workflow, Workflow) else self.get(workflow)
        plan, faults = checking.closure(root, self._defined)
        return plan, [*checking.survey(root).faults, *faults, *checking.name_faults(plan, self._ctx)]

    async def _first(
        self, workflow: str | Workflow, inputs: Inputs, id: str | None, scope: AnyScope
    ) -> tuple[str, RunRequest]:
        name, given = workflow.name if isinstance(workflow, Workflow) else workflow, _as_json(inputs)
        start = {"workflow": name, "inputs": given}
        if id is not None:
            try:  # a run that exists keeps its definition, whatever has become of today's
                check_repeat(log := await self.handler.logs.read(check_name("run id", id), scope), start)
                return id, RunRequest(log.start if log.never_began else None)
            except ParError as error:
                if error.code != "run_not_found":
                    raise
        plan, faults = self._plan(workflow)
        checking.raise_any(faults)
        checking.raise_any(checking.input_faults(plan[name], given))
        start["definitions"] = {name: each.model_dump(mode="json", exclude_unset=True) for name, each in plan.items()}
        id, masking = id or new_id("wf"), Masking(self._ctx, DEFAULT_SCOPE if scope is ALL_SCOPES else scope)
        if (masked := await masking.inputs(plan, name, given)) != given:
            start |= {"inputs": masked, "digest": digest(id, start)}
        if decimals := decimals_in(start["inputs"]):
            start["decimals"] = decimals
        return id, RunRequest(start)

    def _begin(
        self, id: str, scope: AnyScope, request: RunRequest, parent: SessionHeader | None = None
    ) -> "asyncio.Task[RunLog]":
        """A run belongs to the host, and waits however long another has it. A task finds its own run by itself."""
        return self._ctx.runs.start(
            KIND,
            id,
            scope=scope,
            args=request,
            parent=parent,
            detached=True,
            create=request.start is not None,
            wait=math.inf,
            tell_parent=parent is not None and parent.kind != "task",
        )

    async def _ended(self, id: str, scope: AnyScope, task: "asyncio.Task[RunLog]") -> RunLog:
        """A caller that is cancelled leaves the run alone."""
        with standing_aside():
            await asyncio.wait([task])
        if task.cancelled():
            with suppress(ParError):
                return await self.handler.logs.read(id, scope)
            raise _stopping(id)
        try:
            return task.result()
        except ParError as error:
            if error.code == "session_not_found" or "kind" in error.details:
                raise not_found(id) from None
            raise _may_go_on(id, error) if error.code in ("storage_failure", "lease_lost") else error from None

    async def _outcome(self, id: str, scope: AnyScope, task: "asyncio.Task[RunLog]") -> WorkflowRun:
        run = await (await self._ended(id, scope, task)).shown(self._ctx)
        if run.status == "running":
            raise _stopping(id)
        if run.status == "cancelled":
            raise ParError(f"The run {run.run_id!r} was cancelled.", category="cancelled", details={"run_id": id})
        if error := run.error:
            where = f" at the step {error['step']!r}" if error["step"] else ""
            message = f"The workflow {run.workflow!r} failed{where}: {error['message']}"
            details = {"run_id": run.run_id, "step": error["step"]}
            raise ParError(message, category=error["category"], code=error["code"], details=details)
        return run

    def _keep(self, table: dict[str, Any], name: str, value: object) -> Callable[[], None]:
        table[name] = value

        def undo() -> None:
            if table.get(name) is value:
                del table[name]

        return self._owner.on_stop(undo) if self._owner else undo

    def list(self) -> Sequence[Workflow]:
        return tuple(self._defined.values())


def _report(id: str, task: "asyncio.Task[RunLog]") -> None:
    if not task.cancelled() and (error := task.exception()):
        logging.getLogger("par_host.worker").warning("The workflow run %r is left unfinished: %s", id, error)


def _may_go_on(run_id: str, error: ParError) -> ParError:
    remedy = f"{error.remedy} A worker may continue the run, so repeat the request only with run_id={run_id!r}."
    details = {"run_id": run_id}
    return ParError(
        error.message, category=error.category, code=error.code, remedy=remedy.strip(), retryable=True, details=details
    )


def _stopping(run_id: str) -> ParError:
    return ParError(
        "The host is shutting down.",
        category="cancelled",
        code="host_stopping",
        retryable=True,
        remedy="A worker continues the run, as does `resume` on a running host.",
        details={"run_id": run_id},
    )


def _as_json(inputs: Inputs) -> Any:
    """As the log will give them back, so that a repeat compares equal."""
    try:
        if isinstance(given := as_data({} if inputs is None else inputs, strict=True), dict):
            return given
        raise NotData(f"a {type(inputs).__name__}")
    except NotData as error:
        remedy = "Pass a dict of values that pydantic can write, such as text, numbers, dates and models."
        raise ParError(f"The inputs are not a JSON object: {error}.", code="invalid_inputs", remedy=remedy) from None
