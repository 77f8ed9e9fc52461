"""Failure policies, retries and timeouts."""

import asyncio
import time

from par_host import ParError
from par_host.testing.agents.rig import promises, same, until
from par_host.testing.scripted import ScriptedModel
from par_host.testing.workflows.rig import Rig, WorkflowTests, boom, echo, failure, flow, hold, states, use

POLICIES = "The promise of failure policies (a failure stops the run, is passed over or is made good, as defined)"
RETRIES = "The promise of retries (a failed step is tried as often as defined, unless that could repeat an effect)"
TIMEOUTS = "The promise of timeouts (they stop the work, count waiting, and outlast the host)"


class FailureTests(WorkflowTests):
    @promises(POLICIES)
    async def test_a_failure_ends_the_run_for_good(self, rig: Rig) -> None:
        workflow = flow({"steps": [boom("x", id="bad")], "id": "outer"}, echo("never"))
        async with rig.host() as host:
            same(await failure(host.workflows.run(workflow, run_id="r")), ("boom", "outer.bad"), "the failure")
            same(await failure(host.workflows.resume("r")), ("boom", "outer.bad"), "the failure again")
            run = await host.workflows.status("r")
            same((run.status, (run.error or {}).get("step")), ("failed", "outer.bad"), "the status")
        same(rig.tools.ran, ["x"], "what ran")

    @promises(POLICIES)
    async def test_a_failure_is_passed_over_or_made_good(self, rig: Rig) -> None:
        recovery = echo(["{{error.code}}", "{{error.step}}"])
        steps = boom("x", id="a"), boom("y", id="b", on_failure=recovery), echo(["{{a}}", "{{b}}"])
        async with rig.host() as host:
            run = await host.workflows.run(flow(*steps, on_failure="continue"))
            same(run.output, [None, ["boom", "b"]], "the output")
            strict = flow(boom("z", on_failure="fail"), on_failure="continue")
            same(await failure(host.workflows.run(strict)), ("boom", "0"), "a step's own policy")

    @promises(POLICIES)
    async def test_after_a_failure_branches_finish_their_step_and_begin_none(self, rig: Rig) -> None:
        branches = [{"steps": [hold("held"), echo("never")]}, use("after", "x", {"other": "held", "fail": True})]
        async with rig.host() as host:
            workflow = flow({"parallel": [{"approval": "?"}, *branches], "id": "p"})
            await host.workflows.start(workflow, run_id="r")
            while (await states(host, "r")).get("p.2") != "failed":
                await asyncio.sleep(0.01)
            await asyncio.sleep(rig.moment)
            rig.tools.opened.set()
            same(await failure(host.workflows.resume("r")), ("boom", "p.2"), "the failure")
            same([each.status for each in await host.approvals.list(pending=False)], ["withdrawn"], "the approval")
            found = await states(host, "r")
            same([found.get(path) for path in ("p.0", "p.1.0", "p.1.1")], ["cancelled", "completed", None], "the steps")
        same((sorted(rig.tools.ran), rig.tools.stopped), (["held", "x"], []), "what ran, and what was stopped")

    @promises(RETRIES)
    async def test_a_tool_is_tried_again_after_a_growing_pause(self, rig: Rig) -> None:
        async with rig.host() as host:
            since = time.monotonic()
            again = {"tool": "boom_again"}
            run = await host.workflows.run(flow(boom("x", {"times": 2}, retries=5, retry_delay=0.04) | again))
            same((run.output, time.monotonic() - since > 0.11), ("x", True), "the output, and whether it paused")
            hopeless = flow(boom("y", retries=1, retry_delay=0) | again)
            await failure(host.workflows.run(flow(boom("not idempotent", retries=1, retry_delay=0))))
            same(await failure(host.workflows.run(hopeless)), ("boom", "0"), "the last failure")
        same(rig.tools.ran, ["x", "x", "x", "not idempotent", "y", "y"], "the attempts")

    @promises(RETRIES)
    async def test_an_agent_that_is_tried_again_repeats_none_of_its_tools(self, rig: Rig) -> None:
        async with rig.host(ScriptedModel.call("echo", value=1), ParError("Down."), "done") as host:
            run = await host.workflows.run(flow({"agent": "a", "prompt": "go", "retries": 1, "retry_delay": 0}))
        same((run.output, rig.tools.ran), ("done", [1]), "the output and what ran")

    @promises(RETRIES)
    async def test_a_tool_that_timed_out_is_repeated_only_if_idempotent(self, rig: Rig) -> None:
        async with rig.host() as host:
            for tool in "hold", "hold_again":
                workflow = flow(use(tool, tool, timeout=4 * rig.moment, retries=1, retry_delay=0))
                same(await failure(host.workflows.run(workflow)), ("timeout", "0"), f"the failure of {tool}")
        same(rig.tools.stopped, ["hold", "hold_again", "hold_again"], "the attempts that were stopped")

    @promises(TIMEOUTS)
    async def test_an_agent_times_out(self, rig: Rig) -> None:
        async with rig.host(ScriptedModel.call("hold", value=1)) as host:
            workflow = flow({"agent": "a", "prompt": "go", "timeout": 4 * rig.moment})
            same(await failure(host.workflows.run(workflow)), ("timeout", "0"), "the failure")
            await until(lambda: rig.tools.stopped)

    @promises(TIMEOUTS)
    async def test_a_timeout_stops_the_steps_within(self, rig: Rig) -> None:
        slow = {"steps": [hold(1), echo("never")], "timeout": 4 * rig.moment, "on_failure": echo("{{error.code}}")}
        async with rig.host() as host:
            same((await host.workflows.run(flow(slow), run_id="r")).output, "timeout", "the output")
            same((await states(host, "r"))["0.0"], "cancelled", "the step within")
            same((rig.tools.ran, rig.tools.stopped), ([1, "timeout"], [1]), "what ran, and what was stopped")

    @promises(TIMEOUTS)
    async def test_a_timeout_counts_waiting_across_a_restart(self, rig: Rig) -> None:
        steps, limit = [{"approval": "?"}, echo("never")], 6 * rig.moment
        workflows = flow(*steps, timeout=limit), flow({"steps": steps, "timeout": limit})
        async with rig.host() as host:
            runs = await asyncio.gather(*map(host.workflows.run, workflows))
        same([(run.status, bool(run.deadline)) for run in runs], [("waiting", True)] * 2, "the statuses and deadlines")
        await asyncio.sleep(max(run.deadline or 0 for run in runs) / 1000 - time.time() + 0.01)
        async with rig.host() as host:
            found = [await failure(host.workflows.resume(run.run_id)) for run in runs]
            same(found, [("timeout", ""), ("timeout", "0")], "the failures")
            same(await host.approvals.list(), [], "the approvals left pending")
        same(rig.tools.ran, [], "what ran")
