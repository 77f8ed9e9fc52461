"""What a step costs on the `temporal` engine, and how soon a killed worker's step is taken over.

It starts Temporal's development server and PostgreSQL, which `scripts/test --all` installs. Workers are processes.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.postgres import Postgres
from support.temporal import Temporal
from support.temporal_hosts import Cluster, call, flow, until

ROUNDS = 3


async def time_steps(cluster: Cluster) -> None:
    shapes = {
        "in turn": (flow(*[call("look", "a")] * 30), 30),
        "in a map, 8 at once": (flow({"map": [0] * 100, "each": call("look", "a")}), 100),
    }
    async with cluster.host() as host:
        with cluster.worker_process():
            await host.workflows.run(flow(call("look", "warm")))
            for name, (workflow, steps) in shapes.items():
                times = []
                for _ in range(ROUNDS):
                    began = time.perf_counter()
                    await host.workflows.run(workflow)
                    times.append((time.perf_counter() - began) / steps)
                print(f"{steps} steps {name}: {statistics.median(times) * 1000:.0f} ms each")


async def time_takeover(cluster: Cluster, heartbeat_timeout: int) -> None:
    text = f"held{heartbeat_timeout}"
    async with cluster.host(heartbeat_timeout=heartbeat_timeout) as host:
        with cluster.worker_process() as first, cluster.worker_process() as second:
            with cluster.holding(text):
                await asyncio.sleep(3)  # both are up
                run = await host.workflows.start(flow(call("look", text)))
                [pid] = await until(lambda: cluster.pids("began", text))
                await asyncio.sleep(1)
                {first.pid: first, second.pid: second}[pid].kill()
                killed = time.perf_counter()
            await host.workflows.resume(run.run_id)
            print(f"heartbeat_timeout = {heartbeat_timeout}: done {time.perf_counter() - killed:.1f} s after the kill")


async def main() -> None:
    with Postgres() as postgres, Temporal() as temporal, tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), postgres.dsn(), temporal.engine())
        await time_steps(cluster)
        for heartbeat_timeout in 2, 10:
            await time_takeover(cluster, heartbeat_timeout)


if __name__ == "__main__":
    asyncio.run(main())
