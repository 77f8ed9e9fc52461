"""A value as it may be shown. Its `hints` are the types that it may have; with none, nobody knows, so it is hidden."""

import dataclasses
import math
import re
import typing
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from typing_extensions import is_typeddict

from par_host.errors import ParError

HIDDEN = "<hidden>"
_WORDS = r"(?:key|token(?!s)|secret|passw(?:or)?d|passphrase|pwd|credential|auth(?!or(?!iz))|cookie|header|dsn)"
_NAME = re.compile(_WORDS, re.IGNORECASE)
_CREDENTIALS = re.compile(
    r"(?<=://)[^\n]{1,4096}(?=@)"  # up to the last @, since a password may hold any character
    r"|(?<=\S[?#])[^\s=]{0,256}=\S+"
    r"|(?<=\bBearer )\S+"
    rf"|(?P<name>{_WORDS}\w{{0,32}} ?[=:] ?)\S.*",
    re.IGNORECASE,
)


def sounds_secret(name: str) -> bool:
    return bool(_NAME.search(name))


def redact(value: Any, hints: list[Any]) -> Any:
    if isinstance(value, ParError):
        return "<unresolved>"
    if isinstance(value, dict):
        return {name: redact(item, member(hints, name)) for name, item in value.items()}
    if isinstance(value, list):
        items = [arg for hint in alternatives(hints) for arg in typing.get_args(hint) or [hint]]
        return [redact(item, hints if _holds_secret(hints, deep=False) else items) for item in value]
    if value is None or value == "":
        return value
    if not hints or _holds_secret(hints):
        return HIDDEN
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _CREDENTIALS.sub(lambda match: (match["name"] or "") + HIDDEN, str(value))


def member(hints: list[Any], name: str) -> list[Any]:
    """The hints of one key in a table."""
    found = []
    for hint in alternatives(hints):
        kind = typing.get_origin(hint) or hint
        if _is_secret(hint):
            return []
        if (fields := _fields(hint)) is not None:
            found += [fields[name]] if name in fields else []
        elif hint is Any or hint is object or (isinstance(kind, type) and issubclass(kind, Mapping)):
            found.append((typing.get_args(hint) or [Any])[-1])
    # Authors also keep secrets in a plain `str`. A number or a switch with such a name is none.
    plain = all(hint in (bool, int, float, type(None)) for hint in alternatives(found))
    return [] if sounds_secret(name) and not plain else found


def alternatives(hints: list[Any]) -> Iterator[Any]:
    """The members of each union, with aliases and annotations peeled off."""
    pending, seen = list(hints), []
    while pending:
        if (hint := pending.pop()) in seen:
            continue
        seen.append(hint)
        if typing.get_origin(hint) in (typing.Union, UnionType):
            pending += typing.get_args(hint)
        elif typing.get_origin(hint) is typing.Annotated:
            pending.append(typing.get_args(hint)[0])
        elif hasattr(hint, "__value__"):
            pending += [hint.__value__, *typing.get_args(hint)]
        elif hasattr(hint, "__supertype__"):
            pending.append(hint.__supertype__)
        else:
            yield hint


def _is_secret(hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, Secret | SecretStr | SecretBytes)


def _holds_secret(hints: list[Any], *, deep: bool = True) -> bool:
    """`deep` is for a single value where a table or a list belongs, which a validator may put anywhere in it."""
    pending, seen = list(alternatives(hints)), []
    while pending:
        if _is_secret(hint := pending.pop()):
            return True
        if deep and hint not in seen:
            seen.append(hint)
            pending += alternatives([*typing.get_args(hint), *(_fields(hint) or {}).values()])
    return False


def _fields(hint: Any) -> dict[str, Any] | None:
    if typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, BaseModel):
        return {
            field.validation_alias if isinstance(field.validation_alias, str) else name: field.annotation
            for name, field in hint.model_fields.items()
        }
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or is_typeddict(hint) or hasattr(hint, "_fields")):
        try:
            return typing.get_type_hints(hint)
        except Exception:
            return {"": SecretStr}  # any of it may be one
    return None
