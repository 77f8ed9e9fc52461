"""Two agents share a plan that is kept as a memory, and the application shows each change as it happens."""

import asyncio
import json
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from par_host import Context, Host, MemoryUpserted, ToolContext, plugin
from par_host.testing import ScriptedModel

SCOPE = "user:ana"


class Item(BaseModel):
    """This product's idea of a step. The runtime sees only text."""

    text: str
    done: bool = False


@plugin(requires=["tools", "memory"])
def plans(ctx: Context) -> None:
    @ctx.tools.register(idempotent=True)
    async def plan_read(name: str, tool: ToolContext[None]) -> str:
        """Read a plan's steps."""
        memory = await ctx.memory.get(f"plan:{name}", scope=tool.scope)
        return memory.content if memory else "[]"

    @ctx.tools.register(idempotent=True)
    async def plan_write(name: str, steps: list[Item], tool: ToolContext[None]) -> str:
        """Replace a plan's steps."""
        content = json.dumps([step.model_dump() for step in steps])
        await ctx.memory.upsert(f"plan:{name}", content, scope=tool.scope, collection="plans")
        return "Saved."


def show(event: MemoryUpserted) -> None:
    steps = json.loads(event.content)
    print(f"{event.memory_id}: {sum(step['done'] for step in steps)} of {len(steps)} done")


def tick_off_a_step(request):
    """The scripted worker knows the plan only from what `plan_read` has just told it."""
    steps = json.loads(request.messages[-1].text)
    next(step for step in steps if not step["done"])["done"] = True
    return ScriptedModel.call("plan_write", name="trip", steps=steps)


async def main() -> None:
    model = ScriptedModel(
        ScriptedModel.call("plan_write", name="trip", steps=[{"text": "Book a train"}, {"text": "Book a room"}]),
        "Planned.",
        *[ScriptedModel.call("plan_read", name="trip"), tick_off_a_step] * 2,
        "All done.",
    )
    with TemporaryDirectory() as folder:
        composition = {
            "services": {"session_storage": {"use": "memory"}, "memory": {"path": f"{folder}/memory.db"}},
            "plugins": {"plans": {"use": plans}},
            "agents": {name: {"model": "mock/any", "tools": ["plan_*"]} for name in ("planner", "worker")},
        }
        async with Host.from_dict(composition, instances={"providers.mock": model}) as host:
            host.events.subscribe(MemoryUpserted, show, scope=SCOPE, collection="plans")
            await host.agents.invoke("planner", "Plan my trip to Porto.", scope=SCOPE)
            await host.agents.invoke("worker", "Carry out the plan called trip.", scope=SCOPE)


if __name__ == "__main__":
    asyncio.run(main())
