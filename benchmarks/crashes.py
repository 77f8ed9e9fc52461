"""Kill a process amid turns, workflow runs and tasks, and after each kill hold the store against what it had done.

Exits 1 if a promise was broken. The seed fixes the work and the choice of moments; the scheduler adds its own chance.
It needs fork. For `postgres` and `pgbouncer` it starts servers of its own, as the tests do.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any

from campaign.rounds import Campaign, Findings


def fresh_store(use: str) -> dict[str, Any]:
    if use not in ("postgres", "pgbouncer"):
        return {"use": use}
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from support.postgres import pooled, postgres_dsn

    dsn = postgres_dsn()
    # Through a pooler each kill is followed by a wait for its leases to lapse.
    return {"use": "postgres", **({"dsn": pooled(dsn), "lease": 0.5} if use == "pgbouncer" else {"dsn": dsn})}


def shard(storage: Mapping[str, Any], seed: str, kills: int, evidence: Path | None) -> Findings:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return Campaign(storage, seed, evidence).run(kills)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="sqlite", help="sqlite, jsonl, postgres, pgbouncer, or your module:plugin")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--processes", type=int, default=1, help="share the kills among so many, each with its store")
    parser.add_argument(
        "--evidence", type=Path, help="a folder for the witness's record and the logs of a faulty round"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    arguments = parser.parse_args()
    if not 1 <= (processes := arguments.processes) <= arguments.kills:
        parser.error("give at least one process, and at least one kill for each")
    evidence = arguments.evidence and arguments.evidence.resolve()
    stores = [fresh_store(arguments.store) for _ in range(processes)]
    began, cpu = time.perf_counter(), sum(os.times()[:4])
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        shards = [
            pool.submit(shard, storage, f"{arguments.seed}-{n}", len(range(n, arguments.kills, processes)), evidence)
            for n, storage in enumerate(stores)
        ]
    figures: dict[str, Counter[str]] = defaultdict(Counter)
    faults: set[tuple[str, str]] = set()
    for findings in (each.result() for each in shards):
        faults |= findings.faults
        for title, counts in findings.figures.items():
            figures[title].update(counts)
    figures["totals"]["seconds"] = round(time.perf_counter() - began)
    figures["totals"]["ms of CPU per kill, a server's aside"] = round(
        (sum(os.times()[:4]) - cpu) * 1000 / arguments.kills
    )
    report = {title: dict(sorted(counts.items())) for title, counts in sorted(figures.items())}
    report["faults"] = Counter(kind for kind, _ in sorted(faults))
    if arguments.json:
        print(json.dumps(report))
    else:
        for title, counts in report.items():
            print(f"{title}:", *[f"{value:>10,}  {name}" for name, value in counts.items()] or ["      none"], sep="\n")
    for fault in sorted(faults)[:20]:
        print(*fault, sep=": ", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
