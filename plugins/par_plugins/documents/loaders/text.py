"""Plain text."""

from collections.abc import Iterator
from pathlib import Path

from par_host import DocumentPart
from par_plugins.documents.loaders.files import opened_text


def load(path: Path) -> Iterator[DocumentPart]:
    with opened_text(path) as file:
        text = file.read()
    if text.strip():
        yield DocumentPart(text)
