"""The contract of the `approvals` service, which keeps people's decisions for the tool path."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from par_host import (
    ALL_SCOPES,
    Approval,
    ApprovalPolicy,
    Context,
    Event,
    Host,
    ParError,
    RunContext,
    ToolRequest,
    Workflow,
    WorkflowStep,
    now_ms,
    plugin,
)
from par_host.testing.agents.rig import (
    ANNOUNCED,
    OWNED,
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

DURABLE = "The promise of durability (a call has one approval, which outlives the host and is bound to the call)"
FIRST = "The promise of one outcome (the first stands, and repeating it is harmless)"
ENTITLED = "The promise of entitlement (a decision needs the role and the scope, before the deadline)"
TOLD = "The promise of handlers (each hears of an approval at least once, and may decide it)"
DUE = "The promise of resuming (a decision with resume=True leaves the approval for a worker to claim)"
ANYONE = ApprovalPolicy()


async def review(host: Host, policy: ApprovalPolicy | None = ANYONE, id: str = "c1", tool: str = "pay") -> Approval:
    """With no policy, the run is a resumed one."""
    async with host.sessions.exclusive("s", create=True) as session:
        if not session.seq:
            session.append("user/message", {"content": "Pay."}, "append")
        call = ToolRequest(id, tool, {"amount": 5}, RunContext(session, resumed=policy is None))
        approval = await host.approvals.review(call, policy)
    assert approval, "review gave no approval"
    return approval


class ApprovalsContract(ServiceContract):
    """`mount` is the `[services.approvals]` table."""

    service = "approvals"

    @promises(DURABLE)
    async def test_a_decision_outlives_the_host(self, rig: Rig) -> None:
        async with rig.host() as host:
            asked = await review(host)
            same(await review(host), asked, "the approval when asked again")
        async with rig.host() as host:
            await host.approvals.decide(asked.id, approve=True, by="ana", arguments={"amount": 4})
        async with rig.host() as host:
            expected = replace(asked, status="approved", by="ana", arguments={"amount": 4})
            same(await review(host, None), expected, "the approval of a resumed call")
            with refused("approval_mismatch", "Another tool's use of it"):
                await review(host, tool="wipe")
            other = await review(host, id="c2")
            with refused("approval_mismatch", "Another tool's use of a pending one"):
                await review(host, id="c2", tool="wipe")
            same((await host.approvals.get(other.id)).status, "withdrawn", "what can no longer run")

    @promises(DURABLE)
    async def test_the_list_shows_what_is_pending(self, rig: Rig) -> None:
        async with rig.host() as host:
            first = await review(host)
            await asyncio.sleep(0.003)
            second = await review(host, id="c2")
            same(list(await host.approvals.list(session_id="s")), [first, second], "the list")
            same([*await host.approvals.list(session_id="t"), *await host.approvals.list(scope="x")], [], "others'")
            await host.approvals.withdraw("c1")
            await host.approvals.withdraw("absent")
            same(list(await host.approvals.list()), [second], "the list after a withdrawal")
            same([a.status for a in await host.approvals.list(pending=False)], ["withdrawn", "pending"], "statuses")

    @promises(DURABLE)
    async def test_it_says_what_was_asked_and_names_the_outermost_session(self, rig: Rig) -> None:
        async with rig.host() as host:
            approvals, outer, began = host.approvals, await host.sessions.create("s", scope="ana"), now_ms()
            run = RunContext(await host.sessions.create(parent=outer), parent=RunContext(outer), scope="ana")
            call = ToolRequest("c", "pay", {"amount": 5}, run)
            for resumed in False, True:
                same(await approvals.review(replace(call, run=replace(run, resumed=resumed)), None), None, "no policy")
            with refused("approval_required", "A call with no session"):
                await approvals.review(replace(call, run=RunContext()), ANYONE)
            it = await approvals.review(call, ApprovalPolicy(["a", "b"], 60, "Sure?", confirmation=True))
            assert it and began <= it.created_at <= now_ms(), f"review gave {it}"
            times = it.created_at, it.created_at + 60_000
            expected = Approval(
                it.id, "ana", "s", "pay", {"amount": 5}, "Sure?", ("a", "b"), *times, confirmation=True, call_id="c"
            )
            same([it, *await approvals.list(scope=ALL_SCOPES)], [expected] * 2, "the approval, and the list")
            with refused("approval_mismatch", "Another session's use of it"):
                await approvals.review(replace(call, run=RunContext(outer)), ANYONE)
            with refused("approval_not_found", "A session that is no approval"):
                await approvals.get("s", scope="ana")
            found = await approvals.escalate(it.id, to=["c"], by="bo", roles=["b"], reason="Big.", scope="ana")
            same(found, replace(it, roles=("c",), confirmation=False, by="bo", reason="Big."), "it, once escalated")
            decided = await approvals.decide(it.id, approve=False, by="cy", roles=["c"], reason="No.", scope="ana")
            same(decided, replace(found, status="rejected", by="cy", reason="No."), "it, once rejected")
            for id in "d", "d#1", "d#2", "e":
                await approvals.review(replace(call, id=id), ANYONE)
            await approvals.withdraw("d", scope="ana")
            same([it.call_id for it in await approvals.list(scope="ana")], ["e"], "what a withdrawal left")

    @promises(FIRST)
    async def test_a_malformed_decision_changes_nothing(self, rig: Rig) -> None:
        wrongs: list[dict[str, Any]] = [{"approve": "no"}, {"by": ""}, {"reason": None}, {"roles": [1]}]
        async with rig.host() as host:
            asked = await review(host)
            decide = partial(host.approvals.decide, asked.id, approve=True, by="ana")
            for wrong in *wrongs, {"approve": False, "arguments": {}}:
                with pytest.raises(ParError):
                    await decide(**wrong)
            for arguments in [1], {"a": {1}}, {"a": float("nan")}:
                with refused("invalid_arguments", f"The arguments {arguments}"):
                    await decide(arguments=arguments)  # type: ignore[arg-type]
            with pytest.raises(ParError):
                await host.approvals.escalate(asked.id, to=[], by="ana")
            same(await host.approvals.get(asked.id), asked, "the approval after refusals")

    @promises(ENTITLED)
    async def test_changed_arguments_must_fit_what_the_model_was_shown(self, rig: Rig) -> None:
        async with rig.host(ScriptedModel.call("add", a=1), "Done.") as host:
            host.tools.register((work := Work()).add, approval=True)
            [asked] = (await host.agents.invoke("a", "Go.", session_id="s", scope="ana")).approvals
            decide = partial(host.approvals.decide, asked.id, approve=True, by="bo", scope="ana")
            with refused("invalid_arguments", "Arguments that do not fit"):
                await decide(arguments={"a": "x"})
            await decide(arguments={"a": 2})
            await decide(arguments={"a": 2}, resume=True)
            assert (await host.sessions.tip("s", scope="ana")).wake_at, "a repeat with resume=True woke nobody"
            await host.agents.resume("s", scope="ana")
        same(work.added, [(2, 0)], "what ran")

    @promises(DURABLE)
    async def test_idle_gives_only_what_a_review_would_leave_alone(self, rig: Rig) -> None:
        steps = [WorkflowStep(approval="?", timeout=seconds) for seconds in (600, 600, 600, 60)]
        async with rig.host() as here, rig.host() as there:
            run = await here.workflows.run(Workflow(name="w", steps=[WorkflowStep(parallel=steps)]), run_id="r")
            header, ids = (await here.sessions.tip("r")).header, [it.id for it in run.approvals]
            for change in (
                (
                    lambda: there.approvals.decide(ids[0], approve=True, by="ana"),
                    lambda: there.approvals.escalate(ids[1], to=["boss"], by="ana"),
                    lambda: asyncio.sleep(0, pass_time(rig.stack, 100)),  # type: ignore[func-returns-value]
                )
                if hasattr(here.approvals, "idle")
                else ()
            ):
                await here.approvals.idle(header, ids)
                await change()
                for id, it in (await here.approvals.idle(header, [*ids, "absent"])).items():
                    same((it, it.status), (await there.approvals.get(id), "pending"), "an idle approval")

    @promises(TOLD)
    async def test_a_handler_hears_once_of_a_request_and_of_each_escalation(self, rig: Rig) -> None:
        heard: list[Approval] = []
        async with rig.host() as host:
            host.approvals.add_handler(heard.append)
            for roles in (), ("a",), ("b",):
                id = (await review(host, ApprovalPolicy(expires_in=600))).id
                if roles:
                    await host.approvals.escalate(id, to=roles, by="ana", roles=["a"])
                it = await review(host, None)
                same((await host.sessions.tip(id)).wake_at, it.expires_at, "when a worker must look at it")
        same([tuple(it.roles) for it in heard], [(), ("a",), ("b",)], "the roles in what the handler heard")

    @promises(FIRST)
    async def test_the_first_decision_wins(self, rig: Rig) -> None:
        async with rig.host() as host:
            id = (await review(host)).id
            rivals = (host.approvals.decide(id, approve=bool(n % 2), by=f"p{n}") for n in range(4))
            won = [it for it in await asyncio.gather(*rivals, return_exceptions=True) if isinstance(it, Approval)]
            same(len(won), 1, "the number of winners")
            await host.approvals.withdraw("c1")
            again = await host.approvals.decide(id, approve=won[0].status == "approved", by=str(won[0].by))
            same(again, won[0], "the same decision again")
            with refused("already_decided", "A late escalation"):
                await host.approvals.escalate(id, to=["boss"], by="ana")

    @promises(ENTITLED)
    async def test_roles_and_scope_are_enforced(self, rig: Rig) -> None:
        async with rig.host() as host:
            asked, approvals = await review(host, ApprovalPolicy(["manager"])), host.approvals
            with refused("role_required", "A clerk's decision"):
                await approvals.decide(asked.id, approve=True, by="ana", roles=["clerk"])
            with refused("role_required", "A clerk's escalation"):
                await approvals.escalate(asked.id, to=["clerk"], by="ana", roles=["clerk"])
            with refused("approval_not_found", "Another scope's decision"):
                await approvals.decide(asked.id, approve=True, by="ana", roles=["manager"], scope="other")
            same(await approvals.get(asked.id), asked, "the approval after refusals")
            await approvals.escalate(asked.id, to=["owner"], by="ana", roles=["manager"])
            with refused("role_required", "The earlier role's decision"):
                await approvals.decide(asked.id, approve=True, by="ana", roles=["manager"])
            same((await approvals.decide(asked.id, approve=False, by="bo", roles=["owner"])).status, "rejected", "it")

    @promises(ENTITLED)
    async def test_nobody_decides_after_the_deadline(self, rig: Rig) -> None:
        async with rig.host() as host:
            id = (await review(host, ApprovalPolicy(expires_in=0.01))).id
            await asyncio.sleep(0.02)
            same(
                ((await host.approvals.get(id)).status, [*await host.approvals.list()]),
                ("expired", []),
                "it, and the list",
            )
            with refused("approval_expired", "A late decision"):
                await host.approvals.decide(id, approve=True, by="ana")
            same((await review(host, None)).status, "expired", "its status")

    @promises(TOLD)
    async def test_a_handler_that_failed_is_told_again(self, rig: Rig) -> None:
        def fail(approval: Approval) -> None:
            raise ConnectionError("Nobody is there.")

        async with rig.host() as host:
            host.approvals.add_handler(fail)
            same((it := await review(host)).status, "pending", "the status after a handler failed")
            await host.approvals.escalate(it.id, to=["boss"], by="ana")
        async with rig.host() as host:

            async def approve(approval: Approval) -> None:
                await host.approvals.decide(approval.id, approve=True, by="handler", roles=["boss"])

            undo = host.approvals.add_handler(approve)
            same((await review(host, None)).status, "approved", "the status after a handler decided")
            undo()
            same((await review(host, id="c2")).status, "pending", "the status after the undo")

    @promises(OWNED)
    async def test_a_handler_goes_with_its_plugin(self, rig: Rig) -> None:
        heard: list[Approval] = []

        @plugin(requires=["approvals"])
        def listener(ctx: Context) -> None:
            ctx.approvals.add_handler(heard.append)

        @plugin(requires=["approvals", "sessions"])
        def outliver(ctx: Context) -> None:
            ctx.on_stop(lambda: review(ctx, id="c2"))  # type: ignore[arg-type]

        async with rig.host(plugins=[outliver, listener]) as host:
            asked = await review(host)
        same(heard, [asked], "what the handler heard")

    @promises(DUE)
    async def test_resume_makes_it_due(self, rig: Rig) -> None:
        async with rig.host() as host:
            id = (await review(host)).id
            await host.approvals.decide((await review(host, id="c2")).id, approve=True, by="ana")
            same(await host.sessions.claim("approval"), None, "what is due without resume")
            await host.approvals.decide(id, approve=True, by="ana", resume=True)
            claimed = await host.sessions.claim("approval")
            assert claimed, "nothing is due"
            claimed.append("worker/resumed", {}, status="completed")
            approval = await host.approvals.get(claimed.id)
            same((approval.id, approval.session_id, approval.status), (id, "s", "approved"), "what a worker finds")

    @promises(ANNOUNCED)
    async def test_each_change_is_published_once(self, rig: Rig) -> None:
        seen: list[Any] = []
        async with rig.host() as host:
            host.events.subscribe(Event, seen.append, session_id="s")
            id = (await review(host)).id
            await review(host)
            await host.approvals.escalate(id, to=["owner"], by="ana")
            for _ in range(2):
                await host.approvals.decide(id, approve=True, by="bo", roles=["owner"])
            await review(host, ApprovalPolicy(expires_in=60), id="c2")
            pass_time(rig.stack, 100)
            late = (await review(host, None, id="c2")).id
            host.events.publish(last := Event(session_id="s"))
            await until(lambda: last in seen)
        expected = [(f"approval/{what}", id) for what in ("requested", "escalated", "decided")]
        expected += [("approval/requested", late), ("approval/expired", late)]
        same([(event.type, event.approval_id) for event in seen[:-1]], expected, "the events")
        facts = {it.tool for it in seen[:-1]}, seen[0].call_id, [*seen[1].to], seen[1].by, seen[2].approved, seen[2].by
        same(facts, ({"pay"}, "c1", ["owner"], "ana", True, "bo"), "their facts")
