"""Run one workload on one contender, in the contender's interpreter. Started by race.py."""

import asyncio
import importlib
import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from adapters import Contender

Metrics = dict[str, float]
QUESTION = "What is 1 + 2?"
ANSWER = "The sum is 3."


@dataclass(frozen=True)
class Load:
    sessions: int
    turns: int  # in each session
    warmup: int = 3  # untimed one-turn sessions
    chunks: int = 0
    latency_ms: int = 0
    pace_ms: int = 0  # between two deltas
    tls: bool = False


class Clock:
    """CPU is user plus system time over all threads."""

    def __init__(self) -> None:
        self.cpu, self.wall = time.process_time(), time.perf_counter()

    def cpu_ms(self) -> float:
        return (time.process_time() - self.cpu) * 1000

    def wall_ms(self) -> float:
        return (time.perf_counter() - self.wall) * 1000


def peak_rss_mb() -> float:
    """From VmHWM, because ru_maxrss also remembers the parent's size before exec."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


async def converse(contender: Contender, session_id: str, turns: int, chunks: int = 0) -> None:
    for _ in range(turns):
        got = await (contender.stream_turn if chunks else contender.turn)(session_id, QUESTION)
        if got != (chunks or ANSWER):
            raise RuntimeError(f"expected {chunks or ANSWER!r}, got {got!r}")


async def turn(contender: Contender, load: Load) -> Metrics:
    clock = Clock()
    for index in range(load.sessions):
        await converse(contender, f"s{index}", 1)
    return {"cpu_ms": clock.cpu_ms() / load.sessions, "wall_ms": clock.wall_ms() / load.sessions}


async def long(contender: Contender, load: Load) -> Metrics:
    """CPU per turn over the first and the last tenth of one session."""
    window = load.turns // 10
    spans = []
    for turns in (window, load.turns - 2 * window, window):
        clock = Clock()
        await converse(contender, "s0", turns)
        spans.append(clock.cpu_ms() / turns)
    return {"first_cpu_ms": spans[0], "last_cpu_ms": spans[2]}


async def stream(contender: Contender, load: Load) -> Metrics:
    """The whole turn's CPU, tool call included, over its text deltas."""
    clock = Clock()
    for index in range(load.sessions):
        await converse(contender, f"s{index}", 1, load.chunks)
    return {"cpu_us_per_delta": clock.cpu_ms() * 1000 / (load.sessions * load.chunks)}


async def fanout(contender: Contender, load: Load) -> Metrics:
    clock = Clock()
    await asyncio.gather(*(converse(contender, f"s{index}", load.turns) for index in range(load.sessions)))
    turns = load.sessions * load.turns
    return {
        "turns_per_s": turns / clock.wall_ms() * 1000,
        "cpu_ms": clock.cpu_ms() / turns,
        "peak_rss_mb": peak_rss_mb(),
        "open_fds": len(os.listdir("/proc/self/fd")),
    }


async def cold(contender: Contender, load: Load) -> Metrics:
    await converse(contender, "s0", 1)
    return {"answered_at": time.monotonic(), "cpu_ms": time.process_time() * 1000, "rss_mb": peak_rss_mb()}


WORKLOADS = {workload.__name__: workload for workload in (turn, long, stream, fanout, cold)} | {
    "paced": stream,
    "tls": turn,
}


async def main(name: str, workload: str, load_json: str, base_url: str, db_path: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    load = Load(**json.loads(load_json))
    contender: Contender = await importlib.import_module(f"adapters.{name}").setup(base_url, db_path)
    try:
        for index in range(load.warmup):
            await converse(contender, f"warmup{index}", 1, load.chunks)
        metrics = await WORKLOADS[workload](contender, load)
    finally:
        await contender.close()
    print(json.dumps(metrics))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
