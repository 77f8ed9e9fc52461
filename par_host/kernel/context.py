"""`Context`: all that a plugin can reach, and the owner of what it registers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from par_host.environment import Environment
from par_host.errors import ParError
from par_host.kernel.hooks import HookRegistry, Hooks
from par_host.kernel.mounts import Mount
from par_host.options import Options
from par_host.services import PROTOCOLS, Services
from par_host.services.definition import missing_members
from par_host.tables import M

T = TypeVar("T")
Callback = TypeVar("Callback", bound=Callable[[], Any])


class ServiceAccess(Services):
    """Services by attribute, by name or by Protocol."""

    _mounts: list[Mount]
    _services: Mapping[str, Any]
    """Those within reach. An optional one that is absent is None."""

    def _lookup(self, name: str) -> Any:
        raise NotImplementedError

    @overload
    def get(self, service: str) -> Any: ...

    @overload
    def get(self, service: Callable[..., T]) -> T: ...  # not type[T], which a type checker refuses a Protocol for

    def get(self, service: Any) -> Any:
        """A service, by its name or its Protocol."""
        if isinstance(service, str):
            return self._lookup(service)
        names = [name for name, protocol in PROTOCOLS.items() if protocol is service]
        names = names or [m.provides for m in self._mounts if m.provides and m.plugin and m.plugin.protocol is service]
        present = {name: found for name, found in self._services.items() if found is not None}
        names = names or [name for name, found in present.items() if service in type(found).__mro__]
        if not names:  # A ready object has no plugin to declare its Protocol, so its members must tell.
            ready = {m.provides for m in self._mounts if m.file == "instances"} - PROTOCOLS.keys()
            names = [name for name, found in present.items() if name in ready and not missing_members(found, service)]
        if len(names) == 1:
            return self._lookup(names[0])
        if not names and len(present) < len(self._services):
            return None  # an optional service that is not mounted
        cause = f"{'Several services' if names else 'No service'} within reach declares {service.__name__}."
        remedy = "Mount and require a plugin that has it as its `protocol`, or get the service by its name."
        raise ParError(cause, code="unknown_service", remedy=remedy)

    if not TYPE_CHECKING:  # so that a type checker still catches a misspelt attribute

        def __getattr__(self, name: str) -> Any:
            if name[:1] != "_" and (
                name in self._services or name in {*PROTOCOLS, *(m.provides for m in self._mounts)}
            ):
                return self._lookup(name)
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


class Context(ServiceAccess):
    """A plugin's view of the host: its declared services, its hooks, and the moments of its life."""

    def __init__(
        self,
        mount: Mount,
        mounts: list[Mount],
        root: Path,
        worker: bool,
        hooks: HookRegistry,
        options: Options,
        private: set[Path],
        services: dict[str, Any],
    ) -> None:
        self.name = mount.name
        """The mount's key, by which `options` address it."""
        self.root = root
        """The folder of the composition file."""
        self.private_paths = private
        """The files and folders that no tool may reach, such as the stores. All plugins share it, and may add to it."""
        self.worker = worker
        """Whether this host may claim work that it did not start."""
        self.stopping = False
        """True from the moment that the host begins to stop, before any plugin drains."""
        self.entries = mount.entries
        """For a plugin that declares `entries`: its service's tables, validated, by name."""
        self.hooks = Hooks(hooks, self)
        self._mount, self._mounts, self._services = mount, mounts, services
        self._options = options
        self._views: dict[str, Any] = {}
        self._ready: list[Callable[[], Any]] | None = []  # None once their moment has passed
        self._drain: list[Callable[[], Any]] = []
        self._stop: list[Callable[[], Any]] = []

    def on_ready(self, callback: Callback) -> Callback:
        """Call this once every plugin is up. Background work begins here."""
        if self._ready is None:
            remedy = "Call on_ready while the plugin starts, or begin the work directly."
            raise ParError(f"{self} added an on_ready after the host had started.", code="host_running", remedy=remedy)
        self._ready.append(callback)
        return callback

    def on_drain(self, callback: Callback) -> Callback:
        """Call this before any plugin stops: admit no more work, and await what is running."""
        self._drain.append(callback)
        return callback

    def on_stop(self, callback: Callback) -> Callback:
        """Call this after the plugin's teardown, or its failed start. The last one added runs first."""
        self._stop.append(callback)
        return callback

    def expand(self, text: str) -> str:
        """The text with each `${NAME}` and `${NAME:-default}` filled in, from the environment or the .env file."""
        return Environment(self.root).expand(text)

    def options(self, options: Mapping[str, Any], base: M) -> M:
        """The plugin's config with what a run's `options` say to this mount laid over it."""
        return self._options.lay_over(base, self._mount, options[self.name]) if self.name in options else base

    def on_options(self, check: Callable[[Any], object]) -> None:
        """Call this with the config as each agent or call would have it. It raises what the plugin cannot apply."""
        self._options.checks.append((self._mount, check))

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise if a run's `options` set something that no mounted plugin applies. What is not mounted may be off."""
        self._options.check(options)

    def _lookup(self, name: str) -> Any:
        if name not in self._views:
            if name not in self._services:
                cause = f"The plugin {self.name!r} uses the service {name!r} without declaring it."
                raise ParError(cause, code="undeclared_service", remedy=f'Write @plugin(requires=["{name}"]).')
            service = self._services[name]
            self._views[name] = service.bind(self) if callable(getattr(service, "bind", None)) else service
            if name in PROTOCOLS:
                setattr(self, name, self._views[name])  # the next use is a plain attribute
        return self._views[name]

    def __repr__(self) -> str:
        return str(self._mount)
