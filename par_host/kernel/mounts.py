"""From a composition to its mounts: each selected plugin found, imported and given its config."""

import pkgutil
import sys
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from par_host.errors import ParError, suggest
from par_host.kernel.composition import SECTIONS, Composition, OwnKeys
from par_host.kernel.discovery import PREFIX, InstalledPlugin, installed_plugins
from par_host.kernel.plugin import PLUGIN_API, Plugin
from par_host.services import STORES
from par_host.tables import Key, NoConfig
from par_host.validation import spelling


@dataclass(eq=False)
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

    @property
    def uses(self) -> tuple[str, ...]:
        return (*self.requires, *(self.plugin.optional if self.plugin else ()))

    def __str__(self) -> str:
        return f"[{self.section}.{self.name}] ({self.installed or self.use})"


def select(composition: Composition, instances: Mapping[str, object], *, load: bool = False) -> list[Mount]:
    """Each enabled mount. Only with `load` are the plugins imported, and their tables validated."""
    installed = installed_plugins()
    selected = []
    for section in SECTIONS:
        ready = {name: given for key, given in instances.items() if (name := _instance_name(key, section))}
        for name, table in enabled_tables(composition, section, but=ready):
            key, use = (section, name), table.pop("use", name)
            mount = Mount(section, name, use if isinstance(use, str) else "", composition.origin((*key, "use")).label)
            if isinstance(use, Plugin):
                mount.plugin, mount.use = use, f"{use.function.__module__}:{use.function.__name__}"
            elif not isinstance(use, str):
                composition.load(OwnKeys, {"use": use}, key)
            elif ":" not in use:
                mount.installed = _find(composition, mount, installed)
            selected.append((mount, table))
        selected += [(_giving(section, name, given), {}) for name, given in ready.items()]
    for mount, table in selected if load else ():
        _load(composition, mount, table)
    return [mount for mount, _ in selected]


def private_paths(mounts: list[Mount], root: Path) -> set[Path]:
    """The paths in the settings of the services that store, whichever plugins provide them."""
    stores = [m.config for m in mounts if m.config and m.provides in STORES]
    return {root / ".par" / "index"} | {value for store in stores for _, value in store if isinstance(value, Path)}


def _load(composition: Composition, mount: Mount, table: dict[str, Any]) -> None:
    try:
        if mount.plugin or mount.installed or ":" in mount.use:
            mount.plugin = _import(composition, mount)
        model = mount.plugin.config_type if mount.plugin else None
    except (Exception, SystemExit) as error:
        failure = ParError.wrap(error, "Loading it", quote=True)
        remedy = failure.remedy or "Mend or reinstall it, or set enabled = false."
        composition.fault(mount.key, f"Cannot use {mount.installed or mount.use}. {failure.message}", remedy)
        mount.plugin = None
    if mount.plugin is None:
        composition.report_unexpanded(table, mount.key)
        return
    if model:
        composition.report_lost(mount.key, table, {spelling(model, name) for name in model.model_fields})
    # An unreadable layer may have swapped a default service, whose keys are then another plugin's.
    if (model or table) and (composition.whole or (mount.section, mount.file) != ("services", "defaults")):
        mount.config = composition.load(model or NoConfig, table, mount.key)
    if (entries := mount.plugin.entries) and mount.provides:
        for name, entry in enabled_tables(composition, mount.provides):
            key = (mount.provides, name)
            if "name" in entries.model_fields and entry.setdefault("name", name) != name:
                composition.fault((*key, "name"), "The table's own key is its name.", "Remove it.")
            mount.entries[name] = composition.load(entries, entry, key)


def enabled_tables(
    composition: Composition, section: str, but: Container[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A copy of each table of a section that is not switched off."""
    tables = composition.tree.get(section, {})
    if not isinstance(tables, dict):
        composition.fault((section,), "It must hold tables.", f"Write [{section}.<name>].")
        return
    for name, table in tables.items():
        if not isinstance(table, dict):
            remedy = f"Write [{section}.{name}] with its keys below it; enabled = false switches it off."
            composition.fault((section, name), "It must be a table.", remedy)
        elif name not in but:
            rest = dict(table)
            if composition.switch((section, name, "enabled"), rest.pop("enabled", True)) is not False:
                yield name, rest


def _find(composition: Composition, mount: Mount, installed: list[InstalledPlugin]) -> InstalledPlugin | None:
    group = [other for other in installed if other.group == mount.group]
    found = [other for other in group if other.name == mount.use]
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"Several distributions claim {mount.use!r}: {'; '.join(sorted(map(str, found)))}."
        remedy = f'Uninstall all but one, or choose with use = "{found[0].target}".'
    elif homes := _homes(mount, installed):
        cause = f"{mount.use!r} is installed, but does not belong under [{mount.section}.{mount.name}]."
        remedy = f"Write {', or '.join(homes)}. {suggest(mount.use, {other.name for other in group})}"
    elif group or mount.section != "services":
        cause = f"No plugin named {mount.use!r} is installed in the group {mount.group}."
        nearest = suggest(mount.use, {other.name for other in group})
        remedy = f'{nearest} Otherwise install its package, or write use = "module:attribute".'
    else:
        services = {other.group.partition(f"{PREFIX}services.")[2] for other in installed} - {""}
        cause = f"No installed plugin implements a service named {mount.name!r}."
        remedy = f"{suggest(mount.name, services)} Otherwise install its package."
    written = mount.use != mount.name
    composition.fault((*mount.key, "use") if written else mount.key, cause, remedy, absence=not (found or written))
    return None


def _homes(mount: Mount, installed: list[InstalledPlugin]) -> list[str]:
    """The tables in which its name would be found."""
    homes = set()
    for other in installed:
        section, _, service = other.group.removeprefix(PREFIX).partition(".")
        if other.name == mount.use and section in SECTIONS:
            homes.add(f'[services.{service}] with use = "{mount.use}"' if service else f"[{section}.{mount.use}]")
        elif service == mount.use and mount.section != "services":
            homes.add(f"[services.{service}]")
    return sorted(homes)


def _import(composition: Composition, mount: Mount) -> Plugin:
    folder = str(composition.origin((*mount.key, "use")).folder)
    if not (mount.plugin or mount.installed or folder in sys.path):
        sys.path.append(folder)  # the application's own code lies beside the file that names it
    found = mount.plugin or pkgutil.resolve_name(mount.installed.target if mount.installed else mount.use)
    if not isinstance(found, Plugin):
        raise ParError("It is not a plugin.", remedy="Name a function that is decorated with @plugin.")
    if found.api > PLUGIN_API:
        cause = f"It was written for plugin API {found.api}, and this par-host has {PLUGIN_API}."
        raise ParError(cause, remedy="Upgrade par-host, or install an earlier version of the plugin.")
    return found


def _instance_name(key: str, section: str) -> str | None:
    """A key such as "providers.openai" names a model provider, and "tools" or "services.tools" a service."""
    where, _, name = key.partition(".") if key.startswith(("services.", "providers.")) else ("services", "", key)
    return name if where == section else None


def _giving(section: str, name: str, instance: object) -> Mount:
    return Mount(section, name, type(instance).__name__, "instances", plugin=Plugin(lambda ctx: instance))
