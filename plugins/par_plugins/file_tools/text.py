"""Text files, with the encoding and line ends that a change must keep. The search worker loads this module."""

import codecs
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from par_host.toolkit import detect_encoding

MAX_BYTES = 10 * 2**20
MAX_OUTPUT = 50_000
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_DAMAGED = re.compile("[\udc80-\udcff]")  # These stand for bytes that are not UTF-8, so that a change keeps them.
_READING = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))


class Refusal(Exception):
    """Its arguments are a code, a cause and a remedy, and become a `ParError`."""


class Text(NamedTuple):
    content: str
    encoding: str = "utf-8"
    bom: bytes = b""
    doubtful: bool = False
    """Whether another encoding is about as likely, or some bytes are damaged."""
    exact: bool = True
    """Whether the content encodes to the bytes that it came from. Some code pages have two codes for a character."""

    def shown(self) -> str:
        """With LF for each line end, and U+FFFD for each damaged byte."""
        return with_lf(_DAMAGED.sub("\ufffd", self.content) if self.doubtful else self.content)

    def lines(self) -> list[str]:
        return self.shown().removesuffix("\n").split("\n") if self.content else []

    def line_end(self) -> str | None:
        """The most frequent one."""
        both = self.content.count("\r\n")
        counts = {"\n": self.content.count("\n") - both, "\r\n": both, "\r": self.content.count("\r") - both}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else None

    def encode(self, content: str) -> bytes:
        """Where the encoding is in doubt, the file's own bytes and ASCII are still right in any reading."""
        added = Counter(content) - Counter(self.content) if self.doubtful else ()
        if not (self.exact or content.isascii()) or not "".join(added).isascii():
            cause = f"It is not valid UTF-8, and writing this as {self.encoding}, which is a guess, could damage it."
            raise Refusal("unknown_encoding", cause, "Nothing was written. Ask the user to save it as UTF-8.")
        try:
            return self.bom + content.encode(self.encoding, "surrogateescape" if self.doubtful else "strict")
        except UnicodeEncodeError as error:
            cause = f"The file's encoding, {self.encoding}, has no character {content[error.start]!a}."
            raise Refusal("unencodable", cause, "Nothing was written. Use another character.") from None


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(name: str) -> str:
    """A file's name on one line, and without the surrogates that stand for undecodable bytes."""
    return name.encode(errors="backslashreplace").decode().replace("\n", "\\n")


@contextmanager
def pinned(folder: str) -> Iterator[str]:
    """A path that leads to this real folder even if a command swaps it for a link, where the system has one."""
    if not (hasattr(os, "O_PATH") and os.path.isdir("/proc/self/fd")):
        yield folder
        return
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(held := f"/proc/self/fd/{descriptor}").casefold() != folder.casefold():
            raise Refusal("file_changed", "Another program moved its folder.", "Try it again.")
        yield held
    finally:
        os.close(descriptor)


def load(path: str) -> Text:
    with pinned(os.path.dirname(path)) as folder:
        path = os.path.join(folder, os.path.basename(path))
        _check(os.lstat(path))  # This comes first, since merely opening a device or a pipe has effects.
        if _is_open_database(path):  # Closing a descriptor of it would drop this process's locks.
            raise Refusal("binary_file", "It is part of a database in use.", "Only text files can be used.")
        with open(os.open(path, _READING), "rb") as file:
            status = os.fstat(file.fileno())
            _check(status)
            return _decode(file.read(status.st_size or MAX_BYTES))


def _is_open_database(path: str) -> bool:
    return os.access(re.sub(r"-(wal|shm)\Z", "", path) + "-wal", os.F_OK)


def _check(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise Refusal("not_a_file", "It is a folder.", "Name a file in it; `ls` lists them.")
    if not stat.S_ISREG(status.st_mode):
        raise Refusal("not_a_file", "It is a pipe, socket or device.", "Name a regular file.")
    if status.st_size > MAX_BYTES:
        cause = f"It has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}."
        raise Refusal("file_too_large", cause, "Ask the user for an excerpt.")


def _decode(data: bytes) -> Text:
    try:
        # ASCII fits every encoding, so there the choice only decides how an edit's new characters are written.
        encoding = "utf-8" if data.isascii() and b"\0" not in data else detect_encoding(data, strict=True)
        doubtful = False
    except Exception:  # It is a ParError, which the search worker cannot import. Any other is raised again.
        encoding, doubtful = detect_encoding(data), True
    if encoding:
        bom = data[: len("".encode(encoding))]
        encoding = _BOMS.get(bom, encoding)
        with suppress(UnicodeError):
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            if "\0" not in (content := data[len(bom) :].decode(encoding, errors)):
                if encoding.startswith("utf"):
                    return Text(content, encoding, bom, doubtful=bool(_DAMAGED.search(content)))
                exact = content.encode(encoding, "replace") == data
                return Text(content, encoding, bom, doubtful, exact)
    raise Refusal("binary_file", "It is binary, or its encoding is damaged.", "Only text files can be used.")
