"""One connection through a proxy, which httpcore negotiates."""

import ssl
from typing import Any, cast

import httpcore

from par_host.toolkit.http.connection import KEEP_IDLE_SECONDS, Request, Response
from par_host.toolkit.http.sockets import Sockets


class ProxiedConnection:
    """httpcore neither bounds a SOCKS handshake nor closes one that failed, so the socket is watched here."""

    def __init__(self, tls: ssl.SSLContext | None, proxy: httpcore.Proxy) -> None:
        self._sockets = _Watched()
        backend = cast(httpcore.AsyncNetworkBackend, self._sockets)
        self._pool = httpcore.AsyncConnectionPool(
            tls, proxy, 1, keepalive_expiry=KEEP_IDLE_SECONDS, network_backend=backend
        )

    async def send(self, request: Request) -> Response:
        url, extensions = httpcore.URL(**request.url._asdict()), {"timeout": request.timeouts}
        asked = httpcore.Request(
            request.method, url, headers=request.sent_headers, content=request.body, extensions=extensions
        )
        try:
            answer = await self._pool.handle_async_request(asked)
        except Exception as error:
            if type(error).__module__.startswith("socksio"):
                raise httpcore.ProxyError("it does not speak SOCKS 5") from None
            raise
        return Response(answer.status, answer.headers, cast(Any, answer.stream))

    def has_expired(self) -> bool:
        """The pool replaces its connection by itself."""
        return False

    async def aclose(self) -> None:
        await self._pool.aclose()
        if self._sockets.latest:
            await self._sockets.latest.aclose()


class _Watched(Sockets):
    latest: Any = None

    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any) -> Any:
        self.latest = await super().connect_tcp(host, port, timeout)
        return self.latest
