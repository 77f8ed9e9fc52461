"""A turn, read back from the log."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from par_host import AnyScope, Citation, ClientCall, ParError, RunResult, SessionEvent, Usage
from par_providers.react.journal import REFUSED
from par_providers.react.output import OutputMismatch, loaded_type, output_of
from par_providers.react.registry import AgentRegistry
from par_providers.react.request import with_dropped

PAGE = 32
"""Few, since an event may be megabytes and any client can have a turn read."""
CONTINUATION = "continuation"
"""The source of the note between two pieces of one answer."""
Read = Callable[[int, int], Awaitable[Sequence[SessionEvent]]]


@dataclass
class TurnRecord:
    start: dict[str, Any] = field(default_factory=dict)
    end: dict[str, Any] = field(default_factory=dict)
    """The data of its last `turn/end` or `turn/wait`."""
    agent: str = ""
    status: str = "running"
    text: str = ""
    citations: tuple[Citation, ...] = ()
    usage: Usage | None = None
    has_input: bool = False
    is_attended: bool = False
    """Whether a caller awaited it when it last ran."""
    active_at: int = 0
    """When it was last worked on."""
    digests: set[str] = field(default_factory=set)
    """Of the request that began it, and of each that steered it."""
    approvals: Sequence[str] = ()
    client_calls: tuple[ClientCall, ...] = ()
    """Both are those of its latest wait."""
    needs: Sequence[str] = ()
    """The kinds of code that its present agent had."""
    was_called_off: bool = False
    """Whether it was cancelled while it waited. Its parent then takes that for its outcome."""
    dropped: list[str] = field(default_factory=list)
    """The kind of each message that it ended without, since it last went on."""
    _goes_on: bool = False
    """Whether the next answer continues one that was cut off."""

    def take(self, event: SessionEvent) -> None:
        kind, data = event.type, event.data
        # Whoever opens a session that was cut off answers its calls and ends its turn, which is no work on it.
        if not (
            kind.startswith(("worker/", "session/", "conversation/"))
            or kind == "turn/end"
            or (kind == "tool/result" and data.get("is_error"))
        ):
            self.active_at = event.time
        if kind in ("turn/start", "turn/resume", "turn/wait"):
            self.is_attended = data.get("attended", False)
        if event.surface_intent not in (None, "append"):
            return
        if kind in ("assistant/message", "tool/result", "turn/usage") and "usage" in data:
            self.usage = Usage.from_counts(data["usage"]) + self.usage
        if kind in ("turn/start", "user/message") and "digest" in data:
            self.digests.add(data["digest"])
        if kind == "assistant/message":
            self.citations = (self.citations if self._goes_on else ()) + citations_of(data)
            self.text, self._goes_on = (self.text if self._goes_on else "") + data["content"], False
        elif kind == "user/message":
            self.has_input |= "source" not in data or "is_input" in data
            self._goes_on = data.get("source") == CONTINUATION
        elif kind == REFUSED and "kind" in data:
            self.dropped.append(data["kind"])
        elif kind == "session/rewound":
            self.has_input = False
        elif kind in ("turn/start", "turn/handoff"):
            self.has_input |= "regenerates" in data
            self.start, self.agent, self.needs = self.start or data, data["agent"], data.get("needs", ())
        elif kind in ("turn/end", "turn/wait", "turn/resume"):
            self.was_called_off = self.status == "waiting" and data.get("status") == "cancelled"
            self.end, self.status = data, data.get("status", "waiting" if kind == "turn/wait" else "running")
            self.text = data.get("text", self.text)
            if kind == "turn/wait":
                self.approvals = data.get("approvals", ())
                self.client_calls = tuple(ClientCall(**call) for call in data.get("client_calls", ()))
            if kind == "turn/resume":  # It has the model and the settings, if the caller changed them.
                self.start, self.dropped = {**self.start, **data}, []

    async def result(
        self, registry: AgentRegistry, session_id: str, scope: AnyScope, output_type: Any = None
    ) -> RunResult[Any]:
        """What the run gave or raised, as far as the log tells."""
        if self.status == "waiting":
            approvals = [await registry.ctx.approvals.get(id, scope=scope) for id in self.approvals]
            waits: dict[str, Any] = {"approvals": tuple(approvals), "client_calls": self.client_calls}
            return RunResult("", "waiting", session_id, self.usage, agent=self.agent, **waits)
        if self.status != "completed":
            error = self.end.get("error") or {"message": f"The run was {self.status}.", "category": "cancelled"}
            remedy = "`resume` continues it."
            failure = ParError(error["message"], category=error["category"], code=error.get("code"), remedy=remedy)
            raise with_dropped(failure, self.dropped)
        own = registry.agents[self.agent].output_type if self.agent in registry.agents else None
        if output_type is None:
            output_type = loaded_type(self.start.get("output_type")) or self.start.get("output_schema", own)
        output = output_of(output_type, registry.ctx.root)
        try:
            value = output.parse(self.text) if output else None
        except OutputMismatch as mismatch:
            raise mismatch.final(self.text) from None
        return RunResult(
            self.text,
            "completed",
            session_id,
            self.usage,
            self.end.get("finish", "stop"),
            self.agent,
            value,
            citations=self.citations,
        )


def citations_of(answer: dict[str, Any]) -> tuple[Citation, ...]:
    return tuple([Citation(c["url"], c.get("title", ""), c.get("text", "")) for c in answer.get("citations", ())])


async def read(events: Read, start: int, stop: int) -> TurnRecord:
    """The turn whose `turn/start` has the seq `start`."""
    turn = TurnRecord()
    for first in range(start, stop, PAGE):
        for event in await events(first, min(first + PAGE, stop)):
            if event.type == "turn/start" and event.seq > start:
                return turn
            turn.take(event)
    return turn


async def was_rewound(events: Read, seq: int, stop: int) -> bool:
    for first in range(seq, stop, PAGE):
        if any(e.type == "session/rewound" and e.data["to"] <= seq for e in await events(first, first + PAGE)):
            return True
    return False


async def latest_start(events: Read, stop: int) -> int | None:
    for last in range(stop, 0, -PAGE):
        for event in reversed(await events(max(last - PAGE, 0), last)):
            if event.type == "turn/start":
                return event.seq
            if event.type == "session/rewound":
                return None
    return None
