"""`bus`: the events service. Each subscriber has a queue of its own, so a slow one delays no other."""

import asyncio
import inspect
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from par_host import Context, Event, ParError, plugin

E = TypeVar("E", bound=Event)
logger = logging.getLogger("par_host.events")


class Config(BaseModel):
    queue_size: int = Field(default=10_000, ge=1, description="Events kept for a subscriber; then the oldest is lost.")
    drain_timeout: float = Field(default=5, ge=0, description="Seconds that subscribers get to catch up at shutdown.")


class _Subscriber:
    def __init__(self, kind: type[Event], handler: Callable[[Any], Any], size: int, owner: Context | None) -> None:
        self.kind, self.handler, self.owner = kind, handler, owner
        self.queue: deque[Event] = deque(maxlen=size)
        self.context = copy_context()  # a handler sees its own context variables, never a publisher's
        self.delivering = self.overflowed = False

    async def deliver(self) -> None:
        try:
            while self.queue:
                event = self.queue.popleft()
                try:
                    if inspect.isawaitable(result := self.handler(event)):
                        await result
                except (Exception, asyncio.CancelledError) as error:
                    if isinstance(error, asyncio.CancelledError) and (t := asyncio.current_task()) and t.cancelling():
                        raise
                    logger.exception("A subscriber failed on %s", event.type)
        finally:
            self.delivering = self.overflowed = False


class Bus:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._subscribers: list[_Subscriber] = []
        self._deliveries: dict[asyncio.Task[None], _Subscriber] = {}
        self._owner: Context | None = None

    def bind(self, owner: Context) -> "Bus":
        view = copy(self)
        view._owner = owner
        owner.on_stop(view.close)
        return view

    def wants(self, kind: type[Event]) -> bool:
        return bool(self._subscribers) and any(issubclass(kind, other.kind) for other in self._subscribers)

    def publish(self, event: Event) -> None:
        if threading.get_ident() != self._thread:  # as from a sync tool
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.publish, event)
            return
        for subscriber in self._subscribers:
            if isinstance(event, subscriber.kind):
                self._offer(subscriber, event)

    def subscribe(self, kind: type[E], handler: Callable[[E], Awaitable[None] | None]) -> Callable[[], None]:
        if not (isinstance(kind, type) and issubclass(kind, Event) and callable(handler)):
            remedy = "Give a subclass of Event and a function, as in subscribe(ModelFailed, print)."
            raise ParError(f"Cannot subscribe to {kind!r} with a {type(handler).__name__}.", remedy=remedy)
        subscriber = _Subscriber(kind, handler, self._config.queue_size, self._owner)
        self._subscribers.append(subscriber)
        return lambda: self._remove(subscriber)

    async def settle(self) -> None:
        """Wait for this view's subscribers to catch up. One that is still behind at the timeout is dropped."""
        deadline = self._loop.time() + self._config.drain_timeout
        while busy := {task: subscriber for task, subscriber in self._deliveries.items() if self._owns(subscriber)}:
            if (left := deadline - self._loop.time()) <= 0:
                for task, subscriber in busy.items():
                    logger.warning("A subscriber to %s did not catch up at shutdown", subscriber.kind.__name__)
                    self._remove(subscriber)
                    task.cancel()
            await asyncio.wait(busy, timeout=left if left > 0 else None)

    async def close(self) -> None:
        await self.settle()
        for subscriber in [subscriber for subscriber in self._subscribers if self._owns(subscriber)]:
            self._remove(subscriber)

    def _owns(self, subscriber: _Subscriber) -> bool:
        return self._owner in (None, subscriber.owner)

    def _offer(self, subscriber: _Subscriber, event: Event) -> None:
        if len(subscriber.queue) == subscriber.queue.maxlen and not subscriber.overflowed:
            subscriber.overflowed = True
            logger.warning("A subscriber to %s is behind, and loses its oldest events", subscriber.kind.__name__)
        subscriber.queue.append(event)
        if not subscriber.delivering:
            subscriber.delivering = True
            task = self._loop.create_task(subscriber.deliver(), context=subscriber.context)
            self._deliveries[task] = subscriber
            task.add_done_callback(self._deliveries.pop)

    def _remove(self, subscriber: _Subscriber) -> None:
        with suppress(ValueError):
            self._subscribers.remove(subscriber)
        subscriber.queue.clear()


@plugin(provides="events")
async def bus(ctx: Context, config: Config) -> AsyncIterator[Bus]:
    service = Bus(config)
    ctx.on_drain(service.settle)  # the last to drain, while subscribers' plugins are still up
    yield service
    await service.close()
