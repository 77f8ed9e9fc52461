"""Following a turn through the log, from this process or another."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from par_host import AnyScope, Input, ParError, RunEvent, RunResult, SessionEvent, SessionTip
from par_providers.react import record
from par_providers.react.runs import outcome
from par_providers.react.shared import Call, Shared, run_ended


def is_over(tip: SessionTip) -> bool:
    """Nothing more will be logged unless someone acts."""
    return tip.status != "running" and tip.wake_at is None


async def running_turn(shared: Shared, call: Call, digest: str) -> int | None:
    """The start of the session's running turn, if it serves this request and has its input."""
    read = partial(shared.ctx.sessions.read, call.session_id, scope=call.scope)
    with suppress(ParError):  # the call itself will meet the same fault
        tip = await shared.ctx.sessions.tip(call.session_id, scope=call.scope)
        if tip.status == "running" and (start := await record.latest_start(read, tip.seq)) is not None:
            turn = await record.read(read, start, tip.seq)
            if turn.has_input and turn.start.get("digest") == digest:
                return start
    return None


class Detached:
    def __init__(self, shared: Shared, session_id: str, scope: AnyScope, start: int, call: Call | None = None) -> None:
        self.session_id, self.cursor = session_id, start
        self._shared, self._scope, self._start, self._call = shared, scope, start, call
        self._read = partial(shared.ctx.sessions.read, session_id, scope=scope)
        self._last_here = call or self._running_here()
        self.over = False
        """The log showed the turn ended or waiting, at the last look."""

    async def result(self) -> RunResult[Any]:
        if self._call:
            return await outcome(asyncio.shield(self._call.task))
        follower = Detached(self._shared, self.session_id, self._scope, self._start)
        async for _ in follower:
            pass
        turn = await record.read(self._read, self._start, follower.cursor)  # a worker may have gone on since
        return await turn.result(self._shared, self.session_id)

    def steer(self, input: Input) -> None:
        call = self._local()
        call.send(call.steering, input)

    def follow_up(self, input: Input) -> None:
        call = self._local()
        call.send(call.follow_ups, input)

    async def __aiter__(self) -> AsyncIterator[SessionEvent | RunEvent]:
        live: deque[tuple[int, RunEvent]] = deque(maxlen=100_000)  # a reader that stalls loses deltas, never the log
        news, call = asyncio.Event(), self._running_here()
        if source := call or self._call:
            live.extend(item for item in source.shown if item[0] >= self.cursor)

        def watch(event: RunEvent) -> None:
            assert call and call.session
            live.append((call.session.seq, event))
            news.set()

        def wake(_: object) -> None:
            news.set()

        if call:
            call.watchers.append(watch)
            call.task.add_done_callback(wake)
        try:
            while True:
                news.clear()
                ending = call is not None and call.ended and not call.task.done()
                if call and ending:  # so that the last events are durable before they are shown
                    await asyncio.wait([call.task])
                tip = await self._tip()
                while live or self.cursor < tip.seq:
                    if live and live[0][0] <= self.cursor:
                        yield live.popleft()[1]
                        continue
                    stop = live[0][0] if live else tip.seq
                    for event in await self._read(self.cursor, min(stop, self.cursor + record.PAGE)):
                        if event.type == "turn/start" and event.seq > self._start:
                            return
                        self.cursor = event.seq + 1
                        yield event
                if is_over(tip):
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._shared.poll_interval):
                        await news.wait()
        finally:
            if call:
                call.watchers.remove(watch)
                call.task.remove_done_callback(wake)

    async def _tip(self) -> SessionTip:
        tip = await self._shared.ctx.sessions.tip(self.session_id, scope=self._scope)
        self.over = is_over(tip)
        return tip

    def _running_here(self) -> Call | None:
        call = self._shared.holders.get(self.session_id)
        return call if call and call.turn_start == self._start else None

    def _local(self) -> Call:
        if call := self._running_here() or self._last_here:
            return call
        if self.over:
            raise run_ended()
        raise ParError(
            "This run is not running in this process.",
            category="unsupported",
            remedy="Steer it where it runs, or send the input as a new turn.",
        )
