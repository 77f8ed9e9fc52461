"""The way to one URL through the application's `auth` or `transport`, which speak in the objects of httpx.

There is no httpx client, since it would log each URL with its secrets, keep cookies, and unpack bodies without a limit.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from contextvars import copy_context
from typing import Any

import httpcore
import httpx

from par_host import ParError
from par_host.toolkit.http.body import read_body
from par_host.toolkit.http.config import HttpConfig, describe
from par_host.toolkit.http.connection import Body, Connection, Request, Response, Url
from par_host.toolkit.http.route import Route, Target
from par_host.toolkit.network import root_cause

_STREAMS = ("text/event-stream", "application/x-ndjson")
_NETWORK = (httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError, httpcore.ProxyError)
_AS_HTTPCORE = (
    (httpx.ConnectTimeout, httpcore.ConnectTimeout),
    (httpx.TimeoutException | TimeoutError, httpcore.ReadTimeout),
    (httpx.ConnectError | httpx.ProxyError, httpcore.ConnectError),
    (httpx.LocalProtocolError, httpcore.LocalProtocolError),
    (httpx.NetworkError | httpx.RemoteProtocolError | ConnectionError, httpcore.ReadError),
)
Flow = AsyncGenerator[httpx.Request, httpx.Response]


class CustomRoute(Target):
    def __init__(self, url: str, headers: Mapping[str, str], config: HttpConfig, secrets: deque[str]) -> None:
        """The values that `auth` puts into a request are added to `secrets`."""
        super().__init__(url, headers)
        self.config, self.secrets = config, secrets
        self.url = httpx.URL(url).copy_with(userinfo=b"", fragment=None)
        self._routes: dict[str, Route] = {}
        self.keeps_connections = config.transport is None
        if self.keeps_connections:
            self.proxy = self.route_to(self.url).proxy

    def route_to(self, url: httpx.URL) -> Route:
        """A flow may call other servers too, such as one that issues tokens."""
        if (origin := _origin(url)) not in self._routes:
            self._routes[origin] = Route(origin, {})
        return self._routes[origin]

    def connection(self) -> "_Caller":
        return _Caller(self)


class _Caller:
    """It stands in the pool for one connection, and keeps the one that carried its latest request."""

    def __init__(self, route: CustomRoute) -> None:
        self._route, self._config = route, route.config
        self._held: tuple[Route, Connection] | None = None
        self._body: _Body | None = None

    async def send(self, request: Request) -> Response:
        extensions = {"timeout": request.timeouts}
        first = httpx.Request(
            "POST", self._route.url, headers=request.headers, content=request.body, extensions=extensions
        )
        known = {*first.headers.values(), *first.url.params.values()}
        auth, response = self._config.auth, None
        with _auth_errors():
            flow = flow_of(auth, first)
        try:
            while wanted := await self._step(flow.asend, response):
                added = {*wanted.headers.values(), *wanted.url.params.values()} - known
                self._route.secrets.extend(f for v in added for f in {v, v.rpartition(" ")[2]} if len(f) > 5)
                wanted.extensions = {**extensions, **wanted.extensions}
                response = await self._answer(wanted)
                # A flow that asks for every body would hold a stream back until its end, so it sees that as empty.
                if (body := self._body) and not response.is_stream_consumed and auth and auth.requires_response_body:
                    response = httpx.Response(body.status, headers=body.headers, content=b"", request=wanted)
                    response.extensions["withheld"] = True
        finally:
            with _auth_errors():
                await flow.aclose()
        if response is None or self._body is None:
            raise _auth_failure("sent no request", "Have its flow yield the request.")
        if response.is_stream_consumed and "withheld" not in response.extensions:
            self._body = _Body(response, self._config.timeout)
        return Response(self._body.status, self._body.headers, self._body)

    def has_expired(self) -> bool:
        return False

    async def aclose(self) -> None:
        try:
            if self._body:
                await self._body.aclose()
        finally:
            if self._held:
                await self._held[1].aclose()

    async def _step(self, resume: Callable[[Any], Any], response: httpx.Response | None) -> httpx.Request | None:
        with _auth_errors():
            try:
                async with asyncio.timeout(self._config.timeout):
                    wanted: httpx.Request = await resume(response)
                await wanted.aread()
            except StopAsyncIteration:
                return None
        return wanted

    async def _answer(self, request: httpx.Request) -> httpx.Response:
        """The model's answer is left to stream. Any other is read, since that is what a flow decides by."""
        if self._body:
            await self._body.aclose()
        try:
            response = await self._send(request)
            self._body = body = _Body(response, self._config.timeout)
            response.request = request
            wants_body = self._config.auth and self._config.auth.requires_response_body
            is_answer = request.url.path == self._route.url.path and not wants_body
            if response.is_success and (is_answer or response.headers.get("content-type", "").startswith(_STREAMS)):
                return response
            return await body.read(request)
        except _NETWORK as error:
            if _origin(request.url) == _origin(self._route.url):
                raise
            what = f"got no answer from {_origin(request.url)} ({type(root_cause(error)).__name__})"
            raise _auth_failure(what, "Check that server and its certificate.", retryable=True) from None

    async def _send(self, request: httpx.Request) -> httpx.Response:
        if self._config.transport is not None:
            with _transport_errors():
                async with asyncio.timeout(self._config.connect_timeout + self._config.timeout):
                    response = await self._config.transport.handle_async_request(request)
                if not isinstance(response, httpx.Response):
                    raise TypeError
                return response
        route, url = self._route.route_to(request.url), request.url
        if self._held and (self._held[0] is not route or self._held[1].has_expired()):
            await self._held[1].aclose()
            self._held = None
        self._held = self._held or (route, route.connection())
        target, timeouts = Url(url.raw_scheme, url.raw_host, url.port, url.raw_path), request.extensions["timeout"]
        asked = Request(request.method.encode(), target, request.headers.raw, request.content, timeouts)
        answer = await self._held[1].send(asked)
        return httpx.Response(answer.status, headers=answer.headers, stream=_Stream(answer.body))


class _Stream(httpx.AsyncByteStream):
    def __init__(self, body: Body) -> None:
        self._body = body

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._body)

    async def aclose(self) -> None:
        await self._body.aclose()


class _Body:
    """A response as the pool reads it. One that was read already has been unpacked too."""

    def __init__(self, response: httpx.Response, timeout: float) -> None:
        self._response, self._timeout = response, timeout
        self.status = response.status_code
        self.headers = _unpacked(response) if response.is_stream_consumed else response.headers.raw
        self._chunks = self._read()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()
        with _transport_errors():
            await self._response.aclose()

    async def read(self, request: httpx.Request) -> httpx.Response:
        """Within the pool's limit on size, and within `timeout` as a whole."""
        content, encoding = bytearray(), httpx.Headers(self.headers).get("content-encoding", "").lower()
        async with aclosing(self):
            try:
                with _transport_errors():
                    async with asyncio.timeout(self._timeout):
                        await read_body(self._chunks, content.extend, encoding)
            except _NETWORK:
                if self._response.is_success:  # an error's status tells more than its broken connection
                    raise
        return httpx.Response(self.status, headers=_unpacked(self._response), content=bytes(content), request=request)

    async def _read(self) -> AsyncGenerator[bytes]:
        with _transport_errors():
            if self._response.is_stream_consumed:
                yield self._response.content
                return
            chunks = aiter(self._response.stream)  # type: ignore[arg-type]
            try:
                while True:
                    async with asyncio.timeout(self._timeout):
                        if (chunk := await anext(chunks, None)) is None:
                            return
                    yield chunk
            finally:
                if isinstance(chunks, AsyncGenerator):
                    await chunks.aclose()


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _unpacked(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    return [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]


@contextmanager
def _transport_errors() -> Iterator[None]:
    """As the errors of httpcore, which the pool explains. Their texts are left behind, since they may hold secrets."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ParError) or type(error).__module__.startswith(("httpcore", "zlib")):
            raise
        for theirs, ours in _AS_HTTPCORE:
            if isinstance(error, theirs):
                raise ours("" if ours is httpcore.ConnectTimeout else type(error).__name__) from error
        raise ParError(
            f"The provider's `transport` failed with {describe(error)}.",
            category="external_failure",
            code="transport_failed",
            remedy="Have it return an httpx.Response. To show a message, it can raise a ParError.",
        ) from None


@contextmanager
def _auth_errors() -> Iterator[None]:
    try:
        yield
    except ParError:
        raise
    except TimeoutError:
        raise _auth_failure("timed out", "Check the service that it asks.", retryable=True) from None
    except Exception as error:
        network = (httpx.TransportError, ConnectionError, *_NETWORK)
        passing = isinstance(error, network) and not isinstance(root_cause(error), ssl.SSLCertVerificationError)
        remedy = "Check its credentials. To show a message, it can raise a ParError."
        raise _auth_failure(f"failed with {describe(error)}", remedy, retryable=passing) from None


def _auth_failure(what: str, remedy: str, *, retryable: bool = False) -> ParError:
    return ParError(
        f"The provider's `auth` {what}.",
        category="external_failure" if retryable else "permission_denied",
        code="authentication_failed",
        remedy=remedy,
        retryable=retryable,
    )


def flow_of(auth: httpx.Auth | None, request: httpx.Request) -> Flow:
    """httpx's async client would run `auth_flow` on the loop, and send unsigned past a lone `sync_auth_flow`."""
    if auth is None or type(auth).async_auth_flow is not httpx.Auth.async_auth_flow:
        return (auth or httpx.Auth()).async_auth_flow(request)
    return _in_a_thread(auth, request)


async def _in_a_thread(auth: httpx.Auth, request: httpx.Request) -> Flow:
    # The thread is the flow's own: it may hold a lock across a `yield`, while other flows wait for that lock.
    thread, context = ThreadPoolExecutor(1, "par-auth"), copy_context()
    flow = auth.sync_auth_flow(request)

    def step(response: httpx.Response | None) -> httpx.Request | None:
        try:
            return next(flow) if response is None else flow.send(response)
        except StopIteration:
            return None

    try:
        response = None
        while wanted := await asyncio.wrap_future(thread.submit(context.run, step, response)):
            response = yield wanted
    finally:
        thread.submit(flow.close)
        thread.shutdown(wait=False)
