"""Do one part of a sample of the durable race, in the contender's interpreter. Started by durable.py.

It imports the module that it is given, and then answers each line of its input with a line.
"""

import asyncio
import importlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from adapters import TOOL_HOOKS
from engines import tally
from worker import WORKLOADS, Clock, Load, Metrics, answer, leave, order

WARM_UP = range(-1, 0)
SETTLE_S = 1.5  # DBOS takes up to a second to notice a new queue.


def server_cpu_ms(postmaster: int | None) -> float:
    """The CPU of PostgreSQL's processes, with those that have ended."""
    if postmaster is None:
        return 0
    seconds = 0.0
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if postmaster in (pid, int(fields[1])):
                seconds += time.clock_gettime(~pid << 3 | 2)  # Linux's id for the CPU clock of a process.
                seconds += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return seconds * 1000


def work(module: ModuleType, part: str, size: int, database: str, postmaster: int | None) -> Metrics:
    spent: Metrics = {}

    @contextmanager
    def timed() -> Iterator[None]:
        server, clock = server_cpu_ms(postmaster), Clock()
        yield
        spent.update(cpu_ms=clock.cpu_ms(), wall_ms=clock.wall_ms())
        spent["server_cpu_ms"] = server_cpu_ms(postmaster) - server

    numbers = range(1 if part == "idle" else size)
    tally.awaited.update(numbers)
    role = {"drain": "busy", "idle": "idle"}.get(part, "client")
    with closing(module.start(database, role)) as engine:
        if part != "drain":  # It makes the tables, which some engines do on first use.
            engine.workflow(WARM_UP)()
        match part:
            case "steps":
                run = engine.workflow(numbers)
                with timed():
                    output = run()
                if output != numbers[-1]:
                    raise RuntimeError(f"the workflow returned {output!r}")
            case "submit":
                with timed():
                    engine.submit(numbers)
            case "drain":
                with timed():
                    engine.drain()
            case "idle":
                engine.rest(SETTLE_S)
                with timed():
                    engine.rest(size)
                engine.submit(numbers)  # Only a worker that was alive runs it.
                engine.drain()
        if role != "client" and (completed := engine.completed()) != len(numbers):
            raise RuntimeError(f"{completed} of {len(numbers)} tasks are stored as completed")
    return spent


async def converse(module: ModuleType, base_url: str, database: str) -> None:
    tool_runs = 0

    async def count() -> None:
        nonlocal tool_runs
        tool_runs += 1

    TOOL_HOOKS.append(count)
    contender = await module.setup(base_url, database)
    answer("connected")
    while told := await order():
        tool_runs = 0
        metrics = await WORKLOADS[told["workload"]](contender, Load(**told["load"]))
        answer({**metrics, "tool_runs": tool_runs})
    await contender.close()


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    answer("ready")
    told = asyncio.run(order())
    if "part" in told:
        answer(work(module, **told))
    else:
        asyncio.run(converse(module, **told))
    leave()
