"""The write-behind queue of one leased session."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from par_host import File, Lease, ParError, RecordBatch, SessionHeader, StoredSession
from par_host.toolkit import StoredLog
from par_providers.sessions.files import Files

MAX_BATCH_CHARACTERS = 64 * 2**20
_FATAL = ("lease_lost", "seq_conflict", "session_exists")


class Entry(NamedTuple):
    """A record, and what storage should say of the session once it has it."""

    record: str
    time: int
    status: str | None
    wake_at: int | None


class LogWriter:
    """Writes in a task of its own, so that no caller's cancellation can cut a write or keep a lease."""

    def __init__(self, log: StoredLog, lease: Lease, header: SessionHeader, stored: StoredSession | None, files: Files):
        self._log, self.lease, self._header, self.files = log, lease, header, files
        self.durable = stored.seq if stored else 0
        self.revision = stored.revision if stored else None
        """None until the session exists in storage, which it does from its first write."""
        self.queue: list[Entry] = []
        self.unstored: list[File] = []
        """The files that queued events name. They are written first."""
        self.lost: ParError | None = None
        """Set once someone else may have written the session. Nothing more can be."""
        self._must_exist = False
        self.in_doubt = False
        """Whether the latest write was reported as failed."""
        self._task: asyncio.Task[ParError | None] | None = None
        self._waiters: list[asyncio.Future[ParError | None]] = []
        self._finish: Callable[[], Awaitable[None]] | None = None

    def add(self, entry: Entry) -> None:
        self.queue.append(entry)
        self._start()

    async def flush(self) -> None:
        target = self.durable + len(self.queue)
        while self.durable < target or self.revision is None:
            if self.lost:
                raise self.lost
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            self._must_exist = True
            self._start()
            if failure := await waiter:
                raise failure

    def close(self, finish: Callable[[], Awaitable[None]]) -> "asyncio.Task[ParError | None]":
        """Write what is queued and then, come what may, call `finish`. The task gives the failure, if any."""
        self._finish = finish
        return self._start()

    def _start(self) -> "asyncio.Task[ParError | None]":
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write())
        return self._task

    async def _write(self) -> ParError | None:
        failure = self.lost
        try:
            while not failure and self._has_work():
                try:
                    if self.in_doubt:  # Nobody is woken in between, or a store that fails at once would go unheard.
                        await self._resolve_doubt()
                    if self._has_work():
                        await self._write_batch()
                except Exception as error:
                    failure = ParError.wrap(error, "The session storage", code="storage_failure")
                    self.in_doubt, self._must_exist = True, False  # a creation that is reported failed is not retried
                    if failure.code in _FATAL:
                        self.lost = failure
                waiters, self._waiters = self._waiters, []
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(failure)
        finally:
            if failure and self._finish:
                self.lost = failure  # what is still queued will never be written
            if self._finish:
                await self._finish()
                self._finish = self._task = None  # Each refers back to the session, which would then stay in memory.
        return failure

    def _has_work(self) -> bool:
        return bool(self.queue) or (self._must_exist and self.revision is None)

    async def _write_batch(self) -> None:
        records, size = [], 0
        last = Entry("", self._header.created_at, None, None)
        while self.revision and self.unstored:
            await self.files.write(self.unstored[0].digest, self.unstored[0].data)
            del self.unstored[0]
        # A new session is first stored empty, so that whatever a crash leaves of its files is deleted with it.
        for last in () if self.unstored else self.queue:
            records.append(last.record)
            if (size := size + len(last.record)) > MAX_BATCH_CHARACTERS and self.revision:  # a fork is born whole
                break
        batch = RecordBatch(
            self._header, self.durable, records, last.time, last.status, last.wake_at, create=self.revision is None
        )
        self._advance(len(records), await self._log.append(self.lease, batch))

    async def _resolve_doubt(self) -> None:
        """A write that failed may have been committed all the same. Look, so that nothing is written twice."""
        if stored := await self._log.stat():
            landed = list(await self._log.read(self.durable, stored.seq))
            ours = [entry.record for entry in self.queue[: len(landed)]]
            if stored.header == self._header and stored.seq >= self.durable and landed == ours:
                self._advance(len(landed), stored.revision)
        self.in_doubt = False  # if it was another's write, the tail check now says so

    def _advance(self, count: int, revision: str) -> None:
        del self.queue[:count]
        self.durable += count
        self.revision = revision
