import json

import pytest

from par_host import Message, ToolCall, ToolSpec
from support.agents import running
from support.model_calls import calling, user
from support.model_server import completion, delta, finish, stream

ADD = ToolSpec("add", "Add one.", {"type": "object", "properties": {"a": {"type": "integer"}}})
ONE = '{"name": "add", "arguments": {"a": 1}}'
CALL = f'{{"tool_calls": [{ONE}]}}'


def synthesizing(server, **config):
    return calling({"openai": {"base_url": server.url}}, plugins={"synthesized_tools": config})


def visible(ask):
    text = ""
    for event in ask.events:
        text = "" if event.type == "attempt_reset" else text + event.text
    return text


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (CALL, "", 1),
        (f"Let me see.\n```json\n{CALL}\n```", "Let me see.", 1),
        (json.dumps(json.loads(CALL), indent=2), "", 1),
        (f"<tool_call>{ONE}</tool_call>\n<tool_call>\n{ONE}\n</tool_call>", "", 2),
        (f"[{ONE}, {ONE}]", "", 2),
        ('{"tool_calls": [{"function": {"name": "add", "arguments": "{\\"a\\": 1}"}}]}', "", 1),
        (f"<think>Maybe {CALL}</think>\n{CALL}", f"<think>Maybe {CALL}</think>", 1),
        ('{"name": "add"}', None, 0),
        ('{"name": "Ada", "arguments": {}}', None, 0),
        ('{"tool_calls": 3}', None, 0),
        (f'{{"example": {CALL}}}', None, 0),
        ("Use `{x}` or [1] < 2.\n```python\nd = {'a': 1}\n```\n", None, 0),
    ],
)
async def test_calls_are_found_and_never_shown_and_answers_stay(server, reply, text, calls, size):
    server.script(stream(*[delta(reply[at : at + size]) for at in range(0, len(reply), size)], finish()))
    async with synthesizing(server) as ask:
        response = await ask(tools=[ADD], stream=True)
    assert [(c.name, json.loads(c.arguments)) for c in response.message.tool_calls] == [("add", {"a": 1})] * calls
    assert response.finish == ("tool_calls" if calls else "stop")
    assert response.message.text == "".join(ask.shown()) == visible(ask) == (reply if text is None else text)


async def test_prose_streams_at_once_and_an_unusual_call_is_withdrawn(server):
    server.script(stream(delta("So"), delta(' {"arguments": {"a": 1}, '), delta('"name": "add"}'), finish()))
    async with synthesizing(server) as ask:
        response = await ask(tools=[ADD], stream=True)
    assert ask.events[0].text == "So" and ask.events[-2].type == "attempt_reset"
    assert (visible(ask), len(response.message.tool_calls)) == ("So", 1)


async def test_a_broken_call_is_an_error_unless_it_was_cut_short(server):
    server.script(completion(CALL[:-5]), completion(f"So {CALL[:-5]}", finish="length"))
    async with synthesizing(server) as ask:
        failure, cut = await ask.failure(tools=[ADD]), await ask(tools=[ADD])
    assert (failure.code, failure.retryable) == ("tool_use_failed", True)
    assert (cut.finish, cut.message.text, cut.message.tool_calls) == ("length", "So", ())


async def test_the_server_sees_only_text(server):
    server.script(completion("{}"))
    made = Message("assistant", tool_calls=(ToolCall("add", '{"a": 1}', "x"), ToolCall("add", "{oops", "y")))
    results = [Message("tool", ("2",), call_id="x"), Message("tool", ("Bad.",), call_id="y", is_error=True)]
    async with synthesizing(server) as ask:
        await ask(user("hi"), made, *results, tools=[ADD], instructions="Be brief.", output_schema={"title": "Sum"})
    assert server.requests[0].json.keys() == {"model", "messages"}
    system, _, calls, answers = server.requests[0].messages
    assert all(part in system["content"] for part in ("Be brief.", json.dumps(ADD.parameters), '"Sum"'))
    assert calls.keys() == {"role", "content"} and json.loads(calls["content"])["tool_calls"][0] == json.loads(ONE)
    assert answers["role"] == "user"
    assert [json.loads(line)["tool_result"] for line in answers["content"].splitlines()] == [
        {"name": "add", "result": "2"},
        {"name": "add", "error": "Bad."},
    ]


@pytest.mark.parametrize(("models", "native"), [(["openai"], False), (["openai/m*"], False), (["openai/x"], True)])
async def test_models_picks_who_gets_them(server, models, native):
    server.default = completion("ok")
    async with synthesizing(server, models=models) as ask:
        await ask(tools=[ADD])
        await ask(tools=[ADD], options={"synthesized_tools": False})
    assert ["tools" in request.json for request in server.requests] == [native, True]


async def test_an_agent_runs_the_tool_after_a_broken_try():
    def add(a: int) -> int:
        return a + 41

    async with running(CALL[:-2], CALL, "Done.", tools=[add], plugins={"synthesized_tools": {}}) as (host, model):
        result = await host.agents.invoke("a", "Go.")
    assert result.text == "Done."
    assert json.loads(model.requests[-1].messages[-1].text) == {"tool_result": {"name": "add", "result": "42"}}
