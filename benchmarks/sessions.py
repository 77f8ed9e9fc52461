"""What sessions cost on the default store, SQLite with full syncs, measured through `host.sessions`.

Each measure has a fresh process and a temporary folder; TMPDIR chooses the disk. Memory is read from Linux's /proc.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from par_host import Host, LogicalSession, Replace

TEXT = "A message of two hundred characters. ".ljust(200, "x")
CONCURRENT = 200
PARTS = 10


def say(session: LogicalSession) -> None:
    session.append("assistant/message" if session.seq % 2 else "user/message", {"content": TEXT}, "append")


def memory_mb(field: str) -> float:
    """VmRSS is the resident size now, and VmHWM its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def sync_ms() -> float:
    """How long this disk takes to sync, which bounds every durable figure."""
    times = []
    with open("probe", "wb", buffering=0) as probe:
        for _ in range(50):
            probe.write(bytes(4096))
            began = time.perf_counter()
            os.fsync(probe.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def appends(host: Host, size: int) -> None:
    async def write(session: LogicalSession) -> None:
        for _ in range(each):
            say(session)
            await host.sessions.flush(session)

    each = max(size // CONCURRENT, 1)
    sessions = [await host.sessions.create() for _ in range(CONCURRENT)]
    began, cpu = time.perf_counter(), time.process_time()
    await asyncio.gather(*map(write, sessions))
    seconds, cpu, total = time.perf_counter() - began, time.process_time() - cpu, each * CONCURRENT
    print(f"{total:,} appends across {CONCURRENT} sessions, each flushed before that session's next:")
    print(f"  {total / seconds:,.0f} a second, {cpu / total * 1e6:.0f} µs of CPU each; a sync takes {sync_ms():.2f} ms")


async def growth(host: Host, size: int) -> None:
    """Leaves the session "long" for `reopen`."""
    print("One session, every message on its surface, flushed every 10 events:")
    print(f"  {'events':>9} {'µs each':>9} {'µs of CPU':>10} {'disk, MB':>9} {'bytes each':>11}")
    session, each, disk = await host.sessions.create("long"), size // PARTS, 0
    for _ in range(PARTS):
        began, cpu, before = time.perf_counter(), time.process_time(), disk
        for _ in range(each):
            say(session)
            if session.seq % 10 == 0:
                await host.sessions.flush(session)
        wall, cpu = (time.perf_counter() - began) / each * 1e6, (time.process_time() - cpu) / each * 1e6
        disk = sum(file.stat().st_size for file in Path(".par").iterdir())
        print(f"  {session.seq:>9,} {wall:>9.0f} {cpu:>10.0f} {disk / 1e6:>9.1f} {(disk - before) / each:>11.0f}")
    session.append("user/message", {"content": "A summary.", "source": "summary"}, Replace(0, session.seq - 1))


async def reopen(host: Host, size: int) -> None:
    began, before = time.perf_counter(), memory_mb("VmRSS")
    session = await host.sessions.open("long")
    texts = [message.text for message in session.surface.messages]
    ms, peak = (time.perf_counter() - began) * 1000, memory_mb("VmHWM")
    assert texts == ["A summary."] and session.seq == size // PARTS * PARTS + 1
    print(f"Reopening it, summarised, as a fresh host's first use of the store: {ms:.1f} ms;")
    print(f"  the whole process peaks at {peak:.1f} MB, of which {peak - before:.1f} MB came with the open")


async def churn(host: Host, size: int) -> None:
    async def visit() -> None:
        for number in numbers:
            async with host.sessions.exclusive(f"s{number}", create=True) as session:
                say(session)
                say(session)

    print(f"Sessions made, given two messages and closed in one host, {CONCURRENT} at a time:")
    print(f"  {'sessions':>9} {'resident, MB':>13}")
    each = size // PARTS
    for part in range(PARTS):
        numbers = iter(range(part * each, (part + 1) * each))
        await asyncio.gather(*(visit() for _ in range(CONCURRENT)))
        print(f"  {(part + 1) * each:>9,} {memory_mb('VmRSS'):>13.1f}")


MEASURES = {measure.__name__: measure for measure in (appends, growth, reopen, churn)}


async def measure(name: str, size: int) -> None:
    async with Host.from_dict({}) as host:
        await MEASURES[name](host, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="how many appends, events and sessions")
    parser.add_argument("--here", choices=MEASURES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.size < PARTS:
        parser.error(f"--size must be {PARTS} or more")
    if arguments.here:
        asyncio.run(measure(arguments.here, arguments.size))
        return
    for names in (["appends"], ["growth", "reopen", "reopen", "reopen"], ["churn"]):
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                command = [sys.executable, os.path.abspath(__file__), "--size", str(arguments.size), "--here", name]
                subprocess.run(command, cwd=folder, check=True)


if __name__ == "__main__":
    main()
