"""`temporal`: the host that holds a run has each step performed by some worker. The log is the truth."""

import asyncio
import time
from collections.abc import Callable

from par_host import Context, ParError, SessionHeader, SessionService, plugin
from par_providers.workflows.config import OPTIONAL, REQUIRES, register
from par_providers.workflows.engine import Open
from par_providers.workflows.executor import StepExecutor
from par_providers.workflows.service import Workflows
from par_providers.workflows.step_log import KIND, StepLog, read_log
from par_providers.workflows.table import WorkflowTable
from par_providers.workflows.temporal_server import Config, Server, step_name
from par_providers.workflows.temporal_worker import StepWorker, logger

_SECONDS_BETWEEN_WARNINGS = 60


class Temporal:
    def __init__(self, sessions: SessionService, config: Config, server: Server) -> None:
        self._sessions, self._config, self._server = sessions, config, server
        self._warn_after = 0.0
        self.awaited: set[str] = set()
        """The names of the steps that this host's runs wait for."""

    async def perform(self, id: str, run: SessionHeader, open_log: Open, began: Callable[[], None]) -> StepLog:
        if (log := await read_log(self._sessions, id, run.scope)) is None:
            async with self._sessions.exclusive(id, create=True, kind=KIND, parent=run) as session:
                log = await open_log(session)
        if log.end:
            return log
        began()
        self.awaited.add(name := step_name(id, run.scope))
        try:
            while True:
                is_new = await self._server.start(id, run.scope)
                await self._await_execution(id, run.scope)
                log = await read_log(self._sessions, id, run.scope)
                assert log
                if log.end or is_new:  # one that was joined may have found a wait that is over by now
                    return log
        finally:
            self.awaited.discard(name)

    async def stop(self, id: str, scope: str) -> None:
        try:
            await self._server.terminate(id, scope)
        except ParError as error:  # the step's lease still tells whether somebody performs it
            logger.warning("Temporal was not told to stop the step %s: %s", id, error)

    async def _await_execution(self, id: str, scope: str) -> None:
        result = asyncio.create_task(self._server.result(id, scope))
        ask_at = time.monotonic() + self._config.heartbeat_timeout
        try:
            while not (await asyncio.wait([result], timeout=self._config.poll_interval))[0]:
                if (await self._sessions.tip(id, scope=scope)).status in ("completed", "failed"):
                    return  # its worker may have gone before Temporal heard of it
                if time.monotonic() >= ask_at:
                    if await self._server.is_queued(id, scope):
                        self._warn_of_no_worker()
                    ask_at = time.monotonic() + self._config.heartbeat_timeout
            result.result()
        finally:
            if not result.cancel() and not result.cancelled():
                result.exception()

    def _warn_of_no_worker(self) -> None:
        if (now := time.monotonic()) >= self._warn_after:
            self._warn_after = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning(
                "A step waits, because no worker with room polls the Temporal task queue %r. "
                "Start `par worker` or set `worker = true`; if one is running, raise its `step_concurrency`.",
                self._config.task_queue,
            )


@plugin(provides="workflows", requires=REQUIRES, optional=OPTIONAL, entries=WorkflowTable, per_run=False)
def temporal(ctx: Context, config: Config) -> Workflows:
    executor, server = StepExecutor(ctx), Server(config)
    engine = Temporal(ctx.sessions, config, server)
    workflows = Workflows(ctx, engine, executor)
    if not ctx.worker:
        register(ctx, config, workflows.handler)
        return workflows
    worker = StepWorker(ctx.sessions, config, server, executor, engine.awaited)
    # Drains run last first. The worker outlasts this host's runs, which may have no other to finish their steps.
    ctx.on_drain(worker.finish)
    register(ctx, config, workflows.handler)
    ctx.on_drain(worker.begin_drain)
    ctx.on_ready(worker.start)
    return workflows
