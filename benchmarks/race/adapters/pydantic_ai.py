"""Pydantic AI with its makers' SqliteSessionStore (pydantic-ai-harness): load, run, save."""

from pathlib import Path

from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelMessage
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.step_persistence.conversations import ConversationSummary, SqliteSessionStore

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add


class PydanticAI:
    def __init__(self, base_url: str, db_path: str) -> None:
        self.client = AsyncOpenAI(base_url=base_url, api_key=API_KEY, max_retries=0)
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=self.client))
        self.agent = Agent(model, name="adder", instructions=INSTRUCTIONS, tools=[add])
        self.store = SqliteSessionStore(database=Path(db_path))
        self.loaded: dict[str, ConversationSummary] = {}

    async def load(self, session_id: str) -> list[ModelMessage]:
        try:
            saved = await self.store.get(conversation_id=session_id)
        except LookupError:
            self.loaded[session_id] = ConversationSummary(id=session_id, workspace="race")
            return []
        self.loaded[session_id] = saved.summary
        return saved.messages

    async def save(self, session_id: str, messages: list[ModelMessage]) -> None:
        await self.store.save(summary=self.loaded.pop(session_id), messages=messages)

    async def turn(self, session_id: str, text: str) -> str:
        history = await self.load(session_id)
        result = await self.agent.run(text, message_history=history, conversation_id=session_id)
        await self.save(session_id, result.all_messages())
        return result.output

    async def stream_turn(self, session_id: str, text: str) -> int:
        history = await self.load(session_id)
        deltas = 0
        async with self.agent.run_stream(text, message_history=history, conversation_id=session_id) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                deltas += bool(delta)
        await self.save(session_id, result.all_messages())
        return deltas

    async def close(self) -> None:
        await self.client.close()


async def setup(base_url: str, db_path: str) -> Contender:
    return PydanticAI(base_url, db_path)
