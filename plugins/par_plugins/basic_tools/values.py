"""The tools that make a value: a time, an id, a password, a temperature."""

from datetime import UTC, datetime
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from par_host import ParError

_SYMBOLS = "!@#$%^&*"
_SCALES = {"C": ("-273.15", "1"), "F": ("-459.67", "1.8"), "K": ("0", "1")}
"""Absolute zero, and the degrees in one kelvin."""


def _initial(unit: object) -> object:
    if not isinstance(unit, str):
        return unit
    name = unit.strip(" \N{DEGREE SIGN}").upper()
    return name[0] if name in ("CELSIUS", "FAHRENHEIT", "KELVIN") else name


Unit = Annotated[Literal["C", "F", "K"], BeforeValidator(_initial)]


def get_time() -> str:
    """Tell the current date and time in UTC, as ISO 8601."""
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def generate_uuid() -> str:
    """Make a random UUID, version 4."""
    import uuid

    return str(uuid.uuid4())


def generate_password(length: Annotated[int, Field(ge=4, le=128)] = 16, include_symbols: bool = True) -> str:
    """Make a random password."""
    import secrets
    import string

    kinds = [string.ascii_lowercase, string.ascii_uppercase, string.digits, *([_SYMBOLS] if include_symbols else [])]
    alphabet = "".join(kinds)
    while True:  # drawing again, not patching, leaves every acceptable password equally likely
        password = "".join(secrets.choice(alphabet) for _ in range(length))
        if all(set(kind) & set(password) for kind in kinds):
            return password


def convert_temperature(
    value: Annotated[float, Field(le=1e300)], source: Annotated[Unit, Field(alias="from")] = "C", to: Unit = "F"
) -> dict[str, Any]:
    """Convert a temperature between Celsius, Fahrenheit and Kelvin."""
    zero, degrees = map(Fraction, _SCALES[source])
    kelvins = (Fraction(str(value)) - zero) / degrees
    if kelvins < 0:
        remedy = f"Give a value of at least {_SCALES[source][0]}, or another unit as `from`."
        raise ParError(f"{value} {source} is below absolute zero.", code="invalid_arguments", remedy=remedy)
    zero, degrees = map(Fraction, _SCALES[to])
    return {"value": float(zero + kelvins * degrees), "unit": to, "original_value": value, "original_unit": source}
