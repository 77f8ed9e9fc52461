"""The base of what may be written as a table or in Python, such as an agent or a workflow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from par_host.errors import ParError


def _worded(fault: Mapping[str, Any], value: Any) -> str:
    """With the keys that lead to it, which are the parts of its `loc` that do not name a union's member."""
    if fault["type"].startswith("recursion"):
        return f"{fault['loc'][0]}: It is nested too deep, or contains itself"
    keys = []
    for index, part in enumerate(fault["loc"], 1):
        present = part in value if isinstance(value, Mapping) else isinstance(value, list | tuple) and type(part) is int
        if present or (fault["type"] == "missing" and index == len(fault["loc"])):
            keys.append(str(part))
            value = value[part] if present else None
    cause: str = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{'.'.join(keys)}: {cause}" if keys else cause


class _ParErrors(type(BaseModel)):  # type: ignore[misc]
    """Calling the class raises `ParError`; the composition validates it directly, to report each key."""

    def __call__(cls, /, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            faults = "; ".join(dict.fromkeys(_worded(item, fields) for item in error.errors()))
            raise ParError(f"This {cls.__name__} is not valid ({faults}).", remedy="Correct these fields.") from None


if TYPE_CHECKING:  # a metaclass of our own would hide the fields from a type checker
    Definition = BaseModel
else:

    class Definition(BaseModel, metaclass=_ParErrors, defer_build=True):
        pass
