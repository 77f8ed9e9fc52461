"""One HTTP/1.1 connection, parsed by httptools. httpcore's parser, in Python, would take a fifth of a turn's CPU."""

import re
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, Protocol

import httptools

from par_host.toolkit.http import errors
from par_host.toolkit.http.sockets import READ_BYTES, Sockets, Stream

KEEP_IDLE_SECONDS = 30
_MAX_HEAD_BYTES = 1 << 18
_FRAMING = (b"content-length", b"transfer-encoding")
_NAME, _ILLEGAL = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+"), re.compile(rb"[\0\r\n]")
_HEAD_END, _INTERIM = re.compile(rb"\n\r?\n"), re.compile(rb"HTTP/\d\.\d [01]")
_LENGTH = re.compile(rb"\ncontent-length:(.*(?:\n .*)*)", re.IGNORECASE)
Headers = Sequence[tuple[bytes, bytes]]


class Url(NamedTuple):
    scheme: bytes
    host: bytes
    port: int | None
    target: bytes

    @property
    def address(self) -> tuple[str, int]:
        return self.host.decode(), self.port or (443 if self.scheme == b"https" else 80)


class Request(NamedTuple):
    method: bytes
    url: Url
    headers: Headers
    body: bytes
    timeouts: Mapping[str, float]

    @property
    def sent_headers(self) -> Headers:
        """They frame the body as it is now, whatever an `auth` has done to it."""
        headers = [header for header in self.headers if header[0].lower() not in _FRAMING]
        if self.body or self.method not in (b"GET", b"HEAD"):
            headers.append((b"content-length", b"%d" % len(self.body)))
        return headers


class Body(Protocol):
    def __aiter__(self) -> AsyncIterator[bytes]: ...

    async def aclose(self) -> None: ...


class Response(NamedTuple):
    status: int
    headers: Headers
    body: Body


class Connection(Protocol):
    """It carries one request at a time."""

    async def send(self, request: Request) -> Response: ...

    def has_expired(self) -> bool: ...

    async def aclose(self) -> None: ...


class DirectConnection:
    def __init__(self, sockets: Sockets, tls: ssl.SSLContext | None) -> None:
        self._sockets, self._tls = sockets, tls
        self._stream: Stream | None = None
        self._answer: _Answer | None = None

    async def send(self, request: Request) -> Response:
        head = _head(request)
        if self._stream is None:
            (host, port), timeout = request.url.address, request.timeouts.get("connect")
            self._stream = await self._sockets.connect_tcp(host, port, timeout)
            if self._tls:
                self._stream = await self._stream.start_tls(self._tls, host, timeout)
        answer = self._answer = _Answer(self._stream, request.timeouts.get("read"), request.method == b"HEAD")
        await self._stream.write(head)
        await self._stream.write(request.body)
        while not answer.status:
            await answer.receive()
        return Response(answer.status, answer.headers, answer)

    def has_expired(self) -> bool:
        """Whatever can be read from an idle connection means that the server is done with it."""
        is_kept = self._answer and monotonic() < self._answer.reusable_until
        return not (is_kept and self._stream and not self._stream.get_extra_info("is_readable"))

    async def aclose(self) -> None:
        self._answer = None
        if self._stream:
            await self._stream.aclose()


class _Answer:
    """One response. The methods that begin with `on_` are the parser's callbacks."""

    def __init__(self, stream: Stream, timeout: float | None, is_bodiless: bool) -> None:
        self._stream, self._timeout, self._is_bodiless = stream, timeout, is_bodiless
        self.status, self.reusable_until = 0, 0.0
        self.headers: list[tuple[bytes, bytes]] = []
        self._held = bytearray()
        self._pieces: list[bytes] = []
        self._has_ended = self._is_malformed = False
        self._since_body = 0
        self._parser: Any = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(  # They endanger a proxy, which passes messages on, and not a client.
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_version=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def __aiter__(self) -> "_Answer":
        return self

    async def __anext__(self) -> bytes:
        while not self._pieces:
            if self._has_ended:
                raise StopAsyncIteration
            await self.receive()
        data, self._pieces, self._since_body = b"".join(self._pieces), [], 0
        return data

    async def aclose(self) -> None:
        if not self.reusable_until:
            await self._stream.aclose()

    async def receive(self) -> None:
        if self._is_malformed or self._since_body > _MAX_HEAD_BYTES:
            raise errors.RemoteProtocolError("The answer is not HTTP.")
        if data := await self._stream.read(READ_BYTES, self._timeout):
            self._since_body += len(data)
            try:
                self._parser.feed_data(data if self.status else self._from_final_head(data))
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # What came before it is still given.
                self._is_malformed, self.reusable_until = True, 0
        elif self.status and not any(name.lower() in _FRAMING for name, _ in self.headers):
            self._has_ended = True
        else:
            raise errors.RemoteProtocolError("The server hung up.")
        if self._has_ended:
            self._parser = None  # It refers back to this object, which would then wait for the garbage collector.

    def _from_final_head(self, data: bytes) -> bytes:
        """Nothing until that head is whole. The parser would take an interim answer's `close` for the final one's."""
        held, searched = self._held, max(len(self._held) - 2, 0)
        held += data
        while end := _HEAD_END.search(held, searched):
            head = bytes(held[: end.start()]).lstrip()
            if head and not _INTERIM.match(head):
                self._held = bytearray()
                return _tidied(head) + held[end.start() :]
            del held[: end.end()]
            searched = 0
        self._is_malformed = not b"HTTP/".startswith(held[:16].lstrip()[:5])
        return b""

    def on_message_begin(self) -> None:
        if self._has_ended:
            raise ValueError("One request has one answer.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        self.status, self._has_ended = self._parser.get_status_code(), self._is_bodiless

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        self._has_ended = True
        self.reusable_until = monotonic() + KEEP_IDLE_SECONDS if self._parser.should_keep_alive() else 0


def _tidied(head: bytes) -> bytes:
    """The parser has no switch for a tab after a value, nor for a repeated length. Lengths that differ still fail."""
    head = head.replace(b"\t", b" ")
    lengths = {length.strip() for value in _LENGTH.findall(head) for length in value.split(b",")}
    return b"%b\ncontent-length: %b\r" % (_LENGTH.sub(b"", head), *lengths) if len(lengths) == 1 else head


def _head(request: Request) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (request.method, request.url.target)]
    for name, value in request.sent_headers:
        if not _NAME.fullmatch(name) or _ILLEGAL.search(value):
            raise errors.LocalProtocolError("A header is not valid.")
        lines.append(b"%b: %b" % (name, value))
    return b"\r\n".join([*lines, b"\r\n"])
