"""`memory`: facts that outlive a session. An id is unique within its scope, and times are as in a session's log."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal, Protocol, TypeAlias, TypedDict, Unpack

from par_host.services.scopes import DEFAULT_SCOPE, AnyScope

if TYPE_CHECKING:
    from par_host.services.memory_values import Memory, StoredMemory

DEFAULT_COLLECTION: Final = "facts"
SearchMode: TypeAlias = Literal["auto", "keyword", "vector", "hybrid"]
"""`auto` is `hybrid` if the store has an embedding model, and otherwise `keyword`."""


class MemoryFields(TypedDict, total=False):
    summary: str
    metadata: Mapping[str, Any]
    categories: Sequence[str]
    source: str


class MemoryService(Protocol):
    """Each write is durable when it returns. A `metadata` filter keeps memories whose values equal all of its own.

    One with neither content nor summary only holds metadata: it is never embedded, and no search finds it.
    """

    async def add(
        self,
        content: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str = DEFAULT_COLLECTION,
        **fields: Unpack[MemoryFields],
    ) -> "Memory":
        """Store a memory under a new id."""

    async def upsert(
        self,
        id: str,
        content: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str = DEFAULT_COLLECTION,
        **fields: Unpack[MemoryFields],
    ) -> "Memory":
        """Store a memory under this id, in place of an earlier one, whose `created_at` and usage it keeps.

        Raises `memory_conflict` if the id is taken in another collection.
        """

    async def upsert_many(self, memories: Iterable["Memory"]) -> int:
        """As `upsert` for each, all or none, but with no events. Their times, usage and score are passed over."""

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> "Memory | None":
        """It does not count as a use. Under `ALL_SCOPES`, an id that several scopes have is `memory_ambiguous`."""

    async def update(
        self, id: str, content: str | None = None, *, scope: AnyScope = DEFAULT_SCOPE, **fields: Unpack[MemoryFields]
    ) -> "Memory":
        """Change only what is given. Raises `memory_not_found`."""

    async def delete(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """Raises `memory_not_found`."""

    async def delete_many(
        self,
        *,
        collection: str,
        scope: AnyScope = DEFAULT_SCOPE,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> int:
        """Delete those that match, and say how many."""

    async def list(
        self,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = DEFAULT_COLLECTION,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> Sequence["Memory"]:
        """The last used first, then the most used, then the newest. A `collection` of None means all."""

    async def search(
        self,
        query: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        collection: str | None = DEFAULT_COLLECTION,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 5,
        mode: SearchMode = "auto",
    ) -> Sequence["Memory"]:
        """The best first, among those that pass the filters. Each counts as used.

        The query is plain words, of which a memory need share only some. Raises `no_embedding_model`, and
        `embedding_model_changed` until `reembed` has run.
        """

    async def render_index(
        self, *, scope: AnyScope = DEFAULT_SCOPE, collection: str | None = DEFAULT_COLLECTION, limit: int = 50
    ) -> str:
        """A line for each memory, in the order of `list`: id, categories, and its summary or how it begins."""

    async def reembed(self, progress: Callable[[int, int], None] | None = None) -> int:
        """Give every memory a vector of today's embedding model, and say how many needed one.

        It takes up where an interrupted call stopped. `progress` is told how many are done, and of how many.
        """


class MemoryArchive(Protocol):
    """What a `memory` service may also have, so that a copy loses no times, usage or vectors. It calls no model."""

    def export(self, *, scope: AnyScope = DEFAULT_SCOPE) -> AsyncIterator["StoredMemory"]:
        """The memories of every collection, those of each in the order in which they were first stored."""

    async def import_(self, memories: Sequence["StoredMemory"]) -> int:
        """Store them as they are, and say how many were new or changed. Raises `memory_conflict`.

        One that was updated here since is left alone, and usage never falls.
        """
