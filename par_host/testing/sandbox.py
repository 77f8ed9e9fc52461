"""An application's own composition, with a scripted model and with its data in another folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from par_host import Host, ModelProvider
from par_host.kernel import mounts
from par_host.kernel.host import Settings, compose

DATA = ".par"
_STORES = ("session_storage", "session_query", "memory")


class Sandbox:
    def __init__(self, files: Sequence[Path], folder: Path, model: ModelProvider) -> None:
        self._files, self._folder, self._model = files, folder, model
        self._changes: list[tuple[Settings, Settings]] = []
        # The folder becomes `ctx.root`, where a plugin must still find the application's other files.
        for entry in files[0].absolute().parent.glob("*"):
            if entry.name != DATA:
                with suppress(OSError):  # Windows may not allow links
                    (folder / entry.name).symlink_to(entry, entry.is_dir())

    def change(self, overrides: Settings = None, instances: Settings = None) -> None:
        """Lay these over every host to come."""
        self._changes.append((overrides, instances))

    def host(self, overrides: Settings = None, instances: Settings = None, *, background: bool = True) -> Host:
        composition = compose(self._files)
        services = composition.tree["services"]
        for name in _STORES if isinstance(services, dict) else ():
            if isinstance(table := services[name], dict):  # no key survives that could name the real database
                kept = {key: table[key] for key in ("enabled", "embedding_model") if key in table}
                services[name] = {"use": "sqlite", **kept}
        ready: dict[str, Any] = {}
        for keys, objects in (*self._changes, (overrides, instances)):
            composition.add_overrides(keys or {})
            ready.update(objects or {})
        models = {f"providers.{name}": self._model for name, _ in mounts.enabled_tables(composition, "providers")}
        composition.root = self._folder
        host = Host(composition, None, models | ready, background=background)
        for mount in host.mounts:
            mount.config, mount.entries = self._moved(mount.config), self._moved(mount.entries)
        return host

    def _moved(self, value: Any) -> Any:
        """With each path that leads into a `.par/` leading into the sandbox's."""
        if isinstance(value, Path) and DATA in value.parts:
            return self._folder.joinpath(*value.parts[value.parts.index(DATA) :])
        if type(value) is dict:
            return {name: self._moved(item) for name, item in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self._moved, value))
        for name, item in value if isinstance(value, BaseModel) else ():
            if (new := self._moved(item)) is not item and new != item:
                value = value.model_copy(update={name: new})
        return value
