"""A Chat Completions answer, put together from a stream or from a whole body."""

from dataclasses import dataclass, field
from typing import Any, Literal

from par_host import Citation, Message, ModelRequest, ModelResponse, ToolCall, Usage
from par_host.toolkit.models.parser import GrowingText, ResponseParser, citation, token_count
from par_host.toolkit.wire_json import dumps, is_object, loads, well_formed

_FINISH: dict[str, Literal["stop", "length", "refusal"]] = {
    **dict.fromkeys(("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal"), "refusal"),
}


@dataclass(slots=True, eq=False)
class _Call:
    index: object = None
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: object = None
    shown: int = 0

    def finish(self) -> ToolCall:
        arguments = well_formed("".join(self.arguments))
        blank = arguments.strip() in ("", "null")
        return ToolCall(well_formed(self.name), "{}" if blank else arguments, provider_id=well_formed(self.id) or None)


class ChatParser(ResponseParser):
    def __init__(self, request: ModelRequest) -> None:
        super().__init__(request)
        self._annotations: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._state: dict[str, Any] = {}
        self._usage: Any = None
        self._finish = "stop"
        self._begun = self._refused = False

    def event(self, name: bytes, data: bytes) -> bool:
        try:
            chunk = loads(data) if data[:6] != b"[DONE]" else None
        except ValueError:
            if name in (b"", b"message") and data.strip():
                raise
            chunk = data.decode(errors="replace")
        if name == b"error":
            raise self.ServerError(chunk)
        if type(chunk) is dict:
            self._take(chunk, whole=False)
        return data[:6] == b"[DONE]"

    def whole(self, body: Any) -> None:
        self._take(body[0] if isinstance(body, list) and len(body) == 1 else body, whole=True)

    def response(self) -> ModelResponse:
        if not self._begun:
            raise self.ServerError("It sent no answer.")
        if "malformed_function_call" in self._finish.lower():  # Gemini words a broken call as a reason to finish.
            raise self.ServerError({"code": "tool_use_failed", "message": self._finish})
        if (finish := _FINISH.get(self._finish.lower())) is None:
            raise self.UnknownFinish(self._finish)
        calls = [call for call in self._calls if call.name or call.arguments]
        if any(call.extra for call in calls):
            self._state["extra_content"] = [call.extra for call in calls]
        text = self.text.finish()
        message = Message(
            "assistant",
            (text,) if text else (),
            tool_calls=tuple([call.finish() for call in calls]),
            reasoning=self.reasoning.finish(),
            state=dumps({"chat": self._state}).decode() if self._state else None,
            citations=_citations(self._annotations, text) if self._annotations else (),
        )
        if self._refused:
            finish = "refusal"
        return ModelResponse(message, "tool_calls" if calls and finish == "stop" else finish, _usage(self._usage))

    def _take(self, chunk: dict[str, Any], *, whole: bool) -> None:
        if chunk.get("error"):
            raise self.ServerError(chunk)
        if usage := chunk.get("usage"):
            self._usage = usage
        if not (choices := chunk.get("choices")):
            if "error" in (chunk.get("object"), chunk.get("type")):
                raise self.ServerError(chunk)
            if whole and choices is None:
                raise ValueError("This is no chat completion")
            return
        choice = choices[0]
        if choice.get("index") and not whole:  # a further answer, which `n` asked for
            return
        if delta := choice.get("message") if whole else choice.get("delta"):
            self._begun = True
            content = delta.get("content")
            if len(delta) == 1 and content and type(content) is str:  # nearly every chunk
                self.text.add(content)
            else:
                self._add(delta, whole)
        elif whole and not choice.get("error") and not choice.get("finish_reason"):
            raise ValueError("This choice has no message")
        elif not self._begun and (message := choice.get("message")):  # a whole answer in a single event
            self._begun = True
            self._add(message, True)
        if choice.get("error"):
            raise self.ServerError(choice)
        if finish := choice.get("finish_reason"):
            if finish == "error":
                raise self.ServerError("The model failed while it was answering.")
            if _FINISH.get(self._finish.lower()) == "stop":  # a later "stop" does not undo "length"
                self._finish = str(finish)
            self.complete = self._begun = True

    def _add(self, delta: dict[str, Any], whole: bool) -> None:
        if reasoning := delta.get("reasoning_content"):
            self.reasoning.add(reasoning)
        elif (reasoning := delta.get("reasoning")) and isinstance(reasoning, str):
            self._state["reasoning_field"] = "reasoning"
            self.reasoning.add(reasoning)
        for detail in delta.get("reasoning_details") or ():
            _add_detail(self._state.setdefault("reasoning_details", []), detail)
        self._add_content(delta.get("content"), self.text)
        self._annotations += delta.get("annotations") or ()
        if refusal := delta.get("refusal"):
            self._refused = True
            self.text.add(refusal)
        known = len(self._calls)
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment, whole, beside=len(self._calls) > known)

    def _add_content(self, content: Any, to: GrowingText) -> None:
        if isinstance(content, list):
            for part in content:
                self._add_content(part.get("thinking"), self.reasoning)
                self._add_content(part.get("text"), to)
        elif content:
            to.add(content)

    def _add_call(self, fragment: dict[str, Any], whole: bool, *, beside: bool) -> None:
        """`beside` says that another call began in the same delta."""
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), str(fragment.get("id") or "").strip(), function.get("name") or ""
        arguments, name = function.get("arguments"), name.strip()
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dumps(arguments).decode()
        call = None if whole else self._continued(index, call_id, name, arguments, beside)
        if call is None:
            self._calls.append(call := _Call(index))
        call.id = call.id or call_id
        if name != call.name:
            call.name += name
        if arguments:
            call.arguments.append(arguments)
        if self.request.stream and call.name and (unshown := call.arguments[call.shown :]):
            begun = [each for each in self._calls if each.name or each.arguments]
            self.show_call(begun.index(call), call.name, "".join(unshown))
            call.shown = len(call.arguments)
        call.extra = fragment.get("extra_content") or call.extra

    def _continued(self, index: object, call_id: str, name: str, arguments: str, beside: bool) -> _Call | None:
        """The call that a fragment belongs to: by id, then by index, then the latest. None if it begins one."""
        by_id = [call for call in self._calls if call.id == call_id] if call_id else []
        by_index = [call for call in by_id or self._calls if index is not None and call.index == index]
        if not (candidates := by_index or by_id or self._calls):
            return None
        call = candidates[-1]
        if index is not None and call.index not in (None, index) and (name or not by_id):
            return None
        if not (name and call.name):
            return call
        # Servers repeat ids and indexes, or leave them out, so a second name may begin a second call.
        if (call_id and call.id and call_id != call.id) or (name != call.name and (call.arguments or not by_index)):
            return None
        is_bare = not (call.id or by_index)  # Only its place in the stream tells such a call from the next.
        if is_bare and not call.arguments and (beside or not arguments):
            return None
        opens = arguments.lstrip().startswith(("{", "null") if is_bare else "{") or not (arguments or by_id or by_index)
        written = "".join(call.arguments) if opens else ""
        return None if is_object(written) or (is_bare and written.strip() == "null") else call


def _add_detail(details: list[Any], detail: dict[str, Any]) -> None:
    """A signed block of reasoning is streamed in pieces, and has to go back as one."""
    last = details[-1] if details else {}
    if last.get("type") == detail.get("type") == "reasoning.text" and last.get("index") == detail.get("index"):
        text = (last.get("text") or "") + (detail.get("text") or "")
        last.update({key: value for key, value in detail.items() if value}, text=text)
    else:
        details.append(detail)


def _citations(annotations: list[dict[str, Any]], text: str) -> tuple[Citation, ...]:
    return tuple(filter(None, [citation(each.get("url_citation"), text) for each in annotations]))


def _usage(usage: Any) -> Usage | None:
    if not isinstance(usage, dict) or (usage.get("prompt_tokens") is None and usage.get("completion_tokens") is None):
        return None
    prompt, completion = token_count(usage, "prompt_tokens"), token_count(usage, "completion_tokens")
    # Gemini counts its thinking only in the total.
    uncounted = max(token_count(usage, "total_tokens") - prompt - completion, 0) if prompt else 0
    cache = usage.get("prompt_tokens_details")
    return Usage(
        prompt,
        completion + uncounted,
        token_count(cache, "cached_tokens") or token_count(usage, "prompt_cache_hit_tokens"),
        token_count(cache, "cache_write_tokens"),
        token_count(usage.get("completion_tokens_details"), "reasoning_tokens") or uncounted,
    )
