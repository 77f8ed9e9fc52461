"""`Host`: a composition, checked when it is made and running inside `async with`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from par_host import forks
from par_host.arguments import Explaining, explained
from par_host.errors import CompositionError, Fault, ParError
from par_host.kernel import mounts
from par_host.kernel.composition import Composition, Origin
from par_host.kernel.context import ServiceAccess
from par_host.kernel.hooks import HostHooks
from par_host.kernel.lifecycle import Lifecycle
from par_host.kernel.mounts import Mount
from par_host.kernel.order import start_order
from par_host.services import PROTOCOLS, RESTRICTED
from par_host.services.scopes import check_name

Settings = Mapping[str, Any] | None


class Host(ServiceAccess):
    """Make one with `from_file` or `from_dict`, which raise `CompositionError` with every fault that they find.

    `overrides` maps dotted keys to values, laid over the composition. `instances` puts ready objects in place of
    services ("tools") or model providers ("providers.openai"); the host neither starts nor stops those.
    """

    def __init__(
        self, composition: Composition, overrides: Settings, instances: Settings, *, background: bool = True
    ) -> None:
        composition.add_overrides(overrides or {})
        selected = mounts.select(composition, instances or {}, load=True)
        self._order = start_order(composition, selected)
        self._worker = bool(composition.switch(("worker",), composition.tree.get("worker", False)))
        if composition.faults:
            raise CompositionError(list(dict.fromkeys(composition.faults)))
        self._mounts = [mount for mount in selected if mount in self._order]
        self._root, self._services, self._background = composition.root, {}, background
        self._life: Lifecycle | None = None
        self._views: dict[str, Any] = {}
        self.hooks = HostHooks()

    @classmethod
    @explained
    def from_file(cls, *paths: str | os.PathLike[str], overrides: Settings = None, instances: Settings = None) -> Self:
        """Later files are laid over earlier ones. The first, by default compose.toml, has `.par/` beside it."""
        return cls(Composition.of_files(paths), overrides, instances)

    @classmethod
    @explained
    def from_dict(cls, tree: Mapping[str, Any], *, overrides: Settings = None, instances: Settings = None) -> Self:
        """The same shape as the TOML, where `use` may also be a plugin itself. Paths start at the working directory."""
        if not isinstance(tree, Mapping):
            raise ParError(f"A {type(tree).__name__} is no composition.", remedy="Give a dict, or use Host.from_file.")
        composition = Composition(Path.cwd())
        composition.add(tree, Origin("from_dict", composition.root))
        return cls(composition, overrides, instances)

    @property
    def mounts(self) -> Sequence[Mount]:
        """In the order in which they start."""
        return tuple(self._order)

    @property
    def worker(self) -> bool:
        """Whether it may claim work that it did not start."""
        return self._worker

    async def start(self) -> None:
        """Start every plugin. If one fails, those that had started are stopped again."""
        self._check_not_forked()
        if self._life and not self._life.task.done():
            raise ParError("The host is running already.", code="host_running", remedy="Close it first.")
        self._life = Lifecycle(
            self._mounts, self._order, self._root, self.hooks, worker=self._worker, background=self._background
        )
        self._services, self._views = self._life.services, {}
        await self._life.wait_started()

    async def close(self) -> None:
        """Let running work finish, then stop every plugin. Failures are raised together, and only once.

        A plugin's own task cannot wait for that plugin's end, so there it begins the stop and returns.
        In a forked child this does nothing, since the host belongs to the parent.
        """
        if self._life:
            await self._life.close()

    async def erase(self, scope: str) -> None:
        """Delete all that any plugin keeps about one tenant. Every `erase_scope` hook runs, even if another fails."""
        self._check_not_forked()
        check_name("scope", scope)
        if not self._life or not self._services:
            raise _not_running()
        failures = []
        for link in self._life.hooks.chain("erase_scope", None):
            try:
                await link.call(scope)
            except Exception as error:
                failures.append(ParError.wrap(error, link.culprit, code="hook_failed"))
        if failures:
            message = f"The scope {scope!r} is only partly erased. {' '.join(map(str, failures))}"
            remedy, cause = "Then erase it again.", failures[0]
            raise ParError(message, category="external_failure", code="erase_incomplete", remedy=remedy) from cause

    async def check(self) -> list[Fault]:
        """What the plugins' `check_setup` hooks find. Every one runs, even if another fails."""
        if not self._life or not self._services:
            raise _not_running()
        faults = []
        for link in self._life.hooks.chain("check_setup", None):
            try:
                errors = [*(await link.call() or ())]
                if not all(isinstance(error, ParError) for error in errors):
                    raise TypeError("it must return a list of ParError")
            except Exception as error:
                errors = [ParError.wrap(error, link.culprit, code="hook_failed", quote=True)]
            mount = link.owner._mount
            for each in errors:
                key = ".".join(map(str, filter(None, (*mount.key, each.details.get("setting")))))
                faults.append(Fault(mount.file, key, each.message, each.remedy))
        return faults

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self._life:
            await self._life.close(quietly=kind is not None)

    def _check_not_forked(self) -> None:
        if self._life and self._life.is_forked:
            raise forks.host_forked()

    def _lookup(self, name: str) -> Any:
        self._check_not_forked()
        if name in RESTRICTED:
            allowed = " or ".join(f"host.{other}" for other in RESTRICTED[name][:2])
            raise _NotOnHost(f"{name} is not on the host.", category="permission_denied", remedy=f"Use {allowed}.")
        if name in self._services:
            if name not in self._views:
                is_given = any(mount.provides == name and mount.file == "instances" for mount in self._mounts)
                service, protocol = self._services[name], None if is_given else PROTOCOLS.get(name)
                self._views[name] = Explaining(name, service, protocol) if protocol else service
            return self._views[name]
        if name in (provided := [mount.provides for mount in self._mounts if mount.provides]):
            raise _not_running()
        raise ParError.unknown("service", name, provided, "Mount a plugin that provides it.")


class _NotOnHost(ParError, AttributeError):
    """So that `hasattr` answers no."""


def _not_running() -> ParError:
    return ParError("The host is not running.", code="host_not_running", remedy="Use it inside `async with`.")
