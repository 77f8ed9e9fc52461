"""Hosts on one store of memories, and an embedding provider whose vectors can be foreseen."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import pytest

from par_host import Host, Memory, MemoryService, ParError
from par_host.testing.contract import Contract

DURABLE = "The promise of durability (a write that has returned is seen by every host, now and after a restart)"
SCOPED = "The promise of scopes (no call reaches another tenant's memories, except under ALL_SCOPES)"
FILTERS = "The promise of filters (scope, collection and metadata apply before the best are taken)"
ERASED = "The promise of erasure (all of one tenant's memories and vectors go, and nobody else's)"

TOPICS = ("cat kitten feline", "car automobile sedan", "rain drizzle storm", "bread loaf toast")


class Embedder:
    """A dimension counts the words of one topic. The model `turned` reverses them, and `wide` has more."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.before: Callable[[Sequence[str]], Awaitable[None]] | None = None

    async def embed(self, model_name: str, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        if self.before:
            await self.before(texts)
        self.texts += texts
        vectors = [[*(sum(map(text.split().count, topic.split())) for topic in TOPICS), 0.1] for text in texts]
        if model_name == "turned":
            return [vector[::-1] for vector in vectors]
        return [[0.0, 0.0, 0.0, *vector] for vector in vectors] if model_name == "wide" else vectors


async def outage(texts: Sequence[str]) -> None:
    raise ParError("The embedding model is down.", code="embedder_down", remedy="Try later.")


class Rig(AsyncExitStack[None]):
    def __init__(self, mount: Mapping[str, Any], model_key: str) -> None:
        super().__init__()
        self._mount, self._model_key = mount, model_key
        self.embedder = Embedder()

    async def host(self, model: str | None = None) -> Host:
        table = {**self._mount, **({self._model_key: f"topics/{model}"} if model else {})}
        tree = {"services": {"memory": table, "session_storage": {"use": "memory"}}}
        return await self.enter_async_context(Host.from_dict(tree, instances={"providers.topics": self.embedder}))

    async def memory(self, model: str | None = None) -> MemoryService:
        return (await self.host(model)).memory


class MemoryTests(Contract):
    model_key = "embedding_model"
    """The key of the table that names the embedding model."""

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any]) -> Rig:
        return Rig(mount, self.model_key)


def ids(memories: Iterable[Memory]) -> list[str]:
    return [memory.id for memory in memories]


async def found(memory: MemoryService, query: str, **options: Any) -> list[str]:
    return ids(await memory.search(query, **options))


async def stored(memory: MemoryService, id: str, broken: str, **options: Any) -> Memory:
    one = await memory.get(id, **options)
    assert one is not None, f"{broken}: {id!r} is missing"
    return one


async def tick() -> None:
    """Times are in milliseconds."""
    await asyncio.sleep(0.003)
