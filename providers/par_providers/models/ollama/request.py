"""The body of a chat request."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from par_host import Image, Message, ModelRequest, ParError, ToolSpec
from par_host.toolkit import ToolEncoder, wire_ids
from par_host.toolkit.wire_json import dumps, is_object, loads

_BASE64_URL = re.compile(r"(?i:data:[^,]*;base64),[A-Za-z0-9+/\r\n]+={0,2}\s*")
_MAX_NAMED = 8
"""Each image that an error names costs one more try. When there are more, the history goes without all of them."""
_KEPT: dict[str, Any] = {"type": str | list, "description": str, "enum": list, "required": list, "items": dict | list}
_MAX_INLINED = 256
"""Definitions that refer to one another can multiply without bound."""


class ChatEncoder:
    def __init__(self) -> None:
        self._tools = ToolEncoder(_tool)

    def body(self, request: ModelRequest, tools: Sequence[ToolSpec]) -> dict[str, Any]:
        """All but the settings. Its `tools` are encoded already."""
        if refusal := refused_images(request, "takes an image only as base64 data, and not by URL", _is_not_data):
            raise refusal
        body = {"model": request.model_name, "stream": True, "truncate": False, "shift": False}
        if request.output_schema is not None and not tools:  # A format leaves the model no way to write a call.
            body["format"] = request.output_schema
        # A format only constrains the sampling, so the model is told the schema in either case.
        instructions = request.with_schema_in_instructions().instructions
        system = [{"role": "system", "content": instructions}] if instructions else []
        messages = system + _messages(request.messages, request.provider)
        return {**body, "messages": messages, "tools": self._tools.encode(request, tools)}

    def encode(self, body: Mapping[str, Any]) -> bytes:
        rest = dumps({name: value for name, value in body.items() if name != "tools"})
        return b'%b,"tools":[%b]}' % (rest[:-1], b",".join(body["tools"])) if body["tools"] else rest


def refused_images(request: ModelRequest, why: str, is_refused: Callable[[Image], bool]) -> ParError | None:
    images = [part for message in request.messages for part in _images(message) if is_refused(part)]
    if not images:
        return None
    return ParError(
        f"The model {request.model!r} {why}.",
        category="unsupported",
        code="unsupported_image",
        remedy="Send the image's bytes, as `Image.from_bytes` does, to a model that has vision.",
        details={"refused": "image", **({"part": images[-1].digest} if len(images) <= _MAX_NAMED else {})},
    )


def _is_not_data(image: Image) -> bool:
    return not _BASE64_URL.fullmatch(image.url)


def _images(message: Message) -> list[Image]:
    return [part for part in message.content if isinstance(part, Image) and message.role != "assistant"]


def _base64(image: Image) -> str:
    """Ollama demands the padding."""
    data = "".join(image.url.partition(",")[2].split()).rstrip("=")
    return data + "=" * (-len(data) % 4)


def _messages(messages: Sequence[Message], provider: str) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    taken: set[str] = set()
    answering: dict[str | None, dict[str, str]] = {}
    for message in messages:
        wire: dict[str, Any] = {
            "role": message.role,
            "content": f"Error: {message.text}" if message.is_error else message.text,
        }
        own = message.provider == provider
        if images := _images(message):
            wire["images"] = [_base64(image) for image in images]
        if own and message.reasoning:
            wire["thinking"] = message.reasoning
        if calls := message.tool_calls:
            taken.update(ids := wire_ids(calls, own=own, taken=taken))
            wire["tool_calls"] = []
            for index, (call, wire_id) in enumerate(zip(calls, ids, strict=True)):
                arguments = loads(call.arguments) if is_object(call.arguments) else {}
                function = {"index": index, "name": call.name, "arguments": arguments}
                wire["tool_calls"].append({"id": wire_id, "function": function})
                answering[call.id] = {"tool_name": call.name, "tool_call_id": wire_id}
        sent.append(wire | answering.get(message.call_id, {}))
    return sent


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": readable(tool.parameters)}
    return {"type": "function", "function": function}


def readable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """References are written out, and a rule that has no place goes into the description."""
    inlined, refers = 0, False

    def convert(node: Any, followed: tuple[str, ...]) -> dict[str, Any]:
        nonlocal inlined, refers
        rest = dict(node) if isinstance(node, dict) else {}
        if isinstance(parts := rest.get("allOf"), list) and len(parts) == 1 and isinstance(parts[0], dict):
            del rest["allOf"]
            return convert(parts[0] | rest, followed)
        if isinstance(reference := rest.get("$ref"), str) and reference not in followed and inlined < _MAX_INLINED:
            inlined += 1
            if (target := _target(parameters, reference)) is not None:
                del rest["$ref"]
                return convert(target | rest, (*followed, reference))
        if "const" in rest:
            rest["enum"] = [rest.pop("const")]
        kept = {key: rest.pop(key) for key, kind in _KEPT.items() if isinstance(rest.get(key), kind)}
        if isinstance(kept.get("items"), dict):
            kept["items"] = convert(kept["items"], followed)
        if isinstance(rest.get("properties"), dict):
            kept["properties"] = {name: convert(each, followed) for name, each in rest.pop("properties").items()}
        if isinstance(rest.get(choice := "anyOf" if "anyOf" in rest else "oneOf"), list):
            kept["anyOf"] = [convert(each, followed) for each in rest.pop(choice)]
        rest.pop("title", None)
        if rest:
            rules = dumps(rest).decode()
            refers |= '"$ref"' in rules
            kept["description"] = f"{kept.get('description', '')} {rules}".lstrip()
        return kept

    properties = {name: convert(each, ()) for name, each in parameters["properties"].items()}
    schema = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    definitions = parameters.get("$defs") or parameters.get("definitions")
    return schema | {"$defs": definitions} if refers and definitions else schema


def _target(root: Mapping[str, Any], reference: str) -> dict[str, Any] | None:
    if not reference.startswith("#/"):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node if isinstance(node, dict) else None
