"""`--input KEY=VALUE`."""

import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from par_host import ParError


def parse(pairs: Iterable[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not ((key := key.strip()) and equals):  # the text is not quoted, since it may be a secret
            raise ParError("--input takes KEY=VALUE.", code="wrong_call", remedy="Write, say, --input price=20.")
        if key in inputs:
            remedy = f"Give it once. A list is written as --input '{key}=[1, 2]'."
            raise ParError(f"The input {key!r} is given twice.", code="wrong_call", remedy=remedy)
        inputs[key] = _value(text)
    return inputs


def _value(text: str) -> Any:
    """JSON, unless reading it so would lose something: `1.10` may be a version, and `1e5` a commit."""
    try:
        value = json.loads(text, parse_float=_exact, object_pairs_hook=_distinct)
        written = json.dumps(value, allow_nan=False)
    except (ValueError, ArithmeticError, RecursionError):
        return text
    return value if isinstance(value, str | list | dict) or written == text else text


def _exact(digits: str) -> float:
    if Decimal(repr(number := float(digits))) != Decimal(digits):
        raise ValueError("a float cannot hold it")
    return number


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return table
