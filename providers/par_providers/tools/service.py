"""The `ToolService` as one plugin, or the host, sees it."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from par_host import Context, RunContext, ToolResult, ToolSpec, new_id
from par_providers.tools.catalog import Catalog
from par_providers.tools.guard import GuardedCall
from par_providers.tools.slots import Slots
from par_providers.tools.tool import define


class ToolRegistry:
    def __init__(
        self, ctx: Context, catalog: Catalog, slots: Slots, timeout: float, owner: Context | None = None
    ) -> None:
        self._ctx, self._catalog, self._slots, self._timeout, self._owner = ctx, catalog, slots, timeout, owner

    def bind(self, owner: Context) -> "ToolRegistry":
        return ToolRegistry(self._ctx, self._catalog, self._slots, self._timeout, owner)

    def register(self, function: Any = None, /, **settings: Any) -> Any:
        if function is None:
            return partial(self.register, **settings)
        undo = self._catalog.add(define(function, **settings))
        if self._owner:
            self._owner.on_stop(undo)
        return function

    def unregister(self, name: str) -> None:
        self._catalog.remove(name)

    def list(self, patterns: Sequence[str] | None = None) -> Sequence[ToolSpec]:
        return self._catalog.specs(patterns)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        run: RunContext | None = None,
        call_id: str | None = None,
        allowed: Collection[str] | None = None,
    ) -> ToolResult:
        run, call_id = run or RunContext(), call_id or new_id("call")
        call = GuardedCall(self._ctx, self._catalog, self._slots, self._timeout, run, call_id, name, allowed)
        return await call.make(arguments)
