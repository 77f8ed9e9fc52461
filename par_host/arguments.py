"""An argument of the wrong type gives a `ParError` that names it.

Arguments are looked at only once a call has failed, so a sound call pays for no check. Plugins call services directly.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from types import MethodType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from par_host.errors import ParError

F = TypeVar("F", bound=Callable[..., Any])
_SYMPTOMS = (TypeError, AttributeError, ValueError)
_Blame = Callable[[Exception], None]


def explained(function: F) -> F:
    """For a plain function, or one that is about to become a class method."""

    @wraps(function)
    def called(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except _SYMPTOMS as error:
            _blame(function.__qualname__, function, arguments, keywords, error)
            raise

    return cast(F, called)


class Explaining:
    """Stands for a service on the host, in all but its identity."""

    def __init__(self, name: str, service: Any, protocol: type) -> None:
        vars(self)["_Explaining__of"] = name, service, protocol

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__of[1])

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__of[1], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__of[1], name)

    def __dir__(self) -> Iterable[str]:
        return dir(self.__of[1])

    def __getattr__(self, name: str) -> Any:
        label, service, protocol = self.__of
        method, declared = getattr(service, name), getattr(protocol, name, None)
        if name[0] == "_" or not inspect.isfunction(declared):
            return method
        blame = partial(_blame, f"{label}.{name}", MethodType(declared, service))

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            return await _finished(method(*arguments, **keywords), partial(blame, arguments, keywords))

        def called(*arguments: Any, **keywords: Any) -> Any:
            try:
                made = method(*arguments, **keywords)
            except _SYMPTOMS as error:
                blame(arguments, keywords, error)
                raise
            if inspect.iscoroutine(made):
                return _finished(made, partial(blame, arguments, keywords))
            is_block = get_origin(declared.__annotations__.get("return")) is AbstractAsyncContextManager
            return _Block(made, partial(blame, arguments, keywords)) if is_block else made

        return wraps(method)(awaited if inspect.iscoroutinefunction(method) else called)


async def _finished(call: Awaitable[Any], blame: _Blame) -> Any:
    try:
        return await call
    except _SYMPTOMS as error:
        blame(error)
        raise


class _Block:
    def __init__(self, manager: AbstractAsyncContextManager[Any], blame: _Blame) -> None:
        self._manager, self._blame = manager, blame

    async def __aenter__(self) -> Any:
        try:
            return await self._manager.__aenter__()
        except _SYMPTOMS as error:
            self._blame(error)
            raise

    async def __aexit__(self, *exception: Any) -> Any:
        return await self._manager.__aexit__(*exception)


def _blame(label: str, declared: Any, arguments: Any, keywords: Mapping[str, Any], error: Exception) -> None:
    """Raise for the first argument that the annotations do not allow. If all fit, the failure is not the caller's."""
    signature = inspect.signature(declared)
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError:  # Python's own error says which parameter is missing or unknown.
        return
    for name, value in given.items():
        parameter = signature.parameters[name]
        values = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        if parameter.kind is not parameter.VAR_KEYWORD and not all(_fits(one, parameter.annotation) for one in values):
            cause = f"`{label}` cannot take this {type(value).__name__} as `{name}`."
            raise ParError(cause, remedy=f"Give {inspect.formatannotation(parameter.annotation)}.") from error


def _fits(value: Any, hint: Any) -> bool:
    if isinstance(hint, str):  # A name that is imported only for type checks is a public one.
        hint = getattr(sys.modules["par_host"], hint, Any)
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Literal:
        return value in parts
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    if getattr(kind, "_is_protocol", False):
        return all(hasattr(value, name) for name in vars(kind) if name[0] != "_")
    if not isinstance(value, int | float if kind is float else kind):
        return False
    if len(parts) == 2 and isinstance(value, Mapping):
        return all(_fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items())
    items = value if len(parts) == 1 and isinstance(value, list | tuple | set | dict | str | bytes) else ()
    return all(_fits(item, parts[0]) for item in items)
