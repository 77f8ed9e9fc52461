"""Group commit: whatever is queued while one commit runs goes into the next, so no timer is needed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

from par_host import ParError

T = TypeVar("T")
GROUP = 100
"""The most items in a commit. With more writers than that, some work while the others wait for the disk."""


class GroupCommit(Generic[T]):
    """Runs `commit`, which stores all of its items or none, one call at a time.

    A retryable `ParError` is the store's trouble and fails the whole group. Any other error may be the fault of one
    item, so each is then committed alone and gets its own outcome.
    """

    def __init__(self, commit: Callable[[list[T]], Awaitable[object]]) -> None:
        self._commit = commit
        self._queued: dict[asyncio.Future[None], T] = {}
        self._running: dict[asyncio.Future[None], T] = {}
        self._writer: asyncio.Task[None] | None = None

    async def submit(self, item: T) -> None:
        """Return once the item is committed. Cancelling drops it, or waits for a commit that has begun."""
        outcome = asyncio.get_running_loop().create_future()
        self._queued[outcome] = item
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_queued(), name="par-commit")
        try:
            await outcome
        except asyncio.CancelledError:
            # The caller may free its lease next, and a write must not land under the following holder.
            while outcome in self._running:
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([self._writer])
            raise

    async def drain(self) -> None:
        while self._writer and not self._writer.done():
            await asyncio.wait([self._writer])

    async def _write_queued(self) -> None:
        taken = [(outcome, self._queued.pop(outcome)) for outcome in list(islice(self._queued, GROUP))]
        self._running = {outcome: item for outcome, item in taken if not outcome.done()}
        try:
            if self._running:
                await self._write(self._running)
        finally:
            for outcome in self._running:
                outcome.cancel()  # It is still open only if the loop, in shutting down, cancelled the writer.
            self._running = {}
            if self._queued:
                self._writer = asyncio.create_task(self._write_queued(), name="par-commit")

    async def _write(self, group: dict[asyncio.Future[None], T]) -> None:
        failure = None
        try:
            await self._commit(list(group.values()))
        except Exception as error:
            failure = ParError.wrap(error, "A commit", code="storage_failure")
        for outcome, item in group.items():
            if outcome.done():
                continue
            if failure is None:
                outcome.set_result(None)
            elif failure.retryable or len(group) == 1:
                outcome.set_exception(failure)
            else:
                await self._write({outcome: item})
