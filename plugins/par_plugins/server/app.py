"""The ASGI application: what every request passes through on its way to a route."""

import asyncio
from contextlib import AbstractAsyncContextManager
from urllib.parse import quote, unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from par_host import Caller, CallerAccess, Context, ParError
from par_plugins.server import api, endpoints, inspector, openai, views
from par_plugins.server.access import Access
from par_plugins.server.api.plugins import collect
from par_plugins.server.api.table import CALL, RequestContext, as_routes
from par_plugins.server.config import Config
from par_plugins.server.endpoints import ADMIT, Exchange, Stranger
from par_plugins.server.errors import error_response, unexpected
from par_plugins.server.gate import Gate
from par_plugins.server.limits import Limits
from par_plugins.server.shutdown import Shutdown

_STRANGERS = "(unknown)"
"""A scope that no token has. Each address in it has a rate of its own."""


class Server:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._config, self._gate, self._shutdown = config, Gate(ctx, config), Shutdown(ctx)
        self._ctx, self._limits = ctx, Limits(ctx, config)
        self._router = Router(as_routes(openai.operations(ctx)), redirect_slashes=False)
        self._has_api = False
        ctx.on_ready(self._add_api)

    async def _add_api(self) -> None:
        """Later plugins give routes too, so this waits until all are up, or else until it is needed."""
        under_api, at_top = await collect(self._ctx)
        routes = [*api.routes(self._ctx, under_api), *endpoints.routes(at_top), *inspector.routes()]
        if not self._has_api:
            self._router.routes += routes
            self._has_api = True

    def listen(self, host: str | None = None, port: int | None = None) -> AbstractAsyncContextManager[str]:
        from par_plugins.server.listening import listen

        config = self._config
        host, port = config.host if host is None else host, config.port if port is None else port
        return listen(self, config, host, port, self._shutdown, is_open=not self._gate.authenticates())

    def access(self, caller: Caller) -> CallerAccess:
        return Access(self._ctx, self._config, caller, None, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        headers, path, started = Headers(scope=scope), _own_path(scope), False
        origin, peer = headers.get("origin", ""), (scope.get("client") or [""])[0]
        shared = origin.lower() in self._config.allowed_origins
        call: RequestContext | None = None

        async def reply(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, sent = True, MutableHeaders(scope=message)
                sent.setdefault("cache-control", "no-store")
                sent.setdefault("x-content-type-options", "nosniff")
                sent.add_vary_header("Origin")
                if shared:
                    sent.update({"access-control-allow-origin": origin, "access-control-expose-headers": "*"})
            elif call and not message.get("more_body"):  # A client that has its answer may begin the next turn.
                call.close()
            try:
                async with asyncio.timeout(self._config.client_timeout):
                    await send(message)
            except OSError:  # which a timeout is too
                raise ClientDisconnect from None

        async def admit(anonymous: bool = False, own_query: bool = False) -> Exchange | Stranger:
            nonlocal call
            try:
                call = exchange = self._exchange(
                    await self._gate.identify(HTTPConnection(inner)), inner, receive, own_query
                )
                return exchange
            except ParError as error:
                if not (anonymous and error.code == "unauthorized"):
                    raise
                return Stranger(self._exchange(Caller(peer or "?", _STRANGERS), inner, receive, own_query), error)

        try:
            self._gate.check(peer, headers)
            if shared and scope["method"] == "OPTIONS":
                return await _preflight(headers)(scope, receive, reply)
            inner = await self._prepared(scope, path)
            if f"{path}/".startswith(("/api/", "/v1/")):
                inner[CALL] = await admit()
            inner[ADMIT] = admit
            await self._router(inner, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            if isinstance(error, ParError):
                error = views.shown_error(call.caller if call else None, error)
            await error_response(path, _as_par_error(error))(scope, receive, reply)
        finally:
            if call:
                call.close()

    async def _prepared(self, scope: Scope, path: str) -> Scope:
        if self._shutdown.stopped:
            raise ParError("The host has stopped.", code="host_stopping", remedy="Try again later.", retryable=True)
        if not self._has_api:
            await self._add_api()
        # With an "app" the router raises its 404 and 405. An outer application's handlers must not answer for us.
        inner = {**scope, "app": self, "path_params": {}, "starlette.exception_handlers": ({}, {})}
        inner["path"] = scope["path"].removesuffix(path) + _still_encoded(scope, path)
        return inner

    def _exchange(self, caller: Caller, scope: Scope, receive: Receive, own_query: bool) -> Exchange:
        """Where nobody is authenticated, callers cannot be told apart, so none is limited."""
        limits = self._limits if self._gate.authenticates() else None
        return Exchange(self._ctx, self._config, caller, limits, Request(scope, receive), self._shutdown, own_query)


def _own_path(scope: Scope) -> str:
    """Below the prefix."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if f"{path}/".startswith(f"{prefix}/") else path


def _still_encoded(scope: Scope, path: str) -> str:
    """`path` as the client wrote it, since only there does a `/` within an id differ from one after it."""
    tail = ""
    for segment in reversed((scope.get("raw_path") or b"").decode("latin-1").partition("?")[0].split("/")[-16:]):
        tail = f"/{segment}{tail}"
        if unquote(tail) == path:
            return tail
    return quote(path)


def _preflight(headers: Headers) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _as_par_error(error: Exception) -> ParError:
    if isinstance(error, ParError):
        return error
    if isinstance(error, HTTPException) and error.status_code == 405:
        allow = (error.headers or {}).get("Allow", "")
        cause = "This path does not take that method."
        return ParError(cause, code="method_not_allowed", remedy=f"Use one of {allow}.", details={"allow": allow})
    if isinstance(error, HTTPException) and error.status_code == 404:
        return ParError("There is no such path.", code="not_found", remedy="See openapi.json, and percent-encode ids.")
    return unexpected(error)
