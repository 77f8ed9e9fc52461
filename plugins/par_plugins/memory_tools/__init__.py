"""`memory_tools`: lets an agent keep facts, find them again, and search its earlier conversations."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from par_host import DEFAULT_COLLECTION, Context, Memory, RunContext, SearchMode, ToolContext, Turn, plugin
from par_plugins.memory_tools.history import MAX_QUERY, excerpt, find_sessions
from par_plugins.memory_tools.showing import MAX_RECALLED, digest, is_shown, note_of, recalled

Query = Annotated[str, Field(min_length=1, max_length=MAX_QUERY)]
Limit = Annotated[int, Field(ge=1, le=50)]


class Config(BaseModel):
    collection: str = Field(DEFAULT_COLLECTION, min_length=1, description="Where memories are kept and looked for.")
    mode: SearchMode = Field("auto", description="How they are searched. `keyword` sends no query to a model.")
    inject: bool = Field(False, description="Show the model the memories that match each input.")
    inject_limit: int = Field(5, ge=1, le=50, description="The most memories that are shown before one input.")
    inject_chars: int = Field(2000, ge=200, description="The most characters that are shown before one input.")


@plugin(requires=["tools", "memory", "session_query"])
def memory_tools(ctx: Context, config: Config) -> None:
    """Tools to remember, recall and search history, each within the run's scope."""

    async def search(run: RunContext, query: str, limit: int) -> Sequence[Memory]:
        own = ctx.options(run.options, config)
        return await ctx.memory.search(query, scope=run.scope, collection=own.collection, limit=limit, mode=own.mode)

    @ctx.tools.register(idempotent=True)
    async def remember_memory(
        tool: ToolContext[Any],
        content: Annotated[str, Field(pattern=r"\S", max_length=MAX_RECALLED)],
        summary: Annotated[str, Field(max_length=200)] = "",
        categories: Annotated[Sequence[Annotated[str, Field(max_length=100)]], Field(max_length=20)] = (),
    ) -> dict[str, str]:
        """Keep a fact for later conversations. Write it so that it can be understood alone."""
        memory = await ctx.memory.upsert(
            f"mem_{digest(tool.call_id)[:24]}",  # a call that runs again stores nothing more
            content,
            scope=tool.scope,
            collection=ctx.options(tool.run.options, config).collection,
            summary=summary,
            categories=categories,
            source="tool",
        )
        return {"id": memory.id}

    @ctx.tools.register(idempotent=True)
    async def recall_memory(tool: ToolContext[Any], query: Query, limit: Limit = 5) -> str:
        """Find kept facts by a question or some words. The best match comes first."""
        return _results([recalled(memory) for memory in await search(tool.run, query, limit)])

    @ctx.tools.register(idempotent=True)
    async def search_history(tool: ToolContext[Any], query: Query, limit: Limit = 10) -> str:
        """Find earlier conversations by a question or some words. It gives an excerpt of each, the best first."""
        return _results([excerpt(hit) for hit in (await find_sessions(ctx.session_query, tool.run, query))[:limit]])

    @ctx.hooks.add(priority=1000)  # after those that rewrite the input; before `pii_mask`, which masks what this adds
    async def prepare_turn(turn: Turn) -> None:
        own = ctx.options(turn.run.options, config)
        if not own.inject or not (query := " ".join(part for part in turn.input if isinstance(part, str)).strip()):
            return
        if len(query) > MAX_QUERY:  # a question stands before or after what was pasted
            query = f"{query[: MAX_QUERY // 2 - 1]} {query[-MAX_QUERY // 2 :]}"
        found = await search(turn.run, query, own.inject_limit)
        messages = turn.run.session.surface.messages if turn.run.session else ()
        if fresh := [memory for memory in found if not is_shown(memory, messages, ctx.name)]:
            turn.context.append((ctx.name, note_of(fresh, own.inject_chars)))


def _results(results: list[dict[str, Any]]) -> str:
    return json.dumps({"results": results, "count": len(results)}, ensure_ascii=False)
