"""The settings and the needs that every engine has."""

from typing import Any

from pydantic import BaseModel, Field

from par_host import Context, RunContext, RunHandler

REQUIRES = ("events", "sessions", "runs", "tools", "agents")
OPTIONAL = ("approvals", "session_query")


class Config(BaseModel):
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that running steps get to end at shutdown.")
    poll_interval: float = Field(default=0.5, gt=0, description="Seconds between looks at what other processes did.")
    worker_concurrency: int = Field(default=16, ge=1, description="How many runs a worker continues at once.")


async def mask_inputs(inputs: dict[str, Any], run: RunContext) -> None:
    """Replace each value with what a model may see of it, before a run, a step, a task or a job stores it."""


def register(ctx: Context, config: Config, handler: RunHandler) -> None:
    ctx.hooks.define(mask_inputs)
    ctx.runs.register(
        "workflow",
        handler,
        concurrency=config.worker_concurrency,
        drain_timeout=config.drain_timeout,
        poll_interval=config.poll_interval,
    )
