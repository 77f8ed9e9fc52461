"""LangChain's create_agent on LangGraph with AsyncSqliteSaver; default state and durability."""

from typing import Any

import aiosqlite
from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from pydantic import SecretStr

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add


def thread(session_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": session_id}}


class LangGraph:
    def __init__(self, base_url: str, db: aiosqlite.Connection) -> None:
        model = ChatOpenAI(
            model=MODEL, base_url=base_url, api_key=SecretStr(API_KEY), max_retries=0, use_responses_api=False
        )
        self.db = db
        self.agent: Any = create_agent(model, [add], system_prompt=INSTRUCTIONS, checkpointer=AsyncSqliteSaver(db))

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
        await self.db.close()


async def setup(base_url: str, db_path: str) -> Contender:
    return LangGraph(base_url, await aiosqlite.connect(db_path))
