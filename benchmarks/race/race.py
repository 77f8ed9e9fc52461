"""Race agent runtimes against a mock model on loopback: set them up, measure, print the table, draw the chart."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import chart
import report
from contenders import FIELD, OUTPUT, ROOT, interpreters, versions
from harness import HERE, WORKER_ENV, Json, Worker, model_server, process
from worker import Load, Metrics

# Given a stack, a contender, its Python and a workload, it does the untimed work and returns what takes the sample.
Prepare = Callable[[ExitStack, str, str, str], Callable[[], Metrics]]
FULL = {
    "turn": Load(sessions=200, turns=1),
    "long": Load(sessions=1, turns=200),
    "stream": Load(sessions=5, turns=1, warmup=1, chunks=2000),
    "paced": Load(sessions=2, turns=1, warmup=1, chunks=1000, pace_ms=1),
    "tls": Load(sessions=60, turns=1, tls=True),
    "fanout": Load(sessions=200, turns=3, latency_ms=50),
    "cold": Load(sessions=1, turns=1, warmup=0),
}
QUICK = {
    "turn": Load(sessions=30, turns=1),
    "long": Load(sessions=1, turns=30),
    "stream": Load(sessions=2, turns=1, warmup=1, chunks=1000),
    "paced": Load(sessions=1, turns=1, warmup=1, chunks=100, pace_ms=1),
    "tls": Load(sessions=10, turns=1, tls=True),
    "fanout": Load(sessions=40, turns=1, latency_ms=50),
    "cold": FULL["cold"],
}


def verify(load: Load, stats: Json, before: Json | None = None) -> None:
    """Check that the contender ran every tool and sent the full history in every request."""
    if before:
        stats = {key: stats[key] - before[key] for key in stats} | {"last_messages": stats["last_messages"]}
    turns = load.warmup + load.sessions * load.turns
    expected = {
        "requests": 2 * turns,
        "rejected": 0,
        "right_results": turns,
        "last_messages": 4 * load.turns - 1,
        # Turn k sends 4k-3 messages, then 4k-1; over n turns that sums to 4n^2.
        "total_messages": 4 * load.warmup + load.sessions * 4 * load.turns**2,
        "deltas": turns * load.chunks,
        "pauses": turns * (load.chunks - 1) if load.pace_ms else 0,
        "tls_requests": 2 * turns if load.tls else 0,
    }
    if any(stats[key] != value for key, value in expected.items()):
        raise RuntimeError(f"expected {expected}, the server saw {stats}")


def prepare(
    stack: ExitStack, name: str, python: str, workload: str, load: Load, timeout_s: float
) -> Callable[[], Metrics]:
    """One sample, with a fresh server, process and database."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    shape = {"chunks": load.chunks, "latency_ms": load.latency_ms, "pace_ms": load.pace_ms, "tls": load.tls}
    server = stack.enter_context(model_server(timeout_s * 20, **shape))  # It also waits for the others' samples.
    arguments = [name, workload, json.dumps(asdict(load)), server.url, f"{folder}/sessions.db"]

    def start() -> Worker:
        command = [python, str(HERE / "worker.py"), *arguments]
        return Worker(stack.enter_context(process(command, cwd=folder, **server.trust)), timeout_s)

    def take_cold() -> Metrics:
        started_at = time.monotonic()
        metrics: Metrics = start().last_answer()
        verify(load, server.get("/stats"))
        metrics["wall_ms"] = (metrics.pop("answered_at") - started_at) * 1000
        return metrics

    def take() -> Metrics:
        worker.tell({})
        metrics: Metrics = worker.last_answer()
        verify(load, server.get("/stats"))
        if workload == "long":
            metrics["disk_bytes"] = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        return metrics

    if workload == "cold":
        return take_cold
    worker = start()
    worker.answer()
    return take


def machine() -> str:
    cpu = dict(line.split("\t: ", 1) for line in Path("/proc/cpuinfo").read_text().splitlines() if "\t: " in line)
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu.get('model name', platform.machine())}"
    return f"{cores}, {memory_gb:.0f} GiB, {platform.system()} {platform.release()}"


def save(results: Json, path: Path) -> None:
    """Whole or not at all, so that a run which is cut off keeps what it has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def arguments(
    about: str, known: Sequence[str], field: Sequence[str], workloads: Sequence[str], saved: Path
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("-c", "--contenders", nargs="+", choices=known, default=field)
    parser.add_argument("-w", "--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--quick", action="store_true", help="small sizes, one round; not comparable with full")
    parser.add_argument("--rounds", type=int, help=f"default {report.ROUNDS}, or 1 with --quick")
    parser.add_argument("--python", action="append", default=[], metavar="NAME=PATH", help="skips NAME's set-up")
    parser.add_argument("--timeout", type=float, default=150, help="seconds allowed for each part of a sample")
    parser.add_argument("--json", type=Path, default=saved, help="written after each sample")
    parser.add_argument("--resume", action="store_true", help="take only the samples that the JSON lacks")
    return parser.parse_args()


def run(
    args: argparse.Namespace, loads: Mapping[str, Any], entrants: dict[str, list[str]], prepare: Prepare, setting: Json
) -> Json:
    """Take the samples that are missing, save each, and print the table. `entrants` has each workload's contenders."""
    racing = [name for name in args.contenders if any(name in names for names in entrants.values())]
    if not racing:
        sys.exit("None of these contenders takes part in these workloads.")
    pythons = interpreters(racing, args.python)
    setting = setting | {
        "machine": machine(),
        "versions": {name: versions(name, python) for name, python in pythons.items()},
        "quick": args.quick,
        "loads": {workload: asdict(load) for workload, load in loads.items()},
    }
    results: Json = {
        **setting,
        "samples": {workload: {name: [] for name in names} for workload, names in entrants.items()},
        "failures": [],
    }
    if args.resume and args.json.exists():
        results = json.loads(args.json.read_text())
        if changed := [key for key in setting if results.get(key) != setting[key]]:
            sys.exit(f"{args.json} has other {' and '.join(changed)}, so it cannot be resumed.")

    def heat(round_: int, workload: str, names: list[str]) -> None:
        """All prepare side by side. Then each is timed alone, while the others wait."""
        with ExitStack() as stack:
            stacks = {name: stack.enter_context(ExitStack()) for name in names}
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                ready = {name: pool.submit(prepare, stacks[name], name, pythons[name], workload) for name in names}
            for name in names:
                label = f"round {round_ + 1} {workload} {name}"
                try:
                    with stacks[name]:
                        metrics = ready[name].result()()
                except (RuntimeError, BrokenPipeError, subprocess.TimeoutExpired) as error:
                    results["failures"].append(f"{label}: {error}")
                    print(f"FAILED {label}: {error}", file=sys.stderr)
                else:
                    sample = {key: round(value, 3) for key, value in metrics.items()}
                    results["samples"][workload][name].append(sample)
                    print(f"{label}: {json.dumps(sample)}", file=sys.stderr)
                save(results, args.json)

    for round_ in range(args.rounds or (1 if args.quick else report.ROUNDS)):
        for workload, names in entrants.items():
            due = [name for name in names if len(results["samples"][workload][name]) <= round_]
            heat(round_, workload, due[::-1] if round_ % 2 else due)  # so that drift favours no one

    print(f"{report.text(results)}\n\nThe samples are in {args.json}.")
    return results


def main() -> int:
    args = arguments(__doc__, [*FIELD, "floor"], FIELD, list(FULL), OUTPUT / "results.json")
    loads = {workload: (QUICK if args.quick else FULL)[workload] for workload in args.workloads}
    results = run(
        args,
        loads,
        dict.fromkeys(loads, args.contenders),
        lambda stack, name, python, workload: prepare(stack, name, python, workload, loads[workload], args.timeout),
        {"storage": WORKER_ENV["RACE_STORAGE"]},
    )
    if report.is_complete(results):
        (ROOT / "docs/speed.svg").write_text(chart.draw(results))
        print("The chart is in docs/speed.svg.")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
