"""A first-come queue per session id, which takes no memory while nobody is in it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable


class Queues:
    def __init__(self) -> None:
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._waiting

    async def enter(self, key: str, wait: float | None, meanwhile: Callable[[], Awaitable[None]]) -> bool:
        """Whether it became the caller's turn within `wait` seconds. If so, the caller must `leave`.

        One who has to wait runs `meanwhile` with their place already taken, and gives it up if that raises.
        """
        if key not in self._waiting:
            self._waiting[key] = deque()
            return True
        ticket = asyncio.get_running_loop().create_future()
        self._waiting[key].append(ticket)
        try:
            await meanwhile()
            await asyncio.wait([ticket], timeout=wait)
        except BaseException:
            if ticket.done():
                self.leave(key)
            raise
        finally:
            if not ticket.done():
                self._waiting[key].remove(ticket)
        return ticket.done()

    def leave(self, key: str) -> None:
        if waiting := self._waiting[key]:
            waiting.popleft().set_result(None)
        else:
            del self._waiting[key]
