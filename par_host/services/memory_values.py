"""The records and events of `memory`."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar

from par_host.services.events import Event
from par_host.services.memory import DEFAULT_COLLECTION
from par_host.services.scopes import DEFAULT_SCOPE
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class Memory:
    id: str
    content: str
    summary: str = ""
    scope: str = DEFAULT_SCOPE
    collection: str = DEFAULT_COLLECTION
    metadata: Mapping[str, Any] = field(default_factory=dict)
    categories: Sequence[str] = ()
    source: str = ""
    created_at: int = 0
    updated_at: int = 0
    last_used_at: int | None = None
    usage_count: int = 0
    score: float | None = None
    """Set on the results of a search. Higher is better, and it compares only within one search."""


@value_type(frozen=True, slots=True)
class StoredMemory:
    """All that a store keeps of one memory."""

    memory: Memory
    model: str = ""
    """What made the vector, with its length, as in "local/minilm (384)"."""
    vector: Sequence[float] = ()


class MemoryUpserted(Event):
    """`upsert` has stored a memory. Filter by `scope` and `collection`."""

    type: ClassVar[str] = "memory/upserted"
    collection: str
    memory_id: str
    content: str
    created: bool
