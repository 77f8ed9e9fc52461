"""One way to retire a function, a hook or a config key."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from par_host.services.events import DeprecatedUsed

F = TypeVar("F", bound=Callable[..., Any])
_warned: set[tuple["Deprecation", str]] = set()
_watchers: list["Watcher"] = []


@dataclass(frozen=True)
class Deprecation:
    since: str
    removed_in: str
    use: str

    def __call__(self, function: F) -> F:
        name = f"{function.__module__}.{function.__qualname__}"

        def note() -> None:
            self.note(name, DeprecationWarning, _watchers, stacklevel=4)

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            note()
            return await function(*arguments, **keywords)

        def called(*arguments: Any, **keywords: Any) -> Any:
            note()
            return function(*arguments, **keywords)

        wrapper = functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else called)
        vars(wrapper)["deprecation"] = self
        return cast(F, wrapper)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {**handler(schema), "deprecated": True}

    def note(self, name: str, category: type[Warning], watchers: list["Watcher"], stacklevel: int = 2) -> None:
        for watcher in list(watchers):
            watcher.tell(name, self)
        if (self, name) not in _warned:
            _warned.add((self, name))
            message = f"{name} is deprecated since {self.since} and goes in {self.removed_in}. Use {self.use} instead."
            warnings.warn(message, category, stacklevel)


def deprecated(*, since: str, removed_in: str, use: str) -> Deprecation:
    """Decorate a function or a hook's specification with it, or put it in the `Annotated` type of a config field.

    Calling the function, implementing the hook or setting the key warns once in a process, and publishes
    `DeprecatedUsed` once on each running host.
    """
    return Deprecation(since, removed_in, use)


class Watcher:
    """One host's share. What is used while it starts is published once every plugin could subscribe."""

    def __init__(self) -> None:
        self._seen: dict[str, Deprecation] = {}
        self._publish: Callable[[DeprecatedUsed], None] | None = None
        _watchers.append(self)

    def tell(self, name: str, deprecation: Deprecation) -> None:
        if name not in self._seen:
            self._seen[name] = deprecation
            if self._publish:
                self._publish(DeprecatedUsed(name=name, **vars(deprecation)))

    def check_config(self, config: object, key: tuple[str, ...]) -> None:
        for name, deprecation in _deprecated_keys(config, key):  # a FutureWarning, which operators see by default
            deprecation.note(f"The key {name}", FutureWarning, [self])

    def check_hook(self, spec: Callable[..., Any], owner: object) -> None:
        if isinstance(deprecation := getattr(spec, "deprecation", None), Deprecation):
            deprecation.note(f"The hook {spec.__name__}, which {owner} implements,", DeprecationWarning, [self])

    def publish_to(self, events: Any) -> None:
        self._publish, early, self._seen = events and events.publish, self._seen, {}
        for name, deprecation in early.items():
            self.tell(name, deprecation)

    def close(self) -> None:
        _watchers.remove(self)


def _deprecated_keys(value: object, key: tuple[str, ...]) -> Iterator[tuple[str, Deprecation]]:
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name in value.model_fields_set:
                inner = (*key, field.alias or name)
                yield from ((".".join(inner), mark) for mark in field.metadata if isinstance(mark, Deprecation))
                yield from _deprecated_keys(getattr(value, name), inner)
    elif isinstance(value, Mapping | list | tuple):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _deprecated_keys(item, (*key, str(part)))
