"""A table of settings as a pydantic model, with its paths made absolute."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from par_host.services.definition import Definition
from par_host.validation import spelling

Key = tuple[str, ...]
M = TypeVar("M", bound=BaseModel)


class NoConfig(BaseModel, defer_build=True):
    pass


def validated(model: type[M], table: Mapping[str, Any], at: Key, folder: Callable[[Key], Path]) -> M:
    """Unknown keys are errors, at any depth, unless the outermost model allows them.

    A relative path starts at `folder(its key)`.
    """

    def anchored(path: Path, key: Key) -> Path:
        return path if path.is_absolute() else folder(key) / os.path.expanduser(path)

    extra: Any = None if model.model_config.get("extra") == "allow" else "forbid"
    # A definition's own method would join the faults into one, and each is to be reported at its key.
    validate = model.__pydantic_validator__.validate_python if issubclass(model, Definition) else model.model_validate
    made = validate(table, extra=extra, context={"folder_of": lambda name: folder((*at, name))})
    return cast(M, with_paths(made, anchored, at))


def with_paths(value: Any, change: Callable[[Path, Key], Path], key: Key = ()) -> Any:
    """With `change(path, its key)` in place of each path. A default has the empty key."""
    if isinstance(value, Path):
        return change(value, key)
    if type(value) is dict:
        return {name: with_paths(item, change, key and (*key, str(name))) for name, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(with_paths(item, change, key) for item in value)
    for name, item in value if isinstance(value, BaseModel) else ():
        written = (*key, spelling(type(value), name)) if key and name in value.model_fields_set else ()
        if (new := with_paths(item, change, written)) is not item and new != item:
            value = value.model_copy(update={name: new})
    return value
