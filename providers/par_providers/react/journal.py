"""How a turn is written into its session."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from par_host import (
    AttemptReset,
    File,
    Image,
    LogicalSession,
    Message,
    ModelResponse,
    ParError,
    Replace,
    RunEvent,
    Step,
    StepStarted,
    TextDelta,
    ToolSpec,
    Turn,
)
from par_providers.react.names import tool_name

CUT_SHORT = ("length", "refusal")
STOPPED = "cancelled"
REFUSED = "input/refused"
_KEPT = 1500
"""The characters that stay at each end of a message that is shortened."""


def digest(request_id: str, agent: str, parts: Sequence[str | Image | File]) -> str:
    """Tells a repeat from another request, without storing input that a plugin is about to mask."""
    return hashlib.sha256(json.dumps([request_id, agent, _content(parts)], default=File.to_part).encode()).hexdigest()


def as_stored(request: Mapping[str, str], is_masked: bool) -> dict[str, str]:
    """Against a whole digest, a masked number could be found by trying each. A short one still shows a reused id."""
    return {name: value[:4] if name == "digest" and is_masked else value for name, value in request.items()}


def note_input(session: LogicalSession, turn: Turn, request: Mapping[str, Any] | None = None) -> None:
    for source, text in turn.context:
        note(session, source, text)
    session.append("user/message", {"content": _content(turn.input), **(request or {})}, "append")


def note_input_again(session: LogicalSession, turn: Turn, seq: int) -> None:
    """It takes its own place, so that the conversation is never without it and the new turn has it like any other."""
    session.append("user/message", {"content": _content(turn.input)}, Replace(seq, seq))
    for source, text in turn.context:
        note(session, source, text)


def note_refusal(session: LogicalSession, request_id: str, error: ParError, **more: Any) -> None:
    """The sender of a steering message may be in any process, and reads this in place of its input."""
    fields = {name: getattr(error, name) for name in ("category", "code", "remedy", "retryable")}
    details = {name: value for name, value in error.details.items() if name in ("status", "retry_after")}
    fields |= {"message": error.message[:2000], "details": details}
    session.append(REFUSED, {"request_id": request_id, "error": fields, **more})


def note(session: LogicalSession, source: str, text: str) -> None:
    """Tell the model something that no person said."""
    session.append("user/message", {"content": text, "source": source}, "append")


def end_turn(session: LogicalSession, status: str, *, wake_at: int | None = None, **more: Any) -> None:
    session.repair()
    session.append("turn/end", {"status": status, **more}, status=status, wake_at=wake_at)


def abort_turn(session: LogicalSession, error: ParError | None, wake_at: int | None) -> None:
    """End the turn as failed, or without an error as cancelled."""
    if session.turn and session.turn.status == "interrupted":
        session.append("turn/resume", {})
    if error:
        facts = {"category": error.category, "code": error.code, "message": error.message[:2000]}
        end_turn(session, "failed", wake_at=wake_at, error=facts)
    else:
        end_turn(session, "cancelled", wake_at=wake_at)


def offered_tools(session: LogicalSession) -> set[str]:
    """An older log may name a transfer in a way that providers refuse."""
    return {tool_name(tool["name"]) for tool in (session.request_header or {}).get("tools", ())}


def note_request(step: Step, withheld: Sequence[ToolSpec], clock: dict[str, str] | None) -> None:
    """With the surface, the latest header is the whole request. It is logged only when it changes."""
    header: dict[str, Any] = {
        "model": step.model,
        "instructions": step.instructions,
        "tools": _described(step.tools),
        "settings": {name: list(value) if type(value) is tuple else value for name, value in step.settings.items()},
    }
    if step.output_schema is not None:
        header["output_schema"] = step.output_schema
    if withheld:
        header["withheld_tools"] = _described(withheld)
    if clock:
        header["clock"] = clock
    if header != step.session.request_header:
        step.session.append("request/header", header)


def _described(tools: Sequence[ToolSpec]) -> list[dict[str, Any]]:
    return [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools]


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
    for name in ("provider", "reasoning", "state", "omitted"):
        if value := getattr(message, name):
            data[name] = value
    if message.citations:
        data["citations"] = [{"url": each.url, "title": each.title, "text": each.text} for each in message.citations]
    if usage:
        data["usage"] = usage.to_counts()
    return session.append("assistant/message", data, "append").data


def note_cut_answer(session: LogicalSession, shown: Sequence[tuple[int, RunEvent]], model: str) -> None:
    """Keep the text that was streamed before a stop, so that the conversation holds what the user has read."""
    pieces = []
    for _, event in reversed(shown):
        if isinstance(event, TextDelta):
            pieces.append(event.text)
        elif isinstance(event, StepStarted | AttemptReset):
            if (text := "".join(reversed(pieces))).strip():
                session.append("assistant/message", {"content": text, "model": model, "finish": STOPPED}, "append")
            return


async def logged_answer(session: LogicalSession) -> dict[str, Any] | None:
    """The latest turn's last response, if only its `turn/end` is missing."""
    if not (session.turn and session.turn.steps):
        return None
    surface = session.surface
    asked = [seq for seq, message in zip(surface.seqs, surface.messages, strict=True) if message.role == "assistant"]
    event = await session.event_at(asked[-1]) if asked else None
    if event is None or event.surface_intent != "append" or event.seq < session.turn.start:
        return None
    is_last = all(message.role == "tool" for message in surface.messages[surface.seqs.index(event.seq) + 1 :])
    return (
        event.data if is_last and (event.data.get("finish") in CUT_SHORT or not event.data.get("tool_calls")) else None
    )


def _content(parts: Sequence[str | Image | File]) -> Any:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"image": part.url} if isinstance(part, Image) else part for part in parts]


def make_room(session: LogicalSession, error: ParError) -> bool:
    """The last resort for a request that no longer fits, so that one huge message cannot end a session for good.

    It shortens the largest tool results and unanswered earlier inputs, if that may help. The log keeps them whole.
    """
    if error.code not in ("context_overflow", "request_too_large") or not session.turn:
        return False
    messages, seqs = session.surface.messages, session.surface.seqs
    large = {
        seq: message
        for seq, message, following in zip(seqs, messages, (*messages[1:], None), strict=True)
        if len(message.text) > 3 * _KEPT
        and (message.role == "tool" or (seq < session.turn.start and _unanswered(message, following)))
    }
    largest = max((len(message.text) for message in large.values()), default=0)
    for seq, message in large.items():
        if 2 * len(text := message.text) > largest:
            content = (
                f"{text[:_KEPT]}\n[{len(text) - 2 * _KEPT:,} characters were cut to fit the model.]\n{text[-_KEPT:]}"
            )
            about = (
                {"call_id": message.call_id, "is_error": message.is_error} if message.call_id else {"source": "agents"}
            )
            session.append(
                "tool/result" if message.call_id else "user/message", {"content": content, **about}, Replace(seq, seq)
            )
    return bool(large)


def _unanswered(message: Message, following: Message | None) -> bool:
    return message.role == "user" and following is not None and following.role == "user"
