"""An agent that moves money, for the commands on approvals. What its tools do shows in the file `ledger`."""

import asyncio
import json
import time
from pathlib import Path

from par_host import ApprovalPolicy, Message, ModelResponse, ToolCall, plugin

TELLER = """
[providers.teller]
use = "support.teller:teller"

[agents.assistant]
model = "teller/model"
tools = ["pay", "wire", "slow"]
"""


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _book(entry):
    with Path("ledger").open("a") as file:
        print(entry, file=file)
    return entry


class _Model:
    """The prompt `pay:5 wire:6` makes those two calls, and the answer lists their results. Others are repeated."""

    async def complete(self, request):
        last = request.messages[-1]
        if last.role == "user" and ":" in last.text:
            pairs = (word.split(":") for word in last.text.split(" "))
            calls = tuple(ToolCall(name, json.dumps({"what": what})) for name, what in pairs)
            return ModelResponse(Message("assistant", (), tool_calls=calls), "tool_calls")
        results = [message.text for message in request.messages if message.role == "tool"]
        text = f"Results: {'; '.join(results)}" if last.role == "tool" else f"Heard {last.text}"
        return ModelResponse(Message("assistant", (text,)), "stop")


@plugin(requires=["tools"])
def teller(ctx):
    @ctx.tools.register(approval=True)
    async def pay(what: str) -> str:
        """Anyone may approve it."""
        return _book(f"paid {what}")

    @ctx.tools.register(approval=ApprovalPolicy(roles=["manager"]))
    async def wire(what: str) -> str:
        """A manager must approve it."""
        return _book(f"wired {what}")

    @ctx.tools.register(idempotent=True)
    async def slow(what: str) -> str:
        """It ends once there is a file of that name."""
        _book("began")
        while not Path(what).exists():
            await asyncio.sleep(0.02)
        return _book("ended")

    return _Model()
