"""`embedded`: each step is performed by the host that holds the run."""

from collections.abc import Callable, Mapping
from typing import Any

from par_host import Context, SessionHeader, SessionService, plugin
from par_providers.workflows.engine import Config
from par_providers.workflows.performer import Performer
from par_providers.workflows.service import OPTIONAL, REQUIRES, Workflows, mount
from par_providers.workflows.step_log import KIND, StepLog, held_log
from par_providers.workflows.table import WorkflowTable


class Embedded:
    def __init__(self, sessions: SessionService, performer: Performer) -> None:
        self._sessions, self._performer = sessions, performer

    async def perform(
        self, id: str, run: SessionHeader, start: Mapping[str, Any], began: Callable[[], None]
    ) -> StepLog:
        async with self._sessions.exclusive(id, create=True, kind=KIND, parent=run) as session:
            log = await held_log(session, start)
            if log.end is None:
                began()
                await self._performer.perform(session, log)
        return log

    async def stop(self, id: str) -> None:
        """It was cancelled with the run's own task."""


@plugin(provides="workflows", requires=REQUIRES, optional=OPTIONAL, entries=WorkflowTable)
def embedded(ctx: Context, config: Config) -> Workflows:
    performer = Performer(ctx)
    return mount(ctx, config, Embedded(ctx.sessions, performer), performer)
