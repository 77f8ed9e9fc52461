"""Entry points make a plugin findable. Nothing here imports one."""

from dataclasses import dataclass, field

import importlib_metadata

PREFIX = "par_host."


@dataclass(frozen=True)
class InstalledPlugin:
    name: str
    group: str
    target: str
    """"module:attribute"."""
    _distribution: importlib_metadata.Distribution = field(repr=False, compare=False)

    # Parsing a distribution's metadata is slow, so it waits for a listing or an error.
    @property
    def distribution(self) -> str:
        return self._distribution.name

    @property
    def version(self) -> str:
        return self._distribution.version

    def __str__(self) -> str:
        return f"entry point {self.name} = {self.target} of {self.distribution} {self.version}"


def installed_plugins() -> list[InstalledPlugin]:
    """Every entry point in a `par_host.*` group, from one scan of the installed metadata."""
    return [
        InstalledPlugin(point.name, point.group, point.value, point.dist)
        for point in importlib_metadata.entry_points()
        if point.group.startswith(PREFIX) and point.dist
    ]
