"""A checksum for each record and header, for a store that has none of its own.

It covers the session's id and the position too, so a row in the wrong place fails it. It leads the text as a JSON
member, so a store needs no column for it, and what was JSON stays JSON.
"""

from collections.abc import Iterable
from zlib import crc32

from par_host.errors import ParError
from par_host.services.session_log import SessionHeader
from par_host.services.session_storage import RecordBatch

__all__ = ["Unchecked", "checked_header", "checked_records", "sealed_header", "sealed_records"]

_HEADER = -1
_SEAL = len('{"crc":"01234567",')


class Unchecked(str):
    """A record that was stored with no checksum."""

    __slots__ = ()


def sealed_records(batch: RecordBatch) -> list[str]:
    """What to store for a batch's records."""
    return [_sealed(batch.header.id, seq, record) for seq, record in enumerate(batch.records, batch.start)]


def checked_records(session_id: str, start: int, stored: Iterable[str]) -> list[str]:
    """The records as they were appended, from seq `start` on. Raises `session_corrupt`."""
    return [_checked(session_id, seq, text) for seq, text in enumerate(stored, start)]


def sealed_header(header: SessionHeader) -> str:
    """What to store for a header."""
    return _sealed(header.id, _HEADER, header.to_json())


def checked_header(session_id: str, stored: str) -> SessionHeader:
    """Raises `session_corrupt`."""
    return SessionHeader.from_json(_checked(session_id, _HEADER, stored))


def _sealed(session_id: str, seq: int, text: str) -> str:
    crc = crc32(f"{session_id} {seq} {text}".encode(errors="surrogatepass"))
    return f'{{"crc":"{crc:08x}",{text[1:]}' if text.startswith('{"') else f'{{"crc":"{crc:08x}"}}{text}'


def _checked(session_id: str, seq: int, stored: str) -> str:
    # Either of two marks shows a seal, so that no single change makes a sealed record pass for an old one.
    if not stored.startswith('{"crc":') and not stored.startswith(('","seq":', '","id":'), _SEAL - 2):
        return Unchecked(stored)
    text = "{" + stored[_SEAL:] if stored.startswith(",", _SEAL - 1) else stored[_SEAL:]
    if _sealed(session_id, seq, text) == stored:
        return text
    place = "in its header" if seq == _HEADER else f"at seq {seq}"
    raise ParError(
        f"The session {session_id!r} is damaged {place}: the checksum does not match.",
        category="external_failure",
        code="session_corrupt",
        remedy="Copy what is readable with `par sessions verify --salvage`, or restore it from a backup.",
        details={"session_id": session_id, "seq": None if seq == _HEADER else seq},
    )
