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
from typing import Any, NoReturn

from adapters import Contender

Metrics = dict[str, float]
QUESTION = "What is 1 + 2?"
ANSWER = "The sum is 3."
ANSWER_MARK = "race: "  # A contender may print lines of its own.


@dataclass(frozen=True)
class Load:
    sessions: int
    turns: int  # in each session
    warmup: int = 3  # untimed one-turn sessions
    chunks: int = 0
    latency_ms: int = 0
    pace_ms: int = 0  # between two deltas
    tls: bool = False
    prefix: str = "s"  # of the sessions' ids


class Clock:
    """CPU is user plus system time over all threads."""

    def __init__(self) -> None:
        self.cpu, self.wall = time.process_time(), time.perf_counter()

    def cpu_ms(self) -> float:
        return (time.process_time() - self.cpu) * 1000

    def wall_ms(self) -> float:
        return (time.perf_counter() - self.wall) * 1000


def answer(value: object) -> None:
    print(f"{ANSWER_MARK}{json.dumps(value)}", flush=True)


async def order() -> Any:
    """The next line of input, or None at its end. The event loop runs meanwhile."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, readable.set)
    await readable.wait()
    loop.remove_reader(sys.stdin)
    return json.loads(sys.stdin.readline() or "null")


def leave() -> NoReturn:
    """Exit without the interpreter's teardown, which is slow with large libraries."""
    sys.stderr.flush()
    os._exit(0)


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
        await converse(contender, f"{load.prefix}{index}", 1)
    return {"cpu_ms": clock.cpu_ms() / load.sessions, "wall_ms": clock.wall_ms() / load.sessions}


def early_turns(load: Load) -> int:
    """The turns of a long session that are taken ahead. Two more precede the clock, to warm what cooled meanwhile."""
    return load.turns - load.turns // 10 - 2


async def long(contender: Contender, load: Load) -> Metrics:
    """CPU per turn over the last tenth of one session."""
    window = load.turns // 10
    await converse(contender, "s0", load.turns - early_turns(load) - window)
    clock = Clock()
    await converse(contender, "s0", window)
    return {"last_cpu_ms": clock.cpu_ms() / window}


async def stream(contender: Contender, load: Load) -> Metrics:
    """The whole turn's CPU, tool call included, over its text deltas."""
    clock = Clock()
    for index in range(load.sessions):
        await converse(contender, f"{load.prefix}{index}", 1, load.chunks)
    return {"cpu_us_per_delta": clock.cpu_ms() * 1000 / (load.sessions * load.chunks)}


async def fanout(contender: Contender, load: Load) -> Metrics:
    clock = Clock()
    await asyncio.gather(*(converse(contender, f"{load.prefix}{index}", load.turns) for index in range(load.sessions)))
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
        if workload == "long":
            await converse(contender, "s0", early_turns(load))
        if workload != "cold":
            answer("ready")
            await order()
        for index in range(load.warmup):
            await converse(contender, f"warmup{index}", 1, load.chunks)
        metrics = await WORKLOADS[workload](contender, load)
    finally:
        await contender.close()
    answer(metrics)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
    leave()
