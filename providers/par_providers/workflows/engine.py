"""What tells the engines apart: where an agent, tool or approval step is performed."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from par_host import LogicalSession, SessionHeader, SessionService
from par_providers.workflows.executor import StepExecutor
from par_providers.workflows.step_log import KIND, StepLog

Open = Callable[[LogicalSession], Awaitable[StepLog]]


class Engine(Protocol):
    async def perform(self, id: str, run: SessionHeader, open_log: Open, began: Callable[[], None]) -> StepLog:
        """Give the durable log of the step `id` once it has ended or waits. Call `began` unless it had ended before.

        `open_log` gives the log of the step's held session, which it begins if that is empty.
        """

    async def stop(self, id: str, scope: str) -> None:
        """Have whoever performs the step let go of its session."""


class Embedded:
    """Each step is performed by the host that holds the run."""

    def __init__(self, sessions: SessionService, executor: StepExecutor) -> None:
        self._sessions, self._executor = sessions, executor

    async def perform(self, id: str, run: SessionHeader, open_log: Open, began: Callable[[], None]) -> StepLog:
        async with self._sessions.exclusive(id, create=True, kind=KIND, parent=run) as session:
            log = await open_log(session)
            if log.end is None:
                began()
                await self._executor.perform(session, log)
        return log

    async def stop(self, id: str, scope: str) -> None:
        """It was cancelled with the run's own task."""
