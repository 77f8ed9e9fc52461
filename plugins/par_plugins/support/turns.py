"""A turn on the command line: which agent takes it, and how it is shown."""

import json
import sys
from argparse import ArgumentParser
from typing import TextIO

from par_host import Host, ParError, Run, RunEvent, RunResult, printable
from par_plugins.support.terminal import brief, note

_UNFINISHED = {
    "length": "The answer was cut off at the model's token limit.",
    "refusal": "The model refused to answer.",
}
_PREVIEW_LENGTH = 38  # even wide characters then fit in 80 columns


def add_turn_options(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="NAME", help="default: the only agent, or else `assistant`")
    parser.add_argument("--session", metavar="ID", help="continue this session, or create it (default: a new one)")


def choose_agent(host: Host, name: str | None) -> str:
    if name is not None:
        return host.agents.get(name).name
    names = [agent.name for agent in host.agents.list()]
    if not names:
        remedy = 'Add an [agents.assistant] table with model = "<provider>/<model>".'
        raise ParError("The composition has no agent.", code="unknown_agent", remedy=remedy)
    if len(names) > 1 and "assistant" not in names:
        remedy = f"Choose one with --agent: {', '.join(sorted(names))}."
        raise ParError("There are several agents, and none is named 'assistant'.", code="unknown_agent", remedy=remedy)
    return names[0] if len(names) == 1 else "assistant"


class TurnView:
    """Shows the answer on `out` (None: nowhere), and activity on stderr.

    A terminal gets text as it comes. A pipe or file gets only the final answer, since until the turn ends any text
    may be withdrawn by a retry or prove to be a preface to a tool call; meanwhile a terminal on stderr previews it.
    """

    def __init__(self, out: TextIO | None) -> None:
        self.asked_model = False
        self._out = out
        self._live = out if out and out.isatty() else None
        self._preview = self._live is None and sys.stderr.isatty()
        self._text = ""
        """What this attempt has said so far."""
        self._line_open = False

    async def follow(self, run: Run) -> RunResult:
        try:
            async for event in run:
                self._show(event)
            result = await run.result()
        finally:
            self._end_line()
        # A hook may have changed the answer since it streamed.
        if self._out and result.text and not (self._live and self._text == result.text):
            text = printable(result.text) if self._live else result.text
            print(text, end="" if text.endswith("\n") else "\n", file=self._out, flush=True)
        if result.status == "waiting":
            note("The turn is waiting for a decision.")
        elif result.finish != "stop":
            note(_UNFINISHED.get(result.finish, f"The answer ended in {result.finish!r}."))
        return result

    def _show(self, event: RunEvent) -> None:
        if event.type == "text_delta":
            self._add(event.text)
        elif event.type == "step_started":
            self.asked_model = True
            self._end_text()
        elif event.type == "attempt_reset":
            withdrawn = self._live and self._text
            self._end_text()
            note("[retry] The text above is withdrawn." if withdrawn else "[retry] Asking the model again.")
        elif event.type == "tool_started":
            self._end_text()
            arguments = json.dumps(dict(event.arguments), ensure_ascii=False, default=str)
            note(f"[tool] {brief(event.name)} {brief(arguments)}")
        elif event.type == "tool_finished":
            self._end_text()
            note(f"[tool] {brief(event.name)} {'failed:' if event.is_error else '->'} {brief(event.content)}")

    def _add(self, text: str) -> None:
        self._text += text
        if self._live and (shown := printable(text)):
            print(shown, end="", file=self._live, flush=True)
            self._line_open = not shown.endswith("\n")
        elif self._preview:
            tail = " ".join(printable(self._text[-_PREVIEW_LENGTH:]).split())[-_PREVIEW_LENGTH:]
            print(f"\r\x1b[K{tail}", end="", file=sys.stderr, flush=True)
            self._line_open = True

    def _end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            print("\n" if self._live else "\r\x1b[K", end="", file=self._live or sys.stderr, flush=True)

    def _end_text(self) -> None:
        """The text so far is not the answer."""
        self._end_line()
        self._text = ""
