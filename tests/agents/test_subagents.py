import asyncio

import pytest

from par_host import Message, ModelResponse, ToolContext, Usage
from support.agents import Gate, call, cancelled, logged, running, said

ASK = call("b", input="Dig")
TEAM = {
    "a": {"model": "mock/m", "tools": ["b"]},
    "b": {"model": "mock/m", "tools": ["*"], "as_tool": True, "description": "Digs."},
}


def costing(tokens, *reply):
    if isinstance(reply[0], str):
        return ModelResponse(Message("assistant", reply), "stop", Usage(tokens, 0))
    return ModelResponse(Message("assistant", tool_calls=reply), "tool_calls", Usage(tokens, 0))


async def test_a_child_has_lineage_scope_and_deps_and_its_usage_counts_once():
    async def who(tool: ToolContext) -> str:
        return f"{tool.scope} {tool.deps}"

    steps = costing(1, ASK), costing(10, call("who")), costing(100, "Found."), costing(1000, "Done.")
    async with running(*steps, tools=[who], agents=TEAM) as (host, model):
        result = await host.agents.invoke("a", "Go", session_id="s", scope="ana", deps="spade")
        assert (result.usage, await host.agents.resume("s", scope="ana")) == (Usage(1111, 0), result)
    parent, child, second, last = model.requests
    header = child.run.session.header
    assert (header.scope, header.depth, header.parent) == ("ana", 1, "s")
    assert (parent.tools[0].description, [tool.name for tool in child.tools]) == ("Digs.", ["who"])
    assert said(child) == [("user", "Dig")]
    assert (second.messages[-1].text, last.messages[-1].text) == ("ana spade", "Found.")


@pytest.mark.parametrize("depth", [0, 2])
async def test_nesting_ends_at_max_depth(depth):
    def dig(request):
        return request.messages[-1].text if request.messages[-1].role == "tool" else ASK

    agents = {**TEAM, "b": {**TEAM["b"], "tools": ["b"]}}
    async with running(*[dig] * 20, agents=agents, services={"agents": {"max_depth": depth}}) as (host, model):
        assert f"only {depth} deep" in (await host.agents.invoke("a", "Go")).text
    assert len(model.requests) == 2 * (depth + 1)


async def test_a_childs_deltas_are_kept_apart():
    async with running(ASK, "Found it.", "Done.", agents=TEAM) as (host, _), host.agents.stream("a", "Go") as run:
        events = [event async for event in run]
    inner = [(e.agent, e.event.text) for e in events if e.type == "child_event" and e.event.type == "text_delta"]
    assert inner == [("b", "Found "), ("b", "it.")]
    assert [event.text for event in events if event.type == "text_delta"] == ["Done."]


async def test_a_childs_approval_surfaces_and_outlives_the_host():
    ran = []

    async def look() -> None:
        ran.append("look")

    async def pay() -> None:
        ran.append("pay")

    async with running(costing(1, ASK), costing(10, call("look"), call("pay")), tools=[look], agents=TEAM) as (host, _):
        host.tools.register(pay, approval=True)
        waiting = await host.agents.invoke("a", "Go", session_id="s", scope="ana")
        assert (await host.agents.resume("s", scope="ana")).approvals == waiting.approvals
    [approval] = waiting.approvals
    assert (waiting.status, approval.tool, approval.session_id, ran) == ("waiting", "pay", "s", ["look"])
    async with running(costing(100, "Paid."), costing(1000, "Done."), tools=[look], agents=TEAM) as (host, _):
        host.tools.register(pay, approval=True)
        await host.approvals.decide(approval.id, approve=True, by="boss", scope="ana")
        result = await host.agents.resume("s", scope="ana")
    assert (result.text, result.usage, ran) == ("Done.", Usage(1111, 0), ["look", "pay"])


async def test_cancelling_a_waiting_parent_withdraws_the_childs_approval():
    async with running(ASK, call("wait"), agents=TEAM) as (host, model):
        host.tools.register(Gate().wait, approval=True)
        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        assert await host.agents.cancel("s")
        assert (await host.approvals.get(approval.id)).status == "withdrawn"
        assert (await logged(host, model.requests[1].run.session.id, "turn/end"))[-1].data["status"] == "cancelled"


async def test_cancellation_reaches_the_child():
    gate = Gate()
    async with asyncio.timeout(10), running(ASK, call("wait"), tools=[gate.wait], agents=TEAM) as (host, model):
        task = asyncio.create_task(host.agents.invoke("a", "Go"))
        await gate.entered.wait()
        await cancelled(task)
        assert gate.cancelled
        assert (await logged(host, model.requests[1].run.session.id, "turn/end"))[-1].data["status"] == "cancelled"


async def test_concurrent_calls_share_no_state():
    together = asyncio.Barrier(4)

    async def reply(request):
        if request.run.agent == "b":
            await together.wait()
            return f"{request.instructions}{request.run.deps}{''.join(m.text for m in request.messages)}"
        results = [message.text for message in request.messages if message.role == "tool"]
        return " ".join(results) or [call("b", input="x"), call("b", input="y")]

    agents = {**TEAM, "b": {**TEAM["b"], "instructions": "{{n}}"}}
    async with asyncio.timeout(10), running(*[reply] * 8, agents=agents) as (host, _):
        calls = [{"agent": "a", "input": "Go", "deps": n, "variables": {"n": n}} for n in (1, 2)]
        assert [result.text for result in await host.agents.invoke_parallel(calls)] == ["11x 11y", "22x 22y"]


async def test_parallel_results_keep_their_order_within_the_limit():
    live, seen, last = set(), [], asyncio.Event()

    async def echo(request):
        live.add(text := request.messages[-1].text)
        seen.append(len(live))
        if text == "3":
            last.set()
        await (last.wait() if text == "0" else asyncio.sleep(0.02))
        live.remove(text)
        return text + request.run.scope

    async with asyncio.timeout(10), running(*[echo] * 4) as (host, _):
        results = await host.agents.invoke_parallel([("a", str(n)) for n in range(4)], max_concurrency=2, scope="x")
        assert await host.agents.invoke_parallel([]) == []
    assert ([result.text for result in results], max(seen)) == (["0x", "1x", "2x", "3x"], 2)
