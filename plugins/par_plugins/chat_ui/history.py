"""What a chat's log says of the messages, requests and waits that a client may refer to."""

from collections.abc import AsyncIterator
from hashlib import sha256
from typing import NamedTuple

from par_host import Context, SessionEvent, SessionHeader, SessionTip
from par_host.toolkit import Transcript

JOINED = "chat_ui/joined"
"""The event that notes a request which began no turn and followed one, so that its repeat does the same."""
_PAGE = 32


class Request(NamedTuple):
    """It is kept in a turn's request id. Each part is a digest."""

    message: str
    attempt: str
    input: str

    def id(self, after: int | None) -> str:
        """With the turn that it follows, an edit back to an earlier text is a new request, and its twin is none."""
        return ":".join(["ui", *self, str(after or 0)])


class Asked(NamedTuple):
    """A user's message that is still in the conversation."""

    id: str
    text: str
    turn: int | None
    request: Request | None
    seq: int
    agent: str | None


def digest(*values: object) -> str:
    return sha256(ascii(values).encode()).hexdigest()[:24]


async def events_of(ctx: Context, header: SessionHeader, start: int, stop: int) -> AsyncIterator[SessionEvent]:
    for first in range(start, stop, _PAGE):
        for event in await ctx.sessions.read(header.id, first, min(first + _PAGE, stop), scope=header.scope):
            yield event


class History:
    def __init__(self, tip: SessionTip | None) -> None:
        self.tip, self.status = tip, tip.status if tip else None
        self.turn: int | None = None
        """The start of the latest turn, unless a rewind has come since."""
        self.asked: list[Asked] = []
        self.requests: dict[tuple[str, str], tuple[int | None, str]] = {}
        """By message and attempt: the turn, and the digest of the input."""
        self.waits: list[tuple[int, SessionEvent]] = []
        """Each with the start of its turn."""
        self.answered: set[str] = set()
        """The calls that have a result."""

    async def read(self, ctx: Context) -> None:
        assert self.tip
        transcript, request, senders = Transcript(self.tip.header), None, {}
        async for event in events_of(ctx, self.tip.header, 0, self.tip.seq):
            transcript.apply(event)
            if event.type in ("turn/start", JOINED):
                self.turn = event.seq if event.type == "turn/start" else self.turn
                match str(event.data.get("request_id")).split(":"):
                    case ["ui", message, attempt, input, _]:
                        self.requests[message, attempt] = self.turn, input
                        is_first = event.type == "turn/start" and "regenerates" not in event.data
                        request = Request(message, attempt, input) if is_first else None
                    case _:
                        request = None
            elif event.type == "user/message" and request and "source" not in event.data:
                senders[event.seq], request = request, None
            elif event.type == "turn/wait" and self.turn is not None:
                self.waits.append((self.turn, event))
            elif event.type == "tool/result":
                self.answered.add(event.data["call_id"])
            elif event.type == "session/rewound":
                self.turn, self.waits = None, [each for each in self.waits if each[1].seq < event.data["to"]]
        said = [(each.message, each.turn) for each in transcript.entries if each.message.role == "user"]
        self.asked = [Asked(m.id, m.text, turn, senders.get(m.seq), m.seq, m.agent) for m, turn in said]

    def find(self, id: str | None) -> Asked | None:
        """By the client's id, or by the one that `conversations` lists."""
        sent = digest(id)
        return next((a for a in self.asked[::-1] if a.id == id or (a.request and a.request.message == sent)), None)

    def awaited(self) -> tuple[list[str], list[str]]:
        """The approvals and the client's calls of a turn that waits."""
        if self.status != "waiting" or not self.waits:
            return [], []
        approvals, calls = ids_of(self.waits[-1][1])
        return approvals, [id for id in calls if id not in self.answered]


def ids_of(wait: SessionEvent) -> tuple[list[str], list[str]]:
    return [*wait.data.get("approvals", ())], [call["id"] for call in wait.data.get("client_calls", ())]
