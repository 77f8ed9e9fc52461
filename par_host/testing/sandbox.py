"""An application's own composition, with a scripted model and with its data in another folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from par_host import Host, ModelProvider
from par_host.kernel import mounts
from par_host.kernel.composition import Composition
from par_host.kernel.host import Settings
from par_host.services import STORES
from par_host.tables import Key, with_paths

DATA = ".par"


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
        composition = Composition.of_files(self._files)
        services = composition.tree["services"]
        for name in STORES if isinstance(services, dict) else ():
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
            mount.config, mount.entries = with_paths((mount.config, mount.entries), self._moved)
        return host

    def _moved(self, path: Path, key: Key) -> Path:
        """A path that leads into a `.par/` leads into the sandbox's."""
        return self._folder.joinpath(*path.parts[path.parts.index(DATA) :]) if DATA in path.parts else path
