"""What a session has spent, folded from its log. It holds tokens and no money, since a run may bring its own prices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from par_host import SessionEvent, SessionHeader, Usage

# For an answer whose usage is unknown. Both err on the high side for ordinary input.
_BYTES_PER_TOKEN = 3
_TOKENS_PER_IMAGE = 1500


@dataclass(slots=True)
class Tally:
    calls: int = 0
    usage: dict[str, Usage] = field(default_factory=dict)
    """By model."""


@dataclass(slots=True)
class Spent:
    turn: Tally = field(default_factory=Tally)
    session: Tally = field(default_factory=Tally)
    model: str = ""
    """The one that answered last."""
    header_tokens: int = 0
    history_tokens: int = 0
    """With `header_tokens`, an estimate of the next request."""

    def add(self, usage: Usage, calls: int, model: str | None = None) -> None:
        model = model or self.model
        for tally in self.turn, self.session:
            tally.calls += calls
            tally.usage[model] = usage + tally.usage.get(model)


class Spending:
    """The projection. A message that replaces others, as a summary does, was no call."""

    def initial(self, header: SessionHeader) -> Spent:
        return Spent()

    def apply(self, spent: Spent, event: SessionEvent) -> Spent:
        data, appended = event.data, event.surface_intent == "append"
        if event.type == "turn/start":
            spent.turn = Tally()
        elif event.type == "request/header":
            spent.header_tokens = _tokens_in(str(data))
            spent.model = spent.model or data["model"]
        elif event.type == "turn/usage":
            if usage := _reported(data):
                spent.add(usage, calls=0, model=data.get("model"))
        elif event.type == "assistant/message" and appended and (model := data.get("model")):
            spent.model = model
            if usage := _reported(data):
                spent.history_tokens = max(0, usage.total_tokens - spent.header_tokens)
            else:
                usage = Usage(spent.header_tokens + spent.history_tokens, _estimate(data))
                spent.history_tokens += usage.output_tokens
            spent.add(usage, calls=1)
        else:
            if appended:
                spent.history_tokens += _estimate(data)
            if event.type == "tool/result" and (appended or not event.surface_intent) and (usage := _reported(data)):
                spent.add(usage, calls=0)  # a sub-agent's total names no model, so it goes to the one that called
        return spent


def _reported(data: Mapping[str, Any]) -> Usage | None:
    counts = data.get("usage")
    if not isinstance(counts, dict):
        return None
    usage = Usage.from_counts(counts)
    return usage if usage.total_tokens else None  # some servers write zeros for "unknown"


def _estimate(message: Mapping[str, Any]) -> int:
    content = message["content"]
    parts = [content] if isinstance(content, str) else list(content)
    parts += [str(message[key]) for key in ("reasoning", "tool_calls") if message.get(key)]
    return sum(_tokens_in(part) if isinstance(part, str) else _TOKENS_PER_IMAGE for part in parts)


def _tokens_in(text: str) -> int:
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + 1
