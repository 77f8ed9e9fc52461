"""`embedded`: workflows that need no other server. As a default, it loads nothing until it is needed."""

import asyncio
from typing import TYPE_CHECKING

from par_host import Context, WorkflowService, plugin
from par_providers.support.lazy import Lazy
from par_providers.workflows.config import OPTIONAL, REQUIRES, Config
from par_providers.workflows.table import WorkflowTable

if TYPE_CHECKING:
    from par_providers.workflows.service import Workflows


class LazyWorkflows(Lazy["Workflows"], protocol=WorkflowService):
    def bind(self, owner: Context) -> "LazyWorkflows":
        return LazyWorkflows(lambda: self.load().bind(owner))


@plugin(provides="workflows", requires=REQUIRES, optional=OPTIONAL, entries=WorkflowTable)
def embedded(ctx: Context, config: Config) -> "Workflows | LazyWorkflows":
    drained = asyncio.Event()
    ctx.on_drain(drained.set)

    def make() -> "Workflows":
        from par_providers.workflows.engine import Embedded
        from par_providers.workflows.performer import Performer
        from par_providers.workflows.service import mount

        performer = Performer(ctx)
        return mount(ctx, config, Embedded(ctx.sessions, performer), performer, drained=drained.is_set())

    return make() if ctx.worker else LazyWorkflows(make)
