"""The contract of the `tasks` service, which runs stored work by priority, time and dependencies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Any

from par_host import ALL_SCOPES, Agent, Host, ParError, Task, TaskChanged, ToolContext, Workflow, WorkflowStep, now_ms
from par_host.testing.agents.handovers import policy
from par_host.testing.agents.rig import (
    ANNOUNCED,
    CANCELLED,
    DRAINS,
    ENDS,
    SAME_RUN,
    TOLD,
    Rig,
    ServiceContract,
    Work,
    pass_time,
    promises,
    refused,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel

call = ScriptedModel.call

RUNS = "The promise of running (each kind of task gives its result, and its text is never a template)"
ONCE = "The promise of one task (an id names one task, which outlives the host and is seen in its scope alone)"
UP_FRONT = "The promise of checks (what cannot run is refused at the submit, and nothing is stored)"
ORDER = "The promise of order (a task starts only when its time has come and its dependencies allow)"
LIMITS = "The promise of limits (retries and the timeout are enforced)"
REPORTS = "The promise of reports (a task's end begins one turn of the conversation whose tool submitted it)"
ADD = Task(tool="add", args={"a": 1})


async def outcome(host: Host, task: Task) -> tuple[str, Any]:
    ended = await host.tasks.wait((await host.tasks.submit(task)).id)
    return ended.status, ended.error["code"] if ended.error else ended.output


async def _until_nothing_is_due(host: Host) -> None:
    while await host.sessions.due():
        await asyncio.sleep(0.005)


class TasksContract(ServiceContract):
    """`mount` is the `[services.tasks]` table. Have it look for work often, so that the suite is quick."""

    service = "tasks"

    @promises(RUNS)
    async def test_agent_tool_and_workflow_tasks_run(self, rig: Rig) -> None:
        async def echo(text: str) -> str:
            return text

        async with rig.host("Done.", tools=[echo]) as host:
            host.workflows.register(Workflow(name="w", steps=[WorkflowStep(tool="echo", args={"text": "<{{n}}>"})]))
            same(await outcome(host, Task(agent="a", prompt="Fill {{x}}")), ("completed", "Done."), "an agent's")
            same(rig.model.requests[0].messages[-1].text, "Fill {{x}}", "the prompt")
            same(await outcome(host, Task(tool="echo", args={"text": "{{x}}"})), ("completed", "{{x}}"), "a tool's")
            same(await outcome(host, Task(workflow="w", inputs={"n": 2})), ("completed", "<2>"), "a workflow's")

    @promises(RUNS)
    async def test_an_approval_task_waits_for_its_decision(self, rig: Rig) -> None:
        async with rig.host() as host:
            await host.tasks.submit(Task(approval="Ship {{it}}?", roles=("boss",), confirmation=True), id="t")
            waiting = await host.tasks.wait("t", until=["waiting_input"])
            asked = await host.approvals.get(waiting.approvals[0])
            same((asked.prompt, *asked.roles, asked.confirmation), ("Ship {{it}}?", "boss", True), "the question")
            same(list(await host.tasks.list(status="waiting_input")), [waiting], "those that wait")
            same(list(await host.tasks.list(status="suspended")), [], "those that are suspended")
            await host.approvals.decide(asked.id, approve=True, by="ana", roles=["boss"], resume=True)
            same((await host.tasks.wait("t")).output["by"], "ana", "the decider")

    @promises(ONCE)
    async def test_an_id_names_one_task_in_one_scope(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(tools=[work.add]) as host:
            stored = await host.tasks.submit(ADD, id="t", scope="ana", run_here=False)
            await outcome(host, Task(tool="add", args={"a": 2}))
            same(work.added, [(2, 0)], "the calls on a host that was to store one task and run another")
        async with rig.host(tools=[work.add]) as host:
            same(list(await host.tasks.list(scope="ana")), [stored], "the list after a restart")
            with refused("task_not_found", "Another scope's cancel"):
                await host.tasks.cancel("t")
            with refused("request_conflict", "Another task under the same id"):
                await host.tasks.submit(Task(tool="add", args={"a": 3}), id="t", scope="ana")
            await host.conversations.create("chat")
            with refused("request_conflict", "A task under a conversation's id"):
                await host.tasks.submit(ADD, id="chat")
            await asyncio.gather(*(host.tasks.submit(ADD, id="t", scope="ana") for _ in range(3)))
            ended = await host.tasks.wait("t", scope="ana")
            same(await host.tasks.submit(ADD, id="t", scope="ana"), ended, "a late repeat")
            same(work.added, [(2, 0), (1, 0)], "the calls")

    @promises(ONCE)
    async def test_two_scopes_share_ids_and_nothing_else(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(tools=[work.add, work.wait]) as host:
            for number, scope in enumerate(["ana", "ben"]):
                await host.tasks.submit(Task(tool="wait"), id="first", scope=scope)
                await host.tasks.submit(
                    Task(tool="add", args={"a": number}, depends_on=("first",)), id="t", scope=scope
                )
            await until(lambda: work.waits == 2)
            with refused("session_ambiguous", "A cancel in all scopes"):
                await host.tasks.cancel("first", scope=ALL_SCOPES)
            await host.tasks.cancel("first", scope="ana")
            work.opened.set()
            ended = [(await host.tasks.wait("t", scope=scope)).status == "completed" for scope in ("ana", "ben")]
            same((ended, work.added), ([False, True], [(1, 0)]), "which dependants completed, and the calls")
            listed = sorted((record.scope, record.id) for record in await host.tasks.list(scope=ALL_SCOPES))
            same(listed, [("ana", "first"), ("ana", "t"), ("ben", "first"), ("ben", "t")], "the list of all scopes")

    @promises(UP_FRONT)
    async def test_what_cannot_run_is_refused(self, rig: Rig) -> None:
        async with rig.host(tools=[Work().add]) as host:
            host.workflows.register(Workflow(name="w", steps=[WorkflowStep(tool="add", args={"a": "{{n}}"})]))
            await host.tasks.submit(ADD, id="foreign", scope="ana", run_here=False)
            for code, task in (
                ("unknown_agent", Task(agent="b", prompt="Hi")),
                ("unknown_tool", Task(tool="sub")),
                ("unknown_workflow", Task(workflow="x")),
                ("invalid_inputs", Task(workflow="w")),
                *(("invalid_dependency", Task(tool="add", depends_on=(id,))) for id in ("absent", "foreign", "t")),
            ):
                with refused(code, repr(task.model_dump(exclude_defaults=True))):
                    await host.tasks.submit(task, id="t")
            same(list(await host.tasks.list()), [], "the list")
            wrong: Any = "odd"
            for code, refusing in (
                ("invalid_input", host.tasks.submit(wrong)),
                ("invalid_input", host.tasks.submit(ADD, report_to=wrong)),
                ("unknown_status", host.tasks.list(status=wrong)),
                ("unknown_status", host.tasks.wait("foreign", until=[wrong], scope="ana")),
            ):
                with refused(code, "A wrong argument"):
                    await refusing

    @promises(ORDER)
    async def test_a_task_waits_for_its_time(self, rig: Rig) -> None:
        async with rig.host(tools=[Work().add]) as host:
            earliest = now_ms() + 80
            for id, when in (("delayed", {"delay": 0.08}), ("timed", {"start_at": earliest})):
                await host.tasks.submit(ADD.model_copy(update=when), id=id)
            for id in ("delayed", "timed"):
                assert ((await host.tasks.wait(id)).started_at or 0) >= earliest, f"the {id} task started too soon"

    @promises(ORDER)
    async def test_dependencies_in_three_modes(self, rig: Rig) -> None:
        work = Work()
        cases = {
            ("all_success", "good", "slow"): ("pending", "completed"),
            ("all_success", "bad", "slow"): ("cancelled", "cancelled"),
            ("any_success", "good", "slow"): ("completed", "completed"),
            ("any_success", "bad", "slow"): ("pending", "completed"),
            ("any_success", "bad"): ("cancelled", "cancelled"),
            ("all_complete", "bad", "slow"): ("pending", "completed"),
        }
        async with rig.host(tools=[work.add, work.wait]) as host:
            for id, task in (("good", ADD), ("bad", Task(tool="add")), ("slow", Task(tool="wait"))):
                await host.tasks.submit(task, id=id)
            for mode, *others in cases:
                needs = {"dependency_mode": mode, "depends_on": tuple(others)}
                await host.tasks.submit(ADD.model_copy(update=needs), id=" ".join((mode, *others)))
            same([(await host.tasks.wait(id)).status for id in ("good", "bad")], ["completed", "failed"], "the first")
            for case, (before, _) in cases.items():
                look = host.tasks.status if before == "pending" else host.tasks.wait
                same((await look(" ".join(case))).status, before, f"{case} while one runs")
            work.opened.set()
            for case, (_, after) in cases.items():
                ended = await host.tasks.wait(" ".join(case))
                code = "dependency_failed" if after == "cancelled" else None
                same((ended.status, ended.error and ended.error["code"]), (after, code), f"{case} in the end")
                assert not ended.error or (ended.error["category"] == after and ended.error["message"]), f"{ended}"

    @promises(LIMITS)
    async def test_retries_and_the_timeout(self, rig: Rig) -> None:
        tries, work = [], Work()

        async def flaky() -> int:
            tries.append(1)
            if len(tries) % 3:
                raise OSError("Down.")
            return len(tries)

        async with rig.host(tools=[work.wait]) as host:
            host.tools.register(flaky, idempotent=True)
            host.workflows.register(Workflow(name="w", steps=[WorkflowStep(tool="wait")]))
            same(await outcome(host, Task(tool="flaky", retries=2, retry_delay=0)), ("completed", 3), "with 2 retries")
            same((await outcome(host, Task(tool="flaky", retries=1, retry_delay=0)))[0], "failed", "with 1 retry")
            same(await outcome(host, Task(tool="wait", timeout=0.05, retries=2)), ("failed", "timeout"), "a slow tool")
            assert work.waits <= 1, "a tool that is not idempotent was repeated after its timeout"
            same(await outcome(host, Task(workflow="w", timeout=0.02)), ("failed", "timeout"), "a slow workflow")
            same(await outcome(host, Task(approval="Go?", timeout=0.05)), ("failed", "approval_expired"), "no decision")

    @promises(CANCELLED)
    async def test_cancel_ends_a_task_in_any_state(self, rig: Rig) -> None:
        work = Work()
        tasks = {
            "scheduled": Task(tool="add", delay=600),
            "running": Task(tool="wait"),
            "waiting_input": Task(approval="Go?"),
            "pending": Task(tool="add", depends_on=("scheduled",)),
        }
        async with rig.host(tools=[work.add, work.wait]) as host:
            for status, task in tasks.items():
                await host.tasks.submit(task, id=status)
            await host.tasks.wait("waiting_input", until=["waiting_input"])
            await until(lambda: work.waits)
            for status in reversed(tasks):
                same((await host.tasks.status(status)).status, status, "the status before")
                same([await host.tasks.cancel(status) for _ in range(2)], [True, False], f"two cancels when {status}")
                same((await host.tasks.status(status)).status, "cancelled", f"the status after {status}")
            same((work.cancelled, list(await host.approvals.list())), (True, []), "the tool's end, and the approvals")

    @promises(ANNOUNCED)
    async def test_each_transition_is_published(self, rig: Rig) -> None:
        seen: list[TaskChanged] = []
        async with rig.host(tools=[Work().add]) as host:
            host.events.subscribe(TaskChanged, seen.append, session_id="t", scope="ana")
            await host.tasks.submit(ADD, id="t", scope="ana")
            await host.tasks.wait("t", scope="ana")
        statuses = [None, "pending", "scheduled", "running", "completed"]
        same([(event.previous, event.status) for event in seen], list(pairwise(statuses)), "the events")

    @promises(SAME_RUN)
    async def test_an_agents_task_gets_the_agents_deps(self, rig: Rig) -> None:
        seen = []

        async def look(tool: ToolContext[str]) -> None:
            seen.append(tool.deps)

        async with rig.host(call("look"), "Done.", tools=[look]) as host:
            host.agents.register_deps("a", lambda run: f"the keys of {run.scope}")
            await host.tasks.submit(Task(agent="a", prompt="Look."), id="t", scope="acme")
            await host.tasks.wait("t", scope="acme")
        same(seen, ["the keys of acme"], "the deps of the tool")

    @promises(ENDS)
    async def test_a_task_that_kills_its_workers_fails(self, rig: Rig) -> None:
        @asynccontextmanager
        async def worker() -> AsyncIterator[Host]:
            async with rig.hasty(worker=True) as host:
                host.tools.register(rig.die, idempotent=True)
                yield host

        async with rig.host(tools=[rig.die]) as host:
            await host.tasks.submit(Task(tool="die"), id="t", run_here=False)
        same(await rig.deaths("t", worker), 6, "the workers that died")
        async with rig.host() as host:
            task = await host.tasks.status("t")
            same((task.status, task.error and task.error["code"]), ("failed", "run_crashed"), "the task")
            assert task.run_id
            assert (await host.workflows.status(task.run_id)).status in ("cancelled", "failed"), "its run goes on"

    @promises(DRAINS)
    async def test_a_task_outlasts_many_drains_with_its_granted_approval(self, rig: Rig) -> None:
        work = Work()
        for drains in range(8):
            pass_time(rig.stack, 10)
            async with rig.hasty("Done." if drains else [call("wait"), call("add", a=1)], worker=True) as host:
                host.tools.register(work.wait, idempotent=True)
                host.tools.register(work.add, approval=True)
                if drains == 0:
                    await host.tasks.submit(Task(agent="a", prompt="Go."), id="t")
                    await rig.approve(host)
                while work.waits <= drains:
                    same((await host.tasks.status("t")).status, "running", f"the task after {drains} drains")
                    await asyncio.sleep(0.002)
                if drains == 7:
                    work.opened.set()
                    same(((await host.tasks.wait("t")).status, work.added), ("completed", [(1, 0)]), "the end")
                elif drains:
                    await until(lambda: work.added)
                    await rig.listings(1)

    @promises(DRAINS)
    async def test_a_stopping_worker_leaves_its_backlog_alone(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(tools=[work.wait]) as host:
            await asyncio.gather(*[host.tasks.submit(Task(tool="wait"), run_here=False) for _ in range(40)])
        async with rig.hasty(worker=True) as host:
            host.tools.register(work.wait)
            await until(lambda: work.waits)
        async with rig.host() as host:
            left = len(await host.tasks.list(status="scheduled"))
        assert work.waits <= 40 - left < 40, f"{work.waits} tools began, and {left} of 40 tasks are still scheduled"

    @promises(TOLD)
    async def test_a_failed_submit_names_the_task_that_may_be_stored(self, rig: Rig) -> None:
        work = Work()
        async with rig.hasty(tools=[work.add], worker=True) as host:
            rig.store.failing_all = "after commit"
            [error] = await asyncio.gather(host.tasks.submit(ADD), return_exceptions=True)
            rig.store.failing_all = None
            assert isinstance(error, ParError), f"a submit that could not be stored gave {error!r}"
            await host.tasks.wait((await host.tasks.submit(ADD, id=error.details["task_id"])).id)
            same((len(await host.tasks.list()), work.added), (1, [(1, 0)]), "the tasks, and what ran")

    @promises(REPORTS)
    async def test_each_task_reports_once_how_it_ended(self, rig: Rig) -> None:
        ends = {"Forty-two.": {}, "It broke.": {}, "cancelled": {"delay": 600}, "withheld": {}}
        ids, work = list[str](), Work()

        async def tell(text: str) -> list[str]:
            await work.wait()
            if text == "It broke.":
                raise ParError(text)
            return [text.replace("withheld", "secret")]

        async def begin(tool: ToolContext[Any]) -> None:
            for text, when in ends.items():
                task = Task.model_validate({"tool": "tell", "args": {"text": text}, **when})
                ids.append((await host.tasks.submit(task, report_to=tool)).id)

        steps: Any = call("sub", input="Go."), call("begin"), "Begun.", "Begun.", *["Heard."] * 4
        guarded = {"input_guardrails": [lambda text: "secret" not in text]}
        async with rig.host(*steps, tools=[begin, tell, work.wait], agent=guarded) as host:
            host.agents.register(Agent(name="sub", model="mock/m", tools=["begin"], as_tool=True))
            same((await host.tools.call("begin")).code, "no_conversation", "a call outside a conversation")
            same(await outcome(host, Task(tool="begin")), ("failed", "no_conversation"), "a call by a task")
            await host.agents.invoke("a", "Go.", session_id="s", scope="ana")
            await host.tasks.cancel(ids[2], scope="ana")
            work.opened.set()
            await _until_nothing_is_due(host)
            said = [
                e.data["content"] for e in await host.sessions.read("s", scope="ana") if e.data.get("source") == "task"
            ]
        told = [[end in each for each in said if id in each] for id, end in zip(ids, ends, strict=True)]
        same(told, [[True]] * 4, f"whether each task's end is in {said}")
        rig.model.assert_done()

    @promises(REPORTS)
    async def test_a_report_brings_nothing_back_to_life(self, rig: Rig) -> None:
        for how in "deleted", "taken again", "rewound", "erased":
            work = Work()

            async def begin(tool: ToolContext[Any]) -> None:
                await host.tasks.submit(Task(tool="wait"), report_to=tool)

            async with rig.host(call("begin"), "Begun.", "Unwanted.", tools=[begin, work.wait]) as host:
                await host.agents.invoke("a", "Go.", session_id=how)
                if how == "rewound":
                    await host.conversations.rewind(how, (await host.conversations.messages(how)).items[0].id)
                else:
                    await (host.erase("default") if how == "erased" else host.sessions.delete(how))
                if how == "taken again":
                    await host.conversations.create(how, messages=[{"role": "user", "content": "Hi"}])
                work.opened.set()
                await _until_nothing_is_due(host)
                left = [id async for id in host.sessions.ids()]
            expected = 2, how in ("taken again", "rewound"), how != "erased"
            same((len(rig.model.requests), how in left, bool(left)), expected, f"{how}: model calls, it, any session")

    @promises(ORDER)
    async def test_a_dependency_may_be_deleted_once_it_has_ended(self, rig: Rig) -> None:
        async with rig.host(tools=[Work().add]) as host:
            await host.tasks.wait((await host.tasks.submit(ADD, id="old")).id)
            await host.tasks.submit(ADD, id="held", run_here=False)
            await host.tasks.submit(ADD.model_copy(update={"depends_on": ("old", "held")}), id="last")
            with refused("session_in_use", "The deletion of a task that another waits for"):
                await host.sessions.delete("held")
            await host.sessions.delete("old")
            await host.tasks.submit(ADD, id="held")
            same((last := await host.tasks.wait("last")).status, "completed", "the dependant")
            assert last.created_at <= (last.started_at or 0) <= (last.ended_at or 0) <= now_ms(), f"the times of {last}"
            same(len(await host.tasks.list(limit=1)), 1, "the length of a list with a limit")

    @promises(REPORTS)
    async def test_a_report_waits_for_a_host_that_can_make_it(self, rig: Rig) -> None:
        async def begin(tool: ToolContext[Any]) -> None:
            await host.tasks.submit(ADD.model_copy(update={"delay": 3 * 86_400}), id="t", report_to=tool)

        guarded = {"input_guardrails": [lambda text: True]}
        async with rig.host(call("begin"), "Begun.", tools=[begin, Work().add], agent=guarded) as host:
            await host.agents.invoke("a", "Go.", session_id="s", scope="ana")
            same([*await host.runs.check()], [], "the faults of a report that can be made")
        for agent, reports in ({}, 0), ({}, 0), ({}, 0), (guarded, 1):
            pass_time(rig.stack, 2 * 86_400)
            async with rig.hasty("Heard.", tools=[Work().add], agent=agent, worker=True) as host:
                await _until_nothing_is_due(host)
            same(len(rig.model.requests), reports, f"the reports by a host whose agent has {agent}")

    @promises(SAME_RUN)
    async def test_a_tool_that_was_cut_off_suspends_its_task(self, rig: Rig) -> None:
        async with rig.hasty() as host:
            host.tools.register((work := Work()).wait)
            await host.tasks.submit(Task(tool="wait"), id="t")
            await host.tasks.submit(Task(tool="wait", delay=600), id="later")
            await until(lambda: work.waits)
        async with rig.host() as host:
            faults = [(it.id, it.code) for it in await host.runs.check() if it.id == "later"]
            same(faults, [("later", "unknown_tool")], "what a host without the tool cannot run")
        async with rig.hasty(tools=[work.wait], worker=True) as host:
            task = await host.tasks.wait("t", until=["suspended"])
            await host.workflows.resolve(str(task.run_id), task.unresolved[0], "skip")
            same(((await host.tasks.wait("t")).status, work.waits), ("completed", 1), "the end, and the tool's runs")

    @promises(REPORTS)
    async def test_a_deleted_task_leaves_nothing_unfinished(self, rig: Rig) -> None:
        async def begin(tool: ToolContext[Any]) -> None:
            await host.tasks.submit(ADD.model_copy(update={"delay": 10**6}), id="t", report_to=tool)

        async with rig.hasty(call("begin"), "Begun.", tools=[begin, Work().add], worker=True) as host:
            await host.agents.invoke("a", "Go.", session_id="s")
            await host.sessions.delete("t")
            pass_time(rig.stack, 7 * 86_400)
            await _until_nothing_is_due(host)
            same({(await host.sessions.tip(id)).wake_at async for id in host.sessions.ids()}, {None}, "what will wake")

    @promises(REPORTS)
    async def test_a_report_is_cut_to_fit_and_needs_its_agent_and_options(self, rig: Rig) -> None:
        async def begin(tool: ToolContext[Any]) -> None:
            for _ in range(2):
                await host.tasks.submit(Task(tool="tell"), id="t", report_to=tool)

        async def tell() -> str:
            await work.wait()
            return "wordy! " * 20_000

        work = Work()
        steps: Any = [call("begin"), "Begun."] * 2
        async with rig.hasty(*steps, "Heard.", tools=[begin, tell], plugins=[policy]) as host:
            undo = host.agents.register(agent := Agent(name="b", model="mock/m", tools=["begin"]))
            await host.agents.invoke("b", "Go.", options={"policy": {"allow": lambda call: True}})
            same([*await host.tasks.list()], [], "the tasks of a turn whose option cannot be stored")
            await host.agents.invoke("b", "Go.", session_id="s")
            undo()
            same([it.code for it in await host.runs.check()], ["unknown_agent"], "the faults without the agent")
            host.agents.register(agent)
            work.opened.set()
            while not rig.model.requests[4:] or await host.sessions.due():
                await asyncio.sleep(0.005)
        said = rig.model.requests[-1].messages[-1].text
        found = 99_000 < len(said) < 101_000, "has completed" in said, said.count("wo"), "cut" in said[-30:]
        same(found, (True, True, said.count("wordy!"), True), "the report's length, status, words and end")

    @promises(DRAINS)
    async def test_a_wait_ends_when_its_task_is_deleted_or_its_host_stops(self, rig: Rig) -> None:
        async with rig.hasty(tools=[Work().add], worker=True) as host:
            for code in "task_not_found", "host_stopping":
                await host.tasks.submit(Task(tool="add", delay=600), id=code)
                await host.runs.wake(code, scope="default")
                waiting = asyncio.create_task(host.tasks.wait(code))
                await rig.listings()
                same((await host.tasks.status(code)).status, "scheduled", "a task that was woken too soon")
                await (host.close() if code == "host_stopping" else host.sessions.delete(code))
                with refused(code, "The wait"):
                    await waiting
