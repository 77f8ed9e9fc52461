"""par-host. RACE_STORAGE names the session storage; kinds other than sqlite keep their default settings."""

import os
from contextlib import AsyncExitStack

from par_host import Host

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add, is_postgres


class Par:
    def __init__(self, host: Host, stack: AsyncExitStack) -> None:
        self.host = host
        self.stack = stack

    async def turn(self, session_id: str, text: str) -> str:
        result = await self.host.agents.invoke("adder", text, session_id=session_id)
        return str(result.text)

    async def stream_turn(self, session_id: str, text: str) -> int:
        deltas = 0
        async with self.host.agents.stream("adder", text, session_id=session_id) as run:
            async for event in run:
                if event.type == "text_delta":
                    deltas += bool(event.text)
        return deltas

    async def close(self) -> None:
        await self.stack.aclose()


async def setup(base_url: str, database: str) -> Contender:
    kind = os.environ.get("RACE_STORAGE", "sqlite")
    storage = {"use": kind, "path": database} if kind == "sqlite" else {"use": kind}
    if is_postgres(database):
        storage = {"use": "postgres", "dsn": database}
    composition = {
        "services": {"session_storage": storage},
        "providers": {"mock": {"use": "openai", "base_url": base_url, "api_key": API_KEY}},
        "agents": {"adder": {"model": f"mock/{MODEL}", "instructions": INSTRUCTIONS, "tools": ["add"]}},
    }
    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(Host.from_dict(composition))
        host.tools.register(add)
        return Par(host, stack.pop_all())
