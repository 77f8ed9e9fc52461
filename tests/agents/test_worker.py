"""Hosts with `worker = true`."""

import asyncio
import subprocess
import sys

import pytest

from par_host import ApprovalPolicy, ToolContext
from par_host.testing.contract import service_of
from par_host.toolkit import ScopedStorage
from support.agents import Gate, call, said
from support.runs import POLL, Bank, events, quick, reaches
from support.serving import eventually

DOOMED = """
import asyncio
from par_host import Host
from par_host.testing import ScriptedModel

async def hang():
    print("running", flush=True)
    await asyncio.sleep(60)

async def main():
    model = ScriptedModel([ScriptedModel.call("hang"), ScriptedModel.call("bump")])
    agent = {"model": "mock/m", "tools": ["*"], "parallel_tools": False}
    async with Host.from_dict({"agents": {"a": agent}}, instances={"providers.mock": model}) as host:
        host.tools.register(hang)
        host.tools.register(hang, name="bump")
        await (await host.agents.start("a", "go", session_id="s", scope="ana", deps=object())).result()

asyncio.run(main())
"""


@pytest.fixture
def bank():
    return Bank()


async def approved(bank, *session_ids, resume=True, **arguments):
    """Leaves each session waiting on a payment that has been approved. Gives the approvals' ids."""
    ids = []
    async with quick(*[call("pay", amount=n) for n in range(len(session_ids))]) as (host, _):
        bank.open_in(host)
        for session_id in session_ids:
            ids.append((await host.agents.invoke("a", "go", session_id=session_id, **arguments)).approvals[0].id)
            await host.approvals.decide(ids[-1], approve=True, by="ben", resume=resume)
    return ids


async def cut_off():
    """Leaves a detached run that outlasted its host's drain."""
    gate = Gate()
    async with quick(call("wait"), tools=[gate.wait], config={"drain_timeout": 0}) as (host, _):
        await host.agents.start("a", "go", session_id="s")
        await gate.entered.wait()


async def idle():
    await asyncio.sleep(10 * POLL)


async def test_an_approved_run_is_continued_with_rebuilt_deps(bank):
    [id], seen = await approved(bank, "s", deps="lost"), []

    async def pay(amount: int, tool: ToolContext) -> None:
        seen.append(tool.deps)

    async def deps(run):
        return f"for {run.session_id}"

    async with quick("done", worker=True, tools=[pay]) as (host, _):
        host.agents.register_deps("a", deps)
        await reaches(host, "s", "completed")
        await reaches(host, id, "completed")
    assert seen == ["for s"]


@pytest.mark.parametrize(
    ("resume", "host"),
    [(True, {}), (False, {"worker": True}), (True, {"worker": True, "config": {"poll_interval": 60}})],
    ids=["no worker", "not asked", "not yet"],
)
async def test_what_is_left_alone(bank, resume, host):
    await approved(bank, "s", resume=resume)
    async with quick("done", **host) as (host, model):
        bank.open_in(host)
        await idle()
    assert (bank.paid, model.requests) == ([], [])


async def test_a_run_whose_approval_expires_is_continued(bank):
    async with quick(call("pay", amount=5), "too late", worker=True) as (host, model):
        bank.open_in(host, ApprovalPolicy(expires_in=0.1))
        await host.agents.invoke("a", "go", session_id="s")
        await reaches(host, "s", "completed")
    assert bank.paid == []
    assert "expired" in said(model.requests[1])[2][1]


async def test_a_run_that_outlasts_the_drain_is_continued_elsewhere_under_its_followers_eyes():
    await cut_off()
    gate = Gate()
    async with quick() as (viewer, _):
        following = asyncio.create_task((await viewer.agents.attach("s")).result())
        await idle()
        assert not following.done()
        async with quick("done", worker=True, tools=[gate.wait]) as (_, model):
            assert (await following).text == "done"
    assert gate.runs == 0
    assert "outcome unknown" in said(model.requests[0])[2][1].lower()


@pytest.mark.real
@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_run_whose_process_was_killed_is_continued(bank, idempotent):
    again = []

    async def hang(tool: ToolContext) -> None:
        again.append(tool.deps)

    async with quick("done", worker=True, tools=[bank.bump], agent={"parallel_tools": False}) as (host, model):
        host.tools.register(hang, idempotent=idempotent)
        host.agents.register_deps("a", lambda run: run.scope)
        with subprocess.Popen([sys.executable, "-c", DOOMED], stdout=subprocess.PIPE) as process:
            try:
                assert await asyncio.to_thread(process.stdout.readline)
                await idle()
                assert (again, model.requests) == ([], [])
            finally:
                process.kill()
        await reaches(host, "s", "completed")
    assert (again, bank.bumps) == ((["ana"], 1) if idempotent else ([], 0))


@pytest.mark.parametrize("code", ["unknown_tool", "deps_required"])
async def test_what_it_cannot_run_is_postponed_once_and_stays_possible(bank, code):
    await approved(bank, "s", deps="lost" if code == "deps_required" else None)
    async with quick("done", worker=True) as (host, _):
        await eventually(lambda: events(host, "s", "worker/postponed"))
        await idle()
        assert [event.data["code"] for event in await events(host, "s", "worker/postponed")] == [code]
        assert (await host.sessions.tip("s")).wake_at
        bank.open_in(host)
        assert (await host.agents.resume("s", deps="given")).text == "done"
    assert bank.paid == [0]


async def test_a_cut_off_run_that_it_cannot_run_is_postponed_and_can_be_cancelled():
    await cut_off()
    async with quick(worker=True, agents={}) as (host, _):
        await eventually(lambda: events(host, "s", "worker/postponed"))
        await idle()
        assert [event.data["code"] for event in await events(host, "s", "worker/postponed")] == ["unknown_agent"]
        assert await host.agents.cancel("s")
        await reaches(host, "s", "cancelled")


async def test_a_run_that_fails_is_not_tried_again(bank):
    [id] = await approved(bank, "s")
    async with quick(worker=True, tools=[bank.pay]) as (host, model):
        await reaches(host, "s", "failed")
        await reaches(host, id, "completed")
        await idle()
    assert len(model.requests) == 1


async def test_two_workers_run_each_tool_once(bank):
    amounts = range(4)
    async with (
        quick([call("pay", amount=n) for n in amounts]) as (host, _),
        quick("done", worker=True, tools=[bank.pay], config={"worker_concurrency": 2}) as (_, one),
        quick("done", worker=True, tools=[bank.pay], config={"worker_concurrency": 2}) as (_, two),
    ):
        bank.open_in(host)
        ids = [approval.id for approval in (await host.agents.invoke("a", "go", session_id="s")).approvals]
        await asyncio.gather(*[host.approvals.decide(id, approve=True, by="ben", resume=True) for id in ids])
        for id in "s", *ids:
            await reaches(host, id, "completed")
    assert sorted(bank.paid) == [*amounts]
    assert len(one.requests + two.requests) == 1


async def test_a_cancelled_turn_is_never_revived(bank):
    [id] = await approved(bank, "waiting")
    await cut_off()
    async with quick() as (host, _):
        assert [await host.agents.cancel(name) for name in ("waiting", "s", "s")] == [True, True, False]
    async with quick(worker=True, tools=[bank.pay]) as (host, model):
        await reaches(host, id, "completed")
        await idle()
        for name in "waiting", "s":
            await reaches(host, name, "cancelled")
    assert (bank.paid, model.requests) == ([], [])


async def test_a_cancel_that_meets_the_drain_still_ends_the_turn():
    gate, cleaning = Gate(), asyncio.Event()

    async def wait() -> str:
        try:
            return await gate.wait()
        finally:
            cleaning.set()
            await idle()

    async with quick(call("wait"), tools=[wait], config={"drain_timeout": 0}) as (host, _):
        await host.agents.start("a", "go", session_id="s")
        await gate.entered.wait()
        cancelling = asyncio.create_task(host.agents.cancel("s"))
        await cleaning.wait()
    assert await cancelling
    async with quick() as (host, _):
        await reaches(host, "s", "cancelled")


@pytest.mark.parametrize("limit", [1, 2])
async def test_worker_concurrency_bounds_the_runs_at_once(bank, limit):
    await approved(bank, "x", "y", "z")
    gate = Gate()

    async def pay(amount: int) -> str:
        return await gate.wait()

    async with quick(*["done"] * 3, worker=True, tools=[pay], config={"worker_concurrency": limit}) as (host, _):
        async with asyncio.timeout(20):
            while gate.runs < limit:
                await asyncio.sleep(POLL)
        await idle()
        at_once = gate.runs
        gate.opened.set()
        for name in "xyz":
            await reaches(host, name, "completed")
    assert at_once == limit


async def test_an_expired_approval_is_not_held_against_the_host_that_is_resuming_its_run(bank, pass_time):
    async def slow_deps(run):
        pass_time(61)
        await idle()  # The approval has expired, and the worker claims it.

    async with quick(call("pay", amount=5), "too late") as (host, _), quick(worker=True):
        bank.open_in(host, ApprovalPolicy(expires_in=60))
        host.agents.register_deps("a", slow_deps)
        [approval] = (await host.agents.invoke("a", "go", session_id="s")).approvals
        async with asyncio.timeout(3):
            assert (await host.agents.resume("s")).text == "too late"
        await reaches(host, approval.id, "completed")


async def test_an_expired_approval_of_a_deleted_session_is_put_to_rest(bank, pass_time):
    async with quick(call("pay", amount=5), worker=True) as (host, _):
        bank.open_in(host, ApprovalPolicy(expires_in=60))
        [approval] = (await host.agents.invoke("a", "go", session_id="s")).approvals
        storage = service_of(host, "session_storage")  # The last release deleted a session without its children.
        await storage.delete(lease := await storage.acquire(ScopedStorage.key("s", "default"), 5))
        await storage.release(lease)
        pass_time(61)
        await reaches(host, approval.id, "waiting")
        assert (await host.approvals.get(approval.id)).status == "expired"


async def test_a_detached_child_is_continued_though_its_parent_has_ended():
    gate = Gate()

    def answer(request):
        if request.run.session_id == "child":
            return gate.wait()
        return "Begun." if request.messages[-1].role == "tool" else call("begin")

    async with quick(answer, answer, answer, config={"drain_timeout": 0}) as (host, _):

        @host.tools.register
        async def begin(tool: ToolContext) -> None:
            await host.agents.start("a", "go", session_id="child", parent=tool.run)

        await host.agents.invoke("a", "go")
        await gate.entered.wait()
    async with quick("done", worker=True) as (host, _):
        await reaches(host, "child", "completed")
