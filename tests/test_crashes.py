"""The `par_crashes` fixture, used as an application's tests use it."""

import asyncio
import itertools
import shlex
import signal
import subprocess
import sys

import pytest

from par_host import Host, Task, ToolContext

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.real

COMPOSE = """
[providers.mock]
[agents.clerk]
model = "mock/m"
tools = ["*"]
[agents.payer]
model = "mock/m"
description = "Pays."
tools = ["refund"]
as_tool = true
[workflows.one]
steps = [{ tool = "refund", args = { order = "1" } }]
[workflows.both]
steps = [{ parallel = [{ tool = "refund", args = { order = "1" } }, { agent = "payer", prompt = "Pay 2" }] }]
"""
RAN = "after `refund` ran and before its result was stored"


@pytest.fixture(autouse=True)
def compose(tmp_path, request, monkeypatch):
    (file := tmp_path / "compose.toml").write_text(COMPOSE)
    getini = request.config.getini
    monkeypatch.setattr(request.config, "getini", lambda name: [file] if name == "par_compose" else getini(name))
    return file


class Shop:
    """Pays once for each call, and so is idempotent."""

    def __init__(self, *orders, **settings):
        self.paid, self.orders, self.settings = {}, list(orders), settings

    def refund(self, order: str, tool: ToolContext) -> str:
        self.paid[tool.call_id] = order
        return "Refunded."

    def setup(self, host):
        host.tools.register(self.refund, idempotent=True, **self.settings)

    def check(self, host):
        assert sorted(self.paid.values()) == self.orders

    def crash(self, par_crashes, scenario, **keywords):
        return par_crashes(scenario, self.check, setup=self.setup, reset=self.paid.clear, **keywords)


async def ask(host):
    result = await host.agents.invoke("clerk", "Refund", session_id="s", request_id="r")
    for approval in result.approvals:
        await host.approvals.decide(approval.id, approve=True, by="mia")
        result = await host.agents.resume("s")
    assert result.text == "Done."


def test_parallel_calls_are_repeatable(par_crashes, par_model):
    par_model.script([par_model.call("refund", order=order) for order in "12"], "Done.")
    points = Shop("1", "2").crash(par_crashes, ask)
    assert {RAN, f"{RAN} (time 2)", "before the model of `clerk` was asked (time 2)"} <= set(points)


@pytest.mark.release
def test_a_sub_agent_that_waits_for_an_approval(par_crashes, par_model):
    par_model.script(par_model.call("payer", input="Pay"), par_model.call("refund", order="7"), "Paid.", "Done.")
    assert RAN in Shop("7", approval=True).crash(par_crashes, ask)


@pytest.mark.release
def test_a_task_whose_workflow_has_parallel_steps(par_crashes, par_model):
    async def scenario(host):
        await host.tasks.submit(Task(workflow="both"), id="t")
        assert (await host.tasks.wait("t")).status == "completed"

    par_model.script(par_model.call("refund", order="2"), "Paid.")
    assert RAN in Shop("1", "2").crash(par_crashes, scenario)


@pytest.mark.release
def test_the_same_prompt_gets_each_of_its_answers_from_a_script_made_on_the_way(par_crashes, par_model):
    async def scenario(host):
        for text in "one", "two":
            par_model.script(text)
            assert (await host.agents.invoke("clerk", "Hi", request_id=text)).text == text

    par_crashes(scenario, lambda host: None)


@pytest.mark.release
def test_the_script_goes_on_after_an_unknown_outcome(par_crashes, par_model):
    shop, counts = Shop(), set()
    par_model.script(par_model.call("refund", order="7"), "Done.")
    par_crashes(
        ask,
        lambda host: counts.add(len(shop.paid)),
        setup=lambda host: host.tools.register(shop.refund),
        reset=shop.paid.clear,
    )
    assert counts == {0, 1}


def test_a_write_that_nobody_waited_for_is_lost(par_crashes):
    sent = []

    async def scenario(host):
        async with host.sessions.exclusive("s", create=True) as session:
            if not session.seq:
                session.append("mail/sending", {})
                await asyncio.sleep(0)  # in place of a flush
                sent.append("mail")

    with pytest.raises(AssertionError, match=r"(?s)killed before .* was stored.*`check` returned False"):
        par_crashes(scenario, lambda host: sent == ["mail"], reset=sent.clear)


def test_a_dead_host_cleans_nothing_up(par_crashes, par_model):
    seen = []

    async def scenario(host):
        try:
            await ask(host)
        finally:
            seen.append(host)

    par_model.script("Done.")
    assert par_crashes(scenario, lambda host: seen == [host], reset=seen.clear)


def test_a_scenario_that_is_not_repeatable(par_crashes):
    runs = itertools.count(1)

    async def scenario(host):
        for number in range(next(runs)):
            await host.workflows.run("one", run_id=f"w{number}")

    with pytest.raises(AssertionError, match="not repeatable: only some runs reach"):
        par_crashes(scenario, lambda host: None, setup=Shop().setup)


def test_a_scenario_with_no_point(par_crashes):
    with pytest.raises(AssertionError, match="no point"):
        Shop().crash(par_crashes, lambda host: None)


def test_a_recovery_that_never_ends(par_crashes, par_model):
    par_model.script("Done.")
    with pytest.raises(AssertionError, match=r"(?s)when killed.*did not end in 2 s: the scenario had not returned"):
        Shop().crash(par_crashes, ask, recover=lambda host: asyncio.Event().wait(), timeout=2)


WRONG = """
def test_it(par_crashes, par_model):
    paid = []
    async def refund(order: str):
        paid.append(order)
    def check(host):
        print("checked")
        assert paid == ["7"]
    par_model.script(par_model.call("refund", order="7"), "Done.")
    par_crashes(
        lambda host: host.agents.invoke("clerk", "Refund", request_id="r"), check, reset=paid.clear,
        setup=lambda host: host.tools.register(refund, idempotent=True),
    )
"""


def test_a_failure_names_its_point_and_the_command_for_it_alone(pytester):
    pytester.makefile(".toml", compose=COMPOSE)
    pytester.makepyfile(test_wrong=WRONG)
    output = pytester.runpytest_subprocess().stdout.str()
    assert f"fails when killed {RAN}, and recovered by a worker" in output
    command = output.rpartition("To run only this point: pytest ")[2].splitlines()[0]
    alone = pytester.runpytest_subprocess(*shlex.split(command))
    assert f"fails when killed {RAN}" in alone.stdout.str() and alone.outlines.count("checked") == 3


KILLED = """
import asyncio, os, signal
from par_host import Host
from par_host.testing import ScriptedModel

async def refund(order: str):
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    model = ScriptedModel(ScriptedModel.call("refund", order="7"))
    async with Host.from_file("compose.toml", instances={"providers.mock": model}) as host:
        host.tools.register(refund, idempotent=True)
        await host.agents.invoke("clerk", "Refund", session_id="s", request_id="r")

asyncio.run(main())
"""


async def test_a_kill_leaves_what_sigkill_leaves(compose, request, par_model, monkeypatch):
    async def left(host):
        async with host.sessions.exclusive("s", wait=0) as session:  # The lease is free.
            return session.status, [event.type for event in await host.sessions.read("s")]

    assert subprocess.run([sys.executable, "-c", KILLED], cwd=compose.parent).returncode == -signal.SIGKILL
    async with Host.from_file(compose) as host:
        real = await left(host)
    shop, found = Shop("7"), []

    async def setup(host):
        shop.setup(host)
        if shop.paid:
            found.append(await left(host))

    monkeypatch.setattr(request.config.option, "par_crash", RAN)
    par_model.script(par_model.call("refund", order="7"), "Done.")
    request.getfixturevalue("par_crashes")(ask, shop.check, setup=setup, reset=shop.paid.clear)
    assert found == [real, real] and "tool/call" in real[1] and "tool/result" not in real[1]


def test_a_check_that_would_never_run_does_not_pass(par_crashes):
    def generator(host):
        yield

    async def scenario(host):
        await host.tools.call("refund", {"order": "7"})

    with pytest.raises(TypeError, match="must be functions"):
        par_crashes(scenario, None)
    with pytest.raises(AssertionError, match="take `yield` out of `check`"):
        par_crashes(scenario, generator, setup=lambda host: host.tools.register(Shop().refund))
