"""Dataclasses that are cheap to define, since every start defines those of every service."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from reprlib import recursive_repr
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,))
def value_type(*, frozen: bool = False, slots: bool = False, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """As `dataclass`, which spends half of its time on compiling `repr`, `==` and `hash`, and on a docstring."""

    def decorate(plain: Any) -> Any:
        plain.__doc__ = plain.__doc__ or plain.__name__
        cls: Any = dataclass(repr=False, eq=False, frozen=frozen, slots=slots, kw_only=kw_only)(plain)
        shown = [each.name for each in fields(cls) if each.repr]
        # With the class first, a getter gives a tuple even for one field.
        compared = attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))
        hashed = attrgetter("__class__", *(f.name for f in fields(cls) if (f.compare if f.hash is None else f.hash)))

        def __repr__(self: object) -> str:
            return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

        def __eq__(self: object, other: object) -> Any:
            return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

        def __hash__(self: object) -> int:
            return hash(hashed(self))

        cls.__repr__, cls.__eq__, cls.__hash__ = recursive_repr()(__repr__), __eq__, __hash__ if frozen else None
        return cls

    return decorate
