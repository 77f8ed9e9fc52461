"""Print the table of a saved race. usage: python benchmarks/race/report.py RESULTS.json"""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from contenders import CONTENDERS, FIELD, PEERS
from harness import Json

ROUNDS = 5


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    workload: str
    metric: str
    target: float | None  # for par ÷ best peer
    more_is_better: bool = False

    def medians(self, results: Json) -> dict[str, float]:
        samples = results["samples"].get(self.workload, {})
        return {name: statistics.median(run[self.metric] for run in runs) for name, runs in samples.items() if runs}

    def ratio(self, results: Json) -> float | None:
        medians = self.medians(results)
        peers = [medians[name] for name in PEERS if name in medians]
        return medians["par"] / (max if self.more_is_better else min)(peers) if peers and "par" in medians else None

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
        doubt = "" if is_settled(results, self.workload) else " (provisional)"
        return [shown, target, ("yes" if holds else "no") + doubt]


MEASURES = [
    Measure("CPU per turn", "ms", "turn", "cpu_ms", 0.4),
    Measure("CPU per turn, 181-200", "ms", "long", "last_cpu_ms", 0.1),
    Measure("CPU per streamed delta", "µs", "stream", "cpu_us_per_delta", 0.3),
    Measure("CPU per paced delta", "µs", "paced", "cpu_us_per_delta", 0.8),
    Measure("CPU per turn over TLS", "ms", "tls", "cpu_ms", None),
    Measure("Rate of 200 sessions", "turns/s", "fanout", "turns_per_s", 5, more_is_better=True),
    Measure("Cold start to first answer", "ms", "cold", "wall_ms", 0.4),
    Measure("Memory of 200 sessions", "peak MB", "fanout", "peak_rss_mb", 0.6),
]


def is_settled(results: Json, workload: str) -> bool:
    """Whether par and every peer ran enough rounds of it, at full size and on SQLite."""
    samples = results["samples"].get(workload, {})
    enough = all(len(samples.get(name, ())) >= ROUNDS for name in FIELD)
    return enough and not results["quick"] and results["storage"] == "sqlite"


def is_complete(results: Json) -> bool:
    return all(is_settled(results, measure.workload) for measure in MEASURES)


def rounds(results: Json) -> str:
    counts = [len(runs) for samples in results["samples"].values() for runs in samples.values()]
    span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
    return f"Medians of {span} interleaved round{'s' * (span != '1')}{' at reduced sizes' * results['quick']}"


def number(value: float) -> str:
    return format(value, ",.0f" if value >= 100 else ".1f")


def text(results: Json) -> str:
    names = list(results["versions"])
    rows = [["Measure", *(CONTENDERS[name].label for name in names), "par ÷ best peer", "Target", "Holds"]]
    for measure in MEASURES:
        if medians := measure.medians(results):
            figures = [number(medians[name]) if name in medians else "-" for name in names]
            rows.append([f"{measure.title}, {measure.unit}", *figures, *measure.judgement(results)])
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    lines += ["", f"{rounds(results)} on {results['machine']}. par's storage: {results['storage']}.", ""]
    for name, versions in results["versions"].items():
        lines.append(f"- {CONTENDERS[name].label}: {', '.join(map(' '.join, versions.items()))}")
    return "\n".join([*lines, *(f"FAILED {failure}" for failure in results["failures"])])


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())) if len(sys.argv) == 2 else sys.exit(__doc__))
