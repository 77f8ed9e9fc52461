"""The registered tools, by name and by pattern."""

from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from par_host import ParError, ToolSpec
from par_providers.tools.tool import Tool


class Catalog:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._selected = lru_cache(maxsize=256)(self._select)

    def add(self, tool: Tool) -> Callable[[], None]:
        """Returns an undo, which spares a later tool of the same name."""
        name = tool.spec.name
        if name in self._tools:
            remedy = "Give one of them another name=, or unregister the first."
            raise ParError(f"The tool {name!r} exists already.", code="duplicate_tool", remedy=remedy)
        self._tools[name] = tool
        self._selected.cache_clear()
        return lambda: self.remove(name) if self._tools.get(name) is tool else None

    def remove(self, name: str) -> None:
        del self._tools[self.find(name).spec.name]
        self._selected.cache_clear()

    def find(self, name: str, allowed: Collection[str] | None = None) -> Tool:
        tool = self._tools.get(name) if isinstance(name, str) else None
        if tool and (allowed is None or name in allowed):
            return tool
        known = [other for other in self._tools if allowed is None or other in allowed]
        error = ParError.unknown("tool", str(name)[:100], known, "" if known else "No tools are available.")
        if tool:
            raise ParError(f"The tool {name!r} is not allowed here.", code="tool_not_allowed", remedy=error.remedy)
        raise error

    def specs(self, patterns: Sequence[str] | None) -> tuple[ToolSpec, ...]:
        if patterns is None:
            patterns = "*"
        return self._selected((patterns,) if isinstance(patterns, str) else tuple(patterns))

    def _select(self, patterns: tuple[str, ...]) -> tuple[ToolSpec, ...]:
        """In the order of the patterns, then of the names, so that a prompt does not depend on who started first."""
        names: list[str] = []
        for pattern in patterns:
            names += sorted(name for name in self._tools if fnmatchcase(name, pattern)) if "*" in pattern else [pattern]
        return tuple(self.find(name).spec for name in dict.fromkeys(names))
