"""`par check --stored` and `host.runs.check()`."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from par_host import Agent, Host, ParError, Schedule, Task, ToolContext, Workflow, WorkflowStep, now_ms
from par_host.testing import ScriptedModel
from support.cli import par
from support.teller import TELLER, ledger

pytestmark = pytest.mark.usefixtures("empty_directory")
call = ScriptedModel.call
CLERK = Agent(name="clerk", model="mock/m", tools=["pay"])
FLOW = Workflow(name="flow", steps=[WorkflowStep(id="ask", approval="Go?"), WorkflowStep(id="settle", tool="pay")])


@asynccontextmanager
async def application(*definitions, script=(), pay=True, store="sqlite", instances=None, agents=None, **tree):
    tree["services"] = {"session_storage": {"use": store}, "agents": agents or {}}
    model = ScriptedModel(*script)
    async with Host.from_dict(tree, instances={"providers.mock": model, **(instances or {})}) as host:
        if pay:
            host.tools.register(lambda: "paid", name="pay", description="Pay.", approval=True)
        for each in definitions:
            (host.agents if isinstance(each, Agent) else host.workflows).register(each)
        yield host


async def found(host, **arguments):
    return [(fault.scope, fault.id, fault.code) for fault in await host.runs.check(**arguments)]


def changed(agent, **fields):
    return agent.model_copy(update=fields)


@pytest.mark.real
async def test_a_waiting_turn_is_refused_by_a_resume_for_the_reason_that_is_reported():
    guarded = changed(CLERK, output_guardrails=[lambda text: True])
    async with application(guarded, script=[call("pay"), call("pay"), "Done."]) as host:
        for scope in "ana", "ben":
            await host.agents.invoke("clerk", "Pay.", session_id="s1", scope=scope)
        await host.agents.invoke("clerk", "Hi.", session_id="ended")
        assert await found(host) == []
    for definitions, pay, code, name in [
        ((), True, "unknown_agent", "clerk"),
        ((changed(guarded, tools=[]),), False, "unknown_tool", "pay"),
        ((CLERK,), True, "unknown_guardrail", "output_guardrails"),
        ((changed(guarded, instructions="For {{shop}}."),), True, "unknown_variable", "shop"),
    ]:
        async with application(*definitions, pay=pay) as host:
            assert await found(host) == [("ana", "s1", code), ("ben", "s1", code)]
            [fault] = await host.runs.check(scope="ben")
            assert name in fault.message
            assert (fault.kind, fault.status, fault.warning) == ("conversation", "waiting", False)
            with pytest.raises(ParError) as refusal:
                await host.agents.resume("s1", scope="ben")
            assert refusal.value.code == code


async def test_the_provider_is_that_of_the_calls_own_model():
    async with application(CLERK, instances={"providers.other": ScriptedModel(call("pay"))}) as host:
        await host.agents.invoke("clerk", "Pay.", session_id="s1", model="other/m")
    async with application(CLERK) as host:
        assert await found(host) == [("default", "s1", "unknown_provider")]


async def test_what_need_not_stop_a_turn_is_a_warning():
    async with application(CLERK, script=[call("pay")]) as host:
        await host.agents.invoke("clerk", "Pay.", deps=object())
    async with application(changed(CLERK, tools=[])) as host:
        faults = await host.runs.check()
        assert [(fault.code, fault.warning) for fault in faults] == [
            ("tool_not_allowed", True),
            ("deps_required", True),
        ]
        host.agents.register_deps("clerk", lambda run: pytest.fail("No factory is called."))
        assert [fault.code for fault in await host.runs.check()] == ["tool_not_allowed"]


async def test_a_clients_tool_and_an_answered_call_need_nothing_of_the_host():
    agent = changed(CLERK, tools=["look"], allow_client_tools=True)
    async with application(agent, script=[[call("look"), call("pick")]]) as host:
        host.tools.register(lambda: "seen", name="look", description="Look.")
        result = await host.agents.invoke("clerk", "Go.", client_tools=[{"name": "pick", "description": "Pick."}])
        assert result.status == "waiting"
    async with application(changed(agent, tools=[]), pay=False) as host:
        assert await found(host) == []


async def test_a_sub_agents_turn_is_reported_with_the_turn_that_waits_for_it():
    boss, helper = Agent(name="boss", model="mock/m", tools=["clerk"]), changed(CLERK, as_tool=True)
    async with application(helper, boss, script=[call("clerk", input="Pay."), call("pay")]) as host:
        await host.agents.invoke("boss", "Go.", session_id="a")
        assert await found(host) == []
    async with application(changed(helper, tools=[]), boss, pay=False) as host:
        outer, inner = await host.runs.check()
    assert (outer.id, outer.code, inner.code) == ("a", "unknown_tool", "unknown_tool")
    assert inner.id in outer.message


async def test_workflow_runs_tasks_and_schedules():
    plugins, later = {"schedules": {}}, {"start_at": now_ms() + 86_400_000}
    async with application(CLERK, FLOW, plugins=plugins) as host:
        await host.workflows.run("flow", run_id="run", scope="ana")
        await host.tasks.submit(Task(workflow="flow"), id="begun", scope="ana", run_here=True)
        while (begun := await host.tasks.status("begun", scope="ana")).status != "waiting_input":
            await asyncio.sleep(0.01)
        for id, work in (
            ("t1", {"agent": "clerk", "prompt": "Hi"}),
            ("t2", {"tool": "pay"}),
            ("t3", {"workflow": "flow"}),
        ):
            await host.tasks.submit(Task(**work, **later), id=id, scope="ben")
        await host.get("schedules").set("job", Schedule(cron="0 0 1 1 *", agent="clerk", input="Hi"), scope="cy")
        await host.get("schedules").set("job", Schedule(cron="0 0 1 1 *", workflow="flow"), scope="cy")
        assert await found(host) == []
    async with application(pay=False, plugins=plugins) as host:
        assert await found(host) == [
            ("ana", "begun", "unknown_tool"),
            ("ana", "run", "unknown_tool"),
            ("ana", begun.run_id, "unknown_tool"),
            ("ben", "t1", "unknown_agent"),
            ("ben", "t2", "unknown_tool"),
            ("ben", "t3", "unknown_workflow"),
            ("cy", "plugin:schedules:job:0", "unknown_workflow"),
        ]
    async with application() as host:
        assert await found(host, scope="ana") == []  # A run keeps its definition.
        assert {code for *_, code in await found(host, scope="cy")} == {"unknown_run_kind"}


class Jobs:
    async def advance(self, run):
        run.session.append("job/set", {}, status="waiting")

    async def abandon(self, run, reason): ...

    async def check(self, tip):
        return {"fine": [], "lacking": [ParError("No printer.", code="unknown_printer")]}[tip.header.id]


async def test_a_plugins_own_runs_and_a_check_that_fails():
    async with application(store="memory") as host:
        undo = host.runs.register("job", Jobs())
        for id in "broken", "fine", "lacking":
            await host.runs.start("job", id, scope="ana")
        async with host.sessions.exclusive("data", create=True, kind="notes") as session:
            session.append("notes/set", {}, status="kept")
        broken, lacking = await host.runs.check()
        assert (broken.id, lacking.id, lacking.code) == ("broken", "lacking", "unknown_printer")
        assert "KeyError" in broken.message
        undo()
        assert await found(host) == [("ana", id, "unknown_run_kind") for id in ("broken", "fine", "lacking")]


async def test_damage_hides_no_other_run_and_a_held_run_is_checked_too():
    async with application(CLERK, script=[call("pay")] * 3, store="jsonl") as host:
        for id in "event", "header", "whole":
            await host.agents.invoke("clerk", "Pay up.", session_id=id)
    for id, old in ("event", b"Pay up."), ("header", b'"scope"'):
        [file] = Path(".par").rglob(f"{id}-*.jsonl")
        file.write_bytes(file.read_bytes().replace(old, old.upper(), 1))
    async with application(store="jsonl") as live, live.sessions.exclusive("whole"), application(store="jsonl") as host:
        assert {fault.id: fault.code for fault in await host.runs.check()} == {
            "event": "session_corrupt",
            "header": "session_corrupt",
            "whole": "unknown_agent",
        }


@pytest.mark.real
def test_the_command_reports_and_changes_nothing():
    Path("compose.toml").write_text(f'worker = true\n{TELLER}\n[services.session_storage]\nuse = "jsonl"\n')
    [approval] = par("run", "pay:5", "--session", "s1", "--scope", "ana", "--json").json["approvals"]
    assert par("approvals", "approve", approval["id"], "--resume").code == 0
    before = {file: file.read_bytes() for file in Path(".par").rglob("*.jsonl")}
    fine = par("check", "--stored", "--json")
    assert (fine.code, fine.json["stored"]) == (0, [])

    Path("compose.toml").write_text(Path("compose.toml").read_text().replace("agents.assistant", "agents.other"))
    shown = par("check", "--stored")
    assert shown.code == 2
    assert (
        "conversation 's1' in the scope 'ana' (waiting)\n  unknown_agent: There is no agent named 'assistant'"
        in shown.out
    )
    report = par("check", "--stored", "--json").json
    assert report["error"]["code"] == "runs_blocked"
    assert [(each["id"], each["scope"], each["code"]) for each in report["stored"]] == [("s1", "ana", "unknown_agent")]

    both = par("check", "--stored", "--json", "--set", "agents.other.model=gone/m").json
    assert both["error"]["faults"]
    assert both["stored"] == report["stored"]
    assert par("check", "--stored", "--json", "--set", "plugins.gone.use=gone").json["stored"] is None
    assert before
    assert {file: file.read_bytes() for file in Path(".par").rglob("*.jsonl")} == before
    assert ledger() == []


async def test_a_drained_sub_agent_and_a_report_that_is_owed():
    boss, helper = Agent(name="boss", model="mock/m", tools=["clerk", "defer"]), changed(CLERK, as_tool=True)
    thinking = asyncio.Event()

    async def think(request):
        thinking.set()
        await asyncio.Event().wait()

    async def defer(tool: ToolContext) -> str:
        """Pay tomorrow."""
        return (await host.tasks.submit(Task(tool="pay", start_at=now_ms() + 86_400_000), id="t", report_to=tool)).id

    script = [call("defer"), "Later.", call("clerk", input="Pay."), think]
    async with application(helper, boss, script=script, agents={"drain_timeout": 0}) as host:
        host.tools.register(defer)
        await host.agents.invoke("boss", "Defer.", session_id="a", scope="owed")
        await host.tasks.submit(Task(tool="pay", depends_on=["t"]), scope="owed")
        await host.agents.start("boss", "Go.", session_id="a", scope="drained")
        await thinking.wait()
        assert await found(host) == []
    async with application() as host:
        assert [(fault.scope, fault.kind, fault.status, fault.code) for fault in await host.runs.check()] == [
            ("drained", "conversation", "running", "unknown_agent"),
            ("drained", "conversation", "running", "unknown_agent"),
            ("drained", "conversation", "interrupted", "unknown_agent"),
            ("owed", "task_report", "pending", "unknown_agent"),
        ]


@pytest.mark.parametrize(("kind", "code"), [("report", 0), ("schedule", 2)])
def test_a_missing_handler_is_only_a_warning_for_a_kind_that_a_plugin_may_claim(kind, code):
    async def queue():
        async with Host.from_dict({}) as host, host.sessions.exclusive("s", create=True, kind=kind) as session:
            session.append("report/queued", {}, status="queued", wake_at=1)

    Path("compose.toml").write_text("")
    asyncio.run(queue())
    ran = par("check", "--stored", "--json")
    assert ran.code == code
    assert [(each["code"], each["warning"]) for each in ran.json["stored"]] == [("unknown_run_kind", not code)]
