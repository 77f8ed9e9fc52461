"""Runs as tasks: their events, their cancellation, and the drain at shutdown."""

import asyncio
import contextvars
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import Any

from par_host import Input, ParError, RunEvent, RunResult
from par_providers.react import stopping
from par_providers.react.shared import Call, Shared

current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("current_call", default=None)
RARELY = 10
"""A run that has a caller is seldom cancelled from elsewhere, so it looks only at every tenth poll."""


class Runs:
    """The runs of one host."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._calls: set[Call] = set()
        self._by_request: dict[Hashable, Call] = {}
        self._polling: asyncio.Task[None] | None = None
        self._draining = False

    def start(self, call: Call, work: Callable[[], Awaitable[Any]], request: Hashable | None) -> "asyncio.Task[Any]":
        """A repeat of a `request` that is under way here waits for it, however long that takes."""
        nested = current_call.get() in self._calls
        if self._draining and not nested:  # a run that is finishing may still start others
            raise ParError(
                "The host is shutting down.",
                category="cancelled",
                code="host_stopping",
                retryable=True,
                remedy="Send the request to a running host.",
            )
        call.repeats = None if nested else self._by_request.get(request)
        call.task = asyncio.create_task(self._run(call, work))
        self._calls.add(call)
        if request is not None:
            self._by_request.setdefault(request, call)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(), name="par-cancels", context=contextvars.Context())

        def forget(task: "asyncio.Task[Any]") -> None:
            self._calls.discard(call)
            if self._by_request.get(request) is call:
                del self._by_request[request]
            if not task.cancelled():
                task.exception()  # nobody need ask for it: a failure is in the log

        call.task.add_done_callback(forget)
        return call.task

    async def _run(self, call: Call, work: Callable[[], Awaitable[Any]]) -> Any:
        current_call.set(call)
        if call.repeats:
            await asyncio.wait([call.repeats.task])
        try:
            return await work()
        except Exception as error:
            raise ParError.wrap(error, "The turn")  # noqa: B904

    async def _poll(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(self._shared.poll_interval)
            if not self._calls:
                return
            due = [call for call in self._shared.holders.values() if call.detached or not tick % RARELY]
            await asyncio.gather(*[stopping.obey(self._shared, call) for call in due])

    async def drain(self, timeout: float) -> None:
        self._draining = True
        deadline = asyncio.get_running_loop().time() + timeout
        while self._calls and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait([call.task for call in self._calls], timeout=left)
        while self._calls:
            for call in self._calls:
                call.outlives_host = call.detached and not call.cancelled
                call.task.cancel()
            await asyncio.wait([call.task for call in self._calls], timeout=3)
        if self._polling and self._polling.cancel():
            await asyncio.wait([self._polling])


async def outcome(task: Awaitable[RunResult[Any]]) -> RunResult[Any]:
    """The caller's own cancellation passes as it is. The run's alone is an error, not a cancelled caller."""
    caller = asyncio.current_task()
    assert caller
    before = caller.cancelling()
    try:
        return await task
    except asyncio.CancelledError:
        if caller.cancelling() > before:
            raise
        raise ParError("The run was cancelled.", category="cancelled", remedy="`resume` continues it.") from None


class Stream:
    """The `Run` that `stream` gives."""

    def __init__(self, call: Call) -> None:
        self._call, self.session_id, self.task = call, call.session_id, call.task
        self._events: deque[RunEvent] = deque()
        self._news = asyncio.Event()
        self._cancelled = False
        call.watchers.append(self.emit)
        call.task.add_done_callback(lambda _: self._news.set())

    def steer(self, input: Input) -> None:
        self._call.send(self._call.steering, input)

    def follow_up(self, input: Input) -> None:
        self._call.send(self._call.follow_ups, input)

    def emit(self, event: RunEvent) -> None:
        if not self._events:
            self._news.set()
        self._events.append(event)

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
        return await outcome(asyncio.shield(self.task))

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel()

    async def close(self) -> None:
        """Returns once the turn has ended in the log and its session is free."""
        if not self.task.done():
            self.cancel()
            await asyncio.wait([self.task])
