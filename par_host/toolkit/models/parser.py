"""What a protocol makes of one successful HTTP response."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from par_host import Citation, ModelRequest, ModelResponse, ReasoningDelta, RunEvent, TextDelta, ToolCallDelta
from par_host.toolkit.wire_json import well_formed


class GrowingText:
    """Text that arrives in pieces, which may cut a surrogate pair in two. A caller who streams sees each."""

    def __init__(self, delta: Callable[[str], RunEvent], request: ModelRequest) -> None:
        self._delta, self._emit = delta, request.emit if request.stream else None
        self._pieces: list[str] = []
        self._half = ""

    def add(self, text: str) -> None:
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            if not (text := well_formed(text)):
                return
        self._pieces.append(text)
        if self._emit:
            self._emit(self._delta(text))

    def finish(self) -> str:
        if self._half:
            self._half = ""
            self.add("\ufffd")
        return "".join(self._pieces)


class ResponseParser(ABC):
    """Its methods may fail as they please on JSON of the wrong shape: the endpoint reports that."""

    json_lines = False
    """Whether a stream is lines of JSON, and not server-sent events. Each line is then an event with no name."""

    class ServerError(Exception):
        """Raise this with an error that the server put inside a 200, as text or parsed."""

    class UnknownFinish(Exception):
        """Raise this with a reason for ending that the parser does not know."""

    def __init__(self, request: ModelRequest) -> None:
        self.request = request
        self.complete = False
        """Whether the server has said why the answer ended."""
        self.text, self.reasoning = GrowingText(TextDelta, request), GrowingText(ReasoningDelta, request)
        self._withheld: dict[int, str | None] = {}

    def show_call(self, position: int, name: str, arguments: str) -> None:
        """Stream a piece of the arguments of the tool call at this position."""
        if self.request.stream and name:
            if (withheld := self._withheld.get(position, "")) is not None:
                # Blank or null arguments end as `{}`, so showing them would make a chat withdraw the answer.
                arguments = withheld + arguments
                is_blank = "null".startswith(arguments.strip())
                self._withheld[position], arguments = (arguments, "") if is_blank else (None, arguments)
            self.request.emit(ToolCallDelta(self.request.call_id(position), well_formed(name), well_formed(arguments)))

    @abstractmethod
    def event(self, name: bytes, data: bytes) -> bool:
        """Take one event of a stream, and say whether it is the last."""

    @abstractmethod
    def whole(self, body: Any) -> None:
        """Take a parsed body that was not streamed."""

    @abstractmethod
    def response(self) -> ModelResponse: ...


def token_count(counts: object, name: str) -> int:
    count = counts.get(name) if isinstance(counts, dict) else None
    return int(count) if isinstance(count, int | float) and 0 <= count < 2**53 else 0


def citation(annotation: Any, text: str) -> Citation | None:
    """From an annotation of `text`, as both of OpenAI's protocols write one."""
    if not (isinstance(annotation, dict) and (source := annotation.get("url") or annotation.get("file_id"))):
        return None
    span = text[token_count(annotation, "start_index") : token_count(annotation, "end_index")]
    return Citation(str(source), well_formed(str(annotation.get("title") or annotation.get("filename") or "")), span)
