"""`jsonl`: a folder with one readable file per session, which any number of processes on one machine can share."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field

from par_host import (
    ALL_SCOPES,
    AnyScope,
    Context,
    Lease,
    ParError,
    RecordBatch,
    StorageChanges,
    StoredSession,
    check_counts,
    lease_lost,
    plugin,
)
from par_host.toolkit import FileLeases, GroupCommit, SignalHub
from par_providers.storage.jsonl.listing import Listing
from par_providers.storage.jsonl.names import file_name
from par_providers.storage.jsonl.reading import LogFile, inspect, report_torn
from par_providers.storage.jsonl.writing import Change, Mark, Writer, upgrade

T = TypeVar("T")
_LANES = 8
"""Each file needs a sync of its own, but a journalling file system serves those that overlap with one commit."""


class Config(BaseModel):
    path: Path = Field(default=Path(".par/sessions"), description="The folder, on a local disk.")


class JsonlStorage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._leases = FileLeases(folder / ".locks")
        self._signals = signals = SignalHub.over_sockets(folder / ".signals")
        self.available, self.publish, self.subscribe = signals.available, signals.publish, signals.subscribe
        self._writer, self._listing = Writer(folder), Listing(folder)
        self._commits = GroupCommit(self._commit)
        self._marks: dict[str, Mark] = {}  # of leased sessions only
        self._torn: set[str] = set()  # the revisions after which a torn end has been reported
        self._upgraded = self._prepared = self._closed = False
        # Apart, so that a read waits for no sync, no listing, and nobody else's work in the loop's own threads.
        self._writers = ThreadPoolExecutor(_LANES, "par-jsonl-write")
        self._readers = ThreadPoolExecutor(4, "par-jsonl-read")
        self._lister = ThreadPoolExecutor(1, "par-jsonl-list")

    @property
    def location(self) -> str:
        return f"jsonl:{self._folder}"

    async def stat(self, session_id: str) -> StoredSession | None:
        def look(file: LogFile) -> StoredSession:
            stored, tail = file.stat()
            if tail.is_torn and stored.revision not in self._torn and not file.is_growing():
                self._torn.add(stored.revision)
                report_torn(stored, "is not read, unless a writer is about to finish it")
            return stored

        return await self._inspect(session_id, look)

    async def read(self, session_id: str, start: int, stop: int) -> Sequence[str]:
        check_counts(start=start, stop=stop)
        return await self._inspect(session_id, lambda file: file.read(start, stop)) or []

    async def list(
        self,
        *,
        scope: AnyScope = ALL_SCOPES,
        kind: str | None = None,
        status: str | None = None,
        due_by: int | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> Sequence[StoredSession]:
        check_counts(limit=limit)
        candidates = self._listing.sessions if due_by is None else self._listing.waking
        matches = (stored for stored in candidates(after or "") if stored.matches(scope, kind, status, due_by))
        return await self._run(self._lister, lambda: [*islice(matches, min(limit, 2**31 - 1))])

    async def children(self, scope: str, parents: Sequence[str]) -> Sequence[StoredSession]:
        listing, index = self._listing, self._writer.children
        return await self._run(self._lister, lambda: listing.named(index.of(scope, parents, listing.sessions)))

    async def changes(self, cursor: str | None, *, logs_only: bool = False) -> StorageChanges:
        def compare() -> StorageChanges:
            revisions = {stored.header.id: stored.revision for stored in self._listing.sessions(logs_only=logs_only)}
            digest = blake2b(repr((self.location, revisions)).encode(), digest_size=16).hexdigest()
            return StorageChanges(digest, {} if digest == cursor else revisions, complete=digest != cursor)

        return await self._run(self._lister, compare)

    async def changes_and_deletions(self, cursor: str | None) -> StorageChanges:
        """Only an index asks this, and it has no use for the bytes of files."""
        return await self.changes(cursor, logs_only=True)

    async def acquire(self, session_id: str, wait: float) -> Lease | None:
        if not self._upgraded:
            await self._run(self._writers, upgrade, self._folder)
            self._upgraded = True
        return await self._leases.acquire(session_id, wait)

    async def release(self, lease: Lease) -> None:
        if self._leases.holds(lease, lease.session_id):
            self._marks.pop(lease.session_id, None)
        self._leases.release(lease)

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        session_id = batch.header.id
        self._check_lease(lease, session_id)
        batch.check()
        change = Change(session_id, batch, self._marks.pop(session_id, None))
        await self._submit(change)
        assert change.mark
        if self._leases.holds(lease, session_id):
            self._marks[session_id] = change.mark
        return change.mark.revision

    async def delete(self, lease: Lease) -> None:
        self._check_lease(lease, lease.session_id)
        self._marks.pop(lease.session_id, None)
        await self._submit(Change(lease.session_id, None))

    async def close(self) -> None:
        try:
            await self._signals.close()
            await self._commits.drain()
        finally:
            self._closed = True
            self._readers.shutdown(wait=False)
            self._lister.shutdown(wait=False)
            self._writers.shutdown()  # idle, unless the wait was cancelled: no write may outlive its lease
            self._leases.close()

    def _check_lease(self, lease: Lease, session_id: str) -> None:
        if not self._leases.holds(lease, session_id):
            raise lease_lost(session_id)

    async def _inspect(self, session_id: str, look: Callable[[LogFile], T]) -> T | None:
        path = os.path.join(self._folder, file_name(session_id))
        return await self._run(self._readers, inspect, path, session_id, look)

    async def _submit(self, change: Change) -> None:
        await self._commits.submit(change)
        if isinstance(change.error, OSError):
            raise self._explain(change.error) from change.error
        if change.error:
            raise ParError.wrap(change.error, "A commit", code="storage_failure")

    async def _commit(self, changes: Sequence[Change]) -> None:
        if not self._prepared or any(change.batch is None for change in changes):
            await self._sweep()
        lanes = [changes[lane::_LANES] for lane in range(min(_LANES, len(changes)))]
        loop = asyncio.get_running_loop()
        await asyncio.wait([loop.run_in_executor(self._writers, self._writer.apply, lane) for lane in lanes])

    async def _sweep(self) -> None:
        """Discard what dead hosts were creating. A host that lives holds a lease on its name, which no id can be."""
        if not self._prepared:
            await self._run(self._writers, self._writer.prepare)
            self._prepared = bool(await self._leases.acquire(f"\0{self._writer.name}", 0))
        for name in await self._run(self._writers, self._writer.other_drafters):
            if lease := await self._leases.acquire(f"\0{name}", 0):
                try:
                    for id in await self._run(self._writers, self._writer.drafted_ids, name):
                        await self._discard_stray_flag(id)
                    await self._run(self._writers, self._writer.discard_drafts, name)
                finally:
                    self._leases.release(lease)

    async def _discard_stray_flag(self, session_id: str) -> None:
        """If the id is leased, its holder is about to create or delete the session, which settles the flag."""
        if lease := await self._leases.acquire(session_id, 0):
            try:
                await self._run(self._writers, self._writer.discard_stray_flag, session_id)
            finally:
                self._leases.release(lease)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
        if self._closed:
            raise ParError("The store is closed.", code="storage_failure", remedy="Use it while its host is running.")
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
        except OSError as error:
            raise self._explain(error) from error

    def _explain(self, error: OSError) -> ParError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        passing = full or error.errno in (errno.EIO, errno.EMFILE, errno.ENFILE)
        return ParError(
            f"The session store {self._folder} cannot be used: {error}.",
            category="external_failure",
            code="storage_failure",
            retryable=passing,
            remedy="Free some space on its disk, then try again."
            if full
            else "Check its disk and the limit on open files, then try again."
            if passing
            else "Set `path` to a folder whose files this user may read and write.",
        )


@plugin(provides="session_storage", per_run=False)
async def jsonl(ctx: Context, config: Config) -> AsyncIterator[JsonlStorage]:
    storage = JsonlStorage(Path(os.path.realpath(config.path)))
    try:
        yield storage
    finally:
        await storage.close()
