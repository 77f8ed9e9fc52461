"""The `WorkflowService`, the same under either engine."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from par_host import (
    DEFAULT_SCOPE,
    AnyScope,
    Context,
    ListSessions,
    LogicalSession,
    ParError,
    RunContext,
    SessionHeader,
    StepState,
    Workflow,
    WorkflowRun,
    check_name,
    new_id,
)
from par_providers.support.listing import listed
from par_providers.support.waking import Claimer, later, logger
from par_providers.workflows import checking
from par_providers.workflows.config import Config
from par_providers.workflows.engine import Engine
from par_providers.workflows.passes import Pass, Passes, check_repeat, stopping
from par_providers.workflows.performer import Performer
from par_providers.workflows.resolving import resolve
from par_providers.workflows.run_log import KIND, RunLog

Inputs = Mapping[str, Any] | None


class Workflows:
    def __init__(self, ctx: Context, passes: Passes, performer: Performer) -> None:
        self._ctx, self._passes, self._deps = ctx, passes, performer.deps
        self._defined: dict[str, Workflow] = {}
        self._owner: Context | None = None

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
        return await self._outcome(self._passes.begin(await self._first(workflow, inputs, run_id, scope, parent)))

    async def start(
        self,
        workflow: str | Workflow,
        inputs: Inputs = None,
        *,
        run_id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> WorkflowRun:
        it = self._passes.begin(await self._first(workflow, inputs, run_id, scope, None))
        if it.start:  # else it is durable already, and may be in other hands for long
            holding = asyncio.create_task(it.holding.wait())
            try:
                await asyncio.wait([holding, it.task], return_when="FIRST_COMPLETED")
            finally:
                holding.cancel()
            if not it.holding.is_set():
                await _ended(it)
        return await self.status(it.run_id, scope=scope)

    async def resume(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        header = (await RunLog.read(self._ctx, run_id, scope)).header
        return await self._outcome(self._passes.begin(Pass(header.id, header.scope)))

    async def resolve(self, run_id: str, step: str, action: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        log = await RunLog.read(self._ctx, run_id, scope)
        paths = log.wait.get("unresolved", [])
        if log.status == "running":  # after a crash, no pass has yet found what was cut off
            states = await self._passes.look(log)
            paths = [it.path for it in states if it.kind == "tool" and it.status in ("running", "unresolved")]
        await resolve(self._ctx, log, paths, step, action)

    async def cancel(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        if (log := await RunLog.read(self._ctx, run_id, scope)).has_ended:
            return False
        await self._passes.request_cancel(log.header)
        return bool((await _ended(self._passes.begin(Pass(run_id, scope)))).status == "cancelled")

    async def status(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        return await (await RunLog.read(self._ctx, run_id, scope)).shown(self._ctx)

    async def steps(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[StepState]:
        return await self._passes.look(await RunLog.read(self._ctx, run_id, scope))

    async def runs(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: str | None = None, limit: int = 50
    ) -> Sequence[WorkflowRun]:
        request = ListSessions(scope=scope, kind=KIND, status=status, limit=limit)
        gone = ("run_not_found", "approval_not_found")
        return await listed(self._ctx, "workflow run", request, lambda id: self.status(id, scope=scope), gone=gone)

    def _plan(self, workflow: str | Workflow) -> tuple[dict[str, Workflow], list[ParError]]:
        """The workflow, followed by all that it may run; and what is wrong with any of them."""
        root = workflow if isinstance(workflow, Workflow) else self.get(workflow)
        plan, faults = checking.closure(root, self._defined)
        own = [] if self._defined.get(root.name) is root else checking.definition_faults(root)
        return plan, [*own, *faults, *checking.name_faults(plan, self._ctx)]

    async def _first(
        self, workflow: str | Workflow, inputs: Inputs, id: str | None, scope: AnyScope, parent: SessionHeader | None
    ) -> Pass:
        name, given = workflow.name if isinstance(workflow, Workflow) else workflow, _as_json(inputs)
        start, scope = {"workflow": name, "inputs": given}, parent.scope if parent else scope
        if id is not None:
            try:  # a run that exists keeps its definition, whatever has become of today's
                check_repeat(await RunLog.read(self._ctx, check_name("run id", id), scope), start)
                return Pass(id, scope, None, parent)
            except ParError as error:
                if error.code != "run_not_found":
                    raise
        plan, faults = self._plan(workflow)
        checking.raise_any(faults)
        checking.raise_any(checking.input_faults(plan[name], given))
        start["definitions"] = {name: each.model_dump(mode="json", exclude_unset=True) for name, each in plan.items()}
        return Pass(id or new_id("wf"), scope, start, parent)

    async def _outcome(self, it: Pass) -> WorkflowRun:
        run = await (await _ended(it)).shown(self._ctx)
        if run.status == "running":
            raise stopping(run.run_id)
        if run.status == "cancelled":
            raise ParError(
                f"The run {run.run_id!r} was cancelled.", category="cancelled", details={"run_id": it.run_id}
            )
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


def mount(ctx: Context, config: Config, engine: Engine, performer: Performer, *, drained: bool = False) -> Workflows:
    """The service, with its definitions, its worker and its drain. One made for a `drained` host begins no run."""
    passes = Passes(ctx, config, engine, performer, draining=drained)
    workflows = Workflows(ctx, passes, performer)
    for workflow in ctx.entries.values():
        workflows.register(workflow)

    async def serve(claimed: LogicalSession) -> None:
        try:
            if (await _ended(passes.begin(Pass(claimed.id, claimed.header.scope)))).has_ended and claimed.wake_at:
                claimed.append("worker/done", {}, status=claimed.status)
        except ParError as error:
            if error.code != "host_stopping":
                logger.warning("The workflow run %r could not be continued: %s", claimed.id, error)
                with suppress(ParError):
                    claimed.append("worker/postponed", {"code": error.code}, wake_at=later(claimed))
        finally:
            await ctx.sessions.close(claimed)

    worker = Claimer(ctx.sessions, [KIND], serve, interval=config.poll_interval, concurrency=config.worker_concurrency)

    @ctx.on_drain
    async def drain() -> None:
        await worker.stop_claiming()
        await passes.drain()
        await worker.finish()

    if ctx.worker:
        ctx.on_ready(worker.start)
    return workflows


async def _ended(it: Pass) -> RunLog:
    """A caller that is cancelled leaves the pass alone."""
    await asyncio.wait([it.task])
    if it.task.cancelled():
        raise stopping(it.run_id)
    return it.task.result()


def _as_json(inputs: Inputs) -> Any:
    """As the log will give them back, so that a repeat compares equal."""
    try:
        return json.loads(json.dumps({**(inputs or {})}, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"The inputs are not a JSON object: {error}."
        raise ParError(cause, code="invalid_inputs", remedy="Pass a dict of text, numbers, lists and dicts.") from None
