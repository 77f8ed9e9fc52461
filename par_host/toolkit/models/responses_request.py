"""The body of a Responses request, joined from encodings that are kept between calls."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from par_host import File, Image, Message, ModelRequest, ParError, ToolSpec
from par_host.toolkit.models.history import Encoded, data_url, ending, file_name, marked, pieces_of, wire_ids
from par_host.toolkit.models.responses_items import items_of
from par_host.toolkit.models.strict_schema import strict
from par_host.toolkit.models.tools import ToolEncoder
from par_host.toolkit.wire_json import dumps

_PLACES = {
    "max_completion_tokens": ("max_output_tokens",),
    "max_tokens": ("max_output_tokens",),
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
}
"""Where Responses has the fields that Chat Completions has at the top."""


class ResponsesEncoder:
    # The session's log is the only history, so the fields that would keep one on the server are the provider's too.
    own_fields = ("input", "instructions", "store", "previous_response_id", "conversation", "background")

    def __init__(self, *, echo_reasoning: bool) -> None:
        self._echo_reasoning = echo_reasoning
        self._tools = ToolEncoder(_tool, web_search={"type": "web_search"})
        self._keys: dict[str, object] = {}

    def encode(self, request: ModelRequest, fields: Mapping[str, Any]) -> bytes:
        head = _head(request, fields)
        hosted, choice = head.pop("tools", ()), head.get("tool_choice")
        tools = [] if request.forbids_calls or choice == "none" else self._tools.encode(request, request.tools, hosted)
        if not tools:
            head.pop("tool_choice", None)
        elif isinstance(choice, Mapping) and choice.keys() == {"name"}:
            head["tool_choice"] = {"type": "function", **choice}
        key = self._keys.setdefault(request.provider, object())
        items = pieces_of(request.messages, key, partial(_message, request.provider, self._echo_reasoning))
        if request.instructions:  # Some models place the `instructions` field after the input, and never cache it.
            items.insert(0, b"," + dumps({"type": "message", "role": "system", "content": request.instructions}))
        if items:
            items[0] = items[0][1:]
        listed = b',"tools":[%b]' % b",".join(tools) if tools else b""
        return b"".join([dumps(head)[:-1], listed, b',"input":[', *items, b"]}"])


def _head(request: ModelRequest, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Every field but the input. The protocol has no `stop`, so the parser applies that."""
    head: dict[str, Any] = {"model": request.model_name, "store": False, **({"stream": True} if request.stream else {})}
    head |= {name: value for name, value in fields.items() if name not in (*_PLACES, "stop", "stream_options")}
    for name, (place, *inner) in _PLACES.items():
        if name in fields:
            head[place] = {**head.get(place, {}), inner[0]: fields[name]} if inner else fields[name]
    if request.output_schema is not None:
        closed = strict(request.output_schema)
        schema = {"name": "output", "schema": closed or request.output_schema, "strict": closed is not None}
        head["text"] = {**head.get("text", {}), "format": {"type": "json_schema", **schema}}
    return head


def _tool(tool: ToolSpec) -> dict[str, Any]:
    # Without `strict: false` the server would rewrite the schema, and the model would fill in every optional argument.
    wire = {"name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": False}
    return {"type": "function", **wire}


def _message(provider: str, echo_reasoning: bool, message: Message, taken: Container[str] = ()) -> Encoded:
    if message.role == "tool":
        return b',{"type":"function_call_output","output":%b,"call_id":' % dumps(_content(marked(message))), [], {}
    if message.role != "assistant":
        return b"," + dumps({"type": "message", "role": message.role, "content": _content(message)}), [], {}
    own = message.provider == provider
    ids = wire_ids(message.tool_calls, own=own, taken=taken, form=".{1,64}")
    data = b"," + dumps(items_of(message, ids, own=own and echo_reasoning))[1:-1]
    return data, ids, {call.id: ending(wire_id) for call, wire_id in zip(message.tool_calls, ids, strict=True)}


def _content(message: Message) -> object:
    if all(isinstance(part, str) for part in message.content):
        return message.text
    return [_part(part) for part in message.content if part]


def _part(part: str | Image | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.media_type.startswith("audio/"):  # The server has just demanded this protocol, which has no form for it.
        cause, remedy = f"The model cannot take {part.label}.", "Choose a model that takes audio."
        details = {"refused": "image", "part": part.digest}
        raise ParError(cause, category="unsupported", code="unsupported_file", remedy=remedy, details=details)
    return {"type": "input_file", "filename": file_name(part), "file_data": data_url(part)}
