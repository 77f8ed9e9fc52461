"""A file's next content, and how it replaces the last."""

import errno
import os
import re
import secrets
import stat
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from par_host import capabilities

from .text import MAX_BYTES, Refusal, Text, load, pinned, with_lf

_LOCKS: list[threading.Lock] = []
"""Every host in the process shares these."""
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def _make_locks() -> None:
    _LOCKS[:] = [threading.Lock() for _ in range(64)]


_make_locks()
capabilities.on_fork(in_child=_make_locks)  # A thread that held one does not exist there.


def restyled(text: str, line_end: str | None) -> str:
    return with_lf(text).replace("\n", line_end) if line_end else text


def edited(file: Text, edits: Sequence[tuple[str, str]]) -> str:
    """Each old text is sought in the file as it is now, whatever its line ends. The rest stays as it is."""
    plain, spans = file.shown(), []
    for number, (old, new) in enumerate(edits, 1):
        start = plain.find(old := with_lf(old))
        if start < 0:
            remedy = "Nothing was written. Read the file, and copy the text exactly, without line numbers."
            raise Refusal("text_not_found", f"The old text of edit {number} is not in the file.", remedy)
        if (again := plain.find(old, start + 1)) >= 0:
            first, second = (plain.count("\n", 0, at) + 1 for at in (start, again))
            cause = f"The old text of edit {number} occurs more than once, first on lines {first} and {second}."
            raise Refusal("text_ambiguous", cause, "Nothing was written. Include more of the text around it.")
        spans.append((start, start + len(old), number, new))
    spans.sort()
    for (_, end, one, _), (start, _, other, _) in pairwise(spans):
        if start < end:
            raise Refusal("edits_overlap", f"Edits {one} and {other} overlap.", "Nothing was written. Merge them.")
    # Where `plain` is one character shorter than the file.
    shortened = [found.start() - count for count, found in enumerate(re.finditer("\r\n", file.content))]
    pieces, done, line_end = [], 0, file.line_end()
    for start, end, _, new in spans:
        pieces += [file.content[done : start + bisect_left(shortened, start)], restyled(new, line_end)]
        done = end + bisect_left(shortened, end)
    return "".join(pieces) + file.content[done:]


def rewrite(real: Path, change: Callable[[Text], str]) -> int:
    """Replace the file's text by what `change` makes of it, all or nothing. Gives the size in bytes."""
    with _LOCKS[hash(str(real).casefold()) % len(_LOCKS)], pinned(str(real.parent)) as folder:
        path = Path(folder, real.name)
        before = _status(path)
        file = load(str(real)) if before else Text("")
        if before and not (before.st_mode & 0o222 and os.access(path, os.W_OK)):
            raise PermissionError(errno.EACCES, "The file is read-only")
        data = file.encode(change(file))
        if len(data) > MAX_BYTES:
            raise Refusal("file_too_large", f"It would have over {MAX_BYTES:,} bytes.", "Split it into several files.")
        draft = path.with_name(f".par-draft-{secrets.token_hex(8)}")
        try:
            with open(os.open(draft, _CREATING, 0o600 if before else 0o666), "wb") as output:
                output.write(data)
                output.flush()
                os.fsync(output.fileno())
                if before:
                    # Changing the owner needs a privilege, and Windows has no such call.
                    with suppress(OSError, AttributeError):
                        os.fchown(output.fileno(), before.st_uid, before.st_gid)
                    os.chmod(output.fileno() if os.chmod in os.supports_fd else draft, stat.S_IMODE(before.st_mode))
            if _version(_status(path)) != _version(before):
                raise Refusal("file_changed", "Another program changed it.", "Nothing was written. Read it again.")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        return len(data)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


def _version(status: os.stat_result | None) -> tuple[int, ...] | None:
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None
