"""A decider's arguments meet the guards that the model's did, wherever the call is made."""

from contextlib import asynccontextmanager
from itertools import count

import pytest

from par_host import ApprovalPolicy, Host, ParError, ToolError, ToolResult
from par_host.testing import ScriptedModel
from par_host.testing.workflows.rig import flow

ASKED = {"to": "ben", "amount": 50}


class Model:
    """It calls its one tool, and then repeats the result."""

    async def complete(self, request):
        last, name = request.messages[-1], request.tools[0].name
        step = (
            last.text
            if last.role == "tool"
            else ScriptedModel.call(name, **ASKED if name == "pay" else {"input": "Go"})
        )
        return await ScriptedModel(step).complete(request)


def policy(call):
    if call.arguments["to"] == "eve":
        raise ToolError("Eve is barred.")
    return ApprovalPolicy(["manager" if call.arguments["amount"] > 100 else "clerk"])


@asynccontextmanager
async def started(paid, guard):
    agents = {"a": {"tools": ["pay"], "as_tool": True}, "boss": {"tools": ["a"]}}
    tree = {"agents": {name: {"model": "mock/m", **more} for name, more in agents.items()}}
    async with Host.from_dict(tree, instances={"providers.mock": Model()}) as host:

        @host.tools.register(approval=policy)
        async def pay(to: str, amount: int, nonce: int = 0) -> str:
            paid.append((to, amount, nonce) if nonce else (to, amount))
            return "Paid."

        @host.hooks.add
        async def wrap_tool_call(call, call_next):
            return (call.name == "pay" and guard(call.arguments)) or await call_next(call)

        yield host


async def decided(changes, guard=lambda arguments: None, *, where="turn", roles=("clerk",), at_once=False):
    """What was paid, and what the run says. Unless `at_once`, another host goes on after the decision."""
    paid = []

    async def decide(approval):
        arguments = None if changes is None else {**approval.arguments, **changes}
        await host.approvals.decide(approval.id, approve=True, by="ana", roles=roles, arguments=arguments)

    try:
        async with started(paid, guard) as host:
            if at_once:
                host.approvals.add_handler(decide)
            if where == "step":
                result = await host.workflows.run(flow({"tool": "pay", "args": ASKED}), run_id="s")
            else:
                result = await host.agents.invoke("a" if where == "turn" else "boss", "Go", session_id="s")
            for approval in () if at_once else result.approvals:
                await decide(approval)
        if not at_once:
            async with started(paid, guard) as host:
                result = await (host.workflows if where == "step" else host.agents).resume("s")
    except ParError as error:  # A step that is refused fails its run.
        return paid, error.message
    assert result.status == "completed"
    return paid, result.output if where == "step" else result.text


def guard(arguments):
    arguments["amount"] = min(arguments["amount"], 80)
    return arguments["to"] == "mal" and ToolResult("Mal is barred.", True, "permission_denied")


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("where", ["turn", "sub-agent", "step"])
@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({"to": "mal"}, [], "Mal is barred"),
        ({"to": "eve"}, [], "Eve is barred"),
        ({"amount": 999}, [("ben", 80)], "Paid."),
    ],
)
async def test_hooks_and_the_policy_refuse_or_rewrite_them(where, at_once, changes, expected, words):
    paid, said = await decided(changes, guard, where=where, at_once=at_once)
    assert paid == expected and words in said
    assert ("[Approved with changed arguments" in said) == (where != "step")


@pytest.mark.parametrize(("roles", "expected"), [(["clerk"], []), (["clerk", "manager"], [("ben", 999)])])
async def test_the_decider_needs_the_role_that_they_call_for(roles, expected):
    paid, said = await decided({"amount": 999}, roles=roles)
    assert paid == expected and ("Paid." if expected else "'manager'") in said


async def test_an_escalation_still_stands_for_the_role_that_was_asked_for():
    async with started(paid := [], guard) as host:
        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        await host.approvals.escalate(approval.id, to=["owner"], by="ana", roles=["clerk"])
        for _ in range(2):
            await host.approvals.decide(
                approval.id, approve=True, by="o", roles=["owner"], arguments=ASKED | {"amount": 9}
            )
        await host.agents.resume("s")
    assert paid == [("ben", 9)]


@pytest.mark.parametrize(("changes", "expected"), [({"to": "cy"}, [("cy", 100)]), ({"amount": 30}, [])])
async def test_no_value_is_converted_twice(changes, expected):
    paid, said = await decided(changes, lambda arguments: arguments.update(amount=2 * arguments["amount"]))
    assert paid == expected and ("Paid." if expected else "not started") in said


@pytest.mark.parametrize("changes", [None, {}, {"amount": 9}])
async def test_what_a_hook_makes_anew_each_time_is_no_change_of_the_decider(changes):
    numbers = count(1)
    paid, _ = await decided(changes, lambda arguments: arguments.update(nonce=next(numbers)))
    assert paid == [("ben", 9 if changes else 50, 1)]


async def test_what_the_decider_left_alone_runs_as_shown_though_a_hooks_rate_has_moved():
    percents = [200]

    def convert(arguments):
        arguments["amount"] = arguments["amount"] * (percents.pop() if percents else 150) // 100

    paid, _ = await decided({"to": "cy"}, convert)
    assert paid == [("cy", 100)]


async def test_what_a_hook_works_out_from_a_changed_value_follows_it():
    paid, _ = await decided({"amount": 9}, lambda arguments: arguments.update(nonce=arguments["amount"] + 1))
    assert paid == [("ben", 9, 10)]


async def test_no_hook_brings_back_the_value_that_the_decider_turned_down():
    paid, said = await decided({"amount": 40}, lambda arguments: arguments.update(amount=70))
    assert paid == [] and "undoes the decider's change of amount" in said


async def test_a_hook_that_converts_can_leave_the_deciders_value_alone():
    async with started(paid := [], lambda arguments: None) as host:

        @host.hooks.add
        async def wrap_tool_call(call, call_next):
            call.arguments["amount"] *= 1 if "amount" in call.decided else 2
            return await call_next(call)

        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        await host.approvals.decide(
            approval.id, approve=True, by="ana", roles=["clerk"], arguments=ASKED | {"amount": 30}
        )
        await host.agents.resume("s")
    assert approval.arguments["amount"] == 100 and paid == [("ben", 30)]
