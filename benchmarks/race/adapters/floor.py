"""No framework: an httpx loop, history in a list, nothing persisted."""

import json
from collections import defaultdict
from typing import Any

import httpx

from . import INSTRUCTIONS, MODEL, Contender, add

Json = dict[str, Any]
INTEGER = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": add.__doc__, "parameters": PARAMETERS}}]


class Floor:
    def __init__(self, base_url: str) -> None:
        limits = httpx.Limits(max_connections=1000, max_keepalive_connections=100)  # as the openai SDK
        self.client = httpx.AsyncClient(base_url=base_url, limits=limits, timeout=120)
        self.histories: dict[str, list[Json]] = defaultdict(lambda: [{"role": "system", "content": INSTRUCTIONS}])

    async def ask(self, body: Json) -> tuple[Json, int]:
        response = await self.client.post("/chat/completions", json=body)
        return response.raise_for_status().json()["choices"][0]["message"], 0

    async def ask_streamed(self, body: Json) -> tuple[Json, int]:
        texts: list[str] = []
        calls: list[Json] = []
        async with self.client.stream("POST", "/chat/completions", json={**body, "stream": True}) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    delta = json.loads(line[6:])["choices"][0]["delta"]
                    calls += delta.get("tool_calls", ())  # model_server sends each call whole
                    if text := delta.get("content"):
                        texts.append(text)
        message: Json = {"role": "assistant", "content": "".join(texts)}
        return {**message, "tool_calls": calls} if calls else message, len(texts)

    async def run(self, session_id: str, text: str, stream: bool) -> tuple[str, int]:
        history = self.histories[session_id]
        history.append({"role": "user", "content": text})
        ask = self.ask_streamed if stream else self.ask
        while True:
            message, deltas = await ask({"model": MODEL, "messages": history, "tools": TOOLS})
            history.append(message)
            if not message.get("tool_calls"):
                return message["content"], deltas
            for call in message["tool_calls"]:
                result = await add(**json.loads(call["function"]["arguments"]))
                history.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})

    async def turn(self, session_id: str, text: str) -> str:
        return (await self.run(session_id, text, stream=False))[0]

    async def stream_turn(self, session_id: str, text: str) -> int:
        return (await self.run(session_id, text, stream=True))[1]

    async def close(self) -> None:
        await self.client.aclose()


async def setup(base_url: str, db_path: str) -> Contender:
    return Floor(base_url)
