"""Definitions, and the runs that are made of them."""

import asyncio
import time
from typing import Any
from unittest.mock import patch

from par_host import ALL_SCOPES, Event, RunContext
from par_host.testing.agents.rig import ANNOUNCED, REGISTRY, cancel, promises, refused, same, until
from par_host.testing.scripted import ScriptedModel
from par_host.testing.workflows.rig import Rig, WorkflowTests, boom, echo, failure, flow, hold, reaches
from par_host.testing.workflows.waits import decide

CHECKED = "The promise of checks (what is bound to fail is refused before any step runs)"
RUNS = "The promise of runs (an id names one run, which keeps its definition and needs no caller)"
SCOPES = "The promise of scopes (a run and its steps are their tenant's alone)"
SHOWN = "The promise of reports (`status`, `steps` and `runs` tell what has happened, and change nothing)"
REMOVED = "The promise of removal (a run goes with all its steps, and by retention only once it has ended)"


class RunTests(WorkflowTests):
    @promises(REGISTRY)
    async def test_a_workflow_is_served_until_its_undo(self, rig: Rig) -> None:
        async with rig.host() as host:
            undo = host.workflows.register(workflow := flow(echo(1)))
            same((host.workflows.get("w"), [*host.workflows.list()]), (workflow, [workflow]), "what is registered")
            with refused("duplicate_workflow", "a second of that name"):
                host.workflows.register(flow(echo(2)))
            same((await host.workflows.run("w")).output, 1, "the output")
            undo()
            with refused("unknown_workflow", "a run after the undo"):
                await host.workflows.run("w")

    @promises(CHECKED)
    async def test_what_is_unknown_or_missing_is_refused_up_front(self, rig: Rig) -> None:
        async with rig.host() as host:
            for step in {"tool": "absent"}, {"agent": "absent", "prompt": "go"}, {"workflow": "absent"}:
                workflow = flow(echo(1), {**step, "id": "culprit"})
                faults = await host.workflows.check(workflow)
                same(["culprit" in str(fault) for fault in faults], [True], f"whether the fault of {step} has its path")
                await failure(host.workflows.run(workflow))
            await failure(host.workflows.run(flow(echo(1), echo("{{absent}}"))))
            same((rig.tools.ran, [*await host.workflows.runs()]), ([], []), "what ran, and the runs")

    @promises(RUNS)
    async def test_a_run_keeps_its_definition(self, rig: Rig) -> None:
        old = flow({"approval": "?"}, {"workflow": "inner"}), flow(echo("old"), name="inner")
        async with rig.host(workflows=old) as host:
            await decide(host, await host.workflows.run("w", run_id="r"))
        async with rig.host(workflows=[flow(echo("new")), flow(echo("new"), name="inner")]) as host:
            same((await host.workflows.run("w", run_id="r")).output, "old", "the output")

    @promises(RUNS)
    async def test_a_repeated_id_joins_or_reports_the_run(self, rig: Rig) -> None:
        async with rig.host(workflows=[flow(hold("{{n}}"))]) as host:
            calls = asyncio.gather(*[host.workflows.run("w", {"n": 1}, run_id="r") for _ in range(2)])
            await until(lambda: rig.tools.held, calls)
            same((await host.workflows.start("w", {"n": 1}, run_id="r")).run_id, "r", "the id of a repeated start")
            rig.tools.opened.set()
            runs = [*await calls, await host.workflows.run("w", {"n": 1}, run_id="r")]
            same(([run.output for run in runs], rig.tools.ran), ([1, 1, 1], [1]), "the outputs and what ran")
            with refused("request_conflict", "other inputs under that id"):
                await host.workflows.run("w", {"n": 2}, run_id="r")

    @promises(RUNS)
    async def test_a_run_outlives_its_caller(self, rig: Rig) -> None:
        async with rig.host() as host:
            call = asyncio.create_task(host.workflows.run(flow(hold(1), echo(2)), run_id="r"))
            await until(lambda: rig.tools.held, call)
            await cancel(call)
            rig.tools.opened.set()
            same((await reaches(host, "r", "completed", "cancelled", "failed")).output, 2, "the output")

    @promises(SCOPES)
    async def test_no_other_scope_reaches_a_run(self, rig: Rig) -> None:
        async with rig.host() as host:
            service = host.workflows
            run = await service.run(flow({"approval": "?"}), run_id="r", scope="ana")
            for method in service.status, service.steps, service.resume, service.cancel:
                with refused("run_not_found", f"`{method.__name__}` in another scope"):
                    await method("r", scope="ben")
            with refused("run_not_found", "`resolve` in another scope"):
                await service.resolve("r", "0", "skip", scope="ben")
            same([[*await service.runs(scope=each)] for each in ("ben", "ana")], [[], [run]], "the runs")
            same(await service.status("r", scope=ALL_SCOPES), run, "the run, from all scopes")
            same([each.scope for each in run.approvals], ["ana"], "the approval's scope")

    @promises(SCOPES)
    async def test_two_scopes_share_ids_and_nothing_else(self, rig: Rig) -> None:
        """The runs begin in the same millisecond, so that every id that is derived from theirs is shared too."""
        scopes, workflow = ("ana", "ben", "cy"), flow(hold("{{who}}"), {"approval": "?"}, echo("{{who}}"))
        async with rig.host() as host:
            service, now = host.workflows, time.time_ns()
            with patch("time.time_ns", lambda: now):
                for scope in scopes:
                    await service.start(workflow, {"who": scope}, run_id="r", scope=scope)
            await until(lambda: len(rig.tools.held) == 3)
            with refused("session_ambiguous", "a cancel in all scopes"):
                await service.cancel("r", scope=ALL_SCOPES)
            await service.cancel("r", scope="cy")
            await until(lambda: rig.tools.stopped)
            rig.tools.opened.set()
            [hers], [his] = [(await service.resume("r", scope=scope)).approvals for scope in scopes[:2]]
            same(sorted(it.scope for it in await host.approvals.list(scope=ALL_SCOPES)), ["ana", "ben"], "who is asked")
            await host.approvals.decide(his.id, approve=True, by="boss", scope="ben")
            same((await service.resume("r", scope="ben")).output, "ben", "the output of the run that was approved")
            same((await host.approvals.get(hers.id, scope="ana")).status, "pending", "the other's approval")
            found = {run.scope: run.status for run in await service.runs(scope=ALL_SCOPES)}
            same(found, {"ana": "waiting", "ben": "completed", "cy": "cancelled"}, "the runs of all scopes")
            same(rig.tools.stopped, ["cy"], "the steps that were stopped")

    @promises(SCOPES)
    async def test_steps_get_the_runs_scope_and_deps(self, rig: Rig) -> None:
        async def deps(run: RunContext) -> str:
            return f"for {run.scope}"

        workflow = flow({"agent": "a", "prompt": "go"}, {"tool": "who"})
        async with rig.host(ScriptedModel.call("who"), "done") as host:
            host.workflows.register_deps("w", deps)
            same((await host.workflows.run(workflow, scope="ana")).output, ["ana", "for ana"], "what a tool step got")
        same(rig.model.requests[-1].messages[-1].text, '["ana","for ana"]', "what an agent's tool got")

    @promises(SHOWN)
    async def test_steps_and_runs_are_reported(self, rig: Rig) -> None:
        asked = {"map": ["x"], "each": {"agent": "a", "prompt": "{{item}}", "id": "ask"}, "id": "m"}
        workflow = flow(asked, boom(1, on_failure="continue"), {"steps": {"approval": "?"}}, echo("later"))
        async with rig.host("hi") as host:
            done = await host.workflows.run(flow(echo(0), name="first"))
            run = await host.workflows.run(workflow)
            steps = await host.workflows.steps(run.run_id)
            expected = [
                ("m", "map", 0, "", "completed", ["hi"]),
                ("m[0].ask", "agent", 1, "a", "completed", "hi"),
                ("1", "tool", 0, "boom", "failed", None),
                ("2", "steps", 0, "", "waiting", None),
                ("2.0", "approval", 1, "", "waiting", None),
            ]
            same([(s.path, s.kind, s.depth, s.name, s.status, s.output) for s in steps], expected, "the steps")
            same([bool(s.started_at and s.ended_at) for s in steps], [True] * 3 + [False] * 2, "which have ended")
            same((await host.sessions.tip(steps[1].session_id or "")).header.kind, "conversation", "its session")
            same([*await host.workflows.runs()], [run, done], "the runs")
            same([*await host.workflows.runs(status="completed")], [done], "the completed runs")
            same([*await host.workflows.runs(limit=1)], [run], "the newest run")

    @promises(REMOVED)
    async def test_erasing_a_scope_leaves_nothing_of_its_runs(self, rig: Rig) -> None:
        workflow = flow(echo(1), {"agent": "a", "prompt": "go"}, {"approval": "?"})
        async with rig.host("hi") as host:
            await host.workflows.run(workflow, run_id="r", scope="ana")
            await host.erase("ana")
            same([id async for id in host.sessions.ids(scope=ALL_SCOPES)], [], "the sessions")
            same((await host.workflows.run(flow(echo(2)), run_id="r")).output, 2, "a new run under that id")

    @promises(REMOVED)
    async def test_retention_takes_a_finished_run_with_its_steps(self, rig: Rig) -> None:
        ended = flow({"parallel": [echo(1), {"agent": "a", "prompt": "go"}, {"approval": "?"}]})
        async with rig.host("hi") as host:
            await host.workflows.run(flow(echo(2), {"approval": "?"}), run_id="waits", scope="ana")
            kept = [id async for id in host.sessions.ids(scope="ana")]
            await decide(host, await host.workflows.run(ended, run_id="r"))
            await host.workflows.resume("r")
            await host.workflows.run(flow({"approval": "?"}), run_id="cancelled")
            await host.workflows.cancel("cancelled")
        await asyncio.sleep(0.02)
        async with rig.host(sessions={"retention_days": 1e-7}) as host:
            while [id async for id in host.sessions.ids()]:
                await asyncio.sleep(0.01)
            same([id async for id in host.sessions.ids(scope="ana")], kept, "the sessions of a waiting run")

    @promises(ANNOUNCED)
    async def test_a_run_is_published_under_its_name_and_says_who_said_no(self, rig: Rig) -> None:
        seen = list[Any]()
        async with rig.host() as host:
            host.events.subscribe(Event, seen.append, run_id="r", scope="ana")
            run = await host.workflows.run(flow(echo(1), {"approval": "?"}), run_id="r", scope="ana")
            await host.approvals.decide(run.approvals[0].id, approve=False, by="bo", reason="Too dear.", scope="ana")
            await failure(host.workflows.resume("r", scope="ana"))
            error = (await host.workflows.status("r", scope="ana")).error
        assert error and "bo" in error["message"] and "Too dear." in error["message"], f"the error is {error}"
        ours = [it for it in seen if it.type.startswith("workflow/") and it.workflow == "w"]
        found = [f"{getattr(it, 'path', 'run')} {getattr(it, 'status', 'began')}" for it in ours]
        first = ["run began", "0 began", "0 completed", "1 began", "1 waiting", "run waiting"]
        same(found, [*first, "run began", "1 began", "1 failed", "run failed"], "the events")
        same(ours[0].session_id, "r", "the session of the run's start")
