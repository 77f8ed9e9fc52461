"""Race agent runtimes against a mock model on loopback: set them up, measure, print the table, draw the chart."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import chart
import report
from contenders import CONTENDERS, FIELD, OUTPUT, ROOT, interpreters, versions
from harness import HERE, WORKER_ENV, Json, model_server, process, result_of
from worker import Load, Metrics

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


def verify(load: Load, stats: Json) -> None:
    """Check that the contender ran every tool and sent the full history in every request."""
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


def measure(name: str, python: str, workload: str, load: Load, timeout_s: float) -> Metrics:
    """One sample, with a fresh server, process and database."""
    serving = model_server(
        timeout_s + 10, chunks=load.chunks, latency_ms=load.latency_ms, pace_ms=load.pace_ms, tls=load.tls
    )
    with tempfile.TemporaryDirectory() as folder, serving as server:
        arguments = [name, workload, json.dumps(asdict(load)), server.url, f"{folder}/sessions.db"]
        started_at = time.monotonic()
        with process([python, str(HERE / "worker.py"), *arguments], cwd=folder, **server.trust) as worker:
            metrics: Metrics = result_of(worker, timeout_s)
        verify(load, server.get("/stats"))
        if workload == "cold":
            metrics["wall_ms"] = (metrics.pop("answered_at") - started_at) * 1000
        if workload == "long":
            metrics["disk_bytes"] = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        return metrics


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--contenders", nargs="+", choices=list(CONTENDERS), default=FIELD)
    parser.add_argument("-w", "--workloads", nargs="+", choices=list(FULL), default=list(FULL))
    parser.add_argument("--quick", action="store_true", help="small sizes, one round; not comparable with full")
    parser.add_argument("--rounds", type=int, help=f"default {report.ROUNDS}, or 1 with --quick")
    parser.add_argument("--python", action="append", default=[], metavar="NAME=PATH", help="skips NAME's set-up")
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed for one sample")
    parser.add_argument("--json", type=Path, default=OUTPUT / "results.json", help="written after each sample")
    parser.add_argument("--resume", action="store_true", help="take only the samples that the JSON lacks")
    args = parser.parse_args()

    pythons = interpreters(args.contenders, args.python)
    loads = {workload: (QUICK if args.quick else FULL)[workload] for workload in args.workloads}
    setting = {
        "machine": machine(),
        "storage": WORKER_ENV["RACE_STORAGE"],
        "versions": {name: versions(name, python) for name, python in pythons.items()},
        "quick": args.quick,
        "loads": {workload: asdict(load) for workload, load in loads.items()},
    }
    results: Json = {
        **setting,
        "samples": {workload: {name: [] for name in pythons} for workload in loads},
        "failures": [],
    }
    if args.resume and args.json.exists():
        results = json.loads(args.json.read_text())
        if changed := [key for key in setting if results[key] != setting[key]]:
            parser.error(f"{args.json} has other {' and '.join(changed)}, so it cannot be resumed")

    for round_ in range(args.rounds or (1 if args.quick else report.ROUNDS)):
        for workload, load in loads.items():
            for name in reversed(pythons) if round_ % 2 else pythons:  # so that drift favours no one
                samples = results["samples"][workload][name]
                if len(samples) > round_:
                    continue
                label, started_at = f"round {round_ + 1} {workload} {name}", time.monotonic()
                try:
                    metrics = measure(name, pythons[name], workload, load, args.timeout)
                except (RuntimeError, subprocess.TimeoutExpired) as error:
                    results["failures"].append(f"{label}: {error}")
                    print(f"FAILED {label}: {error}", file=sys.stderr)
                else:
                    metrics["sample_s"] = time.monotonic() - started_at
                    samples.append({key: round(value, 3) for key, value in metrics.items()})
                    print(f"{label}: {json.dumps(samples[-1])}", file=sys.stderr)
                save(results, args.json)

    print(f"{report.text(results)}\n\nThe samples are in {args.json}.")
    if report.is_complete(results):
        (ROOT / "docs/speed.svg").write_text(chart.draw(results))
        print("The chart is in docs/speed.svg.")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
