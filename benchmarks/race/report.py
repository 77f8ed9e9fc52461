"""Print the table of a saved race. usage: python benchmarks/race/report.py RESULTS.json"""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from contenders import CONTENDERS, FIELD, PEERS
from harness import Json

ROUNDS = 3


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    workload: str
    metric: str
    target: float | None  # for par ÷ best peer
    more_is_better: bool = False
    field: Sequence[str] = tuple(FIELD)  # who takes part

    def medians(self, results: Json) -> dict[str, float]:
        samples = results["samples"].get(self.workload, {})
        return {name: statistics.median(run[self.metric] for run in runs) for name, runs in samples.items() if runs}

    def ratio(self, results: Json) -> float | None:
        medians = self.medians(results)
        peers = [medians[name] for name in PEERS if name in medians]
        best = (max if self.more_is_better else min)(peers, default=0)
        return medians["par"] / best if best and "par" in medians else None

    def is_settled(self, results: Json) -> bool:
        """Whether par and every peer ran enough rounds of it, at full size and on like stores."""
        samples = results["samples"].get(self.workload, {})
        enough = all(len(samples.get(name, ())) >= ROUNDS for name in self.field)
        return enough and not results["quick"] and results.get("storage", "sqlite") == "sqlite"

    def judgement(self, results: Json) -> list[str]:
        """The ratio, the target and whether it holds."""
        ratio = self.ratio(results)
        shown = "-" if ratio is None else f"{ratio:.3g}"
        if self.target is None:
            return [shown, "none", "-"]
        target = f"{'≥' if self.more_is_better else '≤'} {self.target:g}"
        if ratio is None:
            return [shown, target, "-"]
        holds = ratio >= self.target if self.more_is_better else ratio <= self.target
        doubt = "" if self.is_settled(results) else " (provisional)"
        return [shown, target, ("yes" if holds else "no") + doubt]


MEASURES = [
    Measure("CPU per turn", "ms", "turn", "cpu_ms", 0.3),
    Measure("CPU per turn, 181-200", "ms", "long", "last_cpu_ms", 0.05),
    Measure("CPU per streamed delta", "µs", "stream", "cpu_us_per_delta", 0.2),
    Measure("CPU per paced delta", "µs", "paced", "cpu_us_per_delta", None),
    Measure("CPU per turn over TLS", "ms", "tls", "cpu_ms", None),
    Measure("Rate of 200 sessions", "turns/s", "fanout", "turns_per_s", 8, more_is_better=True),
    Measure("Cold start to first answer", "ms", "cold", "wall_ms", 0.3),
    Measure("Memory of 200 sessions", "peak MB", "fanout", "peak_rss_mb", 0.5),
]


def durable_measures() -> Iterator[Measure]:
    queues, graphs, agents = ("par", "dbos"), ("par", "dbos", "langgraph"), ("par", "langgraph", "pydantic_ai_dbos")
    for store, name in ("sqlite", "SQLite"), ("postgres", "PostgreSQL"):
        for workload, each, target, field in (
            ("steps", "step", 0.5, graphs),
            ("backlog-100", "task of 100", None, queues),
            ("backlog-500", "task of 500", 0.5, queues),
        ):
            cpu = Measure(f"{name}: CPU per {each}", "ms", f"{store}-{workload}", "cpu_ms", target, field=field)
            yield cpu
            if store == "postgres":
                yield replace(cpu, title=f"{name}: server's CPU per {each}", metric="server_cpu_ms", target=None)
            yield replace(cpu, title=f"{name}: wall time per {each}", metric="wall_ms", target=None)
        yield Measure(f"{name}: CPU when idle", "%", f"{store}-idle", "cpu_percent", None, field=queues)
    yield Measure("PostgreSQL: server's CPU when idle", "%", "postgres-idle", "server_cpu_percent", None, field=queues)
    for title, unit, metric in (
        ("CPU per turn", "ms", "cpu_ms"),
        ("server's CPU per turn", "ms", "server_cpu_ms"),
        ("rate of one worker", "turns/s", "one_worker_turns_per_s"),
        ("rate of two workers", "turns/s", "two_workers_turns_per_s"),
    ):
        yield Measure(f"PostgreSQL: {title}", unit, "postgres-turn", metric, None, unit == "turns/s", agents)


DURABLE_MEASURES = list(durable_measures())


def is_complete(results: Json) -> bool:
    return all(measure.is_settled(results) for measure in MEASURES)


def rounds(results: Json) -> str:
    counts = [len(runs) for samples in results["samples"].values() for runs in samples.values()]
    span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
    return f"Medians of {span} interleaved round{'s' * (span != '1')}{' at reduced sizes' * results['quick']}"


def number(value: float) -> str:
    return format(value, ",.0f" if value >= 100 else ".1f" if value >= 2 else ".2f")


def text(results: Json) -> str:
    names = list(results["versions"])
    rows = [["Measure", *(CONTENDERS[name].label for name in names), "par ÷ best peer", "Target", "Holds"]]
    for measure in MEASURES + DURABLE_MEASURES:
        if medians := measure.medians(results):
            figures = [number(medians[name]) if name in medians else "-" for name in names]
            rows.append([f"{measure.title}, {measure.unit}", *figures, *measure.judgement(results)])
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    stores = {"storage": "par's storage:", "postgres": "PostgreSQL"}
    notes = [f"{label} {results[key]}." for key, label in stores.items() if key in results]
    lines += ["", " ".join([f"{rounds(results)} on {results['machine']}.", *notes]), ""]
    for name, versions in results["versions"].items():
        lines.append(f"- {CONTENDERS[name].label}: {', '.join(map(' '.join, versions.items()))}")
    return "\n".join([*lines, *(f"FAILED {failure}" for failure in results["failures"])])


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())) if len(sys.argv) == 2 else sys.exit(__doc__))
