"""What the storage contract's tests share."""

import asyncio
import sys
import tomllib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from importlib.resources import files
from typing import Any

from par_host import Host, Lease, ParError, RecordBatch, SessionHeader, SessionStorage, StoredSession
from par_host.testing.contract import service_of

Table = Mapping[str, Any]
PATIENCE = 20.0
"""Seconds to wait for what must happen. Only a broken backend uses them up."""


@asynccontextmanager
async def opened(mount: Table) -> AsyncIterator[SessionStorage]:
    """The backend, in a host that runs nothing else."""
    defaults = tomllib.loads(files("par_host").joinpath("defaults.toml").read_text("utf-8"))
    tree: dict[str, Any] = {
        section: {name: {"enabled": False} for name in mounts} for section, mounts in defaults.items()
    }
    tree["services"]["session_storage"] = dict(mount)
    async with Host.from_dict(tree) as host:
        yield service_of(host, "session_storage")


@asynccontextmanager
async def opened_twice(mount: Table) -> AsyncIterator[tuple[SessionStorage, SessionStorage]]:
    """One store through two hosts. One that is not durable has only the one."""
    async with opened(mount) as first:
        if first.location is None:
            yield first, first
        else:
            async with opened(mount) as second:
                yield first, second


async def take(storage: SessionStorage, session_id: str, wait: float = 0) -> Lease:
    lease = await storage.acquire(session_id, wait)
    assert lease is not None, f"A lease that nobody holds must be granted, but {session_id!r} was refused."
    assert lease.session_id == session_id, "A lease must name the id that it was asked for."
    return lease


def batch(session_id: str, start: int, *records: str, **fields: Any) -> RecordBatch:
    plain = RecordBatch(SessionHeader(session_id, created_at=1), start, records, updated_at=1)
    return replace(plain, **fields)


async def create(storage: SessionStorage, session_id: str, *records: str, **fields: Any) -> Lease:
    """Make a session, and keep its lease."""
    lease = await take(storage, session_id)
    await storage.append(lease, batch(session_id, 0, *records, create=True, **fields))
    return lease


async def state(storage: SessionStorage, session_id: str) -> StoredSession:
    stored = await storage.stat(session_id)
    assert stored is not None, f"`stat` must find a session whose append has returned, but missed {session_id!r}."
    return stored


async def contents(storage: SessionStorage, session_id: str) -> Sequence[str]:
    return list(await storage.read(session_id, 0, 2**31 - 1))


async def listed(storage: SessionStorage, **filters: Any) -> Sequence[str]:
    return [stored.header.id for stored in await storage.list(**filters)]


@contextmanager
def refused(code: str | None, promise: str, *, naming: str = "") -> Iterator[None]:
    try:
        yield
    except ParError as error:
        assert code in (None, error.code), f"{promise} The code must be {code!r}, not {error.code!r}."
        assert naming in str(error), f"{promise} The error must name {naming}, but reads: {error}"
    except Exception as error:
        raise AssertionError(f"{promise} Every failure must be a ParError, not {error!r}.") from error
    else:
        raise AssertionError(f"{promise} Nothing was raised.")


_SEARCH = """
import pathlib, sys
for path in pathlib.Path().rglob("*"):
    if path.is_file() and path.stat().st_size and sys.argv[1].encode() in path.read_bytes():
        print(path)
"""


async def files_holding(text: str) -> Sequence[str]:
    """Searches the working directory from another process: closing a file here could drop the backend's locks."""
    search = await asyncio.create_subprocess_exec(sys.executable, "-Ic", _SEARCH, text, stdout=asyncio.subprocess.PIPE)
    found, _ = await search.communicate()
    assert search.returncode == 0, "The store's files must be readable."
    return found.decode().splitlines()
