"""What the openai provider makes of a 200."""

import gzip
import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from par_host import ParError, Usage
from support.model_server import DONE, Reply, call, completion, delta, finish, stream

CAPTURES = Path(__file__).parent / "captures"
CALCULATION = [("calculator", '{"expression": "1234*5678"}')]


def captured(name):
    meta = json.loads((CAPTURES / f"openai_{name}.meta.json").read_text())
    body = next(CAPTURES.glob(f"openai_{name}.response.*")).read_bytes()
    return Reply([body], meta["status"], {"content-type": meta["headers"]["content-type"]})


def calls_of(response):
    return [(call.name, call.arguments) for call in response.message.tool_calls]


def part(arguments=None, name=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize("asked_to_stream", [False, True])
@pytest.mark.parametrize("form", ["plain", "stream"])
async def test_captures_whether_or_not_the_server_heeds_stream(server, ask, form, asked_to_stream):
    server.script(*[captured(f"{name}_{form}") for name in ("text", "length", "tool_call", "context_overflow")])
    text = await ask(stream=asked_to_stream)
    expected = json.loads(captured("text_plain").pieces[0])["choices"][0]["message"]["content"]
    assert (text.finish, text.message.text) == ("stop", expected)
    assert "".join(ask.shown()) == (expected if asked_to_stream else "")
    assert (await ask(stream=asked_to_stream)).finish == "length"
    called = await ask(stream=asked_to_stream)
    assert (called.finish, calls_of(called), called.usage.input_tokens) == ("tool_calls", CALCULATION, 310)
    overflow = await ask.failure(stream=asked_to_stream)
    assert (overflow.code, overflow.retryable) == ("context_overflow", False)


async def test_captured_truncated_call_and_tool_result(server, ask):
    server.script(captured("tool_call_truncated_stream"), captured("tool_result_stream"))
    response = await ask(stream=True)
    assert (response.finish, response.usage) == ("length", Usage(310, 26, cache_read_tokens=309))
    assert "7006652" in (await ask(stream=True)).message.text.replace(",", "")


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_a_stream_split_at_any_bytes_reads_the_same(server, ask, newline):
    text = "a\u2028b\u2029c\x85d é😀"
    odd = b'\xef\xbb\xbf: waiting\n\n: waiting\n\nid: 1\n\ndata:{"choices":\ndata: [{"delta":{"content":"%b"}}]}\n\n'
    odd = odd % text.encode() + b": waiting\n\ndata:\n\nevent: ping\ndata: tick\n\n"
    body = (odd + captured("tool_call_stream").pieces[0]).replace(b"\n", newline)
    chance = random.Random(7)
    splits = [range(1, len(odd) + 40), *(chance.sample(range(1, len(body)), chance.randrange(60)) for _ in range(15))]
    for cuts in splits:
        server.script(Reply([body[a:b] for a, b in pairwise([0, *sorted(cuts), len(body)])]))
        response = await ask(stream=True)
        assert (response.message.text, calls_of(response), response.usage.input_tokens) == (text, CALCULATION, 310)
    assert ask.shown() == [text] * len(splits)


async def test_a_stream_cut_at_any_byte_is_whole_or_a_retryable_error(server, ask):
    body = captured("tool_call_stream").pieces[0]
    finished = body.index(b"\n", body.index(b'"finish_reason":"tool_calls"'))
    for cut in [0, finished - 1, finished + 2, *random.Random(7).sample(range(len(body)), 40)]:
        server.script(stream(body[:cut], done=False, end="cut" if cut % 2 else "finish"))
        try:
            assert calls_of(await ask(stream=True)) == CALCULATION
            assert cut >= finished
        except ParError as error:
            assert (error.code, error.retryable, cut < finished + 2) == ("incomplete_stream", True, True)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([part('{"x":', "add", id="a"), part("1}", "", id="")], ['add{"x":1}']),
        ([part('{"x":', "add", id="a"), part("1}", index=0)], ['add{"x":1}']),
        ([part('{"x":', "add", id="a", index=0), part("{}}", "add", id="a", index=0)], ['add{"x":{}}']),
        ([part("{", "f", index=0), part("{", "g", index=1), part("}", index=0), part("}", index=1)], ["f{}", "g{}"]),
        ([part("{", "f", id="a"), part("{", "g", id="b"), part("}", id="a"), part("}", id="b")], ["f{}", "g{}"]),
        ([part("{}", "f", id="a", index=0), part("{}", "f", id="b", index=0)], ["f{}", "f{}"]),
        ([part("{", "f", id="a", index=0), part("{}", "f", id="a", index=1), part("}", index=0)], ["f{}", "f{}"]),
        ([part("{}", "f", id=""), part("{}", "f"), part("{}", "g")], ["f{}", "f{}", "g{}"]),
        ([part("{", "f", id="a", index=0), part("}", id="b", index=0)], ["f{}"]),
        ([part(None, "get_", index=0), part({"x": 1}, "time", index=0)], ['get_time{"x":1}']),
        ([part("", "now", index=0), part(None, "now", index=1)], ["now{}", "now{}"]),
        ([part('{"x"', "f", index=0)], ['f{"x"']),
        ([part("", "now"), part(None, "now")], ["now{}", "now{}"]),
        ([part("null", "f"), part("null", "f"), part('{"x":1}', "f")], ["f{}", "f{}", 'f{"x":1}']),
        ([part("{}", "f"), part("null", "f")], ["f{}", "f{}"]),
        ([part("", "f", id="a"), part("", "f"), part('{"x":1}', "f")], ['f{"x":1}']),
        ([part("", "f", index=0), part("", "f", index=0)], ["f{}"]),
        ([part("null", "f", id="a", index=0), part('{"x":1}', "f", id="a", index=0)], ['fnull{"x":1}']),
        ([part('{"x":', "f"), part("", "f"), part("1}", "f")], ['f{"x":1}']),
        ([part("", "f"), part('{"x":', "f"), part("null", "f"), part("}", "f")], ['f{"x":null}']),
        ([delta(tool_calls=[call("f", "", id=""), call("f", '{"x":1}', id="")])], ["f{}", 'f{"x":1}']),
    ],
)
async def test_fragments_find_their_call(server, ask, parts, expected):
    server.script(stream(*parts, finish("tool_calls")))
    assert ["".join(found) for found in calls_of(await ask(stream=True))] == expected


async def test_calls_without_ids_or_arguments(server, ask):
    server.script(completion(tool_calls=[call("now", "", id=""), call("now", None), {"function": {"name": "now"}}]))
    response = await ask()
    assert (response.finish, calls_of(response)) == ("tool_calls", [("now", "{}")] * 3)
    assert [call.provider_id for call in response.message.tool_calls] == [None, "call_1", None]
    assert len({call.id for call in response.message.tool_calls}) == 3


async def test_the_last_usage_counts_and_none_is_unknown(server, ask):
    usage = {
        "prompt_tokens": 11,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 2},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    bare = [{"choices": []}, {"choices": [{"index": 0}]}, delta("ok"), finish()]
    server.script(stream(*bare, {"choices": [], "usage": usage}, {"usage": None}), stream(*bare))
    assert (await ask(stream=True)).usage == Usage(11, 4, 8, 2, 3)
    response = await ask(stream=True)
    assert (response.message.text, response.usage) == ("ok", None)


async def test_reasoning_is_kept_apart(server, ask):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "r2"}]}, {"type": "text", "text": "ok"}]
    server.script(stream(delta(reasoning_content="r1"), delta(parts), finish()))
    message = (await ask(stream=True)).message
    assert (message.reasoning, message.text) == ("r1r2", "ok")
    assert (ask.shown("reasoning_delta"), ask.shown()) == (["r1", "r2"], ["ok"])


@pytest.mark.parametrize(
    ("reply", "ending", "text"),
    [
        (completion(refusal="No."), "refusal", "No."),
        (stream(delta(refusal="No"), delta(refusal="."), finish()), "refusal", "No."),
        (completion("So", finish="content_filter"), "refusal", "So"),
        (completion(None, finish="length"), "length", ""),
        (stream(delta("a"), finish("length"), finish("stop")), "length", "a"),
        (completion("a", finish="tool_calls"), "stop", "a"),
        (stream(delta("a")), "stop", "a"),
        (stream(delta("a"), DONE.strip(), done=False), "stop", "a"),
        (stream(delta("a"), finish(), end="hang"), "stop", "a"),
        (stream(delta("a\ud83d"), delta("\ude00\ude00"), delta("\ud83d"), finish()), "stop", "a😀\ufffd\ufffd"),
        (stream(b'data: {"choices":[{"delta":{"content":"a\xff"}}]}\n\n', finish()), "stop", "a\ufffd"),
    ],
)
async def test_endings_and_odd_characters(server, ask, reply, ending, text):
    server.script(reply)
    response = await ask(stream=True)
    assert (response.finish, response.message.text, "".join(ask.shown())) == (ending, text, text)


@pytest.mark.parametrize("reply", [completion("ok"), stream(delta("ok"), finish())])
async def test_gzip(server, ask, reply):
    packed = gzip.compress(b"".join(reply.pieces))
    server.script(Reply([packed[:15], packed[15:]], headers={"content-encoding": "gzip"}))
    assert (await ask(stream=True)).message.text == "ok"
