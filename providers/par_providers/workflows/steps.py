"""The steps of one run, by path: all that the interpreter does to the world."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from par_host import Context, Event, LogicalSession, ParError, SessionHeader, WorkflowStepEnded, WorkflowStepStarted
from par_providers.workflows.engine import Engine
from par_providers.workflows.executor import StepExecutor
from par_providers.workflows.masking import Masking
from par_providers.workflows.outcomes import facts
from par_providers.workflows.step_log import KIND, StepLog, conversation_id, held_log, read_log, step_id


class Steps:
    def __init__(self, ctx: Context, engine: Engine, executor: StepExecutor, run: SessionHeader, workflow: str) -> None:
        self._ctx, self._engine, self._executor, self._run, self._workflow = ctx, engine, executor, run, workflow

    async def read(self, path: str) -> StepLog | None:
        return await read_log(self._ctx.sessions, step_id(self._run, path), self._run.scope)

    async def perform(self, start: Mapping[str, Any]) -> StepLog:
        path, since = start["path"], None

        def began() -> None:
            nonlocal since
            since = time.perf_counter()
            self._publish(WorkflowStepStarted, path, kind=start["kind"], name=start["name"])

        status = "cancelled"
        try:
            open_log = partial(self._open_log, {**start, "workflow": self._workflow})
            log = await self._engine.perform(step_id(self._run, path), self._run, open_log, began)
            status = log.status
            if since is not None and log.end and (active := self._ctx.runs.current()):
                active.progressed()
            return log
        finally:
            if since is not None:
                self._publish(WorkflowStepEnded, path, status=status, seconds=time.perf_counter() - since)

    async def _open_log(self, start: dict[str, Any], session: LogicalSession) -> StepLog:
        if start["kind"] == "agent" and not session.seq:
            try:
                start["input"] = await Masking(self._ctx, self._run.scope).prompt(start["name"], start["input"])
            except ParError as error:  # It is logged, so that no later pass comes to another outcome.
                log = await held_log(session, start | {"input": ""})
                log.finish(session, "failed", error=facts(start["path"], error))
                return log
        return await held_log(session, start)

    async def note(self, path: str, kind: str, status: str | None = None, **outcome: Any) -> StepLog:
        """Record that a step which holds others has begun, or with a `status` how it has ended."""
        id = step_id(self._run, path)
        async with self._ctx.sessions.exclusive(id, create=True, kind=KIND, parent=self._run) as session:
            log = await held_log(session, {"path": path, "kind": kind})
            if status and log.end is None:
                log.finish(session, status, **outcome)
        return log

    async def abandon(self, path: str) -> None:
        await self._engine.stop(id := step_id(self._run, path), self._run.scope)
        async with self._ctx.sessions.exclusive(id, scope=self._run.scope) as session:
            if (log := StepLog.of(await session.snapshot_events())).end is None:
                await self._executor.abandon(session, log)

    def conversation(self, path: str) -> str:
        return conversation_id(step_id(self._run, path))

    def session_id(self, path: str) -> str:
        return step_id(self._run, path)

    def _publish(self, kind: type[Event], path: str, /, **fields: Any) -> None:
        if self._ctx.events.wants(kind):
            fields |= {"workflow": self._workflow, "path": path, "session_id": self.session_id(path)}
            self._ctx.events.publish(kind(run_id=self._run.id, scope=self._run.scope, **fields))
