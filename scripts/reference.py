"""Rewrite the key tables of docs/reference.md from the built-in plugins' configs."""

import json
import pkgutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from par_host import WorkflowStep, installed_plugins

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MARK = "<!-- The rest is written by scripts/reference.py. -->\n"
SECTIONS = ("services", "providers", "plugins")


def rewritten(page: str) -> str:
    parts = [page.partition(MARK)[0] + MARK]
    built_in = [found for found in installed_plugins() if found.distribution == "par-host"]
    for section in SECTIONS:
        for found in sorted(built_in, key=lambda found: (found.group, found.name)):
            table = found.group.removeprefix("par_host.")
            if table.partition(".")[0] != section:
                continue
            plugin = pkgutil.resolve_name(found.target)
            title = f'`[{table}]` `use = "{found.name}"`' if section == "services" else f"`[{table}.{found.name}]`"
            parts.append(f"### {title}\n\n{keys(plugin.config_type)}")
            if plugin.entries:
                entries = f"### `[{plugin.provides}.<name>]`\n\n{keys(plugin.entries, but='name')}"
                parts += [entries] * (entries not in parts)  # two engines may take the same tables
    parts.append(f"### A step of a workflow\n\n{keys(WorkflowStep)}")
    return "\n".join(parts)


def keys(model: type[BaseModel] | None, but: str = "") -> str:
    if model is None:
        return "It has no keys.\n"
    schema = model.model_json_schema()
    if "$ref" in schema:  # the model refers to itself
        schema = schema["$defs"][model.__name__]
    rows = ["| Key | Type | Default | Notes |", "|---|---|---|---|"]
    for name, field in schema["properties"].items():
        if name != but:
            default = "" if field.get("default") in (None, "") else f"`{json.dumps(field['default'])}`"
            notes = field.get("description", "").replace("|", "\\|").replace("<", "\\<")
            default = "required" if name in schema.get("required", ()) else default
            rows.append(f"| `{name}` | {kind(field)} | {default} | {notes} |")
    return "\n".join(rows) + "\n"


def kind(field: dict[str, Any]) -> str:
    if others := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(kind(other) for other in others if other.get("type") != "null")
    names = {"password": "secret", "path": "path", "object": "table", "array": "list"}
    name = field.get("type", "table")
    return names.get(field.get("format", name), name)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
