"""All that is done to a run under its lease: advancing it, recovering it, and meeting requests to it."""

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from par_host import Context, LogicalSession, ParError, SessionEvent, SessionHeader, SessionTip, now_ms
from par_providers.runs import v1
from par_providers.runs.active import (
    FINISHED,
    Key,
    Kind,
    Run,
    cancelled,
    current,
    is_child,
    is_due,
    is_unfinished,
    key_of,
    logger,
)
from par_providers.runs.attempts import MAX_STALLED, SUSPECT_FROM, Attempts, stalled, stalled_for
from par_providers.runs.inbox import Inbox
from par_providers.runs.live import Live

_PAGE = 256
_CUT_OFF = ("running", "interrupted")
_LOST = ("lease_lost", "seq_conflict", "session_exists")
_TROUBLE = (*_LOST, "storage_failure", "session_busy")
_LACKING = ("unknown_", "deps_required")


class NotYet(Exception):
    """The run is due, but this host must leave it for so many seconds."""


class Holder:
    def __init__(
        self,
        ctx: Context,
        kinds: dict[str, Kind],
        held: dict[Key, Run],
        live: Live,
        cancel: Callable[..., Awaitable[bool]],
        wake: Callable[..., Awaitable[bool]],
    ) -> None:
        self._sessions, self._kinds, self._held, self._live, self._cancel = ctx.sessions, kinds, held, live, cancel
        self._ctx, self._wake = ctx, wake
        self._suspect: Run | None = None
        self.failing: dict[Key, asyncio.Task[None]] = {}
        """Runs whose caller was told of a failure that is not stored yet."""
        self._doomed: dict[Key, tuple[SessionEvent | None, ParError]] = {}
        """Those of them that may have no end in their log yet, with their first event and the reason."""

    async def advance(self, run: Run, kind: Kind, session: LogicalSession) -> Any:
        """For a caller. What it raises has ended the run too, unless the run is detached."""
        run.hold(session)
        try:
            if self._doomed:
                await self._end_doomed(session)
            if is_unfinished(session):
                await self.meet_requests(session)
                if session.status in _CUT_OFF and (attempts := await Attempts.read(session)).in_all:
                    session.append("worker/postponed", dict.fromkeys(attempts.counts, 0))
                run.hold(session)
            run.is_new = not is_unfinished(session)
            if run.is_new and run.only_continues:
                return None
            try:
                return await self._advance(run, kind)
            finally:
                await self._let_go(run)
        finally:
            if run.was_cancelled or (not run.detached and session.seq > run.held_seq):
                await self._secure(run)

    async def recover(self, run: Run, kind: Kind, session: LogicalSession) -> None:
        """For a run that was found due. It stays due until it has gone further, so a crash here loses nothing."""
        if is_due(session) and session.status in (*_CUT_OFF, "waiting"):
            await self.meet_requests(session)
        if not is_due(session) or self._ctx.stopping:
            return
        run.hold(session)
        attempts = Attempts()
        try:
            if session.status in _CUT_OFF:
                attempts = await Attempts.read(session)
                if not attempts.was_released and (failure := attempts.failure):
                    logger.error("The run %r is given up: %s", session.id, failure)
                    await self.abandon(session, failure)
                    return
                await self._count(run, attempts)
            await self._attempt(run, kind, attempts)
        finally:
            if self._suspect is run:
                self._suspect = None
            await self._let_go(run)
            if run.was_cancelled:
                await self._secure(run)

    async def _count(self, run: Run, attempts: Attempts) -> None:
        """Taking up a released run adds nothing to the count. It is noted all the same, so that a crash will."""
        if not attempts.was_released:
            if (pause := attempts.pause) > 0:
                raise NotYet(min(pause, 8))
            if attempts.in_a_row + 1 >= SUSPECT_FROM:
                if self._suspect and self._suspect.has_attempts:
                    raise NotYet(1)
                self._suspect = run
        attempts.record(run.session)
        run.has_attempts = bool(attempts.in_a_row) or not attempts.was_released
        await self._sessions.flush(run.session)

    async def _attempt(self, run: Run, kind: Kind, before: Attempts) -> None:
        session, seq = run.session, run.session.seq
        try:
            await self._advance(run, kind)
        except Exception as error:
            failure = ParError.wrap(error, "The run")
            if failure.code == "session_busy" and session.seq == seq and session.status not in _CUT_OFF:
                waited = (now_ms() - (session.wake_at or 0)) / 1000  # This may last for days, so it is not logged.
                raise NotYet(min(waited / 10, 30)) from None
            if failure.code != "host_stopping" and is_due(session):
                logger.warning("The run %r could not be continued: %s", session.id, failure)
                # A host that refuses the run, or lacks something that it needs, has made no attempt.
                is_refusal = (failure is error and session.seq == seq) or failure.code.startswith(_LACKING)
                counts = before.counts if run.has_attempts and is_refusal else {}
                await self._put_off(run, failure, counts)
        else:
            if session.seq == seq and is_due(session):  # There was nothing to do.
                session.append("worker/done", {}, status=session.status or "completed")
            elif run.has_attempts and session.status == "waiting":
                session.append("worker/progressed", {})

    async def _put_off(self, run: Run, failure: ParError, counts: dict[str, int]) -> None:
        session = run.session
        waited = 0 if run.has_progressed else await stalled_for(session, run.held_seq)
        if waited >= MAX_STALLED:
            logger.error("The run %r is given up: %s", session.id, reason := stalled(failure))
            await _unless_refused(self.abandon(session, reason))
        if is_due(session):
            facts = {"code": failure.code, "stalled": waited, **counts}
            session.append("worker/postponed", facts, wake_at=_later(session))

    async def _advance(self, run: Run, kind: Kind) -> Any:
        session, key = run.session, key_of(run.session.header)
        self._held[key] = run
        self._live.attach(key, run)
        try:
            outcome = await kind.handler.advance(run)
            if session.status == "waiting" and not run.detached:  # If this fails, so does the run.
                await self._sessions.flush(session)
                run.is_stored = True
            return outcome
        except BaseException as error:
            run.has_ended = True
            is_cancel = not isinstance(error, Exception)
            is_the_callers = session.seq > run.held_seq and (is_cancel or not run.detached)
            # A child that waits is its parent's to end or to resume.
            is_kept = run.suspended or (is_cancel and session.status == "waiting" and is_child(session.header))
            if run.was_cancelled or (is_the_callers and not is_kept):
                try:
                    if run.was_cancelled:  # No log shows a child that is still starting.
                        await self._cancel_here(
                            lambda child: child.owner is run and (child.is_new or not child.is_held)
                        )
                    if is_unfinished(session):
                        await self.abandon(
                            session, cancelled() if is_cancel or run.was_cancelled else ParError.wrap(error, "The run")
                        )
                except ParError as failure:
                    run.unstored = failure if failure.code in _TROUBLE else None
            raise
        finally:
            run.has_ended, run.messages = True, None
            del self._held[key]

    async def _let_go(self, run: Run) -> None:
        """This comes after all else that sets `wake_at`, or a wake that came during the work could be overwritten."""
        session = run.session
        with suppress(ParError):
            # With nothing to write, a host cannot tell that it has lost the lease, and would use up another's requests.
            if run.has_requests and session.status != "running":
                await self.meet_requests(session, took=run.cancel_took)
            if self._ctx.stopping and run.has_ended and session.status in _CUT_OFF and session.wake_at is not None:
                session.append("worker/released", {})

    async def abandon(self, session: LogicalSession, reason: ParError) -> None:
        if (kind := self._kinds.get(session.header.kind)) is None:
            raise no_handler(session.header.kind)
        run = Run(self._sessions)
        run.hold(session)
        header = session.header
        # The parent may wait for what this child does. It is woken twice, since a crash may come between.
        wakes = (
            session.status == "waiting"
            and is_child(header)
            and not self._is_ending((header.scope, header.parent or ""))
        )
        if wakes:
            await _unless_refused(self._wake(header.id, scope=header.scope))
        await self.cancel_children(session)
        await kind.handler.abandon(run, reason)
        if wakes:
            await self._sessions.flush(session)
            await _unless_refused(self._wake(header.id, scope=header.scope))

    def _is_ending(self, parent: Key) -> bool:
        """Whether this host holds the parent, and so is ending its children."""
        run = self._held.get(parent)
        return self._sessions.get(parent[1], scope=parent[0]) is not None and run in (None, current.get())

    async def cancel_children(self, session: LogicalSession) -> None:
        children: set[str] = set()
        for start in range(session.turn.start if session.turn else 0, session.seq, _PAGE):
            events = await session.snapshot_events(start, start + _PAGE)
            children |= {event.data["id"] for event in events if event.type == "worker/child"}
        # One that has logged nothing yet is known only to this host.
        if named := {(key_of(session.header), id) for id in children}:
            await self._cancel_here(lambda child: child.child_of in named)
        for id in sorted(children):
            child = await self._find(id, session.header.scope)  # It may not have begun.
            if child and child.header.parent == session.id and is_unfinished(child):  # A fork has its source's events.
                await _unless_refused(self._cancel(id, scope=session.header.scope))

    async def _cancel_here(self, is_meant: Callable[[Run], bool]) -> None:
        if runs := [run for kind in self._kinds.values() for run in kind.runs if is_meant(run)]:
            for run in runs:
                run.cancel()
            await asyncio.wait([run.task for run in runs])

    async def meet_requests(self, session: LogicalSession, *, took: bool = False) -> bool:
        """For a session that no handler is at work on. Says whether the latest request to cancel ended anything."""
        header = session.header
        inboxes = [await Inbox.read(self._sessions, header)]
        if session.turn and is_unfinished(session):
            inboxes.append(await Inbox.read(self._sessions, header, v1.turn_inbox_id(header)))
        if not (requests := [request for inbox in inboxes for request in inbox.requests]):
            return inboxes[0].last_cancel_took
        for request in requests:
            if request.type == "control/wake":
                make_due(session, request.data["at"])
            elif request.type == "control/append":
                await _append_once(session, request)
            elif await _is_still_meant(session, request):
                took, ending = took or not has_own_end(session), self.abandon(session, cancelled())
                # Another host may have the handler that this one lacks. A child ends with its parent in any case.
                await (_unless_refused(ending) if is_child(header) or header.kind in self._kinds else ending)
        await self._sessions.flush(session)
        for inbox in inboxes:
            await inbox.close(self._sessions, cancelled=took)
        return took

    async def tell(self, run: Run) -> None:
        """Pass a held run the requests to it. Its inbox stays due until the run lets go."""
        requests = (await Inbox.read(self._sessions, run.session.header)).requests
        run.has_requests |= bool(requests)
        for request in requests:
            if request.type == "control/cancel":
                # A run that has logged nothing yet is meant too, if it had the lease when the request was made.
                was_held = run.held_seq <= request.data.get("before", math.inf) and run.held_at <= request.time
                if was_held or await _is_still_meant(run.session, request):
                    run.cancel()
            elif request.type == "control/append":
                await _append_once(run.session, request)

    @asynccontextmanager
    async def if_free(self, header: SessionHeader, wait: float | None = 0) -> AsyncIterator[LogicalSession | None]:
        """The run's session, or None if someone else has it. Its followers hear of what the block does."""
        session = None
        try:
            async with self._sessions.exclusive(header.id, scope=header.scope, wait=wait) as session:
                seq = session.seq
                yield session
        except ParError as error:
            if session or error.code not in ("session_busy", "session_reentered"):
                raise
        if session is None:
            yield None
        elif session.seq > seq:
            self._live.announce(key_of(header))

    async def _secure(self, run: Run) -> None:
        """Until a run's end is stored, it looks cut off. So its lease is kept, and no worker can take it up."""
        session, key = run.session, key_of(run.session.header)
        try:
            await self._sessions.flush(session)
        except ParError as error:
            run.unstored = error
        if run.unstored:
            if not (run.suspended or run.is_stored):
                start = None
                with suppress(ParError):  # If it was never stored, it is still in memory.
                    start = await session.event_at(session.turn.start if session.turn else 0)
                self._doomed[key] = start, cancelled() if run.was_cancelled else run.unstored
            if key not in self.failing:
                if is_held := run.unstored.code not in _LOST:  # The next turn must not share a lease that is gone.
                    await self._sessions.open(session.id, scope=session.header.scope)
                task = asyncio.create_task(self._store_end(session, key, is_held), context=contextvars.Context())
                self.failing[key] = task
                task.add_done_callback(lambda _: self.failing.pop(key))

    async def _store_end(self, session: LogicalSession, key: Key, is_held: bool) -> None:
        """If the lease is lost with all that was unwritten, the run is ended anew."""
        pause = 0.05
        try:
            while True:
                await asyncio.sleep(pause := min(pause * 2, 1))
                try:
                    if await self._is_orphan(session.header):
                        break
                    async with self._sessions.exclusive(session.id, scope=session.header.scope, wait=0) as again:
                        if is_held or again.status == "running" or again.seq <= session.seq:
                            await self._end_doomed(again)
                    break
                except ParError as error:
                    if error.code not in _TROUBLE:
                        return
                    if is_held and error.code in _LOST:
                        is_held = False
                        with suppress(ParError):
                            await self._sessions.close(session)
        finally:
            self._doomed.pop(key, None)
            with suppress(ParError):
                if is_held:
                    await self._sessions.close(session)
        with suppress(ParError):
            if await self._is_orphan(session.header):
                await self._sessions.delete(session.id, scope=session.header.scope)

    async def _is_orphan(self, header: SessionHeader) -> bool:
        """A deletion of its parent does not see a session that has never been stored."""
        return is_child(header) and not await self._find(str(header.parent), header.scope)

    async def _end_doomed(self, session: LogicalSession) -> None:
        if doomed := self._doomed.get(key := key_of(session.header)):
            start, reason = doomed
            # After a lost lease, the session's run may be another caller's.
            is_same = not start or (had_begun(session, start.seq + 1) and start == await session.event_at(start.seq))
            if is_same and is_unfinished(session):
                await self.abandon(session, reason)
            await self._sessions.flush(session)
            self._doomed.pop(key, None)

    async def _find(self, id: str, scope: str) -> SessionTip | None:
        try:
            return await self._sessions.tip(id, scope=scope)
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return None


async def _unless_refused(ending: Awaitable[object]) -> None:
    """Only what may pass is raised, for the caller to try again."""
    try:
        await ending
    except ParError as error:
        if error.code in _TROUBLE or error.retryable:
            raise


def make_due(session: LogicalSession, at: int) -> None:
    if session.status not in FINISHED and (session.wake_at is None or session.wake_at > at):
        session.append("worker/woken", {}, wake_at=at)


def has_own_end(session: LogicalSession) -> bool:
    """Such a run may still be due, for what it has left to tidy."""
    return session.status in ("completed", "failed")


def had_begun(session: LogicalSession, seq: float) -> bool:
    """Whether the session has an unfinished run that began before this seq."""
    return is_unfinished(session) and (session.turn.start if session.turn else 0) < seq


def no_handler(kind: str) -> ParError:
    remedy = "Mount the plugin that runs them, or call `runs.register`."
    return ParError(f"This host has no handler for runs of the kind {kind!r}.", code="unknown_run_kind", remedy=remedy)


async def _append_once(session: LogicalSession, request: SessionEvent) -> None:
    """A request is read again and again until its run is let go. The log tells whether it has been met."""
    seen = request.data["before"]
    while seen < (stop := min(session.seq, seen + _PAGE)):
        if any(event.data.get("edit") == request.data["mark"] for event in await session.snapshot_events(seen, stop)):
            return
        seen = stop
    for type, data in request.data["events"]:
        try:
            session.append(type, data)
        except ParError as error:
            if error.code != "invalid_event":  # Such a one would block the inbox for good.
                raise
            logger.warning("A request to %r is passed over: %s", session.id, error)


async def _is_still_meant(session: LogicalSession, cancel: SessionEvent) -> bool:
    """A request to cancel spares a later turn, and also its own if that has ended and been resumed since."""
    if not had_begun(session, seen := cancel.data.get("before", math.inf)):
        return False
    since = await session.snapshot_events(min(seen, session.seq))
    return not any(event.type == "turn/end" and event.data["status"] != "interrupted" for event in since)


def _later(session: LogicalSession) -> int:
    """When to try again what could not be done now. The older the work, the rarer the tries."""
    return now_ms() + min(max((now_ms() - session.header.created_at) // 10, 5000), 3_600_000)
