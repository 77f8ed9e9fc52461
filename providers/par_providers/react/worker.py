"""Continuing runs that this host did not start: those whose process died, and those that were decided on."""

import asyncio
import logging
from contextlib import suppress

from par_host import LogicalSession, ParError, now_ms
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
        ctx, scope, due = self._shared.ctx, claimed.header.scope, claimed.wake_at
        try:
            is_approval = claimed.header.kind == "approval"
            call = Call(claimed.id, scope, stream=True, detached=True)
            try:
                if is_approval:
                    call.session_id = (await ctx.approvals.get(claimed.id, scope=scope)).session_id
                await outcome(self._runs.start(call, Turns(self._shared, call).take_up, None))
            except ParError as error:
                logger.warning("The run of %r could not be continued: %s", call.session_id, error)
                if call.session is None and error.code != "session_not_found":  # it never began: another may do better
                    if not self._stopping.is_set():
                        pause = min(max((now_ms() - claimed.header.created_at) // 10, 5000), 3_600_000)
                        claimed.append("worker/postponed", {"code": error.code}, wake_at=now_ms() + pause)
                    return
            if claimed.wake_at == due and (is_approval or call.session is None):  # a run sets its own
                claimed.append("worker/done", {}, status=claimed.status or "completed")
        except ParError as error:
            logger.warning("The work on %r could not be recorded: %s", claimed.id, error)
        finally:
            with suppress(ParError):  # then it is still due
                await ctx.sessions.close(claimed)
