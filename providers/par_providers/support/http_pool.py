"""POSTs to one URL, over a free-list of one-connection transports.

httpx's own pool looks at every connection for every request, which swamps the CPU at a few hundred of them.
"""

import asyncio
import zlib
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import unquote, urlsplit

from par_host import ParError

if TYPE_CHECKING:
    import httpx

MAX_RESPONSE_BYTES = 128 << 20
"""After decompression. A stream of 128,000 tokens is about a third of it."""
_KEEP_IDLE_SECONDS = 30
_LINGER_SECONDS = 0.25


class Reader(Protocol):
    def start(self, status: int, headers: Mapping[str, str]) -> None:
        """Header names are in lower case."""

    def feed(self, data: bytes) -> bool:
        """Take the next bytes of the body, and say whether that is all it needs."""


def public_url(url: str) -> str:
    """The URL without the parts that may hold a secret."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


class HttpPool:
    """It imports and opens nothing before the first request. `timeout` bounds each wait for the server."""

    def __init__(
        self, url: str, headers: Mapping[str, str], *, connect_timeout: float, timeout: float, max_connections: int
    ) -> None:
        self._url, self._headers = url, headers
        self._timeouts = {"connect": connect_timeout, "read": timeout, "write": timeout}
        self._slots = asyncio.Semaphore(max_connections)
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._route: _Route | None = None
        self._closed = False

    async def post(self, body: bytes, reader: Reader) -> None:
        async with self._slots:
            try:
                route = self._route = self._route or _Route(self._url, self._headers)
                if not (self._idle and await self._exchange(route, self._idle.pop(), body, reader, reused=True)):
                    await self._exchange(route, route.transport(), body, reader, reused=False)
            except Exception as error:
                raise self._explained(error) from None

    async def aclose(self) -> None:
        """Close the idle connections now, and each busy one when its request ends."""
        self._closed = True
        while self._idle:
            await self._idle.pop().aclose()

    async def _exchange(
        self, route: "_Route", transport: "httpx.AsyncHTTPTransport", body: bytes, reader: Reader, *, reused: bool
    ) -> bool:
        """False if the connection turned out to have died while it was idle."""
        sockets: list[Any] = []
        chunks, reusable = None, False
        try:
            try:
                response = await transport.handle_async_request(route.request(body, self._timeouts, sockets))
            except route.dropped:
                if reused:
                    return False
                raise
            headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers.raw}
            stream: Any = response.stream
            chunks = aiter(stream)
            reader.start(response.status_code, headers)
            reusable = await _read(chunks, reader.feed, headers.get("content-encoding", "").lower())
            if reusable:
                await stream.aclose()
            return True
        except BaseException:
            reusable = False
            raise
        finally:
            if reusable and not self._closed:
                self._idle.append(transport)
            else:
                await _discard(transport, sockets, chunks)

    def _explained(self, error: Exception) -> Exception:
        import ssl

        import httpx

        url = public_url(self._url)
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            return self.stalled()
        if isinstance(error, zlib.error):
            return _failure(f"The answer from {url} cannot be decompressed.", "invalid_response", "Try again.")
        if not isinstance(error, httpx.TransportError | httpx.InvalidURL | ssl.SSLError):
            return error
        cause: BaseException = error
        while not isinstance(cause, ssl.SSLError) and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLWantReadError):
            remedy = "Check that the server speaks https. For a private authority, set SSL_CERT_FILE."
            passing = not isinstance(error, httpx.ConnectError)
            return _failure(f"TLS with {url} failed ({cause.reason}).", "tls_failed", remedy, retryable=passing)
        if self._route and self._route.proxy:
            url += f" through the proxy {public_url(str(self._route.proxy.url))}"
        if isinstance(error, httpx.InvalidURL | httpx.LocalProtocolError):
            return ParError(f"A request to {url} cannot be made.", remedy="Correct `base_url` or `headers`.")
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            why = "refused" if isinstance(cause, ConnectionRefusedError) else str(error).rstrip(".") or "timed out"
            remedy = "Check that the server is running and that `base_url` is right."
            return _failure(f"Cannot connect to {url} ({why}).", "connection_failed", remedy)
        return _failure(
            f"The connection to {url} broke before the answer was whole.", "incomplete_stream", "Try again."
        )

    def stalled(self) -> ParError:
        return ParError(
            f"No answer came from {public_url(self._url)} for {self._timeouts['read']:g} seconds.",
            category="timeout",
            remedy="If the model is just slow, raise the provider's `timeout`.",
            retryable=True,
        )


class _Route:
    """What every request to a URL shares: its proxy, its TLS context and its headers."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        import httpx

        from par_providers.support.proxies import proxy_for

        self._httpx = httpx
        self.dropped = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
        self._url = httpx.URL(url).copy_with(userinfo=b"")
        self._secure = self._url.scheme == "https"
        proxy = proxy_for(self._url.scheme, self._url.host, self._url.port or (443 if self._secure else 80))
        secure_proxy = bool(proxy and proxy.startswith("https:"))
        self._tls = _tls_context(trusting=self._secure or secure_proxy)
        try:
            self.proxy = httpx.Proxy(proxy, ssl_context=self._tls if secure_proxy else None) if proxy else None
            self.transport()
        except (ValueError, ImportError, httpx.InvalidURL):
            raise ParError(
                "The proxy that the environment names cannot be used.",
                code="invalid_proxy",
                remedy='Correct https_proxy, http_proxy or all_proxy. SOCKS needs `pip install "httpx[socks]"`.',
            ) from None
        every = {"host": self._url.netloc.decode(), "user-agent": "par-host", "accept-encoding": "gzip"}
        if credentials := basic_credentials(url):
            every["authorization"] = f"Basic {credentials}"
        every |= {name.lower(): value for name, value in headers.items()}
        self._headers = [(name.encode(), value.encode()) for name, value in every.items()]

    def transport(self) -> "httpx.AsyncHTTPTransport":
        limits = self._httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_IDLE_SECONDS)
        return self._httpx.AsyncHTTPTransport(verify=self._tls, proxy=self.proxy, limits=limits)

    def request(self, body: bytes, timeouts: Mapping[str, float], sockets: list[Any]) -> "httpx.Request":
        extensions: dict[str, Any] = {"timeout": timeouts}
        if self._secure:  # httpcore loses hold of a socket whose TLS handshake is cancelled

            async def trace(event: str, facts: Mapping[str, Any]) -> None:
                if event.endswith("connect_tcp.complete"):
                    sockets.append(facts["return_value"])

            extensions["trace"] = trace
        headers = [*self._headers, (b"content-length", b"%d" % len(body))]
        stream = self._httpx.ByteStream(body)
        return self._httpx.Request("POST", self._url, headers=headers, stream=stream, extensions=extensions)


def basic_credentials(url: str) -> str:
    """The URL's user and password as HTTP Basic authentication sends them, if it has any."""
    parts = urlsplit(url)
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return b64encode(pair.encode()).decode() if pair != ":" else ""


def _tls_context(*, trusting: bool) -> Any:
    import ssl

    import httpx

    if not trusting:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, but without it httpx would load certificates
    try:
        return httpx.create_ssl_context()
    except OSError:
        remedy = "Correct or unset SSL_CERT_FILE."
        raise ParError("The trusted certificates cannot be read.", code="tls_failed", remedy=remedy) from None


async def _read(chunks: AsyncIterator[bytes], feed: Callable[[bytes], bool], encoding: str) -> bool:
    """Feed the body to the reader, and say whether the connection can serve again."""
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        remedy = "Have it send gzip, or no encoding."
        raise _failure("The server used an encoding not asked for.", "invalid_response", remedy, retryable=False)
    inflate = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress if encoding not in ("", "identity") else None
    room = MAX_RESPONSE_BYTES
    async for data in chunks:
        if inflate:
            data = inflate(data, room + 1)
        room -= len(data)
        if room < 0:
            message = f"The server's answer is over {MAX_RESPONSE_BYTES >> 20} MiB."
            raise _failure(message, "response_too_large", "Check `base_url`, or set `max_tokens`.", retryable=False)
        if feed(data):
            with suppress(Exception):  # the answer is whole, whatever becomes of the connection
                async with asyncio.timeout(_LINGER_SECONDS):
                    async for _ in chunks:
                        pass
                return True
            return False
    return True


async def _discard(
    transport: "httpx.AsyncHTTPTransport", sockets: list[Any], chunks: AsyncIterator[bytes] | None
) -> None:
    with suppress(Exception):
        await transport.aclose()
        for socket in sockets:
            await socket.aclose()
        # Reading on from a closed connection fails at once, and so ends httpx's nested generators here and now.
        while chunks and await anext(chunks, None) is not None:
            pass


def _failure(message: str, code: str, remedy: str, *, retryable: bool = True) -> ParError:
    return ParError(message, category="external_failure", code=code, remedy=remedy, retryable=retryable)
