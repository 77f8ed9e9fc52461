"""Starting and stopping. The container holds the bindings; order and unwinding are done here."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from dependency_injector import providers as di  # not `containers`, which imports web frameworks

from par_host.errors import ParError
from par_host.kernel.context import Context
from par_host.kernel.hooks import HookRegistry
from par_host.kernel.mounts import Mount
from par_host.kernel.plugin import missing_members
from par_host.services import PROTOCOLS
from par_host.services.hooks import HOOKS
from par_host.services.providers import ModelProvider


class Lifecycle:
    """One life of a host. `start` and `stop` must run in one task, as libraries with cancel scopes demand."""

    def __init__(self, mounts: list[Mount], order: list[Mount], root: Path) -> None:
        self._mounts, self._order, self._root = mounts, order, root
        self.slots: dict[str, di.Dependency[Any]] = {m.provides: di.Dependency() for m in mounts if m.provides}
        self.hooks = HookRegistry()
        self._started: list[tuple[Context, AsyncExitStack]] = []
        for spec in HOOKS:
            self.hooks.define(spec)

    async def start(self) -> None:
        """On failure, the caller unwinds with `stop`."""
        for mount in self._order:
            try:
                await self._start(mount)
            except (Exception, SystemExit) as error:
                raise _failure(f"{mount} failed to start", "plugin_start_failed", error) from error
        self.hooks.check_pending()
        for ctx, _ in self._started:
            for callback in ctx._ready:
                try:
                    await _call(callback)
                except Exception as error:
                    raise _failure(f"{ctx} failed in on_ready", "plugin_start_failed", error) from error

    async def _start(self, mount: Mount) -> None:
        assert mount.plugin
        absent: di.Provider[Any] = di.Object(None)
        needs = {name: self.slots.get(name, absent) for name in (*mount.requires, *mount.plugin.optional)}
        ctx = di.Factory(Context, mount, self._mounts, self._root, self.hooks, services=di.Dict(needs))()
        teardown = AsyncExitStack()
        self._started.append((ctx, teardown))
        try:
            instance = await teardown.enter_async_context(mount.plugin.running(ctx, mount.config))
        except BaseException:
            ctx._drain.clear()  # it never admitted any work
            raise
        if mount.section == "providers":
            _check_instance(instance, ModelProvider)
            ctx.on_stop(ctx.providers.register(mount.name, instance))
        elif mount.provides:
            _check_instance(instance, PROTOCOLS.get(mount.provides, mount.plugin.protocol))
            self.slots[mount.provides].override(di.Object(instance))
            ctx.on_stop(self.slots[mount.provides].reset_override)

    async def stop(self) -> list[ParError]:
        """Drain all, then stop each, last started first. Every cleanup runs; their failures are returned."""
        failures = []

        async def attempt(ctx: Context, callback: Callable[[], Any]) -> None:
            try:
                await _call(callback)
            except (Exception, asyncio.CancelledError) as error:  # such as from awaiting a task that it cancelled
                failures.append(_failure(f"{ctx} failed to stop", "plugin_stop_failed", error))

        for ctx, _ in reversed(self._started):
            while ctx._drain:
                await attempt(ctx, ctx._drain.pop())
        while self._started:
            ctx, teardown = self._started.pop()
            await attempt(ctx, teardown.aclose)
            while ctx._stop:
                await attempt(ctx, ctx._stop.pop())
        return failures


async def _call(callback: Callable[[], Any]) -> None:
    if inspect.isawaitable(result := callback()):
        await result


def _check_instance(instance: object, protocol: type | None) -> None:
    if instance is None:
        raise ParError("It gave no instance.", remedy="Yield the service or model provider.")
    if protocol and (missing := missing_members(instance, protocol)):
        raise ParError(
            f"Its {type(instance).__name__} does not satisfy {protocol.__name__}.",
            remedy=f"Implement {', '.join(missing)}.",
        )


def _failure(what: str, code: str, error: BaseException) -> ParError:
    if isinstance(error, ParError):
        failure = ParError(f"{what}: {error.message}", category=error.category, code=error.code, remedy=error.remedy)
    else:
        message = f"{what}: {type(error).__name__}: {str(error).rstrip('.')}."
        remedy = "Mend the plugin or its settings, or set enabled = false."
        failure = ParError(message, category="internal", code=code, remedy=remedy)
    failure.__cause__ = error
    return failure
