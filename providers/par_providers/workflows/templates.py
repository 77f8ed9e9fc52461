"""`{{name.field}}` in a definition's text. Only the definition is parsed, so a value's text is never expanded."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from par_host import ParError

MAX_TEXT = 16_000_000
MAX_ITEMS = 1_000_000
DOTTED = r"[^\W\d][\w-]*(?:\.[\w-]+)*"
_OPENING = re.compile(r"\{\{(?!\{)")
_REST = re.compile(rf"""\s*(?:(?P<name>{DOTTED})|"(?P<double>[^"]*)"|'(?P<single>[^']*)')\s*\}}\}}""")
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", type(None): "null"}

Names = Mapping[str, Any]
Reference = tuple[str, ...]
"""A name and the fields below it."""


def render(value: Any, names: Names) -> Any:
    """A copy with each string filled in. One that is a single `{{name}}` becomes that value, of whatever type."""
    if isinstance(value, dict):
        return {key: render(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, names) for item in value]
    if not isinstance(value, str):
        return value
    parts = _parse(value)
    return look_up(parts[0], names) if len(parts) == 1 and isinstance(parts[0], tuple) else text(value, names)


def text(template: str, names: Names) -> str:
    pieces, size = [], 0
    for part in _parse(template):
        pieces.append(part if isinstance(part, str) else as_text(look_up(part, names)))
        if (size := size + len(pieces[-1])) > MAX_TEXT:
            raise _failed(f"The text would have over {MAX_TEXT:,} characters.", "Use a field, or a map over parts.")
    return "".join(pieces)


def items(source: Any, names: Names) -> list[Any]:
    """What a map goes through."""
    found = opened(render(source, names))
    if not isinstance(found, list):
        remedy = "Name a field that holds one; an agent gives one if it has an output_schema."
        raise _failed(f"A map needs a list, and {source[:80]!r} is {kind_of(found)}.", remedy)
    if len(found) > MAX_ITEMS:
        raise _failed(f"A map takes at most {MAX_ITEMS:,} items, and this one has {len(found):,}.", "Split the list.")
    return found


def references(value: Any) -> Iterator[Reference]:
    """All that `render` would look up. Raises `invalid_template`."""
    if isinstance(value, str):
        yield from (part for part in _parse(value) if isinstance(part, tuple))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item)


def look_up(reference: Reference, names: Names, *, strict: bool = True) -> Any:
    """A field of null is null. So is a missing field, unless `strict`."""
    if reference[0] not in names:
        raise _failed(f"Nothing is named {reference[0]!r}.", "Give it as an input.")
    value = names[reference[0]]
    for depth, field in enumerate(reference[1:], 1):
        value = opened(value)
        if isinstance(value, dict) and field in value:
            value = value[field]
        elif isinstance(value, list) and field.isdecimal() and len(field) < 10 and int(field) < len(value):
            value = value[int(field)]
        elif value is None or not strict:
            return None
        else:
            raise _failed(f"{'.'.join(reference[:depth])} has no field {field!r}.", _contents(value))
    return value


def opened(value: Any) -> Any:
    """Text that is a JSON object or array, as that. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, TypeError):
            return _from_json(value)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "a number")


@lru_cache(maxsize=4)  # every item of a map may look into the same long text
def _from_json(text: str) -> Any:
    return from_json(text, allow_inf_nan=False)


@lru_cache(maxsize=4096)
def _parse(template: str) -> tuple[str | Reference, ...]:
    parts: list[str | Reference] = []
    at = 0
    while opening := _OPENING.search(template, at):
        if not (rest := _REST.match(template, opening.end())):
            raise ParError(
                f"The template is malformed at {template[opening.start() : opening.start() + 40]!r}.",
                code="invalid_template",
                remedy='Write {{name}} or {{name.field.0}}, and {{"{{"}} for the braces themselves.',
            )
        parts.append(template[at : opening.start()])
        parts.append(tuple(rest["name"].split(".")) if rest["name"] else rest["double"] or rest["single"])
        at = rest.end()
    return tuple(part for part in (*parts, template[at:]) if part)


def _contents(value: Any) -> str:
    if isinstance(value, dict) and value:
        return f"It has {', '.join(repr(key[:40]) for key in list(value)[:20])}."
    if isinstance(value, list):
        return f"It is a list of {len(value)}, counted from 0."
    return "It is empty." if value == {} else f"It is {kind_of(value)}."


def _failed(cause: str, remedy: str) -> ParError:
    return ParError(cause, code="template_failed", remedy=remedy)
