"""What a caller holds of a turn: the stream of one that it awaits, or a view of one that goes on alone."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar, cast

from par_host import AttemptReset, Input, RunEvent, RunMessage, RunResult, SessionEvent
from par_providers.react import record
from par_providers.react.registry import AgentRegistry
from par_providers.react.request import TurnRequest, input_dropped, parts_of, run_ended

T = TypeVar("T")
logger = logging.getLogger("par_host.agents")


class Stream:
    """The `Run` that `stream` gives."""

    def __init__(self, call: TurnRequest) -> None:
        self._call, self.session_id, self.task = call, call.session_id, call.task
        self._events: deque[RunEvent] = deque()
        self._news = asyncio.Event()
        self._cancelled = False
        call.listener = self._add
        call.task.add_done_callback(self._ended)

    def steer(self, input: Input) -> None:
        self._call.send("steer", input)

    def follow_up(self, input: Input) -> None:
        self._call.send("follow_up", input)

    def untaken_input(self) -> Sequence[RunMessage]:
        return [*self._call.untaken.values()]

    def _add(self, event: RunEvent) -> None:
        if not self._events:
            self._news.set()
        self._events.append(event)

    def _ended(self, _: object) -> None:
        self._call.listener = None  # The cycle would keep the turn in memory until a collection.
        self._news.set()

    def __aiter__(self) -> AsyncIterator[RunEvent]:
        return self

    async def __anext__(self) -> RunEvent:
        while not self._events:
            if self.task.done():
                if not (self._cancelled and self.task.cancelled()):
                    await self.result()
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        return self._events.popleft()

    async def result(self) -> RunResult[Any]:
        call = self._call
        result = await call.outcome(shielded=True)
        if call.untaken and (call.forward or not call.request_id):  # A repeat's first try may have had the input.
            raise call.reporting(input_dropped())
        return result

    def cancel(self) -> None:
        self._cancelled = True
        if not self.task.cancelling():  # A second cancellation would cut the tools' clean-up short.
            self.task.cancel()

    async def close(self) -> None:
        """Returns once the turn has ended in the log and its session is free."""
        if not self.task.done():
            self.cancel()
            await asyncio.wait([self.task])


class Detached:
    """The `DetachedRun` that `start` and `attach` give. `call` runs the turn, if it is this caller's."""

    def __init__(
        self, registry: AgentRegistry, session_id: str, scope: str, start: int, call: TurnRequest | None = None
    ) -> None:
        self.session_id, self.cursor = session_id, start
        self._registry, self._scope, self._start, self._call = registry, scope, start, call
        self._runs = registry.ctx.runs
        self._last_here = (
            call.active.session if call and call.active else registry.ctx.sessions.get(session_id, scope=scope)
        )
        self.is_over = False
        """Whether the log showed the turn as ended, at the last look."""
        self.untaken = call.untaken if call else {}
        self._outlives_call = False
        """Whether it has sent input to a later resume of the turn."""

    async def result(self) -> RunResult[Any]:
        if self._call and not self._outlives_call:
            return await self._call.outcome(shielded=True)
        follower = Detached(self._registry, self.session_id, self._scope, self._start)
        follower.untaken = self.untaken
        async for _ in follower:
            pass
        read = partial(self._registry.ctx.sessions.read, self.session_id, scope=self._scope)
        turn = await record.read(read, self._start, follower.cursor)  # A worker may have gone on since.
        self.is_over = turn.status != "waiting"
        return await turn.result(self._registry, self.session_id, self._scope, self._call and self._call.output_type)

    def steer(self, input: Input) -> Awaitable[None]:
        return self.send(RunMessage("steer", parts_of(input)))

    def follow_up(self, input: Input) -> Awaitable[None]:
        return self.send(RunMessage("follow_up", parts_of(input)))

    def untaken_input(self) -> Sequence[RunMessage]:
        return [*self.untaken.values()]

    def cancel(self) -> Awaitable[bool]:
        return self._begun(self._cancel())

    async def __aiter__(self) -> AsyncIterator[SessionEvent | RunEvent]:
        # A run that has let go before `follow` begins shows it nothing, so its caller gets what the run kept.
        earlier: deque[tuple[int, RunEvent]] | None = None
        is_writing = False
        events = self._runs.follow(self.session_id, scope=self._scope, cursor=self.cursor)
        async with aclosing(cast(Any, events)):
            async for event in events:
                if not isinstance(event, SessionEvent):
                    earlier, is_writing = deque(), is_writing or event.type.endswith("_delta")
                else:
                    if is_writing and event.type in ("assistant/message", "turn/resume"):
                        is_writing = False
                        if event.type == "turn/resume":  # The answer was lost with its process, and begins anew.
                            yield AttemptReset()
                    if earlier is None:
                        shown = self._call.active.shown if self._call and self._call.active else ()
                        earlier = deque(each for each in shown if each[0] >= self.cursor)
                    while earlier and earlier[0][0] <= event.seq:
                        yield earlier.popleft()[1]
                    if event.type == "turn/start" and event.seq > self._start:
                        self.is_over = True
                        return
                    self.cursor = event.seq + 1
                    if event.type.startswith("turn/"):
                        self.is_over = event.type == "turn/end" and event.data["status"] != "interrupted"
                    elif event.type == "user/message":
                        self.untaken.pop(event.data.get("request_id", ""), None)
                yield event

    def send(self, message: RunMessage) -> Awaitable[None]:
        if self._last_here and self._last_here.turn and self._last_here.turn.status not in ("running", "waiting"):
            self.is_over = True
        if self.is_over:
            raise run_ended()
        sending = self._runs.send(self.session_id, message, scope=self._scope, turn=self._start)
        self.untaken[message.id], self._outlives_call = message, bool(self._call and self._call.task.done())
        return self._begun(sending)

    async def _cancel(self) -> bool:
        sessions = self._registry.ctx.sessions
        tip = await sessions.tip(self.session_id, scope=self._scope)
        latest = await record.latest_start(partial(sessions.read, self.session_id, scope=self._scope), tip.seq)
        return latest == self._start and await self._runs.cancel(self.session_id, scope=self._scope)

    def _begun(self, work: Awaitable[T]) -> "asyncio.Future[T]":
        """The caller may await it, or leave it to itself."""

        def ended(task: "asyncio.Future[T]") -> None:
            self._registry.requests.discard(task)
            if not task.cancelled() and (error := task.exception()):
                logger.warning("A running turn was not reached: %s", error)

        self._registry.requests.add(task := asyncio.ensure_future(work))
        task.add_done_callback(ended)
        return task
