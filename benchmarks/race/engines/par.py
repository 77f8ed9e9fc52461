"""par-host, with its default composition but for the store."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack

from adapters import is_postgres

from par_host import Host, Task, Workflow

from . import LOOK_S, Engine, effect, tally


async def mark(number: int) -> int:
    return effect(number)


class Par:
    def __init__(self, database: str, role: str) -> None:
        storage = {"use": "postgres", "dsn": database} if is_postgres(database) else {"use": "sqlite", "path": database}
        self.runner, self.stack = asyncio.Runner(), AsyncExitStack()
        host = Host.from_dict({"worker": role != "client", "services": {"session_storage": storage}})

        async def begin() -> Host:
            await self.stack.enter_async_context(host)
            host.tools.register(mark)
            return host

        self.host = self.runner.run(begin())

    def workflow(self, numbers: range) -> Callable[[], int]:
        flow = Workflow(name="marks", steps=[{"tool": "mark", "args": {"number": number}} for number in numbers])
        return lambda: self.runner.run(self.host.workflows.run(flow)).output

    def submit(self, numbers: range) -> None:
        async def submit() -> None:
            for number in numbers:
                await self.host.tasks.submit(Task(tool="mark", args={"number": number}), run_here=False)

        self.runner.run(submit())

    def drain(self) -> None:
        async def drain() -> None:
            await asyncio.to_thread(tally.reached.wait)
            while await self.host.tasks.list(status="running", limit=1):
                await asyncio.sleep(LOOK_S)

        self.runner.run(drain())

    def completed(self) -> int:
        return len(self.runner.run(self.host.tasks.list(status="completed", limit=1000)))

    def rest(self, seconds: float) -> None:
        self.runner.run(asyncio.sleep(seconds))

    def close(self) -> None:
        self.runner.run(self.stack.aclose())
        self.runner.close()


def start(database: str, role: str) -> Engine:
    return Par(database, role)
