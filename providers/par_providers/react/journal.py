"""How a turn is written into its session, and read back."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from par_host import Image, LogicalSession, ModelResponse, ParError, RunResult, Step, Turn, Usage

PAGE = 256
CUT_SHORT = ("length", "refusal")


def digest(request_id: str, agent: str, parts: Sequence[str | Image]) -> str:
    """Tells a repeat from another request, without storing input that a plugin is about to mask."""
    return hashlib.sha256(json.dumps([request_id, agent, _content(parts)]).encode()).hexdigest()


def start_turn(session: LogicalSession, turn: Turn, request: dict[str, str]) -> None:
    session.append("turn/start", {"agent": turn.run.agent, **request}, status="running")
    try:
        for source, text in turn.context:
            session.append("user/message", {"content": text, "source": source}, "append")
        session.append("user/message", {"content": _content(turn.input)}, "append")
    except ParError as error:
        abort_turn(session, error)
        raise


def resume_turn(session: LogicalSession) -> None:
    session.append("turn/resume", {}, status="running")


def end_turn(session: LogicalSession, status: str, **more: Any) -> None:
    session.repair()
    session.append("turn/end", {"status": status, **more}, status=status)


def abort_turn(session: LogicalSession, error: BaseException) -> None:
    if isinstance(error, asyncio.CancelledError) or not isinstance(error, Exception):
        end_turn(session, "cancelled")
    else:
        failure = ParError.wrap(error, "The turn")
        facts = {"category": failure.category, "code": failure.code, "message": failure.message[:2000]}
        end_turn(session, "failed", error=facts)


def note_request(step: Step) -> None:
    """With the surface, the latest header is the whole request. It is logged only when it changes."""
    header = {
        "model": step.model,
        "instructions": step.instructions,
        "tools": [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in step.tools],
        "settings": {name: list(value) if type(value) is tuple else value for name, value in step.settings.items()},
    }
    if header != step.session.request_header:
        step.session.append("request/header", header)


def note_response(session: LogicalSession, response: ModelResponse, seconds: float) -> dict[str, Any]:
    message, usage = response.message, response.usage
    data: dict[str, Any] = {
        "content": message.text,
        "model": response.model,
        "finish": response.finish,
        "ms": round(seconds * 1000),
    }
    if message.tool_calls:
        data["tool_calls"] = [
            {"id": call.id, "name": call.name, "arguments": call.arguments, "provider_id": call.provider_id}
            for call in message.tool_calls
        ]
    for name in ("provider", "reasoning", "state"):
        if value := getattr(message, name):
            data[name] = value
    if usage:
        data["usage"] = {name: count for name in Usage.__slots__ if (count := getattr(usage, name))}
    return session.append("assistant/message", data, "append").data


async def has_input(session: LogicalSession) -> bool:
    """Whether the latest turn got as far as logging its input, without which it cannot be continued."""
    if session.turn is None or session.turn.steps:
        return session.turn is not None
    events = await session.snapshot_events(session.turn.start)
    return any(event.type == "user/message" and "source" not in event.data for event in events)


async def logged_answer(session: LogicalSession) -> dict[str, Any] | None:
    """The latest turn's last response, if only its `turn/end` is missing."""
    if not (session.turn and session.turn.steps):
        return None
    surface = session.surface
    asked = [seq for seq, message in zip(surface.seqs, surface.messages, strict=True) if message.role == "assistant"]
    event = await session.event_at(asked[-1]) if asked else None
    if event is None or event.surface_intent != "append" or event.seq < session.turn.start:
        return None
    final = event.data.get("finish") in CUT_SHORT if event.data.get("tool_calls") else event.seq == surface.seqs[-1]
    return event.data if final else None


async def logged_result(session: LogicalSession, start: int) -> RunResult | None:
    """The result of the turn that began at `start`, if it was completed."""
    answer: dict[str, Any] = {"content": ""}
    usage: Usage | None = None
    for first in range(start + 1, session.seq, PAGE):
        for event in await session.snapshot_events(first, first + PAGE):
            if event.type == "turn/start":
                return None
            if event.type == "turn/end" and event.data["status"] == "completed":
                return result(session.id, answer, usage)
            if event.type == "assistant/message" and event.surface_intent == "append":
                answer = event.data
                if (counts := answer.get("usage")) is not None:
                    usage = Usage(*[counts.get(name, 0) for name in Usage.__slots__]) + usage
    return None


def result(session_id: str, answer: dict[str, Any], usage: Usage | None) -> RunResult:
    finish = answer.get("finish", "stop")
    return RunResult(answer["content"], "completed", session_id, usage, finish if finish in CUT_SHORT else "stop")


def _content(parts: Sequence[str | Image]) -> Any:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"image": part.url} if isinstance(part, Image) else part for part in parts]
