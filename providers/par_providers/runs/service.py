"""The `RunService`."""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any

from par_host import (
    ALL_SCOPES,
    AnyScope,
    Context,
    LogicalSession,
    ParError,
    RunEvent,
    RunFault,
    RunHandler,
    RunMessage,
    SessionEvent,
    SessionHeader,
    SessionTip,
    check_name,
    new_id,
    now_ms,
)
from par_providers.runs import inbox, v1
from par_providers.runs.active import (
    FINISHED,
    Key,
    Kind,
    Place,
    Run,
    cancelled,
    current,
    is_child,
    is_due,
    is_unfinished,
    key_of,
    logger,
)
from par_providers.runs.erasure import end_runs
from par_providers.runs.finder import Finder
from par_providers.runs.holder import Holder, had_begun, has_own_end, make_due, no_handler
from par_providers.runs.live import Live

_PAGE = 32
"""Few, since an event may be megabytes and each follower holds a page."""
_LAST_WRITES = 2
"""Seconds that a stopping host waits for a failing store to come back."""
_BETWEEN_ANSWERS = ("turn/start", "turn/resume", "turn/wait", "turn/end", "tool/call")


class Runs:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._sessions, self._owner = ctx, ctx.sessions, ctx
        self._kinds: dict[str, Kind] = {}
        self._held: dict[Key, Run] = {}
        self._closed = asyncio.Event()
        self._live = Live(ctx, self._held, lambda run: self._holder.tell(run), lambda: self._finder.interval)
        self._holder: Holder = Holder(ctx, self._kinds, self._held, self._live, self.cancel, self.wake)
        self._finder: Finder = Finder(ctx, self._kinds, self._is_here, self._claim, self._deliver)

    def bind(self, owner: Context) -> "Runs":
        bound = copy(self)
        bound._owner = owner
        return bound

    def serve(self) -> None:
        self._finder.is_worker = True
        self._live.listen_soon()
        self._finder.start()

    def register(
        self,
        kind: str,
        handler: RunHandler,
        *,
        concurrency: int = 16,
        drain_timeout: float | None = 30,
        poll_interval: float = 0.5,
    ) -> Callable[[], None]:
        if check_name("kind", kind) in self._kinds or kind == inbox.KIND:
            cause = f"Runs of the kind {kind!r} have a handler already."
            raise ParError(cause, code="duplicate_run_kind", remedy="Choose another kind.")
        if not (concurrency >= 1 and poll_interval > 0 and all(hasattr(handler, m) for m in ("advance", "abandon"))):
            remedy = "Give a handler with `advance` and `abandon`, a concurrency of 1 or more, and an interval over 0."
            raise ParError(f"Runs of the kind {kind!r} cannot be served so.", remedy=remedy)
        self._kinds[kind] = added = Kind(handler, concurrency, drain_timeout, poll_interval)

        def unregister() -> None:
            if self._kinds.get(kind) is added:
                del self._kinds[kind]

        if drain_timeout is not None:  # A kind drains with its plugin, while all that the plugin needs is still up.
            self._owner.on_drain(partial(self._drain, added))
        return self._owner.on_stop(unregister)

    def start(
        self,
        kind: str,
        id: str,
        *,
        scope: AnyScope,
        args: Any = None,
        parent: SessionHeader | None = None,
        detached: bool = False,
        create: bool = True,
        wait: float | None = None,
        tell_parent: bool = True,
    ) -> "asyncio.Task[Any]":
        known, outer, run = self._kind(kind), current.get(), Run(self._sessions, args, detached=detached)
        is_nested = outer is not None and not outer.task.done() and not detached
        if self._closed.is_set() or (known.draining and not is_nested):  # A run that is finishing may start others.
            raise _stopping()
        run.place = outer.place if outer else None
        if parent:
            run.owner, run.owner_stops = outer, lambda: self._ctx.stopping
            if tell_parent and (session := self._sessions.get(parent.id, scope=parent.scope)):
                session.append("worker/child", {"id": id})
                run.child_of = key_of(parent), id
        return self._spawn(run, known, self._started(run, known, id, scope, create, kind, parent, wait))

    async def resume(self, id: str, *, scope: AnyScope) -> None:
        header = (tip := await self._sessions.tip(id, scope=scope)).header
        kind, run = self._kind(header.kind), Run(self._sessions, detached=True)
        if self._ctx.stopping:
            raise _stopping()
        run.begun, run.only_continues = asyncio.Event(), is_unfinished(tip)
        task = self._spawn(run, kind, self._started(run, kind, id, header.scope, False, header.kind, None, None))
        begun = asyncio.create_task(run.begun.wait())
        try:
            await asyncio.wait([task, begun], timeout=2, return_when="FIRST_COMPLETED")
        finally:
            begun.cancel()
        if task.done() and not (run.begun.is_set() or task.cancelled()):
            task.result()
        else:
            task.add_done_callback(partial(_report, id))

    async def adopt(self, id: str, *, scope: AnyScope) -> None:
        tip = await self._outermost(id, scope)
        if is_unfinished(tip) and not self._ctx.stopping:
            if not self._finder.is_worker:
                self._finder.own[key_of(tip.header)] = None
            self._finder.start()
            await self._finder.offer(tip)

    async def wake(self, id: str, *, scope: AnyScope, at: int | None = None) -> bool:
        if at is not None and not (
            type(at) is int and 0 <= at < 2**53
        ):  # In an inbox, it would block the run for good.
            remedy = "Give whole milliseconds since 1970, such as `now_ms() + 60_000`."
            raise ParError(f"A run cannot be woken at {at!r}.", remedy=remedy)
        tip = await self._outermost(id, scope)
        if tip.status in FINISHED:
            return False
        at = now_ms() if at is None else at
        async with self._holder.if_free(tip.header) as session:
            if session:
                make_due(session, at)
        if session:
            await self._finder.offer(_tip_of(session))
        else:
            await self._post(tip.header, "wake", {"at": at})
        return True

    async def cancel(self, id: str, *, scope: AnyScope) -> bool:
        tip = await self._sessions.tip(id, scope=scope)
        header = tip.header
        if run := self._held.get(key_of(header)):
            run.cancel()
            await asyncio.wait([run.task])
            if run.cancel_took and run.unstored:
                raise run.unstored
            if run.cancel_took and not is_unfinished(run.session):
                return True
        if header.kind not in self._kinds and not is_unfinished(tip):
            return False
        async with self._holder.if_free(header) as session:
            if session:
                took = (is_meant := had_begun(session, tip.seq)) and not has_own_end(session)
                if is_meant:
                    await self._holder.abandon(session, cancelled())
                return took
        await self._post(header, "cancel", {"before": tip.seq})
        # A holder that has logged nothing may be about to begin a run. Or it may be no run at all, and never answer.
        patience = None if is_unfinished(tip) else 1 + 2 * self._finder.interval
        async with self._holder.if_free(header, patience) as session:
            if session:
                took = await self._was_cancelled_since(tip)
                return await self._holder.meet_requests(session, took=took) or took
        if not (box := await inbox.Inbox.read(self._sessions, header)).requests:  # A later run has the lease by now.
            return box.last_cancel_took or await self._was_cancelled_since(tip)
        if patience:
            return False
        raise ParError(
            f"The run {id!r} was asked to stop, and its holder has not let go yet.",
            category="timeout",
            code="session_busy",
            retryable=True,
            remedy="The request is stored, and holds. Cancel again to wait for the end.",
        )

    async def _was_cancelled_since(self, tip: SessionTip) -> bool:
        """The holder may have met a request, and not lived to say so in the inbox."""
        id, scope = tip.header.id, tip.header.scope
        ends = [event for event in await self._sessions.read(id, tip.seq, scope=scope) if event.type == "turn/end"]
        status = ends[0].data["status"] if ends else (await self._sessions.tip(id, scope=scope)).status
        return status == "cancelled" and (bool(ends) or is_unfinished(tip))

    async def append(self, id: str, events: Sequence[tuple[str, Mapping[str, Any]]], *, scope: AnyScope) -> None:
        tip = await self._sessions.tip(id, scope=scope)
        header, mark, is_posted = tip.header, new_id("edit"), False
        request = {"events": [[type, {**data, "edit": mark}] for type, data in events], "mark": mark, "before": tip.seq}
        seen, pause, deadline = tip.seq, 0.005, time.monotonic() + 30 + 2 * self._finder.interval
        while True:
            if not is_posted and (live := self._sessions.get(id, scope=header.scope)):
                for type, data in events:
                    live.append(type, data)
                return await self._sessions.flush(live)
            async with self._holder.if_free(header) as session:
                if session:
                    if is_posted:
                        await self._holder.meet_requests(session)
                    for type, data in () if is_posted else events:
                        session.append(type, data)
                    return None
            if not is_posted:
                await self._post(header, "append", request)
                is_posted = True
            await asyncio.sleep(pause := min(2 * pause, 0.25))
            news = await self._sessions.read(id, seen, scope=header.scope)
            if any(event.data.get("edit") == mark for event in news):
                return None
            seen += len(news)
            if time.monotonic() > deadline:
                cause, remedy = f"Whoever holds {id!r} has not answered.", "The request is stored, and holds."
                raise ParError(cause, category="timeout", code="session_busy", retryable=True, remedy=remedy)

    async def cancel_children(self, session: LogicalSession) -> None:
        await self._holder.cancel_children(session)

    def send(self, id: str, message: RunMessage, *, scope: str, turn: int | None = None) -> Awaitable[None]:
        if run := self._held.get((scope, id)):
            if not self._live.accept(run, message, turn):
                raise _ended()
            (sent := asyncio.get_running_loop().create_future()).set_result(None)
            return sent
        if not self._live.signals:
            remedy = "Send the input where it runs or as a new turn, or use a store that has signals."
            raise ParError("This run is not running in this process.", category="unsupported", remedy=remedy)
        return self._send_elsewhere((scope, id), message, turn)

    async def _send_elsewhere(self, key: Key, message: RunMessage, turn: int | None) -> None:
        async def rests() -> bool:
            return _rests(await self._sessions.tip(key[1], scope=key[0]))

        if not await self._live.send(key, message, turn, rests):
            raise _ended()

    async def follow(
        self, id: str, *, scope: AnyScope, cursor: int = 0, until: Callable[[SessionTip], bool] | None = None
    ) -> AsyncIterator[SessionEvent | RunEvent]:
        sessions = self._sessions
        header = (await sessions.tip(id, scope=scope)).header
        place = run.place if (run := current.get()) else None
        if (followed := self._held.get(key_of(header))) and followed.place is place:  # It is at work in that place.
            place = None
        with self._live.following(key_of(header)) as follower, place.lent() if place else nullcontext():
            live, feed, open_from = follower.events, follower.feed, None
            while True:
                follower.news.clear()
                if follower.must_look:
                    follower.must_look = False
                    tip, is_over = await self._look(header, until)
                while live or cursor < (end := tip.seq if feed.through is None else min(tip.seq, feed.through)):
                    if live and live[0][0] <= cursor:
                        seq, event = live.popleft()
                        if seq < cursor and open_from is None:
                            open_from = await self._answer_begins(header, cursor)
                        if seq == cursor or seq >= (open_from or 0):  # An older one has been overtaken by the log.
                            yield event
                        continue
                    stop = min(live[0][0] if live else end, cursor + _PAGE)
                    if not (logged := await sessions.read(header.id, cursor, stop, scope=header.scope)):
                        live.clear()  # The events before these were never stored.
                        break
                    for each in logged:
                        cursor = each.seq + 1
                        if _ends_answer(each) or header.kind != "conversation":
                            open_from = cursor
                        yield each
                if is_over and cursor >= tip.seq:
                    return
                await self._live.wait(follower)

    async def check(self, *, scope: AnyScope = ALL_SCOPES) -> Sequence[RunFault]:
        from par_providers.runs.checking import StoreCheck

        return await StoreCheck(self._sessions, self._kinds).faults(scope)

    def current(self) -> Run | None:
        return current.get()

    async def end_all(self, scope: str) -> None:
        await end_runs(self._sessions, self.cancel, self._held, scope)

    async def close(self) -> None:
        for kind in self._kinds.values():
            kind.draining = True
        for kind in list(self._kinds.values()):
            await self._drain(kind)
        if failing := [*self._holder.failing.values()]:  # A worker would continue a run whose failure is not stored.
            await asyncio.wait(failing, timeout=_LAST_WRITES)
        self._closed.set()
        await self._finder.close()
        if failing := [task for task in self._holder.failing.values() if task.cancel()]:
            await asyncio.wait(failing)
        await self._live.close()

    async def _drain(self, kind: Kind) -> None:
        kind.draining = True
        self._live.wake_followers()
        deadline = time.monotonic() + (kind.drain_timeout or 0)
        while (left := deadline - time.monotonic()) > 0 and (
            tasks := _tasks(run for run in kind.runs if run.is_held or not run.detached)
        ):
            await asyncio.wait(tasks, timeout=left)
        spared = [run for run in kind.runs if run.has_ended]  # They only store their end, so they get one more round.
        while tasks := _tasks(kind.runs):
            for run in kind.runs:
                if run not in spared:
                    run.is_drained = True
                    run.task.cancel()
            await asyncio.wait(tasks, timeout=3)
            spared = []

    async def _look(self, header: SessionHeader, until: Callable[[SessionTip], bool] | None) -> tuple[SessionTip, bool]:
        """Where the run stands, and whether following it ends there."""
        sessions = self._sessions
        tip = await sessions.tip(header.id, scope=header.scope)
        is_over = until(tip) if until else _rests(tip)
        if is_over and not until and tip.status == "waiting":  # A wake may be on its way.
            is_over = not (await inbox.Inbox.read(sessions, header)).requests
            is_over = is_over and (await sessions.tip(header.id, scope=header.scope)).seq == tip.seq
        if is_over and (session := sessions.get(header.id, scope=header.scope)):
            await sessions.flush(session)  # An end is shown only once it is durable.
        if not is_over and self._closed.is_set():
            raise _stopping()
        return tip, is_over

    async def _answer_begins(self, header: SessionHeader, cursor: int) -> int:
        """What a plugin logs during a model call, such as a title, must not cost a follower the answer's first part."""
        while header.kind == "conversation" and cursor:
            page = await self._sessions.read(header.id, max(cursor - 8, 0), cursor, scope=header.scope)
            if ends := [event.seq + 1 for event in page if _ends_answer(event)]:
                return ends[-1]
            cursor = max(cursor - 8, 0)
        return cursor

    async def _outermost(self, id: str, scope: AnyScope) -> SessionTip:
        tip = await self._sessions.tip(id, scope=scope)
        while tip.header.parent and is_child(tip.header):
            tip = await self._sessions.tip(tip.header.parent, scope=tip.header.scope)
        return tip

    def _kind(self, name: str) -> Kind:
        if name not in self._kinds:
            raise no_handler(name)
        return self._kinds[name]

    def _is_here(self, key: Key) -> bool:
        return key in self._holder.failing or self._sessions.get(key[1], scope=key[0]) is not None

    def _spawn(self, run: Run, kind: Kind, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        def forget(task: "asyncio.Task[Any]") -> None:
            del kind.runs[run]
            if not task.cancelled():
                task.exception()  # Nobody need ask for it, since a failure is in the log.
            if run.is_held:
                self._live.announce(key := key_of(run.session.header), after_run=True)
                if not is_unfinished(run.session):
                    self._finder.own.pop(key, None)
            # All three refer back to the run, which would stay in memory with its caller's `deps`.
            run.listener = run.args = None
            context.run(current.set, None)

        context = contextvars.Context() if run.claimed else contextvars.copy_context()
        context.run(current.set, run)
        run.task = asyncio.create_task(work, context=context)
        run.task.add_done_callback(forget)
        kind.runs[run] = None
        self._finder.start()
        (self._live.listen if run.detached else self._live.listen_soon)()
        return run.task

    async def _started(
        self,
        run: Run,
        kind: Kind,
        id: str,
        scope: AnyScope,
        create: bool,
        name: str,
        parent: SessionHeader | None,
        wait: float | None,
    ) -> Any:
        outcome = None
        patient, wait = wait == math.inf, None if wait == math.inf else wait
        while True:
            try:
                # A cancel after a crash finds only the children that the parent's stored log names.
                if parent and run.child_of and (told := self._sessions.get(parent.id, scope=parent.scope)):
                    await self._sessions.flush(told)
                lease = self._sessions.exclusive(id, scope=scope, create=create, kind=name, parent=parent, wait=wait)
                async with lease as session:
                    if session.header.kind != name:
                        raise _wrong_kind(session.header, name)
                    outcome = await self._holder.advance(run, kind, session)
                return outcome  # noqa: RET504
            except Exception as error:
                if run.is_stored:  # Only the closing of its session has failed.
                    return outcome
                failure = ParError.wrap(error, "The run")
                if run.is_held or not (patient and failure.code == "session_busy"):
                    raise failure  # noqa: B904
            except asyncio.CancelledError:
                if run.is_drained and not run.is_held:
                    raise _stopping() from None
                raise
            await asyncio.sleep(0.01)

    def _claim(self, listed: SessionTip, place: Place) -> "asyncio.Task[bool]":
        kind, header, run = (
            self._kinds[listed.header.kind],
            listed.header,
            Run(self._sessions, detached=True, claimed=True),
        )
        run.place = place

        async def claim() -> bool:
            try:
                if not is_due(await self._sessions.tip(header.id, scope=header.scope)):
                    return False
                async with self._holder.if_free(header) as session:
                    if session and session.header.kind == header.kind:
                        await self._holder.recover(run, kind, session)
            except ParError as error:
                if error.code != "session_not_found":
                    raise
            return run.is_held

        return self._spawn(run, kind, claim())

    async def _post(self, header: SessionHeader, request: str, data: dict[str, Any]) -> None:
        await inbox.post(self._sessions, header, request, data)
        if run := self._held.get(key_of(header)):
            await self._holder.tell(run)
        else:
            self._live.knock(key_of(header))
            self._finder.start()

    async def _deliver(self, source: SessionHeader) -> None:
        """Pass a due inbox to its run's holder, or meet its requests if the run has none."""
        sessions, scope = self._sessions, source.scope
        if source.id.startswith(inbox.DELETION):
            await sessions.delete(source.id, scope=scope)
            return
        if run := self._held.get((scope, source.parent or "")):
            if source.kind == inbox.KIND:
                await self._holder.tell(run)
                return
        else:
            try:
                header = (await sessions.tip(source.parent or source.id, scope=scope)).header
            except ParError as error:
                if error.code != "session_not_found":
                    raise
                with suppress(ParError):  # The request came while its run was being deleted.
                    await sessions.delete(source.id, scope=scope)
                return
            if source.kind in v1.TICKET_KINDS:
                await self.wake(header.id, scope=scope, at=(await sessions.tip(source.id, scope=scope)).wake_at)
            elif inbox.inbox_id(header) == source.id:
                async with self._holder.if_free(header) as session:
                    if session:
                        await self._holder.meet_requests(session)
                if session:
                    await self._finder.offer(_tip_of(session))
                return
        async with self._holder.if_free(source) as session:
            if session and is_due(session):
                session.append("control/done", {"through": session.seq, "cancelled": False}, status="completed")


def _tasks(runs: Iterable[Run]) -> "list[asyncio.Task[Any]]":
    return [run.task for run in runs if not run.task.done()]


def _ends_answer(event: SessionEvent) -> bool:
    return event.surface_intent == "append" or event.type in _BETWEEN_ANSWERS


def _tip_of(session: LogicalSession) -> SessionTip:
    return SessionTip(session.header, session.seq, session.status, session.wake_at)


def _rests(tip: SessionTip) -> bool:
    """Whether nothing more will be logged soon, unless someone acts."""
    return tip.status != "running" and (tip.wake_at is None or (tip.status == "waiting" and not is_due(tip)))


def _report(id: str, task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.warning("The run %r failed in the background: %s", id, error)


def _wrong_kind(header: SessionHeader, wanted: str) -> ParError:
    cause = f"The session {header.id!r} is of the kind {header.kind!r}."
    return ParError(cause, remedy=f"Name a {wanted}.", details={"kind": header.kind})


def _ended() -> ParError:
    return ParError("The run has ended.", code="run_ended", remedy="Send the input as a new turn.")


def _stopping() -> ParError:
    return ParError(
        "The host is shutting down.",
        category="cancelled",
        code="host_stopping",
        retryable=True,
        remedy="Send the request to a running host.",
    )
