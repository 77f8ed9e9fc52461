"""What the suite wants of a fake server, and a ready one for a provider that speaks JSON over HTTP."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from par_host import Citation, ToolCall, Usage

Table: TypeAlias = Mapping[str, Any]
Failure: TypeAlias = Literal[
    "rate_limit", "overload", "bad_request", "context_overflow", "unauthorized", "broken_stream", "hang",
    "server_error", "forbidden", "no_credit", "no_model", "too_slow", "too_large", "image", "text", "state", "schema",
    "conflict", "no_path", "redirect", "retired_model", "insufficient_quota", "low_credit", "tool_use_failed", "tool",
    "setting", "second_image", "unknown_finish", "no_answer", "garbled",
]  # fmt: skip
Answer: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | str]

_STATUS = {"rate_limit": 429, "overload": 503, "bad_request": 400, "context_overflow": 400, "unauthorized": 401}
_STATUS |= {"server_error": 500, "forbidden": 403, "no_credit": 402, "no_model": 404, "too_slow": 408, "too_large": 413}
_STATUS |= dict.fromkeys(("image", "text", "state", "schema", "tool", "setting", "second_image", "low_credit"), 400)
_STATUS |= {"conflict": 409, "no_path": 404, "redirect": 307, "retired_model": 410, "insufficient_quota": 429}
_STATUS |= {"tool_use_failed": 400}
_WORDS = {
    "context_overflow": "context_length_exceeded: the prompt is too long for the model's maximum context length.",
    "no_model": "The model does not exist.",
    "image": "The image could not be read.",
    "text": "The prompt goes against the content policy.",
    "state": "Invalid signature in a thinking block.",
    "schema": "Invalid schema for response_format.",
    "tool": "Invalid schema for function 'read_tides'.",
    "setting": "This model does not take '{}'.",
    "second_image": "The image at messages.0.content.2 could not be read.",
    "retired_model": "The model has been retired.",
    "low_credit": "Your credit balance is too low.",
}


@dataclass(frozen=True)
class WantedReply:
    """How the fake server must answer every request, plain or streamed."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Each has a `name`, `arguments` as JSON text, and the `provider_id` that the server gives it."""
    usage: Usage = field(default_factory=lambda: Usage(11, 7))
    finish: Literal["stop", "tool_calls", "length", "refusal"] = "stop"
    failure: Failure | None = None
    """With `broken_stream` the answer begins and breaks off. With `hang` it never comes.

    `image`, `text`, `state` and `schema` refuse that part of the request.
    """
    requests: list[Any] = field(default_factory=list)
    """The fake server appends the body of each request here, as text or decoded JSON, before it answers."""
    paths: list[str] = field(default_factory=list)
    """If the API names the model in the URL, the fake server appends the path of each request here."""
    retry_after: int | None = None
    """The seconds that a refusal asks the client to wait."""
    dialect: str = ""
    """One of the suite's `dialects`. This field and those below are set only for a suite that asks for them."""
    reasoning: str = ""
    state: str = ""
    """A signature, which the server wants back with this answer."""
    citations: tuple[Citation, ...] = ()
    late: bool = False
    """Whether the error comes inside a 200, after any part of the answer. `status` is then the one that it means."""
    setting: str = ""
    """The setting that is refused."""
    request_id: str = ""
    echo: str = ""
    """What the server repeats at the end of its error's words, such as the key."""
    more_headers: Mapping[str, str] = field(default_factory=dict)
    """`headers` includes them."""

    @property
    def status(self) -> int:
        """The answer's status, for a server that speaks HTTP."""
        return _STATUS.get(self.failure or "", 200)

    @property
    def error(self) -> Mapping[str, Any]:
        """The body that goes with a refusal, in words that most APIs use."""
        words = _WORDS.get(self.failure or "", f"The fake server acts out: {self.failure}.")
        error: dict[str, Any] = {"type": self.failure, "message": words.format(self.setting) + self.echo}
        error |= {"param": self.setting} if self.setting else {"status": self.status} if self.late else {}
        return {"error": error, **({"request_id": self.request_id} if self.request_id else {})}

    @property
    def headers(self) -> dict[str, str]:
        """The headers that go with that status."""
        moved = {"location": "/moved"} if self.failure == "redirect" else {}
        wait = {} if self.retry_after is None else {"retry-after": str(self.retry_after)}
        named = {"x-request-id": self.request_id} if self.request_id else {}
        return {**moved, **wait, **named, **self.more_headers}


Refusal: TypeAlias = Callable[[WantedReply], Mapping[str, Any]]


def serve_http(
    answer: Callable[[WantedReply, Any], Answer],
    table: Callable[[str], Table],
    refusal: Refusal = lambda reply: reply.error,
) -> Callable[[WantedReply], AbstractAsyncContextManager[Table]]:
    """A `serve` that runs a server on 127.0.0.1, records the requests and acts out the failures.

    `answer(reply, body)` is the successful answer to a request's JSON body: a dict to send as JSON, or a list to send
    as server-sent events. In a list, a dict is an event's data, and its "type" also the event's name; a str is data
    as it stands. `table(url)` is the provider's table for a server at that URL. `refusal(reply)` is an error's body.
    """

    @asynccontextmanager
    async def serve(reply: WantedReply) -> AsyncIterator[Table]:
        connections: list[asyncio.Task[None]] = []

        async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                with suppress(asyncio.IncompleteReadError, ConnectionError):  # the client left
                    reply.paths.append((await reader.readuntil(b" HTTP/")).decode().split()[1])
                    reply.requests.append(body := json.loads(await _body(reader) or "null"))
                    if reply.failure == "hang":
                        await reader.read()
                    else:
                        writer.write(_response(reply, answer(reply, body), refusal))
                        await writer.drain()
            finally:
                writer.close()

        server = await asyncio.start_server(
            lambda *streams: connections.append(asyncio.create_task(converse(*streams))), "127.0.0.1", 0
        )
        try:
            yield table(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        finally:
            server.close()
            for connection in connections:
                connection.cancel()
            for outcome in await asyncio.gather(*connections, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome  # a fault in `answer` explains more than what the provider made of it

    return serve


async def _body(reader: asyncio.StreamReader) -> bytes:
    lines = (await reader.readuntil(b"\r\n\r\n")).lower().split(b"\r\n")
    headers = dict(line.split(b":", 1) for line in lines[1:] if line)
    if b"transfer-encoding" not in headers:
        return await reader.readexactly(int(headers.get(b"content-length", 0)))
    body = b""
    while size := int(await reader.readline() or b"0", 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readline()
    return body


def _response(reply: WantedReply, answer: Answer, refusal: Refusal) -> bytes:
    status, broken = reply.status, reply.failure == "broken_stream"
    garbled = reply.failure == "garbled"
    if reply.late:
        status, answer = 200, refusal(reply) if isinstance(answer, Mapping) else [*answer[:1], refusal(reply)]
    elif status != 200:
        answer = refusal(reply)
    if isinstance(answer, Mapping):
        whole = json.dumps(answer, ensure_ascii=False).encode()[: -9 if garbled else None]
        headers, body = f"application/json\r\ncontent-length: {len(whole)}", whole[: -9 if broken else None]
    else:  # a broken stream closes cleanly, so that only the missing end gives it away
        events = answer[: (len(answer) + 1) // 3] if broken else answer
        events = [*events[:1], '{"damaged', *events[1:]] if garbled else events
        headers, body = "text/event-stream", "".join(map(_event, events)).encode()
    headers += "".join(f"\r\n{name}: {value}" for name, value in reply.headers.items())
    return f"HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-type: {headers}\r\n\r\n".encode() + body


def _event(data: Mapping[str, Any] | str) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}\n\n"
