"""Turns that wait for a decision, and turns that need no caller."""

from par_host import SessionEvent
from par_host.testing.agents.rig import CANCELLED, Rig, ServiceContract, Work, promises, refused, said, same, until
from par_host.testing.scripted import ScriptedModel

WAITS = "The promise of approvals (a turn waits for the decision, in any host, and runs each call at most once)"
DETACHED = "The promise of detached runs (a turn goes on without its caller, who can follow and steer it)"

call = ScriptedModel.call


class DetachedTests(ServiceContract):
    @promises(WAITS)
    async def test_an_approved_call_runs_once_in_the_next_host(self, rig: Rig) -> None:
        work = Work()
        async with rig.host([call("add", a=1), call("pay", a=2)], tools=[work.add]) as host:
            host.tools.register(work.add, name="pay", approval=True)
            result = await host.agents.invoke("a", "go", session_id="s")
            same((result.status, len(result.approvals)), ("waiting", 1), "the status and the approvals")
            with refused("session_waiting", "new input for a waiting turn"):
                await host.agents.invoke("a", "more", session_id="s")
            same((await host.agents.resume("s")).status, "waiting", "a resume before the decision")
            same(work.added, [(1, 0)], "what ran before the decision")
        async with rig.host("done", tools=[work.add]) as host:
            host.tools.register(work.add, name="pay", approval=True)
            await host.approvals.decide(result.approvals[0].id, approve=True, by="ben")
            same((await host.agents.resume("s")).text, "done", "the answer")
        same(work.added, [(1, 0), (2, 0)], "what ran")

    @promises(CANCELLED)
    async def test_cancel_withdraws_what_a_turn_waits_for(self, rig: Rig) -> None:
        async with rig.host(call("add", a=1), "next") as host:
            host.tools.register(Work().add, approval=True)
            [approval] = (await host.agents.invoke("a", "go", session_id="s")).approvals
            same([await host.agents.cancel("s") for _ in range(2)], [True, False], "two cancels")
            same((await host.approvals.get(approval.id)).status, "withdrawn", "the approval")
            same((await host.agents.invoke("a", "more", session_id="s")).text, "next", "the next turn")

    @promises(CANCELLED)
    async def test_cancel_stops_a_detached_run(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), tools=[work.wait]) as host:
            run = await host.agents.start("a", "go")
            await until(lambda: work.waits)
            same((await host.agents.cancel(run.session_id), work.cancelled), (True, True), "the cancel and the tool")
            with refused("cancelled", "the result of a cancelled run"):
                await run.result()

    @promises(DETACHED)
    async def test_attach_goes_on_from_a_cursor(self, rig: Rig) -> None:
        async with rig.host("done") as host:
            same((await host.agents.invoke("a", "go", session_id="s")).text, "done", "the answer")
        async with rig.host() as host:
            view = await host.agents.attach("s", cursor=1)
            shown = [event.seq async for event in view if isinstance(event, SessionEvent)]
            end = (await host.sessions.tip("s")).seq
            same((shown, view.cursor), ([*range(1, end)], end), "the seqs shown, and the cursor")
            same((await view.result()).text, "done", "the answer in the next host")

    @promises(DETACHED)
    async def test_steering_and_follow_ups_reach_the_model(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), "one", "two", "three", tools=[work.wait]) as host:
            run = await host.agents.start("a", "go")
            await until(lambda: work.waits)
            run.follow_up("then")
            run.steer("now")
            work.opened.set()
            same((await run.result()).text, "two", "the answer")
            same([said(request)[-1][1] for request in rig.model.requests], ["go", "now", "then"], "the last messages")
            with refused("run_ended", "steering after the end"):
                run.steer("late")
            same((await host.agents.invoke("a", "late", session_id=run.session_id)).text, "three", "the next turn")
