"""Hosts with no more than a test names: every default mount is switched off unless it is kept."""

import tomllib
from importlib.resources import files

import pytest

from par_host import CompositionError, Host

DEFAULTS = tomllib.loads((files("par_host") / "defaults.toml").read_text())


def only(*kept):
    """Overrides that switch off the defaults, but for these."""
    return {
        f"{section}.{name}.enabled": False for section in DEFAULTS for name in DEFAULTS[section] if name not in kept
    }


def bare(*plugins, keep=(), instances=None, **tree):
    """A host of these plugins, each mounted under its function's name, with `tree` as further tables."""
    mounted = {plugin.function.__name__: {"use": plugin} for plugin in plugins}
    tree["plugins"] = {**mounted, **tree.get("plugins", {})}
    return Host.from_dict(tree, overrides=only(*keep), instances=instances)


def faults_of(make, *arguments, **keywords):
    """The faults of the host that `make` refuses, by key."""
    with pytest.raises(CompositionError) as caught:
        make(*arguments, **keywords)
    assert all(fault.file and fault.cause and fault.remedy for fault in caught.value.faults)
    return {fault.key: fault for fault in caught.value.faults}
