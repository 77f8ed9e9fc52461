"""Plain asyncio sockets, with TLS. They also serve httpcore as a network backend.

Its default backend, on anyio, takes several turns of the event loop and a cancel scope for every read and write.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from ipaddress import ip_address
from typing import Any, TypeVar, cast

from par_host.toolkit.http import errors
from par_host.toolkit.network import keep_alive

T = TypeVar("T")
READ_BYTES = 1 << 16
KEEP_ALIVE = {"idle": 30, "interval": 10, "count": 6, "unacknowledged_ms": 90_000}
"""Either way, a peer that is gone is given up after 90 seconds."""
_MOST_UNREAD = 16
"""Reads that may pile up before the socket is left to hold the rest."""


class Sockets:
    def __init__(self) -> None:
        self._scratch = memoryview(bytearray(READ_BYTES))  # shared, since each read is copied out at once

    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any) -> "_Socket":
        head_start: float | None = 0.25  # of each of a name's addresses over the next
        with suppress(ValueError):
            ip_address(host)
            head_start = None
        try:
            async with asyncio.timeout(timeout):
                transport, socket = await asyncio.get_running_loop().create_connection(
                    lambda: _Socket(self._scratch, timeout), host, port, happy_eyeballs_delay=head_start
                )
        except TimeoutError as error:
            raise errors.ConnectTimeout from error
        except (OSError, UnicodeError) as error:
            raise errors.ConnectError(str(error)) from error
        with suppress(OSError):  # the peer may have hung up already, as the first read will tell
            keep_alive(transport.get_extra_info("socket"), **KEEP_ALIVE)
        # The loop's callbacks keep their context, and the caller's would keep its run for as long as the connection.
        transport.pause_reading()
        Context().run(transport.resume_reading)
        return socket


class _Socket(asyncio.BufferedProtocol):
    """What is written goes out with the next read, so that a request's head and body share a packet."""

    def __init__(self, scratch: memoryview, connect_timeout: float | None) -> None:
        self._connect_timeout = connect_timeout or 1e9
        self._in_handshake = False
        self._scratch, self._loop = scratch, asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        self._unread: deque[bytes] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._lost: asyncio.Future[Exception | None] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._unread.append(bytes(self._scratch[:nbytes]))
        if len(self._unread) >= _MOST_UNREAD:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set_result(exc)
        if self._timer:
            self._timer.cancel()
        self._wake()

    def eof_received(self) -> None:
        self._transport.abort()  # closing would wait to send what the server no longer reads

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            if not self._transport.is_closing():
                self._transport.write(data)
        if not self._unread and not self._lost.done():
            self._transport.resume_reading()
            self._waiter = self._loop.create_future()
            self._set_deadline(timeout)
            await self._waiter
        if self._unread:
            if len(data := self._unread.popleft()) > max_bytes:
                self._unread.appendleft(data[max_bytes:])
            return data[:max_bytes]
        if failure := self._lost.result():
            raise errors.ReadError(str(failure)) from failure
        return b""

    async def aclose(self) -> None:
        self._transport.abort()
        await asyncio.shield(self._lost)

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_Tls":
        return await _Tls.over(self, ssl_context, server_hostname, timeout)

    def get_extra_info(self, info: str) -> Any:
        return bool(self._unread or self._transport.is_closing()) if info == "is_readable" else None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _set_deadline(self, timeout: float | None) -> None:
        """One timer serves many reads: it is moved on only when it finds that it came too early."""
        self._in_handshake = timeout is None
        self._deadline = self._loop.time() + (self._connect_timeout if timeout is None else timeout)
        if self._timer is None or self._timer.when() > self._deadline:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self._deadline, self._expire, context=Context())

    def _expire(self) -> None:
        timer, self._timer = self._timer, None
        if timer and self._waiter and not self._waiter.done():
            if timer.when() < self._deadline:
                self._timer = self._loop.call_at(self._deadline, self._expire)
            else:
                self._waiter.set_exception(errors.ConnectTimeout() if self._in_handshake else errors.ReadTimeout())


class _Tls:
    """Not asyncio's own TLS, which keeps a buffer of 256 kB for every connection."""

    def __init__(self, inner: "Stream", context: ssl.SSLContext, host: str | None) -> None:
        self._inner, self._received, self._to_send = inner, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._received, self._to_send, server_hostname=host)

    @classmethod
    async def over(cls, inner: "Stream", context: ssl.SSLContext, host: str | None, timeout: float | None) -> "_Tls":
        try:
            stream = cls(inner, context, host)
            async with asyncio.timeout(timeout):
                await stream._pump(stream._tls.do_handshake, None)
        except BaseException as error:
            await inner.aclose()
            if isinstance(error, TimeoutError):
                raise errors.ConnectTimeout from error
            if isinstance(error, ssl.SSLError | errors.ReadError):
                raise errors.ConnectError(str(error)) from error
            raise
        return stream

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            while buffer:
                buffer = buffer[await self._pump(self._tls.write, timeout, buffer) :]
        except ssl.SSLError as error:
            raise errors.WriteError(str(error)) from error

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._pump(self._tls.read, timeout, max_bytes)
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):  # many servers just hang up; HTTP notices a cut answer
            return b""
        except ssl.SSLError as error:
            raise errors.ReadError(str(error)) from error

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_Tls":
        return await _Tls.over(self, ssl_context, server_hostname, timeout)

    def get_extra_info(self, info: str) -> Any:
        return self._tls if info == "ssl_object" else self._inner.get_extra_info(info)

    async def _pump(self, operation: Callable[..., T], timeout: float | None, *arguments: Any) -> T:
        while True:
            try:
                return operation(*arguments)
            except ssl.SSLWantReadError:
                pass
            if self._to_send.pending:
                await self._inner.write(self._to_send.read())
            if data := await self._inner.read(READ_BYTES, timeout):
                self._received.write(data)
            else:
                self._received.write_eof()


Stream = _Socket | _Tls
