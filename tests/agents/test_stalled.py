"""Runs that no worker can continue."""

import time

import pytest

from par_host import Host, ParError, Task, now_ms
from support import forked
from support.agents import call
from support.runs import POLL, Bank, events, quick
from support.serving import eventually

DAY = 86_400_000


@pytest.fixture
def after(empty_directory, monkeypatch):
    """Moves the clock, waits until a worker has dealt with the run, and gives its status."""
    monkeypatch.setattr(time, "time_ns", clock := forked.Clock())

    async def after(host, id, days):
        async def is_served():
            return not 0 < ((await host.sessions.tip(id)).wake_at or 0) <= now_ms()

        clock.set(now_ms() + days * DAY)
        await eventually(is_served)
        return (await host.sessions.tip(id)).status

    return after


async def test_a_turn_fails_after_thirty_days_of_tries_and_can_be_resumed(after, caplog):
    bank = Bank()
    async with quick(call("pay", amount=1)) as (host, _):
        bank.open_in(host)
        [asked] = (await host.agents.invoke("a", "go", session_id="s")).approvals
        await host.approvals.decide(asked.id, approve=True, by="ben", resume=True)
    async with quick("done", worker=True) as (host, _):
        for days in 0, 365, *[1] * 28:  # A year without a try counts as one day.
            assert await after(host, "s", days) == "waiting"
        assert await after(host, "s", 1) == "failed"
        error = (await events(host, "s", "turn/end"))[-1].data["error"]
        assert error["code"] == "run_stalled" and "'pay'" in error["message"]
        assert any(each.levelname == "ERROR" and "given up" in each.message for each in caplog.records)
        bank.open_in(host)
        assert (await host.agents.resume("s")).text == "done"
    assert bank.paid == []


async def test_a_task_that_never_began_is_cancelled(after):
    services = {"services": {"tasks": {"poll_interval": POLL}}}
    async with Host.from_dict(services) as host:
        Bank().open_in(host)
        id = (await host.tasks.submit(Task(tool="bump"), run_here=False)).id
    async with Host.from_dict({**services, "worker": True}) as host:
        for days in 0, *[1] * 29:
            assert await after(host, id, days) == "scheduled"
        assert await after(host, id, 1) == "cancelled"
        assert (await host.tasks.status(id)).error["code"] == "run_stalled"


async def test_a_workflow_run_fails(after):
    services = {"services": {"workflows": {"poll_interval": POLL}}}
    workflows = {"w": {"steps": [{"tool": "pay", "args": {"amount": 1}}]}}
    async with Host.from_dict({**services, "workflows": workflows}) as host:
        Bank().open_in(host)
        [asked] = (await host.workflows.run("w", {}, run_id="r")).approvals
        await host.approvals.decide(asked.id, approve=True, by="ben", resume=True)
    async with Host.from_dict({**services, "worker": True}) as host:
        for days in 0, *[1] * 29:
            assert await after(host, "r", days) == "waiting"
        assert await after(host, "r", 1) == "failed"
        assert (await host.workflows.status("r")).error["code"] == "run_stalled"


async def test_progress_begins_the_count_anew(after):
    class Jobs:
        gets_on = False

        async def advance(self, run):
            if run.args:
                return run.session.append("job/set", {}, status="waiting", wake_at=now_ms())
            if self.gets_on:
                run.progressed()
            raise ParError("Something is missing.")

        async def abandon(self, run, reason):
            run.session.append("job/dropped", {}, status="failed")

    async with Host.from_dict({"worker": True}) as host:
        host.runs.register("job", jobs := Jobs(), poll_interval=POLL)
        await host.runs.start("job", "j", scope="default", args=True)
        for day in range(33):
            jobs.gets_on = day == 3
            assert await after(host, "j", min(day, 1)) == "waiting"
        assert await after(host, "j", 1) == "failed"
