"""Events to records and back. An append decodes what it encoded, so what it accepts, a load accepts."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from par_host import LOG_VERSION, ParError, Replace, SessionEvent, SurfaceIntent
from par_providers.sessions.payloads import MESSAGES, PAYLOADS, RESERVED, SINCE, validator

MAX_RECORD_BYTES = 32 * 2**20
MAX_DEPTH = 100
_TYPE = re.compile(r"[\w.-]{1,64}/[\w./-]{1,128}", re.ASCII)
_SCALARS = frozenset({str, int, bool, type(None)})
_CHECKPOINT = ',"checkpoint":'
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")).encode

MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""By version: how a record of it becomes one of the next. Stored records are never rewritten, but upgraded as they
are read, so one log may hold several versions. A migration keeps the seq, and must upgrade a checkpoint too."""


class Invalid(Exception):
    """An event that the log cannot hold: the caller's mistake in an append, damage in a load."""


def encode(seq: int, event_type: str, time: int, data: Mapping[str, Any], intent: SurfaceIntent | None) -> str:
    envelope = {"seq": seq, "type": event_type, "time": time, "data": data}
    if (version := max(LOG_VERSION, _version_of(event_type, data))) > 1:  # a record with no version has the first
        envelope["v"] = version
    if intent is not None:
        envelope["surface"] = [intent.start, intent.end] if isinstance(intent, Replace) else intent
    try:
        envelope["data"] = _plain(data, 1)
        try:
            encoded = to_json(envelope)
        except ValueError:  # only the slower encoder takes half of a surrogate pair
            encoded = well_formed(_dumps(envelope)).encode()
    except (ValueError, TypeError) as error:
        raise Invalid(f"it is not JSON ({error})") from None
    record, size = encoded.decode(), len(encoded)
    if size > MAX_RECORD_BYTES:
        raise ParError(
            f"This {event_type} event has {size:,} bytes, over the limit of {MAX_RECORD_BYTES // 2**20} MB.",
            code="event_too_large",
            remedy="Keep large content elsewhere, and log a reference to it.",
        )
    return record


def _version_of(event_type: str, data: Any) -> int:
    """The first version that has such an event, so that an older release asks for an upgrade and drops nothing."""
    if event_type == "user/message" or event_type == "tool/result":
        with suppress(LookupError, TypeError):
            if "files" in data or (type(parts := data["content"]) is list and any(map(_is_file, parts))):
                return 2
    return SINCE.get(event_type, 1)


def _is_file(part: object) -> bool:
    return isinstance(part, Mapping) and "file" in part


def well_formed(text: str) -> str:
    """Half of a surrogate pair cannot be stored or sent, so it becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _plain(value: Any, depth: int) -> Any:
    """Refuse what `json` would change in silence or could not read back."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"it holds {value}")
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"it has a cycle, or over {MAX_DEPTH} levels")
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _SCALARS else _plain(item, depth + 1) for item in value]
    if not isinstance(value, (dict, Mapping)):
        raise ValueError(f"it holds a {type(value).__name__}")
    plain = {}
    for key, item in value.items():
        if not isinstance(key, str):
            raise ValueError(f"it has a key of type {type(key).__name__}")
        plain[key] = item if type(item) in _SCALARS else _plain(item, depth + 1)
    return plain


def decode(record: str, seq: int | None) -> tuple[SessionEvent, Any]:
    """The event, which must have this `seq` if one is given, and the checkpoint that rides with it, if any."""
    try:
        envelope = from_json(record, allow_inf_nan=False, cache_strings="keys")
        if (version := envelope.get("v", 1)) != LOG_VERSION:
            envelope = _upgraded(envelope, version)
        found, kind, time, data = envelope["seq"], envelope["type"], envelope["time"], envelope["data"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Invalid(f"it is not an event ({type(error).__name__}: {error})") from None
    if type(found) is not int or seq not in (None, found):
        raise Invalid(f"it has seq {found!r}, where {seq} is expected")
    if type(time) is not int or type(data) is not dict or type(kind) is not str:
        raise Invalid("it needs a string as its type, a whole number as its time and a mapping as its data")
    if kind in PAYLOADS:
        try:
            validator(kind).validate_python(data, strict=True)
            for message in data.get("restored", ()) if kind == "session/rewound" else ():
                validator(message["type"]).validate_python(message["data"], strict=True)
        except ValidationError as error:
            fault = error.errors()[0]
            raise Invalid(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    elif not _TYPE.fullmatch(kind):
        raise Invalid("its type needs a namespace, as in 'billing/charged'")
    elif kind.partition("/")[0] in RESERVED:
        raise Invalid(f"{kind!r} is in one of the runtime's namespaces, but is none of its types")
    return SessionEvent(found, kind, time, data, _intent(kind, envelope.get("surface"))), envelope.get("checkpoint")


def _upgraded(envelope: dict[str, Any], version: int) -> dict[str, Any]:
    if version > max(LOG_VERSION, _version_of(envelope.get("type", ""), envelope.get("data"))):
        raise newer_format("An event of this session", version)
    for step in range(version, LOG_VERSION):
        envelope = MIGRATIONS[step](envelope)
    return envelope


def newer_format(what: str, version: int) -> ParError:
    return ParError(
        f"{what} has log format {version}, and this par-host reads up to {LOG_VERSION}.",
        category="unsupported",
        code="unsupported_format",
        remedy="Upgrade par-host.",
    )


def line_of(event: SessionEvent) -> str:
    return encode(event.seq, event.type, event.time, event.data, event.surface_intent)


def copy_of(event: SessionEvent, record: str) -> SessionEvent:
    """Of an event that was just appended, for a reader that may change its data."""
    return SessionEvent(event.seq, event.type, event.time, from_json(record)["data"], event.surface_intent)


def _intent(kind: str, stored: Any) -> SurfaceIntent | None:
    if stored is None:
        if kind in MESSAGES and kind != "tool/result":  # the result of a call that no model made is only logged
            raise Invalid('a message needs a surface intent: "append" or a Replace')
        return None
    if kind not in MESSAGES:
        raise Invalid("only messages take a surface intent")
    if stored == "append":
        return "append"
    if type(stored) is list and [type(end) for end in stored] == [int, int]:
        return Replace(*stored)
    raise Invalid('its surface intent is neither "append" nor a Replace of two seqs')


def with_checkpoint(record: str, checkpoint: Mapping[str, Any]) -> str:
    """A checkpoint rides in an ordinary record, so it takes no seq and no reader meets it."""
    return f"{record[:-1]}{_CHECKPOINT}{_dumps(checkpoint)}}}"


def may_have_checkpoint(record: str) -> bool:
    return _CHECKPOINT in record
