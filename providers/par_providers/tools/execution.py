"""Running a tool's function within the concurrency limits and its timeout."""

import asyncio
import inspect
import threading
from collections import Counter, OrderedDict
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any

from par_host import ParError, ToolResult
from par_host.toolkit.json_data import MAX_YIELDED
from par_providers.tools.tool import Tool
from par_providers.tools.values import as_result, failure

GRACE = 2.0
"""Seconds that a cancelled tool gets to clean up before its caller goes on without it."""


@dataclass(slots=True, eq=False)
class Slot:
    tool: Tool
    callers: tuple["Slot", ...]
    """The running calls that this one is made from. If there is one, the service's limit has counted it already."""
    number: int
    """Waiting calls are admitted in this order."""
    held: bool = False


_current_slot: ContextVar[Slot | None] = ContextVar("par_host.tool_slot", default=None)


class ConcurrencyLimiter:
    """A call takes a place under its tool's limit and under the service's at once, or neither.

    Holding one while waiting for the other would let a queue for one tool starve the rest, or deadlock with a tool that
    calls it.
    """

    def __init__(self, limit: int) -> None:
        self._free, self._numbers = limit, count()
        self._running: Counter[Tool] = Counter()
        self._queues: dict[tuple[Tool, bool], OrderedDict[Slot, asyncio.Future[None]]] = {}
        """The calls in one queue wait for the same limits, so a release looks only at the first of each."""

    async def acquire(self, tool: Tool, timeout: float) -> Slot:
        """Raises `tool_busy` after `timeout` seconds, and at once if the call could only wait for itself."""
        caller = _current_slot.get()
        callers = tuple(other for other in (caller, *caller.callers) if other.held) if caller else ()
        slot = Slot(tool, callers, next(self._numbers))
        if self._has_room(slot):
            self._take(slot)
        elif not any(other.tool is tool for other in callers):
            granted = asyncio.get_running_loop().create_future()
            self._queues.setdefault((tool, bool(callers)), OrderedDict())[slot] = granted
            try:
                await asyncio.wait([granted], timeout=timeout)
            except BaseException:
                self.release(slot)
                raise
            finally:
                if not granted.done():
                    self._dequeue(slot)
        if not slot.held:
            message = "The tool was not started: too many calls are running."
            raise ParError(message, category="rate_limited", code="tool_busy", remedy="Try again later.")
        return slot

    def release(self, slot: Slot) -> None:
        if not slot.held:
            return
        slot.held = False
        self._free += not slot.callers
        self._running[slot.tool] -= 1
        if not self._running[slot.tool]:
            del self._running[slot.tool]
        while ready := [first for queue in self._queues.values() if self._has_room(first := next(iter(queue)))]:
            self._take(admitted := min(ready, key=attrgetter("number")))
            self._dequeue(admitted).set_result(None)

    def _has_room(self, slot: Slot) -> bool:
        return bool(self._free or slot.callers) and self._running[slot.tool] != slot.tool.max_concurrency

    def _take(self, slot: Slot) -> None:
        self._free -= not slot.callers
        self._running[slot.tool] += 1
        slot.held = True

    def _dequeue(self, slot: Slot) -> asyncio.Future[None]:
        granted = self._queues[key := (slot.tool, bool(slot.callers))].pop(slot)
        if not self._queues[key]:
            del self._queues[key]
        return granted


class ToolExecution:
    """One run of a tool's function. Its own task lets a timeout or a cancel succeed even if the tool ignores it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._thread: asyncio.Future[Any] | None = None
        self.began = False
        self.result: ToolResult | None = None

    async def run(self, limiter: ConcurrencyLimiter, slot: Slot, timeout: float) -> ToolResult:
        """Takes over the slot, and frees it when the function has really ended."""

        def release(_: object) -> None:
            if self._thread and not self._thread.done():
                self._thread.add_done_callback(lambda _: limiter.release(slot))
            else:
                limiter.release(slot)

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
        _current_slot.set(slot)
        self.began, function = True, self._function
        del self._function  # Its `ToolContext` leads back here, and that cycle would keep the turn in memory.
        try:
            if slot.tool.signature.is_async:
                value = function()
            else:
                self._thread = _in_thread(function, f"tool {slot.tool.spec.name}")
                value, error = await asyncio.shield(self._thread)
                if error:
                    raise error
            value = await value if inspect.isawaitable(value) else value
            return as_result(await _drained(value) if isinstance(value, AsyncIterable) else value)
        except (KeyboardInterrupt, GeneratorExit, asyncio.CancelledError):
            raise
        except BaseException as error:  # A SystemExit that left the task would stop the event loop.
            return failure(error, f"The tool {slot.tool.spec.name!r}")


async def _drained(source: AsyncIterable[Any]) -> Iterator[Any]:
    """As a plain generator, which `as_result` refuses if it is past the limit."""
    items = []
    async for item in source:
        items.append(item)
        if len(items) > MAX_YIELDED:
            break
    return (item for item in items)


def _in_thread(function: Callable[[], Any], name: str) -> asyncio.Future[tuple[Any, BaseException | None]]:
    """Each call gets a daemon thread, since an executor would hold up the exit. The limiter bounds their number."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def work() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            value = function()
            outcome = (
                value if inspect.isawaitable(value) or isinstance(value, AsyncIterable) else as_result(value),
                None,
            )
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set_result, outcome)

    threading.Thread(target=copy_context().run, args=(work,), name=name, daemon=True).start()
    return ended
