"""The SDK refuses a whole list for one malformed tool, so each is looked at before the SDK reads it."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MALFORMED = "par-host/malformed"
"""The key, in a tool's `_meta`, of what was wrong with it."""


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    dialect: str = Field("", alias="$schema")
    type: str = Field("object", pattern="^object$")
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


async def sift(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(tools := result.get("tools"), list):
        return result
    return result | {"tools": [_sound(t) for t in tools if isinstance(t, dict) and isinstance(t.get("name"), str)]}


def _sound(tool: dict[str, Any]) -> dict[str, Any]:
    """Only what is used of a tool is kept, so that a fault in the rest does no harm."""
    kept: dict[str, Any] = {
        key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)
    }
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, dict):  # Go servers write an empty list or map as null
        schema = {key: value for key, value in schema.items() if value is not None}
    try:
        _Schema.model_validate(schema)
    except ValidationError as error:
        place = ".".join(map(str, ("inputSchema", *error.errors()[0]["loc"][:2])))
        kept["_meta"], schema = {MALFORMED: f"It has no usable schema: `{place}` is malformed."}, {}
    return kept | {"inputSchema": {"type": "object"} | schema}
