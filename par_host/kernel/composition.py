"""The composition: layers of TOML merged into one tree that remembers where each value came from."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from par_host.errors import Fault, ParError
from par_host.kernel.environment import Environment, read_text

Key = tuple[str, ...]
SECTIONS = ("services", "providers", "plugins")
DEFAULTS = Path(__file__).parent.parent / "defaults.toml"


@dataclass(frozen=True)
class Origin:
    """A layer: its name in messages, and the folder that its relative paths start from."""

    label: str
    folder: Path


class Composition:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tree: dict[str, Any] = {}
        self.faults: list[Fault] = []
        self._origins: dict[Key, Origin] = {(): Origin("defaults", root)}
        self.add(tomllib.loads(read_text(DEFAULTS)), self._origins[()])

    def add_file(self, path: Path, extending: tuple[Path, ...] = ()) -> None:
        try:
            if path.resolve() in extending:
                raise ParError("It extends itself.", remedy="Take it out of one `extends` list.")
            layer = tomllib.loads(read_text(path))
        except ParError as error:
            self.faults.append(Fault(str(path), "", error.message, error.remedy))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            remedy = "Correct the syntax. Text needs straight quotes, and a Windows path single ones: 'C:\\data'."
            self.faults.append(Fault(str(path), "", f"It is not valid TOML: {error}.", remedy))
        else:
            self.add(layer, Origin(str(path), path.absolute().parent), (*extending, path.resolve()))

    def add(self, layer: Mapping[str, Any], origin: Origin, extending: tuple[Path, ...] = ()) -> None:
        layer = _expanded(layer, Environment(origin.folder))
        bases = layer.pop("extends", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if isinstance(base, str):
                self.add_file(origin.folder / Path(base).expanduser(), extending)
            else:
                cause = str(base) if isinstance(base, ParError) else "It must be a list of paths."
                self.faults.append(Fault(origin.label, "extends", cause, 'Write extends = ["base.toml"].'))
        self._merge(self.tree, layer, (), origin)

    def add_overrides(self, overrides: Mapping[str, Any]) -> None:
        """Each key is dotted as in TOML, and each value a leaf or a table to merge."""
        # A `use` goes first, since it may start its table afresh.
        for dotted, value in sorted(overrides.items(), key=lambda item: not item[0].endswith(".use")):
            try:
                shape: Any = tomllib.loads(f"{dotted} = 0")
            except tomllib.TOMLDecodeError:
                self.faults.append(Fault("overrides", dotted, "It is not a key.", "Write it as plugins.retry.enabled."))
                continue
            key = []
            while isinstance(shape, dict):
                name, shape = shape.popitem()
                key.append(name)
            for name in reversed(key):
                value = {name: value}
            layer = _expanded(value, Environment(self.root))
            self._merge(self.tree, layer, (), Origin("overrides", Path.cwd()))

    def _merge(self, table: dict[str, Any], layer: dict[str, Any], at: Key, origin: Origin) -> None:
        if len(at) == 2 and at[0] in SECTIONS and "use" in layer and layer["use"] != table.get("use", at[1]):
            table.clear()
            self._set_origin(at, origin)
        for name, value in layer.items():
            key = (*at, name)
            if not (isinstance(value, dict) and isinstance(table.get(name), dict)):
                table[name] = {} if isinstance(value, dict) else value
                self._set_origin(key, origin)
            if isinstance(value, dict):
                self._merge(table[name], value, key, origin)

    def _set_origin(self, key: Key, origin: Origin) -> None:
        self._origins = {other: kept for other, kept in self._origins.items() if other[: len(key)] != key}
        self._origins[key] = origin

    def origin(self, key: Key) -> Origin:
        """The layer that set this key, or else the nearest table around it."""
        while key not in self._origins:
            key = key[:-1]
        return self._origins[key]

    def folder(self, key: Key) -> Path:
        """Where a relative path under this key starts. A plugin's own default starts at the root."""
        written = key in self._origins or any(part.isdigit() for part in key)
        return self.origin(key).folder if written else self.root

    def fault(self, key: Key, cause: str, remedy: str) -> None:
        self.faults.append(Fault(self.origin(key).label, ".".join(key), cause, remedy))

    def report_unexpanded(self, value: Any, key: Key) -> set[Key]:
        """Report the `${...}` that failed under a key that is in use, and return where they are."""
        if isinstance(value, ParError):
            self.fault(key, value.message, value.remedy)
            return {key}
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return {found for name, item in items for found in self.report_unexpanded(item, (*key, str(name)))}


def _expanded(value: Any, environment: Environment) -> Any:
    """A copy with `${...}` replaced. A failure stays in place, and counts only if no later layer covers it."""
    if isinstance(value, Mapping):
        return {name: _expanded(item, environment) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item, environment) for item in value]
    try:
        return environment.expand(value) if isinstance(value, str) else value
    except ParError as error:
        return error
