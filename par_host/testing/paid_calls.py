"""The guard against paid model calls: while a provider answers, nothing may leave this machine."""

import socket
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from ipaddress import ip_address
from typing import Any

import httpcore
import pytest

from par_host import Hooks, ModelRequest, ParError
from par_host.toolkit.http.connection import DirectConnection

_model: ContextVar[str | None] = ContextVar("par_host.testing.model", default=None)


def refuse_paid_calls(patches: pytest.MonkeyPatch, refused: list[str]) -> None:
    """Until `patches` is undone, in every host of this process. Each refusal is also added to `refused`."""
    wrap = Hooks.wrap

    def wrap_marking(hooks: Hooks, name: str, value: Any, innermost: Any, **keywords: Any) -> Any:
        innermost = partial(_marked, innermost) if name == "wrap_model_call" else innermost
        return wrap(hooks, name, value, innermost, **keywords)

    def guard(owner: type, method: str, destination: Callable[[Any], str]) -> None:
        send = getattr(owner, method)

        def guarded(self: Any, target: Any) -> Any:
            if (model := _model.get()) and not _is_this_machine(host := destination(target)):
                error = ParError(
                    f"This test called the model {model!r} at {host}, which may cost money. Nothing was sent.",
                    category="permission_denied",
                    code="paid_model_call",
                    remedy="Use the par_host fixture, or mark the test with par_allow_paid_models.",
                )
                refused.append(str(error))
                raise error
            return send(self, target)

        patches.setattr(owner, method, guarded)

    patches.setattr(Hooks, "wrap", wrap_marking)
    # A request shows its true destination behind a proxy, and on a connection that is open already.
    for sender in httpcore.AsyncConnectionPool, httpcore.AsyncHTTPConnection:  # httpx sends through these too
        guard(sender, "handle_async_request", lambda request: request.url.host.decode())
    guard(DirectConnection, "send", lambda request: request.url.host.decode())
    guard(httpcore.ConnectionPool, "handle_request", lambda request: request.url.host.decode())
    # For providers on any other library. An address that is no tuple is a Unix socket's.
    guard(socket.socket, "connect", lambda address: address[0] if isinstance(address, tuple) else "localhost")


async def _marked(attempt: Callable[[ModelRequest], Any], request: ModelRequest) -> Any:
    token = _model.set(request.model)
    try:
        return await attempt(request)
    finally:
        _model.reset(token)


def _is_this_machine(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
