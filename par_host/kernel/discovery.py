"""Entry points make a plugin findable. Nothing here imports one."""

import logging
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
    owners = []
    for distribution in importlib_metadata.distributions():
        try:  # only those that concern us are parsed, and one that is damaged hides no other
            if PREFIX in (distribution.read_text("entry_points.txt") or ""):
                owners.append((distribution, distribution.entry_points))
        except Exception as error:
            logging.getLogger("par_host").warning("A distribution's entry_points.txt is damaged: %s", error)
    # A distribution may be on the path twice. As with its modules, the first counts.
    first = {len(owners) > 1 and owner[0].name: owner for owner in reversed(owners)}
    return [
        InstalledPlugin(point.name, point.group, ":".join(filter(None, (point.module, point.attr))), distribution)
        for distribution, points in first.values()
        for point in points
        if point.group.startswith(PREFIX)
    ]
