"""A history as it travels to a provider: the ids of its calls, and the encodings that its messages keep."""

import re
from base64 import b64encode
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_letters, digits

from par_host import File, Message, ToolCall
from par_host.arguments import explained
from par_host.toolkit.wire_json import dumps, is_object

NO_ANSWER = "(no answer)"
"""It stands for an empty reply: some servers refuse an empty message, and others two user messages in a row."""
_ALPHABET = digits + ascii_letters

Encoded = tuple[bytes, list[str], dict[str | None, bytes]]
"""A message's bytes, the ids of its calls, and by call the bytes that end its result, which lacks its id."""


@dataclass(slots=True)
class _Joined:
    """A history as it was last sent. Its first message keeps it, so it goes when the conversation does."""

    rest: Sequence[Message] = ()
    pieces: list[bytes] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    endings: dict[str | None, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Kept:
    encoded: Encoded
    joined: _Joined | None = None


def pieces_of(messages: Sequence[Message], key: object, encode: Callable[..., Encoded]) -> list[bytes]:
    """`encode(message, taken=())` gives its calls no id that is `taken`. Only what is new is looked at."""
    if not messages:
        return []

    def keep(message: Message) -> _Kept:
        return _Kept(encode(message))

    first, rest = messages[0].encoded(key, keep), messages[1:]
    joined, first.joined = first.joined, None  # so that a failure leaves nothing half done
    if joined and rest[: len(joined.rest)] == joined.rest:  # a hook or a compaction may have changed the past
        new = rest[len(joined.rest) :]
    else:
        joined, new = _Joined(), messages
    for message in new:
        data, ids, endings = message.encoded(key, keep).encoded
        if ids:
            if not joined.taken.isdisjoint(ids):  # some servers number their calls afresh in each reply
                data, ids, endings = encode(message, joined.taken)
            joined.taken.update(ids)
            joined.endings = endings
        joined.pieces.append(data)
        if message.role == "tool":
            joined.pieces.append(joined.endings.get(message.call_id) or ending(derived_id(message.call_id or "")))
    joined.rest, first.joined = rest, joined
    return joined.pieces.copy()


def marked(result: Message) -> Message:
    """For an API that has no field to say that a call failed."""
    return replace(result, content=("Error: ", *result.content)) if result.is_error else result


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{b64encode(file.data).decode()}"


def file_name(file: File) -> str:
    """OpenAI demands one, and goes by its extension."""
    name, suffix = file.name or "file", f".{file.extension}" if file.extension else ""
    return name if name.lower().endswith(suffix) else name + suffix


def ending(wire_id: str) -> bytes:
    return dumps(wire_id) + b"}"


@explained
def wire_ids(calls: Sequence[ToolCall], *, own: bool, taken: Container[str] = (), form: str = ".+") -> list[str]:
    """An id for each call, none repeated or `taken`: the provider's `own` if it has that `form`, else a derived one."""
    ids: list[str] = []
    for call in calls:
        wire = (call.provider_id or "") if own else ""
        if not (wire.strip() and wire.isascii() and wire.isprintable() and re.fullmatch(form, wire)):
            wire = derived_id(call.id)
        while wire in taken or wire in ids:
            wire = derived_id(call.id + wire)
        ids.append(wire)
    return ids


def derived_id(call_id: str) -> str:
    """Nine letters and digits: the narrowest format that any server demands."""
    from hashlib import blake2b

    digest = blake2b(call_id.encode(errors="replace"), digest_size=9).digest()
    return "".join([_ALPHABET[byte % len(_ALPHABET)] for byte in digest])


def function_of(call: ToolCall) -> dict[str, str]:
    """Servers check the history too, so what a model once got wrong is sent back in a form that they accept."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"
    return {"name": name, "arguments": call.arguments if is_object(call.arguments) else "{}"}
