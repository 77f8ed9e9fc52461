"""A real HTTP server on 127.0.0.1 that answers from a script, and builders for Chat Completions replies.

async with ModelServer(completion(tool_calls=[call("add", '{"a": 1}')]), stream(delta("3"), finish())) as server:
    ...  # use server.url as base_url, then look at server.requests
"""

import asyncio
import inspect
import json
from collections import deque
from dataclasses import dataclass, field

DONE = b"data: [DONE]\n\n"


@dataclass
class Reply:
    """`pieces` are bytes, sent as one HTTP chunk each, or seconds to pause. With `status=None` no head is sent.

    `end` is "finish", "close" (finish, then close), "cut" (close with the body unfinished) or "hang".
    """

    pieces: list = field(default_factory=list)
    status: int | None = 200
    headers: dict = field(default_factory=dict)
    end: str = "finish"


@dataclass
class Request:
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body.decode())

    @property
    def messages(self):
        return self.json["messages"]


class ModelServer:
    """Each request takes the next reply: a `Reply`, or a sync or async function of the `Request` that returns one.

    Once they are used up, `default` answers.

    A model request is first checked by the rules of `support.strict`: Anthropic's for Messages, and else `vendor`'s.
    One that breaks a rule is refused, and fails the test. `strict=False` stands for a server with no such rules.
    """

    def __init__(self, *replies, default=None, tls=None, strict=True, vendor="openai"):
        from support.strict.server import scripted_refusal  # it builds on this module

        self.strict, self.vendor, self._check = strict, vendor, scripted_refusal
        self.refusals = []
        self.replies = deque(replies)
        self.default = default or error(400, message="The test server has no reply left.")
        self.requests = []
        self.connections = 0
        self._tls = tls
        self._open = {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)
        await self._server.wait_closed()
        assert not (self.strict and self.refusals), f"The real service would refuse: {self.refusals}"

    def script(self, *replies):
        self.replies.extend(replies)

    @property
    def open_connections(self):
        return len(self._open)

    async def _serve(self, reader, writer):
        self.connections += 1
        self._open[asyncio.current_task()] = writer
        try:
            while await self._answer(reader, writer):
                pass
        except (asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
            pass  # the client left, or the test is over
        finally:
            del self._open[asyncio.current_task()]
            writer.close()

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        request = Request(first.split()[1], headers, await reader.readexactly(int(headers.get("content-length", 0))))
        self.requests.append(request)
        if found := self.strict and self._check(request, self.vendor):
            refusal, reply = found
            self.refusals.append(refusal)
        else:
            reply = self.replies.popleft() if self.replies else self.default
        reply = reply(request) if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        if reply.status:
            head = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
            writer.write(f"HTTP/1.1 {reply.status} -\r\n{head}transfer-encoding: chunked\r\n\r\n".encode())
        for piece in reply.pieces:
            if not isinstance(piece, bytes):
                await asyncio.sleep(piece)
            elif piece:
                writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                await writer.drain()
        if reply.end == "hang":
            await reader.read()
        elif reply.end != "cut":
            writer.write(b"0\r\n\r\n")
        await writer.drain()
        return reply.end == "finish"


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


def plain(value, status=200, headers=None, **options):
    return Reply(
        [json.dumps(value).encode()], status, {"content-type": "application/json", **(headers or {})}, **options
    )


def error(status, headers=None, **fields):
    return plain({"error": {"message": "It failed.", **fields}}, status, headers)


def completion(content=None, *, finish="stop", usage=None, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return plain({"choices": [choice], "usage": usage})


def call(name, arguments="{}", id="call_1", **more):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def stream(*events, done=True, **options):
    """A dict is sent as an event. Bytes and pauses pass as they are."""
    pieces = [b"data: %b\n\n" % json.dumps(e).encode() if isinstance(e, dict) else e for e in events]
    return Reply([*pieces, DONE] if done else pieces, headers={"content-type": "text/event-stream"}, **options)


def delta(content=None, **fields):
    return {"choices": [{"index": 0, "delta": {"content": content, **fields} if content else fields}]}


def finish(reason="stop"):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
