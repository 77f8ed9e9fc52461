"""A log made again from events: out of an export, or out of what is left of a damaged one."""

import json
from base64 import b64decode
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from par_host import (
    LOG_VERSION,
    Damage,
    File,
    ParError,
    RecordBatch,
    Replace,
    SessionEvent,
    SessionHeader,
    StoredSession,
    SurfaceIntent,
    check_name,
)
from par_host.toolkit import checksums
from par_providers.sessions import records
from par_providers.sessions.files import named_by
from par_providers.sessions.payloads import repair_of
from par_providers.sessions.reading import check_version
from par_providers.sessions.records import Invalid
from par_providers.sessions.state import LogState

_AFTER_A_TURN = ("turn/start", "session/rewound")


class Rebuild:
    """Every event passes the checks of an append, and gets today's format and fresh checkpoints."""

    def __init__(self, *, keep: bool = True) -> None:
        self.state, self._keep = LogState(), keep
        self.records: list[str] = []

    def add(self, type: str, time: int, data: Mapping[str, Any], intent: SurfaceIntent | None = None) -> None:
        _, record = self.state.accept(type, time, data, intent)
        if self._keep:
            self.records.append(record)


class Findings(list[Damage]):
    def __init__(self) -> None:
        self.unchecked: list[int] = []
        """The seqs of the events that were stored with no checksum."""


class Salvage(Rebuild):
    """Takes records as they come, notes each that is damaged, and keeps the rest a valid log."""

    def __init__(self, *, keep: bool) -> None:
        super().__init__(keep=keep)
        self.damage = Findings()
        self._expected = 0
        self._moved: dict[int, int] = {}
        self.files: dict[str, int] = {}
        """By digest, the first seq that names each."""

    def lose(self, position: int, cause: str) -> None:
        self.damage.append(Damage(position, cause))
        self._expected += 1

    def offer(self, position: int, record: str) -> None:
        if isinstance(record, checksums.Unchecked):
            self.damage.unchecked.append(position)
        try:
            event, checkpoint = records.decode(record, None)
        except Invalid as error:
            self.lose(position, str(error))
            return
        if event.seq != self._expected:
            self.damage.append(Damage(position, f"it has seq {event.seq}, where {self._expected} is expected"))
            if event.seq == self._expected - 1:  # a doubled line
                return
        self._expected = event.seq + 1
        try:
            self._fit(event)
        except Invalid as error:
            self.damage.append(Damage(position, f"it does not follow from what is left before it: {error}"))
        if checkpoint is not None and not self.damage and not self._agrees(checkpoint):
            self.damage.append(Damage(position, "its checkpoint does not match the events before it"))

    def _fit(self, event: SessionEvent) -> None:
        state, intent, data = self.state, event.surface_intent, event.data
        if self.damage:  # what ended a step or a turn may be among the lost
            if event.type in (*_AFTER_A_TURN, "turn/end") or (event.type, intent) == ("assistant/message", "append"):
                self.answer_pending(event.time)
            if event.type in _AFTER_A_TURN and state.turn_is_open:
                self.add("turn/end", event.time, {"status": "interrupted"})
            if isinstance(intent, Replace):
                intent = Replace(*(self._moved.get(seq, seq) for seq in (intent.start, intent.end)))
            self._moved[event.seq] = state.seq
            if event.type == "session/rewound":
                data = self._renumbered(data)
        self.add(event.type, event.time, data, intent)
        for digest in named_by(event.type, data):
            self.files.setdefault(digest, event.seq)

    def _renumbered(self, rewind: dict[str, Any]) -> dict[str, Any]:
        def moved(seq: int) -> int:
            """An event that is lost gives its place to the next."""
            if seq < (self.damage[0].seq or 0):
                return seq
            return next((new for old, new in self._moved.items() if old >= seq), self.state.seq)

        restored = [{**each, "seq": self._moved.get(each["seq"], each["seq"])} for each in rewind.get("restored", ())]
        return {
            **rewind,
            "to": moved(rewind["to"]),
            "kept": [*map(moved, rewind.get("kept", ()))],
            "restored": restored,
        }

    def answer_pending(self, time: int) -> None:
        for call_id in list(self.state.pending):  # its `tool/call` may be what was lost, so it may have started
            self.add("tool/result", time, repair_of(call_id, started=True), "append")

    def _agrees(self, checkpoint: Any) -> bool:
        state = self.state
        expected = state.summary()
        try:
            requests = all(state.requests.get(name) == seq for name, seq in checkpoint["requests"].items())
            return requests and "earlier_requests" in checkpoint and all(checkpoint[k] == expected[k] for k in expected)
        except (LookupError, TypeError, AttributeError):
            return False


def first_line(stored: StoredSession) -> str:
    """An export is JSON Lines: this one about the session, and then one for each event."""
    about = {"events": stored.seq, "updated_at": stored.updated_at, "status": stored.status, "wake_at": stored.wake_at}
    return json.dumps({"session": json.loads(stored.header.to_json()), **about}, ensure_ascii=False)


async def parse_export(lines: Iterable[str] | AsyncIterable[str]) -> tuple[RecordBatch, dict[str, bytes]]:
    """The batch that creates the session, and its files. Blank lines and a byte-order mark are passed over."""
    files: dict[str, bytes] = {}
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
                if named := named_by(event.type, event.data):
                    files |= _carried(line, named)
        except Invalid as error:
            raise _invalid(f"Line {number} of the export cannot be used: {error}.") from None
    if batch is None:
        raise _invalid("The export is empty.")
    if log.state.seq != count:
        raise _invalid(f"The export of {batch.header.id!r} is cut short: it has {log.state.seq} of {count} events.")
    return replace(batch, records=log.records), files


def _carried(line: str, named: list[str]) -> dict[str, bytes]:
    try:
        given = json.loads(line).get("files", {})
        files = {digest: b64decode(given[digest], validate=True) for digest in named if digest in given}
    except (ValueError, TypeError):
        raise Invalid("its files are not in base64") from None
    for digest, data in files.items():
        if len(data) > File.MAX_BYTES or File.digest_of(data) != digest:
            raise Invalid(f"the bytes of its file {digest[:64]} were altered")
    return files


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
    header = replace(header, version=LOG_VERSION, name=None)
    return RecordBatch(header, 0, (), updated_at, status, wake_at, create=True), count


async def _each(lines: Iterable[str] | AsyncIterable[str]) -> AsyncIterator[str]:
    try:
        if isinstance(lines, AsyncIterable):
            async for line in lines:
                yield _text(line)
        else:
            whole = isinstance(lines, str | bytes) or not isinstance(lines, Iterable)
            for line in _text(lines).split("\n") if whole else lines:
                yield _text(line)
    except UnicodeDecodeError:
        raise _invalid("The export is not UTF-8 text.") from None
    except OSError as error:
        raise ParError.wrap(error, "Reading the export")  # noqa: B904


def _text(given: object) -> str:
    if not isinstance(given, str | bytes):
        raise _invalid(f"An export is lines of text, such as an open file, and not a {type(given).__name__}.")
    return given if isinstance(given, str) else given.decode()


def _invalid(message: str) -> ParError:
    return ParError(
        message, code="invalid_export", remedy="Export the session again, as JSONL. Nothing of it was imported."
    )
