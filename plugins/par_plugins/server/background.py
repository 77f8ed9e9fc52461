"""Work that outlives the request which began it, and how near the server is to its end."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from par_host import AnyScope, Context, ParError

logger = logging.getLogger("par_host.server")


class Background:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._tasks: set[asyncio.Task[Any]] = set()
        self.closing = asyncio.Event()
        self.stopped = False
        ctx.on_drain(self.closing.set)
        ctx.on_stop(self._stop)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    async def begin(self, work: Coroutine[Any, Any, Any], session_id: str, scope: AnyScope, seq: int) -> None:
        """Spawn it, and return once the session's log has grown past `seq`, so that the next read sees it going.

        It raises what `work` raised before that. If the session is in other hands, it waits only a little.
        """
        task = self.spawn(work)
        for pause in (0.005 * 2**n for n in range(9)):
            await asyncio.wait([task], timeout=pause)
            if (await self._ctx.sessions.tip(session_id, scope=scope)).seq > seq:
                return
            if task.done():
                task.result()
                return

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            trace = None if isinstance(error, ParError) else error
            logger.warning("A run that was resumed in the background failed: %r", str(error), exc_info=trace)

    async def _stop(self) -> None:
        """The services have drained by now, so what is left only waits."""
        self.stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
