"""Progress on stderr: one line redrawn on a terminal, and a line for every fifth elsewhere."""

import sys
from contextlib import suppress
from typing import Self


class Progress:
    def __init__(self) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown: tuple[str, int] | None = None
        self._line_is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_line()

    def note(self, text: str) -> None:
        self._end_line()
        _write(f"{text}\n")

    def advance(self, label: str, fraction: float) -> None:
        percent = int(fraction * 100)
        step = percent if self._terminal else percent // 20
        if self._shown == (label, step):
            return
        self._shown, self._line_is_open = (label, step), self._terminal
        _write(f"\r{label}: {percent:3}%" if self._terminal else f"{label}: {percent}%\n")
        if percent == 100:
            self._end_line()

    def _end_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            _write("\n")


def _write(text: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # a closed pipe is no reason to drop a download
            print(text, end="", file=sys.stderr, flush=True)
