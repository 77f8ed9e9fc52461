"""Pydantic AI on DBOS: a turn is a workflow, and each model call and tool call is a step.

DBOS stores a turn's messages as its output, but has no store of conversations, so the history stays in memory.
"""

import os
from collections import defaultdict

from dbos import DBOS
from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelMessage
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from . import API_KEY, INSTRUCTIONS, MODEL, add


class PydanticAIOnDbos:
    def __init__(self, base_url: str, database: str) -> None:
        # With one id for both, a process that starts would recover the other's turns.
        config = {"executor_id": str(os.getpid()), "max_executor_threads": 4, "enable_otlp": False}
        DBOS(config={"name": "race", "system_database_url": database, "log_level": "ERROR", **config})
        self.client = AsyncOpenAI(base_url=base_url, api_key=API_KEY, max_retries=0)
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=self.client))
        tools = [DBOS.step()(add)]
        agent = Agent(model, name="adder", instructions=INSTRUCTIONS, tools=tools, capabilities=[DBOSDurability()])

        @DBOS.workflow()
        async def converse(text: str, history: list[ModelMessage]) -> tuple[str, list[ModelMessage]]:
            result = await agent.run(text, message_history=history)
            return result.output, result.new_messages()

        self.converse = converse
        self.histories: dict[str, list[ModelMessage]] = defaultdict(list)
        DBOS.launch()

    async def turn(self, session_id: str, text: str) -> str:
        answer, messages = await self.converse(text, self.histories[session_id])
        self.histories[session_id] += messages
        return answer

    async def close(self) -> None:
        await self.client.close()
        DBOS.destroy()


async def setup(base_url: str, database: str) -> PydanticAIOnDbos:
    return PydanticAIOnDbos(base_url, database)
