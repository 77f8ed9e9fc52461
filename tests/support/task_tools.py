"""Tools that leave a trace in the working directory, and hang while the file `hold` exists."""

import asyncio
from pathlib import Path

from par_host import plugin


@plugin(requires=["tools"])
def tools(ctx):
    async def trace(name: str) -> str:
        with open(name, "a") as file:
            file.write("x")
        while Path("hold").exists():
            await asyncio.sleep(0.01)
        return name

    ctx.tools.register(trace, name="pay")
    ctx.tools.register(trace, name="look", idempotent=True)
