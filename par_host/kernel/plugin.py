"""`@plugin`: a function, with what it needs and what it gives."""

import inspect
import typing
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, overload

from pydantic import BaseModel

from par_host.errors import ParError
from par_host.options import may_read_options

PLUGIN_API = 1
"""The version of the plugin interface. A host runs plugins written for its own or an earlier one."""


@dataclass(frozen=True)
class Plugin:
    """What `@plugin` makes of a function `(ctx)` or `(ctx, config)`."""

    function: Callable[..., Any]
    requires: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    provides: str | None = None
    protocol: type | None = None
    entries: type[BaseModel] | None = None
    api: int = 1
    per_run: bool | tuple[str, ...] | None = None

    @cached_property
    def applies(self) -> bool | tuple[str, ...]:
        """The keys that a run's options may set. A plugin that does not say has all, unless it cannot read any."""
        return may_read_options(self.function) if self.per_run is None else self.per_run

    @cached_property
    def config_type(self) -> type[BaseModel] | None:
        """Read on first use, so that the class may stand below the function."""
        names = list(inspect.signature(self.function).parameters)
        if len(names) == 1:
            return None
        hint = inspect.get_annotations(self.function).get(names[1]) if len(names) == 2 else None
        if isinstance(hint, str):  # only this annotation: the others may name types imported for checking alone
            hint = eval(hint, inspect.unwrap(self.function).__globals__)
        if inspect.isclass(hint) and typing.get_origin(hint) is None and issubclass(hint, BaseModel):
            return hint
        remedy = "Write it as (ctx), or as (ctx, config: Config) where Config is a pydantic model."
        raise ParError(f"The plugin {self.function.__name__} has the wrong parameters.", remedy=remedy)

    @asynccontextmanager
    async def running(self, ctx: object, config: BaseModel | None) -> AsyncIterator[Any]:
        """Start the plugin, give what it yields or returns, and run its teardown on leaving."""
        made = self.function(ctx) if config is None else self.function(ctx, config)
        if inspect.isasyncgenfunction(inspect.unwrap(self.function)):  # it may be a context manager already
            async with asynccontextmanager(lambda: made)() if inspect.isasyncgen(made) else made as instance:
                yield instance
        elif inspect.isgeneratorfunction(inspect.unwrap(self.function)):
            with contextmanager(lambda: made)() if inspect.isgenerator(made) else made as instance:
                yield instance
        else:
            yield await made if inspect.iscoroutine(made) else made


@overload
def plugin(function: Callable[..., Any], /) -> Plugin: ...


@overload
def plugin(
    *,
    requires: Sequence[str] = (),
    optional: Sequence[str] = (),
    provides: str | None = None,
    protocol: type | None = None,
    entries: type[BaseModel] | None = None,
    api: int = 1,
    per_run: bool | Sequence[str] | None = None,
) -> Callable[[Callable[..., Any]], Plugin]: ...


def plugin(function: Callable[..., Any] | None = None, /, **declared: Any) -> Any:
    """Declare a plugin. What follows its `yield`, if it has one, is its teardown.

    Args:
        requires: Services that it needs. They start before it and stop after it.
        optional: Services that it uses if they are there; one that is not reads as None.
        provides: The service that it yields.
        protocol: For a service of its own, the Protocol that the instance is checked against and found by.
        entries: The model of each `[<service>.<name>]` table, which it receives as `ctx.entries`.
        api: The plugin API that it was written for.
        per_run: The keys of its config that it reads with `ctx.options`: some, all (True) or none (False).
    """
    if declared.get("api", 1) > PLUGIN_API:  # its other arguments may be unknown here; mounting it says so
        declared = {"api": declared["api"]}
    for key in declared.keys() & {"requires", "optional", "per_run"}:
        if not isinstance(declared[key], bool | None):
            declared[key] = (declared[key],) if isinstance(declared[key], str) else tuple(declared[key])
    return Plugin(function, **declared) if function else partial(Plugin, **declared)
