"""POSTs to one URL, over a free list of connections.

The pool of httpx looks at every connection for every request, which swamps the CPU at a few hundred of them.
"""

import asyncio
import errno
import zlib
from base64 import b64encode
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote, urlsplit

from par_host import ParError
from par_host.toolkit.http.body import failure, read_body
from par_host.toolkit.http.config import HttpConfig

if TYPE_CHECKING:
    from par_host.toolkit.http.connection import Connection, Request
    from par_host.toolkit.http.route import Target


class Reader(Protocol):
    def start(self, status: int, headers: Mapping[str, str]) -> None:
        """Header names are in lower case."""

    def feed(self, data: bytes) -> bool:
        """Take the next bytes of the body, and say whether that is all it needs."""


def public_url(url: str) -> str:
    """The URL without the parts that may hold a secret."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def basic_credentials(url: str) -> str:
    """The URL's user and password as HTTP Basic authentication sends them, if it has any."""
    parts = urlsplit(url)
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return b64encode(pair.encode()).decode() if pair != ":" else ""


class HttpPool:
    """It imports and opens nothing before the first request. `timeout` bounds each wait for the server."""

    def __init__(self, url: str, headers: Mapping[str, str], config: HttpConfig) -> None:
        self._url, self._headers, self._config = url, headers, config
        self.secrets: deque[str] = deque(maxlen=8 * config.max_connections)
        """What `auth` has lately put into requests. A server may quote it, and no error may."""
        self._timeouts = {"connect": config.connect_timeout, "read": config.timeout}
        self._slots = asyncio.Semaphore(config.max_connections)
        self._idle: list[Connection] = []
        self._route: Target | None = None
        self._closed = False

    async def post(self, body: bytes, reader: Reader, headers: Mapping[str, str] | None = None) -> None:
        """`headers` have names in lower case, and win over the pool's for this request."""
        async with self._slots:
            try:
                route = self._route or self._find_route()
                while self._idle and self._idle[-1].has_expired():
                    await self._idle.pop().aclose()
                request = route.request(body, self._timeouts, headers)
                if not (self._idle and await self._exchange(route, self._idle.pop(), request, reader, reused=True)):
                    await self._exchange(route, route.connection(), request, reader, reused=False)
            except Exception as error:
                raise self._explained(error) from None

    async def aclose(self) -> None:
        """Close the idle connections now, and each busy one when its request ends."""
        self._closed = True
        while self._idle:
            await self._idle.pop().aclose()
        if self._route and self._config.transport is not None:
            await self._config.transport.aclose()

    def _find_route(self) -> "Target":
        login = {"authorization": f"Basic {credentials}"} if (credentials := basic_credentials(self._url)) else {}
        if self._config.auth is None and self._config.transport is None:
            from par_host.toolkit.http.route import Route

            self._route = Route(self._url, {**login, **self._headers})
        else:
            from par_host.toolkit.http.custom import CustomRoute

            self._route = CustomRoute(self._url, {**login, **self._headers}, self._config, self.secrets)
        return self._route

    async def _exchange(
        self, route: "Target", connection: "Connection", request: "Request", reader: Reader, *, reused: bool
    ) -> bool:
        """False if the connection turned out to have died while it was idle."""
        chunks, reusable = None, False
        try:
            try:
                response = await connection.send(request)
            except Exception as error:
                if reused and route.died_idle(error):
                    return False
                raise
            headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers}
            chunks = aiter(response.body)
            reader.start(response.status, headers)
            if await read_body(chunks, reader.feed, headers.get("content-encoding", "").lower()):
                await response.body.aclose()
                reusable = not connection.has_expired()
            return True
        finally:
            if reusable and not self._closed:
                self._idle.append(connection)
            else:
                await _discard(connection, chunks)

    def _explained(self, error: Exception) -> Exception:
        import ssl

        import httpcore

        from par_host.toolkit.network import root_cause

        url = public_url(self._url)
        if isinstance(error, httpcore.ReadTimeout):
            return self.stalled()
        if isinstance(error, zlib.error):
            return failure(f"The answer from {url} cannot be decompressed.", "invalid_response", "Try again.")
        network = httpcore.NetworkError | httpcore.ProtocolError | httpcore.ConnectTimeout | httpcore.ProxyError
        if not isinstance(error, network):
            return error
        cause = root_cause(error)
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLWantReadError):
            remedy = "Check that the server speaks https. Add a private authority to the system, or to SSL_CERT_FILE."
            reason = (
                getattr(cause, "reason", None) or "its certificate is not trusted"
            )  # the system's verifier has none
            passing = not isinstance(error, httpcore.ConnectError)
            return failure(f"TLS with {url} failed ({reason}).", "tls_failed", remedy, retryable=passing)
        if self._route and self._route.proxy:
            url += f" through the proxy {public_url(self._route.proxy)}"
        if isinstance(error, httpcore.LocalProtocolError):
            return ParError(f"A request to {url} cannot be made.", remedy="Correct `base_url` or `headers`.")
        if isinstance(error, httpcore.ConnectError | httpcore.ConnectTimeout | httpcore.ProxyError):
            refused = isinstance(cause, ConnectionRefusedError) or f"[Errno {errno.ECONNREFUSED}]" in str(cause)
            why = "refused" if refused else str(error).rstrip(".") or "timed out"
            remedy = "Check that the server is running and that `base_url` is right."
            return failure(f"Cannot connect to {url} ({why}).", "connection_failed", remedy)
        return failure(f"The connection to {url} broke before the answer was whole.", "incomplete_stream", "Try again.")

    def stalled(self) -> ParError:
        return ParError(
            f"No answer came from {public_url(self._url)} for {self._timeouts['read']:g} seconds.",
            category="timeout",
            remedy="If the model is just slow, raise the provider's `timeout`.",
            retryable=True,
        )


async def _discard(connection: "Connection", chunks: AsyncIterator[bytes] | None) -> None:
    with suppress(Exception):
        await connection.aclose()
        # Reading on from a closed connection fails at once, and so ends httpcore's nested generators here and now.
        while chunks and await anext(chunks, None) is not None:
            pass
