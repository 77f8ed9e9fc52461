"""Durable work that is due: making it so, and claiming it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from par_host import LogicalSession, ParError, SessionHeader, SessionService, now_ms

logger = logging.getLogger("par_host.worker")


async def wake(sessions: SessionService, header: SessionHeader, *, patient: bool = True) -> None:
    """Make the outermost owner of a session due, if it waits.

    One that is running may be about to wait, so a `patient` call waits for its lease to find out.
    """
    while header.parent and header.inherited is None:
        header = (await sessions.tip(header.parent, scope=header.scope)).header
    if patient or (await sessions.tip(header.id, scope=header.scope)).status != "running":
        async with sessions.exclusive(header.id, scope=header.scope) as session:
            if session.status == "waiting":
                session.append("worker/woken", {}, wake_at=now_ms())


def later(session: LogicalSession) -> int:
    """When to try again what could not be done now. The older the work, the rarer the tries."""
    return now_ms() + min(max((now_ms() - session.header.created_at) // 10, 5000), 3_600_000)


class Claimer:
    """Claims due sessions of some kinds, and has `serve` work on each. `serve` closes what it is given."""

    def __init__(
        self,
        sessions: SessionService,
        kinds: Sequence[str],
        serve: Callable[[LogicalSession], Awaitable[None]],
        *,
        interval: float,
        concurrency: int,
    ) -> None:
        self._sessions, self._kinds, self._serve = sessions, kinds, serve
        self._interval, self._concurrency = interval, concurrency
        self._jobs: set[asyncio.Task[None]] = set()
        self._look = asyncio.Event()
        self._claiming: asyncio.Task[None] | None = None
        self.stopping = False

    def start(self) -> None:
        self._claiming = asyncio.create_task(self._claim(), name="par-worker")

    def nudge(self) -> None:
        """Look for work now, since some has just become due."""
        self._look.set()

    async def stop_claiming(self) -> None:
        self.stopping = True
        self._look.set()
        if self._claiming:
            await self._claiming

    async def finish(self) -> None:
        await asyncio.gather(*self._jobs)

    async def _claim(self) -> None:
        while not self.stopping:
            # The pause comes first, so that an application can register its tools and deps after the start.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._look.wait()
            self._look.clear()
            try:
                for kind in self._kinds:
                    while self._has_room() and (session := await self._sessions.claim(kind)):
                        self._jobs.add(asyncio.create_task(self._job(session)))
            except ParError as error:
                logger.warning("No work could be claimed: %s", error)

    def _has_room(self) -> bool:
        return len(self._jobs) < self._concurrency and not self.stopping

    async def _job(self, claimed: LogicalSession) -> None:
        try:
            await self._serve(claimed)
            if not self._has_room():  # so more may be due
                self._look.set()
        except ParError as error:  # then it is still due
            logger.warning("The work on %r could not be recorded: %s", claimed.id, error)
        finally:
            self._jobs.discard(asyncio.current_task())
