"""The merged composition, key by key, with where each value came from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from par_host import redaction
from par_host.environment import MAX_DEPTH, REFERENCE, Environment
from par_host.errors import ParError
from par_host.kernel.composition import SECTIONS, Composition, Origin
from par_host.kernel.mounts import Mount
from par_host.tables import Key
from par_host.validation import spelling


@dataclass(frozen=True)
class Setting:
    key: Key
    value: Any
    """JSON, with secrets hidden."""
    origin: str
    """A file, "overrides", "defaults" or "plugin default"."""
    variables: Mapping[str, str]
    """For each `${NAME}` in it: "environment", the path of a .env file, or "unset"."""


class TracedComposition(Composition):
    """It also keeps each value as it was written, which a host has no use for."""

    def __init__(self, root: Path) -> None:
        self._written: dict[Key, Any] = {}
        super().__init__(root)

    def add(self, layer: Mapping[str, Any], origin: Origin) -> None:
        super().add(layer, origin)  # first, since it lays the bases
        pending: list[tuple[Key, Any]] = [((), layer)]
        while pending:
            key, value = pending.pop()
            self._written[key] = value
            if isinstance(value, Mapping) and len(key) <= MAX_DEPTH:
                pending += [((*key, name), item) for name, item in value.items()]

    def settings(self, mounts: Sequence[Mount]) -> list[Setting]:
        """The mounts are loaded, as far as they could be: only a plugin's config tells which keys are secret."""
        configs = {mount.key: mount.plugin.config_type for mount in mounts if mount.plugin}
        entries = {mount.provides: mount.plugin.entries for mount in mounts if mount.plugin}
        options = {name: config for (_, name), config in configs.items()}
        found: list[Setting] = []
        for section, tables in self.tree.items():
            if not isinstance(tables, dict):
                found += self._walk((section,), tables, [], options)
                continue
            for name, table in tables.items():
                model = configs.get((section, name)) if section in SECTIONS else entries.get(section)
                found += self._walk((section, name), table, [model] if model else [], options)
        hidden = redaction.redact("any", [])  # a variable that is a secret in one place is one everywhere
        secret = {name for setting in found if setting.value == hidden for name in setting.variables}
        return [replace(one, value=hidden) if secret & one.variables.keys() else one for one in found]

    def _walk(self, key: Key, value: Any, hints: list[Any], options: Mapping[str, Any]) -> Iterator[Setting]:
        if not isinstance(value, dict) or not value:
            variables = self._variables(key)
            # A value at fault may be a secret under the wrong key.
            at_fault = any(f"{fault.key}.".startswith(f"{'.'.join(key)}.") for fault in self.faults)
            if key[2:] in (("use",), ("enabled",)):
                hints = [str]
            elif at_fault or any(map(redaction.sounds_secret, variables)):
                hints = []
            yield Setting(key, redaction.redact(value, hints), self.origin(key).label, variables)
        if not isinstance(value, dict):
            return
        for name, item in value.items():
            inner = redaction.member(hints, name)
            if key[0] == "agents" and key[2:] == ("options",):  # each is laid over the config of a mount
                inner = [bool] if isinstance(item, bool) else [options[name]] if options.get(name) else []
            yield from self._walk((*key, name), item, inner, options)
        for name, default in _defaults(hints) if key[0] != "agents" or key[2:3] != ("options",) else ():
            if name not in value:
                shown = redaction.redact(default, redaction.member(hints, name))
                yield Setting((*key, name), shown, "plugin default", {})

    def _variables(self, key: Key) -> dict[str, str]:
        names = [match[1] for match in REFERENCE.finditer(str(self._written.get(key))) if match[1]]
        return {name: _source(name, (self.origin(key).folder, self.root)) for name in names}


def _source(name: str, folders: Sequence[Path]) -> str:
    if os.environ.get(name):
        return "environment"
    for folder in folders:
        with suppress(ParError):  # it is not there, or the file has a fault that is reported
            if Environment(folder).expand(f"${{{name}}}") or name not in os.environ:
                return str(folder / ".env")
    return "environment" if name in os.environ else "unset"


def _defaults(hints: list[Any]) -> Iterator[tuple[str, Any]]:
    models = [hint for hint in redaction.alternatives(hints) if isinstance(hint, type) and issubclass(hint, BaseModel)]
    for name, field in models[0].model_fields.items() if len(models) == 1 else ():
        if not field.is_required():
            try:
                default = to_jsonable_python(field.get_default(call_default_factory=True), by_alias=True)
            except Exception:  # it depends on other keys, or JSON has no form for it
                continue
            yield spelling(models[0], name), default
