"""What a caller gave to a turn leaves memory when the turn ends, with no garbage collection."""

import asyncio
import gc
import weakref
from contextvars import ContextVar

import pytest

from par_host import Host, ToolContext
from support.model_server import call, completion, until


class Given:
    pass


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


async def invoked(host, deps):
    return await host.agents.invoke("a", "Hi", deps=deps)


async def streamed(host, deps):
    async with host.agents.stream("a", "Hi", deps=deps) as run:
        return await run.result()


async def started(host, deps):
    return await (await host.agents.start("a", "Hi", deps=deps)).result()


@pytest.mark.parametrize("tool", ["look", "b"])
@pytest.mark.parametrize("run", [invoked, streamed, started])
async def test_a_completed_turn_frees_its_deps(server, run, tool):
    composition = {
        "services": {"session_storage": {"use": "memory"}},
        "providers": {"openai": {"base_url": server.url}},
        "agents": {"a": {"model": "openai/m", "tools": ["look", "b"]}, "b": {"model": "openai/m", "as_tool": True}},
    }

    async def look(input: str, tool: ToolContext) -> str:
        return "seen"

    async with Host.from_dict(composition) as host:
        host.tools.register(look)
        for _ in range(2):  # The first turn builds schemas, which leaves cycles of pydantic's own.
            asks = completion(tool_calls=[call(tool, '{"input": "Go"}')], finish="tool_calls")
            server.script(asks, *[completion("seen")] * (tool == "b"), completion("ok"))
            kept = weakref.ref(deps := Given())
            assert (await run(host, deps)).text == "ok"
        del deps
        await until(lambda: kept() is None)


async def test_an_idle_connection_keeps_nothing_of_the_caller_that_opened_it(server, ask):
    variable = ContextVar("caller")

    async def caller():
        variable.set(given := Given())
        await ask()
        return weakref.ref(given)

    server.script(completion("ok"))
    kept = await asyncio.create_task(caller())
    await until(lambda: kept() is None)
    assert server.open_connections
