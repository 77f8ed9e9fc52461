"""The approvals service and the tool path together, driven as the loop drives them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from par_host import (
    ApprovalPolicy,
    Host,
    Message,
    ModelResponse,
    ParError,
    RunContext,
    ToolCall,
    ToolResult,
    Usage,
    plugin,
)
from par_host.testing import ScriptedModel


class Desk:
    def __init__(self, host, session):
        self.host, self.session, self.approvals, self.paid, self.shown = host, session, host.approvals, [], []

    def pay(self, amount: int = 1000):
        self.paid.append(amount)
        return amount

    async def call(self, amount=500, *, id="c", name="pay", **run):
        run = RunContext(**{"session": self.session, "emit": self.shown.append} | run)
        return await self.host.tools.call(name, {} if amount is None else {"amount": amount}, run=run, call_id=id)

    async def ask(self, *given, **more):
        [approval] = (await self.call(*given, **more)).waiting_for
        return approval


@asynccontextmanager
async def desk(approval=True, *, rules=None, wrapper=None, **settings):
    def hooks(ctx):
        if wrapper:

            @ctx.hooks.add
            async def wrap_tool_call(call, call_next):
                return await wrapper(call, call_next)

    services = {"session_storage": {"use": "memory"}, "approvals": {"tools": rules or {}}}
    async with Host.from_dict({"services": services, "plugins": {"hooks": {"use": plugin(hooks)}}}) as host:
        it = Desk(host, await host.sessions.create("s"))
        host.tools.register(it.pay, approval=approval, **settings)
        yield it


async def test_two_approvals_across_restarts_run_only_what_was_approved_and_no_sibling_twice():
    ran = []

    @asynccontextmanager
    async def started(*replies):
        tree = {"agents": {"a": {"model": "mock/m", "tools": ["*"]}}}
        async with Host.from_dict(tree, instances={"providers.mock": ScriptedModel(*replies)}) as host:
            host.tools.register(lambda: ran.append("bump"), name="bump")
            host.tools.register(lambda amount: ran.append(amount), name="pay", approval=True)
            yield host

    asked = [("bump", "{}"), ("pay", '{"amount": 5}'), ("pay", '{"amount": 500}')]
    calls = tuple(ToolCall(name, arguments, "same", "same") for name, arguments in asked)
    async with started(ModelResponse(Message("assistant", tool_calls=calls))) as host:
        assert (await host.agents.invoke("a", "Go", session_id="s")).status == "waiting"
    async with started() as host:
        ids = {approval.arguments["amount"]: approval.id for approval in await host.approvals.list()}
        twice = await asyncio.gather(*(host.approvals.decide(ids[500], approve=False, by="ana") for _ in "12"))
        assert twice[0] == twice[1]
        assert (await host.agents.resume("s")).status == "waiting"
    async with started("Done.") as host:
        await host.approvals.decide(ids[5], approve=True, by="ana")
        assert (await host.agents.resume("s")).text == "Done."
    assert ran == ["bump", 5]


async def test_no_wrapper_can_swallow_a_wait_and_nothing_is_logged_or_shown():
    async def swallow(call, call_next):
        await call_next(call)
        call.arguments = {"amount": 1}
        await call_next(call)
        raise RuntimeError

    async with desk(lambda call: call.arguments["amount"] > 100, wrapper=swallow) as it:
        approval = await it.ask()
        assert (it.paid, it.shown, it.session.seq) == ([], [], 0)
        tip = await it.host.sessions.tip(approval.id)
        assert (tip.header.kind, tip.header.parent, tip.status, tip.wake_at) == ("approval", "s", "waiting", None)


@pytest.mark.parametrize(
    ("changed", "settings", "paid", "content"),
    [
        (None, {}, [500], '{"amount":500}]\n500'),
        ({"amount": 7}, {}, [7], '{"amount":7}]\n7'),
        ({"amount": 7}, {"output_schema": int}, [7], "amount]\n7"),
        ({"amount": "x"}, {}, [], "amount]\nInvalid arguments."),
    ],
)
async def test_what_runs_is_what_was_recorded_whatever_the_policy_now_says(changed, settings, paid, content):
    async with desk(lambda call: not call.run.resumed, **settings) as it:
        asked = {"content": "", "tool_calls": [{"id": "c", "name": "pay", "arguments": "{}"}]}
        it.session.append("assistant/message", asked, "append")
        id = (await it.ask()).id
        assert (await it.ask(resumed=True)).id == id
        await it.approvals.decide(id, approve=True, by="ana", arguments=changed)
        assert (await it.call(999, resumed=True)).content.startswith(f"[Approved with changed arguments: {content}")
        assert it.paid == paid


async def test_an_approval_serves_no_other_session_and_names_the_outermost():
    async with desk() as it:
        child = await it.host.sessions.create(parent=it.session)
        approval = await it.ask(session=child, parent=RunContext(it.session))
        assert (approval.session_id, (await it.host.sessions.tip(approval.id)).header.parent) == ("s", child.id)
        assert (await it.call(session=it.session, resumed=True)).code == "approval_mismatch"
        [own] = (await it.call(session=await it.host.sessions.create(scope="other"), resumed=True)).waiting_for
        assert (own.id, own.scope) == (approval.id, "other")
        assert await it.approvals.list() == [approval]


async def test_rules_and_the_tools_policy_all_hold():
    rules = {"p*": True, "pay": {"roles": ["finance"], "expires_in": 60}, "*": False}
    async with desk(ApprovalPolicy(["manager"], 3600), rules=rules) as it:
        approval = await it.ask()
        assert (await it.host.sessions.tip(approval.id)).wake_at == approval.expires_at == approval.created_at + 60_000
        for roles in (["manager"], ["finance"]):
            with pytest.raises(ParError, match="'manager', and also 'finance'"):
                await it.approvals.decide(approval.id, approve=True, by="ana", roles=roles)
        await it.approvals.decide(approval.id, approve=True, by="ana", roles=["manager", "finance"])
        for name in ("post", "get"):
            it.host.tools.register(it.pay, name=name)
        assert (await it.call(name="post", id="2")).waiting_for
        assert (await it.call(name="get", id="3")).content == "500"


async def test_expiry_and_withdrawal_are_error_results(pass_time):
    async with desk(lambda call: ApprovalPolicy(expires_in=call.arguments["amount"] * 60)) as it:
        late, dropped = await it.ask(1), await it.ask(id="d")
        await it.approvals.withdraw("d")
        pass_time(61)
        assert [(await it.call(id=id, resumed=True)).code for id in "cd"] == ["approval_expired", "approval_withdrawn"]
        tips = [await it.host.sessions.tip(approval.id) for approval in (late, dropped)]
        assert [(tip.status, tip.wake_at) for tip in tips] == [("completed", None), ("cancelled", None)]


async def test_an_escalation_that_is_cut_off_falls_due_and_is_told_on_resume():
    async with desk() as it:
        heard, asking = [], asyncio.Event()
        it.approvals.add_handler(lambda approval: heard.append(approval.roles))
        id = (await it.ask()).id
        undo = it.approvals.add_handler(lambda approval: asking.set() or asyncio.sleep(60))
        task = asyncio.create_task(it.approvals.escalate(id, to="owner", by="ana"))
        await asking.wait()
        task.cancel()
        undo()
        assert (await it.host.sessions.tip(id)).wake_at
        for _ in range(2):
            await it.ask(resumed=True)
        assert (heard, (await it.host.sessions.tip(id)).wake_at) == ([(), ("owner",), ("owner",)], None)


async def test_a_repeat_does_not_wait_for_the_worker_that_holds_the_lease():
    async with desk() as it:
        id = (await it.ask()).id
        first = await it.approvals.decide(id, approve=True, by="ana", resume=True)
        async with it.host.sessions.exclusive(id):
            assert await it.approvals.decide(id, approve=True, by="ana", resume=True) == first
            assert (await it.call(resumed=True)).content == "500"


@pytest.mark.parametrize("enabled", [True, False])
async def test_with_no_session_or_no_service_only_the_tools_that_need_approval_are_refused(enabled):
    services = {"approvals": {"enabled": enabled}, "agents": {"enabled": False}, "workflows": {"enabled": False}}
    async with Host.from_dict({"services": services}) as host:
        host.tools.register(lambda big: "ran", name="t", approval=lambda call: call.arguments["big"])
        assert [(await host.tools.call("t", {"big": big})).code for big in (True, False)] == ["approval_required", None]


async def test_a_tools_own_wait_and_usage_survive_a_wrapper():
    async def rebuild(call, call_next):
        return ToolResult((await call_next(call)).content)

    async with desk(wrapper=rebuild) as it:
        approval, register = await it.ask(), it.host.tools.register
        for name in ("once", "again"):
            register(lambda: ToolResult("", waiting_for=[approval]), name=name, idempotent=name == "again")
        assert await it.ask(None, name="again", id="1") == approval
        assert [event.type for event in await it.session.snapshot_events()] == ["tool/call"]
        assert not (await it.call(None, name="once", id="2")).waiting_for
        register(lambda: ToolResult(7, usage=Usage(3, 4)), name="spend")
        assert await it.call(None, name="spend", id="3") == ToolResult("7", usage=Usage(3, 4))
        assert (await it.session.snapshot_events())[-1].data["usage"] == {"input_tokens": 3, "output_tokens": 4}
