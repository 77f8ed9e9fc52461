"""What a cancel reaches, and what it spares."""

import asyncio
from contextlib import suppress
from typing import Any

from par_host import Agent, Host, ParError, ToolContext, ToolResult, Turn, Workflow, WorkflowStep
from par_host.testing.agents.rig import CANCELLED, CHILDREN, Rig, ServiceContract, Work, promises, refused, same, until
from par_host.testing.scripted import ScriptedModel

call = ScriptedModel.call


async def ask_and_give_up(host: Host, id: str, scope: str) -> None:
    """Leave a request to cancel a session that another host holds."""
    before = len(await host.sessions.due())
    cancelling = asyncio.create_task(host.agents.cancel(id, scope=scope))
    while len(await host.sessions.due()) == before and not cancelling.done():
        await asyncio.sleep(0.002)
    cancelling.cancel()
    await asyncio.wait([cancelling])


class StoppingTests(ServiceContract):
    @promises(CANCELLED)
    async def test_cancel_reaches_a_turn_that_is_being_prepared(self, rig: Rig) -> None:
        async def prepare_turn(turn: Turn) -> None:
            await work.wait()

        async with rig.hasty() as other, rig.hasty(call("add", a=1), hooks=[prepare_turn]) as host:
            await host.sessions.close(await host.sessions.create("s"))
            for asker in host, other:
                work = Work()
                turn = asyncio.create_task(host.agents.invoke("a", "go", session_id="s"))
                await until(lambda: work.waits, turn)  # noqa: B023
                same(await asker.agents.cancel("s"), True, "the cancel")
                with refused("cancelled", "the turn"):
                    await turn
            same(rig.model.requests, [], "the model's requests")

    @promises(CANCELLED)
    async def test_a_cancel_that_races_the_end_says_which_won(self, rig: Rig) -> None:
        async def answer(request: object) -> str:
            await work.wait()
            return "done"

        async with rig.hasty() as other, rig.hasty(*[answer] * 12) as host:
            for number in range(12):
                work, asker = Work(), other if number % 2 else host
                run = await host.agents.start("a", "go", session_id=(id := f"s{number}"))
                await until(lambda: work.waits)  # noqa: B023
                cancelling = asyncio.create_task(asker.agents.cancel(id))
                for _ in range(number // 2 * (5 if number % 2 else 1)):
                    await asyncio.sleep(0)
                work.opened.set()
                took, status = await cancelling, "cancelled"
                with suppress(ParError):
                    status = (await run.result()).status
                expected = "cancelled" if took else "completed"
                same(
                    (status, (await host.sessions.tip(id)).status), (expected, expected), f"after a cancel gave {took}"
                )

    @promises(CANCELLED)
    async def test_a_request_to_cancel_spares_whatever_comes_after_its_turn(self, rig: Rig) -> None:
        async def slowly(request: object) -> str:
            await rig.listings()
            return "done"

        async with rig.host() as asker:
            for id in "next", "resumed", "reused":
                async with asker.sessions.exclusive(id, create=True, scope="ana") as session:
                    session.append("turn/start", {"agent": "a"}, status="running")
                    session.append("user/message", {"content": "go"}, "append")
                    await asker.sessions.flush(session)
                    async with rig.host() as other:
                        await ask_and_give_up(other, id, "ana")
                    session.append("turn/end", {"status": "failed"}, status="failed")
            await asker.sessions.delete("reused", scope="ana")
        async with rig.hasty(*[slowly] * 3) as host:
            await host.agents.invoke("a", "more", session_id="next", scope="ana")
            await host.agents.resume("resumed", scope="ana")
            await host.agents.invoke("a", "go", session_id="reused", scope="ben")
            same(len(rig.model.requests), 3, "the turns that were answered")

    @promises(CHILDREN)
    async def test_cancel_ends_all_that_a_tool_started_with_parent(self, rig: Rig) -> None:
        async def delegate(tool: ToolContext[Any]) -> ToolResult:
            assert tool.run.session
            name, header = tool.run.session.id, tool.run.session.header
            await host.agents.start("a", "go", session_id=f"{name}-detached", parent=tool.run)
            await until(lambda: work.waits)
            turn = await host.agents.invoke("a", "go", session_id=f"{name}-turn", parent=tool.run)
            step = WorkflowStep(approval="Ship?") if name == "waiting" else WorkflowStep(tool="wait")
            run = await host.workflows.run(Workflow(name="w", steps=[step]), run_id=f"{name}-run", parent=header)
            return ToolResult("", waiting_for=[*turn.approvals, *run.approvals])

        for name in "waiting", "running":
            work = Work()
            async with rig.hasty(call("delegate"), call("wait"), call("add", a=1), tools=[work.wait]) as host:
                host.tools.register(delegate, idempotent=True)
                host.tools.register(work.add, approval=True)
                started = await host.agents.start("a", "go", session_id=name)
                await (started.result() if name == "waiting" else until(lambda: work.waits == 2))  # noqa: B023
                same(await host.agents.cancel(name), True, "the cancel")
                for child in "detached", "turn", "run":
                    same((await host.sessions.tip(f"{name}-{child}")).status, "cancelled", f"the {child} of {name}")
                same(list(await host.approvals.list()), [], "the pending approvals")

    @promises(CHILDREN)
    async def test_ending_a_copy_or_a_child_spares_its_source_or_its_parent(self, rig: Rig) -> None:
        add = call("add", a=1)
        async with rig.host(call("b", input="Go."), add, add) as host:
            host.agents.register(Agent(name="b", model="mock/m", tools=["add"], as_tool=True))
            host.tools.register(Work().add, approval=True)
            for id in "sub", "own":
                [asked] = (await host.agents.invoke("a", "Go.", session_id=id, scope="ana")).approvals
                await host.sessions.import_(host.sessions.export(id, scope="ana"), id=f"{id}2", scope="ana")
                for cancelled, status in (f"{id}2", "pending"), (id, "withdrawn"):
                    same(await host.agents.cancel(cancelled, scope="ana"), True, "the cancel")
                    same((await host.approvals.get(asked.id, scope="ana")).status, status, f"after {cancelled} ended")
            rig.model.script(call("b", input="Go."), add, "Called off.")
            await host.agents.invoke("a", "Go.", session_id="s")
            await host.agents.cancel(rig.model.requests[-1].run.session_id or "")
            same((await host.agents.resume("s")).text, "Called off.", "the parent of a child that was cancelled")
