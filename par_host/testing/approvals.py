"""The contract of the `approvals` service, which keeps people's decisions for the tool path."""

import asyncio
from dataclasses import replace
from typing import Any

from par_host import Approval, ApprovalPolicy, Context, Event, Host, RunContext, ToolRequest, plugin
from par_host.testing.agents.rig import ANNOUNCED, OWNED, Rig, ServiceContract, promises, refused, same, until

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
            with refused("approval_expired", "A late decision"):
                await host.approvals.decide(id, approve=True, by="ana")
            same((await review(host, None)).status, "expired", "its status")

    @promises(TOLD)
    async def test_a_handler_that_failed_is_told_again(self, rig: Rig) -> None:
        def fail(approval: Approval) -> None:
            raise ConnectionError("Nobody is there.")

        async with rig.host() as host:
            host.approvals.add_handler(fail)
            same((await review(host)).status, "pending", "the status after a handler failed")
        async with rig.host() as host:

            async def approve(approval: Approval) -> None:
                await host.approvals.decide(approval.id, approve=True, by="handler")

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
            host.events.publish(last := Event(session_id="s"))
            await until(lambda: last in seen)
        expected = [(f"approval/{what}", id) for what in ("requested", "escalated", "decided")]
        same([(event.type, event.approval_id) for event in seen[:-1]], expected, "the events")
