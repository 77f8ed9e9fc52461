"""Turns that wait for a decision."""

import asyncio
from dataclasses import replace

import pytest

from par_host import ApprovalPolicy, ParError, ToolContext, plugin
from support.agents import Gate, call, failing, logged, running, said
from support.runs import Bank


@pytest.fixture
def bank():
    return Bank()


async def pause(host, bank, approval=True, **arguments):
    bank.open_in(host, approval)
    result = await host.agents.invoke("a", "go", session_id="s", **arguments)
    assert result.status == "waiting"
    return [approval.id for approval in result.approvals]


async def test_a_sibling_that_finished_is_not_run_again_after_a_restart(bank):
    async with running([call("bump"), call("pay", amount=5)]) as (host, _):
        [id] = await pause(host, bank)
    assert (bank.bumps, bank.paid) == (1, [])
    async with running("done") as (host, model):
        bank.open_in(host)
        await host.approvals.decide(id, approve=True, by="ben")
        assert bank.paid == []
        assert [(await host.agents.resume("s")).text for _ in range(2)] == ["done", "done"]
    assert (bank.bumps, bank.paid) == (1, [5])
    assert said(model.requests[0])[2:] == [("tool", "bumped"), ("tool", "paid 5")]


async def test_calls_that_share_a_provider_id_are_decided_apart(bank):
    calls = [replace(call("pay", amount=amount), id="same", provider_id="same") for amount in (5, 500)]
    async with running(calls, "done") as (host, model):
        small, large = await pause(host, bank)
        await host.approvals.decide(large, approve=False, by="ben", reason="too much")
        await host.approvals.decide(small, approve=True, by="ben")
        await host.agents.resume("s")
    assert bank.paid == [5]
    assert "too much" in said(model.requests[1])[3][1]


async def test_a_turn_waits_until_both_are_decided_and_repeats_change_nothing(bank):
    async with running([call("pay", amount=1), call("pay", amount=2)], "done") as (host, model):
        first, second = await pause(host, bank)

        async def approve(id):
            await host.approvals.decide(id, approve=True, by="ben")
            return await host.agents.resume("s")

        for result in await asyncio.gather(approve(first), approve(first)):
            assert (result.status, [approval.id for approval in result.approvals]) == ("waiting", [second])
        assert [result.text for result in await asyncio.gather(approve(second), approve(second))] == ["done"] * 2
        model.assert_done()
    assert bank.paid == [1, 2]


async def test_changed_arguments_are_checked_and_run(bank):
    async with running(call("pay", amount=500), "done") as (host, _):
        [id] = await pause(host, bank)
        with failing("invalid_arguments"):
            await host.approvals.decide(id, approve=True, by="ben", arguments={"amount": "many"})
        await host.approvals.decide(id, approve=True, by="ben", arguments={"amount": 3})
        assert (await host.agents.resume("s")).text == "done"
    assert bank.paid == [3]


async def test_the_model_hears_of_an_expiry(bank, pass_time):
    async with running(call("pay", amount=5), "done") as (host, model):
        [id] = await pause(host, bank, ApprovalPolicy(expires_in=60))
        pass_time(61)
        with failing("approval_expired"):
            await host.approvals.decide(id, approve=True, by="ben")
        await host.agents.resume("s")
    assert bank.paid == []
    assert "expired" in said(model.requests[1])[2][1]


async def test_a_waiting_turn_takes_no_new_input_and_only_a_decision_moves_it(bank):
    async with running(call("pay", amount=5), "done") as (host, model):
        [id] = await pause(host, bank, request_id="r")
        for begin in host.agents.invoke, host.agents.start:
            with failing("session_waiting"):
                await begin("a", "more", session_id="s")
        for result in (
            await host.agents.resume("s"),
            await host.agents.invoke("a", "go", session_id="s", request_id="r"),
            await (await host.agents.attach("s")).result(),
        ):
            assert (result.status, [approval.id for approval in result.approvals]) == ("waiting", [id])
        assert (len(model.requests), len(await host.approvals.list()), bank.paid) == (1, 1, [])
        await host.approvals.decide(id, approve=True, by="ben")
        assert (await host.agents.invoke("a", "go", session_id="s", request_id="r")).text == "done"
        assert len(await logged(host, "s", "user/message")) == 1
    assert bank.paid == [5]


async def test_cancel_abandons_a_waiting_turn_and_withdraws_its_approvals(bank):
    async with running([call("pay", amount=1), call("pay", amount=2)], "next") as (host, _), running() as (other, _):
        first, second = await pause(host, bank)
        await host.approvals.decide(first, approve=True, by="ben")
        assert [await other.agents.cancel("s") for _ in range(2)] == [True, False]
        assert (await host.approvals.get(second)).status == "withdrawn"
        assert (await host.agents.invoke("a", "more", session_id="s")).text == "next"
    assert bank.paid == []


async def test_a_failure_in_an_imported_copy_spares_the_approval_of_its_source(bank):
    async with running(call("pay", amount=5), ParError("Down.", code="down")) as (host, _):
        [id] = await pause(host, bank)
        await host.sessions.import_(host.sessions.export("s"), id="copy")
        with failing("down"):
            await host.agents.resume("copy")
        assert (await host.approvals.get(id)).status == "pending"
        assert await host.agents.cancel("s")
        assert (await host.approvals.get(id)).status == "withdrawn"


async def test_a_host_that_lacks_the_tool_does_not_use_the_approval_up(bank):
    async with running(call("pay", amount=5), "done") as (host, _), running() as (other, _):
        [id] = await pause(host, bank)
        await host.approvals.decide(id, approve=True, by="ben")
        with failing("unknown_tool"):
            await other.agents.resume("s")
        assert (await host.agents.resume("s")).text == "done"
    assert bank.paid == [5]


async def test_the_options_and_variables_of_the_call_hold_after_the_resume(bank):
    def shout(ctx):
        @ctx.hooks.add
        async def prepare_step(step):
            step.instructions = step.instructions.upper()

    tables = {"plugins": {"shout": {"use": plugin(shout)}}, "agent": {"instructions": "Serve {{user}}."}}
    async with running(call("pay", amount=5), **tables) as (host, _):
        [id] = await pause(host, bank, options={"shout": False}, variables={"user": "Ana"})
    async with running("done", "loud", **tables) as (host, model):
        bank.open_in(host)
        await host.approvals.decide(id, approve=True, by="ben")
        await host.agents.resume("s")
        await host.agents.invoke("a", "go", variables={"user": "Ana"})
    assert [request.instructions for request in model.requests] == ["Serve Ana.", "SERVE ANA."]


async def test_a_resume_brings_its_own_deps_and_stays_in_its_scope():
    async def whose(tool: ToolContext) -> str:
        return f"{tool.deps} {tool.scope}"

    async with running(call("whose"), "done") as (host, model):
        host.tools.register(whose, approval=True)
        result = await host.agents.invoke("a", "go", session_id="s", scope="ana", deps="old")
        await host.approvals.decide(result.approvals[0].id, approve=True, by="ben", scope="ana")
        with failing("session_not_found"):
            await host.agents.resume("s", scope="bob")
        await host.agents.resume("s", scope="ana", deps="new")
    assert said(model.requests[1])[2] == ("tool", "new ana")


async def test_input_sent_just_before_the_wait_reaches_the_model_after_it(bank):
    gate = Gate()
    async with running([call("wait"), call("pay", amount=5)], "done", tools=[gate.wait]) as (host, model):
        bank.open_in(host)
        run = await host.agents.start("a", "go", session_id="s")
        await gate.entered.wait()
        run.steer("hurry")
        gate.opened.set()
        [approval] = (await run.result()).approvals
        await host.approvals.decide(approval.id, approve=True, by="ben")
        await host.agents.resume("s")
    assert said(model.requests[1])[2:] == [("tool", "through"), ("tool", "paid 5"), ("user", "hurry")]
