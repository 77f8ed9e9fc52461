"""A config model's JSON Schema, changed to describe what one layer of TOML may say."""

import json
import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]
VARIABLE = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
_NOTES = ("description", "default", "deprecated")
_SECRET = re.compile(r"\*{10}|://.*[@?]")  # as pydantic masks one, or a URL that may have credentials


def table_schema(model: type[BaseModel] | None, name: str, kernel_keys: Schema) -> dict[str, Schema]:
    """Definitions: the table's under `name`, and those that it refers to under `name.<class>`."""
    prefix = f"#/$defs/{name}."
    root: Schema = {"type": "object", "properties": {}}
    if model:
        root = model.model_json_schema(ref_template=prefix + "{model}", schema_generator=_Generator)
    closed = not (model and model.model_config.get("extra") == "allow")
    inner = root.pop("$defs", {})
    if "$ref" in root:  # the model refers to itself
        root = inner[root["$ref"].removeprefix(prefix)]
    table = _loosened(root, closed)
    table["properties"] = {**table.get("properties", {}), **kernel_keys}
    definitions = {name: table, **{f"{name}.{key}": _loosened(schema, closed) for key, schema in inner.items()}}
    json.dumps(definitions, allow_nan=False)  # so that one plugin cannot spoil the whole
    return definitions


def _loosened(schema: Any, closed: bool) -> Any:
    """No key is required, since another layer may set it, and `${NAME}` may stand for any single value."""
    if not isinstance(schema, dict):
        return schema
    new = {key: value for key, value in schema.items() if key not in ("required", "title", "discriminator")}
    default = json.dumps(new.get("default"))
    if default in ("null", "Infinity", "-Infinity", "NaN") or new.get("writeOnly") or _SECRET.search(default):
        new.pop("default", None)
    if "oneOf" in new:  # with nothing required, several may match
        new["anyOf"] = new.pop("oneOf")
    for key in new.keys() & {"properties", "patternProperties"}:
        new[key] = {name: _loosened(item, closed) for name, item in new[key].items()}
    for key in new.keys() & {"anyOf", "allOf", "prefixItems"}:
        new[key] = [_loosened(item, closed) for item in new[key]]
    for key in new.keys() & {"items", "additionalProperties"}:
        new[key] = _loosened(new[key], closed)
    if closed and "properties" in new:
        new["additionalProperties"] = False
    narrow = new.keys() & {"enum", "const", "pattern", "format", "minLength", "maxLength"}
    if narrow or new.get("type") in ("integer", "number", "boolean"):
        notes = {key: new.pop(key) for key in _NOTES if key in new}
        return {**notes, "anyOf": [new, VARIABLE]}
    return new


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def function_before_schema(self, schema: Any) -> Schema:
        return _widened(schema, super().function_before_schema(schema))

    def function_wrap_schema(self, schema: Any) -> Schema:
        return _widened(schema, super().function_wrap_schema(schema))


def _widened(core: Any, schema: Schema) -> Schema:
    """A field's validator may take other shapes than its type, unless it states them in `json_schema_input_type`."""
    of_model = core["schema"]["type"] in ("model", "model-fields", "dataclass", "dataclass-args")
    return schema if of_model or "json_schema_input_schema" in core else {"anyOf": [schema, {}]}
