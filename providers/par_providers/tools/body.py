"""Running a tool's function, under a timeout, for as long as it holds its slot."""

import asyncio
import contextvars
import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from par_host import ToolResult
from par_providers.tools.slots import Slot, Slots, inside
from par_providers.tools.values import as_result, failure

logger = logging.getLogger("par_host.tools")
GRACE = 2.0
"""Seconds that a cancelled tool gets to clean up before its caller goes on without it."""


class Body:
    """It has a task of its own, so that a tool which swallows cancellation defeats neither a timeout nor a cancel."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._thread: asyncio.Future[Any] | None = None
        self.began = False
        self.result: ToolResult | None = None

    async def run(self, slots: Slots, slot: Slot, timeout: float) -> ToolResult:
        """Takes over the slot, and frees it when the function has really ended."""

        def release(_: object) -> None:
            if self._thread and not self._thread.done():
                self._thread.add_done_callback(release)
            else:
                slots.release(slot)

        task = asyncio.create_task(self._invoke(slot), name=f"tool {slot.tool.spec.name}")
        task.add_done_callback(release)
        try:
            await asyncio.wait([task], timeout=timeout)
        finally:
            if late := task.cancel():
                await asyncio.wait([task], timeout=GRACE)
        if late:
            text = f"The tool timed out after {timeout:g} s; outcome unknown. It may have had its effect."
            self.result = ToolResult(text, True, "timeout")
        else:
            self.result = failure(asyncio.CancelledError()) if task.cancelled() else task.result()
        return self.result

    async def _invoke(self, slot: Slot) -> ToolResult:
        inside.set(slot)
        self.began = True
        try:
            if slot.tool.signature.is_async:
                value = self._function()
            else:
                self._thread = _in_thread(self._function, f"tool {slot.tool.spec.name}")
                value, error = await asyncio.shield(self._thread)
                if error:
                    raise error
            return as_result(await value if inspect.isawaitable(value) else value)
        except (KeyboardInterrupt, GeneratorExit, asyncio.CancelledError):
            raise
        except BaseException as error:  # a SystemExit that left the task would stop the event loop
            logger.debug("The tool %s failed", slot.tool.spec.name, exc_info=error)
            return failure(error)


def _in_thread(function: Callable[[], Any], name: str) -> asyncio.Future[tuple[Any, BaseException | None]]:
    """A daemon thread for each call: an executor would be joined at exit, and slots bound their number anyway."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def work() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            value = function()
            outcome = value if inspect.isawaitable(value) else as_result(value), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set_result, outcome)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True).start()
    return ended
