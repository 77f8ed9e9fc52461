"""`react`: the agents service."""

from par_host import Agent, Context, plugin
from par_providers.react.runs import Runs
from par_providers.react.service import Agents, Config
from par_providers.react.shared import Shared
from par_providers.react.worker import Worker


@plugin(provides="agents", requires=["events", "sessions", "providers", "tools"], optional=["approvals"], entries=Agent)
def react(ctx: Context, config: Config) -> Agents:
    shared = Shared(ctx, config.poll_interval, config.max_depth)
    runs = Runs(shared)
    agents = Agents(shared, runs)
    for agent in ctx.entries.values():
        agents.register(agent)
    worker = Worker(shared, runs, config.worker_concurrency).claimer

    @ctx.on_drain
    async def drain() -> None:
        await worker.stop_claiming()
        await runs.drain(config.drain_timeout)
        await worker.finish()

    if ctx.worker:
        ctx.on_ready(worker.start)
    return agents
