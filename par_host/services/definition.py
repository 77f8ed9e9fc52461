"""What services are defined with: the members of a Protocol, and what is written as a table or in Python."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from par_host.errors import ParError
from par_host.json_data import as_data
from par_host.validation import cause_of, key_of

F = TypeVar("F")


def optional_member(method: F) -> F:
    """Mark a Protocol's method that an implementation may lack."""
    method.is_optional = True  # type: ignore[attr-defined]
    return method


def missing_members(instance: object, protocol: type) -> list[str]:
    """What the Protocol names and the instance lacks. Properties are not run."""
    bases = [base for base in protocol.__mro__ if base.__module__ not in ("typing", "builtins")]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}
    names = {name for name in names if not getattr(getattr(protocol, name, None), "is_optional", False)}
    return sorted(name for name in names if not hasattr(type(instance), name) and not hasattr(instance, name))


def check_instance(instance: object, protocol: type | None) -> None:
    if instance is None:
        raise ParError("It gave no instance.", remedy="Yield the service or model provider.")
    if protocol and (missing := missing_members(instance, protocol)):
        cause = f"Its {type(instance).__name__} does not satisfy {protocol.__name__}."
        raise ParError(cause, remedy=f"Implement {', '.join(missing)}.")


def data_of(value: Any, validate: Callable[[Any], Any]) -> Any:
    """The validator of a field of JSON data, which also takes dates, decimals and all else that pydantic writes."""
    validate(data := as_data(value, strict=True))
    return data


def only_kind(noun: str, given: Set[str], kinds: Mapping[str, Sequence[str]], advice: str = "") -> str:
    """The one of `kinds` that is among the `given` keys. Each kind lists the other keys that not every kind takes."""
    if len(found := [kind for kind in kinds if kind in given]) != 1:
        has = " and ".join(found) or "none"
        raise ValueError(f"A {noun} needs exactly one of {', '.join(kinds)}, and this one has {has}")
    kind = found[0]
    if foreign := {key for keys in kinds.values() for key in keys if key in given and key not in kinds[kind]}:
        raise ValueError(f"A {noun} with `{kind}` takes no `{'`, `'.join(sorted(foreign))}`{advice}")
    return kind


def _worded(fault: Mapping[str, Any], value: Any) -> str:
    if fault["type"].startswith("recursion"):
        return f"{(*fault['loc'], 'value')[0]}: It is nested too deep, or contains itself"
    key, cause = ".".join(key_of(fault, value)), cause_of(fault)
    return f"{key}: {cause}" if key else cause


def _refusal(model: type, error: ValidationError, given: Any) -> ParError:
    faults = "; ".join(dict.fromkeys(_worded(item, given) for item in error.errors()))
    return ParError(f"This {model.__name__} is not valid ({faults}).", remedy="Correct these fields.")


def _validator(name: str) -> Any:
    @wraps(inherited := getattr(BaseModel, name).__func__)
    def validate(cls: type, /, *given: Any, **keywords: Any) -> Any:
        try:
            return inherited(cls, *given, **keywords)
        except ValidationError as error:
            raise _refusal(cls, error, given[0] if given else None) from None

    return classmethod(validate)


class _ParErrors(type(BaseModel)):  # type: ignore[misc]
    """Calling the class raises `ParError`; the composition validates it directly, to report each key."""

    def __call__(cls, /, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            raise _refusal(cls, error, fields) from None


if TYPE_CHECKING:  # a metaclass of our own would hide the fields from a type checker
    Definition = BaseModel
else:

    class Definition(BaseModel, metaclass=_ParErrors, defer_build=True):
        model_validate = _validator("model_validate")
        model_validate_json = _validator("model_validate_json")
        model_validate_strings = _validator("model_validate_strings")

        def __setattr__(self, name, value):
            try:
                super().__setattr__(name, value)
            except ValidationError as error:
                raise _refusal(type(self), error, None) from None
