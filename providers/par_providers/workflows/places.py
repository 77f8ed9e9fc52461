"""A worker's places for steps. One that waits for other steps holds none, or those might never get one."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass


class Places:
    """Temporal takes and frees them from threads of its own."""

    def __init__(self, count: int) -> None:
        self._free, self._lock = count, threading.Lock()
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()

    def try_take(self) -> bool:
        with self._lock:
            self._free -= (is_free := self._free > 0)
        return is_free

    async def take(self) -> None:
        while not self.try_take():
            self._changed.clear()
            await self._changed.wait()

    def add(self, count: int) -> None:
        with self._lock:
            self._free += count
        with suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self._changed.set)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Around the step for which a place was taken."""
        _held.set(place := _Place(self))
        try:
            yield
        finally:
            place.count_waits(-place.waits)
            place.places = None  # A run that the step began may outlive it.


@dataclass
class _Place:
    places: Places | None
    waits: int = 0

    def count_waits(self, more: int) -> None:
        """A step takes its place back even if none is free, since it may have a lock that the others wait for."""
        if self.places:
            self.places.add(bool(self.waits + more) - bool(self.waits))
            self.waits += more


_held: ContextVar[_Place | None] = ContextVar("par_host.place", default=None)


def stand_aside() -> None:
    """Free the calling step's place until the step ends. One that asks after unfinished work may be polling it."""
    if place := _held.get():
        place.count_waits(1)


@contextmanager
def standing_aside() -> Iterator[None]:
    """Free the calling step's place for the length of a wait."""
    stand_aside()
    try:
        yield
    finally:
        if place := _held.get():
            place.count_waits(-1)
