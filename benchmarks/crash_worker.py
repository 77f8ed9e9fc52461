"""The process that crashes.py kills: agent turns on several sessions at once, each step told to a witness.

The witness is a pipe, written without a buffer, so what it heard is what had happened when the process died.
"""

import asyncio
import json
import os
import random
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from par_host import Host, Message, ModelRequest, ModelResponse, ParError, ToolCall, ToolContext
from par_host.testing.sessions.logs import is_valid_request

RECOVERIES = ("resume", "repeat", "new message", "open, then resume", "open, then repeat")
AGENTS = {
    "parallel": {"model": "strict/m", "tools": ["*"]},
    "in_turn": {"model": "strict/m", "tools": ["*"], "parallel_tools": False},
}


class Worker:
    """A client, its model and its tools. A request's text is its id, and decides all that the model does with it."""

    def __init__(self, witness: int, name: str, seed: float) -> None:
        self._witness, self._name, self._random = witness, name, random.Random(seed)

    def tell(self, what: str, session: str | None, **facts: Any) -> None:
        os.write(self._witness, f"{json.dumps({'what': what, 'session': session, **facts})}\n".encode())

    async def complete(self, request: ModelRequest) -> ModelResponse:
        if not is_valid_request(request.messages):
            self.tell("unpaired", request.run.session_id)
            raise ParError("A tool call has no result.", remedy="Answer each call.")
        self.tell("asked", request.run.session_id)
        await self._pause()
        asked = max(at for at, message in enumerate(request.messages) if message.role == "user")
        text = request.messages[asked].text
        step = sum(message.role == "assistant" for message in request.messages[asked:])
        if step >= random.Random(text).choice((0, 1, 1, 2)):
            return ModelResponse(Message("assistant", (f"{text} answered {os.urandom(4).hex()}",)))
        plan = random.Random(f"{text}/{step}")
        calls = [
            ToolCall(plan.choice(("pay", "pay", "look")), json.dumps({"key": f"{text}/{step}/{n}"}), "", "call_0")
            for n in range(plan.randint(1, 3))
        ]
        return ModelResponse(Message("assistant", tool_calls=tuple(calls)), "tool_calls")

    async def run(self, storage: Mapping[str, Any], latest: Mapping[str, str | None], turns: int | None) -> None:
        """Take up each session from its `latest` request, then make so many turns, or go on until killed."""
        composition = {"services": {"session_storage": storage}, "agents": AGENTS}
        async with Host.from_dict(composition, instances={"providers.strict": self}) as host:
            host.tools.register(self._tool("pay"), name="pay")
            host.tools.register(self._tool("look"), name="look", idempotent=True)
            await asyncio.gather(*(self._converse(host, *pair, turns) for pair in latest.items()))

    def _tool(self, name: str) -> Callable[..., Any]:
        async def tool(key: str, context: ToolContext[None]) -> str:
            await self._pause()
            self.tell("effect", context.session_id, tool=name, key=key, call_id=context.call_id)
            await self._pause()
            return key * self._random.choice((1, 1, 1, 500))  # some writes span pages

        return tool

    async def _pause(self) -> None:
        await asyncio.sleep(self._random.choice((0, 0.001, 0.002)))

    async def _converse(self, host: Host, session: str, latest: str | None, turns: int | None) -> None:
        if latest:
            self.tell("recovering", session, how=(how := self._random.choice(RECOVERIES)))
            await self._recover(host, session, latest, how)
            self.tell("recovered", session)
        for number in count() if turns is None else range(turns):
            await self._send(host, session, f"{session}.{self._name}.{number}")
            await self._pause()

    async def _recover(self, host: Host, session: str, latest: str, how: str) -> None:
        try:
            if how.startswith("open"):
                await host.sessions.close(await host.sessions.open(session))
            if how.endswith("resume"):
                self.tell("acknowledged", session, text=(await host.agents.resume(session)).text)
        except ParError as error:
            if error.code not in ("session_not_found", "nothing_to_resume"):  # it died before the input was stored
                raise
        if how.endswith("repeat"):
            await self._send(host, session, latest)

    async def _send(self, host: Host, session: str, request: str) -> None:
        self.tell("sent", session, request=request)
        agent = random.Random(f"agent of {request}").choice(("parallel", "parallel", "in_turn"))
        result = await host.agents.invoke(agent, request, session_id=session, request_id=request)
        self.tell("acknowledged", session, text=result.text)
