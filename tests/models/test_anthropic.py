"""The `anthropic` provider over real HTTP."""

import json
import random
from dataclasses import replace
from pathlib import Path

import anthropic
import pytest

from par_host import Agent, Host, Image, Message, ParError, ToolCall, ToolSpec, Usage, testing
from par_host.testing.model_provider.probe import CAPABILITIES
from support import model_server as wire
from support.model_calls import calling, user
from support.strict import assert_accepted, jpeg, png

CAPTURES = Path(__file__).parent / "captures"
KEY = "sk-ant-very-secret"
TOOLS = [ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})]


@pytest.fixture
async def server():
    async with wire.ModelServer(default=whole(text("ok"))) as server:
        yield server


def using(server, retry=None, **config):
    return calling({"anthropic": {"base_url": server.url, "api_key": KEY, **config}}, retry=retry)


@pytest.fixture
async def ask(server):
    async with using(server, prompt_cache=False) as ask:
        yield ask


def text(words):
    return {"type": "text", "text": words}


def use(call_id, name="add", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def thinking(words, signature):
    return {"type": "thinking", "thinking": words, "signature": signature}


def message(*blocks, stop="end_turn", **usage):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "stop_reason": stop}
    return {**head, "content": list(blocks), "usage": {"input_tokens": 3, "output_tokens": 5, **usage}}


def whole(*blocks, **fields):
    return wire.plain(message(*blocks, **fields))


def events(answer):
    usage = answer["usage"]
    start = {**answer, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    made = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(answer["content"]):
        names = [name for name in ("text", "thinking", "signature") if name in block]
        deltas = [{"type": f"{name}_delta", name: char} for name in names[:1] for char in block[name]]
        deltas += [{"type": f"{name}_delta", name: block[name]} for name in names[1:]]
        empty = dict.fromkeys(names, "")
        if block.get("input"):
            empty["input"] = {}
            deltas += [{"type": "input_json_delta", "partial_json": char} for char in json.dumps(block["input"])]
        made.append({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
        made += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        made.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": answer["stop_reason"]}, "usage": {"output_tokens": usage["output_tokens"]}}
    return [*made, {"type": "message_delta", **end}, {"type": "message_stop"}]


def sse(made, **options):
    data = "".join(f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n" for event in made)
    return wire.Reply([data.encode()], headers={"content-type": "text/event-stream", "request-id": "req_7"}, **options)


def failure(kind, said="It failed.", **more):
    return {"type": "error", "error": {"type": kind, "message": said, **more}}


def capture(name):
    meta = json.loads((CAPTURES / f"anthropic_{name}.meta.json").read_text())
    body = next(CAPTURES.glob(f"anthropic_{name}.response.*")).read_bytes()
    return wire.Reply([body], meta["status"], {"content-type": meta["headers"]["content-type"]})


SIGNED = [
    thinking("", "sig1"),
    {"type": "redacted_thinking", "data": "opaque"},
    text("Mail ann@example.com, 世界\u2028👩‍🚀. "),
    use("toolu_1", a=1),
    thinking("And the other…", "sig2"),
    text("Then this."),
    use("toolu_2"),
]
CACHED = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
RICH = message(*SIGNED, stop="tool_use", output_tokens_details={"thinking_tokens": 2}, **CACHED)


class TestContract(testing.ModelProviderContract):
    capabilities = CAPABILITIES - {"audio", "broken_arguments", "no_usage", "too_many_tools"}

    @pytest.fixture
    def serve(self):
        def answer(reply, body):
            assert_accepted("messages", body)
            if reply.failure == "no_answer":
                return [{"type": "message_stop"}] if body.get("stream") else {}
            calls = [use(call.provider_id, call.name, **json.loads(call.arguments)) for call in reply.tool_calls]
            stops = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "refusal": "refusal"}
            stop = "bored" if reply.failure == "unknown_finish" else stops[reply.finish]
            tokens = reply.usage
            read, written = tokens.cache_read_tokens, tokens.cache_write_tokens
            usage = {"input_tokens": tokens.input_tokens - read - written, "output_tokens": tokens.output_tokens}
            usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
            usage |= {"output_tokens_details": {"thinking_tokens": tokens.reasoning_tokens}}
            texts = [text(it.text) | {"citations": [{"url": it.url, "title": it.title}]} for it in reply.citations]
            thoughts = [thinking(reply.reasoning, reply.state)] * bool(reply.reasoning)
            made = message(*thoughts, *texts or [text(reply.text)], *calls, stop=stop, **usage)
            return events(made) if body.get("stream") else made

        return testing.serve_http(answer, lambda url: {"use": "anthropic", "base_url": url})


@pytest.mark.parametrize(
    ("name", "finish"),
    [
        *(
            (f"{name}_{form}", finish)
            for name, finish in (("text", "stop"), ("length", "length"), ("tool_call", "tool_calls"))
            for form in ("plain", "stream")
        ),
        ("tool_result_stream", "stop"),
        ("rich_stream", "tool_calls"),
    ],
)
async def test_the_sdk_reads_the_same_answer(server, ask, name, finish):
    server.default = sse(events(RICH)) if name == "rich_stream" else capture(name)
    ours = await ask(stream=True)
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": [text("hi")]}]}
    async with anthropic.AsyncAnthropic(base_url=server.url.removesuffix("/v1"), api_key="k", max_retries=0) as sdk:
        if name.endswith("plain"):
            theirs = await sdk.messages.create(**request)
        else:
            async with sdk.messages.stream(**request) as stream:
                theirs = await stream.get_final_message()
    blocks, usage = theirs.content, theirs.usage
    assert ours.finish == finish
    assert ours.message.text == "".join(ask.shown()) == "".join(b.text for b in blocks if b.type == "text")
    thought = "".join(b.thinking for b in blocks if b.type == "thinking")
    assert ours.message.reasoning == "".join(ask.shown("reasoning_delta")) == thought
    calls = [(call.provider_id, call.name, json.loads(call.arguments)) for call in ours.message.tool_calls]
    assert calls == [(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"]
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens or 0
    thinking_tokens = 2 if name == "rich_stream" else 0
    assert ours.usage == Usage(usage.input_tokens + read + written, usage.output_tokens, read, written, thinking_tokens)


async def test_captures_of_failures(server, ask):
    server.script(*map(capture, ["tool_call_truncated_stream", "context_overflow_plain", "context_overflow_stream"]))
    assert (await ask()).finish == "length"
    assert [(await ask.failure()).code for _ in range(2)] == ["context_overflow"] * 2


async def test_a_stream_split_anywhere_gives_the_same_answer(server, ask):
    def essence(response):
        calls = [replace(call, id="") for call in response.message.tool_calls]
        return replace(response.message, tool_calls=calls), response.finish, response.usage

    server.script(wire.plain(RICH))
    wanted = (await ask()).message
    reply, chance = sse(events(RICH)), random.Random(5)
    server.script(reply)
    first = essence(await ask(stream=True))
    assert (first[0].text, first[0].reasoning, first[0].state) == (wanted.text, wanted.reasoning, wanted.state)
    for number in range(20):
        data = reply.pieces[0].replace(b"\n", chance.choice([b"\n", b"\r\n", b"\r"]))
        cuts = sorted(chance.sample(range(len(data)), 200 if number else len(data)))
        server.script(replace(reply, pieces=[data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]))
        ask.events.clear()
        assert essence(await ask(stream=True)) == first
        assert "".join(ask.shown()) == wanted.text


async def test_signed_blocks_return_after_a_restart_and_only_to_their_issuer(server):
    table = {"use": "anthropic", "base_url": server.url, "prompt_cache": False}
    server.script(sse(events(RICH)))
    for provider in ("first", "first", "second"):
        composition = {
            "providers": {"first": table, "second": table},
            "services": {"session_storage": {"use": "jsonl"}},
        }
        async with Host.from_dict(composition) as host:
            host.agents.register(Agent(name="a", model=f"{provider}/m"))
            await host.agents.invoke("a", "Go.", session_id="s")
    assert [request.messages[1]["content"] for request in server.requests[1:3]] == [SIGNED, SIGNED]
    assert [block["type"] for block in server.requests[3].messages[1]["content"]] == ["text", "tool_use", "tool_use"]
    assert b"toolu_" not in server.requests[3].body


async def test_masking_leaves_signed_blocks_alone_and_no_copy_of_the_text(server, ask):
    server.script(wire.plain(RICH))
    said = (await ask()).message
    await ask(user("hi"), replace(said, content=("Mail [EMAIL].",), reasoning="masked"), tools=TOOLS)
    assert server.requests[1].messages[1]["content"] == [*SIGNED[:2], text("Mail [EMAIL]."), *SIGNED[3:5], SIGNED[6]]
    assert "ann@" not in said.state


@pytest.mark.parametrize(("signature", "kept"), [("", []), ("sig", [thinking("Hm", "sig")])])
async def test_an_answer_cut_off_in_its_thinking_can_be_replayed(server, ask, signature, kept):
    server.script(whole(thinking("Hm", signature), stop="max_tokens"))
    await ask(user("hi"), (await ask()).message, user("Well?"))
    assert server.requests[1].messages[1]["content"] == [*kept, text("(no answer)")]


async def test_results_are_grouped_in_the_order_of_their_calls(server, ask):
    calls = Message("assistant", tool_calls=(ToolCall("add", id="a"), ToolCall("add", id="b")))
    b, a = Message("tool", ("B",), call_id="b", is_error=True), Message("tool", ("A",), call_id="a")
    await ask(user("hi"), calls, b, user("A note."), a, b, tools=TOOLS)
    sent = [
        (block.get("content") or block["text"], block.get("is_error"))
        for block in server.requests[0].messages[2]["content"]
    ]
    assert sent == [("A", None), ("B", True), ("A note.", None)]


async def test_any_history_makes_a_valid_request(server):
    broken = (ToolCall("a.b", '{"x', "c1", "fn.lookup:12"), ToolCall("", "[]", "c2", "fn.lookup:12"))
    pool = [
        user("hi"),
        user(" ", ""),
        user(Image("https://example.com/a.png"), Image.from_bytes(png(), "image/png"), "See."),
        Message("assistant"),
        Message("assistant", ("Yes.",), provider="anthropic", state='{"chat": {}}'),
        Message("assistant", ("\n",), tool_calls=broken, provider="anthropic"),
        Message("assistant", tool_calls=broken, provider="other", state="opaque"),
        Message("tool", ("",), call_id="c1", is_error=True),
        Message("tool", (Image.from_bytes(jpeg(), "image/jpeg"), Image.from_bytes(b"x", "image/bmp")), call_id="c2"),
    ]
    chance = random.Random(1)
    async with using(server) as ask:
        for _ in range(60):
            tools = chance.choice([TOOLS, ()])
            await ask(*chance.choices(pool, k=chance.randint(1, 8)), tools=tools)
            body = server.requests[-1].json
            assert [turn["role"] for turn in body["messages"]] == [
                "user",
                *["assistant", "user"] * (len(body["messages"]) // 2),
            ]
            assert ("tool_choice" in body) == ("tools" in body and not tools)


async def test_an_image_that_cannot_be_sent_fails_only_its_own_turn(server, ask):
    bitmap = user(Image.from_bytes(b"x", "image/bmp"))
    assert (await ask.failure(bitmap)).code == "unsupported_image"
    await ask(bitmap, user("Never mind."))
    assert "cannot be shown" in server.requests[0].messages[0]["content"][0]["text"]


MARKED = {**text("Rules."), "cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.mark.parametrize(
    ("config", "turns", "markers", "hours"),
    [
        ({}, [14, 16], 4, 0),
        ({"cache_ttl": "1h"}, [14, 16], 4, 4),
        ({"prompt_cache": False}, [], 0, 0),
        ({"body": {"system": [MARKED] * 3}}, [16], 4, 4),
        ({"body": {"system": [MARKED] * 4}}, [], 4, 4),
        ({"body": {"cache_control": {"type": "ephemeral"}}}, [14], 2, 0),
    ],
)
async def test_cache_markers_move_with_each_request(server, config, turns, markers, hours):
    history = [user("hi")]
    async with using(server, **config) as ask:
        for _ in range(9):
            history += (await ask(*history, instructions="Be brief.", tools=TOOLS)).message, user("More.")
    last = server.requests[-1]
    assert [n for n, turn in enumerate(last.messages) if "cache_control" in turn["content"][-1]] == turns
    assert (last.body.count(b"cache_control"), last.body.count(b'"1h"')) == (markers, hours)
    assert last.json["system"][-1]["text"] == "Be brief."


@pytest.mark.parametrize("body", [{"system": [MARKED] * 5}, {"system": 1}, {"output_config": 1}, {"messages": []}])
async def test_a_body_that_cannot_work_is_refused(server, body):
    with pytest.raises(ParError, match=next(iter(body)).replace("system", "system|markers")):
        async with using(server, body=body):
            pass


async def test_settings_headers_and_body(server, ask):
    await ask()
    extra = {"thinking": {"type": "adaptive"}}
    url = server.url.removesuffix("/v1")
    async with using(
        server, base_url=url, max_tokens=99, body=extra, headers={"Anthropic-Version": "2023-06-01"}
    ) as other:
        await other()
        await other(settings={"max_tokens": 7, "stop": "END", "temperature": 1, "top_p": None})
    bare, configured, with_settings = server.requests
    assert bare.json == {"model": "m", "max_tokens": 8192, "messages": [{"role": "user", "content": [text("hi")]}]}
    assert (bare.headers["x-api-key"], bare.headers["anthropic-version"]) == (KEY, "2026-10-21")
    assert bare.target == configured.target == "/v1/messages"
    assert configured.headers["anthropic-version"] == "2023-06-01"
    assert (configured.json["max_tokens"], configured.json["thinking"]) == (99, extra["thinking"])
    assert with_settings.json == {**configured.json, "max_tokens": 7, "stop_sequences": ["END"], "temperature": 1}


async def test_no_key_is_reported_without_a_call(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    async with calling({"anthropic": {}}) as ask:
        with pytest.raises(ParError, match="ANTHROPIC_API_KEY"):
            await ask.host.providers.check("anthropic/m")


async def test_an_output_schema_has_its_constraints_moved_into_descriptions(server):
    def schema(age, **closed):
        inner = {"type": "object", "properties": {"minimum": age}, **closed}
        return {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": inner}, **closed}

    async with using(server, body={"output_config": {"effort": "low"}}) as ask:
        await ask(output_schema=schema({"type": "integer", "minimum": 1, "description": "Age."}))
    sent = schema({"type": "integer", "description": 'Age.\n\n{"minimum":1}'}, additionalProperties=False)
    assert server.requests[0].json["output_config"] == {
        "effort": "low",
        "format": {"type": "json_schema", "schema": sent},
    }


@pytest.mark.parametrize("inner", [{}, {"type": "object"}, {"$ref": "#"}, {"$ref": "#/$defs/A"}])
async def test_a_schema_that_cannot_be_enforced_is_asked_for(server, ask, inner):
    recursive = {"A": {"type": "array", "items": {"$ref": "#/$defs/A"}}}
    schema = {"type": "object", "properties": {"a": inner}, "$defs": recursive}
    await ask(output_schema=schema)
    assert "output_config" not in server.requests[0].json
    assert json.loads(server.requests[0].json["system"][0]["text"].partition(": ")[2]) == schema


async def test_stop_reasons(server, ask):
    finishes = {"stop_sequence": "stop", "model_context_window_exceeded": "length", "refusal": "refusal"}
    for stop, finish in finishes.items():
        server.script(whole(text("a"), stop=stop))
        assert (await ask()).finish == finish
    codes = {"schema_enforcement_failed": "schema_enforcement_failed", "new": "unknown_finish_reason"}
    for stop, code in {**codes, None: "incomplete_stream"}.items():
        server.script(sse(events(message(use("a"), stop=stop))))
        assert (await ask.failure()).code == code


async def test_a_paused_answer_is_continued(server, ask):
    begun = [text("Looking. "), {**use("srvtoolu_1", "web_search", query="x"), "type": "server_tool_use"}]
    server.script(sse(events(message(*begun, stop="pause_turn"))), sse(events(message(text("Found.")))))
    response = await ask(stream=True)
    assert server.requests[1].messages[1:] == [{"role": "assistant", "content": begun}]
    assert (response.message.text, response.finish, response.usage) == ("Looking. Found.", "stop", Usage(6, 10))
    server.default = whole(*begun, stop="pause_turn")
    assert (await ask.failure()).code == "too_many_pauses"


@pytest.mark.parametrize(
    ("status", "body", "code", "retryable"),
    [
        (529, failure("overloaded_error"), "server_error", True),
        (500, failure("api_error"), "server_error", True),
        (429, failure("rate_limit_error"), "rate_limited", True),
        (402, failure("billing_error"), "quota_exceeded", False),
        (
            429,
            failure("rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            "quota_exceeded",
            False,
        ),
        (400, failure("invalid_request_error", "You have reached your API usage limits."), "quota_exceeded", False),
        (400, failure("invalid_request_error", "prompt is too long: 9 tokens > 8"), "context_overflow", False),
        (413, failure("request_too_large"), "request_too_large", False),
        (404, failure("not_found_error", "model: m"), "unknown_model", False),
        (401, failure("authentication_error", f"Bad key {KEY}"), "authentication_failed", False),
    ],
)
async def test_errors_by_status_and_inside_a_200(server, ask, status, body, code, retryable):
    server.script(wire.plain({**body, "request_id": "req_7"}, status), sse([*events(message(text("par")))[:5], body]))
    for error in (await ask.failure(), await ask.failure(stream=True)):
        assert (error.code, error.retryable, error.details["request_id"]) == (code, retryable, "req_7")
        assert KEY not in f"{error} {error!r} {error.details}"


async def test_half_an_answer_is_an_error(server):
    half = events(RICH)[:-2]
    page = wire.Reply([b"<html><title>Sign in</title></html>"])
    server.script(sse(half), sse(half, end="cut"), page, wire.completion("Another protocol."))
    async with using(server) as ask:
        codes = [(await ask.failure(stream=True)).code for _ in range(4)]
    assert codes == ["incomplete_stream"] * 2 + ["invalid_response"] * 2
    server.script(sse(half, end="hang"))
    async with using(server, timeout=0.05) as ask:
        assert (await ask.failure(stream=True)).code == "timeout"


async def test_pings_do_not_hide_a_stall(server):
    ping = sse([{"type": "ping"}])
    server.script(replace(ping, pieces=[ping.pieces[0], 0.01] * 100))
    async with using(server, timeout=0.1) as ask:
        assert (await ask.failure(stream=True)).code == "timeout"


async def test_two_overloads_then_one_answer(server):
    overloaded = failure("overloaded_error")
    server.script(wire.plain(overloaded, 529), sse([*events(message(text("par")))[:5], overloaded]))
    async with using(server, retry={"initial_delay": 0.001}) as ask:
        assert (await ask(stream=True)).message.text == "ok"
    assert len(ask.events) - len(ask.shown()) == 2
    assert len(server.requests) == 3
