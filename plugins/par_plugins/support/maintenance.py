"""Hosts for the commands that look after stored data. None runs retention, and none needs a model's key."""

import json
from collections.abc import Iterable
from typing import Any

from par_host import CompositionError, Host, Invocation, Mount
from par_plugins.support.terminal import note

_SESSION_SERVICES = ("events", "session_storage", "sessions", "session_query")


def sessions_host(invocation: Invocation) -> Host:
    """The session services alone, so that no other plugin's work starts and no other plugin's fault counts."""
    mounts, _ = invocation.selection()
    others = [mount for mount in mounts if mount.section != "services" or mount.name not in _SESSION_SERVICES]
    try:
        return _without_retention(invocation, _off(others))
    except CompositionError:  # a store may require what another plugin provides
        return whole_host(invocation)


def whole_host(invocation: Invocation) -> Host:
    """Every plugin, since any may keep data. Only a model provider whose table has a fault is left out."""
    try:
        return _without_retention(invocation, {})
    except CompositionError as error:
        keys = tuple(f"{fault.key}." for fault in error.faults)
    providers = [mount for mount in invocation.selection()[0] if mount.section == "providers"]
    faulty = [mount for mount in providers if any(key.startswith(f"providers.{mount.name}.") for key in keys)]
    host = _without_retention(invocation, _off(faulty))
    for mount in faulty:
        note(f"warning: [providers.{mount.name}] is left out. `par check` shows its fault.")
    return host


def _off(mounts: Iterable[Mount]) -> dict[str, Any]:
    return {f"{mount.section}.{json.dumps(mount.name, ensure_ascii=False)}.enabled": False for mount in mounts}


def _without_retention(invocation: Invocation, overrides: dict[str, Any]) -> Host:
    host = invocation.host(overrides)
    # Only where it is set, since another implementation of the service would refuse the key.
    if any(mount.provides == "sessions" and getattr(mount.config, "retention_days", None) for mount in host.mounts):
        return invocation.host({**overrides, "services.sessions.retention_days": None})
    return host
