"""LangChain's create_agent on LangGraph with its SQLite or PostgreSQL checkpointer; default state and durability."""

from contextlib import AsyncExitStack
from typing import Any

from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.base import BaseCheckpointSaver
from pydantic import SecretStr

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add, is_postgres


def thread(session_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": session_id}}


class LangGraph:
    def __init__(self, base_url: str, saver: BaseCheckpointSaver, stack: AsyncExitStack) -> None:
        model = ChatOpenAI(
            model=MODEL, base_url=base_url, api_key=SecretStr(API_KEY), max_retries=0, use_responses_api=False
        )
        self.stack = stack
        self.agent: Any = create_agent(model, [add], system_prompt=INSTRUCTIONS, checkpointer=saver)

    async def turn(self, session_id: str, text: str) -> str:
        update = {"messages": [{"role": "user", "content": text}]}
        state = await self.agent.ainvoke(update, thread(session_id))
        return str(state["messages"][-1].content)

    async def stream_turn(self, session_id: str, text: str) -> int:
        update = {"messages": [{"role": "user", "content": text}]}
        deltas = 0
        async for chunk, metadata in self.agent.astream(update, thread(session_id), stream_mode="messages"):
            deltas += metadata["langgraph_node"] == "model" and bool(chunk.content)
        return deltas

    async def resume(self, session_id: str) -> str:
        """Finish an interrupted run from its last checkpoint. Optional; only stress.py calls it."""
        state = await self.agent.ainvoke(None, thread(session_id))
        return str(state["messages"][-1].content)

    async def close(self) -> None:
        await self.stack.aclose()


async def open_saver(database: str, stack: AsyncExitStack) -> BaseCheckpointSaver:
    """Each driver is imported here, so that a cold start pays only for its own."""
    if not is_postgres(database):
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        return await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(database))
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    # On a single connection, all sessions would share one lock.
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = await stack.enter_async_context(AsyncConnectionPool(database, min_size=8, kwargs=options, open=False))
    await pool.wait()
    saver = AsyncPostgresSaver(pool)
    await saver.setup()
    return saver


async def setup(base_url: str, database: str) -> Contender:
    stack = AsyncExitStack()
    return LangGraph(base_url, await open_saver(database, stack), stack)
