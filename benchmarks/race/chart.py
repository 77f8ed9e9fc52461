"""Draw a saved race. usage: python benchmarks/race/chart.py RESULTS.json > docs/speed.svg"""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from contenders import CONTENDERS, FIELD
from harness import Json
from report import MEASURES, Measure, number, rounds

COLUMNS, LABELS, PANEL_WIDTH, PANEL_HEIGHT, BAR, ROW, HEAD = 4, 96, 196, 156, 132, 19, 44
# Mid-tones on no background, which read on a light page and on a dark one.
STYLE = (
    "text{font:12px system-ui,-apple-system,'Segoe UI',Helvetica,Arial,sans-serif;fill:#768390}"
    "rect{fill:#768390;opacity:.4}.title,.par{font-weight:600}.par{fill:#2f81f7;opacity:1}"
    ".note{font-size:11px}.name{text-anchor:end}"
)


def label(x: float, y: float, words: str, classes: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" class="{classes}">{escape(words)}</text>'


def panel(measure: Measure, results: Json, x: int, y: int) -> Iterator[str]:
    """One bar for each contender, on a linear scale from zero."""
    medians = measure.medians(results)
    yield label(x, y + 14, measure.title, "title")
    yield label(x, y + 30, f"{measure.unit}, {'more' if measure.more_is_better else 'less'} is better", "note")
    for row, name in enumerate(FIELD):
        top, kind = y + HEAD + row * ROW, "par" if name == "par" else "peer"
        if x == LABELS:
            yield label(x - 10, top + 10, CONTENDERS[name].label, f"name {kind}")
        if name in medians:
            width = BAR * medians[name] / max(medians.values())
            yield f'<rect x="{x}" y="{top}" width="{width:.1f}" height="12" rx="2" class="{kind}"/>'
            yield label(x + width + 6, top + 10, number(medians[name]), kind)


def draw(results: Json) -> str:
    measures = [measure for measure in MEASURES if measure.medians(results)]
    width, height = LABELS + COLUMNS * PANEL_WIDTH, -(-len(measures) // COLUMNS) * PANEL_HEIGHT + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        "<title>The speed and memory of par and other agent runtimes</title>",
        f"<style>{STYLE}</style>",
    ]
    for index, measure in enumerate(measures):
        row, column = divmod(index, COLUMNS)
        parts += panel(measure, results, LABELS + column * PANEL_WIDTH, row * PANEL_HEIGHT)
    method = f"{rounds(results)} against a mock model. A turn is two model calls and a tool call, and is stored."
    return "\n".join([*parts, label(LABELS, height - 6, method, "note"), "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_text())) if len(sys.argv) == 2 else sys.exit(__doc__))
