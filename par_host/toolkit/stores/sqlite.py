"""One SQLite file, as every embedded store needs it: opened on first use, private, migrated, with clear errors."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from par_host import ParError
from par_host.toolkit.stores.migrating import may_migrate, migration_needed
from par_host.toolkit.stores.sqlite_forks import GatedConnection, fork_gate, tracked_connection

if TYPE_CHECKING:
    import sqlite3

    import aiosqlite

BUSY_SECONDS = 30.0
"""How long another process may keep the file locked."""
_READER_SECONDS = 0.1
"""A read that holds up the emptying of the log for longer is taken for a backup, and not waited for."""
_SCRUB_INTERVAL = 1.0

Parameters = Sequence[Any] | Mapping[str, Any]
_creating = threading.Lock()
_PRAGMAS = ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", "temp_store = MEMORY")
_PROBES = {"JSON": "SELECT json(1)", "FTS5": "CREATE VIRTUAL TABLE probe USING fts5(text)"}
_WRITABLE = "Set `path` to a file in a folder where this user may write."
_REMEDIES = {
    "SQLITE_BUSY": "Another program keeps it locked. End that program's transaction, then try again.",
    "SQLITE_CANTOPEN": _WRITABLE,
    "SQLITE_CORRUPT": "Restore it from a backup, or move what is readable to a new file (`par sessions copy`).",
    "SQLITE_FULL": "Free some space on its disk, then try again.",
    "SQLITE_IOERR": "Check that its disk works and has space, then try again.",
    "SQLITE_NOTADB": "Set `path` to another file, or restore this one from a backup.",
    "SQLITE_READONLY": _WRITABLE,
}


@dataclass(frozen=True)
class Schema:
    name: str
    """For messages, such as "session store"."""
    application_id: int
    """Tells this kind of file from any other database."""
    migrations: Sequence[Sequence[str]]
    """The statements that lead to each version from the one before. A released entry never changes."""
    damage_code: str = "storage_failure"
    oldest_sqlite: tuple[int, int] = (3, 16)
    """Every store reads pragmas as tables, which came with 3.16."""
    extensions: Sequence[str] = ("JSON",)
    """Those that a build of SQLite may have left out."""
    functions: Sequence[Callable[..., Any]] = ()
    """Python functions that the migrations call by name."""


class _Connections(NamedTuple):
    reader: "aiosqlite.Connection"
    writer: "aiosqlite.Connection"
    direct: GatedConnection


class SqliteDatabase:
    """Each call is one statement, one transaction and one thread hop. Reads do not wait for writes.

    SQLite retakes the GIL for every statement and every row, which is slow beside a busy event loop. So pass and
    return many values as one JSON text. An error's `details["sqlite"]` is SQLite's name for it.
    """

    Schema: TypeAlias = Schema
    fork_gate = fork_gate
    """Any other use of SQLite in a thread belongs in `with SqliteDatabase.fork_gate`, so that no fork divides it."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self.path, self._schema, self._may_migrate = path, schema, may_migrate.get()
        self._opening: asyncio.Task[None] | None = None
        self._connections: _Connections | None = None
        self.closed = False
        self._scrub_request = Path(f"{path}-scrub")
        self._scrub_timer: asyncio.TimerHandle | None = None
        self._scrubbing: asyncio.Future[None] | None = None

    async def read(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return await self._run((self._connections or await self._opened()).reader, sql, parameters)

    async def look_up(self, sql: str, parameters: Parameters) -> list[Any]:
        """`read` of a few rows by an index. It runs on the event loop, since the thread hop would cost more."""
        if self._connections:
            with suppress(Exception):  # it never waits for a lock; `read` does, and explains
                return self._connections.direct.execute(sql, parameters).fetchall()
        return await self.read(sql, parameters)

    async def write(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Returns once the change is on disk."""
        return await self._run((self._connections or await self._opened()).writer, sql, parameters)

    async def compact(self) -> None:
        """Rewrite the file without its unused space. Writers wait meanwhile."""
        await self.write("PRAGMA temp_store = FILE")  # or the whole copy would be built in memory
        try:
            await self.write("VACUUM")
        finally:
            await self.write("PRAGMA temp_store = MEMORY")

    async def empty_log(self) -> None:
        """Empty the write-ahead log, which holds old copies of what was deleted.

        A long read, such as a backup, prevents that. Then this leaves the file `<path>-scrub` and returns, and any
        process that has the database open finishes the job within a second of that read's end.
        """
        try:
            await asyncio.to_thread(self._checkpoint, BUSY_SECONDS)
        except Exception as error:
            raise self.explain(error) from error

    async def close(self) -> None:
        self.closed = True
        if self._opening:
            await asyncio.wait([self._opening])
        connections, self._connections = self._connections, None
        if self._scrub_timer:
            self._scrub_timer.cancel()
        if connections:
            try:
                if self._scrubbing:
                    await asyncio.wait([self._scrubbing])
                if os.path.exists(self._scrub_request):
                    await asyncio.to_thread(self._scrub)
            finally:
                try:
                    connections.direct.close()
                    await connections.reader.close()
                finally:
                    await connections.writer.close()

    async def _run(self, connection: "aiosqlite.Connection", sql: str, parameters: Parameters) -> list[Any]:
        try:
            return list(await connection.execute_fetchall(sql, parameters))
        except Exception as error:
            raise self.explain(error) from error

    @property
    def is_open(self) -> bool:
        return self._connections is not None

    async def open(self) -> None:
        """Make and migrate the file now. Reads and writes do that by themselves."""
        await self._opened()

    async def _opened(self) -> _Connections:
        while not self.closed:
            if self._connections:
                return self._connections
            if self._opening is None or self._opening.done():  # a failure is not final: the user may have mended it
                self._opening = asyncio.create_task(self._start(), context=Context())  # Its timer outlives the caller.
                self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._opening)
        raise self._failure("is closed", "Use it while its host is running.")

    async def _start(self) -> None:
        try:
            reader, writer, direct = await asyncio.to_thread(self._prepare)
            self._connections = _Connections(await reader, await writer, direct)
            self._scrub_if_requested()
        except ParError:
            raise
        except Exception as error:
            raise self.explain(error) from error

    @fork_gate
    def _prepare(self) -> _Connections:
        self._check_library()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its side files this mode too. Closing a descriptor drops the process's locks on the file, so
        # one that exists is not opened, and no other thread connects meanwhile.
        with _creating, suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        with ExitStack() as on_failure:
            writer = on_failure.enter_context(closing(self.connect(BUSY_SECONDS)))
            self._migrate(writer)
            reader = on_failure.enter_context(closing(self.connect(BUSY_SECONDS)))
            reader.execute("PRAGMA temp_store = MEMORY")  # A sort must not spill stored text into a file.
            direct = on_failure.enter_context(closing(self.connect(0)))
            connections = _Connections(_threaded(reader), _threaded(writer), GatedConnection(direct))
            on_failure.pop_all()
        return connections

    def _check_library(self) -> None:
        import sqlite3

        schema, lacks = self._schema, []
        if sqlite3.sqlite_version_info < schema.oldest_sqlite:
            lacks.append("version {}.{} or newer".format(*schema.oldest_sqlite))
        with closing(sqlite3.connect(":memory:")) as scratch:
            for extension in schema.extensions:
                try:
                    scratch.execute(_PROBES[extension])
                except sqlite3.OperationalError:
                    lacks.append(f"the {extension} extension")
        if lacks:
            raise ParError(
                f"The {schema.name} needs {' and '.join(lacks)} of SQLite; this Python has {sqlite3.sqlite_version}.",
                category="unsupported",
                code="unsupported_sqlite",
                remedy="Use a Python with a newer SQLite, such as uv's or conda-forge's, or set use = \"postgres\".",
            )

    def connect(self, timeout: float = BUSY_SECONDS) -> "sqlite3.Connection":
        """A connection for the caller to close, as for a transaction of many statements. Await `open` first."""
        import sqlite3

        return sqlite3.connect(
            self.path, timeout=timeout, isolation_level=None, check_same_thread=False, factory=tracked_connection()
        )

    def _migrate(self, connection: "sqlite3.Connection") -> None:
        migrations = self._schema.migrations
        version = self._version(connection)  # first, so that a file which is not ours stays untouched
        if 0 < version < len(migrations) and not self._may_migrate:
            raise migration_needed(f"{self._schema.name} {self.path}", version, len(migrations))
        _use_wal(connection)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}").fetchall()
        if version < len(migrations):
            for function in self._schema.functions:
                connection.create_function(function.__name__, -1, function)
            connection.execute("BEGIN IMMEDIATE")
            for migration in migrations[self._version(connection) :]:  # another process may have been faster
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {self._schema.application_id}")
            connection.execute(f"PRAGMA user_version = {len(migrations)}")
            connection.execute("COMMIT")

    def _version(self, connection: "sqlite3.Connection") -> int:
        [(owner, version, tables)] = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != self._schema.application_id and (owner or version or tables):
            raise self._failure("is a database of another kind", "Set `path` to a file of its own.")
        if version > (known := len(self._schema.migrations)):
            raise ParError(
                f"The {self._schema.name} {self.path} has format {version}, and this release reads up to {known}.",
                category="unsupported",
                code="unsupported_format",
                remedy="Upgrade par-host.",
            )
        return int(version)

    def _scrub_if_requested(self) -> None:
        loop = asyncio.get_running_loop()
        self._scrub_timer = loop.call_later(_SCRUB_INTERVAL, self._scrub_if_requested)
        if os.path.exists(self._scrub_request) and (self._scrubbing is None or self._scrubbing.done()):
            self._scrubbing = loop.run_in_executor(None, self._scrub)

    def _scrub(self) -> None:
        with suppress(Exception):  # The request stays, so it is tried again.
            self._checkpoint(_READER_SECONDS)

    @fork_gate
    def _checkpoint(self, timeout: float) -> None:
        """Copying the log keeps no writer out. Truncating it does, so that is tried only once all is copied."""
        began = time.monotonic()
        deadline, patience = began + timeout, 0 if self._scrub_request.exists() else _READER_SECONDS
        progress, progressed_at = None, began
        with closing(self.connect(0.01)) as connection:
            connection.execute("PRAGMA fullfsync = ON")
            while (now := time.monotonic()) < deadline:
                [(busy, frames, copied)] = connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
                if not busy:  # Otherwise another connection is copying.
                    if copied == frames and not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                        if self._scrub_request.exists():
                            self._scrub_request.unlink(missing_ok=True)
                            continue  # The request may have been for a deletion that came a moment ago.
                        return
                    if copied != progress:
                        progress, progressed_at = copied, now
                    elif now - progressed_at >= patience:
                        break
                time.sleep(0.002)
        self._scrub_request.touch(0o600)

    def explain(self, error: Exception) -> ParError:
        """A failure of SQLite or of the file, with its remedy."""
        if isinstance(error, OSError):
            return self._failure(f"cannot be opened: {error.strerror}", _WRITABLE)
        name = _name(error)
        return self._failure(
            f"cannot be used: {error}",
            _REMEDIES.get(name, ""),
            code=self._schema.damage_code if name == "SQLITE_CORRUPT" else "storage_failure",
            retryable=name in ("SQLITE_BUSY", "SQLITE_IOERR"),
            details={"sqlite": name},
        )

    def _failure(self, cause: str, remedy: str, *, code: str = "storage_failure", **more: Any) -> ParError:
        message = f"The {self._schema.name} {self.path} {cause}."
        return ParError(message, category="external_failure", code=code, remedy=remedy, **more)


def _name(error: Exception) -> str:
    """SQLITE_IOERR for SQLITE_IOERR_WRITE, and so on."""
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def _use_wal(connection: "sqlite3.Connection") -> None:
    """Of several processes that switch a new file at once, SQLite fails all but one without waiting."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except connection.OperationalError as error:
            if _name(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _threaded(connection: "sqlite3.Connection") -> "aiosqlite.Connection":
    """aiosqlite's thread would hang the exit of a program that never closed its host, unless a daemon makes it."""
    import aiosqlite

    gated: Any = GatedConnection(connection)
    made: list[aiosqlite.Connection] = []
    maker = threading.Thread(target=lambda: made.append(aiosqlite.Connection(lambda: gated, 64)), daemon=True)
    maker.start()
    maker.join()
    return made[0]
