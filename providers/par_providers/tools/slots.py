"""Concurrency limits: each tool's own, and the service's.

A call takes both at once or neither. Holding one while waiting for the other would let a queue for one tool starve the
rest, or deadlock with a tool that calls it.
"""

import asyncio
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass

from par_host import ParError
from par_providers.tools.tool import Tool


@dataclass(slots=True, eq=False)
class Slot:
    tool: Tool
    callers: tuple["Slot", ...]
    """The running calls that this one is made from. If there is one, the service's limit has counted it already."""
    held: bool = False


inside: ContextVar[Slot | None] = ContextVar("inside", default=None)
"""The slot of the tool whose body this code runs in."""


class Slots:
    def __init__(self, limit: int) -> None:
        self._free = limit
        self._running: Counter[Tool] = Counter()
        self._waiting: dict[Slot, asyncio.Future[None]] = {}

    async def acquire(self, tool: Tool, patience: float) -> Slot:
        """Raises `tool_busy` after `patience` seconds, and at once if the call could only wait for itself."""
        caller = inside.get()
        slot = Slot(tool, tuple(other for other in (caller, *caller.callers) if other.held) if caller else ())
        if self._take(slot):
            return slot
        if not any(other.tool is tool for other in slot.callers):
            self._waiting[slot] = granted = asyncio.get_running_loop().create_future()
            try:
                await asyncio.wait([granted], timeout=patience)
            except BaseException:
                self._waiting.pop(slot, None)
                self.release(slot)
                raise
            self._waiting.pop(slot, None)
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
        for admitted in [waiter for waiter in self._waiting if self._take(waiter)]:
            self._waiting.pop(admitted).set_result(None)

    def _take(self, slot: Slot) -> bool:
        if (self._free or slot.callers) and self._running[slot.tool] != slot.tool.max_concurrency:
            self._free -= not slot.callers
            self._running[slot.tool] += 1
            slot.held = True
        return slot.held
