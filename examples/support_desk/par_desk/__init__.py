"""The desk as a plugin: its users, its tool, and what the tool needs."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, SecretStr

from par_desk.payments import Payments
from par_host import ApprovalPolicy, Context, ToolContext, plugin


class Account(BaseModel):
    token: SecretStr
    roles: list[str] = []


class Desk(BaseModel):
    users: dict[str, Account]
    ledger: Path = Path(".par/ledger.db")

    def payments(self, scope: str) -> Payments:
        return Payments(self.ledger, scope)


async def refund(order: str, cents: Annotated[int, Field(gt=0, le=1_000_000)], tool: ToolContext[Payments]) -> str:
    """Refund an order of this customer's."""
    await tool.deps.refund(order, cents, key=tool.call_id)
    return f"Refunded {cents} cents for order {order}."


@plugin(provides="desk", requires=["agents", "tools"])
def desk(ctx: Context, config: Desk) -> Desk:
    # The key makes it safe to run again, should a worker die in the middle of it.
    ctx.tools.register(refund, approval=ApprovalPolicy(roles=["manager"]), idempotent=True)
    ctx.agents.register_deps("support", lambda run: config.payments(run.scope))
    return config
