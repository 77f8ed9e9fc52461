"""The export format: JSON Lines, with one line about the session and then a line for each event."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import asdict, replace
from typing import Any

from par_host import LOG_VERSION, ParError, RecordBatch, SessionHeader, StoredSession, check_name
from par_providers.sessions import records
from par_providers.sessions.reading import check_version
from par_providers.sessions.rebuilding import Rebuild
from par_providers.sessions.records import Invalid


def first_line(stored: StoredSession) -> str:
    about = {"events": stored.seq, "updated_at": stored.updated_at, "status": stored.status, "wake_at": stored.wake_at}
    return json.dumps({"session": asdict(stored.header), **about}, ensure_ascii=False)


async def parse(lines: Iterable[str] | AsyncIterable[str]) -> RecordBatch:
    """The batch that creates the exported session. Blank lines, line ends and a byte-order mark are passed over."""
    batch, count, number, log = None, 0, 0, Rebuild()
    async for line in _each(lines):
        number += 1
        if not (line := line.strip("\ufeff \t\r\n")):
            continue
        try:
            if batch is None:
                batch, count = _about(line)
            elif log.state.seq == count:
                raise Invalid(f"the first line announces only {count} events; import one session at a time")
            else:
                event, _ = records.decode(line, log.state.seq)
                log.add(event.type, event.time, event.data, event.surface_intent)
        except Invalid as error:
            raise _invalid(f"Line {number} of the export cannot be used: {error}.") from None
    if batch is None:
        raise _invalid("The export is empty.")
    if log.state.seq != count:
        raise _invalid(f"The export of {batch.header.id!r} is cut short: it has {log.state.seq} of {count} events.")
    return replace(batch, records=log.records)


def _about(line: str) -> tuple[RecordBatch, int]:
    try:
        about: Any = json.loads(line)
        header = SessionHeader.from_json(json.dumps(about["session"]))
        count, updated_at, status, wake_at = (about[key] for key in ("events", "updated_at", "status", "wake_at"))
        if not all(type(number) is int and 0 <= number < 2**53 for number in (count, updated_at, wake_at or 0)):
            raise ValueError
        if status is not None:
            check_name("status", status)
    except (ValueError, LookupError, TypeError, RecursionError, ParError):
        raise Invalid("it is not the line about the session with which an export begins") from None
    check_version(header.id, header.version)
    return RecordBatch(replace(header, version=LOG_VERSION), 0, (), updated_at, status, wake_at, create=True), count


async def _each(lines: Iterable[str] | AsyncIterable[str]) -> AsyncIterator[str]:
    if isinstance(lines, AsyncIterable):
        async for line in lines:
            yield line
    else:
        for line in lines.split("\n") if isinstance(lines, str) else lines:
            yield line


def _invalid(message: str) -> ParError:
    return ParError(
        message, code="invalid_export", remedy="Export the session again, as JSONL. Nothing of it was imported."
    )
