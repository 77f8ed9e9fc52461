"""`embedded`: workflows that need no other server. As a default, it loads nothing until it is needed."""

from typing import TYPE_CHECKING, Any

from par_host import Context, RunHandler, SessionTip, WorkflowService, plugin
from par_host.toolkit import Lazy
from par_providers.workflows.config import OPTIONAL, REQUIRES, Config, register
from par_providers.workflows.table import WorkflowTable

if TYPE_CHECKING:
    from par_providers.workflows.service import Workflows


class LazyWorkflows(Lazy["Workflows"], protocol=WorkflowService):
    def bind(self, owner: Context) -> "LazyWorkflows":
        return LazyWorkflows(lambda: self.load().bind(owner))

    async def mask_prompt(self, agent: str, prompt: str, scope: str) -> str:
        return await self.load().mask_prompt(agent, prompt, scope)


class LazyHandler(Lazy[Any], protocol=RunHandler):
    async def check(self, tip: SessionTip) -> Any:
        return await self.load().check(tip)


@plugin(provides="workflows", requires=REQUIRES, optional=OPTIONAL, entries=WorkflowTable, per_run=False)
def embedded(ctx: Context, config: Config) -> LazyWorkflows:
    def make() -> "Workflows":
        from par_providers.workflows.engine import Embedded
        from par_providers.workflows.executor import StepExecutor
        from par_providers.workflows.service import Workflows

        executor = StepExecutor(ctx)
        return Workflows(ctx, Embedded(ctx.sessions, executor), executor)

    workflows = LazyWorkflows(make)
    handler: Any = LazyHandler(lambda: workflows.load().handler)
    register(ctx, config, handler)
    if ctx.worker:
        workflows.load()
    return workflows
