"""The order in which a burst of requests is begun."""

import asyncio
from collections import deque

AT_ONCE = 8
"""Requests that begin in one pass of the event loop."""
PATIENCE = 1.0
"""Seconds after which one begins in any case, so that a busy loop holds none back for long."""


class Arrivals:
    """Begun together, requests advance in step and all are answered as late as the last. In line, most are sooner."""

    def __init__(self) -> None:
        self._line: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._begun = 0

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._begun:
            loop.call_soon(self._next_pass, loop)
        if self._begun < AT_ONCE:
            self._begun += 1
            return
        self._line.append((loop.time() + PATIENCE, turn := loop.create_future()))
        await turn

    def _next_pass(self, loop: asyncio.AbstractEventLoop) -> None:
        self._begun, now = 0, loop.time()
        while self._line and (self._begun < AT_ONCE or self._line[0][0] <= now):
            if not (turn := self._line.popleft()[1]).cancelled():
                turn.set_result(None)
                self._begun += 1
        if self._begun:
            loop.call_soon(self._next_pass, loop)
