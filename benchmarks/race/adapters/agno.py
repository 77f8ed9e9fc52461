"""Agno with SqliteDb. It sends only the last 3 runs by default; here it sends all, like the others."""

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add


class Agno:
    def __init__(self, base_url: str, db_path: str) -> None:
        self.db = SqliteDb(db_file=db_path)
        self.model = OpenAIChat(id=MODEL, base_url=base_url, api_key=API_KEY, max_retries=0)
        self.agent = Agent(
            id="adder",
            model=self.model,
            instructions=INSTRUCTIONS,
            tools=[add],
            db=self.db,
            add_history_to_context=True,
            num_history_runs=100_000,
            cache_session=True,
            telemetry=False,
        )

    async def turn(self, session_id: str, text: str) -> str:
        output = await self.agent.arun(text, session_id=session_id)
        if output.status != "COMPLETED":  # Agno returns failures instead of raising them
            raise RuntimeError(f"{output.status}: {output.content}")
        return str(output.content)

    async def stream_turn(self, session_id: str, text: str) -> int:
        deltas = 0
        async for event in self.agent.arun(text, session_id=session_id, stream=True):
            deltas += isinstance(event, RunContentEvent) and bool(event.content)
        return deltas

    async def close(self) -> None:
        await self.model.get_async_client().close()
        self.db.close()


async def setup(base_url: str, db_path: str) -> Contender:
    return Agno(base_url, db_path)
