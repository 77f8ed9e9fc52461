"""What the loaders share: opening text as people save it, and saying what of a file cannot be read."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from par_host import DocumentPart, ParError
from par_host.toolkit import detect_encoding, html_to_text, missing_extra

PICTURES = "Pictures were not read"
HEADER_EVERY = 880  # With its overlap, such a piece of a table fits a passage of the default size.
_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"{\\rtf")  # These formats can begin with a long run of plain text.
_PLACES_NAMED = 20


class Warnings:
    """What was not read of one file, gathered by cause."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, cause: str, place: str = "") -> None:
        places = self._places.setdefault(cause, [])
        if place and place not in places[-1:]:
            places.append(place)

    def onto(self, parts: Iterable[DocumentPart]) -> Iterator[DocumentPart]:
        """The parts, with the warnings on the last."""
        last = None
        for part in parts:
            if last:
                yield last
            last = part
        if self._places:
            yield replace(last or DocumentPart(""), warnings=tuple(map(self._sentence, self._places)))
        elif last:
            yield last

    def _sentence(self, cause: str) -> str:
        places = self._places[cause]
        more = f" and {len(places) - _PLACES_NAMED:,} more" if places[_PLACES_NAMED:] else ""
        return f"{cause} ({', '.join(places[:_PLACES_NAMED])}{more})." if places else f"{cause}."


@contextmanager
def opened(path: Path, kind: str) -> Iterator[BinaryIO]:
    """The file's bytes. Whatever a library raises while it reads them becomes a `ParError`."""
    try:
        file = path.open("rb")
    except OSError as error:
        remedy = "Check its path and its permissions."
        raise ParError(f"It cannot be read: {error.strerror}.", code="unreadable_file", remedy=remedy) from None
    with file:
        try:
            yield file
        except ParError:
            raise
        except ImportError as error:
            raise missing_extra(f"Reading this {kind} file", "documents") from error
        except Exception as error:  # Parsers raise every kind of exception at damaged input.
            remedy = f"Fetch it again, or open it and save it as {kind}."
            raise ParError(
                f"It is damaged, or is not in the {kind} format.", code="corrupt_file", remedy=remedy
            ) from error


def from_text(
    path: Path, encoding: str | None, parse: Callable[[Iterator[str], Warnings], Iterable[DocumentPart]]
) -> Iterator[DocumentPart]:
    """What `parse` makes of the lines. Each ends in LF, and has no NUL or byte-order mark."""
    warnings = Warnings()
    return warnings.onto(parse(_lines(path, encoding, warnings), warnings))


def _lines(path: Path, given: str | None, warnings: Warnings) -> Iterator[str]:
    with opened(path, "text") as file:
        other_format = file.read(8).startswith(_SIGNATURES)
        if other_format or not (encoding := given or detect_encoding(path.read_bytes(), strict=True)):
            remedy = "Give it the extension of its real format, or save it as UTF-8 text."
            raise ParError("It is not plain text.", code="binary_file", remedy=remedy)
        guessed = not given and not encoding.startswith("utf")
        file.seek(0)
        with TextIOWrapper(file, encoding, "replace") as text:
            for number, line in enumerate(text, 1):
                if guessed and (found := re.search(r"[^\0-\x7f]", line)):
                    guessed, sample = False, line[max(found.start() - 15, 0) : found.end() + 15].strip()
                    cause = f"It is not valid UTF-8, and was read as {encoding}."
                    warnings.add(f"{cause} If {sample!r} in line {number} is wrong, set `encoding`")
                if "\ufffd" in line:
                    warnings.add(f"Some characters are damaged, or the `encoding` is not {encoding}", f"line {number}")
                yield line.replace("\0", "").removeprefix("\ufeff")


def marked(text: str, *tags: str) -> str:
    """The text as it would read within these HTML tags, so that all formats have one notation."""
    if not tags or not (core := text.strip()):
        return text
    return text.replace(core, html_to_text("".join(f"<{tag}>" for tag in tags) + escape(core))[1])


def encrypted() -> ParError:
    return ParError("It is encrypted with a password.", code="encrypted_file", remedy="Save a copy without one.")


def too_large(cause: str) -> ParError:
    return ParError(cause, code="expands_too_far", remedy="Split it into smaller files.")


def only_pictures() -> ParError:
    remedy = "Turn them into text with an OCR program, such as OCRmyPDF."
    return ParError("It holds no text, or only pictures of it, as a scan does.", code="no_text_layer", remedy=remedy)
