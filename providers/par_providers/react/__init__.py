"""`react`: the agents service."""

from par_host import Agent, Context, plugin
from par_providers.react.runs import Runs
from par_providers.react.service import Agents, Config


@plugin(provides="agents", requires=["events", "sessions", "providers", "tools"], entries=Agent)
def react(ctx: Context, config: Config) -> Agents:
    runs = Runs()
    ctx.on_drain(lambda: runs.drain(config.drain_timeout))
    return Agents(ctx, dict(ctx.entries), runs)
