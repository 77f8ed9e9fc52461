"""`sqlite`: memories in one file. As a default, it loads and touches nothing until it is needed."""

import os
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from par_host import Context, MemoryService, plugin
from par_providers.memory.config import MemoryConfig

if TYPE_CHECKING:
    from par_providers.memory.service import Memories
    from par_providers.memory.sqlite_store import SqliteStore


class Config(MemoryConfig):
    path: Path = Field(default=Path(".par/memory.db"), description="The database file, on a local disk.")


def _forward(method: Callable[..., Any]) -> Any:
    async def call(self: "SqliteMemories", /, *arguments: Any, **keywords: Any) -> Any:
        return await getattr(self._service, method.__name__)(*arguments, **keywords)

    call.__name__, call.__doc__, call.__dict__["__wrapped__"] = method.__name__, method.__doc__, method
    return call


class SqliteMemories:
    """Stands in for the service, which is imported at the first call."""

    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config, self._closed = ctx, config, False

    add = _forward(MemoryService.add)
    upsert = _forward(MemoryService.upsert)
    upsert_many = _forward(MemoryService.upsert_many)
    get = _forward(MemoryService.get)
    update = _forward(MemoryService.update)
    delete = _forward(MemoryService.delete)
    delete_many = _forward(MemoryService.delete_many)
    list = _forward(MemoryService.list)
    search = _forward(MemoryService.search)
    render_index = _forward(MemoryService.render_index)
    reembed = _forward(MemoryService.reembed)

    @cached_property
    def _store(self) -> "SqliteStore":
        from par_providers.memory.sqlite_store import SqliteStore

        return SqliteStore(self._config.path, closed=self._closed)

    @cached_property
    def _service(self) -> "Memories":
        from par_providers.memory.service import Memories

        return Memories(self._ctx, self._store, self._config.embedding_model)


@plugin(provides="memory", requires=["events"], optional=["providers"])
async def sqlite(ctx: Context, config: Config) -> AsyncIterator[SqliteMemories]:
    service = SqliteMemories(ctx, config)

    @ctx.hooks.add
    async def erase_scope(scope: str) -> None:
        if os.path.exists(config.path):
            await service._service.erase(scope)

    yield service
    service._closed = True
    if "_store" in vars(service):
        await service._store.close()
