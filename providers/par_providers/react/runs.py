"""Runs as tasks: their events, their cancellation, and the drain at shutdown."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextvars import ContextVar

from par_host import ParError, RunEvent, RunResult

_inside_run = ContextVar("inside_run", default=False)


class Runs:
    """The runs of one host."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[RunResult]] = set()
        self._by_request: dict[Hashable, asyncio.Task[RunResult]] = {}
        self._draining = False

    def start(self, work: Callable[[], Awaitable[RunResult]], request: Hashable | None) -> asyncio.Task[RunResult]:
        """A repeat of a `request` that is under way here waits for it, however long that takes."""
        nested = _inside_run.get()
        if self._draining and not (nested and self._tasks):  # a run that is finishing may still start others
            raise ParError(
                "The host is shutting down.",
                category="cancelled",
                code="host_stopping",
                retryable=True,
                remedy="Send the request to a running host.",
            )
        task = asyncio.create_task(self._run(work, None if nested else self._by_request.get(request)))
        self._tasks.add(task)
        if request is not None:
            self._by_request.setdefault(request, task)

        def forget(_: object) -> None:
            self._tasks.discard(task)
            if self._by_request.get(request) is task:
                del self._by_request[request]

        task.add_done_callback(forget)
        return task

    async def _run(self, work: Callable[[], Awaitable[RunResult]], first: asyncio.Task[RunResult] | None) -> RunResult:
        _inside_run.set(True)
        if first:
            await asyncio.wait([first])
        try:
            return await work()
        except Exception as error:
            raise ParError.wrap(error, "The turn")  # noqa: B904

    async def drain(self, timeout: float) -> None:
        self._draining = True
        deadline = asyncio.get_running_loop().time() + timeout
        while self._tasks and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)


async def outcome(task: Awaitable[RunResult]) -> RunResult:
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

    task: asyncio.Task[RunResult]

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self._events: deque[RunEvent] = deque()
        self._news = asyncio.Event()
        self._cancelled = False

    def follow(self, task: asyncio.Task[RunResult]) -> None:
        self.task = task
        task.add_done_callback(lambda _: self._news.set())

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

    async def result(self) -> RunResult:
        return await outcome(asyncio.shield(self.task))

    def cancel(self) -> None:
        if not self._cancelled:  # a second cancellation would cut the tools' cleanup short
            self._cancelled = True
            self.task.cancel()

    async def close(self) -> None:
        """Returns once the turn has ended in the log and its session is free."""
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody need ask for it now
        if not self.task.done():
            self.cancel()
            await asyncio.wait([self.task])
