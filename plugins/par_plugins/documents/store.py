"""How one collection of one scope is stored in `memory`: the chunks, and a record for each file.

A chunk belongs to one version of its file, and counts only while the record names that version. Any other version
that may have chunks is in the record's `leftovers`. So one write changes what a search sees, and whatever an
interruption leaves behind can be found.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from par_host import DocumentPart, Memory, MemoryService, Passage

_VERSION, _PLACE = "par:version", "par:place"


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    """The file's path, percent-encoded, since it need not be text."""
    device: int = 0
    stamp: str = ""
    """Its size and times. It is empty if the file is so new that they could miss a change."""
    settings: str = ""
    """The loader and the chunker's settings."""
    version: str = ""
    """A hash of its name, content and settings. Empty until it has been stored whole."""
    chunks: int = 0
    leftovers: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @staticmethod
    def of(path: Path) -> "Record":
        return Record(quote(os.fsencode(path.as_posix())))

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.name)))

    @property
    def source(self) -> str:
        return unquote_to_bytes(self.name).decode(errors="backslashreplace")


class ChunkStore:
    def __init__(self, memory: MemoryService, scope: str, collection: str) -> None:
        self._memory, self.scope = memory, scope
        self._chunks, self._records = chunks_of(collection), f"document-files:{collection}"

    async def get(self, name: str) -> Record | None:
        found = await self._memory.get(self.id(name), scope=self.scope)
        return Record(**found.metadata) if found else None

    async def records(self, offset: int, limit: int) -> list[Record]:
        page = await self._memory.list(scope=self.scope, collection=self._records, limit=limit, offset=offset)
        return [Record(**found.metadata) for found in page]

    async def put(self, record: Record, chunks: Iterable[Memory] = ()) -> None:
        """Store the record and the chunks atomically."""
        facts = {**asdict(record), "leftovers": list(record.leftovers), "warnings": list(record.warnings)}
        kept = Memory(self.id(record.name), "", "", self.scope, self._records, facts, source=record.source)
        await self._memory.upsert_many([*chunks, kept])

    async def remove_leftovers(self, record: Record) -> Record:
        if record.leftovers:
            await self._delete_leftovers(record)
            await self.put(record := replace(record, leftovers=()))
        return record

    async def drop(self, record: Record) -> None:
        record = Record(record.name, record.device, leftovers=[*record.leftovers, *filter(None, [record.version])])
        # Clearing the version first keeps a file that returns after a crash here from passing as unchanged.
        await self.put(record)
        await self._delete_leftovers(record)
        await self._memory.delete(self.id(record.name), scope=self.scope)

    def chunk(self, record: Record, number: int, part: DocumentPart, start: int, end: int) -> Memory:
        place = {"file": record.name, "page": part.page, "row": part.row, "start": start, "end": end}
        metadata = {**part.metadata, _VERSION: record.version, _PLACE: place}
        id = self.id(f"{record.version} {number}")
        return Memory(id, part.text[start:end], "", self.scope, self._chunks, metadata, source=record.source)

    async def passage(self, chunk: Memory) -> Passage | None:
        """None for a chunk that is not of its file's present version."""
        metadata = dict(chunk.metadata)
        version, place = metadata.pop(_VERSION, None), dict(metadata.pop(_PLACE, {}))
        record = await self.get(place.pop("file", ""))
        if record is None or record.version != version:
            return None
        return Passage(chunk.content, chunk.source, chunk.score or 0.0, metadata=metadata, **place)

    async def _delete_leftovers(self, record: Record) -> None:
        for version in record.leftovers:
            await self._memory.delete_many(
                scope=self.scope, collection=self._chunks, source=record.source, metadata={_VERSION: version}
            )

    def id(self, key: str) -> str:
        return "doc_" + hashlib.sha256(f"{self._chunks}\n{key}".encode()).hexdigest()[:32]


def chunks_of(collection: str) -> str:
    return f"documents:{collection}"
