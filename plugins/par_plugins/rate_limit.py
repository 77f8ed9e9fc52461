"""`rate_limit`: makes model calls wait for room in a sliding window."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal

from pydantic import BaseModel, Field

from par_host import Context, ModelRequest, ModelResponse, ParError, plugin

PRIORITY = 150
"""Inside `retry`, since a server counts every attempt."""


class Config(BaseModel):
    max_requests: int = Field(60, ge=1, description="Attempts that may begin in any one window.")
    window: float = Field(60, gt=0, allow_inf_nan=False, description="The sliding window's length in seconds.")
    per: Literal["provider", "model"] = Field("provider", description='What has a window: "provider" or "model".')
    per_scope: bool = Field(False, description="Give each scope windows of its own.")
    max_wait: float | None = Field(None, ge=0, description="Seconds after which a waiting call fails. Unset: never.")
    max_pause: float = Field(120, ge=0, description="A Retry-After of up to these seconds holds other calls back.")


class Window:
    """The attempts that began within `length` seconds, and the queue of those that want to."""

    def __init__(self, length: float) -> None:
        self._length = length
        self._expiries: deque[float] = deque()
        self._queue = asyncio.Lock()  # it is fair, and a waiter that is cancelled just leaves
        self._waiting = 0

    def idle(self, now: float) -> bool:
        return not self._waiting and not (self._expiries and self._expiries[-1] > now)

    async def enter(self, limit: int, paused_until: Callable[[], float]) -> None:
        expiries = self._expiries
        self._waiting += 1
        try:
            async with self._queue:
                while True:
                    now = monotonic()
                    while expiries and expiries[0] <= now:
                        expiries.popleft()
                    opens = max(expiries[-limit] if len(expiries) >= limit else now, paused_until())
                    if opens <= now:
                        expiries.append(now + self._length)
                        return
                    await asyncio.sleep(opens - now)
        finally:
            self._waiting -= 1


class Limiter:
    """Every window and pause. A target is a provider or a model."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, str | None, float], Window] = {}
        self._pauses: dict[str, float] = {}
        self._sweep_at = 64

    def enter(self, target: str, scope: str, config: Config) -> Awaitable[None]:
        key = (target, scope if config.per_scope else None, config.window)
        if key not in self._windows:
            self._sweep()
            self._windows[key] = Window(config.window)
        return self._windows[key].enter(config.max_requests, lambda: self._pauses.get(target, 0))

    def pause(self, target: str, seconds: float) -> None:
        """It holds for every scope, since they share the server."""
        now = monotonic()
        self._pauses = {name: until for name, until in self._pauses.items() if until > now}
        self._pauses[target] = max(self._pauses.get(target, 0), now + seconds)

    def _sweep(self) -> None:
        """Forget idle windows whenever their number has doubled, so that memory follows recent traffic."""
        if len(self._windows) >= self._sweep_at:
            now = monotonic()
            self._windows = {key: window for key, window in self._windows.items() if not window.idle(now)}
            self._sweep_at = max(64, 2 * len(self._windows))


@plugin
def rate_limit(ctx: Context, config: Config) -> None:
    limiter = Limiter()

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        chosen = ctx.options(request.run.options, config)
        target = request.provider if chosen.per == "provider" else request.model
        try:
            async with asyncio.timeout(chosen.max_wait):
                await limiter.enter(target, request.run.scope, chosen)
        except TimeoutError:
            raise ParError(  # not retryable, or `retry` would multiply the longest wait
                f"The rate limit of {target!r} left no room within {chosen.max_wait:g} seconds.",
                category="rate_limited",
                remedy=f"Try again later, or raise `max_wait` or `max_requests` in [plugins.{ctx.name}].",
            ) from None
        try:
            return await call_next(request)
        except ParError as error:
            asked = error.details.get("retry_after")
            if error.retryable and isinstance(asked, int | float) and asked <= chosen.max_pause:
                limiter.pause(target, asked)  # a longer wait would keep calls from failing over
            raise
