"""What `pii_mask` keeps from the logs of runs, tasks and jobs, and what it must leave there."""

import json
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest

from par_host import Host, ParError, Schedule, ScheduleService, Task, Workflow

MAIL, OTHER, X = "ana@example.com", "ben@example.com", "[REDACTED]"


def ask(prompt, agent="a"):
    return {"agent": agent, "prompt": prompt}


def flow(*steps):
    return Workflow(name="flow", steps=steps)


@asynccontextmanager
async def opened(**mask):
    options = {"a": {}, "bare": {"pii_mask": False}, "strict": {"pii_mask": {"patterns": [r"K-\d+"]}}}
    tree = {
        "providers": {"mock": {}},
        "agents": {name: {"model": "mock/echo", "options": own} for name, own in options.items()},
        "workflows": {"greet": {"steps": [ask("Hi {{who}}")]}},
        "plugins": {"pii_mask": mask, "schedules": {}},
    }
    async with Host.from_dict(tree) as host:
        yield host


async def stored(host):
    return json.dumps([event.data async for id in host.sessions.ids() for event in await host.sessions.read(id)])


@pytest.fixture(autouse=True)
def _own_store(empty_directory):
    pass


@pytest.mark.parametrize(
    ("step", "inputs", "output"),
    [
        (ask("Hi {{to}}"), {"to": MAIL, "unused": MAIL}, f"Hi {X}"),
        (ask("{{to}}", "strict"), {"to": f"K-77 {MAIL}"}, f"{X} {X}"),
        ({"map": "{{all}}", "each": ask("{{item.to}}")}, {"all": [{"to": MAIL}, {"to": "Al"}]}, [X, "Al"]),
        ({"workflow": "greet", "inputs": {"who": "dear {{to}}"}}, {"to": MAIL}, f"Hi dear {X}"),
        ({"when": "it.sum == '2.5'", "then": ask("{{it.to}}")}, {"it": {"sum": Decimal("2.50"), "to": MAIL}}, X),
        (ask("Order {{n}} of {{to}}"), {"n": "4155550132", "to": MAIL}, f"Order 4155550132 of {X}"),
    ],
)
async def test_what_only_a_model_would_read_is_never_stored(step, inputs, output):
    async with opened() as host:
        assert (await host.workflows.run(flow(step), inputs)).output == output
        assert MAIL not in (logs := await stored(host))
        assert "K-77" not in logs


@pytest.mark.parametrize(
    ("step", "output"),
    [
        ({"when": "to matches 'example'", "then": ask("yes")}, "yes"),
        ({"loop": [ask("{{round}}")], "until": "to contains '@'", "max_rounds": 3}, "1"),
        ({"map": "{{all}}", "each": {"when": "item contains '@'", "then": ask("yes")}}, ["yes"]),
        ({"workflow": "plain", "inputs": {"who": "{{to}}"}}, MAIL),
        ({"tool": "send", "args": {"to": "{{to}}"}}, "sent"),
        ({"tool": "send", "args": {}, "on_failure": [ask("{{to}}", "bare")]}, MAIL),
    ],
)
async def test_what_a_step_needs_as_given_outlasts_a_restart(step, output):
    def prepare(host):
        @host.tools.register
        def send(to: str) -> str:
            return "sent" if to == MAIL else "lost"

        @host.hooks.add(priority=-1000)
        async def wrap_tool_call(call, call_next):
            call.run.options = {"pii_mask": {"kinds": []}}
            return await call_next(call)

        host.workflows.register(Workflow(name="plain", steps=[ask("{{who}}", "bare")]))

    async with opened() as host:
        prepare(host)
        steps = flow(ask("{{to}} {{cc}}"), {"approval": "Go on?"}, step)
        run = await host.workflows.run(steps, {"to": MAIL, "all": [MAIL], "cc": OTHER})
    async with opened() as host:
        prepare(host)
        await host.approvals.decide(run.approvals[0].id, approve=True, by="me")
        assert (await host.workflows.resume(run.run_id)).output == output
        assert OTHER not in await stored(host)


async def test_a_person_is_asked_about_the_real_value_and_the_prompt_made_from_it_is_masked():
    async with opened() as host:
        run = await host.workflows.run(flow(ask("Hi {{to}}"), {"approval": "Write to {{to}}?"}), {"to": MAIL})
        assert f"Write to {MAIL}?" in repr(run.approvals[0])
        assert f"Hi {MAIL}" not in await stored(host)


async def test_a_repeat_is_told_from_a_conflict_whatever_has_become_of_the_mask():
    for replacement in X, "***":
        async with opened(replacement=replacement) as host:
            assert (await host.workflows.run("greet", {"who": MAIL}, run_id="r")).output == f"Hi {X}"
            task = await host.tasks.submit(Task(agent="a", prompt=MAIL), id="t")
            assert (await host.tasks.wait("t")).output == task.task.prompt == X
            with pytest.raises(ParError, match="other inputs"):
                await host.workflows.run("greet", {"who": OTHER}, run_id="r")
            with pytest.raises(ParError, match="another task"):
                await host.tasks.submit(Task(agent="a", prompt=OTHER), id="t")
            assert MAIL not in await stored(host)


@pytest.mark.parametrize(("agent", "kept"), [("a", f"K-77 {X}"), ("strict", f"{X} {X}"), ("bare", f"K-77 {MAIL}")])
async def test_a_task_and_a_job_are_stored_as_their_agent_would_be_asked(agent, kept):
    async with opened() as host:
        await host.get(ScheduleService).set("job", Schedule(cron="0 9 * * *", agent=agent, input=f"K-77 {MAIL}"))
        task = await host.tasks.submit(Task(agent=agent, prompt=f"K-77 {MAIL}"))
        [job] = await host.get(ScheduleService).list()
        assert job.schedule.input == (await host.tasks.wait(task.id)).output == kept
        assert (MAIL in await stored(host)) == (agent == "bare")


async def test_a_prompt_of_which_nothing_is_left_is_refused():
    async with opened(replacement="") as host:
        with pytest.raises(ParError, match="Nothing is left"):
            await host.tasks.submit(Task(agent="a", prompt=MAIL))
        with pytest.raises(ParError, match="Nothing is left"):
            await host.workflows.run(flow(ask("{{to}}"), {"approval": "{{to}}"}), {"to": MAIL}, run_id="r")
        assert [step.status for step in await host.workflows.steps("r")] == ["failed"]
        assert await host.tasks.list() == []


async def test_no_stored_digest_gives_a_masked_value_away_and_a_reused_id_still_shows():
    async def begin(host, who):
        yield host.agents.invoke("a", f"Mail {who}", session_id="s", request_id="r")
        yield host.workflows.run("greet", {"who": who}, run_id="w")
        yield host.tasks.submit(Task(agent="a", prompt=f"Mail {who}"), id="t", run_here=False)

    async with opened() as host:
        for _ in range(2):
            async for work in begin(host, MAIL):
                await work
        async for work in begin(host, OTHER):
            with pytest.raises(ParError) as caught:
                await work
            assert caught.value.code == "request_conflict"
        firsts = [(await host.sessions.read(id))[0].data for id in "swt"]
        assert [len(data["digest"]) for data in firsts] == [4] * 3
        assert [event.type for event in await host.sessions.read("s")].count("turn/start") == 1


async def test_a_pattern_that_matches_the_replacement_masks_once():
    async with opened(patterns=[r"\b[A-Z0-9]{8}\b"]) as host:
        run = await host.workflows.run("greet", {"who": "AB12CD34, REDACTED"})
    assert run.output == f"Hi {X}, {X}"
