"""Steps that the embedded engine cuts off, at a shutdown or a timeout, and what it says of them."""

import asyncio
from contextlib import suppress

import pytest

from par_host import ParError, RunContext
from par_host.testing.agents.rig import until
from par_host.testing.workflows.rig import Rig, echo, flow, hold, states, use
from support.agents import call


@pytest.fixture
async def rig():
    rig = Rig({"use": "embedded", "drain_timeout": 0, "poll_interval": 0.01}, {"use": "memory"}, False, 0)
    async with asyncio.timeout(10), rig.stack:
        yield rig


async def cut_off(rig, workflow, *script):
    async with rig.host(*script) as host:
        await host.workflows.start(workflow, run_id="r")
        await until(lambda: rig.tools.held)
    rig.tools.opened.set()


async def test_an_idempotent_tool_is_repeated(rig):
    await cut_off(rig, flow(use("hold_again", 1)))
    async with rig.host() as host:
        assert (await host.workflows.resume("r")).output == 1


async def test_a_result_with_changed_arguments_is_a_value_when_read_back_after_a_crash(rig):
    async with rig.host() as host:
        [approval] = (await host.workflows.run(flow(use("pay", [500])), run_id="r")).approvals
        await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"value": [400]})
        # This logs the tool's result and not the step's end, as a crash between the two would.
        async with host.sessions.exclusive((await host.sessions.tip(approval.id)).header.parent) as step:
            await host.tools.call("pay", {"value": [500]}, run=RunContext(step), call_id=f"call_{step.id}")
    async with rig.host() as host:
        assert ((await host.workflows.resume("r")).output, rig.tools.ran) == ([400], [[400]])


async def test_an_agent_continues_its_turn(rig):
    await cut_off(rig, flow({"agent": "a", "prompt": "Go"}), call("hold", value=1))
    async with rig.host("done") as host:
        assert ((await host.workflows.resume("r")).output, rig.tools.ran) == ("done", [1])


@pytest.mark.real
async def test_an_agent_that_timed_out_continues_its_turn_when_tried_again(rig):
    async with rig.host(call("hold", value=1), "done") as host:
        run = await host.workflows.run(
            flow({"agent": "a", "prompt": "Go", "timeout": 1.5, "retries": 1, "retry_delay": 0})
        )
    assert (run.output, rig.tools.ran) == ("done", [1])


async def test_a_run_that_is_cancelled_between_two_steps_shows_none_as_running(rig):
    async with rig.host() as host:
        await host.workflows.start(flow({"steps": [echo(1), hold(2), echo(3)]}), run_id="r")
        await until(lambda: rig.tools.held)
    async with rig.host() as host:
        await host.workflows.resume("r")
        await host.workflows.resolve("r", "0.1", "skip")
        await host.workflows.cancel("r")
        assert await states(host, "r") == {"0": "cancelled", "0.0": "completed", "0.1": "completed"}


async def test_an_approval_that_can_no_longer_matter_is_withdrawn_at_once(rig):
    each = {
        "when": "index == 1",
        "then": use("after", "b", {"other": 2}),
        "otherwise": [echo("{{index}}"), {"approval": "{{item}}"}],
    }
    async with rig.host() as host:
        run = await host.workflows.run(flow({"map": ["a", "b", "c"], "each": each, "reduce": "first_success"}))
        assert [each.prompt for each in await host.approvals.list()] == [each.prompt for each in run.approvals] == ["a"]


@pytest.mark.real
async def test_a_cancel_that_is_cut_off_at_any_write_is_finished_or_has_no_effect(rig):
    for writes in range(50):
        async with rig.host(mortal=True) as host:
            await host.workflows.run(flow({"approval": "Go?"}, echo(writes)), run_id=(id := f"r{writes}"))
            rig.store.writes_left = writes
            with suppress(ParError):
                await host.workflows.cancel(id)
        async with asyncio.timeout(20), rig.host(worker=True) as host:
            while (await host.sessions.tip(id)).wake_at:
                await asyncio.sleep(0.005)
            expected = ("waiting", 1) if not writes else ("cancelled", 0)
            assert ((await host.workflows.status(id)).status, len(await host.approvals.list())) == expected
            await host.workflows.cancel(id)
        if not rig.store.has_crashed:
            break
    assert 2 < writes < 49 and not rig.tools.ran


async def test_a_step_fails_if_its_waiting_turn_is_cancelled(rig):
    async with asyncio.timeout(20), rig.host(call("pay", value=1), worker=True) as host:
        await host.workflows.run(flow({"agent": "a", "prompt": "Go"}), run_id="r")
        assert await host.agents.cancel(rig.model.requests[0].run.session.id)
        while (run := await host.workflows.status("r")).status in ("waiting", "running"):
            await asyncio.sleep(0.005)
        assert (run.status, len(rig.model.requests), await host.approvals.list()) == ("failed", 1, [])
