"""Continuing runs that this host did not start: those whose process died, and those that were decided on."""

from par_host import LogicalSession, ParError, SessionHeader
from par_providers.react.runs import Runs, outcome
from par_providers.react.shared import Call, Shared
from par_providers.react.turns import Turns
from par_providers.support.waking import Claimer, later, logger, wake


class Worker:
    def __init__(self, shared: Shared, runs: Runs, concurrency: int) -> None:
        self._shared, self._runs, self._sessions = shared, runs, shared.ctx.sessions
        kinds = ("approval", "conversation") if shared.ctx.approvals else ("conversation",)
        self.claimer = Claimer(
            self._sessions, kinds, self._serve, interval=shared.poll_interval, concurrency=concurrency
        )

    async def _serve(self, claimed: LogicalSession) -> None:
        """The claimed session stays due until its run is over or stands on its own feet, so a crash loses nothing."""
        try:
            if claimed.header.kind != "approval" or claimed.status != "waiting":
                await self._serve_held(claimed)
                return
            # Whoever holds the run needs this lease to record an expiry, so waiting with it would deadlock.
            due = later(claimed)
            claimed.append("worker/claimed", {}, wake_at=due)
        finally:
            await self._sessions.close(claimed)
        if await self._take_up(claimed.header) is None:
            async with self._sessions.exclusive(claimed.id, scope=claimed.header.scope) as approval:
                _put_to_rest(approval, due)

    async def _serve_held(self, claimed: LogicalSession) -> None:
        due, seq = claimed.wake_at, claimed.seq
        if refusal := await self._take_up(claimed.header):
            if not self.claimer.stopping:
                claimed.append("worker/postponed", {"code": refusal.code}, wake_at=later(claimed))
        elif claimed.header.kind == "approval" or claimed.seq == seq:  # a run sets its own
            _put_to_rest(claimed, due)

    async def _take_up(self, claimed: SessionHeader) -> ParError | None:
        """Gives the reason if the run never began here, and another try may do better."""
        call = Call(claimed.id, claimed.scope, stream=True, detached=True)
        try:
            if claimed.kind == "approval":
                call.session_id = (await self._shared.ctx.approvals.get(claimed.id, scope=claimed.scope)).session_id
                asker = (await self._sessions.tip(call.session_id, scope=claimed.scope)).header
                if asker.kind != "conversation":  # the worker of its own service does the rest
                    await wake(self._sessions, asker)
                    return None
            await outcome(self._runs.start(call, Turns(self._shared, call).take_up, None))
        except ParError as error:
            logger.warning("The run of %r could not be continued: %s", call.session_id, error)
            if call.session is None and error.code != "session_not_found":
                return error
        return None


def _put_to_rest(session: LogicalSession, due: int | None) -> None:
    if session.wake_at == due:  # or someone has set a time since
        session.append("worker/done", {}, status=session.status or "completed")
