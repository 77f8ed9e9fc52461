import asyncio

import pytest

from par_host import (
    Agent,
    Event,
    Message,
    ModelResponse,
    ParError,
    ToolCall,
    Usage,
)
from support.agents import call, failing, logged, running, said


async def add(a: int, b: int) -> int:
    return a + b


def reply(text="", calls=(), finish="stop", usage=None):
    return ModelResponse(Message("assistant", (text,), tool_calls=tuple(calls)), finish, usage)


async def test_a_turn_calls_a_tool_and_answers():
    async with running(call("add", a=1, b=2), "It is 3.", tools=[add]) as (host, model):
        result = await host.agents.invoke("a", "1+2?")
        assert (result.text, result.status, result.finish) == ("It is 3.", "completed", "stop")
        assert said(model.requests[1]) == [("user", "1+2?"), ("assistant", ""), ("tool", "3")]
        assert [event.type for event in await logged(host, result.session_id)] == [
            "turn/start",
            "user/message",
            "request/header",
            "assistant/message",
            "tool/call",
            "tool/result",
            "assistant/message",
            "turn/end",
        ]


async def test_every_request_can_be_rebuilt_from_the_log():
    settings = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 9, "stop": ["x"]}
    agent = {"instructions": "Add.", **settings}
    async with running(call("add", a=1, b=2), "3", "same", "other", tools=[add], agent=agent) as (host, model):
        host.agents.register(Agent(name="b", model="mock/n"))
        for name in "aab":
            await host.agents.invoke(name, "go", session_id="s")
        events = await logged(host, "s")
    assert model.requests[0].settings == settings
    requests, texts, headers = iter(model.requests), [], []
    for event in events:
        if event.type == "request/header":
            headers.append(event.data)
        if event.type == "assistant/message":
            request = next(requests)
            assert [text for _, text in said(request)] == texts
            assert event.data["model"] == request.model
            assert headers[-1] == {
                "model": request.model,
                "instructions": request.instructions,
                "tools": [
                    {"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools
                ],
                "settings": request.settings,
            }
        if event.surface_intent:
            texts.append(event.data["content"])
    assert len(headers) == 2


async def test_parallel_calls_overlap_and_their_results_keep_call_order():
    second_done = asyncio.Event()

    async def first() -> str:
        await second_done.wait()
        await asyncio.sleep(0.01)
        return "first"

    async def second() -> str:
        second_done.set()
        return "second"

    async with running([call("first"), call("second")], "ok", tools=[first, second]) as (host, model):
        await host.agents.invoke("a", "go", session_id="s")
        assert [event.data["content"] for event in await logged(host, "s", "tool/result")] == ["second", "first"]
    assert said(model.requests[1])[2:] == [("tool", "first"), ("tool", "second")]


async def test_the_iteration_limit_ends_the_turn_and_resume_goes_on():
    steps = call("add", a=1, b=1), call("add", a=2, b=2), "enough"
    async with running(*steps, tools=[add], agent={"max_iterations": 2}) as (host, model):
        with failing("iteration_limit"):
            await host.agents.invoke("a", "go", session_id="s")
        assert len(model.requests) == 2
        assert [event.data.get("code") for event in await logged(host, "s", "tool/result")] == [None, "not_started"]
        assert (await host.agents.resume("s")).text == "enough"


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_the_calls_of_a_response_that_was_cut_short_never_run(finish):
    async with running(reply("par", [call("add", a=1, b=2)], finish), "fine", tools=[add]) as (host, _):
        result = await host.agents.invoke("a", "go", session_id="s", request_id="r")
        assert (result.text, result.finish) == ("par", finish)
        assert await host.agents.invoke("a", "go", session_id="s", request_id="r") == result
        assert await logged(host, "s", "tool/call") == []
        assert (await host.agents.invoke("a", "more", session_id="s")).text == "fine"


async def test_usage_is_totalled_per_turn_and_unknown_when_never_reported():
    steps = reply("", [call("add", a=1, b=2)], "tool_calls", Usage(10, 2, 4)), reply("3", usage=Usage(20, 3)), "x"
    async with running(*steps, tools=[add]) as (host, _):
        assert (await host.agents.invoke("a", "go", session_id="s")).usage == Usage(30, 5, 4)
        assert (await host.agents.resume("s")).usage == Usage(30, 5, 4)
        assert (await host.agents.invoke("a", "go", session_id="s")).usage is None


@pytest.mark.parametrize(
    "step",
    [
        ToolCall("add", '{"a": 1,'),
        ToolCall("", ""),
        ToolCall("nope\ud800", "[1]"),
        [ToolCall("add", "{}", provider_id="same"), ToolCall("add", "{}", id="x", provider_id="same")],
        call("hidden"),
    ],
)
async def test_a_wrong_call_is_an_error_result_and_the_turn_goes_on(step):
    async def hidden():
        pytest.fail("a tool that the agent does not list was run")

    async with running(step, "sorry", tools=[add, hidden], agent={"tools": ["add"]}) as (host, model):
        assert (await host.agents.invoke("a", "go")).text == "sorry"
    assert {(m.role, m.is_error) for m in model.requests[1].messages[2:]} == {("tool", True)}


async def test_a_failed_model_call_keeps_the_input_and_the_session():
    async with running(RuntimeError("boom"), "\ud800 fine\0") as (host, model):
        with failing("provider_failed"):
            await host.agents.invoke("a", "one", session_id="s")
        assert (await logged(host, "s"))[-1].data["error"]["code"] == "provider_failed"
        assert (await host.agents.invoke("a", "two", session_id="s")).text == "\ufffd fine\0"
    assert said(model.requests[1]) == [("user", "one"), ("user", "two")]


async def test_call_options_lie_over_the_agents():
    busy = ParError("Busy.", retryable=True, code="busy", details={"retry_after": 0.001})
    agent = {"options": {"retry": {"max_attempts": 1}}}
    async with running(busy, busy, "ok", agent=agent) as (host, _):
        with failing("busy"):
            await host.agents.invoke("a", "go")
        assert (await host.agents.invoke("a", "go", options={"retry": {"max_attempts": 2}})).text == "ok"
        with failing("invalid_options"):
            await host.agents.invoke("a", "go", options={"retry": {"max_atempts": 2}})


async def test_a_refused_turn_leaves_no_session():
    async with running(agent={"tools": ["missing"]}) as (host, _):
        with failing("unknown_tool"):
            await host.agents.invoke("a", "go", session_id="s")
        with failing("session_not_found"):
            await host.sessions.open("s")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"agent": "b"}, "unknown_agent"),
        ({"input": " "}, "empty_input"),
        ({"input": []}, "empty_input"),
        ({"input": b"go"}, "invalid_input"),
        ({"input": None}, "invalid_input"),
        ({"session_id": ""}, "invalid_input"),
        ({"scope": None}, "invalid_input"),
        ({"request_id": 7}, "invalid_input"),
        ({"options": ["retry"]}, "invalid_input"),
        ({"options": {"rerty": {}}}, "unknown_plugin"),
    ],
)
async def test_a_wrong_call_is_refused(arguments, code):
    async with running() as (host, _):
        with failing(code):
            await host.agents.invoke(**{"agent": "a", "input": "go", **arguments})


async def test_model_and_tool_events_go_out_on_the_bus():
    seen = []
    async with running(call("add", a=1, b=2), "3", tools=[add]) as (host, _):
        host.events.subscribe(Event, seen.append, session_id="s")
        await host.agents.invoke("a", "go", session_id="s", scope="t")
    model, tool = ["model/requested", "model/responded"], ["tool/invoked", "tool/completed"]
    assert [event.type for event in seen] == ["turn/started", *model, *tool, *model, "turn/ended"]
    assert {(e.session_id, e.scope, e.agent, e.run_id) for e in seen} == {("s", "t", "a", seen[0].run_id)}
