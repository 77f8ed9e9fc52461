"""Events to build logs from, and what makes a list of messages a valid request."""

import asyncio
from collections.abc import Sequence
from typing import Any

from par_host import LogicalSession, Message, SessionService, SurfaceIntent

Draft = tuple[str, dict[str, Any], SurfaceIntent | None]
"""The arguments of one `append`."""

HEADER = {"model": "mock/any", "instructions": "Be brief.", "tools": [{"name": "look"}], "settings": {"seed": 1}}
WAIT: Draft = ("turn/wait", {}, None)
RESUME: Draft = ("turn/resume", {}, None)


def start(**more: Any) -> Draft:
    return "turn/start", {"agent": "assistant", **more}, None


def end(status: str = "completed") -> Draft:
    return "turn/end", {"status": status}, None


def header(**changes: Any) -> Draft:
    return "request/header", {**HEADER, **changes}, None


def user(text: str, intent: SurfaceIntent | None = "append") -> Draft:
    return "user/message", {"content": text}, intent


def answer(text: str, intent: SurfaceIntent | None = "append", **more: Any) -> Draft:
    return "assistant/message", {"content": text, **more}, intent


def asks(*ids: str, intent: SurfaceIntent = "append") -> Draft:
    return answer("", intent, tool_calls=[{"id": id, "name": "look", "arguments": "{}"} for id in ids])


def call(id: str) -> Draft:
    return "tool/call", {"call_id": id, "name": "look", "arguments": {}}, None


def result(id: str, intent: SurfaceIntent | None = "append", text: str = "") -> Draft:
    return "tool/result", {"call_id": id, "content": text or f"found {id}"}, intent


def rewind(to: int, *restored: tuple[int, Draft], **more: Any) -> Draft:
    back = [{"seq": seq, "type": type, "data": data} for seq, (type, data, _) in restored]
    return "session/rewound", {"to": to, **({"restored": back} if back else {}), **more}, None


def handoff(**more: Any) -> Draft:
    return "turn/handoff", {"agent": "next", **more}, None


def note(value: Any) -> Draft:
    return "test/note", {"value": value}, None


TWO_TURNS = (
    *(start(), user("Look twice."), header(), asks("a", "b"), call("b"), user("Meanwhile."), result("b"), call("a")),
    *(result("a"), answer("Seen."), end(), note(1), start(), user("Again."), asks("c"), call("c"), result("c")),
    *(answer("Seen again."), end()),
)


def add(session: LogicalSession, *drafts: Draft) -> LogicalSession:
    for draft in drafts:
        session.append(*draft)
    return session


async def write(sessions: SessionService, id: str, *drafts: Draft, **how: Any) -> None:
    """Leave a closed session with exactly these events, as a crash after the last would."""
    await sessions.close(add(await sessions.create(id, **how), *drafts))


async def write_all(sessions: SessionService, logs: dict[str, Sequence[Draft]]) -> None:
    await asyncio.gather(*[write(sessions, id, *drafts) for id, drafts in logs.items()])


async def extend(sessions: SessionService, id: str, *drafts: Draft) -> None:
    async with sessions.exclusive(id, create=True) as session:
        add(session, *drafts)


async def notes(session: LogicalSession) -> list[Any]:
    return [event.data["value"] for event in await session.snapshot_events() if event.type == "test/note"]


def texts(session: LogicalSession) -> list[str]:
    return [message.text for message in session.surface.messages]


def state(session: LogicalSession) -> tuple[object, ...]:
    return session.seq, session.surface, session.turn, session.request_header, session.status, session.wake_at


def is_valid_request(messages: Sequence[Message]) -> bool:
    """Each call is followed directly by its result, in call order, and there is no other result."""
    owed: list[str] = []
    for message in messages:
        if message.role == "tool":
            if not owed or owed.pop(0) != message.call_id:
                return False
        elif owed:
            return False
        else:
            owed = [call.id for call in message.tool_calls]
    return not owed
