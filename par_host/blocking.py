"""`BlockingHost`: a host for code that does not await. It runs on a loop in a thread of its own."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Self

from par_host.errors import ParError
from par_host.forks import host_forked
from par_host.kernel.host import Host, Settings

POLL = 0.1
"""Seconds between looks for a Ctrl-C, which does not end a wait on every platform."""


class BlockingHost:
    """A `Host` whose services' methods block. Their async context managers and iterators become ordinary ones."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._loop: _Loop | None = None

    @classmethod
    def from_file(cls, *paths: str | os.PathLike[str], overrides: Settings = None, instances: Settings = None) -> Self:
        return cls(Host.from_file(*paths, overrides=overrides, instances=instances))

    @classmethod
    def from_dict(cls, tree: Mapping[str, Any], *, overrides: Settings = None, instances: Settings = None) -> Self:
        return cls(Host.from_dict(tree, overrides=overrides, instances=instances))

    def start(self) -> None:
        if self._loop and self._loop.is_forked:
            raise host_forked()
        if self._loop:
            raise ParError("The host is running already.", code="host_running", remedy="Close it first.")
        self._loop = loop = _Loop()
        try:
            loop.run(self._host.start)
        except BaseException:
            self._loop = None
            loop.stop()
            raise

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if (loop := self._loop) and not loop.is_forked:
            loop.check_caller()
            try:
                loop.run(partial(self._host.__aexit__, *exception))
            finally:
                self._loop = None
                loop.stop()

    def get(self, service: Any) -> Any:
        """A service, by its name or its Protocol."""
        return _Proxy(self._running(), self._host.get(service))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(Host, name):
            if self._loop or any(mount.provides == name for mount in self._host.mounts):
                return _Proxy(self._running(), getattr(self._host, name))
            raise AttributeError(f"BlockingHost has no attribute {name!r}")
        value = getattr(self._host, name)
        return _Proxy(self._running(), value) if callable(value) else value

    def _running(self) -> "_Loop":
        if self._loop is None:
            raise _not_running()
        return self._loop


class _Loop:
    def __init__(self) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._serve, name="par-host", daemon=True)
        self._thread.start()
        self._pid = os.getpid()

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def stop(self) -> None:
        self._soon(self._stopping.set)
        while self._thread.is_alive():
            self._thread.join(POLL)

    def check_caller(self) -> None:
        if self.is_forked:
            raise host_forked()
        if threading.current_thread() is self._thread:
            raise ParError(
                "A BlockingHost was called from its own event loop, which would then wait for itself.",
                code="blocking_in_loop",
                remedy="In an async tool, hook or subscriber, await the services of a plugin's `ctx`.",
            )

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work` on the loop, and await what it gives. An interrupt cancels that, and waits for its cleanup."""
        self.check_caller()
        outcome: Future[Any] = Future()
        task: asyncio.Task[None] | None = None

        async def perform() -> None:
            try:
                value = work()
                outcome.set_result(await value if inspect.isawaitable(value) else value)
            except BaseException as error:  # Even SystemExit is the caller's, and must not end the loop.
                outcome.set_exception(error)

        def begin() -> None:
            nonlocal task
            task = self._loop.create_task(perform())
            self._tasks.add(task)
            task.add_done_callback(end)

        def end(ended: asyncio.Task[None]) -> None:
            self._tasks.discard(ended)
            if not outcome.done():  # It was cancelled before it began.
                outcome.set_exception(_not_running())

        def cancel() -> None:
            if task:
                task.cancel()
            else:
                outcome.set_result(None)

        try:
            self._soon(begin)
            self._wait(outcome)
        except BaseException:
            self._soon(cancel)
            self._wait(outcome)
            raise
        if not outcome.done():
            raise _not_running()
        return outcome.result()

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop is closed, as `_wait` then finds.
            self._loop.call_soon_threadsafe(callback)

    def _wait(self, outcome: Future[Any]) -> None:
        while not outcome.done() and self._thread.is_alive():
            wait([outcome], POLL)


class _Block:
    """An async context manager, entered and left in one task as its task groups and context variables need."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._task: asyncio.Task[Any] | None = None

    async def enter(self) -> Any:
        loop = asyncio.get_running_loop()
        entered, self._left = loop.create_future(), loop.create_future()

        async def hold() -> Any:
            entered.set_result(await self._manager.__aenter__())
            try:
                exception = await self._left
            except asyncio.CancelledError as error:
                await self._manager.__aexit__(type(error), error, error.__traceback__)
                raise
            return await self._manager.__aexit__(*exception)

        self._task = loop.create_task(hold())
        await asyncio.wait([entered, self._task], return_when=asyncio.FIRST_COMPLETED)
        return entered.result() if entered.done() else self._task.result()

    async def leave(self, *exception: Any) -> Any:
        assert self._task
        if not self._left.done():
            self._left.set_result(exception)
        return await self._task

    async def abandon(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])


class _Proxy:
    """An object that belongs to the loop. Its plain methods and properties run there too: none is thread-safe."""

    def __init__(self, loop: _Loop, target: Any) -> None:
        self._loop, self._target = loop, target
        self._blocks: list[_Block] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._wrap(self._loop.run(lambda: getattr(self._target, name)))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        bare = {name: _unwrap(value) for name, value in keywords.items()}
        result = self._loop.run(partial(self._target, *map(_unwrap, arguments), **bare))
        # A decorator gives its function back, which must stay callable as it is.
        return result if any(result is given for given in arguments) else self._wrap(result)

    def __enter__(self) -> Any:
        self._loop.check_caller()
        block = _Block(self._target)
        try:
            value = self._loop.run(block.enter)
        except BaseException:
            self._loop.run(block.abandon)
            raise
        self._blocks.append(block)
        return self._wrap(value)

    def __exit__(self, *exception: Any) -> Any:
        if self._loop.is_forked:  # The parent leaves the block.
            return None
        return self._loop.run(partial(self._blocks.pop().leave, *exception))

    def __iter__(self) -> Iterator[Any]:
        return _Proxy(self._loop, self._loop.run(lambda: aiter(self._target)))

    def __next__(self) -> Any:
        try:
            return self._wrap(self._loop.run(lambda: anext(self._target)))
        except StopAsyncIteration:
            raise StopIteration from None

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"

    def _wrap(self, value: Any) -> Any:
        if type(value) in (list, tuple) and any(_is_async(item) for item in value):
            return type(value)(map(self._wrap, value))
        live = inspect.isroutine(value) or isinstance(value, partial) or _is_async(value)
        return _Proxy(self._loop, value) if live else value


def _is_async(value: object) -> bool:
    kind: type = value.__class__
    return _has_async_members(kind)


@lru_cache(maxsize=512)
def _has_async_members(kind: type) -> bool:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return (
        hasattr(kind, "__aiter__")
        or hasattr(kind, "__aenter__")
        or any(inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member) for member in members)
    )


def _unwrap(value: Any) -> Any:
    return value._target if isinstance(value, _Proxy) else value


def _not_running() -> ParError:
    return ParError("The host is not running.", code="host_not_running", remedy="Use it inside `with`.")
