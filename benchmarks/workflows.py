"""What workflows cost on the `embedded` engine and the default store, SQLite with full syncs.

Each measure has a fresh process and a temporary folder; TMPDIR chooses the disk. CPU is that of all of the process's
threads, user and system. Memory is read from Linux's /proc.
"""

import argparse
import asyncio
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from par_host import Host, Workflow, WorkflowStep

CONCURRENT = 50
PARTS = 5
IDLE_SECONDS = 10
ASK = Workflow(name="ask", steps=[WorkflowStep(approval="Go on?"), WorkflowStep(tool="noop")])


async def noop(value: int = 0) -> int:
    """Give the value back."""
    return value


def memory_mb(field: str) -> float:
    """VmRSS is the resident size now, and VmHWM its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


async def timed(host: Host, workflow: Workflow, steps: int, **inputs: object) -> object:
    await host.workflows.run(Workflow(name="warm", steps=[WorkflowStep(tool="noop")]))  # the store is made on first use
    began, cpu = time.perf_counter(), time.process_time()
    run = await host.workflows.run(workflow, inputs)
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(
        f"{steps:>7,} {workflow.name}: {cpu:.2f} s of CPU, {cpu / steps * 1000:.2f} ms each "
        f"({wall / steps * 1000:.2f} ms by the clock); the process peaks at {memory_mb('VmHWM'):.0f} MB"
    )
    return run.output


async def sequence(host: Host, size: int) -> None:
    steps = [WorkflowStep(tool="noop", args={"value": number}) for number in range(size)]
    assert await timed(host, Workflow(name="steps_in_turn", steps=steps), size) == size - 1


async def mapping(host: Host, size: int) -> None:
    step = WorkflowStep(map="{{items}}", each=[WorkflowStep(tool="noop", args={"value": "{{item}}"})])
    items = list(range(size))
    assert await timed(host, Workflow(name="items_in_a_map", steps=[step]), size, items=items) == items


async def waiting(host: Host, size: int) -> None:
    """Leaves the runs for `worker`."""

    async def ask() -> None:
        for number in numbers:
            assert (await host.workflows.run("ask", run_id=f"run{number}")).status == "waiting"

    print(f"Runs left waiting for approval by one host, {CONCURRENT} at a time:")
    print(f"  {'runs':>9} {'resident, MB':>13} {'objects':>9} {'tasks':>6}")
    each = size // PARTS
    for part in range(PARTS):
        numbers = iter(range(part * each, (part + 1) * each))
        await asyncio.gather(*(ask() for _ in range(CONCURRENT)))
        gc.collect()
        objects, tasks = len(gc.get_objects()), len(asyncio.all_tasks())
        print(f"  {(part + 1) * each:>9,} {memory_mb('VmRSS'):>13.1f} {objects:>9,} {tasks:>6}")


async def worker(host: Host, size: int) -> None:
    await asyncio.sleep(1)
    began, cpu = time.perf_counter(), time.process_time()
    await asyncio.sleep(IDLE_SECONDS)
    share = (time.process_time() - cpu) / (time.perf_counter() - began)
    print(f"A worker beside {size:,} waiting runs: {share:.2%} of a core, {memory_mb('VmRSS'):.1f} MB resident")
    if size:  # it was at work all along
        [approval] = (await host.workflows.status("run0")).approvals
        await host.approvals.decide(approval.id, approve=True, by="benchmark", resume=True)
        async with asyncio.timeout(30):
            while (await host.workflows.status("run0")).status != "completed":
                await asyncio.sleep(0.05)


MEASURES = {measure.__name__: measure for measure in (sequence, mapping, waiting, worker)}


async def measure(name: str, size: int) -> None:
    async with Host.from_dict({"worker": name == "worker"}) as host:
        host.tools.register(noop)
        host.workflows.register(ASK)
        await MEASURES[name](host, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000, help="the most items and waiting runs")
    parser.add_argument("--here", choices=MEASURES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    size = arguments.size
    if arguments.here:
        asyncio.run(measure(arguments.here, size))
        return
    if size < 10:
        parser.error("--size must be 10 or more")
    maps = [[("mapping", items)] for items in (size // 10, size // 2, size)]
    for measures in ([("sequence", size // 10)], *maps, [("worker", 0), ("waiting", size), ("worker", size)]):
        with tempfile.TemporaryDirectory() as folder:
            for name, count in measures:
                command = [sys.executable, os.path.abspath(__file__), "--size", str(count), "--here", name]
                subprocess.run(command, cwd=folder, check=True)


if __name__ == "__main__":
    main()
