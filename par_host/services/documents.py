"""`documents`: the user's own files, cut into passages that can be searched and cited."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, Literal, Protocol

from par_host.services.memory import SearchMode
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class DocumentPart:
    """The text of a file, or of one of its pages or rows. Both count from 1, as the file's own program shows them."""

    text: str
    page: int | None = None
    row: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    """What of the file was not read, or was guessed, in sentences that name the place. The text may then be empty."""


class DocumentLoader(Protocol):
    """What a `par_host.loaders` entry point names. The entry point's name is the extension, such as `pdf`."""

    def __call__(self, path: Path, /) -> Iterable[DocumentPart]:
        """It runs off the event loop. For a file that it cannot read, raise a `ParError` that gives the cause."""


@value_type(frozen=True, slots=True)
class Passage:
    text: str
    source: str
    """The file: relative to the composition's folder if it lies within it."""
    score: float
    page: int | None = None
    row: int | None = None
    start: int = 0
    """Where `text` begins in its part, in characters."""
    end: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict)


@value_type(frozen=True, slots=True)
class Ingested:
    """What became of one file."""

    source: str
    status: Literal["added", "replaced", "unchanged", "dropped", "skipped", "failed"]
    chunks: int = 0
    reason: str = ""
    """Why it was skipped, or failed."""
    warnings: Sequence[str] = ()
    """What of a stored file was not read, such as a scanned page, or was guessed."""


class DocumentService(Protocol):
    """A `collection` of None means the one that the plugin is configured with."""

    def ingest(
        self, *paths: str | os.PathLike[str], scope: AnyScope = DEFAULT_SCOPE, collection: str | None = None
    ) -> AsyncIterator[Ingested]:
        """Bring the store in step with these files and folders. Each file is durable when it is reported."""

    async def search(
        self,
        query: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 5,
        mode: SearchMode = "auto",
    ) -> Sequence[Passage]: ...

    async def sources(self, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[Passage]:
        """The passages that a session's latest turn was shown, by the tool or before the turn, from its log."""
