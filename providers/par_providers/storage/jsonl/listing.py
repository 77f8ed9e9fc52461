"""Listing the folder. Everything here blocks, and is for one thread at a time."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from par_host import StoredSession
from par_providers.storage.jsonl import names
from par_providers.storage.jsonl.reading import LogFile, inspect

REMEMBERED = 20_000
"""So many files are not opened again while they stay the same."""
SETTLED_SECONDS = 2.0
"""File times are coarse, so a file that changed just now could change again and keep its times."""


class _Known(NamedTuple):
    stamp: tuple[int, ...]
    session_id: str
    description: StoredSession


class Listing:
    def __init__(self, folder: Path) -> None:
        self._prefix = os.path.join(folder, "")
        self._known: dict[str, _Known] = {}

    def sessions(self, after: str = "") -> Iterator[StoredSession]:
        """In order of id. A file is looked at only when its turn comes."""
        try:
            with os.scandir(self._prefix) as entries:
                files = [entry.name for entry in entries if entry.name.endswith(names.SUFFIX) and entry.is_file()]
        except FileNotFoundError:
            files = []
        self._known = {name: self._known[name] for name in files if name in self._known}
        for session_id, name in sorted((id, name) for name in files if (id := self._id(name)) and id > after):
            with suppress(FileNotFoundError):  # deleted meanwhile
                if description := self._describe(session_id, name):
                    yield description

    def _id(self, name: str) -> str | None:
        if known := self._known.get(name):
            return known.session_id
        if not names.is_shortened(name):
            return names.id_of(name)
        header = inspect(self._prefix + name, "", LogFile.claimed_header)
        if header and names.id_of(name, header.id):
            return header.id
        with suppress(FileNotFoundError):
            return names.id_of(name, Path(self._prefix + names.spare_name(name)).read_bytes().decode(errors="replace"))
        return None

    def _describe(self, session_id: str, name: str) -> StoredSession | None:
        now, found = time.time(), os.stat(self._prefix + name)
        stamp = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        if (known := self._known.get(name)) and known.stamp == stamp:
            return known.description
        description = inspect(self._prefix + name, session_id, LogFile.describe)
        settled = now - max(found.st_mtime, found.st_ctime) > SETTLED_SECONDS
        if description and settled and (known or len(self._known) < REMEMBERED):
            self._known[name] = _Known(stamp, session_id, description)
        return description
