"""Finding due work: one listing for all kinds at each interval, and a queue for each kind."""

import asyncio
import contextvars
import heapq
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from par_host import Context, ParError, SessionHeader, SessionTip
from par_providers.runs import inbox, v1
from par_providers.runs.active import FINISHED, Key, Kind, Place, is_due, key_of, logger
from par_providers.runs.holder import NotYet

MAX_PASSED_OVER = 50
"""The run that has been due longest is next once this many others have gone ahead of it."""
_PROBES = 16
"""At each listing, the leases of this many runs that others hold are tried again."""
_ROWS_PER_INTERVAL, _MAX_INTERVALS = 500, 10
"""A longer listing is made that much more rarely, so that looking stays a small share of the CPU."""
_PRIORITIES_PER_LISTING = 1000


class Queue:
    """The due runs of one kind, by priority and then by how long they have been due."""

    def __init__(self) -> None:
        self.tips: dict[Key, SessionTip] = {}
        self.claimed = 0
        self._by_priority: list[tuple[float, int, Key]] = []
        self._by_time: list[tuple[int, Key]] = []
        self._passed_over = 0

    def clear(self) -> None:
        self.tips, self._by_priority, self._by_time = {}, [], []

    def push(self, key: Key, tip: SessionTip, priority: float) -> None:
        self.tips[key] = tip
        heapq.heappush(self._by_priority, (-priority, tip.wake_at or 0, key))
        heapq.heappush(self._by_time, (tip.wake_at or 0, key))

    def pop(self) -> SessionTip:
        heaps: tuple[list[Any], ...] = self._by_priority, self._by_time
        for heap in heaps:
            while heap[0][-1] not in self.tips:
                heapq.heappop(heap)
        oldest, key = self._by_time[0][-1], self._by_priority[0][-1]
        if key == oldest or self._passed_over >= MAX_PASSED_OVER:
            key, self._passed_over = oldest, 0
        else:
            self._passed_over += 1
        return self.tips.pop(key)


class Finder:
    """`claim` works on a due run, and says whether its lease was free. `deliver` passes on a request to a run."""

    def __init__(
        self,
        ctx: Context,
        kinds: dict[str, Kind],
        is_here: Callable[[Key], bool],
        claim: Callable[[SessionTip, Place], "asyncio.Task[bool]"],
        deliver: Callable[[SessionHeader], Awaitable[None]],
    ) -> None:
        self._ctx, self._kinds, self._is_here, self._claim, self._deliver = ctx, kinds, is_here, claim, deliver
        self.is_worker = False
        self.own: dict[Key, None] = {}
        """The runs that a host which is no worker has adopted."""
        self._queues: dict[str, Queue] = {}
        self._claimed: set[Key] = set()
        self._priorities: dict[Key, float] = {}
        self._elsewhere: dict[Key, None] = {}
        """Runs that another host holds, those tried longest ago first."""
        self._pauses: dict[Key, tuple[float, float]] = {}
        """For a run that could not be served: until when it is left alone, and for how long that is."""
        self._deliveries: dict[Key, asyncio.Task[None]] = {}
        self._task: asyncio.Task[None] | None = None

    @property
    def interval(self) -> float:
        return min((kind.poll_interval for kind in self._kinds.values()), default=0.5)

    def start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(), name="par-worker", context=contextvars.Context())

    async def close(self) -> None:
        while tasks := [task for task in (self._task, *self._deliveries.values()) if task and task.cancel()]:
            await asyncio.wait(tasks, timeout=1)  # A store's client may swallow a cancellation.

    async def offer(self, tip: SessionTip) -> None:
        """Queue a run that this host knows to be due, without waiting for a listing."""
        if is_due(tip) and self._wants(key := key_of(tip.header), tip):
            await self._learn_priority(key, tip)
            self._queue(tip.header.kind).push(key, tip, self._priorities.get(key, 0))
            self._fill(tip.header.kind)

    def deliver(self, source: SessionHeader) -> None:
        if (key := key_of(source)) not in self._deliveries:
            self._deliveries[key] = task = asyncio.create_task(self._delivered(source), context=contextvars.Context())
            task.add_done_callback(lambda _: self._deliveries.pop(key))

    async def _delivered(self, source: SessionHeader) -> None:
        try:
            await self._deliver(source)
        except ParError as error:
            logger.warning("A request to %r could not be met: %s", source.parent or source.id, error)
            self._pause(key_of(source))

    async def _poll(self) -> None:
        rows = 0
        while True:
            # The pause comes first, so that an application can register its tools and deps after the start.
            await asyncio.sleep(self.interval * min(max(rows / _ROWS_PER_INTERVAL, 1), _MAX_INTERVALS))
            claims = (self.is_worker or self.own) and not self._ctx.stopping
            if not (claims or any(kind.runs for kind in self._kinds.values())):
                return
            try:
                rows = len(due := await self._ctx.sessions.due(None if claims else inbox.KIND))
                await self._sort(due)
                await self._forget_one_own()
            except ParError as error:
                logger.warning("No work could be listed: %s", error)

    async def _sort(self, due: Sequence[SessionTip]) -> None:
        listed = {key_of(tip.header): tip for tip in due}
        for known in self._priorities, self._elsewhere, self._pauses:
            for key in known.keys() - listed.keys():
                del known[key]
        for key in list(islice(self._elsewhere, _PROBES)):
            del self._elsewhere[key]
        wanted = {key: tip for key, tip in listed.items() if key not in self._elsewhere and self._wants(key, tip)}
        unknown = [(key, tip) for key, tip in wanted.items() if key not in self._priorities]
        for key, tip in unknown[:_PRIORITIES_PER_LISTING]:
            await self._learn_priority(key, tip)
        for queue in self._queues.values():
            queue.clear()
        for key, tip in wanted.items():
            self._queue(tip.header.kind).push(key, tip, self._priorities.get(key, 0))
        for key, tip in listed.items():
            if (header := tip.header).kind == inbox.KIND or header.kind in v1.TICKET_KINDS:
                run = (header.scope, header.parent or "")
                may_take = self.is_worker or run in self.own or header.id.startswith(inbox.DELETION)
                is_ours = self._is_here(run) or (may_take and not self._ctx.stopping)
                if is_ours and not self._is_paused(key) and len(self._deliveries) < _PRIORITIES_PER_LISTING:
                    self.deliver(header)
        for name in self._queues:
            self._fill(name)

    def _wants(self, key: Key, tip: SessionTip) -> bool:
        if tip.header.kind not in self._kinds or not (self.is_worker or key in self.own) or self._ctx.stopping:
            return False
        return not (key in self._claimed or self._is_paused(key) or self._is_here(key))

    async def _learn_priority(self, key: Key, tip: SessionTip) -> None:
        priority = getattr(self._kinds[tip.header.kind].handler, "priority", None)
        if priority and key not in self._priorities and not self._ctx.stopping:
            self._priorities[key] = 0
            try:
                self._priorities[key] = float(await priority(tip.header))
            except ParError:
                pass  # Claiming it will report what is wrong with it.
            except Exception as error:  # One listing serves all kinds, so no handler's fault may end it.
                logger.warning("The priority of the run %r is taken as 0: %r", tip.header.id, error)

    def _queue(self, name: str) -> Queue:
        return self._queues.get(name) or self._queues.setdefault(name, Queue())

    def _fill(self, name: str) -> None:
        queue, kind = self._queues[name], self._kinds.get(name)
        while kind and queue.tips and queue.claimed < kind.concurrency and not self._ctx.stopping:
            if (key := key_of((tip := queue.pop()).header)) not in self._claimed:
                queue.claimed += 1
                self._claimed.add(key)
                place = Place(partial(self._count, name))
                self._claim(tip, place).add_done_callback(partial(self._served, tip, place))

    def _count(self, name: str, change: int) -> None:
        self._queues[name].claimed += change
        self._fill(name)

    def _served(self, tip: SessionTip, place: Place, task: "asyncio.Task[bool]") -> None:
        self._claimed.discard(key := key_of(tip.header))
        if task.cancelled():
            pass
        elif isinstance(error := task.exception(), NotYet):
            self._pauses[key] = time.monotonic() + error.args[0], 0
        elif error:
            logger.warning("The work on %r could not be recorded: %s", tip.header.id, error)
            self._pause(key)
        elif tip.status == "running":
            if task.result():  # Its holder has died, and so may have left more behind.
                self._elsewhere.clear()
            else:
                self._elsewhere[key] = None
        place.leave()

    def _is_paused(self, key: Key) -> bool:
        return key in self._pauses and self._pauses[key][0] > time.monotonic()

    def _pause(self, key: Key) -> None:
        seconds = min(max(2 * self._pauses.get(key, (0, 0))[1], 1), 60)
        self._pauses[key] = time.monotonic() + seconds, seconds

    async def _forget_one_own(self) -> None:
        """Another host may have ended an adopted run, and then no listing would ever show it."""
        if key := next((key for key in self.own if key not in self._claimed), None):
            del self.own[key]
            self.own[key] = None
            try:
                tip = await self._ctx.sessions.tip(key[1], scope=key[0])
            except ParError as error:
                if error.code != "session_not_found":
                    raise
            else:
                if tip.status not in FINISHED or tip.wake_at is not None:
                    return
            self.own.pop(key, None)
