"""Runs whose host stops or dies, and the children of their steps."""

import asyncio
from typing import Any

from par_host import Agent, Host, ParError, ToolContext, ToolResult
from par_host.testing.agents.rig import (
    CHILDREN,
    DRAINS,
    ENDS,
    SAME_RUN,
    TOLD,
    pass_time,
    promises,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.rig import RECORDED
from par_host.testing.workflows.rig import Rig, WorkflowTests, echo, failure, flow, hold, reaches, states

call = ScriptedModel.call
ASK = {"agent": "a", "prompt": "Go."}


async def asked(host: Host, count: int = 1) -> list[str]:
    while len(pending := await host.approvals.list()) < count:
        await asyncio.sleep(0.01)
    return [approval.id for approval in pending]


class HandoverTests(WorkflowTests):
    @promises(ENDS)
    async def test_a_step_that_kills_its_workers_fails_the_run(self, rig: Rig) -> None:
        async def die() -> None:
            await rig.store.crash()
            await asyncio.Event().wait()

        for deaths in range(8):
            pass_time(rig.stack, 10)
            async with rig.host(worker=True, mortal=True) as host:
                host.tools.register(die, idempotent=True)
                if not deaths:
                    await host.workflows.start(flow({"tool": "die"}), run_id="r")
                while not rig.store.has_crashed and (run := await host.workflows.status("r")).status == "running":
                    await asyncio.sleep(0.005)
                if not rig.store.has_crashed:
                    break
        same(deaths, 6, "the workers that died")
        same((run.status, run.error and run.error["code"]), ("failed", "run_crashed"), "the run")

    @promises(DRAINS)
    async def test_a_granted_approval_in_an_agents_step_survives_a_drain(self, rig: Rig) -> None:
        async with rig.host([call("hold_again", value="slow"), call("pay", value=1)], mortal=True) as host:
            await host.workflows.start(flow(ASK), run_id="r")
            await host.approvals.decide((await asked(host))[0], approve=True, by="ana", resume=True)
            await until(lambda: rig.tools.held)
        rig.tools.opened.set()
        async with rig.host("Done.", worker=True) as host:
            run = await reaches(host, "r", "completed", "failed", "cancelled")
        same((run.status, rig.tools.ran.count(1)), ("completed", 1), "the run, and the approved calls that ran")

    @promises(SAME_RUN)
    async def test_a_run_waits_for_a_worker_that_has_its_deps(self, rig: Rig) -> None:
        async with rig.host(call("pay", value=1)) as host:
            host.agents.register_deps("a", lambda run: "keys")
            [approval] = (await host.workflows.run(flow(ASK), run_id="r")).approvals
        async with rig.host("Done.", worker=True) as host:
            await host.approvals.decide(approval.id, approve=True, by="ana", resume=True)
            for _ in range(8):
                pass_time(rig.stack, 3600)
                await asyncio.sleep(rig.moment / 4)
            same(((await host.workflows.status("r")).error, rig.tools.ran), (None, []), "the error, and what ran")
            host.agents.register_deps("a", lambda run: "keys")
            same(((await host.workflows.resume("r")).output, rig.tools.ran), ("Done.", [1]), "the end")

    @promises(TOLD)
    async def test_no_worker_runs_what_could_not_be_started(self, rig: Rig) -> None:
        async with rig.host(worker=True, mortal=True) as host:
            rig.store.failing_all = "after commit"
            same((await failure(host.workflows.start(flow(echo(1)), run_id="r")))[0], "storage_failure", "the start")
            rig.store.failing_all = None
            run = await reaches(host, "r", "completed", "failed")
            same((run.status, rig.tools.ran), ("failed", []), "the run, and what ran")
            same(((await host.workflows.run(flow(echo(1)), run_id="r")).output, rig.tools.ran), (1, [1]), "a repeat")

    @promises(TOLD)
    async def test_a_failed_write_names_the_run_that_may_go_on(self, rig: Rig) -> None:
        async with rig.host(mortal=True) as host:
            rig.store.failing_all = "after commit"
            [error] = await asyncio.gather(host.workflows.run(flow(echo(1))), return_exceptions=True)
            rig.store.failing_all = None
            assert isinstance(error, ParError), f"a run that could not be stored gave {error!r}"
            await host.workflows.run(flow(echo(1)), run_id=error.details["run_id"])
            same((len(await host.workflows.runs()), rig.tools.ran), (1, [1]), "the runs, and what ran")

    @promises(CHILDREN)
    async def test_cancel_ends_what_a_tool_step_started(self, rig: Rig) -> None:
        async def delegate(tool: ToolContext[Any]) -> ToolResult:
            assert tool.run.session
            header = tool.run.session.header
            await host.agents.start("slow", "Go.", session_id="detached", parent=tool.run)
            await until(lambda: rig.tools.held)
            turn = await host.agents.invoke("a", "Go.", session_id="turn", parent=tool.run)
            run = await host.workflows.run(flow({"approval": "Ship?"}), run_id="inner", parent=header)
            return ToolResult("", waiting_for=[*turn.approvals, *run.approvals])

        async with rig.host(call("hold", value="slow"), call("pay", value=1)) as host:
            host.agents.register(Agent(name="slow", model="mock/m", tools=("hold",)))
            host.tools.register(delegate, idempotent=True)
            same(len((await host.workflows.run(flow({"tool": "delegate"}), run_id="r")).approvals), 2, "the approvals")
            same(await host.workflows.cancel("r"), True, "the cancel")
            for id in "detached", "turn", "inner":
                same((await host.sessions.tip(id)).status, "cancelled", f"the child {id!r}")
            same((list(await host.approvals.list()), rig.tools.held), ([], []), "what is still asked, or at work")

    @promises(DRAINS)
    async def test_a_worker_takes_no_turn_while_it_waits_for_a_step(self, rig: Rig) -> None:
        async with rig.host(call("pay", value=1)) as host:
            [approval] = (await host.agents.invoke("a", "Go.", session_id="s")).approvals
        async with rig.host("Done.", worker=True) as worker:
            await worker.workflows.start(flow(hold("slow")))
            await until(lambda: rig.tools.held)
            stopping = asyncio.create_task(worker.close())
            async with rig.host(tools=False) as other:
                await other.approvals.decide(approval.id, approve=True, by="ana", resume=True)
            await asyncio.sleep(rig.moment / 2)
            rig.tools.opened.set()
            await stopping
        same(rig.tools.ran, ["slow"], "what ran")

    @promises(RECORDED)
    async def test_a_tool_that_was_cut_off_waits_to_be_resolved_whatever_its_retries(self, rig: Rig) -> None:
        outputs: dict[Any, Any] = {"retry": "retry", "skip": None, "fail": "no"}
        async with rig.host(mortal=True) as host:
            for id in outputs:
                await host.workflows.start(
                    flow({"steps": hold(id, id="it", retries=2, on_failure=echo("no"))}), run_id=id
                )
            await until(lambda: len(rig.tools.held) == 3)
        rig.tools.opened.set()
        async with rig.host(worker=True, mortal=True) as host:
            for id, output in outputs.items():
                same([*(await reaches(host, id, "waiting")).unresolved], ["0.it"], "what is unresolved")
                same(await states(host, id), {"0": "waiting", "0.it": "unresolved"}, "the steps")
                await host.workflows.resolve(id, "0.it" if id == "skip" else "it", id)
                same((await reaches(host, id, "completed", "failed")).output, output, f"the output after {id}")
                same(await failure(host.workflows.resolve(id, "it", id)), ("nothing_to_resolve", None), "a second")
        same(sorted(rig.tools.ran), ["fail", "no", "retry", "retry", "skip"], "what ran")
