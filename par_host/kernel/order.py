"""How the mounts fit together: who provides what, and in which order they start."""

from par_host.errors import suggest
from par_host.kernel.composition import SECTIONS, Composition
from par_host.kernel.mounts import Mount
from par_host.services import PROTOCOLS, RESTRICTED


def start_order(composition: Composition, mounts: list[Mount]) -> list[Mount]:
    """Composition order, except that a service goes ahead of its first user. Reports what does not fit."""
    providers = _providers(composition, mounts)
    _check_tables(composition, mounts)
    ordered: dict[tuple[str, ...], Mount] = {}

    def place(mount: Mount, users: list[Mount]) -> None:
        if mount.key in ordered:
            return
        if mount in users:
            cycle = " -> ".join(user.name for user in [*users[users.index(mount) :], mount])
            composition.fault(mount.key, f"It is in a cycle: {cycle}.", "Take one of these requirements away.")
            return
        for service in _needs(composition, mount, providers):
            place(providers[service], [*users, mount])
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


def _needs(composition: Composition, mount: Mount, providers: dict[str, Mount]) -> list[str]:
    needs = []
    for service in (*mount.requires, *(mount.plugin.optional if mount.plugin else ())):
        if service in RESTRICTED and mount.provides not in RESTRICTED[service]:
            allowed = " and ".join(RESTRICTED[service])
            composition.fault(mount.key, f"Only {allowed} may require {service}.", "Require one of those instead.")
        elif service in providers:
            needs.append(service)
        elif service in mount.requires:
            known = "" if service in PROTOCOLS else suggest(service, providers)
            remedy = f"Mount or enable a plugin that provides it. {known}".rstrip()
            composition.fault(mount.key, f"It requires the service {service!r}, which nothing provides.", remedy)
    return needs


def _check_tables(composition: Composition, mounts: list[Mount]) -> None:
    known = {*SECTIONS, "extends", *(m.provides for m in mounts if m.provides and m.plugin and m.plugin.entries)}
    # Whether a service that is broken, switched off or swapped for an instance would take a table is unknown.
    services = composition.tree.get("services")
    loaded = {mount.provides for mount in mounts if mount.plugin and mount.file != "instances"}
    unsure = (set(services) if isinstance(services, dict) else set()) | {m.name for m in mounts if not m.plugin}
    for name in composition.tree.keys() - known - (unsure - loaded):
        composition.fault((name,), "This key is unknown.", f"{suggest(name, known)} Otherwise remove it.")
