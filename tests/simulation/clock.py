"""Processes on a virtual clock. Each is an event loop, and one thread runs them all in a fixed order."""

import asyncio
import gc
import heapq
import os
import random
import sys
import time
from collections import deque
from contextlib import contextmanager
from itertools import count

EPOCH = 1_800_000_000
_tasks = []


class Process(asyncio.AbstractEventLoop):
    """A killed one is never run again, so no `finally` block of it has any effect."""

    def __init__(self, clock, name):
        self._clock, self.name, self.is_alive = clock, name, True
        self.errors = []

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *args, context=None):
        self._clock.ready.append((self, handle := asyncio.Handle(callback, args, self, context)))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._clock.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle, clock = asyncio.TimerHandle(when, callback, args, self, context), self._clock
        heapq.heappush(clock.timers, (when, next(clock.order), self, handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **keys):
        _tasks.append(task := asyncio.Task(coro, loop=self, **keys))
        return task

    def run_in_executor(self, executor, func, *args):
        (done := self.create_future()).set_result(func(*args))
        return done

    def call_exception_handler(self, context):
        self.errors.append(f"{context['message']}: {context.get('exception')!r}")

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass


class Clock:
    def __init__(self):
        self.now, self.order = 0.0, count()
        self.ready, self.timers = deque(), []

    def run(self, main, limit):
        """Until the task is done. False if that takes over `limit` seconds, or the clock stands still."""
        ready, timers, current, steps = self.ready, self.timers, None, 0
        while not main.done():
            if not ready:
                if not timers or timers[0][0] > limit:
                    return False
                when, _, process, handle = heapq.heappop(timers)
                self.now = max(self.now, when) + 1e-7  # Without this, a wait for what is left of a deadline may spin.
            else:
                process, handle = ready.popleft()
            if process.is_alive and not handle.cancelled():
                if process is not current:
                    asyncio._set_running_loop(current := process)
                handle._run()
                if (steps := steps + 1) > 2_000_000:
                    return False
        return True


@contextmanager
def simulated(seed):
    """Gives a clock that is the only source of time, while all chance comes from the seed.

    Nothing is collected afterwards, since that would run the `finally` blocks of the dead. So simulate in a process of
    its own, and end that with `os._exit`.
    """
    clock, real = Clock(), (time.time_ns, time.time, time.monotonic, time.perf_counter, os.urandom)
    time.time_ns, time.time = lambda: EPOCH * 10**9 + int(clock.now * 1e9), lambda: EPOCH + clock.now
    time.monotonic = time.perf_counter = lambda: clock.now
    os.urandom = random.Random(seed).randbytes
    random.seed(seed)
    sys.set_asyncgen_hooks(finalizer=lambda generator: asyncio.create_task(generator.aclose()))
    gc.disable()
    try:
        yield clock
    finally:
        asyncio._set_running_loop(None)
        time.time_ns, time.time, time.monotonic, time.perf_counter, os.urandom = real
