import asyncio
import contextlib
import sqlite3
from pathlib import Path

import pytest

from par_host import Host, RunContext
from par_host.testing import ScriptedModel


def host_with(model):
    composition = {"providers": {"mock": {}}, "agents": {"a": {"model": "mock/m", "tools": ["*"]}}}
    return Host.from_dict(composition, instances={"providers.mock": model})


async def test_the_call_is_on_disk_before_the_body_and_its_result_reaches_the_model():
    model = ScriptedModel(ScriptedModel.call("peek"), "Done.")
    async with host_with(model) as host:

        @host.tools.register
        async def peek():
            with contextlib.closing(sqlite3.connect(Path(".par/sessions.db"))) as database:
                return any("tool/call" in line for line in database.iterdump())

        await host.agents.invoke("a", "Go.")
    assert model.requests[1].messages[-1].text == "true"


async def test_a_result_too_large_to_log_says_that_the_tool_ran():
    model = ScriptedModel(ScriptedModel.call("flood"), "Done.")
    async with host_with(model) as host:
        host.tools.register(lambda: "x" * 2**25, name="flood")
        assert (await host.agents.invoke("a", "Go.")).text == "Done."
    told = model.requests[1].messages[-1].text
    assert "did run" in told and "too large" in told


async def test_a_call_that_began_earlier_is_never_reported_as_not_started(start):
    async def hold(call, call_next):
        await asyncio.Event().wait()

    host = await start(hold)
    session = await host.sessions.create()
    session.append("user/message", {"content": "Go."}, "append")
    calls = [{"id": "c1", "name": "calculator", "arguments": "{}"}]
    session.append("assistant/message", {"content": "", "tool_calls": calls}, "append")
    session.append("tool/call", {"call_id": "c1", "name": "calculator", "arguments": {}})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(host.tools.call("calculator", run=RunContext(session), call_id="c1"), 0.01)
    assert "outcome unknown" in session.surface.messages[-1].text
