"""`embedded`: tasks in sessions. As a default, it loads nothing until it is needed."""

import asyncio
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from par_host import Context, TaskService, plugin
from par_providers.support.lazy import Lazy

if TYPE_CHECKING:
    from par_providers.tasks.service import Tasks


class Config(BaseModel):
    poll_interval: float = Field(default=0.5, gt=0, description="Seconds between looks at what other processes did.")
    max_concurrency: int = Field(default=16, ge=1, description="How many tasks this host runs at once.")


class LazyTasks(Lazy["Tasks"], protocol=TaskService):
    pass


@plugin(provides="tasks", requires=["events", "sessions"], optional=["workflows", "session_query"])
def embedded(ctx: Context, config: Config) -> LazyTasks:
    drained = asyncio.Event()
    ctx.on_drain(drained.set)

    def make() -> "Tasks":
        from par_providers.tasks.service import Tasks

        service = Tasks(ctx, config.poll_interval, config.max_concurrency)
        if not drained.is_set():
            service.claimer.start()
            ctx.on_drain(service.claimer.stop_claiming)
            ctx.on_stop(service.claimer.finish)  # the running tasks end with their runs, which `workflows` drains
        return service

    tasks = LazyTasks(make)
    if ctx.worker and ctx.workflows:
        ctx.on_ready(tasks.load)
    return tasks
