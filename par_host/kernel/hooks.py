"""Hooks. pluggy holds and validates them; it cannot await, so the calling is done here."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Set
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import pluggy

from par_host.deprecation import Watcher
from par_host.errors import ParError
from par_host.services.hooks import HOOKS

if TYPE_CHECKING:
    from par_host.kernel.context import Context
    from par_host.kernel.mounts import Mount

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
_specify, _implement = pluggy.HookspecMarker("par_host"), pluggy.HookimplMarker("par_host")


class _Link(NamedTuple):
    owner: "Context"
    culprit: str
    call: Callable[..., Any]  # takes all of the hook's arguments, in order
    always: bool


class HookRegistry:
    """Every hook of one host."""

    def __init__(self, deprecations: Watcher) -> None:
        self._deprecations = deprecations
        self._manager = pluggy.PluginManager("par_host")
        self._owners: dict[Any, tuple[int, int, Context, bool]] = {}
        self._chains: dict[str, list[_Link]] = {}
        self._all_defined = False
        self.of_host: set[str] = set()
        for spec in HOOKS:
            self.define(spec)

    def define(self, spec: Callable[..., Any]) -> None:
        try:
            self._manager.add_hookspecs(_holding(spec, _specify))
        except pluggy.PluginValidationError as error:
            raise _refusal(f"{self._owners[error.plugin][2]} has a wrong {spec.__name__} hook", error) from error
        except ValueError as error:
            raise _refusal(f"The hook {spec.__name__} cannot be defined", error) from error

    def add(self, function: Callable[..., Any], priority: int, owner: "Context", always: bool) -> None:
        holder = _holding(function, _implement)
        if self._all_defined:
            self._deprecations.check_hook(self._caller(holder.__name__).spec.function.__wrapped__, owner)
        self._owners[holder] = (priority, owner._mounts.index(owner._mount), owner, always)
        try:
            self._manager.register(holder, f"{owner.name}@{id(holder)}")
        except pluggy.PluginValidationError as error:
            takes = ", ".join(self._caller(holder.__name__).spec.argnames)
            raise _refusal(f"The hook {holder.__name__} takes only ({takes})", error) from error
        self._chains.clear()
        owner.on_stop(self._chains.clear)
        owner.on_stop(partial(self._manager.unregister, holder))

    def switchable(self, mount: "Mount") -> set[str]:
        """The names of its hooks that `options` can switch off."""
        return {held.__name__ for held, own in self._owners.items() if own[2]._mount is mount and not own[3]}

    def check_pending(self) -> None:
        """Once every plugin is up, a hook that nobody defined is a misspelling."""
        self._all_defined = True
        for name, caller in vars(self._manager.hook).items():
            for hook in caller.get_hookimpls():
                owner = self._owners[hook.plugin][2]
                if not caller.has_spec():
                    self._caller(name, f"It was added by {owner}.")
                self._deprecations.check_hook(caller.spec.function.__wrapped__, owner)

    def _caller(self, name: str, remedy: str = "A plugin defines a new one with ctx.hooks.define.") -> Any:
        defined = {other: caller for other, caller in vars(self._manager.hook).items() if caller.has_spec()}
        if name not in defined:
            raise ParError.unknown("hook", name, defined, remedy)
        return defined[name]

    def chain(self, name: str, options: Mapping[str, Any] | None) -> list[_Link]:
        """By priority, then composition order, then order of adding; without the mounts that are switched off."""
        if (links := self._chains.get(name)) is None:
            caller, links = self._caller(name), []
            for hook in sorted(caller.get_hookimpls(), key=lambda hook: self._owners[hook.plugin][:2]):
                _, _, owner, always = self._owners[hook.plugin]
                call = _adapted(hook.function.__wrapped__, hook.argnames, caller.spec.argnames)
                links.append(_Link(owner, f"The {name} hook of {owner.name!r}", call, always))
            self._chains[name] = links
        if not options:
            return links
        return [link for link in links if link.always or options.get(link.owner.name) is not False]


class Hooks:
    """`ctx.hooks`. Calls take a run's `options`, and pass over the hooks of each mount that these switch off."""

    def __init__(self, registry: HookRegistry, owner: "Context") -> None:
        self._registry, self._owner = registry, owner

    @overload
    def add(self, function: F, /, *, priority: int = 0, always: bool = False) -> F: ...

    @overload
    def add(self, /, *, priority: int = 0, always: bool = False) -> Callable[[F], F]: ...

    def add(self, function: Any = None, /, *, priority: int = 0, always: bool = False) -> Any:
        """Implement the hook that the function is named after. A lower priority runs first, and is outermost.

        With `always`, it runs even where `options` switch the mount off.
        """
        if function is None:
            return partial(self.add, priority=priority, always=always)
        self._registry.add(function, priority, self._owner, always)
        return function

    def define(self, spec: F) -> F:
        """Offer a new hook, with this function's name and parameters."""
        self._registry.define(spec)
        return spec

    @property
    def of_host(self) -> Set[str]:
        """The names of the hooks that the application has added, which another process may lack."""
        return self._registry.of_host

    def has(self, name: str) -> bool:
        """Whether any plugin implements this hook."""
        return bool(self._registry.chain(name, None))

    async def call(self, name: str, *arguments: Any, options: Mapping[str, Any] | None = None) -> list[Any]:
        """Await each implementation in turn, and return their results."""
        results = []
        for link in self._registry.chain(name, options):
            try:
                results.append(await link.call(*arguments))
            except Exception as error:
                raise ParError.wrap(error, link.culprit, code="hook_failed")  # noqa: B904
        return results

    async def collect(self, name: str, *arguments: Any) -> list[tuple[str, Any]]:
        """As `call`, with the name of its mount before each result."""
        mounts = [link.owner.name for link in self._registry.chain(name, None)]
        return list(zip(mounts, await self.call(name, *arguments), strict=True))

    def wrap(
        self,
        name: str,
        value: T,
        innermost: Callable[[T], Awaitable[R]],
        *,
        options: Mapping[str, Any] | None = None,
        hand_on: Callable[[T, bool], T] | None = None,
    ) -> Awaitable[R]:
        """Run a `(value, call_next)` hook around `innermost`.

        `hand_on(value, again)` sees what a wrapper gives to `call_next`, and returns what the next one gets.
        """
        links = self._registry.chain(name, options)
        return _descend(links, 0, value, innermost, hand_on) if links else innermost(value)


class HostHooks:
    """`host.hooks`: the application's own, which no `options` switch off."""

    def __init__(self) -> None:
        self._early: list[tuple[Callable[..., Any], int]] = []
        self._hooks: Hooks | None = None

    @overload
    def add(self, function: F, /, *, priority: int = 0) -> F: ...

    @overload
    def add(self, /, *, priority: int = 0) -> Callable[[F], F]: ...

    def add(self, function: Any = None, /, *, priority: int = 0) -> Any:
        """As `ctx.hooks.add`. One that is added while the host runs lasts until it stops."""
        if function is None:
            return partial(self.add, priority=priority)
        if self._hooks is None:
            self._early.append((function, priority))
        else:
            self._hooks.add(function, priority=priority, always=True)
            self._hooks._registry.of_host.add(function.__name__)
        return function

    def _serve(self, hooks: Hooks | None) -> None:
        self._hooks = hooks
        for function, priority in self._early if hooks else ():
            self.add(function, priority=priority)


async def _descend(links: list[_Link], depth: int, value: Any, innermost: Callable[[Any], Any], hand_on: Any) -> Any:
    again = False

    def call_next(inner: Any) -> Any:
        nonlocal again
        if hand_on:
            inner, again = hand_on(inner, again), True
        return _descend(links, depth + 1, inner, innermost, hand_on) if depth + 1 < len(links) else innermost(inner)

    try:
        result = await links[depth].call(value, call_next)
    except Exception as error:
        raise ParError.wrap(error, links[depth].culprit, code="hook_failed")  # noqa: B904
    if result is None:
        message = f"{links[depth].culprit} returned nothing."
        raise ParError(message, category="internal", code="hook_failed", remedy="Return what call_next gives.")
    return result


def _holding(function: Callable[..., Any], mark: Callable[[Any], Any]) -> ModuleType:
    """A namespace for pluggy to scan. It holds a stand-in, since a method takes no mark."""
    if not (inspect.isroutine(function) and hasattr(function, "__name__")):  # from Python 3.14 a partial is a routine
        raise ParError(f"A {type(function).__name__} is no hook.", code="invalid_hook", remedy="Give a function.")
    holder = ModuleType(function.__name__)
    holder.__dict__["__dir__"] = lambda: [function.__name__]  # pluggy inspects every name that it is shown.
    setattr(holder, function.__name__, mark(wraps(function, updated=())(lambda: None)))
    return holder


def _adapted(function: Callable[..., Any], takes: tuple[str, ...], given: tuple[str, ...]) -> Callable[..., Any]:
    if takes == given and inspect.iscoroutinefunction(function):
        return function
    wanted = [(name, given.index(name)) for name in inspect.signature(function).parameters if name in given]

    async def call(*arguments: Any) -> Any:
        result = function(**{name: arguments[position] for name, position in wanted})
        return await result if inspect.isawaitable(result) else result

    return call


def _refusal(what: str, error: Exception) -> ParError:
    detail = str(error).splitlines()[-1].partition(" within namespace")[0].rstrip(".")
    return ParError(f"{what}: {detail}.", code="invalid_hook", remedy="Correct its name or its parameters.")
