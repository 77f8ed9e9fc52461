"""Entry points make a plugin findable. Nothing here imports one."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import importlib_metadata

PREFIX = "par_host."
_NAME = re.compile(r"^Name: *(\S+)", re.MULTILINE | re.IGNORECASE)
_scanned: ContextVar[list["InstalledPlugin"] | None] = ContextVar("par_host.scanned", default=None)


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
    if (scanned := _scanned.get()) is not None:
        return list(scanned)
    owners: dict[object, tuple[Any, importlib_metadata.EntryPoints]] = {}
    for distribution in importlib_metadata.distributions():
        try:  # only those that concern us are parsed, and one that is damaged hides no other
            if PREFIX in (distribution.read_text("entry_points.txt") or ""):
                # A distribution may be on the path twice. As with its modules, the first counts.
                owners.setdefault(_identity(distribution), (distribution, distribution.entry_points))
        except Exception as error:
            logging.getLogger("par_host").warning("A distribution's entry_points.txt is damaged: %s", error)
    return [
        InstalledPlugin(point.name, point.group, ":".join(filter(None, (point.module, point.attr))), distribution)
        for distribution, points in reversed(owners.values())
        for point in points
        if point.group.startswith(PREFIX)
    ]


@contextmanager
def one_scan() -> Iterator[None]:
    """Inside, every call of `installed_plugins` shares one scan."""
    token = _scanned.set(installed_plugins())
    try:
        yield
    finally:
        _scanned.reset(token)


def _identity(distribution: Any) -> object:
    """Its normalised name, without the cost of parsing all of its metadata."""
    try:
        found = _NAME.search(distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")
    except (OSError, ValueError):
        found = None
    return re.sub(r"[-_.]+", "-", found[1]).lower() if found else distribution
