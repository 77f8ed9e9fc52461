"""`postgres`: answers from one index that all hosts share, by default beside the sessions."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr

from par_host import AnyScope, Context, ParError, SessionDeleted, plugin
from par_host.toolkit import PostgresDatabase
from par_providers.queries.answers import View, answer
from par_providers.queries.catching_up import CatchUp
from par_providers.queries.indexed import Overlay, erase_from_folder, file_of
from par_providers.queries.postgres_tables import FORMAT, PostgresTables
from par_providers.queries.reading import Logs
from par_providers.queries.requests import Request
from par_providers.queries.scan import Scan
from par_providers.queries.tables import Deleted

logger = logging.getLogger("par_host.queries")
_TRIES = 3
_PAUSE_SECONDS = 0.1
"""How long deletions gather before they are passed on."""


class Config(PostgresDatabase.Config):
    dsn: SecretStr | None = Field(  # type: ignore[assignment]
        default=None, description="The database. Without it, each key that is left out is the `postgres` store's."
    )


class _RowsDropped(Exception):
    """The index lost rows between its catching up and the end of a query, whose answer may therefore lack some."""


class PostgresQueries:
    def __init__(self, logs: Logs, config: PostgresDatabase.Config) -> None:
        self._logs, self._database = logs, PostgresDatabase(config, FORMAT)
        location = logs.storage.raw.location
        store = "" if location == self._database.location else ascii(location or uuid.uuid4())
        self._tables = PostgresTables(self._database, store)
        self._turn = asyncio.Lock()
        self._first = True
        self._deleted: set[Deleted] = set()
        self._forgetting: asyncio.Task[None] | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()

    async def query(self, request: Request) -> Any:
        for _ in range(_TRIES):
            with suppress(_RowsDropped):
                return await answer(request, self._logs, self._view)
        return await Scan(self._logs).query(request)  # Erasures may keep coming faster than the index can answer.

    def forget(self, event: SessionDeleted) -> None:
        """Beside the sessions, a trigger has done this already, unless a host claimed the row in that very moment."""
        self._deleted.add((event.scope, str(event.session_id)))
        if self._forgetting is None or self._forgetting.done():
            self._forgetting = asyncio.create_task(self._forget_soon(), name="par-index")

    async def erase(self, scope: str) -> None:
        await self._tables.erase(scope)

    async def close(self) -> None:
        self._stopping.set()
        try:
            if self._sweeping:
                self._sweeping.cancel()
            await asyncio.gather(*filter(None, (self._forgetting, self._sweeping)), return_exceptions=True)
            if self._logs.storage.raw.location is None:  # The store ends with this host.
                await self._tables.drop_own()
        finally:
            await self._database.close()

    @asynccontextmanager
    async def _view(self, scope: AnyScope) -> AsyncIterator[View]:
        live = self._logs.live(scope)  # first, so that one which closes meanwhile is in either
        async with self._turn:
            if self._first:
                await self._logs.storage.raw.list(limit=1)  # The trigger needs the store's tables.
            await self._forget()
            await CatchUp(self._logs, self._tables).run(await self._tables.open(), damaged_too=self._first)
            self._first, era = False, self._tables.era
        self._sweeping = self._sweeping or asyncio.create_task(self._sweep(), name="par-index")
        try:
            yield Overlay(self._logs, self._tables, live, await self._tables.summaries(live) if live else {})
        except ParError as error:
            if error.code == "session_not_found" and await self._tables.has_dropped(era):
                raise _RowsDropped from None
            raise
        if await self._tables.has_dropped(era):
            raise _RowsDropped

    async def _forget(self) -> None:
        if deleted := set(self._deleted):
            self._deleted.clear()
            try:
                if names := await self._tables.forget(deleted):
                    await self._tables.open()
                    await CatchUp(self._logs, self._tables).update(names)
            except BaseException:
                self._deleted |= deleted
                raise

    async def _forget_soon(self) -> None:
        try:
            while self._deleted:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _PAUSE_SECONDS)
                async with self._turn:
                    await self._forget()
        except ParError as error:
            logger.warning("Deleted sessions may remain in the index until the next query: %s", error)

    async def _sweep(self) -> None:
        with suppress(ParError):  # The next host to start tries again.
            await self._tables.drop_abandoned()


@asynccontextmanager
async def serving(ctx: Context, config: PostgresDatabase.Config, folder: Path) -> AsyncIterator[PostgresQueries]:
    """`folder` is where `sqlite` may have left an index."""
    storage = ctx.get("session_storage")
    service = PostgresQueries(Logs(ctx.sessions, storage), config)
    ctx.events.subscribe(SessionDeleted, service.forget)
    if left := file_of(storage, folder):  # No other machine's erase could reach it.
        for suffix in "-journal", "":
            with suppress(OSError):
                Path(f"{left}{suffix}").unlink()

    @ctx.hooks.add(priority=100)  # once the sessions are gone, so that no query can index them again
    async def erase_scope(scope: str) -> None:
        await service.erase(scope)
        await erase_from_folder(folder, scope)

    try:
        yield service
    finally:
        await asyncio.sleep(0)  # for the news of a last deletion
        await service.close()


@plugin(provides="session_query", requires=["events", "session_storage", "sessions"], per_run=False)
async def postgres(ctx: Context, config: Config) -> AsyncIterator[PostgresQueries]:
    chosen: PostgresDatabase.Config = config
    if config.dsn is None:
        if (beside := getattr(ctx.get("session_storage"), "postgres", None)) is None:
            raise ParError(
                "The `postgres` session index has no `dsn`, and the sessions are not in PostgreSQL.",
                remedy="Set services.session_query.dsn.",
            )
        chosen = beside.model_copy(update={name: getattr(config, name) for name in config.model_fields_set - {"dsn"}})
    async with serving(ctx, chosen, ctx.root / ".par" / "index") as service:
        yield service
