import asyncio

import pytest

from par_host import ClientCall, File, ToolResult, plugin
from support.agents import call, failing, logged, running, said

PICK = {"name": "pick_date", "description": "Ask for a date.", "parameters": {"type": "object", "properties": {}}}


async def clock() -> str:
    return "Noon."


async def wait(host, **more):
    result = await host.agents.invoke("a", "Book this.", session_id="s", client_tools=[PICK], **more)
    assert result.status == "waiting"
    return result.client_calls


async def test_the_turn_waits_and_another_host_continues_it_once():
    async with running([call("clock"), call("pick_date", near="May")], tools=[clock]) as (host, model):
        [asked] = await wait(host, request_id="r")
        assert asked == ClientCall(asked.id, "pick_date", {"near": "May"})
        assert [tool.name for tool in model.requests[0].tools] == ["clock", "pick_date"]
        assert (await (await host.agents.attach("s")).result()).client_calls == (asked,)
        assert await wait(host, request_id="r") == (await host.agents.resume("s")).client_calls == (asked,)
    async with running("Booked.", tools=[clock]) as (one, model), running("Booked.", tools=[clock]) as (other, second):
        resumes = [each.agents.resume("s", tool_results={asked.id: "2027-01-04"}) for each in (one, other)]
        ends = await asyncio.gather(*resumes, return_exceptions=True)
        assert sorted(getattr(end, "code", None) or end.text for end in ends) == ["Booked.", "call_answered"]
        [request] = model.requests + second.requests
        assert said(request)[-2:] == [("tool", "Noon."), ("tool", "2027-01-04")]
        assert [tool.name for tool in request.tools] == ["clock", "pick_date"]


async def test_results_may_come_one_at_a_time_as_values_or_errors_and_a_bad_one_changes_nothing():
    async with running([call("pick_date"), call("pick_date")], "Done.") as (host, model):
        first, second = await wait(host)
        seq = (await host.sessions.tip("s")).seq
        for code, results in [
            ("unknown_call", {first.id: "x", "call_other": "y"}),
            ("invalid_client_tools", {first.id: object()}),
            ("invalid_client_tools", {first.id: "x" * 1_000_001}),
            ("invalid_client_tools", [first.id]),
        ]:
            with failing(code):
                await host.agents.resume("s", tool_results=results)
        assert (await host.sessions.tip("s")).seq == seq
        assert (await host.agents.resume("s", tool_results={second.id: {"day": 4}})).client_calls == (first,)
        await host.agents.resume("s", tool_results={first.id: ToolResult("Closed.", is_error=True)})
        results = model.requests[-1].messages[-2:]
        assert [(each.text, each.is_error) for each in results] == [("Closed.", True), ('{"day":4}', False)]


async def test_a_client_cannot_answer_a_call_that_waits_for_an_approval():
    async with running([call("pay"), call("pick_date")], "Done.") as (host, _):
        host.tools.register(lambda: "Paid.", name="pay", approval=True)
        [asked] = await wait(host)
        [approval] = await host.approvals.list()
        [pay, _] = (await logged(host, "s", "assistant/message"))[0].data["tool_calls"]
        with failing("unknown_call"):
            await host.agents.resume("s", tool_results={pay["id"]: "Paid."})
        assert (await host.agents.resume("s", tool_results={asked.id: "May"})).approvals == (approval,)
        await host.approvals.decide(approval.id, approve=True, by="bo")
        assert (await host.agents.resume("s")).text == "Done."


async def test_a_result_is_masked_before_it_is_logged():
    plugins = {"pii_mask": {}, "arg_validation": {}, "output_validation": {}}
    async with running(call("pick_date"), "Done.", plugins=plugins) as (host, _):
        [asked] = await wait(host)
        await host.agents.resume("s", tool_results={asked.id: "Ask ana@example.com."})
        assert "ana@" not in str(await host.sessions.read("s"))


@pytest.mark.parametrize("name", ["clock", "transfer_to_a", "added"])
async def test_a_client_tool_never_shadows_one_of_the_agents(name):
    @plugin
    def adding(ctx):
        @ctx.hooks.add
        def prepare_turn(turn):
            turn.tools.append(type(turn.tools[0])("added", "", {}))

    tables = {"agent": {"handoffs": ["a"]}, "plugins": {"adding": {"use": adding}}}
    async with running(tools=[clock], **tables) as (host, _):
        with failing("client_tool_conflict"):
            await host.agents.invoke("a", "Hi", session_id="s", client_tools=[{"name": name}])
        assert [id async for id in host.sessions.ids()] == []


async def test_ask_user_and_declared_tools_are_offered_only_where_a_client_can_answer():
    agents = {
        "a": {"model": "mock/m", "tools": ["ask_user", "b"], "client_tools": [PICK]},
        "b": {"model": "mock/m", "tools": ["ask_user"], "as_tool": True},
        "c": {"model": "mock/m", "tools": ["*"]},
    }
    steps = call("b", input="Look."), "Seen.", call("ask_user", question="Which?"), "That one.", "Hi."
    async with running(*steps, agents=agents) as (host, model):
        assert await host.agents.check("a") == []
        [asked] = (await host.agents.invoke("a", "Hi", session_id="s")).client_calls
        assert (asked.name, asked.arguments) == ("ask_user", {"question": "Which?"})
        async with host.agents.stream_resume("s", tool_results={asked.id: "This."}) as run:
            assert [event.type async for event in run][:3] == ["tool_finished", "step_started", "text_delta"]
        await host.agents.invoke("c", "Hi")
        offered = [[tool.name for tool in request.tools] for request in model.requests]
        assert (offered[0], offered[1], offered[-1]) == (["b", "ask_user", "pick_date"], [], ["b"])


async def test_a_result_with_another_file_is_no_repeat():
    async with running(call("pick_date"), "Read.") as (host, _):
        [asked] = await wait(host)

        def send(data):
            file = File.from_bytes(data, "text/plain", name="date.txt")
            return host.agents.resume("s", tool_results={asked.id: ToolResult("Here.", files=[file])}, request_id="r")

        assert (await send(b"May")).text == (await send(b"May")).text == "Read."
        with failing("call_answered"):
            await send(b"June")
