"""A cheap OpenAI-compatible chat server on 127.0.0.1. Prints its port; exits after --lifetime.

A user message is answered with one call to `add`; a tool result is answered with text.
GET /stats gives counters, GET /last the messages of the latest request.
"""

import argparse
import asyncio
import json
import socket
import ssl
import uuid
from dataclasses import asdict, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

Json = dict[str, Any]
ANSWER = "The sum is 3."
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


@dataclass
class Stats:
    """Message counts leave out system and developer messages."""

    requests: int = 0
    rejected: int = 0
    tool_calls: int = 0
    right_results: int = 0  # requests ending in the tool result "3"
    last_messages: int = 0
    total_messages: int = 0
    deltas: int = 0
    pauses: int = 0  # between two deltas
    tls_requests: int = 0


def pairing_error(messages: list[Json]) -> str | None:
    """Each tool call must be answered once, by the tool messages that directly follow it."""
    waiting: set[str] = set()
    for message in messages:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return "a tool message does not answer a preceding tool call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return f"tool calls without a tool message: {sorted(waiting)}" if waiting else None


def json_response(status: int, value: object) -> bytes:
    body = json.dumps(value).encode()
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    ).encode() + body


def error_response(status: int, message: str) -> bytes:
    return json_response(status, {"error": {"message": message, "type": "invalid_request_error"}})


def sse(data: str) -> bytes:
    """One server-sent event in an HTTP chunk of its own."""
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def completion(head: Json, call: Json | None) -> bytes:
    message: Json = {"role": "assistant", "content": None if call else ANSWER}
    if call:
        message["tool_calls"] = [call]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    return json_response(200, {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE})


def streamed_completion(head: Json, call: Json | None, chunks: int, usage: bool) -> list[bytes]:
    """The response, in one piece for each text delta."""
    head = {**head, "object": "chat.completion.chunk"}

    def event(delta: Json, finish: str | None = None) -> bytes:
        return sse(json.dumps({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}))

    start = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    if call:
        pieces = [event({"role": "assistant", "tool_calls": [{"index": 0, **call}]})]
    else:
        start += event({"role": "assistant", "content": ""})
        pieces = [event({"content": "word "})] * chunks or [event({"content": ANSWER})]
    end = event({}, "tool_calls" if call else "stop")
    if usage:
        end += sse(json.dumps({**head, "choices": [], "usage": USAGE}))
    pieces[0] = start + pieces[0]
    pieces[-1] += end + sse("[DONE]") + b"0\r\n\r\n"
    return pieces


class Model:
    def __init__(self, chunks: int, latency_s: float, pace_s: float) -> None:
        self.chunks = chunks
        self.latency_s = latency_s
        self.pace_s = pace_s
        self.stats = Stats()
        self.last: list[Json] = []

    def answer(self, request: Json) -> list[bytes]:
        messages = [m for m in request["messages"] if m["role"] not in ("system", "developer")]
        self.last = messages
        self.stats.last_messages = len(messages)
        self.stats.total_messages += len(messages)
        if problem := pairing_error(messages):
            raise ValueError(problem)
        call = None
        if messages[-1]["role"] == "user":
            self.stats.tool_calls += 1
            function = {"name": "add", "arguments": '{"a":1,"b":2}'}
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        elif messages[-1]["content"] == "3":
            self.stats.right_results += 1
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1_700_000_000, "model": request["model"]}
        if not request.get("stream"):
            return [completion(head, call)]
        usage = bool((request.get("stream_options") or {}).get("include_usage"))
        self.stats.deltas += 0 if call else self.chunks
        pieces = streamed_completion(head, call, self.chunks, usage)
        return pieces if self.pace_s else [b"".join(pieces)]

    async def route(self, request_line: str, body: bytes, tls: bool) -> list[bytes]:
        """The response, in the pieces between which the server pauses."""
        match request_line.split()[:2]:
            case ["GET", "/stats"]:
                return [json_response(200, asdict(self.stats))]
            case ["GET", "/last"]:
                return [json_response(200, self.last)]
            case ["POST", "/v1/chat/completions"]:
                self.stats.requests += 1
                self.stats.tls_requests += tls
                if self.latency_s:
                    await asyncio.sleep(self.latency_s)
                try:
                    return self.answer(json.loads(body))
                except (ValueError, LookupError, TypeError) as error:
                    self.stats.rejected += 1
                    return [error_response(400, str(error))]
        return [error_response(404, "no such route")]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = writer.get_extra_info("ssl_object") is not None
        try:
            while True:
                request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                headers = dict(line.lower().split(":", 1) for line in lines if line)
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                first, *rest = await self.route(request_line, body, tls)
                writer.write(first)
                for piece in rest:
                    await writer.drain()
                    await asyncio.sleep(self.pace_s)
                    self.stats.pauses += 1
                    writer.write(piece)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, ssl.SSLError, asyncio.CancelledError):
            pass  # the client left, or the lifetime is over
        finally:
            writer.close()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=20, help="text deltas in a streamed answer; 0: the plain answer")
    parser.add_argument("--latency-ms", type=float, default=0)
    parser.add_argument("--pace-ms", type=float, default=0, help="the pause between two text deltas")
    parser.add_argument("--certificate", type=Path, help="serve TLS with this NAME.pem and NAME.key")
    parser.add_argument("--lifetime", type=float, default=600, help="seconds until it exits")
    args = parser.parse_args()
    model = Model(args.chunks, args.latency_ms / 1000, args.pace_ms / 1000)
    tls = None
    if args.certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(args.certificate, args.certificate.with_suffix(".key"))
    server = await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=1024, ssl=tls)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(args.lifetime)
    server.close()


if __name__ == "__main__":
    asyncio.run(main())
