"""The body of a Chat Completions request, joined from encodings that are kept between calls."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from par_host import File, Image, Message, ModelRequest, ToolSpec
from par_host.toolkit.models.history import (
    NO_ANSWER,
    Encoded,
    data_url,
    ending,
    file_name,
    function_of,
    marked,
    pieces_of,
    wire_ids,
)
from par_host.toolkit.models.strict_schema import strict
from par_host.toolkit.models.tools import ToolEncoder
from par_host.toolkit.models.vendor import Vendor
from par_host.toolkit.wire_json import dumps, is_object, loads

if TYPE_CHECKING:
    from par_host.toolkit.models.clients import ChatConfig

_NO_REPLY = Message("assistant")


class ChatEncoder:
    def __init__(self, config: "ChatConfig", vendor: Vendor) -> None:
        self._config, self._vendor = config, vendor
        usage = {"stream_options": {"include_usage": True}} if config.stream_usage else {}
        self._streaming = {"stream": True, **usage}
        self._tools = ToolEncoder(_tool, web_search=vendor.web_search, max_tools=config.max_tools)
        self._keys: dict[str, object] = {}

    def encode(self, request: ModelRequest, fields: dict[str, Any]) -> bytes:
        head = {"model": request.model_name, **(self._streaming if request.stream else {}), **fields}
        if request.settings.get("max_tokens") is not None:
            head[self._config.max_tokens_field] = head.pop("max_tokens")
        if effort := self._vendor.efforts.get(str(head.get("reasoning_effort"))):
            del head["reasoning_effort"]
            head.update(effort)
        if request.output_schema is not None:
            head["response_format"] = _response_format(request.output_schema)
        hosted, choice = head.pop("tools", ()), head.get("tool_choice")
        # Some servers ignore "none", so it is sent as a lack of tools.
        tools = [] if request.forbids_calls or choice == "none" else self._tools.encode(request, request.tools, hosted)
        if not tools:  # OpenAI refuses these fields without tools.
            head.pop("tool_choice", None)
            head.pop("parallel_tool_calls", None)
        elif isinstance(choice, Mapping) and choice.keys() == {"name"}:
            head["tool_choice"] = {"type": "function", "function": choice}
        messages = self._messages(request.messages, request.provider)
        if request.instructions:
            messages.insert(0, b"," + dumps({"role": "system", "content": request.instructions}))
        if messages:
            messages[0] = messages[0][1:]
        listed = b',"tools":[%b]' % b",".join(tools) if tools else b""
        return b"".join([dumps(head)[:-1], listed, b',"messages":[', *messages, b"]}"])

    def _messages(self, messages: Sequence[Message], provider: str) -> list[bytes]:
        """Pieces to join. Each message begins with a comma."""
        if not self._vendor.user_after_tool:
            given, messages = messages, list(messages[:1])
            for previous, message in pairwise(given):
                messages += [_NO_REPLY, message] if (previous.role, message.role) == ("tool", "user") else [message]
        key, encode = self._keys.setdefault(provider, object()), partial(self._message, provider)
        return pieces_of(messages, key, encode)

    def _message(self, provider: str, message: Message, taken: Container[str] = ()) -> Encoded:
        if message.role == "tool":
            return b',{"role":"tool","content":%b,"tool_call_id":' % dumps(marked(message).text), [], {}
        if message.role != "assistant":
            return b"," + dumps({"role": message.role, "content": _content(message, self._vendor)}), [], {}
        own, calls, text = message.provider == provider, message.tool_calls, message.text
        ids = wire_ids(calls, own=own, taken=taken, form=self._vendor.call_ids)
        wire: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else None if calls else NO_ANSWER}
        if calls:
            wire |= self._vendor.call_message_fields
            wire["tool_calls"] = [
                {"id": wire_id, "type": "function", "function": function_of(call)}
                for call, wire_id in zip(calls, ids, strict=True)
            ]
            wire["tool_calls"][0] |= self._vendor.first_call_fields
        if own and self._config.echo_reasoning:
            _echo(message, wire, self._vendor.reasoning_field)
        return b"," + dumps(wire), ids, {call.id: ending(wire_id) for call, wire_id in zip(calls, ids, strict=True)}


def _response_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    form = strict(schema)
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": form or schema, "strict": bool(form)}}


def _content(message: Message, vendor: Vendor) -> object:
    if all(isinstance(part, str) for part in message.content):
        return message.text
    return [_part(part, vendor) for part in message.content if part]


def _part(part: str | Image | File, vendor: Vendor) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    url = data_url(part)
    if part.media_type.startswith("audio/"):
        return {"type": "input_audio", "input_audio": {"data": url.partition(",")[2], "format": part.extension}}
    forms = {"file": {"filename": file_name(part), "file_data": url}, "image_url": {"url": url}, "document_url": url}
    return {"type": vendor.pdf_as, vendor.pdf_as: forms[vendor.pdf_as]}


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _echo(message: Message, wire: dict[str, Any], usual_field: str) -> None:
    """Put back what `ChatParser` kept. Reasoning that came in another protocol has no place here."""
    states = loads(message.state) if message.state and is_object(message.state) else {"chat": {}}
    if (state := states.get("chat")) is None:
        return
    if message.reasoning:
        wire[state.get("reasoning_field", usual_field)] = message.reasoning
    if "reasoning_details" in state:
        wire["reasoning_details"] = state["reasoning_details"]
    for call, extra in zip(wire.get("tool_calls", ()), state.get("extra_content", ()), strict=False):
        if extra:
            call["extra_content"] = extra
