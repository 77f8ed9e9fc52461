"""A run that waits for many approvals: what a decision costs, and that what a host remembers never misleads it."""

import asyncio
from collections import Counter

import pytest

from par_host import Host
from par_host.testing.contract import service_of
from par_host.testing.workflows.rig import Rig, echo, flow, use

ASK = {"approval": "{{item}}"}
SHAPES = {
    "map": lambda count: {"map": list(range(count)), "each": [echo(0), ASK, use("pay", "{{item}}")]},
    "parallel": lambda count: {"parallel": [{"approval": "?", "timeout": 3600}] * count},
    "nested": lambda count: {"map": [0, 1], "each": {"map": list(range(count // 2)), "each": ASK}},
}


class CountingStore:
    def __init__(self, real):
        self.real, self.counts = real, Counter()

    def __getattr__(self, name):
        return getattr(self.real, name)

    async def stat(self, *given):
        self.counts["stats"] += 1
        return await self.real.stat(*given)

    async def acquire(self, *given):
        self.counts["leases"] += 1
        return await self.real.acquire(*given)

    async def read(self, *given):
        self.counts["records"] += len(records := await self.real.read(*given))
        return records


@pytest.fixture
async def rig():
    rig = Rig({"use": "embedded"}, {"use": "memory"}, False, 0)
    async with asyncio.timeout(20), rig.stack:
        yield rig


async def approve(host, approval):
    await host.approvals.decide(approval.id, approve=True, by="ana")
    return await host.workflows.resume("r")


async def cost_of_a_decision(step, earlier):
    async with Host.from_dict({"services": {"session_storage": {"use": "memory"}}}) as owner:
        store = CountingStore(service_of(owner, "session_storage"))
        async with Host.from_dict({}, instances={"session_storage": store}) as host:
            for name in "echo", "pay":
                host.tools.register(lambda value: value, name=name, approval=name == "pay")
            run = await host.workflows.run(flow(step), run_id="r")
            for _ in range(earlier):
                run = await approve(host, run.approvals[-1])
            seq = (await host.sessions.tip("r")).seq
            store.counts.clear()
            await approve(host, run.approvals[0])
            counts = dict(store.counts)
            return counts | {"logged": sum(len(str(event.data)) for event in await host.sessions.read("r", seq))}


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_decision_costs_the_same_however_many_items_wait_or_have_ended(shape):
    few, many = await cost_of_a_decision(SHAPES[shape](6), 2), await cost_of_a_decision(SHAPES[shape](80), 30)
    assert all(many[what] <= 1.2 * few[what] for what in many), (few, many)


async def test_an_item_expires_though_nobody_has_touched_it(rig, pass_time):
    brief = {"approval": "brief", "timeout": 60, "on_failure": {"approval": "instead"}}
    async with rig.host() as host:
        await host.workflows.run(flow({"parallel": [{"approval": "a"}, brief, {"approval": "b"}]}), run_id="r")
        pass_time(61)
        assert [each.prompt for each in (await host.workflows.resume("r")).approvals] == ["a", "instead", "b"]


async def test_a_handler_hears_of_the_items_that_none_has_heard_of(rig):
    heard = []
    async with rig.host() as host:
        await host.workflows.run(flow({"map": ["a", "b"], "each": ASK}), run_id="r")
        host.approvals.add_handler(lambda approval: heard.append(approval.prompt))
        for _ in range(2):
            await host.workflows.resume("r")
    assert sorted(heard) == ["a", "b"]


async def test_a_run_that_takes_a_deleted_ones_id_inherits_nothing(rig):
    async with rig.host() as host:
        for items in ["a", "b", "c"], ["x", "y", "z"]:
            run = await host.workflows.run(flow({"map": items, "each": ASK}), run_id="r")
            assert [each.prompt for each in (await approve(host, run.approvals[1])).approvals] == items[::2]
            await host.sessions.delete("r")
            await asyncio.sleep(0.002)


async def test_an_approvals_service_need_not_say_what_is_idle(rig, monkeypatch):
    async with rig.host() as host:
        monkeypatch.delattr(host.approvals.__class__, "idle")
        run = await host.workflows.run(flow({"map": [1, 2, 3], "each": [ASK, echo("{{item}}")]}), run_id="r")
        while run.approvals:
            run = await approve(host, run.approvals[-1])
    assert (run.output, rig.tools.ran) == ([1, 2, 3], [3, 2, 1])
