"""A table of the composition, validated as a pydantic model."""

import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from par_host.errors import suggest
from par_host.kernel.composition import Composition, Key

M = TypeVar("M", bound=BaseModel)


def validate(model: type[M], table: Mapping[str, Any]) -> M:
    """Unknown keys are errors, at any depth, unless the model itself allows them."""
    return model.model_validate(table, extra=None if model.model_config.get("extra") == "allow" else "forbid")


def explain(model: type[BaseModel], error: ValidationError) -> Iterator[tuple[Key, str, str]]:
    """Key, cause and remedy of each fault. No value is quoted, since any may be a secret."""
    for item in error.errors():
        key = tuple(map(str, item["loc"]))
        fields = _fields_around(model, key)
        described = fields[key[-1]].description if key and key[-1] in fields else None
        if item["type"] == "extra_forbidden":
            yield key, "This key is unknown.", f"{suggest(key[-1], fields)} Otherwise remove it.".lstrip()
        elif item["type"] == "missing":
            yield key, "This key is required.", f"Add it. {described or ''}".rstrip()
        else:
            cause = item["msg"].removeprefix("Value error, ").rstrip(".")
            yield key, f"{cause}.", f"Correct the value. {described or ''}".rstrip()


def load(model: type[M], table: Mapping[str, Any], at: Key, composition: Composition) -> M | None:
    """The validated table with its paths made absolute, or None once its faults are reported."""
    unexpanded = composition.report_unexpanded(dict(table), at)
    try:
        config = validate(model, table)
    except ValidationError as error:
        for key, cause, remedy in explain(model, error):
            if not any((*at, *key)[: len(known)] == known for known in unexpanded):
                composition.fault((*at, *key), cause, remedy)
        return None
    except Exception as error:
        composition.fault(at, f"Checking it raised {type(error).__name__}: {error}.", "Mend the plugin's config model.")
        return None
    return None if unexpanded else typing.cast(M, _anchored(config, at, composition))


def _anchored(value: Any, key: Key, composition: Composition) -> Any:
    if isinstance(value, Path):
        return composition.folder(key) / value.expanduser()
    if isinstance(value, BaseModel):
        anchored = {name: _anchored(item, (*key, name), composition) for name, item in value}
        return value.model_copy(update={name: item for name, item in anchored.items() if item != getattr(value, name)})
    if type(value) is dict:
        return {name: _anchored(item, (*key, str(name)), composition) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_anchored(item, (*key, str(index)), composition) for index, item in enumerate(value))
    return value


def _fields_around(model: type[BaseModel], key: Key) -> dict[str, Any]:
    """The fields of the innermost model on the way to a key."""
    for name in key[:-1]:
        hints: list[Any] = [model.model_fields[name].annotation] if name in model.model_fields else []
        for hint in hints:
            if typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, BaseModel):
                model = hint
                break
            hints += typing.get_args(hint)
    return {field.alias or name: field for name, field in model.model_fields.items()}
