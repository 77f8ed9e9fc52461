"""Tasks that report to the conversation whose tool began them."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from par_host import File, Host, ParError, Task, ToolContext, now_ms
from par_host.testing import ScriptedModel
from support import forked
from support.cli import par
from support.serving import eventually

BEGIN, DAY = ScriptedModel.call("begin"), 86_400_000


@pytest.fixture
def clock(empty_directory, monkeypatch):
    monkeypatch.setattr(time, "time_ns", clock := forked.Clock())
    return clock


@asynccontextmanager
async def opened(*steps, tasks=({},), agent=None, overrides=None):
    """Each task waits for `host.go`, unless it has a delay."""
    model, agents = ScriptedModel(*steps), {"a": {"model": "mock/m", "tools": ["begin", "pay", "sub"], **(agent or {})}}
    agents["sub"] = {"model": "mock/m", "tools": ["begin"], "as_tool": True}
    tree = {"agents": agents, "services": {"tasks": {"poll_interval": 0.01}}}
    async with Host.from_dict(tree, overrides=overrides, instances={"providers.mock": model}) as host:
        host.go, host.model, host.ids = asyncio.Event(), model, []

        async def begin(tool: ToolContext) -> str:
            for keys in tasks:
                host.ids.append((await host.tasks.submit(Task(tool="work", **keys), report_to=tool)).id)
            return "Begun."

        async def work(text: str = "Forty-two.") -> str:
            await host.go.wait()
            if text == "fail":
                raise ParError("It broke.")
            return text

        host.tools.register(begin)
        host.tools.register(work)
        host.tools.register(lambda: "Paid.", name="pay", description="Pay.", approval=True)
        try:
            yield host
        finally:
            host.go.set()


async def notices(host, scope="default"):
    """Once every task has reported, and the turns have ended."""

    async def is_quiet():
        ids = [*[task.id for task in await host.tasks.list(scope=scope)], "s"]
        return not any([(await host.sessions.tip(id, scope=scope)).wake_at for id in ids])

    await eventually(is_quiet)
    return [e.data["content"] for e in await host.sessions.read("s", scope=scope) if e.data.get("source") == "task"]


async def test_days_and_a_restart_later_the_result_begins_a_turn_like_the_first(clock):
    seen, task = [], {"delay": 9 * 86_400, "args": {"text": "Mail ana@example.com"}}
    agent = {"instructions": "Serve {{who}}.", "input_guardrails": [lambda text, run: seen.append((text, run))]}
    given = {"variables": {"who": "Ana"}, "options": {"retry": False}, "settings": {"tool_choice": "required"}}
    async with opened(BEGIN, "Begun.", "Yes?", tasks=[task], agent=agent) as host:
        await host.agents.invoke("a", "Go", session_id="s", scope="u", deps="mine", model="mock/big", **given)
        await host.agents.invoke("a", "Well", session_id="s", scope="u", variables={"who": "Ben"})
        await host.agents.cancel("s", scope="u")
    clock.set(now_ms() + 10 * DAY)
    later = {"worker": True, "plugins.pii_mask": {}, "services.sessions.retention_days": 1}
    async with opened("Heard.", agent=agent, overrides=later) as host:
        host.agents.register_deps("a", lambda run: "made")
        await asyncio.sleep(0.05)
        host.go.set()
        (notice,) = await notices(host, "u")
        chat = await host.conversations.messages("s", scope="u")
    (request,), (text, run) = host.model.requests, seen[-1]
    assert "not from the user" in notice and "Mail" in notice and "ana@example.com" not in notice
    assert (text, run.scope, run.deps, run.options) == (notice, "u", "made", {"retry": False})
    assert (request.instructions, request.messages[-1].source) == ("Serve Ana.", "task")
    assert request.model.endswith("big") and request.settings["tool_choice"] == "auto"
    assert [message.text for message in chat.items] == ["Go", "Begun.", "Well", "Yes?", "Heard."]


async def test_each_task_of_a_sub_agents_call_reports_how_it_ended():
    tasks = [
        {},
        {"args": {"text": "fail"}},
        {"delay": 99},
        {"args": {"text": "secret"}},
        {"args": {"text": "x " * 60_000}},
    ]
    steps = ScriptedModel.call("sub", input="Go"), BEGIN, "Begun.", "Begun.", *["Heard."] * 5
    async with opened(*steps, tasks=tasks, agent={"input_guardrails": [lambda text: "secret" not in text]}) as host:
        await host.agents.invoke("a", "Go", session_id="s")
        await host.tasks.cancel(host.ids[2])
        host.go.set()
        said = await notices(host)
    ends = "Forty-two.", "It broke.", "was cancelled.]", "withheld (guardrail_tripped).]", "was cut.]"
    assert [[each.endswith(end) for each in said if id in each] for id, end in zip(host.ids, ends, strict=True)] == [
        [True]
    ] * 5
    host.model.assert_done()


async def test_a_report_waits_for_a_turn_that_runs_and_then_waits_and_logs_nothing_meanwhile():
    async def slow(request):
        host.go.set()
        await host.tasks.wait(host.ids[0])
        await asyncio.sleep(0.05)
        return ScriptedModel.call("pay")

    async with opened(BEGIN, slow, "Paid.", "Heard.") as host:
        result = await host.agents.invoke("a", "Go", session_id="s")
        before = await host.sessions.tip(host.ids[0])
        await asyncio.sleep(0.1)
        assert await host.sessions.tip(host.ids[0]) == before and before.wake_at
        await host.approvals.decide(result.approvals[0].id, approve=True, by="ana")
        assert (await host.agents.resume("s")).text == "Paid."
        assert len(await notices(host)) == 1
    host.model.assert_done()


@pytest.mark.parametrize("factory", [None, lambda run: 1 / 0])
async def test_a_report_that_no_host_can_make_is_dropped_a_week_after_the_first_try(clock, factory):
    async with opened(BEGIN, "Begun.", tasks=[{"delay": 99}]) as host:
        await host.agents.invoke("a", "Go", session_id="s", deps="mine")
        await host.tasks.cancel(id := host.ids[0])
    tries = []
    for days in 0, 6, 2:
        clock.set(now_ms() + days * DAY + 6000)
        async with opened(overrides={"worker": True}) as host:
            if factory:
                host.agents.register_deps("a", factory)

            async def has_tried():
                return not 0 < ((await host.sessions.tip(id)).wake_at or 0) <= now_ms()

            await eventually(has_tried)
            tries.append((await host.sessions.read(id))[-1].type)
            due = await host.sessions.due()
    assert tries == ["worker/postponed", "worker/postponed", "worker/done"] and not due


async def test_a_report_follows_a_turn_that_had_a_file():
    async with opened(BEGIN, "Begun.", "Heard.") as host:
        await host.agents.invoke("a", ["Go", File.from_bytes(b"Notes", "text/plain")], session_id="s")
        host.go.set()
        assert len(await notices(host)) == 1
    first, *_, last = host.model.requests
    assert last.messages[0] == first.messages[0] and last.messages[-1].source == "task"


async def test_a_call_outside_a_conversation_is_refused():
    async with opened() as host:
        assert (await host.tools.call("begin")).code == "no_conversation"
        assert (await host.tasks.wait((await host.tasks.submit(Task(tool="begin"))).id)).error[
            "code"
        ] == "no_conversation"
        with pytest.raises(ParError, match="cannot report"):
            await host.tasks.submit(Task(tool="work"), report_to="s")


@pytest.mark.real
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.release)])
async def test_a_kill_at_any_commit_gives_one_task_and_one_report(stride):
    with forked.forks() as fork:
        for step in itertools.count(0, stride):
            point = f"{('before', 'after')[step % 2]} commit {step // 2 + 1}"
            if (code := fork(forked.report, point, wait=True)) == 0:
                break
            assert code == -9
            async with asyncio.timeout(30), forked.reporting_host(point) as host:
                await forked.chat_until_quiet(host)
                (notice,), (task,) = await notices(host), await host.tasks.list()
                chat = await host.conversations.messages("s")
            assert task.id in notice and notice.endswith("Forty-two."), point
            assert [message.text for message in chat.items] == ["Go", "Begun.", "Heard."], point
    assert step > 20


@pytest.mark.real
def test_a_conversation_with_a_report_replays():
    Path("compose.toml").write_text('[providers.mock]\n[agents.a]\nmodel = "mock/echo"\n')

    async def talk():
        async with Host.from_file() as host:
            await host.agents.invoke("a", "Go", session_id="s")
            header = (await host.sessions.tip("s")).header
            for _ in range(2):
                assert await host.agents.notify(header, "News.", source="task", about=1, request_id="n")
                await (await host.agents.attach("s")).result()

    asyncio.run(talk())
    assert "No difference in 2 requests" in (outcome := par("replay", "s")).out, outcome
