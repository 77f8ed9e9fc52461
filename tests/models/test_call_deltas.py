import json

import pytest

from par_host import Host, ToolCallDelta, ToolStarted
from support.model_server import delta, finish, stream
from support.strict import Call, StrictServer, think

NOTES = [{"text": "Buy 😀 milk, " * 9}, {"text": "Mail ana@example.com."}]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("vendor", "use", "model"),
    [
        ("openai", "openai", "gpt-5.4-mini"),
        ("openai", "openai_responses", "gpt-6.1-sol"),
        ("anthropic", "anthropic", "claude-sonnet-5-6"),
    ],
)
async def test_arguments_stream_under_the_id_that_their_call_gets_unless_they_are_masked(vendor, use, model, masked):
    async def note(text: str) -> None: ...

    async with StrictServer(vendor) as server:
        server.script([think(), "Noting.", *[Call("note", json.dumps(each)) for each in NOTES]], ["Done."])
        tree = {
            "providers": {"x": {"use": use, **server.table}},
            "agents": {"a": {"model": f"x/{model}", "tools": ["note"]}},
            "plugins": {"pii_mask": {}} if masked else {},
        }
        async with Host.from_dict(tree) as host:
            host.tools.register(note)
            async with host.agents.stream("a", "Note these.") as run:
                events = [event async for event in run]
    deltas = [event for event in events if isinstance(event, ToolCallDelta)]
    ids = [event.call_id for event in events if isinstance(event, ToolStarted)]
    written = ["".join(delta.text for delta in deltas if (delta.call_id, delta.name) == (id, "note")) for id in ids]
    assert not deltas if masked else [*map(json.loads, written)] == NOTES and len(deltas) > 2


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [(["null"], ""), ([" ", "nu", "ll", "\n"], ""), ([" "], ""), ([" ", '{"x":', "null", "}"], ' {"x":null}')],
)
async def test_streamed_arguments_begin_those_that_the_call_ends_with(server, ask, pieces, shown):
    parts = [delta(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": piece}}]) for piece in pieces]
    server.script(stream(*parts, finish("tool_calls")))
    [call] = (await ask(stream=True)).message.tool_calls
    assert ("".join(ask.shown("tool_call_delta")), call.arguments) == (shown, shown or "{}")
