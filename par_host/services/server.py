"""`server`: the host over HTTP. Not mounted by default."""

from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

_Message = MutableMapping[str, Any]


class ServerService(Protocol):
    """An ASGI application, which works under any path prefix. It runs on the host's event loop."""

    async def __call__(
        self, scope: _Message, receive: Callable[[], Awaitable[_Message]], send: Callable[[_Message], Awaitable[None]]
    ) -> None: ...

    def listen(self, host: str | None = None, port: int | None = None) -> AbstractAsyncContextManager[str]:
        """Serve on a socket of its own, and give the URL. Leaving the block lets running requests finish.

        Port 0 is any free one. Raises `tokens_required` and `listen_failed`.
        """
