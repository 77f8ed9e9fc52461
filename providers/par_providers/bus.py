"""`bus`: the events service. Each subscriber has a queue of its own, so a slow one delays no other."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from par_host import Context, Event, plugin

E = TypeVar("E", bound=Event)
logger = logging.getLogger("par_host.events")


class Config(BaseModel):
    queue_size: int = Field(default=10_000, ge=1, description="Events kept for a subscriber; then the oldest is lost.")
    drain_timeout: float = Field(default=5, ge=0, description="Seconds that subscribers get to catch up at shutdown.")


class _Subscriber:
    def __init__(self, kind: type[Event], handler: Callable[[Any], Any], size: int) -> None:
        self.kind, self.handler = kind, handler
        self.queue: deque[Event] = deque(maxlen=size)
        self.task: asyncio.Task[None] | None = None

    def offer(self, event: Event) -> None:
        self.queue.append(event)
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._deliver())

    async def _deliver(self) -> None:
        while self.queue:
            event = self.queue.popleft()
            try:
                if inspect.isawaitable(result := self.handler(event)):
                    await result
            except Exception:
                logger.exception("A subscriber failed on %s", event.type)


class Bus:
    def __init__(self, config: Config, subscribers: list[_Subscriber], owner: Context | None = None) -> None:
        self._config, self._subscribers, self._owner = config, subscribers, owner

    def bind(self, owner: Context) -> "Bus":
        return Bus(self._config, self._subscribers, owner)

    def wants(self, kind: type[Event]) -> bool:
        return bool(self._subscribers) and any(issubclass(kind, other.kind) for other in self._subscribers)

    def publish(self, event: Event) -> None:
        for subscriber in self._subscribers:
            if isinstance(event, subscriber.kind):
                subscriber.offer(event)

    def subscribe(self, kind: type[E], handler: Callable[[E], Awaitable[None] | None]) -> Callable[[], None]:
        subscriber = _Subscriber(kind, handler, self._config.queue_size)
        self._subscribers.append(subscriber)

        def unsubscribe() -> None:
            if subscriber in self._subscribers:
                self._subscribers.remove(subscriber)
                subscriber.queue.clear()

        async def finish() -> None:
            await self.settle([subscriber])
            unsubscribe()

        if self._owner:
            self._owner.on_stop(finish)
        return unsubscribe

    async def settle(self, subscribers: list[_Subscriber]) -> None:
        if tasks := [subscriber.task for subscriber in subscribers if subscriber.task]:
            _, late = await asyncio.wait(tasks, timeout=self._config.drain_timeout)
            for task in late:
                task.cancel()
            await asyncio.wait(tasks)


@plugin(provides="events")
async def bus(ctx: Context, config: Config) -> AsyncIterator[Bus]:
    subscribers: list[_Subscriber] = []
    service = Bus(config, subscribers)
    ctx.on_drain(lambda: service.settle(subscribers))  # the last to drain, while subscribers' plugins are still up
    yield service
    await service.settle(subscribers)
    subscribers.clear()
