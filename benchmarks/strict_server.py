"""A Chat Completions server on loopback that checks every request, and misbehaves as the user's message tells it to.

That message is a `Plan`. The server calls the tool `work`, then answers. A GET gives its counts.
"""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import Any, NamedTuple

WORDS = ["is", "done,", "and", "its", "order", "should", "arrive", "on", "Friday."]
counts: Counter[str] = Counter()
dropped: set[int] = set()


class Plan(NamedTuple):
    turn: int
    tool: str = "works"
    drop: str = ""
    """The connection is cut `before`, `during` or `after` one answer, or during each: `always`."""
    drop_after_tool: bool = False

    @property
    def prompt(self) -> str:
        return json.dumps(self)

    @property
    def answer(self) -> str:
        return f"Turn {self.turn} {' '.join(WORDS)}"


def is_valid(messages: list[dict[str, Any]]) -> bool:
    """Each call has one result, at once and in order; no answer is empty; and the model has the next word."""
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            if not waiting or waiting.pop(0) != message["tool_call_id"]:
                return False
        elif waiting or not (message.get("content") or message.get("tool_calls")):
            return False
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return not waiting and messages[-1]["role"] in ("user", "tool")


def whole(value: Any, status: bytes = b"200 OK") -> bytes:
    text = json.dumps(value).encode()
    return b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (status, len(text), text)


def reply(plan: Plan, after_tool: bool, streamed: bool) -> list[bytes]:
    """In pieces, of which the first half never holds the reason for ending."""
    function = {"name": "work", "arguments": json.dumps({"how": plan.tool})}
    calls = {"tool_calls": [{"index": 0, "id": f"call_{plan.turn}", "type": "function", "function": function}]}
    finish = "stop" if after_tool else "tool_calls"
    usage = {"prompt_tokens": 10, "completion_tokens": 10}
    if not streamed:
        message = {"role": "assistant", **({"content": plan.answer} if after_tool else calls)}
        data = whole({"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage})
        return [data[:-100], data[-100:]]
    texts = [f"Turn {plan.turn}", *(f" {word}" for word in WORDS)]
    deltas = [{"content": text} for text in texts] if after_tool else [calls]
    events = [json.dumps({"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
    events += [json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage}), "[DONE]"]
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    return [head, *(b"%x\r\ndata: %s\n\n\r\n" % (len(event) + 8, event.encode()) for event in events), b"0\r\n\r\n"]


async def respond(body: bytes, writer: asyncio.StreamWriter) -> bool:
    """Whether the connection stays open."""
    request = json.loads(body)
    messages, streamed = request["messages"], request.get("stream", False)
    counts.update({"requests": 1, "bytes": len(body)})
    counts["most messages"] = max(counts["most messages"], len(messages))
    if not is_valid(messages):
        counts["invalid requests"] += 1
        writer.write(whole({"error": {"message": "The messages are not a valid history."}}, b"400 Bad Request"))
        return True
    after_tool = messages[-1]["role"] == "tool"
    plan = Plan(*json.loads(messages[-3 if after_tool else -1]["content"]))
    if after_tool and plan.tool != "works":
        counts[f"tool {plan.tool}"] += {"fails": "out of stock", "hangs": "timed out"}[plan.tool] in str(messages[-1])
    elif len(messages) > 1 and not after_tool and messages[-2]["role"] == "tool":
        counts["call cut off"] += "was not started" in str(messages[-2]) or "unknown" in str(messages[-2])
    pieces = reply(plan, after_tool, streamed)
    drop = plan.drop if plan.drop_after_tool == after_tool and plan.turn not in dropped else ""
    if drop:
        counts[f"drop {drop}, {'streamed' if streamed else 'plain'}"] += 1
        pieces = pieces[: {"before": 0, "after": None}.get(drop, len(pieces) // 2)]
        if drop != "always":
            dropped.add(plan.turn)
    for piece in pieces:
        writer.write(piece)
        if streamed:
            await writer.drain()
            await asyncio.sleep(0.002)
    return not drop


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while not (head := (await reader.readuntil(b"\r\n\r\n")).lower()).startswith(b"get"):
            length = int(head.partition(b"content-length:")[2].split()[0])
            if not await respond(await reader.readexactly(length), writer):
                break
        else:
            writer.write(whole(counts))
    writer.close()


@contextmanager
def running() -> Iterator[int]:
    """Its port, while it runs in a process of its own."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.terminate()


def counts_of(port: int) -> Counter[str]:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/")
        return Counter(json.load(connection.getresponse()))
    finally:
        connection.close()


def composition(port: int, **services: dict[str, Any]) -> dict[str, Any]:
    """The defaults, with an agent `a` whose model is this server."""
    return {
        "services": services,
        "providers": {"openai": {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none"}},
        "agents": {"a": {"model": "openai/mock", "tools": ["work"]}},
    }


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024, limit=1 << 22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
