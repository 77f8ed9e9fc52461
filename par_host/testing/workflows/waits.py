"""Runs that wait for a person, and runs that are stopped."""

import asyncio
from datetime import date
from decimal import Decimal
from typing import Any

from par_host import Host, WorkflowRun, WorkflowStepStarted
from par_host.testing.agents.rig import CANCELLED, promises, refused, same, until
from par_host.testing.scripted import ScriptedModel
from par_host.testing.workflows.rig import Rig, WorkflowTests, echo, failure, flow, hold, reaches, states, use

WAITS = "The promise of approvals (a run waits for the decision at any depth, in any host, and repeats no step)"
WORKERS = "The promise of workers (a run that is due goes on with no caller, in a host that can run it)"


async def decide(host: Host, run: WorkflowRun, approve: bool = True, *, resume: bool = False) -> None:
    for approval in run.approvals:
        await host.approvals.decide(approval.id, approve=approve, by="ben", resume=resume)


class WaitTests(WorkflowTests):
    @promises(WAITS)
    async def test_an_approval_keeps_its_roles_across_a_restart(self, rig: Rig) -> None:
        workflow = flow(echo(5, id="sum"), {"approval": "Pay {{sum}}?", "roles": ["owner"]}, echo("{{result.by}}"))
        async with rig.host() as host:
            run = await host.workflows.run(workflow, run_id="r")
            same([(each.prompt, each.session_id) for each in run.approvals], [("Pay 5?", "r")], "the approvals")
        async with rig.host() as host:
            same(await host.workflows.resume("r"), run, "a resume before the decision")
            with refused("role_required", "a decision without the role"):
                await decide(host, run)
            await host.approvals.decide(run.approvals[0].id, approve=True, by="ana", roles=["owner"])
            same((await host.workflows.resume("r")).output, "ana", "the output")
        same(rig.tools.ran, [5, "ana"], "what ran")

    @promises(WAITS)
    async def test_values_keep_their_meaning_across_a_restart(self, rig: Rig) -> None:
        condition = "found.0.due == '19.9' and paid == '5' and found.0.version != '1.1' and found.1 == null"
        test = {"when": condition, "then": echo("{{day}}")}
        workflow = flow({"id": "found", "parallel": [{"tool": "bill"}, echo(None)]}, {"approval": "Go on?"}, test)

        def bill() -> dict[str, Any]:
            return {"version": "1.10", "due": Decimal("19.90")}

        async with rig.host() as host:
            host.tools.register(bill)
            run = await host.workflows.run(workflow, {"day": date(2031, 3, 9), "paid": Decimal("5.00")}, run_id="r")
        async with rig.host() as host:
            host.tools.register(bill)
            await decide(host, run)
            same((await host.workflows.resume("r")).output, "2031-03-09", "the output")

    @promises(WAITS)
    async def test_approvals_wait_within_every_kind_of_step(self, rig: Rig) -> None:
        inner = flow({"approval": "sub"}, echo("sub"), name="inner")
        items = {"map": ["x", "y"], "each": [{"approval": "{{item}}"}, echo("{{item}}")], "max_concurrency": 1}
        rounds = {"loop": [echo("{{round}}"), {"approval": "round {{round}}"}, echo("end {{round}}")], "max_rounds": 2}
        workflow = flow({"parallel": [items, rounds, {"workflow": "inner"}]})
        async with rig.host(workflows=[inner]) as host:
            run = await host.workflows.run(workflow, run_id="r")
        same(sorted(each.prompt for each in run.approvals), ["round 1", "sub", "x", "y"], "the first approvals")
        async with rig.host() as host:
            await decide(host, run)
            run = await host.workflows.resume("r")
            same([each.prompt for each in run.approvals], ["round 2"], "the next approvals")
            await decide(host, run)
            same((await host.workflows.resume("r")).output, [["x", "y"], "end 2", "sub"], "the output")
        same(sorted(map(str, rig.tools.ran)), ["1", "2", "end 1", "end 2", "sub", "x", "y"], "what ran")

    @promises(WAITS)
    async def test_a_tool_waits_for_its_approval_as_a_step_and_under_an_agent(self, rig: Rig) -> None:
        workflow = flow({"parallel": [use("pay", 1), {"agent": "a", "prompt": "go"}]})
        async with rig.host(ScriptedModel.call("pay", value=2)) as host:
            run = await host.workflows.run(workflow, run_id="r")
            same([(each.tool, each.session_id) for each in run.approvals], [("pay", "r")] * 2, "the approvals")
            same((set((await states(host, "r")).values()), rig.tools.ran), ({"waiting"}, []), "the steps and what ran")
        async with rig.host("paid") as host:
            await decide(host, run)
            same((await host.workflows.resume("r")).output, [1, "paid"], "the output")
        same(sorted(rig.tools.ran), [1, 2], "what ran")

    @promises(WAITS)
    async def test_changed_arguments_leave_a_steps_result_a_value(self, rig: Rig) -> None:
        workflow = flow(use("pay", {"amount": 500}, id="paid"), {"approval": "?"}, echo("{{paid.amount}}"))
        async with rig.host() as host:
            [approval] = (await host.workflows.run(workflow, run_id="r")).approvals
            await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"value": {"amount": 400}})
            await decide(host, await host.workflows.resume("r"))
        async with rig.host() as host:
            same((await host.workflows.resume("r")).output, 400, "the output")

    @promises(WAITS)
    async def test_a_resume_takes_up_only_the_items_that_were_decided_in_any_host(self, rig: Rig) -> None:
        def prompts(run: WorkflowRun) -> str:
            return " ".join(each.prompt for each in run.approvals)

        began: list[Any] = []
        each = [{"approval": "{{item}}"}, {"approval": "{{item}}2", "on_failure": "continue"}, echo("{{item}}")]
        async with rig.host() as host, rig.host() as other:
            run = await host.workflows.run(flow({"map": [*"abcd"], "each": each}), run_id="r")
            a, b, c, d = run.approvals
            host.events.subscribe(WorkflowStepStarted, began.append)
            await other.approvals.decide(c.id, approve=True, by="ana")
            same(prompts(await host.workflows.resume("r")), "a b c2 d", "the approvals after one decision")
            await until(lambda: len(began) >= 2)
            same([event.path for event in began], ["0[2].0", "0[2].1"], "the steps that were taken up")

            await host.approvals.decide(a.id, approve=True, by="ana")
            run = await other.workflows.resume("r")
            await other.approvals.decide(run.approvals[2].id, approve=False, by="ana")
            await other.approvals.escalate(d.id, to=["owner"], by="ana")
            run = await host.workflows.resume("r")
            same((prompts(run), [*run.approvals[2].roles]), ("a2 b d", ["owner"]), "what is left, and who may decide")
        async with rig.host() as host:
            same(await host.workflows.status("r"), run, "the run in a new host")
            await host.approvals.decide(b.id, approve=False, by="ana")
            same(await failure(host.workflows.resume("r")), ("approval_rejected", "0[1].0"), "the failure")
            same((list(await host.approvals.list()), rig.tools.ran), ([], ["c"]), "what is pending, and what ran")

    @promises(WAITS)
    async def test_a_no_yields_only_to_the_steps_own_policy(self, rig: Rig) -> None:
        lenient = flow({"approval": "?", "on_failure": "continue"}, {"approval": "?"}, echo(1), on_failure="continue")
        async with rig.host() as host:
            await decide(host, await host.workflows.run(lenient, run_id="r"), False)
            await decide(host, await host.workflows.resume("r"), False)
            same(await failure(host.workflows.resume("r")), ("approval_rejected", "1"), "the second no")
            stubborn = flow(use("pay", 2, retries=3, retry_delay=0))
            await decide(host, await host.workflows.run(stubborn, run_id="s"), False)
            same(await failure(host.workflows.resume("s")), ("approval_rejected", "0"), "a no to a tool with retries")
        same(rig.tools.ran, [], "what ran")

    @promises(WAITS)
    async def test_a_no_within_a_sub_workflow_is_not_passed_over(self, rig: Rig) -> None:
        outer = flow({"workflow": "inner"}, echo("never"), on_failure="continue")
        async with rig.host(workflows=[flow({"approval": "?"}, name="inner")]) as host:
            await decide(host, await host.workflows.run(outer, run_id="r"), False)
            same(await failure(host.workflows.resume("r")), ("approval_rejected", "0.0"), "the failure")

    @promises(WORKERS)
    async def test_a_worker_continues_after_a_decision(self, rig: Rig) -> None:
        workflow = flow({"parallel": [{"approval": "?"}, use("pay", 1), {"agent": "a", "prompt": "go"}]}, echo("end"))
        async with rig.host(ScriptedModel.call("pay", value=2)) as host:
            run = await host.workflows.run(workflow, run_id="r")
        async with rig.host("paid", worker=True) as host:
            await decide(host, run, resume=True)
            same((await reaches(host, "r", "completed", "failed")).output, "end", "the output")
        same(sorted(map(str, rig.tools.ran)), ["1", "2", "end"], "what ran")

    @promises(WORKERS)
    async def test_a_worker_continues_after_an_expiry(self, rig: Rig) -> None:
        workflow = flow({"approval": "?", "timeout": 4 * rig.moment, "on_failure": echo("{{error.code}}")})
        async with rig.host() as host:
            run = await host.workflows.run(workflow, run_id="r")
            same([each.expires_at for each in run.approvals], [run.deadline], "the deadline")
        async with rig.host(worker=True) as host:
            same((await reaches(host, "r", "completed", "failed")).output, "approval_expired", "the output")

    @promises(WORKERS)
    async def test_a_stopping_host_finishes_its_step_and_leaves_the_rest(self, rig: Rig) -> None:
        async with rig.host() as host:
            await host.workflows.start(flow(hold(1), echo(2)), run_id="r")
            await until(lambda: rig.tools.held)
            asyncio.get_running_loop().call_later(rig.moment, rig.tools.opened.set)
        same((rig.tools.ran, rig.tools.stopped), ([1], []), "what ran, and what was stopped")
        async with rig.host(worker=True) as host:
            same((await reaches(host, "r", "completed", "failed", "waiting")).output, 2, "the output")
        same(rig.tools.ran, [1, 2], "what ran")

    @promises(WORKERS)
    async def test_a_host_that_lacks_a_tool_leaves_the_run_alone(self, rig: Rig) -> None:
        async with rig.host() as host:
            await decide(host, await host.workflows.run(flow({"approval": "?"}, echo(1)), run_id="r"))
        async with rig.host(tools=False) as host:
            await failure(host.workflows.resume("r"))
            same(await states(host, "r"), {"0": "waiting"}, "the steps")
        async with rig.host() as host:
            same((await host.workflows.resume("r")).output, 1, "the output")

    @promises(CANCELLED)
    async def test_cancel_stops_the_running_steps(self, rig: Rig) -> None:
        workflow = flow({"parallel": [hold(1), {"agent": "a", "prompt": "go"}]}, echo("never"))
        async with rig.host(ScriptedModel.call("hold", value=2)) as host:
            run = asyncio.create_task(host.workflows.run(workflow, run_id="r"))
            await until(lambda: len(rig.tools.held) == 2, run)
            same([await host.workflows.cancel("r") for _ in range(2)], [True, False], "two cancels")
            same(sorted(rig.tools.stopped), [1, 2], "what was stopped")
            same(await failure(run), ("cancelled", None), "what the caller gets")
            same(await states(host, "r"), dict.fromkeys(["0", "0.0", "0.1"], "cancelled"), "the steps")

    @promises(CANCELLED)
    async def test_cancel_withdraws_what_a_run_waits_for(self, rig: Rig) -> None:
        workflow = flow({"parallel": [{"approval": "?"}, use("pay", 1), {"agent": "a", "prompt": "go"}]})
        async with rig.host(ScriptedModel.call("pay", value=2)) as host:
            await host.workflows.run(workflow, run_id="r")
        async with rig.host(tools=False) as host:
            same(await host.workflows.cancel("r"), True, "the cancel")
            same([each.status for each in await host.approvals.list(pending=False)], ["withdrawn"] * 3, "the approvals")
            same(await failure(host.workflows.resume("r")), ("cancelled", None), "a resume")

    @promises(CANCELLED)
    async def test_cancel_reaches_a_run_in_another_host(self, rig: Rig) -> None:
        async with rig.host() as host:
            await host.workflows.start(flow(hold(1), echo("never")), run_id="r")
            await until(lambda: rig.tools.held)
            async with rig.host() as other:
                same(await other.workflows.cancel("r"), True, "the cancel")
            same(((await host.workflows.status("r")).status, rig.tools.stopped), ("cancelled", [1]), "the outcome")
        same(rig.tools.ran, [1], "what ran")
