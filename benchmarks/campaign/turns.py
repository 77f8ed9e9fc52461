"""What the witness heard of one conversation, held against what its log says."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from par_host import SessionEvent


class TurnLedger:
    kind = "turn"

    def __init__(self, name: str) -> None:
        self.name = name
        self.latest: str | None = None
        self.answers: set[str] = set()
        self.effects: list[Mapping[str, Any]] = []
        self._unpaired = False

    def hear(self, mark: Mapping[str, Any]) -> None:
        match mark["what"]:
            case "sent":
                self.latest = mark["request"]
            case "acknowledged":
                self.answers.add(mark["text"])
            case "effect":
                self.effects.append(mark)
            case "unpaired":
                self._unpaired = True

    def faults(self, log: Sequence[SessionEvent]) -> Iterator[tuple[str, str]]:
        """Each broken promise, as its kind and the thing concerned."""
        if self._unpaired:
            yield "invalid request", "the model was sent an unpaired call"
        yield from (("acknowledged result lost", text) for text in self.answers - set(_completed(log)))
        inputs = Counter(data["content"] for data in _data(log, "user/message"))
        outputs = Counter(text.split()[0] for text in self.answers | set(_completed(log)))
        yield from (("request served twice", request) for request, times in (inputs | outputs).items() if times > 1)

        # By what was asked and not by call id, which would be new if the whole step were made again.
        runs = Counter(effect["key"] for effect in self.effects if effect["tool"] == "pay")
        yield from (("tool run twice", key) for key, times in runs.items() if times > 1)
        made = {effect["call_id"] for effect in self.effects}
        started = {data["call_id"] for data in _data(log, "tool/call")}
        yield from (("effect without a logged call", id) for id in made - started)
        for data in _data(log, "tool/result"):
            if data.get("code") != "outcome_unknown" and data.get("is_error", False) == (data["call_id"] in made):
                yield "untrue result", f"{data['call_id']}: {data['content'][:80]}"

    def phase(self, log: Sequence[SessionEvent]) -> str:
        """Where a kill has left the latest request."""
        if self.latest is None or any(text.split()[0] == self.latest for text in self.answers):
            return "idle"
        inputs = [event.seq for event in log if event.type == "user/message" and event.data["content"] == self.latest]
        if not inputs:
            return "sent, not stored"
        turn = log[inputs[0] :]
        if any(_completed(turn)):
            return "ended, not acknowledged"
        responses = _data(turn, "assistant/message")
        if responses and "tool_calls" not in responses[-1]:
            return "answer stored, turn not ended"  # This is never seen, since the two share a commit.
        pending = {call["id"] for response in responses for call in response["tool_calls"]}
        pending -= {data["call_id"] for data in _data(turn, "tool/result")}
        if pending & {effect["call_id"] for effect in self.effects}:
            return "effect made, result not stored"
        if pending & {data["call_id"] for data in _data(turn, "tool/call")}:
            return "call started, no effect yet"
        return "calls stored, none started" if pending else "waiting for the model"


def _data(log: Sequence[SessionEvent], kind: str) -> list[dict[str, Any]]:
    return [event.data for event in log if event.type == kind]


def _completed(log: Sequence[SessionEvent]) -> Iterator[str]:
    """The answer of each turn that is whole: its own input, that answer, and its end."""
    request = answer = ""
    for event in log:
        if event.type == "user/message":
            request = event.data["content"]
        elif event.type == "assistant/message":
            answer = event.data["content"]
        elif event.type == "turn/end" and event.data["status"] == "completed" and answer.startswith(f"{request} "):
            yield answer
