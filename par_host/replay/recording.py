"""A conversation's log, arranged for playing it again."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from par_host import (
    ALL_SCOPES,
    AnyScope,
    File,
    Host,
    Image,
    Message,
    ModelRequest,
    ModelResponse,
    ParError,
    Replace,
    SessionEvent,
    SessionHeader,
    SessionService,
    Usage,
)
from par_host.toolkit.requests import Requests, message_of, parts_of

MAX_BYTES = 2**30
_RUNTIME = ("turn/", "request/", "user/", "assistant/", "tool/", "session/")
_SUMMARY = re.compile(r"\[Summary of earlier messages\]\n(.*)(?<!\[Earlier messages were dropped\.\])", re.S)


@dataclass
class Said:
    """Input, with the (source, text) pairs that were logged ahead of it."""

    parts: Sequence[str | Image | File]
    context: Sequence[tuple[str, str]] = ()
    is_correction: bool = False


@dataclass
class Lead:
    """What happened on the way to a model call."""

    said: list[Said] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)
    effects: list[SessionEvent] = field(default_factory=list)
    """What tools logged for themselves, such as that a skill was loaded."""
    spending: list[SessionEvent] = field(default_factory=list)
    """What calls that are no steps have cost, such as summaries and sub-agents."""


@dataclass
class Exchange:
    turn: int
    step: int
    seq: int
    lead: Lead
    header: ModelRequest
    """The request without its messages."""
    history: Sequence[Message]
    """Its first `length` are the request's messages. Later exchanges share it, for as long as they only add to it."""
    length: int
    response: ModelResponse

    @property
    def request(self) -> ModelRequest:
        return replace(self.header, messages=tuple(self.history[: self.length]))


@dataclass
class Stretch:
    """One run: from a turn's start or resume until it ends, waits or is cut off."""

    first: SessionEvent
    call: dict[str, Any]
    """The data of the turn's `turn/start`."""
    exchanges: list[Exchange] = field(default_factory=list)
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    completed: bool = False
    wait: Lead | None = None
    """What happened after its last answer, if it ended by waiting."""


class Recording:
    def __init__(self, header: SessionHeader, events: Sequence[SessionEvent]) -> None:
        self.header, self.events = header, events
        self._files: dict[File, File] = {}
        self.stretches = [stretch for stretch in _stretches(events) if stretch.exchanges]
        self.exchanges = [exchange for stretch in self.stretches for exchange in stretch.exchanges]
        if not self.exchanges:
            cause = f"The session {header.id!r} holds no answer of a model."
            raise ParError(cause, code="nothing_to_replay", remedy="Name a conversation that has one.")

    @classmethod
    async def stored(cls, sessions: SessionService, id: str, scope: AnyScope) -> Self:
        tip = await sessions.tip(id, scope=scope)
        events = await sessions.read(id, 0, tip.seq, scope=scope)
        recording = cls(tip.header, events)
        for event in events:
            for part in message_of(event).content if event.surface_intent else ():
                if isinstance(part, File) and part not in recording._files:
                    file = File.from_part(part.to_part(), partial(sessions.read_file, id, scope=tip.header.scope))
                    await file.read()
                    recording._files[part] = file
        return recording

    def loaded(self, parts: Iterable[Any]) -> list[Any]:
        """The parts of a message or of an event, with each file as one that has its bytes."""
        found = [parts_of([part])[0] if isinstance(part, dict) else part for part in parts]
        return [self._files.get(part, part) if isinstance(part, File) else part for part in found]

    def data_of(self, event: SessionEvent) -> dict[str, Any]:
        """To append to another session."""
        key = {"user/message": "content", "tool/result": "files"}.get(event.type, "")
        parts = event.data.get(key) if event.surface_intent else None
        return {**event.data, key: self.loaded(parts)} if isinstance(parts, list) else event.data

    @classmethod
    async def exported(cls, path: Path, scope: AnyScope = ALL_SCOPES) -> Self:
        """The file is checked as an import would, by a host that stores nothing."""
        unused = ("session_query", "memory", "approvals", "tools", "agents", "workflows", "tasks")
        services = {"session_storage": {"use": "memory"}, **{name: {"enabled": False} for name in unused}}
        async with Host.from_dict({"services": services}) as host:
            try:
                if path.stat().st_size > MAX_BYTES:
                    raise ParError(f"{path} is over the limit of 1 GB.", remedy="Check that it is the file you meant.")
                with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as lines:
                    imported = await host.sessions.import_(lines)
            except OSError as error:
                raise ParError(
                    f"{path} cannot be read: {error.strerror}.", remedy="Name an exported session."
                ) from None
            except UnicodeError:
                remedy = "Save it as UTF-8, or export it again with -o FILE."
                raise ParError(f"{path} is not Unicode text.", code="invalid_export", remedy=remedy) from None
            return await cls.stored(host.sessions, imported.header.id, scope)


def tells_time(message: Message) -> bool:
    """Whether it is the note that stands in for a later `{{current_time}}`."""
    return message.source == "agents" and message.text.startswith("It is now ")


def usage_of(data: dict[str, Any]) -> Usage | None:
    return Usage.from_counts(data["usage"]) if "usage" in data else None


def _stretches(events: Sequence[SessionEvent]) -> list[Stretch]:
    stretches: list[Stretch] = []
    requests, lead, turn, step = Requests(), Lead(), 0, 0
    stretch: Stretch | None = None
    context: list[tuple[str, str]] = []
    pending: set[str] = set()
    history: list[Message] = []
    for event in events:
        kind, data = event.type, event.data
        if kind in ("turn/start", "turn/resume"):
            turn, step, call = (turn + 1, 0, data) if kind == "turn/start" else (turn, step, stretches[-1].call)
            stretches.append(stretch := Stretch(event, call))
            lead, context = Lead(), []
        elif kind == "tool/result" and event.surface_intent == "append":
            pending.discard(data["call_id"])
            if stretch:
                stretch.results[data["call_id"]] = data
        elif stretch is None:
            pass  # what lies between runs is history for the next
        elif kind in ("turn/end", "turn/wait"):
            stretch.wait = lead if kind == "turn/wait" else None
            stretch.completed, stretch = data.get("status") == "completed", None
        elif request := requests.answered_by(event):
            message, step = message_of(event), step + 1
            finish: Any = "length" if data.get("finish") == "cancelled" else data.get("finish", "stop")
            response = ModelResponse(message, finish, usage_of(data), data.get("model", ""))
            if list(request.messages[: len(history)]) != history:
                history = []
            history += request.messages[len(history) :]
            header = replace(request, messages=())
            stretch.exchanges.append(Exchange(turn, step, event.seq, lead, header, history, len(history), response))
            lead, context, pending = Lead(), [], {call.id for call in message.tool_calls}
        elif kind == "user/message":
            message = message_of(event)
            if isinstance(event.surface_intent, Replace) and message.source:
                lead.summaries += [found[1]] if (found := _SUMMARY.fullmatch(message.text)) else []
            elif message.source is None or "is_input" in data:
                lead.said.append(Said(message.content, context))
                context = []
            elif message.source != "agents" and "regenerates" in stretch.call and not stretch.exchanges and lead.said:
                lead.said[-1].context = [*lead.said[-1].context, (message.source, message.text)]
            elif message.source != "agents":
                context.append((message.source, message.text))
            elif _is_correction(stretch, lead) and not tells_time(message):
                lead.said.append(Said(message.content, is_correction=True))
        elif kind == "turn/usage":
            lead.spending.append(event)
        elif pending and not kind.startswith(_RUNTIME):
            lead.effects.append(event)
        requests.apply(event)
    return stretches


def _is_correction(stretch: Stretch, lead: Lead) -> bool:
    """Of an answer that the call's own type refused. The log has that type's schema, but not its validators."""
    if "output_schema" not in stretch.call or not stretch.exchanges or lead.said:
        return False
    response = stretch.exchanges[-1].response
    return not response.message.tool_calls and response.finish != "length"
