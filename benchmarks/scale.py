"""Ten times the size under a hard limit of 1,024 open files: many sessions at once, and many turns in one.

A turn is two model calls over HTTP and a tool call. Each measure has a fresh process, and counts from after one turn
that loads what is lazy. It exits with 1 if a turn fails, or if CPU time or added memory grows over 1.5 times as fast
as the work. The work is the turns; for the CPU time of the long session it is the bytes sent, since every request
carries the whole history. Linux only.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

from strict_server import Plan, composition, counts_of, running

from par_host import Host
from sessions import memory_mb

OPEN_FILES, FACTOR, NOISE = 1024, 10, 1.5
LEAST_MB = 1.0
"""Less added memory than this counts as this much: the allocator takes it in steps."""


async def measure(shape: str, store: str, size: int, port: int) -> dict[str, float]:
    at_once = files = 0

    async def work(how: str) -> str:
        """Do the work."""
        return "Order 1042 has left the warehouse."

    async def turn(number: int, session_id: str) -> None:
        plan = Plan(number)
        result = await host.agents.invoke("a", plan.prompt, session_id=session_id)
        assert (result.status, result.text) == ("completed", plan.answer), result

    async def watch() -> None:
        nonlocal at_once, files
        while True:
            at_once, files = max(at_once, len(host.sessions.list())), max(files, len(os.listdir("/proc/self/fd")))
            await asyncio.sleep(0.05)

    async with Host.from_dict(composition(port, session_storage={"use": store})) as host:
        host.tools.register(work)
        await turn(0, "first")
        before, resident = counts_of(port), memory_mb("VmRSS")
        began, cpu, watcher = time.perf_counter(), time.process_time(), asyncio.create_task(watch())
        if shape == "sessions":
            await asyncio.gather(*(turn(number, f"s{number}") for number in range(size)))
        else:
            for number in range(size):
                await turn(number, "long")
        seconds, cpu, peak = time.perf_counter() - began, time.process_time() - cpu, memory_mb("VmHWM")
        watcher.cancel()
    after = counts_of(port)
    assert after["requests"] - before["requests"] == 2 * size and not after["invalid requests"], after
    assert after["most messages"] == (3 if shape == "sessions" else 4 * size - 1), after
    sent = (after["bytes"] - before["bytes"]) / 1e6
    held = {"peak": peak, "added": peak - resident, "files": files, "at_once": at_once}
    return {"seconds": seconds, "cpu": cpu, "sent": sent, **held}


def in_fresh_process(shape: str, store: str, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, running() as port:
        command = [sys.executable, os.path.abspath(__file__), "--here", json.dumps([shape, store, size, port])]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"FAILED: {size:,} {shape} on {store}")
    row: dict[str, float] = json.loads(done.stdout)
    print(
        f"  {size:>6,} {row['seconds']:>8.2f} {row['cpu']:>7.2f} {row['cpu'] / size * 1000:>8.2f} {row['sent']:>9.2f}"
        f" {row['peak']:>9.1f} {row['added']:>10.1f} {row['files']:>6} {row['at_once']:>8}",
        flush=True,
    )
    return row


def keeps_pace(shape: str, store: str, size: int) -> bool:
    print(f"{'Concurrent sessions' if shape == 'sessions' else 'Turns in one session'}, on {store}:")
    print("   turns  seconds  CPU, s  ms each  sent, MB  peak, MB  added, MB  files  at once", flush=True)
    small, large = (in_fresh_process(shape, store, count) for count in (size, FACTOR * size))
    cpu, sent = large["cpu"] / small["cpu"], large["sent"] / small["sent"]
    memory = large["added"] / max(small["added"], LEAST_MB)
    held = cpu <= NOISE * (FACTOR if shape == "sessions" else sent) and memory <= NOISE * FACTOR
    verdict = "ok" if held else "FASTER THAN THE WORK"
    print(f"  growth: turns x{FACTOR}, bytes sent x{sent:.1f}; CPU x{cpu:.1f}, added memory x{memory:.1f}: {verdict}")
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="the smaller number of sessions, and of turns")
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "jsonl"], default=["sqlite", "jsonl"])
    parser.add_argument("--shapes", nargs="+", choices=["sessions", "turns"], default=["sessions", "turns"])
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.size < 1:
        parser.error("--size must be 1 or more")
    if arguments.here:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
        print(json.dumps(asyncio.run(measure(*arguments.here))))
        return 0
    held = [keeps_pace(shape, store, arguments.size) for shape in arguments.shapes for store in arguments.stores]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
