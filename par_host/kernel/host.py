"""`Host`: a composition, checked when it is made and running inside `async with`."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from par_host.errors import CompositionError, ParError
from par_host.kernel import mounts
from par_host.kernel.composition import Composition, Origin
from par_host.kernel.context import ServiceAccess
from par_host.kernel.lifecycle import Lifecycle
from par_host.kernel.mounts import Mount
from par_host.kernel.order import start_order
from par_host.services import RESTRICTED

logger = logging.getLogger("par_host")
Settings = Mapping[str, Any] | None


class Host(ServiceAccess):
    """Make one with `from_file` or `from_dict`, which raise `CompositionError` with every fault that they find.

    `overrides` maps dotted keys to values, laid over the composition. `instances` puts ready objects in place of
    services ("tools") or model providers ("providers.openai"); the host neither starts nor stops those.
    """

    def __init__(self, composition: Composition, overrides: Settings, instances: Settings) -> None:
        self._mounts = []
        composition.add_overrides(overrides or {})
        if composition.faults:  # with a layer missing, further faults might be its echo
            raise CompositionError(composition.faults)
        for mount, table in mounts.select(composition, instances or {}):
            mounts.load(composition, mount, table)
            self._mounts.append(mount)
        self._order = start_order(composition, self._mounts)
        if composition.faults:
            raise CompositionError(list(dict.fromkeys(composition.faults)))
        self._root = composition.root
        self._life: Lifecycle | None = None
        self._owner: asyncio.Task[list[ParError]] | None = None
        self._closing = asyncio.Event()

    @classmethod
    def from_file(cls, *paths: str | os.PathLike[str], overrides: Settings = None, instances: Settings = None) -> Self:
        """Later files are laid over earlier ones. The first, by default compose.toml, has `.par/` beside it."""
        return cls(compose(paths), overrides, instances)

    @classmethod
    def from_dict(cls, tree: Mapping[str, Any], *, overrides: Settings = None, instances: Settings = None) -> Self:
        """The same shape as the TOML, where `use` may also be a plugin itself. Paths start at the working directory."""
        composition = Composition(Path.cwd())
        composition.add(tree, Origin("from_dict", composition.root))
        return cls(composition, overrides, instances)

    @property
    def mounts(self) -> Sequence[Mount]:
        """In the order in which they start."""
        return tuple(self._order)

    async def start(self) -> None:
        """Start every plugin. If one fails, those that had started are stopped again."""
        if self._owner and not self._owner.done():
            raise ParError("The host is running already.", code="host_running", remedy="Close it first.")
        self._life = life = Lifecycle(self._mounts, self._order, self._root)
        self._closing = asyncio.Event()
        started = asyncio.get_running_loop().create_future()
        self._owner = owner = asyncio.create_task(self._live(life, started), name="par-host")
        try:
            await asyncio.shield(started)
        except BaseException:
            if started.cancel():
                owner.cancel()
            self._closing.set()
            await asyncio.wait([owner])
            for failure in [] if owner.cancelled() else owner.result():
                logger.warning("%s", failure)
            self._owner = None
            raise

    async def _live(self, life: Lifecycle, started: asyncio.Future[None]) -> list[ParError]:
        """The one task that enters and leaves every plugin, whichever tasks start and close the host."""
        try:
            await life.start()
            started.set_result(None)
            await self._closing.wait()
        except (Exception, asyncio.CancelledError) as error:
            if not started.done():
                started.set_exception(error)
        failures = await life.stop()
        self._life = None
        return failures

    async def close(self) -> None:
        """Let running work finish, then stop every plugin. Failures are raised together, and only once."""
        if (owner := self._owner) is None:
            return
        self._closing.set()
        failures = await asyncio.shield(owner)
        if self._owner is not owner:  # another close was waiting too, and has reported
            return
        self._owner = None
        if len(failures) == 1:
            raise failures[0]
        if failures:
            listing = "".join(f"\n  - {failure}" for failure in failures)
            raise ParError(
                f"{len(failures)} cleanups failed:{listing}", category="internal", code="plugin_stop_failed"
            ) from ExceptionGroup("cleanups", failures)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _lookup(self, name: str) -> Any:
        if name in RESTRICTED:
            allowed = " or ".join(f"host.{other}" for other in RESTRICTED[name])
            raise _NotOnHost(f"{name} is not on the host.", category="permission_denied", remedy=f"Use {allowed}.")
        return self._service(name)

    def _service(self, name: str) -> Any:
        if self._life and name not in self._life.slots:
            raise ParError.unknown("service", name, self._life.slots, "Mount a plugin that provides it.")
        if self._life is None or not self._life.slots[name].overridden:
            raise ParError("The host is not running.", code="host_not_running", remedy="Use it inside `async with`.")
        return self._life.slots[name]()

    def _reachable(self) -> Mapping[str, object]:
        return {m.provides: self._service(m.provides) for m in self._mounts if m.provides}


class _NotOnHost(ParError, AttributeError):
    """So that `hasattr` answers no."""


def compose(paths: Sequence[str | os.PathLike[str]]) -> Composition:
    files = [Path(path) for path in paths or ["compose.toml"]]
    composition = Composition(files[0].absolute().parent)
    for file in files:
        composition.add_file(file)
    return composition
