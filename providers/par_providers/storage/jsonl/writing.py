"""Changing session files. Everything here blocks, and the caller holds the session's lease."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from par_host import ParError, RecordBatch, SessionHeader, capabilities
from par_providers.storage.jsonl import lines, names
from par_providers.storage.jsonl.children import Children, sync_folder
from par_providers.storage.jsonl.reading import BINARY, LogFile, inspect, report_torn


class Mark(NamedTuple):
    """How a write left a file. While that still holds, the next one need not read it."""

    inode: int
    size: int
    seq: int
    revision: str
    is_flagged: bool = False
    """This writer has put the session's flag in `WAKING`."""


@dataclass(slots=True)
class Change:
    session_id: str
    batch: RecordBatch | None
    """None deletes."""
    mark: Mark | None = None
    error: Exception | None = None


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts = folder / ".drafts"
        self._waking = folder / names.WAKING
        self.children = Children(folder)
        self.name = os.urandom(8).hex()
        """Begins the name of each of this writer's drafts."""

    def apply(self, changes: Sequence[Change]) -> None:
        """Each change gets its own outcome. Creations and deletions share one sync of the folder."""
        entries = []
        for change in changes:
            try:
                if change.batch is None:
                    self._remove(change.session_id)
                elif change.batch.create:
                    change.mark = self._create(change.batch)
                else:
                    change.mark = self._append(change.batch, change.mark)
                    continue
                entries.append(change)
            except Exception as error:
                change.error = error
        try:
            if entries:
                sync_folder(self._folder)
        except OSError as error:
            for change in entries:
                change.error = error
                with suppress(OSError):
                    self._remove(change.session_id)

    def prepare(self) -> None:
        """The folder, and those above it, may be as new as the first session."""
        self._drafts.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._waking.mkdir(mode=0o700, exist_ok=True)
        for folder in self._folder.parents:
            with suppress(OSError):  # then it is not one that this user made
                sync_folder(folder)

    def other_drafters(self) -> set[str]:
        return {draft.name.partition("-")[0] for draft in self._drafts.glob("*-*.draft")} - {self.name}

    def drafted_ids(self, writer: str) -> list[str]:
        drafts = [draft for draft in self._drafts.glob("*-*.draft") if draft.name.startswith(f"{writer}-")]
        return [header.id for draft in drafts if (header := inspect(str(draft), "", LogFile.claimed_header))]

    def discard_stray_flag(self, session_id: str) -> None:
        if not os.path.lexists(self._folder / (name := names.file_name(session_id))):
            (self._waking / name).unlink(missing_ok=True)
            self.children.discard(name, None)

    def discard_drafts(self, writer: str) -> None:
        for draft in self._drafts.glob("*-*.draft"):
            if draft.name.startswith(f"{writer}-"):
                draft.unlink(missing_ok=True)

    def _create(self, batch: RecordBatch) -> Mark:
        name, revision = names.file_name(batch.header.id), os.urandom(12).hex()
        if conflict := batch.conflict(0 if os.path.lexists(self._folder / name) else None):
            raise conflict
        data = lines.encode(batch, revision)
        inode = self._publish(name, data, batch.header, flagged=batch.wake_at is not None)
        if names.is_shortened(name):
            with suppress(OSError):  # the session stands, and has its id in its header
                self._publish(names.spare_name(name), batch.header.id.encode())
        return Mark(inode, len(data), len(batch.records), revision, batch.wake_at is not None)

    def _publish(self, name: str, data: bytes, header: SessionHeader | None = None, *, flagged: bool = False) -> int:
        draft = self._drafts / f"{self.name}-{os.urandom(8).hex()}.draft"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY
        try:
            descriptor = os.open(draft, flags, 0o600)
        except FileNotFoundError:  # someone has tidied the folder
            self.prepare()
            descriptor = os.open(draft, flags, 0o600)
        try:
            try:
                _write(descriptor, data)
                inode = os.fstat(descriptor).st_ino
            finally:
                os.close(descriptor)
            if header:
                self.children.add(header)
            if flagged:
                self._flag(name)
            os.replace(draft, self._folder / name)
        except OSError:
            (self._waking / name).unlink(missing_ok=True)
            draft.unlink(missing_ok=True)
            if header:
                self.children.discard(name, header)
            raise
        return inode

    def _flag(self, name: str) -> None:
        """This precedes the write that sets `wake_at`. It needs no sync, since a new host looks at every file once."""
        try:
            os.close(os.open(self._waking / name, os.O_WRONLY | os.O_CREAT, 0o600))
        except FileNotFoundError:  # Someone has tidied the folder.
            self.prepare()
            (self._waking / name).touch(0o600)

    def _append(self, batch: RecordBatch, mark: Mark | None) -> Mark:
        name = names.file_name(batch.header.id)
        try:
            descriptor = os.open(self._folder / name, os.O_RDWR | os.O_APPEND | BINARY)
        except FileNotFoundError as error:
            raise batch.conflict(None) or error from None
        try:
            found, tail = os.fstat(descriptor), None
            if mark is None or (mark.inode, mark.size) != (found.st_ino, found.st_size):
                file = LogFile(batch.header.id, descriptor, found.st_size)
                stored, tail = file.stat()
                mark = Mark(found.st_ino, found.st_size, stored.seq, stored.revision)
            if conflict := batch.conflict(mark.seq):
                raise conflict
            if not batch.records:
                return mark._replace(size=-1) if tail else mark  # the next write must still mend the tail
            revision = os.urandom(12).hex()
            size, data = mark.size, lines.encode(batch, revision)
            if tail and not tail.tidy:
                if tail.is_torn:
                    report_torn(stored, f"is moved to {self._set_aside(name, file.after(tail))}")
                size, data = tail.end, b"\n" + data
                _cut(descriptor, size)
            if (wakes := batch.wake_at is not None) and not mark.is_flagged:
                self._flag(name)
            try:
                _write(descriptor, data)
            except OSError:
                with suppress(OSError):  # what stays is a torn tail
                    _cut(descriptor, size)
                raise
            if not wakes and (mark.is_flagged or tail):
                with suppress(OSError):  # A stray flag costs a listing only a look at the file.
                    os.unlink(self._waking / name)
            return Mark(mark.inode, size + len(data), mark.seq + len(batch.records), revision, wakes)
        finally:
            os.close(descriptor)

    def _set_aside(self, name: str, torn: bytes) -> Path:
        path = self._folder / names.torn_name(name)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | BINARY, 0o600)
        try:
            _write(descriptor, torn + b"\n")
        finally:
            os.close(descriptor)
        sync_folder(self._folder)
        return path

    def _remove(self, session_id: str) -> None:
        name, header = names.file_name(session_id), None
        with suppress(OSError):
            header = inspect(str(self._folder / name), session_id, LogFile.claimed_header)
        if names.is_shortened(name):
            (self._folder / names.spare_name(name)).unlink(missing_ok=True)
        (self._folder / names.torn_name(name)).unlink(missing_ok=True)
        (self._folder / name).unlink(missing_ok=True)
        self.children.discard(name, header)
        (self._waking / name).unlink(missing_ok=True)


def upgrade(folder: Path) -> None:
    """Give the store this format, or refuse a newer one. Any step may be the last before a crash.

    Format 1 locks bytes of the file `.leases`, and looks it up for each lease. Turning it into a folder shuts out the
    hosts of that format, running or not. The file lives on as `.locks`, so the leases that they hold still count.
    """
    gate, locks = folder / ".leases", folder / ".locks"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    while not gate.is_dir():
        try:
            if gate.exists():
                with suppress(FileNotFoundError, FileExistsError):
                    os.link(gate, locks)  # Unlike a rename, this cannot replace what another host has put there.
            gate.unlink(missing_ok=True)
            with suppress(FileExistsError):
                gate.mkdir(mode=0o700)
        except OSError:
            if not gate.is_dir():  # Otherwise another host was faster.
                raise
    formats = [int(name[7:]) for name in os.listdir(gate) if re.fullmatch("format-[0-9]+", name)]
    if (found := max(formats, default=0)) > lines.FORMAT:
        raise ParError(
            f"The session store {folder} has format {found}, and this release reads up to {lines.FORMAT}.",
            category="unsupported",
            code="unsupported_format",
            remedy="Upgrade par-host.",
        )
    if found < lines.FORMAT:
        (gate / f"format-{lines.FORMAT}").touch(0o600)
        sync_folder(folder)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
    capabilities.sync_file(descriptor)


def _cut(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)
    capabilities.sync_file(descriptor)
