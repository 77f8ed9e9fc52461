"""From a composition to its mounts: each selected plugin found, imported and given its config."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from par_host.errors import ParError, suggest
from par_host.kernel import config
from par_host.kernel.composition import SECTIONS, Composition, Key
from par_host.kernel.discovery import PREFIX, InstalledPlugin, installed_plugins
from par_host.kernel.plugin import PLUGIN_API, Plugin


class _NoConfig(BaseModel):
    model_config = ConfigDict(defer_build=True)


@dataclass
class Mount:
    """One table under `[services]`, `[providers]` or `[plugins]`."""

    section: str
    name: str
    use: str
    file: str
    """The layer that chose it."""
    installed: InstalledPlugin | None = None
    """None for a plugin in the application's own code, and for one that cannot be found."""
    plugin: Plugin | None = field(default=None, repr=False)
    """None if it could not be loaded."""
    config: BaseModel | None = field(default=None, repr=False)
    entries: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def key(self) -> Key:
        return (self.section, self.name)

    @property
    def group(self) -> str:
        return PREFIX + (f"services.{self.name}" if self.section == "services" else self.section)

    @property
    def provides(self) -> str | None:
        if self.section == "services":
            return self.name
        return self.plugin.provides if self.plugin and self.section == "plugins" else None

    @property
    def requires(self) -> tuple[str, ...]:
        implied = ("providers",) if self.section == "providers" else ()
        return (*self.plugin.requires, *implied) if self.plugin else implied

    def __str__(self) -> str:
        return f"[{self.section}.{self.name}] ({self.installed or self.use})"


def select(composition: Composition, instances: Mapping[str, object]) -> list[tuple[Mount, dict[str, Any]]]:
    """Each enabled mount with the rest of its table. This imports nothing."""
    installed: dict[tuple[str, str], list[InstalledPlugin]] = {}
    for found in installed_plugins():
        installed.setdefault((found.group, found.name), []).append(found)
    ready = {_instance_key(name): instance for name, instance in instances.items()}
    selected = []
    for section in SECTIONS:
        for name, table in _tables(composition, section):
            key = (section, name)
            if key in ready or not _enabled(composition, key, table.pop("enabled", True)):
                continue
            use = table.pop("use", name)
            mount = Mount(section, name, str(use), composition.origin((*key, "use")).label)
            if isinstance(use, Plugin):
                mount.plugin, mount.use = use, f"{use.function.__module__}:{use.function.__name__}"
            elif not isinstance(use, str):
                if not composition.report_unexpanded(use, (*key, "use")):
                    composition.fault((*key, "use"), "It must be a string.", 'Write a name, or "module:attribute".')
                mount.use = ""
            elif ":" not in use:
                mount.installed = _find(composition, mount, installed)
            selected.append((mount, table))
        for (where, name), instance in ready.items():
            if where == section:
                selected.append(
                    (Mount(section, name, type(instance).__name__, "instances", None, _giving(instance)), {})
                )
    return selected


def load(composition: Composition, mount: Mount, table: dict[str, Any]) -> None:
    """Import the mount's plugin and validate its table."""
    try:
        if mount.plugin is None and (mount.installed or ":" in mount.use):
            mount.plugin = _import(composition, mount)
        model = mount.plugin.config_type if mount.plugin else None
    except (Exception, SystemExit) as error:
        own = isinstance(error, ParError)
        cause = f"{mount.installed or mount.use} cannot be loaded: {'' if own else type(error).__name__ + ': '}{error}"
        remedy = "" if own else "Mend or reinstall it, or set enabled = false."
        composition.fault(mount.key, cause if own else f"{cause.rstrip('.')}.", remedy)
        mount.plugin = None
    if mount.plugin is None:
        return
    if model:
        mount.config = config.load(model, table, mount.key, composition)
    elif table:
        config.load(_NoConfig, table, mount.key, composition)
    if mount.plugin.entries and mount.provides:
        for name, entry in _tables(composition, mount.provides):
            key = (mount.provides, name)
            if _enabled(composition, key, entry.pop("enabled", True)):
                mount.entries[name] = config.load(mount.plugin.entries, {**entry, "name": name}, key, composition)


def _tables(composition: Composition, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
    tables = composition.tree.get(section, {})
    if not isinstance(tables, dict):
        composition.fault((section,), "It must hold tables.", f"Write [{section}.<name>].")
        return
    for name, table in tables.items():
        if isinstance(table, dict):
            yield name, dict(table)
        else:
            remedy = f"Write [{section}.{name}] with its keys below it; enabled = false switches it off."
            composition.fault((section, name), "It must be a table.", remedy)


def _enabled(composition: Composition, key: Key, value: object) -> bool:
    try:
        return value if isinstance(value, bool) else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        if not composition.report_unexpanded(value, (*key, "enabled")):
            composition.fault((*key, "enabled"), "It must be true or false.", "Correct the value.")
        return True


def _find(
    composition: Composition, mount: Mount, installed: Mapping[tuple[str, str], list[InstalledPlugin]]
) -> InstalledPlugin | None:
    found = installed.get((mount.group, mount.use), [])
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"Several distributions claim {mount.use!r}: {'; '.join(map(str, found))}."
        remedy = f'Uninstall all but one, or choose with use = "{found[0].target}".'
    elif names := [name for group, name in installed if group == mount.group]:
        cause = f"No plugin named {mount.use!r} is installed in the group {mount.group}."
        remedy = f'{suggest(mount.use, names)} Otherwise install its package, or write use = "module:attribute".'
    else:
        services = {group.rpartition(".")[2] for group, _ in installed if group.startswith(f"{PREFIX}services.")}
        cause = f"No installed plugin implements a service named {mount.name!r}."
        remedy = f"{suggest(mount.name, services)} Otherwise install its package."
    key = (*mount.key, "use") if mount.use != mount.name else mount.key
    composition.fault(key, cause, remedy)
    return None


def _import(composition: Composition, mount: Mount) -> Plugin:
    folder = str(composition.origin((*mount.key, "use")).folder)
    if not mount.installed and folder not in sys.path:
        sys.path.append(folder)  # the application's own code lies beside the file that names it
    found = pkgutil.resolve_name(mount.installed.target if mount.installed else mount.use)
    if not isinstance(found, Plugin):
        raise ParError("It is not a plugin.", remedy="Name a function that is decorated with @plugin.")
    if found.api > PLUGIN_API:
        raise ParError(
            f"It was written for plugin API {found.api}, and this par-host has {PLUGIN_API}.",
            remedy="Upgrade par-host, or install an earlier version of the plugin.",
        )
    return found


def _instance_key(name: str) -> Key:
    """ "tools" and "services.tools" name a service, and "providers.openai" a model provider."""
    section, _, rest = name.partition(".")
    return (section, rest) if rest and section in ("services", "providers") else ("services", name)


def _giving(instance: object) -> Plugin:
    return Plugin(lambda ctx: instance)
