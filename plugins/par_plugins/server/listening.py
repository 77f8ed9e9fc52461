"""Serving on a socket of our own, with uvicorn."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from par_host import ParError
from par_host.toolkit.network import is_loopback
from par_plugins.server.config import Config
from par_plugins.server.gate import tokens_required
from par_plugins.server.shutdown import Shutdown

_BACKLOG = 2048
_YOUNG_OBJECTS = 50_000


@asynccontextmanager
async def listen(
    app: ASGIApp, config: Config, host: str, port: int, shutdown: Shutdown, *, is_open: bool
) -> AsyncIterator[str]:
    settings = uvicorn.Config(
        app,
        http=_impatient(config.client_timeout),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
    )
    server = _Embedded(settings)
    with _bind(host, port, is_open) as listener, _collecting_less():
        address, port = listener.getsockname()[:2]
        shutdown.closing.clear()
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        finally:
            server.should_exit = True
            shutdown.closing.set()
            try:
                await asyncio.wait([serving], timeout=config.drain_timeout)
            finally:
                for connection in list(server.server_state.connections):  # to its request, the client has left
                    connection.transport.abort()
                server.force_exit = True
                await asyncio.gather(serving, *server.server_state.tasks)
                for each in server.servers:  # uvicorn may leave them open if it is stopped while it starts
                    each.close()


@contextmanager
def _collecting_less() -> Iterator[None]:
    """At Python's threshold, a quarter of the CPU for a burst of requests goes to looking for garbage among them."""
    young, *older = gc.get_threshold()
    if young not in (700, 2000):  # These are Python's own, before 3.13 and since. Any other is the program's choice.
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _bind(host: str, port: int, is_open: bool) -> socket.socket:
    if is_open and not is_loopback(host):
        raise ParError(
            f"Without tokens the server listens only on loopback, and {host!r} is not that.",
            code="tokens_required",
            remedy=tokens_required("").remedy,
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        made = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        cause = f"The server cannot listen on {host!r}, port {port} ({error})."
        raise ParError(cause, code="listen_failed", remedy="Choose another --port or --host.") from None
    # asyncio switches Nagle's algorithm off only for a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, made.detach())


class _Embedded(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the program's own."""
        yield


def _impatient(seconds: float) -> type[asyncio.Protocol]:
    class Impatient(H11Protocol):
        """Drops a client that finishes no request's head, or reads nothing. uvicorn would keep either for ever."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watch(None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _watch(self, before: object) -> None:
            idle, unsent = self.cycle is None or self.cycle.response_complete, self.transport.get_write_buffer_size()
            if (now := (self.cycle, idle, unsent)) == before and (idle or unsent):
                self.transport.abort()
            else:
                self._timer: asyncio.TimerHandle = self.loop.call_later(seconds, self._watch, now)

    return Impatient
