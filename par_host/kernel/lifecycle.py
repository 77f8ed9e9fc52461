"""Starting and stopping. The container holds the bindings; order and unwinding are done here."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from dependency_injector import providers as di  # not `containers`, which imports web frameworks

from par_host import forks
from par_host.deprecation import Watcher
from par_host.errors import ParError
from par_host.kernel.context import Context
from par_host.kernel.hooks import HookRegistry, HostHooks
from par_host.kernel.mounts import Mount, private_paths
from par_host.options import Options
from par_host.services import PROTOCOLS
from par_host.services.definition import check_instance
from par_host.services.events import Event, ShutdownCompleted, ShutdownInitiated
from par_host.services.providers import EmbeddingProvider, ModelProvider

SLOW_STOP = 10.0
"""Seconds after which a cleanup that still runs is named in the log."""
logger = logging.getLogger("par_host")
_inside: ContextVar[tuple["Lifecycle", ...]] = ContextVar("par_host.inside", default=())


class Lifecycle:
    """One life of a host. One task leads it, whichever tasks start and close the host."""

    def __init__(
        self, mounts: list[Mount], order: list[Mount], root: Path, own: HostHooks, *, worker: bool, background: bool
    ) -> None:
        self.services: dict[str, Any] = {}  # those that are up
        self._slots: dict[str, di.Dependency[Any]] = {m.provides: di.Dependency() for m in mounts if m.provides}
        self._deprecations = Watcher()
        self.hooks = HookRegistry(self._deprecations)
        shared = {"options": Options(mounts, root, self.hooks), "private": private_paths(mounts, root)}
        self._context = di.Factory(Context, mounts=mounts, root=root, worker=worker, hooks=self.hooks, **shared)
        application = Mount("plugins", "host", "host", "the application")
        own._serve(self._context(application, mounts=[*mounts, application], services={}).hooks)
        self._started: list[tuple[Context, asyncio.Event, asyncio.Task[None]]] = []
        self._failures: list[ParError] = []
        self._up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self.task = asyncio.create_task(self._live(order, background), name="par-host")
        self.task.add_done_callback(lambda _: self._deprecations.close())
        self.task.add_done_callback(lambda _: own._serve(None))
        self.is_forked = False
        forks.lives.add(self)

    def own_services(self) -> Iterator[Any]:
        """The services with a Protocol that this host has made, and each plugin's view of them."""
        mounts = [ctx._mount for ctx, _, _ in self._started if ctx._mount.file != "instances"]
        names = [m.provides for m in mounts if m.provides in PROTOCOLS or (m.plugin and m.plugin.protocol)]
        for table in self.services, *(ctx._views for ctx, _, _ in self._started):
            yield from (table[name] for name in names if name in table)

    async def wait_started(self) -> None:
        try:
            await asyncio.shield(self._up)
        except BaseException:
            if self._up.cancel():
                self.task.cancel()
            await self.close(quietly=True)
            raise

    async def close(self, *, quietly: bool = False) -> None:
        """`quietly` logs failures, so that they do not take the place of an exception already on its way."""
        if self.is_forked:
            return
        self._closing.set()
        if self in _inside.get():
            return
        await asyncio.wait([self.task])  # if the caller is cancelled, the stop goes on
        failures, self._failures = self._failures, []
        if quietly:
            for failure in failures:
                logger.warning("%s", failure)
        elif len(failures) == 1:
            raise failures[0]
        elif failures:
            message = f"{len(failures)} cleanups failed:" + "".join(f"\n  - {failure}" for failure in failures)
            raise ParError(message, category="internal", code="plugin_stop_failed") from ExceptionGroup("", failures)

    async def _live(self, order: list[Mount], background: bool) -> None:
        _inside.set((*_inside.get(), self))  # every task that a plugin starts inherits this
        try:
            for mount in order:
                await self._start(mount)
            self.hooks.check_pending()
            self._deprecations.publish_to(self.services.get("events"))
            for ctx, _, _ in self._started:
                for callback in ctx._ready if background and ctx._ready else ():
                    await _run(callback, ctx, "failed in on_ready", "plugin_start_failed")
                ctx._ready = None
            self._up.set_result(None)
            await self._closing.wait()
        except (Exception, asyncio.CancelledError) as error:
            if not self._up.done():
                self._up.set_exception(error)
        for ctx, _, _ in self._started:
            ctx.stopping = True
        self._announce(ShutdownInitiated)
        for ctx, _, _ in reversed(self._started):
            await self._clean(ctx, ctx._drain)
        for ctx, leave, task in reversed(self._started):
            if ctx._mount.provides == "events":  # the last moment at which anyone can be told
                self._announce(ShutdownCompleted)
            leave.set()
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])

    def _announce(self, kind: type[Event]) -> None:
        try:
            if (events := self.services.get("events")) is not None and events.wants(kind):
                events.publish(kind())
        except Exception:
            logger.exception("The events service failed on %s", kind.type)  # the stop must go on

    async def _start(self, mount: Mount) -> None:
        absent: di.Provider[Any] = di.Object(None)
        ctx = self._context(mount, services=di.Dict({name: self._slots.get(name, absent) for name in mount.uses})())
        up, leave = asyncio.get_running_loop().create_future(), asyncio.Event()
        task = asyncio.create_task(self._hold(mount, ctx, up, leave), name=f"par-host {mount.name}")
        self._started.append((ctx, leave, task))
        try:
            await up
        except BaseException:
            ctx._drain.clear()  # it never admitted any work
            if up.cancelled():
                task.cancel()
            raise

    async def _hold(self, mount: Mount, ctx: Context, up: asyncio.Future[None], leave: asyncio.Event) -> None:
        """Enter and leave a plugin in one task, as cancel scopes demand. In its own, so that they reach no other."""
        teardown = AsyncExitStack()
        try:
            await _run(partial(self._enter, mount, ctx, teardown), ctx, "failed to start", "plugin_start_failed")
            up.set_result(None)
        except Exception as error:
            if not up.done():
                up.set_exception(error)
        while not leave.is_set():
            try:
                await leave.wait()
            except asyncio.CancelledError:  # its task group crashed, or the loop is ending: stop all, in order
                self._closing.set()
        await self._clean(ctx, [teardown.aclose])
        await self._clean(ctx, ctx._stop)

    async def _enter(self, mount: Mount, ctx: Context, teardown: AsyncExitStack) -> None:
        assert mount.plugin
        self._deprecations.check_config(mount.config, mount.key)
        self._deprecations.check_config(mount.entries, (mount.provides or "",))
        instance = await teardown.enter_async_context(mount.plugin.running(ctx, mount.config))
        if mount.section == "providers":
            only_embeds = hasattr(instance, "embed") and not hasattr(instance, "complete")
            check_instance(instance, EmbeddingProvider if only_embeds else ModelProvider)
            ctx.on_stop(ctx.providers.register(mount.name, instance))
        elif name := mount.provides:
            check_instance(instance, PROTOCOLS.get(name, mount.plugin.protocol))
            self._slots[name].override(di.Object(instance))
            self.services[name] = self._slots[name]()
            ctx.on_stop(partial(self.services.__delitem__, name))

    async def _clean(self, ctx: Context, callbacks: list[Callable[[], Any]]) -> None:
        """Last added first. Every one runs, whatever the others raise."""
        while callbacks:
            slow = "Still waiting for %s to stop. If it awaits the work that called close(), that wait never ends."
            warning = asyncio.get_running_loop().call_later(SLOW_STOP, logger.warning, slow, ctx)
            try:
                await _run(callbacks.pop(), ctx, "failed to stop", "plugin_stop_failed")
            except ParError as failure:
                self._failures.append(failure)
            warning.cancel()


async def _run(callback: Callable[[], Any], ctx: Context, what: str, code: str) -> None:
    """Run a plugin's code. Even a CancelledError is its failure, such as from awaiting a task that it cancelled."""
    try:
        if inspect.isawaitable(result := callback()):
            await result
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        cause = ParError.wrap(error, "It", code=code, quote=True)
        failure = ParError(
            f"{ctx} {what}. {cause.message}", category=cause.category, code=cause.code, details=cause.details
        )
        failure.remedy, failure.retryable = cause.remedy or "Mend the plugin or its settings.", cause.retryable
        raise failure from error
