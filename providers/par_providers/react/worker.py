"""Continuing runs that this host did not start: those whose process died, and those that were decided on."""

import asyncio
import logging
from contextlib import suppress

from par_host import LogicalSession, ParError, SessionHeader, now_ms
from par_providers.react.runs import Runs, outcome
from par_providers.react.shared import Call, Shared
from par_providers.react.turns import Turns

logger = logging.getLogger("par_host.worker")


class Worker:
    def __init__(self, shared: Shared, runs: Runs, concurrency: int) -> None:
        self._shared, self._runs, self._concurrency = shared, runs, concurrency
        self._jobs: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._claiming: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._claiming = asyncio.create_task(self._claim(), name="par-worker")

    async def stop_claiming(self) -> None:
        self._stopping.set()
        if self._claiming:
            await self._claiming

    async def finish(self) -> None:
        await asyncio.gather(*self._jobs)

    async def _claim(self) -> None:
        ctx = self._shared.ctx
        while True:
            # The pause comes first, so that an application can register its tools and deps after the start.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._shared.poll_interval):
                    await self._stopping.wait()
                    return
            try:
                for kind in ("approval", "conversation") if ctx.approvals else ("conversation",):
                    while self._has_room() and (session := await ctx.sessions.claim(kind)):
                        self._jobs.add(job := asyncio.create_task(self._serve(session)))
                        job.add_done_callback(self._jobs.discard)
            except ParError as error:
                logger.warning("No work could be claimed: %s", error)

    def _has_room(self) -> bool:
        return len(self._jobs) < self._concurrency and not self._stopping.is_set()

    async def _serve(self, claimed: LogicalSession) -> None:
        """The claimed session stays due until its run is over or stands on its own feet, so a crash loses nothing."""
        sessions = self._shared.ctx.sessions
        try:
            try:
                if claimed.header.kind != "approval" or claimed.status != "waiting":
                    return await self._serve_held(claimed)
                # Whoever holds the run needs this lease to record an expiry, so waiting with it would deadlock.
                due = _later(claimed)
                claimed.append("worker/claimed", {}, wake_at=due)
            finally:
                await sessions.close(claimed)
            if await self._take_up(claimed.header) is None:
                async with sessions.exclusive(claimed.id, scope=claimed.header.scope) as approval:
                    _put_to_rest(approval, due)
        except ParError as error:  # then it is still due
            logger.warning("The work on %r could not be recorded: %s", claimed.id, error)

    async def _serve_held(self, claimed: LogicalSession) -> None:
        due, seq = claimed.wake_at, claimed.seq
        if refusal := await self._take_up(claimed.header):
            if not self._stopping.is_set():
                claimed.append("worker/postponed", {"code": refusal.code}, wake_at=_later(claimed))
        elif claimed.header.kind == "approval" or claimed.seq == seq:  # a run sets its own
            _put_to_rest(claimed, due)

    async def _take_up(self, claimed: SessionHeader) -> ParError | None:
        """Gives the reason if the run never began here, and another try may do better."""
        call = Call(claimed.id, claimed.scope, stream=True, detached=True)
        try:
            if claimed.kind == "approval":
                call.session_id = (await self._shared.ctx.approvals.get(claimed.id, scope=claimed.scope)).session_id
            await outcome(self._runs.start(call, Turns(self._shared, call).take_up, None))
        except ParError as error:
            logger.warning("The run of %r could not be continued: %s", call.session_id, error)
            if call.session is None and error.code != "session_not_found":
                return error
        return None


def _later(session: LogicalSession) -> int:
    """The older the work, the rarer the tries."""
    return now_ms() + min(max((now_ms() - session.header.created_at) // 10, 5000), 3_600_000)


def _put_to_rest(session: LogicalSession, due: int | None) -> None:
    if session.wake_at == due:  # or someone has set a time since
        session.append("worker/done", {}, status=session.status or "completed")
