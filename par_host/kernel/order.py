"""How the mounts fit together: who provides what, and in which order they start."""

from par_host.errors import Fault, suggest
from par_host.kernel.composition import SECTIONS, Composition
from par_host.kernel.mounts import Mount
from par_host.services import IMPLIED, PROTOCOLS, RESTRICTED
from par_host.tables import Key


def start_order(composition: Composition, mounts: list[Mount]) -> list[Mount]:
    """Composition order, except that a service goes ahead of its first user. Reports what does not fit."""
    swapped = {mount.provides for mount in mounts if mount.file == "instances"} - {None}
    _check_names(composition, mounts)
    mounts = [mount for mount in mounts if mount.file == "instances" or mount.provides not in swapped]
    provided = {mount.provides for mount in mounts}
    mounts = [m for m in mounts if m.file != "defaults" or m.name not in IMPLIED or provided.issuperset(m.requires)]
    providers = _providers(composition, mounts)
    unloaded = {mount.name for mount in mounts if not mount.plugin}  # each may provide the service of its name
    ordered: dict[Key, Mount] = {}

    def place(mount: Mount, users: list[Mount]) -> None:
        if mount.key in ordered:
            return
        if mount in users:
            cycle = " -> ".join(user.name for user in [*users[users.index(mount) :], mount])
            composition.fault(mount.key, f"It is in a cycle: {cycle}.", "Take one of these requirements away.")
            return
        for service in mount.uses:
            if service in RESTRICTED and mount.provides not in RESTRICTED[service]:
                allowed = " and ".join(RESTRICTED[service][:2])
                composition.fault(mount.key, f"Only {allowed} may require {service}.", "Require one of those instead.")
            elif service in providers:
                place(providers[service], [*users, mount])
            elif service in mount.requires and service not in unloaded:
                cause = f"It requires the service {service!r}, which nothing provides."
                nearest = "" if service in PROTOCOLS else suggest(service, providers)
                composition.fault(mount.key, cause, f"Mount or enable one that does. {nearest}", absence=True)
        ordered[mount.key] = mount

    for mount in mounts:
        place(mount, [])
    return list(ordered.values())


def _providers(composition: Composition, mounts: list[Mount]) -> dict[str, Mount]:
    providers: dict[str, Mount] = {}
    for mount in mounts:
        declared = mount.plugin.provides if mount.plugin else None
        if declared and declared != mount.provides:
            cause = f"{mount.use} provides the service {declared!r}."
            composition.fault(mount.key, cause, f"Mount it as [services.{declared}].")
        if mount.provides and (first := providers.setdefault(mount.provides, mount)) is not mount:
            cause = f"The service {mount.provides!r} is provided by {first} too."
            composition.fault(mount.key, cause, "Set enabled = false on one of them.")
    return providers


def _check_names(composition: Composition, mounts: list[Mount]) -> None:
    """Report each top-level key and each instance that nothing would take."""
    loaded = [mount.plugin for mount in mounts if mount.plugin and mount.file != "instances"]
    tables = [composition.tree.get(section) for section in ("services", "plugins")]
    named = {name for table in tables if isinstance(table, dict) for name in table}
    known = {
        *SECTIONS,
        "extends",
        "worker",
        *(m.provides for m in mounts if m.provides and m.plugin and m.plugin.entries),
    }
    # Whether a mount that is broken, switched off or swapped for an instance would take a table is unknown.
    unsure = named - {mount.name for mount in mounts if mount.plugin in loaded}
    for name in sorted(composition.tree.keys() - known - unsure):
        composition.fault((name,), "This key is unknown.", f"{suggest(name, known)} Otherwise remove it.", absence=True)
    services = {*PROTOCOLS, *named, *(name for p in loaded for name in (*p.requires, *p.optional, p.provides) if name)}
    for mount in mounts:
        if (mount.file, mount.section) == ("instances", "services") and mount.name not in services:
            remedy = f'{suggest(mount.name, services)} A model provider is written "providers.<name>".'
            composition.faults.append(Fault("instances", mount.name, "No plugin provides or uses it.", remedy))
