"""One subscriber's queue, and the two ways out of it: to a handler, or to an `async for`."""

import asyncio
import inspect
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import Context as Variables
from typing import Any, Self

from pydantic import BaseModel, Field

from par_host import Context, Event, ParError

logger = logging.getLogger("par_host.events")
BURST = 100
"""Events after which a handler that never waits gives the loop a turn."""


class Config(BaseModel):
    queue_size: int = Field(
        default=10_000, ge=1, description="Events kept for a subscriber; then the oldest is a dead letter."
    )
    max_attempts: int = Field(default=3, ge=1, description="Deliveries of one event to a handler that keeps failing.")
    initial_delay: float = Field(default=0.2, ge=0, description="Seconds before a redelivery, doubling each time.")
    max_delay: float = Field(default=30, ge=0, description="The longest wait before a redelivery, in seconds.")
    delivery_timeout: float = Field(default=30, gt=0, description="Seconds that an async handler gets for one event.")
    dead_letters: int = Field(default=1000, ge=0, description="Dead letters kept; then the oldest is forgotten.")
    drain_timeout: float = Field(default=5, ge=0, description="Seconds that subscribers get to catch up at shutdown.")


class Delivery:
    __slots__ = ("attempts", "erased", "error", "event")

    def __init__(self, event: Event) -> None:
        self.event, self.attempts = event, 0
        self.error: str | None = None
        self.erased = False  # An event of an erased tenant is still delivered, but never kept.


class Subscriber:
    """`give_up` makes a dead letter of a delivery, for a reason."""

    def __init__(
        self,
        name: str,
        kind: type[Event],
        where: Mapping[str, object],
        owner: Context | None,
        config: Config,
        give_up: Callable[["Subscriber", Delivery, str], None],
    ) -> None:
        self.name, self.kind, self.where, self.owner = name, kind, where, owner
        self.queue: deque[Delivery] = deque()
        self.current: Delivery | None = None
        self.ended = self._overflowed = False
        self._config, self._give_up = config, give_up
        self.news = asyncio.Event()

    def matches(self, event: Event) -> bool:
        return isinstance(event, self.kind) and (
            not self.where or all(getattr(event, field, None) == value for field, value in self.where.items())
        )

    def offer(self, event: Event) -> None:
        if not self.queue:
            self._overflowed = False
        elif len(self.queue) >= self._config.queue_size:
            if not self._overflowed:
                self._overflowed = True
                logger.warning("The subscriber %s is behind, and loses its oldest events", self.name)
            self._give_up(self, self.queue.popleft(), "overflow")
        self.queue.append(Delivery(event))
        self.wake()

    def wake(self) -> None:
        self.news.set()

    def end(self) -> None:
        self.ended = True
        self.news.set()


class Subscribers:
    """Each is filed under the first text that it filters on, so that an event passes by those of other sessions."""

    def __init__(self) -> None:
        self.kinds: tuple[type[Event], ...] = ()
        self._counts = Counter[type[Event]]()
        self._filed: dict[str, dict[str, dict[Subscriber, None]]] = {}
        """By field and value. Both are empty for those that filter on no text."""

    def __iter__(self) -> Iterator[Subscriber]:
        return iter([each for by_value in self._filed.values() for group in by_value.values() for each in group])

    def candidates(self, event: Event) -> list[Subscriber]:
        found: list[Subscriber] = []
        for field, by_value in self._filed.items():
            if isinstance(value := getattr(event, field, None) if field else "", str):
                found += by_value.get(value, ())
        return found

    def add(self, subscriber: Subscriber) -> None:
        field, value = _place(subscriber)
        self._filed.setdefault(field, {}).setdefault(value, {})[subscriber] = None
        self._count(subscriber.kind, 1)

    def discard(self, subscriber: Subscriber) -> None:
        field, value = _place(subscriber)
        if subscriber in (group := self._filed.get(field, {}).get(value, {})):
            del group[subscriber]
            if not group:
                del self._filed[field][value]
            self._count(subscriber.kind, -1)

    def _count(self, kind: type[Event], change: int) -> None:
        self._counts += Counter({kind: change})  # This drops a kind that nobody has any more.
        self.kinds = tuple(self._counts)


def _place(subscriber: Subscriber) -> tuple[str, str]:
    return next(((field, value) for field, value in subscriber.where.items() if isinstance(value, str)), ("", ""))


class Listener(Subscriber):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self.queue:
            if self.ended:
                raise StopAsyncIteration
            self.news.clear()
            await self.news.wait()
        return self.queue.popleft().event


class Handler(Subscriber):
    """It has a task only while it has events. `news` is set when it should wait for no more redeliveries."""

    function: Callable[[Any], Any]
    variables: Variables
    tasks: dict[asyncio.Task[None], "Handler"]
    _busy = False

    def wake(self) -> None:
        if not self._busy:
            self._busy = True
            task = asyncio.create_task(self._deliver_all(), context=self.variables.copy())
            self.tasks[task] = self
            task.add_done_callback(lambda done: self.tasks.pop(done, None))

    def end(self) -> None:
        super().end()
        self.queue.clear()

    def abandon(self) -> None:
        logger.warning("The subscriber %s did not catch up at shutdown", self.name)
        for delivery in filter(None, (self.current, *self.queue)):
            self._give_up(self, delivery, "shutdown")

    async def _deliver_all(self) -> None:
        count = 0
        try:
            while self.queue:
                self.current = self.queue.popleft()
                await self._deliver(self.current)
                self.current, count = None, count + 1
                if count % BURST == 0:
                    await asyncio.sleep(0)
        finally:
            self._busy, self.current = False, None

    async def _deliver(self, delivery: Delivery) -> None:
        config, delay = self._config, self._config.initial_delay
        while (failure := await self._attempt(delivery.event)) and not self.ended:
            (reason, error), delivery.attempts = failure, delivery.attempts + 1
            delivery.error = ParError.wrap(error, "The handler", quote=True).message
            if delivery.attempts >= config.max_attempts or self.news.is_set():
                logger.error("The subscriber %s failed on %s", self.name, delivery.event.type, exc_info=error)
                self._give_up(self, delivery, reason)
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(delay, config.max_delay)):
                    await self.news.wait()
            delay *= 2
            if self.ended:
                return

    async def _attempt(self, event: Event) -> tuple[str, BaseException] | None:
        limit = None
        try:
            if (result := self.function(event)) is not None and inspect.isawaitable(result):
                async with asyncio.timeout(self._config.delivery_timeout) as limit:
                    await result
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            return "timeout" if limit and limit.expired() else "failed", error
        return None
