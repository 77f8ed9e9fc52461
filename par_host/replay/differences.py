"""How two requests differ, in what a model would see of them, and whether two runs leave the same behind."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from difflib import unified_diff
from hashlib import sha256
from itertools import islice

from par_host import File, Image, Message, ModelRequest, ParError, SessionEvent, printable
from par_host.replay.recording import Exchange, tells_time, usage_of
from par_host.toolkit.requests import message_of

MAX_LINES = 200
WIDTH = 400
_STAMP = re.compile(r"\d{4}-\d\d-\d\d(?:T\d\d:\d\d:\d\d\+00:00)?")
_REF = re.compile(r"(?<=call read_result with ref=)\d+")  # a seq, in a result that was cut


@dataclass(frozen=True)
class Difference:
    turn: int
    step: int
    seq: int
    """Of the recorded answer to this step or, if the recording has no such step, to the one before."""
    parts: Sequence[str]
    """Of model, instructions, tools, settings, output_schema and messages; or "course" if a request is lacking."""
    diff: str

    def __str__(self) -> str:
        return printable(f"Turn {self.turn}, step {self.step} differs in {', '.join(self.parts)}.\n\n{self.diff}")

    def error(self) -> ParError:
        details = {"turn": self.turn, "step": self.step, "seq": self.seq, "parts": list(self.parts)}
        remedy = "\nUndo the change, or record the conversation again."
        return ParError(str(self), code="replay_differs", remedy=remedy, details=details)


class Comparison:
    """Compares one conversation's requests in turn. It reads only the messages that are new since the last match."""

    def __init__(self) -> None:
        self._matched: Sequence[ModelRequest] = ()

    def of(self, exchange: Exchange, request: ModelRequest, *, model: bool) -> Difference | None:
        whole = new = [exchange.request, request]
        pairs = [*zip(whole, self._matched, strict=False)]
        if pairs and all(now.messages[: len(last.messages)] == last.messages for now, last in pairs):
            new = [replace(now, messages=now.messages[len(last.messages) :]) for now, last in pairs]
        if _compare(exchange, new[0], new[1], model):
            return _compare(exchange, whole[0], whole[1], model)  # The diff shows its place in the whole.
        self._matched = [replace(each, messages=tuple(each.messages)) for each in whole]
        return None


def same_effects(recorded: Sequence[SessionEvent], today: Sequence[SessionEvent]) -> bool:
    """Whether a new turn would find the same after either run. Their requests have matched, so order is settled."""
    return sorted(filter(None, map(_effect, recorded))) == sorted(filter(None, map(_effect, today)))


def _effect(event: SessionEvent) -> str | None:
    data = event.data
    if event.surface_intent:
        message = message_of(event)
        lines = ["the time"] if tells_time(message) else [*_lines(message)]
        return _json([event.surface_intent == "append", lines, data.get("source"), repr(usage_of(data))])
    if event.type in ("turn/start", "request/header", "tool/call") or event.type.startswith("worker/"):
        return None
    if event.type == "turn/resume":  # without who resumed it, and how
        data = {name: value for name, value in data.items() if name not in ("attended", "deps", "results")}
    if event.type == "turn/wait":  # without ids
        calls = [[each["name"], each["arguments"]] for each in data.get("client_calls", ())]
        return _json([event.type, bool(data.get("approvals")), calls])
    return _json([event.type, data])


def _compare(exchange: Exchange, recorded: ModelRequest, request: ModelRequest, model: bool) -> Difference | None:
    then = _parts(recorded, recorded.model, recorded.instructions)
    instructions = _backdated(request.instructions, recorded.instructions)
    now = _parts(request, request.model if model else recorded.model, instructions)
    if not (parts := [name for name in then if then[name] != now[name]]):
        return None
    diff = "\n\n".join(_diff(name, then[name], now[name]) for name in parts)
    return Difference(exchange.turn, exchange.step, exchange.seq, parts, diff)


def lacking(exchange: Exchange, why: str) -> Difference:
    return Difference(exchange.turn, exchange.step, exchange.seq, ["course"], why)


def surplus(last: Exchange) -> Difference:
    return Difference(
        last.turn, last.step + 1, last.seq, ["course"], "The recording ends here; today's run asks again."
    )


def _backdated(instructions: str, recorded: str) -> str:
    """With each `{{current_date}}` and `{{current_time}}` as it read then. Any other date stays."""
    now = datetime.now(UTC)
    today = (now.date().isoformat(), (now - timedelta(hours=1)).date().isoformat())  # a turn may cross midnight
    stamps = iter(_STAMP.findall(recorded))

    def then(match: re.Match[str]) -> str:
        stamp: str = next(stamps, "")
        return stamp if match[0].startswith(today) and len(stamp) == len(match[0]) else match[0]

    return _STAMP.sub(then, instructions)


def _parts(request: ModelRequest, model: str, instructions: str) -> dict[str, str]:
    return {
        "model": model,
        "instructions": instructions,
        "tools": "\n".join(f"{tool.name}: {tool.description}\n{_json(tool.parameters)}" for tool in request.tools),
        "settings": "\n".join(f"{name} = {json.dumps(value)}" for name, value in sorted(request.settings.items())),
        "output_schema": "" if request.output_schema is None else _json(request.output_schema),
        "messages": "\n".join(line for each in request.messages if not tells_time(each) for line in _lines(each)),
    }


def _json(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False, default=dict)


def _lines(message: Message) -> Iterator[str]:
    """Without ids. Content is indented, so that none can pass for the start of a message."""
    yield f"{message.role}{' (error)' if message.is_error else ''}:"
    for part in message.content:
        if isinstance(part, str):
            yield "  " + (_REF.sub("N", part) if message.call_id else part).replace("\n", "\n  ")
        elif isinstance(part := part.as_stored() if isinstance(part, Image) else part, File):
            is_image = part.media_type.startswith("image/")  # A provider gets it as an `Image`, which has no name.
            yield f" file {'' if is_image else part.name} {part.media_type} ({part.digest[:12]})"
        else:
            yield f" image {part.url[:60]} ({sha256(part.url.encode()).hexdigest()[:12]})"
    for call in message.tool_calls:
        yield f" calls {call.name} {call.arguments}"


def _diff(name: str, then: str, now: str) -> str:
    old, new = (text.replace("\r", "\\r").split("\n") if text else [] for text in (then, now))
    found = unified_diff(_wrapped(old), _wrapped(new), f"{name}, recorded", f"{name}, today", lineterm="", n=2)
    lines = list(islice(found, MAX_LINES + 1))
    return "\n".join([*lines[:MAX_LINES], "[More lines differ.]"] if len(lines) > MAX_LINES else lines)


def _wrapped(lines: list[str]) -> list[str]:
    return [line[start : start + WIDTH] for line in lines for start in range(0, len(line) or 1, WIDTH)]
