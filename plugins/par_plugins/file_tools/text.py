"""Text files as people save them. The search worker loads this module, so it imports only the standard library."""

import codecs
import os
import re
import stat
from typing import NamedTuple

MAX_BYTES = 10 * 2**20
MAX_OUTPUT = 50_000
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x19]")
_READING = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))


class Refusal(Exception):
    """Its arguments are a code, a cause and a remedy, and become a `ParError`."""


class Text(NamedTuple):
    content: str
    encoding: str = "utf-8"
    bom: bytes = b""

    def lines(self) -> list[str]:
        return with_lf(self.content).removesuffix("\n").split("\n") if self.content else []

    def line_end(self) -> str | None:
        """The most frequent one."""
        both = self.content.count("\r\n")
        counts = {"\n": self.content.count("\n") - both, "\r\n": both, "\r": self.content.count("\r") - both}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else None

    def encode(self, content: str) -> bytes:
        try:
            return self.bom + content.encode(self.encoding)
        except UnicodeEncodeError as error:
            cause = f"The file's encoding, {self.encoding}, has no character {content[error.start]!a}."
            raise Refusal("unencodable", cause, "Nothing was written. Use another character.") from None


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(name: str) -> str:
    """A file's name on one line, and without the surrogates that stand for undecodable bytes."""
    return name.encode(errors="backslashreplace").decode().replace("\n", "\\n")


def load(path: str) -> Text:
    _check(os.lstat(path))  # first, since merely opening a device or a pipe has effects
    if _is_open_database(path):  # closing a descriptor of it would drop this process's locks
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
    bom = next(filter(data.startswith, _BOMS), b"")
    head = data[:4096]
    if bom:
        encodings = [_BOMS[bom]]
    elif b"\0" in head:  # in UTF-16 without a mark, every other byte of Latin text is zero
        halves = {"utf-16-le": head[1::2], "utf-16-be": head[::2]}
        encodings = [name for name, high in halves.items() if high.count(0) > len(high) / 2]
    else:
        # Valid multi-byte text shows a damaged file to be UTF-8. As Windows-1252 it would read as nonsense.
        encodings = ["utf-8", "cp1252"] if data.decode(errors="ignore").isascii() else ["utf-8"]
    for encoding in encodings:
        try:
            content = data[len(bom) :].decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in content and (bom or encoding == "utf-8" or not _CONTROLS.search(content, 0, 4096)):
            return Text(content, encoding, bom)
    raise Refusal(
        "binary_file",
        "It is binary, or its encoding is damaged.",
        "Only text in UTF-8, UTF-16 or Windows-1252 can be used.",
    )
