"""OpenAI Agents SDK on chat completions, one SQLiteSession per conversation, all in one file."""

from openai import AsyncOpenAI

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled

from . import API_KEY, INSTRUCTIONS, MODEL, Contender, add


class OpenAIAgents:
    def __init__(self, base_url: str, db_path: str) -> None:
        set_tracing_disabled(True)
        self.client = AsyncOpenAI(base_url=base_url, api_key=API_KEY, max_retries=0)
        model = OpenAIChatCompletionsModel(MODEL, self.client)
        self.agent = Agent(name="adder", instructions=INSTRUCTIONS, model=model, tools=[function_tool(add)])
        self.db_path = db_path
        self.sessions: dict[str, SQLiteSession] = {}

    def session(self, session_id: str) -> SQLiteSession:
        if session_id not in self.sessions:
            self.sessions[session_id] = SQLiteSession(session_id, self.db_path)
        return self.sessions[session_id]

    async def turn(self, session_id: str, text: str) -> str:
        result = await Runner.run(self.agent, text, session=self.session(session_id))
        return str(result.final_output)

    async def stream_turn(self, session_id: str, text: str) -> int:
        deltas = 0
        async for event in Runner.run_streamed(self.agent, text, session=self.session(session_id)).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                deltas += bool(event.data.delta)
        return deltas

    async def close(self) -> None:
        for session in self.sessions.values():
            session.close()
        await self.client.close()


async def setup(base_url: str, db_path: str) -> Contender:
    return OpenAIAgents(base_url, db_path)
