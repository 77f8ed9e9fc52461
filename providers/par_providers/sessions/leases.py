"""Taking and freeing the leases of one host."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from par_host import Lease, ParError, SessionStorage, StoredSession
from par_providers.sessions.admission import Admit

logger = logging.getLogger("par_host.sessions")


class Leases:
    def __init__(self, storage: SessionStorage, wait: float) -> None:
        self._storage, self.wait = storage, wait
        self._freeing: set[asyncio.Task[ParError | None]] = set()
        self.stopped = False

    async def take(
        self, id: str, admit: Admit, wait: float, *, lenient: bool = False
    ) -> tuple[Lease, StoredSession | None]:
        """The lease, and what is stored under it. `lenient` admits a session whose header is damaged."""

        async def look() -> StoredSession | None:
            try:
                stored = await self._storage.stat(id)
            except ParError as error:
                if lenient and error.code in ("session_corrupt", "unsupported_format"):
                    return None
                raise
            admit(stored.header if stored else None)
            return stored

        self.check_running()
        lease = await self._storage.acquire(id, 0)
        if lease is None and wait:
            await look()  # a caller who will be refused is refused at once
            lease = await self._storage.acquire(id, wait)
        if lease is None:
            await look()
            raise self.busy(id)
        try:
            return lease, await look()
        except BaseException:
            await self.give_back(lease)
            raise

    @asynccontextmanager
    async def held(
        self, id: str, admit: Admit, wait: float, *, lenient: bool = False
    ) -> AsyncIterator[tuple[Lease, StoredSession | None]]:
        lease, stored = await self.take(id, admit, wait, lenient=lenient)
        try:
            yield lease, stored
        finally:
            await self.give_back(lease)

    async def give_back(self, lease: Lease) -> None:
        """In a task of its own, so that the caller's cancellation cannot keep the lease."""
        await asyncio.shield(self.tracked(asyncio.create_task(self.release(lease))))

    async def release(self, lease: Lease) -> None:
        try:
            await self._storage.release(lease)
        except Exception as error:  # the events are safe, and a store that cannot be reached drops its leases
            logger.warning("The lease of %r could not be released: %s", lease.session_id, error)

    def tracked(self, task: "asyncio.Task[ParError | None]") -> "asyncio.Task[ParError | None]":
        """A task that ends by freeing a lease, for `settle` to await."""
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)
        return task

    async def settle(self) -> None:
        for failure in await asyncio.gather(*self._freeing):
            if failure:
                raise failure

    def check_running(self) -> None:
        if self.stopped:
            raise ParError("The host has stopped.", code="host_not_running", remedy="Use it inside `async with`.")

    def busy(self, id: str) -> ParError:
        return ParError(
            f"The session {id!r} is held by another turn or process.",
            category="timeout",
            code="session_busy",
            retryable=True,
            remedy=f"Try again later, or raise services.sessions.wait (now {self.wait:g} seconds).",
        )
