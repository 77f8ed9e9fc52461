"""A cancel or a wait that meets a failing store, a sub-agent or a fork."""

import pytest

from par_host import ParError
from par_host.testing.agents.rig import Rig
from support.agents import Gate, call, failing
from support.runs import Bank, quick, reaches

TEAM = {"a": {"model": "mock/m", "tools": ["b"]}, "b": {"model": "mock/m", "tools": ["pay"], "as_tool": True}}
ASK, PAY = call("b", input="Pay"), call("pay", amount=5)


@pytest.fixture
async def rig():
    rig = Rig("agents", {"use": "react"})
    async with rig.stack:
        yield rig


async def test_a_cancel_fails_until_its_end_is_stored(rig):
    gate = Gate()
    async with rig.host(call("wait"), tools=[gate.wait]) as host:
        await host.agents.start("a", "Go", session_id="s")
        await gate.entered.wait()
        rig.store.failing_all = "before commit"
        with failing("storage_failure"):
            await host.agents.cancel("s")
        rig.store.failing_all = None
        await reaches(host, "s", "cancelled")


async def test_a_turn_whose_wait_cannot_be_stored_fails(rig):
    async with rig.host(PAY) as host:
        Bank().open_in(host)
        append = rig.store.append

        async def fail_once_at_the_wait(lease, batch):
            if any('"turn/wait"' in record for record in batch.records):
                rig.store.append = append
                raise OSError("No space left on device")
            return await append(lease, batch)

        rig.store.append = fail_once_at_the_wait
        with failing("storage_failure"):
            await host.agents.invoke("a", "Go", session_id="s")
        await reaches(host, "s", "failed")
        assert not await host.approvals.list()


async def test_a_cancel_as_a_sub_agents_call_resumes_ends_the_child():
    gate = Gate()
    async with quick(ASK, PAY, agents=TEAM) as (host, model):
        Bank().open_in(host)
        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="ana")

        @host.hooks.add
        async def wrap_tool_call(call, call_next):
            await gate.wait()

        await host.agents.start_resume("s")
        await gate.entered.wait()
        assert await host.agents.cancel("s")
        assert (await host.sessions.tip(model.requests[1].run.session.id)).status == "cancelled"


async def test_the_parent_of_a_cancelled_child_goes_on():
    async with quick(ASK, PAY, "It was called off.", agents=TEAM, worker=True) as (host, model):
        Bank().open_in(host)
        await host.agents.invoke("a", "Go", session_id="s")
        assert await host.agents.cancel(model.requests[1].run.session.id)
        await reaches(host, "s", "completed")
        assert [request.run.agent for request in model.requests] == ["a", "b", "a"]
        assert model.requests[-1].messages[-1].is_error


@pytest.mark.parametrize("twin", ["fork", "salvage"])
async def test_a_failure_in_a_copy_leaves_the_approval_of_its_source(twin):
    async with quick(PAY, ParError("Down.", code="down")) as (host, _):
        Bank().open_in(host)
        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        copy = await getattr(host.sessions, twin)("s")
        with failing("down"):
            await host.agents.invoke("a", "And now?", session_id=copy.id, on_busy="interrupt")
        assert (await host.approvals.get(approval.id)).status == "pending"
