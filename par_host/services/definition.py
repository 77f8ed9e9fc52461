"""The base of what may be written as a table or in Python, such as an agent or a workflow."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from par_host.errors import ParError


class _ParErrors(type(BaseModel)):  # type: ignore[misc]
    """Calling the class raises `ParError`; the composition validates it directly, to report each key."""

    def __call__(cls, /, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise ParError(f"This {cls.__name__} is not valid ({faults}).", remedy="Correct these fields.") from None


if TYPE_CHECKING:  # a metaclass of our own would hide the fields from a type checker
    Definition = BaseModel
else:

    class Definition(BaseModel, metaclass=_ParErrors, defer_build=True):
        pass
