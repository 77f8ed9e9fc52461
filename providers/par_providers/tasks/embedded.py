"""`embedded`: tasks in sessions. As a default, it loads nothing until it is needed."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from par_host import Context, plugin

if TYPE_CHECKING:
    from par_providers.tasks.service import Tasks


class Config(BaseModel):
    poll_interval: float = Field(default=0.5, gt=0, description="Seconds between looks at what other processes did.")
    max_concurrency: int = Field(default=16, ge=1, description="How many tasks this host runs at once.")


class LazyTasks:
    """Stands in for the service, which is imported at the first call."""

    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config, self._draining = ctx, config, False

    async def submit(self, task: Any, **options: Any) -> Any:
        return await self._service.submit(task, **options)

    async def status(self, id: str, **options: Any) -> Any:
        return await self._service.status(id, **options)

    async def wait(self, id: str, **options: Any) -> Any:
        return await self._service.wait(id, **options)

    async def cancel(self, id: str, **options: Any) -> Any:
        return await self._service.cancel(id, **options)

    async def list(self, **options: Any) -> Any:
        return await self._service.list(**options)

    @cached_property
    def _service(self) -> "Tasks":
        from par_providers.tasks.service import Tasks

        service = Tasks(self._ctx, self._config.poll_interval, self._config.max_concurrency)
        if not self._draining:
            service.claimer.start()
        return service


@plugin(provides="tasks", requires=["events", "sessions"], optional=["workflows", "session_query"])
def embedded(ctx: Context, config: Config) -> LazyTasks:
    tasks = LazyTasks(ctx, config)

    @ctx.on_drain
    async def drain() -> None:
        tasks._draining = True
        if "_service" in vars(tasks):
            await tasks._service.claimer.stop_claiming()

    @ctx.on_stop
    async def stop() -> None:
        """The running tasks end with their runs, which `workflows` has drained by now."""
        if "_service" in vars(tasks):
            await tasks._service.claimer.finish()

    if ctx.worker and ctx.workflows:
        ctx.on_ready(lambda: tasks._service and None)
    return tasks
