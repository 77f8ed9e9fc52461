"""One call of `ingest`: the store is brought in step with the files, one at a time."""

import asyncio
import hashlib
import os
import re
import stat
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from par_host import PLUGIN_PREFIX, Context, Ingested, Memory, ParError
from par_plugins.documents import folders
from par_plugins.documents.chunkers import Whole, chunk, widened
from par_plugins.documents.config import Config
from par_plugins.documents.formats import Formats
from par_plugins.documents.store import ChunkStore, Record

T = TypeVar("T")
BATCH = 256
_MAX_WARNINGS = 100
_PATIENCE = 24 * 3600  # Another process may take long over a large file.
_MTIME_RESOLUTION = 2.0  # FAT keeps times to two seconds, so a quick second save may not change them.
_NOT_STORABLE = re.compile("[\0\ud800-\udfff]")
_REFUSALS = ("invalid_input", "memory_too_large")  # These fail one file. Any other error of the store ends the call.


class _Unreadable(Exception):
    """A fault of one file, which stops no other."""


class Ingestion:
    def __init__(self, ctx: Context, config: Config, formats: Formats, store: ChunkStore, lock: asyncio.Lock) -> None:
        self._ctx, self._roots = ctx, (Path(os.path.abspath(ctx.root)), ctx.root.resolve())
        self._config, self._formats, self._store, self._lock = config, formats, store, lock
        self._options = config.model_dump(include={"encoding", "table_header"}, exclude_none=True)
        self._wholes: list[Whole] = []
        # One thread, so that a loader stays on it, and is closed only after a step that was cancelled has ended.
        self._thread = ThreadPoolExecutor(1, "par-ingest")

    async def run(self, paths: list[Path]) -> AsyncGenerator[Ingested]:
        try:
            self._wholes = [whole for whole in await self._ctx.hooks.call("keep_whole") if whole]
            for top in dict.fromkeys(paths):
                if await self._blocking(os.path.isdir, top):
                    async with aclosing(self._folder(top)) as results:
                        async for result in results:
                            yield result
                else:
                    record = await self._store.get(self._new_record(top).name)
                    yield (record and await self._drop_if_deleted(record)) or await self._file(top)
        finally:
            self._thread.shutdown(wait=False)

    async def _folder(self, top: Path) -> AsyncGenerator[Ingested]:
        walk = folders.walk(top)
        try:
            while found := await self._blocking(next, walk, None):
                path, obstacle = found
                if isinstance(obstacle, str):
                    yield Ingested(self._new_record(path).source, "skipped", reason=obstacle)
                elif obstacle:
                    yield Ingested(self._new_record(path).source, "failed", reason=_cause(obstacle))
                elif not self._formats.reads(path):
                    yield Ingested(self._new_record(path).source, "skipped", reason="No loader reads its type.")
                elif not await self._blocking(os.path.isfile, path) and await self._blocking(os.path.exists, path):
                    yield Ingested(self._new_record(path).source, "skipped", reason="It is not a regular file.")
                else:
                    yield await self._file(path)
        finally:
            self._thread.submit(walk.close)
        offset, within = 0, self._path(self._new_record(top))
        while page := await self._store.records(offset, BATCH):
            offset += len(page)
            for record in page:
                if self._path(record).is_relative_to(within) and (result := await self._drop_if_deleted(record)):
                    offset -= result.status == "dropped"
                    yield result

    async def _drop_if_deleted(self, record: Record) -> Ingested | None:
        path = self._path(record)
        if not await self._blocking(folders.missing, path):
            return None
        if await self._blocking(folders.unmounted, path, record.device):
            reason = "Its drive seems not to be mounted, so it is kept. To drop it, put any file in its folder."
            return Ingested(record.source, "failed", reason=reason)
        async with self._lease(record), self._lock:
            if current := await self._store.get(record.name):
                await self._store.drop(current)
        return Ingested(record.source, "dropped", record.chunks)

    async def _file(self, path: Path) -> Ingested:
        empty = self._new_record(path)
        async with self._lease(empty), self._lock:
            old = await self._store.remove_leftovers(await self._store.get(empty.name) or empty)
            try:
                new = await self._blocking_read(self._current_record, path, old)
                if new.version == old.version:
                    if new != old:
                        await self._store.put(new)
                    return Ingested(old.source, "unchanged", old.chunks, warnings=tuple(old.warnings))
                new = await self._write_chunks(path, old, new)
            except _Unreadable as error:
                await self._store.remove_leftovers(await self._store.get(empty.name) or empty)
                return Ingested(old.source, "failed", reason=str(error))
        return Ingested(old.source, "replaced" if old.version else "added", new.chunks, warnings=tuple(new.warnings))

    def _lease(self, record: Record) -> AbstractAsyncContextManager[object]:
        """Another process would take the chunks being written for leftovers. The session is never stored."""
        id = f"{PLUGIN_PREFIX}lock:{self._store.id(record.name)}"
        return self._ctx.sessions.exclusive(id, scope=self._store.scope, create=True, kind="lock", wait=_PATIENCE)

    async def _write_chunks(self, path: Path, old: Record, new: Record) -> Record:
        warnings: list[str] = []
        chunks, total = self._chunks(path, new, warnings), 0
        unfinished = replace(old, device=new.device, leftovers=[new.version])
        try:
            while len(batch := await self._blocking_read(lambda: list(islice(chunks, BATCH)))) == BATCH:
                await self._store.put(unfinished, batch)
                total += BATCH
            leftovers = [old.version] if old.version else []
            new = replace(new, chunks=total + len(batch), leftovers=leftovers, warnings=warnings)
            await self._store.put(new, batch)
        except ParError as error:
            if error.code in _REFUSALS:
                raise _Unreadable(error) from error
            raise
        finally:
            self._thread.submit(chunks.close)
        return await self._store.remove_leftovers(new)

    def _current_record(self, path: Path, old: Record) -> Record:
        """The record as it should be, but for the number of chunks. It reads the file only if that may have changed."""
        found, most = path.stat(), self._config.max_file_bytes
        if not stat.S_ISREG(found.st_mode):
            raise ParError("It is not a regular file.", remedy="Save its content as one.")
        settings = " ".join(map(str, (self._formats.edition(path), *self._config.chunking, *self._options.items())))
        settings += " whole" * len(self._wholes)
        if found.st_size > most:
            cause = f"It has {found.st_size:,} bytes, and the limit is {most:,}."
            raise ParError(cause, code="file_too_large", remedy="Split it, or raise `max_file_bytes`.")
        stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        if (stamp, settings) == (old.stamp, old.settings):
            return replace(old, device=found.st_dev)
        if time.time() - found.st_mtime < _MTIME_RESOLUTION:
            stamp = ""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(f"{old.name}\n{settings}\n".encode()))
        return replace(old, device=found.st_dev, stamp=stamp, settings=settings, version=digest.hexdigest()[:32])

    def _chunks(self, path: Path, record: Record, warnings: list[str]) -> Generator[Memory]:
        numbers = count()
        for part in self._formats.loader(path, **self._options)(path):
            warnings += [_NOT_STORABLE.sub("\ufffd", each[:1000]) for each in part.warnings]
            del warnings[_MAX_WARNINGS:]
            part = replace(part, text=_NOT_STORABLE.sub("\ufffd", part.text))
            for start, end in widened(part.text, chunk(part.text, *self._config.chunking), self._wholes):
                yield self._store.chunk(record, next(numbers), part, start, end)

    def _new_record(self, path: Path) -> Record:
        """Named from the composition's folder where possible, so that a project can move with its store."""
        return Record.of(next((path.relative_to(root) for root in self._roots if path.is_relative_to(root)), path))

    def _path(self, record: Record) -> Path:
        return self._roots[0] / record.path

    async def _blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _blocking_read(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._blocking(function, *arguments)
        except Exception as error:
            raise _Unreadable(_cause(error)) from error


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"It cannot be read: {error.strerror}. Check its path and its permissions."
    return str(ParError.wrap(error, "Its loader"))
