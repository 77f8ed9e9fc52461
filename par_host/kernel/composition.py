"""The composition: layers of TOML merged into one tree that remembers where each value came from."""

import os
import tomllib
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field

from par_host.environment import Environment, read_text
from par_host.errors import Fault, ParError
from par_host.tables import Key, M, validated
from par_host.validation import REQUIRED, explain

SECTIONS = ("services", "providers", "plugins")
DESTINATIONS = ("base_url", "transport")
"""Without these keys a plugin calls its vendor, so no layer may lose one in silence."""
DEFAULTS = Path(__file__).parent.parent / "defaults.toml"


class Origin(NamedTuple):
    """A layer: its name in messages, and the folder that its relative paths start from."""

    label: str
    folder: Path


class OwnKeys(BaseModel, defer_build=True):
    """The keys that are the kernel's."""

    use: str = Field(default="", description='Write a name, or "module:attribute".')
    enabled: bool = Field(default=True, description="Write true or false.")
    worker: bool = Field(default=False, description="True lets this host continue work that it did not start.")


class Composition:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tree: dict[str, Any] = {}
        self.faults: list[Fault] = []
        self.whole = True
        """False once a layer is unreadable: what seems to be missing may then be in that layer."""
        self._origins: dict[Key, Origin] = {(): Origin("defaults", root)}
        self._lost: dict[Key, Origin] = {}  # destinations that went with their table, and the layers that set them
        self._laid: dict[str, bool] = {}  # by real path; False while its bases are being read
        self.add(tomllib.loads(read_text(DEFAULTS)), self._origins[()])

    @classmethod
    def of_files(cls, paths: Sequence[str | os.PathLike[str]]) -> Self:
        files = [Path(path) for path in paths or ["compose.toml"]]
        composition = cls(files[0].absolute().parent)
        for file in files:
            composition.add_file(file)
        return composition

    def add_file(self, path: Path, extended_by: Origin | None = None) -> None:
        try:
            text, real = read_text(path), os.path.realpath(path)
            if extended_by and real in self._laid:  # laid twice, a shared base would undo what came between
                if self._laid[real]:
                    return
                raise ParError(f"{path} extends itself.", remedy="Take it out of one `extends` list.")
            layer = tomllib.loads(text)
        except ParError as error:
            file, key = (extended_by.label, "extends") if extended_by else (str(path), "")
            self._lose(file, key, error.message, error.remedy)
        except (ValueError, RecursionError) as error:
            remedy = "Correct the syntax: plain spaces, straight quotes, and single ones for a path like 'C:\\data'."
            self._lose(str(path), "", f"It is not valid TOML: {error}.", remedy)
        else:
            self._laid[real] = False
            self.add(layer, Origin(str(path), path.absolute().parent))
            self._laid[real] = True

    def add(self, layer: Mapping[str, Any], origin: Origin) -> None:
        layer = Environment(origin.folder, self.root).expand_tree(layer)
        bases = layer.pop("extends", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if isinstance(base, str | Path):
                self.add_file(origin.folder / os.path.expanduser(base), origin)
            else:
                error = base if isinstance(base, ParError) else ParError("It must be a list of paths.")
                self._lose(origin.label, "extends", error.message, error.remedy or 'Write extends = ["base.toml"].')
        self._merge(self.tree, layer, (), origin)

    def add_overrides(self, overrides: Mapping[str, Any]) -> None:
        """Each key is dotted as in TOML, and each value a leaf or a table to merge."""
        # A `use` goes first, since it may start its table afresh.
        for dotted, value in sorted(overrides.items(), key=lambda item: not item[0].endswith(".use")):
            try:
                layer = table = tomllib.loads(f"{dotted} = []")
                while isinstance(inner := table[name := next(iter(table))], dict):
                    table = inner
            except (ValueError, StopIteration):
                self._lose("overrides", dotted, "It is not a key.", "Write it as plugins.retry.enabled.")
            else:
                table[name] = value
                self.add(layer, Origin("overrides", Path.cwd()))

    def _lose(self, file: str, key: str, cause: str, remedy: str) -> None:
        self.whole = False
        self.faults.append(Fault(file, key, cause, remedy))

    def _merge(self, table: dict[str, Any], layer: dict[str, Any], at: Key, origin: Origin) -> None:
        for name, value in layer.items():
            key, old = (*at, name), table.get(name)
            merges = isinstance(value, dict) and isinstance(old, dict)
            if merges and len(at) == 1 and at[0] in SECTIONS and "use" in value:
                merges = value["use"] == table[name].get("use", name)
            if not merges:
                if isinstance(old, dict):
                    self._lost |= {lost: self.origin(lost) for lost in _destinations(old, key)}
                    self._origins = {other: kept for other, kept in self._origins.items() if other[: len(key)] != key}
                table[name], self._origins[key] = {} if isinstance(value, dict) else value, origin
            if isinstance(value, dict):
                self._merge(table[name], value, key, origin)

    def load(self, model: type[M], table: dict[str, Any], at: Key) -> M | None:
        """The validated table, or None once its faults are reported. A default path starts at the root."""
        unexpanded = self.report_unexpanded(table, at)
        try:
            return validated(model, table, at, lambda key: self.origin(key).folder)
        except Exception as error:
            for key, cause, remedy in explain(model, table, error):
                if not any((*at, *key)[: len(known)] == known for known in unexpanded):
                    self.fault((*at, *key), cause, remedy, absence=not key or cause == REQUIRED)
            return None

    def switch(self, key: Key, value: Any) -> bool | None:
        """The value of `enabled` or `worker`, or None once its fault is reported."""
        if isinstance(value, bool):  # so no model is built at most starts
            return value
        return getattr(self.load(OwnKeys, {key[-1]: value}, key[:-1]), key[-1], None)

    def report_lost(self, at: Key, table: Mapping[str, Any], known: Container[str]) -> None:
        """Report each destination that this table once had, and that its present plugin would take."""
        for name in DESTINATIONS:
            if (set_by := self._lost.get((*at, name))) and name in known and name not in table:
                cause = f"A changed `use` starts the table afresh, which drops the `{name}` of {set_by.label}."
                remedy = f'Repeat `{name}` and the keys that go with it, or write {name} = "" to do without it.'
                self.fault((*at, "use"), cause, remedy, absence=True)

    def origin(self, key: Key) -> Origin:
        """The layer that set this key, or else the nearest table around it."""
        while key not in self._origins:
            key = key[:-1]
        return self._origins[key]

    def fault(self, key: Key, cause: str, remedy: str, *, absence: bool = False) -> None:
        if self.whole or not absence:
            self.faults.append(Fault(self.origin(key).label, ".".join(key), cause, remedy.strip()))

    def report_unexpanded(self, value: Any, key: Key) -> set[Key]:
        """Report the `${...}` that failed under a key that is in use, and return where they are."""
        if isinstance(value, ParError):
            self.fault(key, value.message, value.remedy)
            return {key}
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return {found for name, item in items for found in self.report_unexpanded(item, (*key, str(name)))}


def _destinations(value: Any, key: Key) -> Iterator[Key]:
    """Those that are set in a mount's table, or in a whole section."""
    if len(key) == 3 and key[2] in DESTINATIONS and value not in ("", None):
        yield key
    elif len(key) < 3 and key[0] in SECTIONS and isinstance(value, dict):
        for name, item in value.items():
            yield from _destinations(item, (*key, name))
