import pytest

from par_host import Agent, ParError
from support.agents import call, failing, logged, running, said

TO_B = call("transfer_to_b", task="Refund 7")


def team(a=None, **b):
    return {
        "a": {"model": "mock/m", "instructions": "Sort.", "tools": ["*"], "handoffs": ["b", "c"], **(a or {})},
        "b": {"model": "mock/other", "instructions": "Bill.", "description": "Knows invoices.", **b},
        "c": {"model": "mock/m"},
    }


async def test_without_context_the_target_sees_only_the_task_and_the_log_keeps_all():
    agents = team({"handoffs": [{"agent": "b", "context": False}]})
    async with running("Hi.", call("transfer_to_b"), TO_B, "Done.", agents=agents) as (host, model):
        await host.agents.invoke("a", "Private", session_id="s")
        assert (await host.agents.invoke("a", "Help", session_id="s")).agent == "b"
        assert (await logged(host, "s", "user/message"))[0].data["content"] == "Private"
    assert 'Give the "task"' in model.requests[2].messages[-1].text
    assert said(model.requests[3]) == [("user", "Refund 7")]


@pytest.mark.parametrize("parallel", [True, False])
async def test_siblings_finish_first_and_the_first_transfer_wins(parallel):
    async def look() -> str:
        return "seen"

    steps = [TO_B, call("look"), call("transfer_to_c")], "Done."
    async with running(*steps, tools=[look], agents=team({"parallel_tools": parallel})) as (host, model):
        assert (await host.agents.invoke("a", "Help")).agent == "b"
    moved, seen, refused = model.requests[1].messages[-3:]
    assert ("Transferred" in moved.text, seen.text, "Only one" in refused.text) == (True, "seen", True)


async def test_a_transfer_waits_for_a_siblings_approval():
    async def pay() -> str:
        return "paid"

    async with running([TO_B, call("pay")], "Done.", agents=team()) as (host, model):
        host.tools.register(pay, approval=True)
        waiting = await host.agents.invoke("a", "Help", session_id="s")
        await host.approvals.decide(waiting.approvals[0].id, approve=True, by="boss")
        assert (waiting.agent, (await host.agents.resume("s")).agent) == ("a", "b")
    assert said(model.requests[1])[-1] == ("tool", "paid")


async def test_an_unknown_target_is_a_fault_and_an_unlisted_one_an_error_result():
    async with running(call("transfer_to_a"), "Mine.", agents=team()) as (host, _):
        host.agents.register(Agent(name="lost", model="mock/m", handoffs=["absent"]))
        assert [fault.code for fault in await host.agents.check("lost")] == ["unknown_agent"]
        with failing("unknown_agent"):
            await host.agents.invoke("lost", "Help")
        assert (await host.agents.invoke("b", "Help", session_id="s")).agent == "b"
        assert (await logged(host, "s", "tool/result"))[0].data["is_error"]


async def test_a_circle_of_handoffs_ends_at_the_iteration_limit():
    agents = team({"max_iterations": 3}, handoffs=["a"], max_iterations=3)
    async with running(*[TO_B, call("transfer_to_a")] * 9, agents=agents) as (host, model):
        with failing("iteration_limit"):
            await host.agents.invoke("a", "Help")
    assert len(model.requests) == 3


@pytest.mark.parametrize("context", [True, False])
async def test_another_host_resumes_with_the_target(context):
    agents = team({"handoffs": [{"agent": "b", "context": context}]})
    async with running(TO_B, ParError("Down.", code="down"), agents=agents) as (host, before):
        with failing("down"):
            await host.agents.invoke("a", "Help", session_id="s")
    async with running("Done.", agents=agents) as (host, model):
        assert (await host.agents.resume("s")).agent == "b"
    assert (model.requests[0].instructions, said(model.requests[0])) == ("Bill.", said(before.requests[1]))
