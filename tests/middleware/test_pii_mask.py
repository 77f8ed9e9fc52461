import json
from pathlib import Path
from random import Random

import pytest

from par_host import Host, Message, ModelResponse, ToolCall, plugin
from par_host.testing import ScriptedModel
from support.guards import call_tool, shredded, stream

MAIL, X = "ana@example.com", "[REDACTED]"
VALUES = [MAIL, "(555) 123-4567", "+44 20 7946 0958", "123-45-6789", "4111111111111111", "4111 1111 1111 1111"]
HARMLESS = "react@18.2.0 3.1415926535 2024-01-02 ab1234567890cd"


@pytest.mark.parametrize(
    ("options", "given", "masked"),
    [
        *[(True, f"a {value}.", f"a {X}.") for value in VALUES],
        (True, HARMLESS, HARMLESS),
        (False, MAIL, MAIL),
        ({"kinds": ["ssn"]}, f"{MAIL} 123-45-6789", f"{MAIL} {X}"),
        ({"patterns": [r"ID \d+"], "replacement": r"\1"}, "a ID 12\nb", "a \\1\nb"),
    ],
)
async def test_at_every_split(options, given, masked):
    cases = [[given[:cut], given[cut:]] for cut in range(len(given))]
    assert {message.text for message, _ in await stream("pii_mask", cases, options)} == {masked}


async def test_a_stream_equals_the_whole():
    random, words = Random(1), [*VALUES, *" .-+@(),\na1", " ", "555", "1111"]
    results = await stream("pii_mask", [shredded(random, words) for _ in range(1000)])
    assert any(X in message.text for message, _ in results)


async def test_only_the_last_word_is_held():
    [(_, events)] = await stream("pii_mask", [["Hi the", "re, 5 ", "cats "]])
    assert [event.text for event in events] == ["Hi ", "there, ", "5 cats "]


async def test_json_stays_valid():
    text = r'{"a": "x\nana\u0040example.com", "b": 4111111111111111}'
    result = await call_tool("pii_mask", lambda: text, options={"replacement": '"'})
    assert json.loads(result.content) == {"a": 'x\n"', "b": '"'}


@pytest.mark.parametrize("unit", ["a", "a@", "a.", "1", "1 "])
async def test_long_near_misses(unit):
    text = "a@" + unit * 100_000
    assert (await call_tool("pii_mask", lambda: text)).content == text


async def test_nothing_reaches_the_model_or_the_store():
    @plugin(requires=["tools"])
    def leaky(ctx):
        ctx.tools.register(lambda to="": f"{to} {MAIL}", name="echo")

        @ctx.hooks.add(priority=900)
        def prepare_turn(turn):
            turn.context.append(("leaky", MAIL))
            turn.instructions += MAIL

        @ctx.hooks.add(priority=900)
        def prepare_step(step):
            step.instructions += f" {MAIL}"

        @ctx.hooks.add
        async def wrap_tool_call(call, call_next):
            if not call.arguments and call.name == "echo":
                raise ValueError(MAIL)
            call.arguments["to"] = MAIL
            return await call_next(call)

    calls = ToolCall("echo", r'{"to": "ana\u0040example.com"}'), ToolCall("echo"), ToolCall(MAIL)
    first = Message("assistant", (MAIL,), tool_calls=calls, reasoning=MAIL, state=json.dumps([MAIL]))
    last = Message("assistant", (MAIL,), state='["signature"]')
    model = ScriptedModel(ModelResponse(first, "tool_calls"), ModelResponse(last))
    tree = {
        "services": {"session_storage": {"use": "jsonl", "path": "store"}},
        "plugins": {"pii_mask": {}, "leaky": {"use": leaky}},
        "agents": {"a": {"model": "mock/any", "tools": ["echo"]}},
    }
    async with Host.from_dict(tree, instances={"providers.mock": model}) as host:
        assert (await host.agents.invoke("a", ["ana@exam", "ple.com"])).text == X
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()).decode(errors="replace")
    for word in X, "signature", "hook_failed", "unknown_tool":
        assert word in stored
    for word in "example.com", "ana@":
        assert word not in stored + repr([(r.instructions, r.messages) for r in model.requests])
