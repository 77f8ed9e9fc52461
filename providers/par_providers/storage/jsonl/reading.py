"""Reading one session's file, and no more of it than is needed. Everything here blocks, and nothing writes."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from par_host import UNKNOWN_SCOPE, ParError, SessionHeader, StoredSession
from par_providers.storage.jsonl import lines
from par_providers.storage.jsonl.lines import HEADER, Commit

logger = logging.getLogger("par_host.sessions")
T = TypeVar("T")
BINARY = getattr(os, "O_BINARY", 0)
_PAUSES, _PAUSE_SECONDS = 50, 0.005
_BLOCK = 8192
_NEAR = 8 * _BLOCK


@dataclass(frozen=True, slots=True)
class Tail:
    seq: int
    """The number of records. If the tail is damaged, as many as there seem to have been."""
    commit: Commit | None
    """The last one that is intact."""
    end: int
    """Where that commit's line ends, before its newline."""
    tidy: bool
    """One newline follows, and nothing else."""
    damaged_at: int | None
    is_torn: bool = False
    """Part of a batch follows."""


class LogFile:
    """An open file, up to the size that it had at first."""

    def __init__(self, session_id: str, descriptor: int, size: int) -> None:
        self._id, self._descriptor, self._size = session_id, descriptor, size
        self._last_read = (0, b"")

    def stat(self) -> tuple[StoredSession, Tail]:
        header, tail = self._header(), self._tail()
        if tail.commit is None or tail.damaged_at is not None:
            raise self._damage(tail.damaged_at, "its last batch cannot be read")
        return StoredSession(header, tail.seq, *tail.commit), tail

    def describe(self) -> StoredSession:
        """As much as can be known of any file, which may not include its scope."""
        with suppress(ParError):
            return self.stat()[0]
        header, seq, commit = self.claimed_header(), 0, None
        try:
            self._check_format()
        except ParError:
            pass
        else:
            tail = self._tail()
            seq, commit = tail.seq, tail.commit
        shown = replace(header, id=self._id) if header else SessionHeader(self._id, UNKNOWN_SCOPE, created_at=0)
        commit = commit or Commit("", 0, None, None)
        return StoredSession(shown, seq, f"unreadable-{self._size}-{commit.revision}", *commit[1:])

    def claimed_header(self) -> SessionHeader | None:
        """Unchecked. Every later format keeps `header` in its first line, so that its sessions can be listed."""
        with suppress(ParError, ValueError, LookupError, TypeError, RecursionError):
            return SessionHeader.from_json(json.dumps(json.loads(self._first_line())["header"]))
        return None

    def read(self, start: int, stop: int) -> list[str]:
        self._check_format()
        tail = self._tail()
        wanted, records = min(stop, tail.seq) - start, list[str]()
        previous, intruder = HEADER - 1, False
        for _, text in self._forwards(self._offset_before(start)) if wanted > 0 else ():
            line, expected = lines.parse(text), start + len(records)
            if line is None or line.seq <= previous:
                intruder = True
                continue
            if line.seq >= expected:
                if line.seq > expected:
                    break
                if intruder and previous == expected - 1:  # no record is missing, so no other read would report it
                    raise self._damage(expected, "a line that does not belong stands before the record")
                records.append(line.text())
                if len(records) == wanted:
                    break
            previous, intruder = line.seq, False
        if len(records) < wanted:
            raise self._damage(start + len(records), "the record is missing or was altered")
        if tail.damaged_at is not None and stop > max(start, tail.seq):
            raise self._damage(tail.damaged_at, "its last batch cannot be read")
        return records

    def after(self, tail: Tail) -> bytes:
        return b"\n".join(text for _, text in self._forwards(tail.end))

    def is_growing(self) -> bool:
        """A long write shows in parts, and its thread may stall between them. So a file just written gets a moment."""
        for _ in range(_PAUSES):
            found = os.fstat(self._descriptor)
            if found.st_size != self._size or time.time() - found.st_mtime > _PAUSES * _PAUSE_SECONDS:
                break
            time.sleep(_PAUSE_SECONDS)
        return os.fstat(self._descriptor).st_size != self._size

    def _check_format(self) -> None:
        if (version := lines.version_of(self._first_line()) or 0) > lines.FORMAT:
            raise ParError(
                f"The file of the session {self._id!r} has format {version}, "
                f"and this release reads up to {lines.FORMAT}.",
                category="unsupported",
                code="unsupported_format",
                remedy="Upgrade par-host.",
            )

    def _header(self) -> SessionHeader:
        self._check_format()
        if (line := lines.parse(self._first_line())) and line.seq == HEADER:
            with suppress(ParError):
                if (header := SessionHeader.from_json(line.text())).id == self._id:
                    return header
        raise self._damage(None, "its header cannot be read, or is another session's")

    def _tail(self) -> Tail:
        """After the last commit, a torn write leaves the next records in order and then part of a line, no more."""
        commit, end, tidy = None, 0, False
        highest = lowest = None  # of the intact lines seen
        damaged, lost, seen = False, 0, 0
        for offset, raw in self._backwards():
            unended = offset + len(raw) == self._size
            if unended:
                raw = raw.rstrip(b"\0")  # a power cut can leave the new length without the new bytes
            if not (text := lines.trim(raw)):
                continue
            seen += 1
            if (line := lines.parse(text)) is None:
                damaged |= not (unended and lines.is_unfinished(raw))
                lost += highest is None and lines.begins_record(text)
                continue
            damaged |= lowest not in (None, line.seq + 1)
            highest, lowest = line.seq if highest is None else max(highest, line.seq), line.seq
            if commit := line.committed():
                end = offset + len(raw.rstrip())
                tidy = not unended and end + 1 == self._size
                if not damaged:
                    return Tail(line.seq + 1, commit, end, tidy, None, seen > 1)
                break
        # Creation is atomic, so a file with no commit at all is damaged too.
        intact = 0 if highest is None else highest + 1
        return Tail(intact + lost, commit, end, tidy, intact)

    def _offset_before(self, seq: int) -> int:
        """The start of a line not far before this record, by bisection that steps over damage."""
        low, high = 0, self._size if seq else 0
        while high - low > _NEAR:
            middle = (low + high) // 2
            for offset, text in self._forwards(middle):
                if offset > middle and (line := lines.parse(text)):
                    low, high = (offset, high) if line.seq < seq else (low, middle)
                    break
            else:
                high = middle
        return low

    def _first_line(self) -> bytes:
        return lines.trim(self._bytes(0, _BLOCK).partition(b"\n")[0])  # no header is longer

    def _forwards(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Each line that is not blank, trimmed, with its offset."""
        rest, step = b"", _BLOCK
        while True:
            block = self._bytes(offset + len(rest), step)
            *whole, rest = (rest + block).split(b"\n") if block else (rest.rstrip(b"\0"), b"")
            for raw in whole:
                if text := lines.trim(raw):
                    yield offset, text
                offset += len(raw) + 1
            if not block:
                return
            step = max(min(2 * step, 2 * _NEAR), len(rest))

    def _backwards(self) -> Iterator[tuple[int, bytes]]:
        """Each line with its offset, beginning with whatever follows the last newline."""
        start, data, stop = self._size, b"", 0
        while True:
            cut = data.rfind(b"\n", 0, stop)
            if cut < 0 and start:
                step = min(start, max(_BLOCK, stop))
                start -= step
                data = self._bytes(start, step).ljust(step, b"\0") + data[:stop]  # short if a writer is mending it
                stop = len(data)
                continue
            yield start + cut + 1, data[cut + 1 : stop]
            if cut < 0:
                return
            stop = cut

    def _bytes(self, offset: int, count: int) -> bytes:
        count = min(count, self._size - offset)
        known_at, known = self._last_read
        if count > 0 and not known_at <= offset <= known_at + len(known) - count:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            known_at, known = self._last_read = offset, os.read(self._descriptor, count)
        return known[offset - known_at : offset - known_at + count] if count > 0 else b""

    def _damage(self, seq: int | None, cause: str) -> ParError:
        return ParError(
            f"The session {self._id!r} is damaged{'' if seq is None else f' at seq {seq}'}: {cause}.",
            category="external_failure",
            code="session_corrupt",
            remedy="Copy what is readable with `par sessions verify --salvage`, or restore it from a backup.",
            details={"session_id": self._id, "seq": seq},
        )


def report_torn(stored: StoredSession, outcome: str) -> None:
    """Nothing that the store keeps tells a write that was never acknowledged from the loss of some that were."""
    logger.warning(
        "The session %r of the scope %r has a torn end from seq %d, which %s. A crash during a write leaves one, "
        "and loses nothing. If the file was copied or restored, it was cut short: restore it again.",
        stored.header.name or stored.header.id,
        stored.header.scope,
        stored.seq,
        outcome,
    )


def inspect(path: str, session_id: str, look: Callable[[LogFile], T]) -> T | None:
    """Look at a file without a lease. None if it is missing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | BINARY)
    except FileNotFoundError:
        return None
    try:
        for _ in range(2):  # a writer that replaces a torn tail meanwhile can make a sound file look damaged
            with suppress(ParError):
                return look(LogFile(session_id, descriptor, os.fstat(descriptor).st_size))
        return look(LogFile(session_id, descriptor, os.fstat(descriptor).st_size))
    finally:
        os.close(descriptor)
