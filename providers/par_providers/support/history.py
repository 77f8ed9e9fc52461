"""A history in OpenAI's two protocols, joined from the encodings that its messages keep."""

from collections.abc import Callable, Sequence

from par_host import Message
from par_providers.support.call_ids import derived_id
from par_providers.support.wire_json import dumps

Encoded = tuple[bytes, list[str], dict[str | None, bytes]]
"""A message's bytes, the ids of its calls, and by call the bytes that end its result, which lacks its id."""


def pieces_of(messages: Sequence[Message], key: object, encode: Callable[..., Encoded]) -> list[bytes]:
    """`encode(message, taken=())` gives its calls no id that is `taken`."""
    pieces: list[bytes] = []
    endings: dict[str | None, bytes] = {}
    taken: set[str] = set()
    for message in messages:
        data, ids, its_endings = message.encoded(key, encode)
        if ids:
            if not taken.isdisjoint(ids):  # some servers number their calls afresh in each reply
                data, ids, its_endings = encode(message, taken)
            taken.update(ids)
            endings = its_endings
        pieces.append(data)
        if message.role == "tool":
            pieces.append(endings.get(message.call_id) or ending(derived_id(message.call_id or "")))
    return pieces


def ending(wire_id: str) -> bytes:
    return dumps(wire_id) + b"}"
