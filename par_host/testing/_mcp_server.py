"""The program that `McpContract` connects to: an MCP server on standard input and output, which needs no SDK."""

import json
import os
import sys
from typing import Any

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
FORM = {"type": "object", "properties": {"name": {"type": "string"}, "size": {"type": "integer", "default": 3}}}
TOOLS: dict[str, Any] = {
    "add": NUMBERS,
    **{name: {"type": "object"} for name in ("ask", "fail", "quit", "show", "swap")},
}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="


def send(**message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value: object) -> dict[str, str]:
    return {"type": "text", "text": str(value)}


def call(tool: str, arguments: Any, token: object) -> dict[str, Any]:
    if tool == "add":
        return {"content": [text(arguments["a"] + arguments["b"])]}
    if tool == "show":
        send(
            method="notifications/progress", params={"progressToken": token, "progress": 1, "total": 4, "message": "On"}
        )
        link = {"type": "resource_link", "uri": "tiny://link", "name": "link"}
        sound = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRgAAAABXQVZF"}
        inner = {"type": "resource", "resource": {"uri": "tiny://note", "text": "A note."}}
        file = {
            "type": "resource",
            "resource": {"uri": "tiny://a/b%20c.txt?v=1", "blob": "SGk=", "mimeType": "text/plain"},
        }
        return {
            "content": [text("See."), link, inner, file, sound, {"type": "image", "mimeType": "image/png", "data": PNG}]
        }
    if tool == "ask":
        send(id="form", method="elicitation/create", params={"message": "Who?", "requestedSchema": FORM})
        reply = next(message for message in map(json.loads, sys.stdin) if message.get("id") == "form")
        return {"content": [text(json.dumps(reply.get("result")))]}
    if tool == "swap":
        TOOLS.update(dict.fromkeys(("a.b", "a b", "x" * 99), TOOLS["swap"]), swap=None, bad={"type": "nonsense"})
        send(method="notifications/tools/list_changed")
        return {"content": [], "structuredContent": {"swapped": True}}
    if tool == "quit":
        sys.exit(1)
    return {"content": [text("It broke.")], "isError": True}


def answer(method: str, params: Any) -> dict[str, Any] | None:
    match method:
        case "initialize":
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {"listChanged": True}, "resources": {}, "prompts": {}},
                "serverInfo": {"name": "tiny", "version": "1"},
            }
        case "ping":
            return {}
        case "tools/list":
            return {
                "tools": [
                    {"name": name, "description": f"To {name}.", "inputSchema": schema}
                    for name, schema in TOOLS.items()
                    if schema
                ]
            }
        case "tools/call":
            return call(params["name"], params.get("arguments"), params.get("_meta", {}).get("progressToken"))
        case "resources/list" if params.get("cursor") == "more":
            return {
                "resources": [{"uri": "tiny://dot", "name": "dot", "description": "A dot.", "mimeType": "image/png"}]
            }
        case "resources/list":
            return {"resources": [{"uri": "tiny://pid", "name": "pid"}], "nextCursor": "more"}
        case "resources/templates/list":
            return {"resourceTemplates": [{"uriTemplate": "tiny://{x}", "name": "any"}]}
        case "resources/read" if params["uri"] == "tiny://dot":
            return {"contents": [{"uri": "tiny://dot", "blob": "AP8=", "mimeType": "image/png"}]}
        case "resources/read" if params["uri"] == "tiny://pid":
            return {"contents": [{"uri": "tiny://pid", "text": str(os.getpid())}]}
        case "prompts/list":
            return {
                "prompts": [
                    {
                        "name": "greet",
                        "description": "Hi.",
                        "arguments": [{"name": "who", "required": True}, {"name": "how"}],
                    }
                ]
            }
        case "prompts/get":
            who = (params.get("arguments") or {}).get("who")
            return {"messages": [{"role": "user", "content": text(f"Greet {who}.")}]}
    return None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        if (result := answer(request["method"], request.get("params") or {})) is None:
            send(id=request["id"], error={"code": -32601, "message": "There is no such thing."})
        else:
            send(id=request["id"], result=result)
