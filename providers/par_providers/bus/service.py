"""Who gets which event, what nobody took, and the end of subscriptions."""

import asyncio
import threading
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context as Variables
from contextvars import copy_context
from copy import copy
from typing import TypeVar

from par_host import Context, DeadLetter, Event, ParError, new_id, now_ms
from par_providers.bus.subscribers import Config, Delivery, Handler, Listener, Subscriber, Subscribers

E = TypeVar("E", bound=Event)
GRACE = 0.5
"""Seconds that a cancelled handler gets to unwind, before shutdown goes on without it."""


class DeliveryStats:
    """The counts and the dead letters, which every view of a bus shares."""

    def __init__(self, size: int) -> None:
        self.published, self.dropped, self._size = 0, Counter[str](), size
        self.letters: OrderedDict[str, tuple[DeadLetter, Subscriber]] = OrderedDict()

    def add(self, subscriber: Subscriber, delivery: Delivery, reason: str) -> None:
        self.dropped[reason] += 1
        if not delivery.erased:
            id, name = new_id("dead"), subscriber.name
            letter = DeadLetter(id, delivery.event, name, reason, delivery.error, delivery.attempts, now_ms())
            self.letters[id] = letter, subscriber
            if len(self.letters) > self._size:
                self.letters.popitem(last=False)


class Bus:
    def __init__(self, config: Config) -> None:
        self._config, self._stats = config, DeliveryStats(config.dead_letters)
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._subscribers = Subscribers()
        self._tasks: dict[asyncio.Task[None], Handler] = {}
        self._owner: Context | None = None
        self._variables = Variables()  # A handler belongs to no run or session, so its context is empty.
        for variable, value in copy_context().items():
            if variable.name.startswith("par_host."):
                self._variables.run(variable.set, value)

    def bind(self, owner: Context) -> "Bus":
        view = copy(self)
        view._owner = owner
        owner.on_stop(view.close)
        return view

    @property
    def published(self) -> int:
        return self._stats.published

    @property
    def dropped(self) -> Mapping[str, int]:
        return dict(self._stats.dropped)

    def wants(self, kind: type[Event]) -> bool:
        return issubclass(kind, self._subscribers.kinds)

    def publish(self, event: Event) -> None:
        if threading.get_ident() != self._thread:  # A synchronous tool publishes from another thread.
            with suppress(RuntimeError):  # The loop may have closed.
                self._loop.call_soon_threadsafe(self.publish, event)
            return
        self._stats.published += 1
        for subscriber in self._subscribers.candidates(event):
            if subscriber.matches(event):
                subscriber.offer(event)

    def subscribe(
        self, kind: type[E], handler: Callable[[E], Awaitable[None] | None], /, **where: object
    ) -> Callable[[], None]:
        _check(kind, where)
        if not callable(handler):
            raise ParError(f"A {type(handler).__name__} cannot handle events.", remedy=_USAGE)
        name = self._name(getattr(handler, "__qualname__", type(handler).__name__))
        subscriber = Handler(name, kind, where, self._owner, self._config, self._stats.add)
        subscriber.function, subscriber.variables, subscriber.tasks = handler, self._variables, self._tasks
        self._subscribers.add(subscriber)
        return lambda: self._remove(subscriber)

    @asynccontextmanager
    async def listen(self, kind: type[E], /, **where: object) -> AsyncIterator[AsyncIterator[E]]:
        _check(kind, where)
        name = self._name(f"listen({kind.__name__})")
        listener = Listener(name, kind, where, self._owner, self._config, self._stats.add)
        self._subscribers.add(listener)
        try:
            yield listener
        finally:
            self._remove(listener)
            listener.queue.clear()

    def dead_letters(self) -> Sequence[DeadLetter]:
        return [letter for letter, _ in self._stats.letters.values()]

    def replay(self, letter_id: str) -> None:
        if not isinstance(letter_id, str) or letter_id not in self._stats.letters:
            remedy = "Give the `id` of one that dead_letters() lists now."
            raise ParError("There is no such dead letter.", code="unknown_dead_letter", remedy=remedy)
        letter, subscriber = self._stats.letters[letter_id]
        if subscriber.ended:
            remedy = "Handle the letter's `event` yourself."
            raise ParError(f"The subscriber {subscriber.name} has left.", code="subscriber_gone", remedy=remedy)
        del self._stats.letters[letter_id]
        subscriber.offer(letter.event)

    def erase(self, scope: str) -> None:
        for letter in self.dead_letters():
            if letter.event.scope == scope:
                del self._stats.letters[letter.id]
        for subscriber in self._subscribers:
            for delivery in filter(None, (subscriber.current, *subscriber.queue)):
                delivery.erased |= delivery.event.scope == scope

    async def settle(self) -> None:
        """Wait for this view's handlers to catch up, with no backoff. One still behind at the timeout is dropped."""
        deadline = self._loop.time() + self._config.drain_timeout
        for subscriber in filter(self._owns, self._subscribers):
            subscriber.news.set()
        while busy := {task: handler for task, handler in self._tasks.items() if self._owns(handler)}:
            if (left := deadline - self._loop.time()) > 0:
                await asyncio.wait(busy, timeout=left)
                continue
            for task, handler in busy.items():
                handler.abandon()
                self._remove(handler)
                del self._tasks[task]  # A handler that ignores its cancellation is not waited for again.
                task.cancel()
            await asyncio.wait(busy, timeout=GRACE)

    async def close(self) -> None:
        await self.settle()
        for subscriber in list(filter(self._owns, self._subscribers)):
            self._remove(subscriber)

    def _name(self, name: str) -> str:
        return f"{self._owner.name}: {name}" if self._owner else name

    def _owns(self, subscriber: Subscriber) -> bool:
        return self._owner in (None, subscriber.owner)

    def _remove(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)
        subscriber.end()


_USAGE = "Give a subclass of Event and a function, as in subscribe(ModelFailed, print)."


def _check(kind: type[Event], where: Mapping[str, object]) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Event)):
        raise ParError(f"Cannot subscribe to {kind!r}.", remedy=_USAGE)
    for field in where:
        if field not in kind.model_fields:
            raise ParError.unknown("field", field, kind.model_fields, f"Filter on a field of {kind.__name__}.")
