"""What a caller gave to a turn leaves memory when the turn ends, with no garbage collection."""

import asyncio
import gc
import weakref
from contextvars import ContextVar

import pytest

from par_host import Host
from support.model_server import call, completion, until


class Given:
    pass


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


async def test_a_completed_turn_frees_its_deps(server):
    composition = {
        "services": {"session_storage": {"use": "memory"}},
        "providers": {"openai": {"base_url": server.url}},
        "agents": {"a": {"model": "openai/m", "tools": ["look"]}},
    }

    async def look() -> str:
        return "seen"

    async with Host.from_dict(composition) as host:
        host.tools.register(look)
        for _ in range(2):  # The first turn builds schemas, which leaves cycles of pydantic's own.
            server.script(completion(tool_calls=[call("look")], finish="tool_calls"), completion("ok"))
            kept = weakref.ref(deps := Given())
            assert (await host.agents.invoke("a", "Hi", deps=deps)).text == "ok"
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
