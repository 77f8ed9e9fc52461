"""`basic_tools`: small tools that touch neither files nor the network."""

from par_host import Context, plugin
from par_plugins.basic_tools.arithmetic import calculator


@plugin(requires=["tools"])
def basic_tools(ctx: Context) -> None:
    ctx.tools.register(calculator, idempotent=True)
