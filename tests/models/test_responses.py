"""`openai_responses`, held to the contract, to OpenAI's SDK and to llama.cpp's bytes."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from par_host import Agent, Host, Image, Message, ParError, ToolCall, ToolSpec, Usage, testing
from par_host.testing.model_provider.probe import CAPABILITIES
from support.model_calls import calling, user
from support.model_server import Reply, error, plain, stream
from support.strict import assert_accepted, png
from support.strict.rules.shapes import misfit

CAPTURES = Path(__file__).parent / "captures" / "responses"
ADD = ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})
USAGE = {
    "input_tokens": 50,
    "input_tokens_details": {"cached_tokens": 30, "cache_write_tokens": 10},
    "output_tokens": 9,
    "output_tokens_details": {"reasoning_tokens": 4},
    "total_tokens": 59,
}


def said(text, id="msg_1", **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "id": id, "status": "completed", "content": content, **more}


def thought(id, *summary):
    parts = [{"type": "summary_text", "text": text} for text in summary]
    return {"type": "reasoning", "id": id, "summary": parts, "encrypted_content": f"sealed-{id}"}


def called(call_id, arguments="{}", name="add"):
    return {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}


def response(*items, reason=None, **more):
    ending = {"status": "incomplete" if reason else "completed", "incomplete_details": reason and {"reason": reason}}
    return {"id": "resp_1", "object": "response", "output": list(items), "usage": USAGE, **ending, **more}


def events(body):
    """The stream that ends in this response, a character to each delta."""
    made = [{"type": "response.created", "response": {**body, "output": [], "status": "in_progress"}}]
    for index, item in enumerate(body["output"]):
        empty = {"content": [], "summary": [], "arguments": "", "encrypted_content": "partial"}
        own = [("output_item.added", {"item": {key: empty.get(key, value) for key, value in item.items()}})]
        for n, part in enumerate(item.get("summary", ())):
            own += [("reasoning_summary_text.delta", {"summary_index": n, "delta": char}) for char in part["text"]]
        for n, part in enumerate(item.get("content", ())):
            key = "refusal" if "refusal" in part else "text"
            own += [("content_part.added", {"content_index": n, "part": {**part, key: ""}})]
            own += [(f"{part['type']}.delta", {"content_index": n, "delta": c, "logprobs": []}) for c in part[key]]
        own += [("function_call_arguments.delta", {"delta": char}) for char in item.get("arguments") or ""]
        own += [("output_item.done", {"item": item})]
        made += [
            {"type": f"response.{kind}", "output_index": index, "item_id": item["id"], **rest} for kind, rest in own
        ]
    made.append({"type": f"response.{body['status']}", "response": body})
    return [{**event, "sequence_number": n} for n, event in enumerate(made)]


def sse(*made, **options):
    return stream(*made, done=False, **options)


def both(body):
    return lambda request: sse(*events(body)) if request.json.get("stream") else plain(body)


RICH = response(
    thought("rs_1", "First…", "Then 🙂"),
    said("Mail ana@example.com\n", phase="commentary"),
    thought("rs_2"),
    said("Done:\n\n\u2028é 🙂", "msg_2", phase="final_answer"),
    thought("rs_3", "Add."),
    called("c1", '{"a": 1}'),
    called("c2", '{"a": 2}'),
)


def mount(server, **config):
    return {"r": {"use": "openai_responses", "base_url": server.url, **config}}


@pytest.fixture
async def ask(server):
    async with calling(mount(server, api_key="sk-very-secret")) as ask:
        yield ask


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


def results(message):
    return [Message("tool", ("3",), call_id=call.id) for call in message.tool_calls]


def valid(body):
    from openai.types.responses import response_create_params as sdk

    kind = sdk.ResponseCreateParamsStreaming if body.get("stream") else sdk.ResponseCreateParamsNonStreaming
    return misfit(body, kind) is None


class TestContract(testing.ModelProviderContract):
    capabilities = CAPABILITIES - {"audio", "too_many_tools"}

    @pytest.fixture
    def serve(self):
        def answer(reply, body):
            assert_accepted("responses", body)
            if reply.failure == "no_answer":
                return [{"type": "response.created"}] if body.get("stream") else {}
            calls = [called(call.provider_id, call.arguments, call.name) for call in reply.tool_calls]
            tokens, message = reply.usage, said(reply.text)
            cached = {"cached_tokens": tokens.cache_read_tokens, "cache_write_tokens": tokens.cache_write_tokens}
            usage = {"input_tokens": tokens.input_tokens, "output_tokens": tokens.output_tokens}
            usage |= {"input_tokens_details": cached}
            usage |= {"output_tokens_details": {"reasoning_tokens": tokens.reasoning_tokens}}
            for cited in reply.citations:
                start = reply.text.index(cited.text)
                span = {"start_index": start, "end_index": start + len(cited.text)}
                message["content"][0]["annotations"].append({"url": cited.url, "title": cited.title, **span})
            sealed = {"encrypted_content": reply.state or "sealed"}
            thoughts = [thought("rs_1", reply.reasoning) | sealed] * bool(reply.reasoning)
            reasons = {"length": "max_output_tokens", "refusal": "content_filter", "unknown_finish": "bored"}
            reason = reasons.get(reply.failure or reply.finish)
            made = response(*thoughts, message, *calls, reason=reason, usage=usage if tokens.total_tokens else None)
            return events(made) if body.get("stream") else made

        def refusal(reply):
            """Its errors name a place in `input`."""
            return json.loads(json.dumps(reply.error).replace("messages.0.content.2", "input[0].content[2]"))

        return testing.serve_http(answer, lambda url: {"use": "openai_responses", "base_url": url}, refusal)


async def test_a_full_request_fits_the_sdks_types(server, streamed):
    server.default = both(RICH)
    body = {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "temperature": 1.0}
    async with calling(mount(server, api_key="k", headers={"X-Team": "blue"}, body=body)) as ask:
        ours = (await ask()).message
        foreign = Message("assistant", ("Hm.",), tool_calls=(ToolCall("fn.x", "{", "t1", "fn.x:1"),), provider="other")
        picture = Image.from_bytes(png(), "image/png")
        history = [user("Look", picture), ours, *results(ours), foreign, Message("tool", (picture,), call_id="t1")]
        schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
        fields = {"settings": {"temperature": 0.5, "top_p": 0.9, "max_tokens": 99, "stop": ["END"]}, "tools": [ADD]}
        await ask(*history, Message("assistant"), instructions="Hi.", output_schema=schema, stream=streamed, **fields)
        await ask(output_schema={"type": "object"})
    request, sent = server.requests[1], server.requests[1].json
    assert valid(sent)
    assert not valid({**sent, "input": [{**sent["input"][0], "novel": 1}]})
    assert not valid({**sent, "tools": [{"type": "function", "name": "add", "parameters": {}}]})
    assert (request.target, request.headers["authorization"], request.headers["x-team"]) == (
        "/v1/responses",
        "Bearer k",
        "blue",
    )
    assert (
        sent.items()
        >= {**body, "text": sent["text"], "temperature": 0.5, "max_output_tokens": 99, "store": False}.items()
    )
    assert sent["tools"][0]["strict"] is False
    closed = {
        "type": "json_schema",
        "name": "output",
        "schema": {**schema, "additionalProperties": False},
        "strict": True,
    }
    assert sent["text"] == {"verbosity": "low", "format": closed}
    assert server.requests[2].json["text"]["format"] == {**closed, "schema": {"type": "object"}, "strict": False}
    call, result = sent["input"][-3:-1]
    assert (call["name"], call["arguments"], call["call_id"]) == ("fn_x", "{}", result["call_id"])
    assert result["output"][0]["image_url"] == picture.url


@pytest.mark.parametrize("body", [RICH, response(said("Plain."))])
async def test_we_read_a_stream_as_the_sdk_does(server, ask, body):
    from openai import AsyncOpenAI

    server.default = both(body)
    async with AsyncOpenAI(base_url=server.url, api_key="k") as sdk, sdk.responses.stream(model="m", input="hi") as s:
        deltas = [event.delta async for event in s if event.type == "response.output_text.delta"]
        theirs = await s.get_final_response()
    ours = await ask(stream=True)
    items = {
        kind: [item for item in theirs.output if item.type == kind]
        for kind in ("message", "reasoning", "function_call")
    }
    assert ours.message.text == "\n\n".join(item.content[0].text for item in items["message"])
    assert [piece.removeprefix("\n\n") for piece in ask.shown()] == deltas
    assert ours.message.reasoning == "\n\n".join(part.text for item in items["reasoning"] for part in item.summary)
    calls = [(call.call_id, call.name, call.arguments) for call in items["function_call"]]
    assert [(call.provider_id, call.name, call.arguments) for call in ours.message.tool_calls] == calls
    used, cached = theirs.usage, theirs.usage.input_tokens_details
    counts = cached.cached_tokens, cached.cache_write_tokens, used.output_tokens_details.reasoning_tokens
    assert ours.usage == Usage(used.input_tokens, used.output_tokens, *counts)


async def test_a_stream_split_at_any_byte_reads_as_the_whole_body(server, ask):
    def essence(answer):
        return replace(
            answer.message, tool_calls=[replace(call, id="") for call in answer.message.tool_calls]
        ), answer.usage

    server.script(plain(RICH))
    expected, seeded = await ask(), random.Random(5)
    for end in ["\n", "\r\n", "\r"] * 4:
        lines = [
            f": wait{end}event: {e['type']}{end}data: {json.dumps(e, ensure_ascii=False)}{end * 2}"
            for e in events(RICH)
        ]
        data = "".join(lines).encode()
        cuts = sorted(seeded.sample(range(len(data)), 1000))
        server.script(Reply([data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]))
        ask.events.clear()
        assert essence(await ask(stream=True)) == essence(expected)
        assert "".join(ask.shown()) == expected.message.text
        assert "".join(ask.shown("reasoning_delta")) == expected.message.reasoning


async def test_reasoning_and_phase_return_in_order_after_a_restart_and_only_to_their_issuer(server):
    server.script(plain(response(*RICH["output"][:4])))
    server.default = plain(response(said("Fine.")))
    for model, session in ("r/m", "s"), ("r/m", "s"), ("other/m", "s"), ("r/m", "t"):
        async with Host.from_dict({"providers": {**mount(server), "other": mount(server)["r"]}}) as host:
            host.agents.register(Agent(name="a", model=model))
            await host.agents.invoke("a", "hi", session_id=session)
    first, second, foreign, apart = (request.json for request in server.requests)
    assert second["input"][:-1] == first["input"] + RICH["output"][:4]
    assert [item.keys() for item in foreign["input"]] == [{"type", "role", "content"}] * 5
    assert first["prompt_cache_key"] == second["prompt_cache_key"] != apart["prompt_cache_key"]


@pytest.mark.parametrize("masked", [str, lambda text: text.replace("ana@example.com", "[email]")])
async def test_a_masked_reply_keeps_its_items(server, ask, streamed, masked):
    server.default = both(RICH)
    reply = (await ask(stream=streamed)).message
    assert "ana@" not in reply.state
    await ask(user("hi"), replace(reply, content=(masked(reply.text),)), *results(reply))
    assert server.requests[1].json["input"][1:-2] == json.loads(masked(json.dumps(RICH["output"])))


async def test_a_rewritten_reply_leaves_no_reasoning_without_its_item(server, ask):
    server.default = both(RICH)
    await ask(replace((await ask()).message, content=("New.",), tool_calls=()))
    first, _, second, *_ = RICH["output"]
    expected = [first, said("", phase="commentary"), second, said("New.", "msg_2", phase="final_answer")]
    assert server.requests[1].json["input"] == expected


async def test_reasoning_in_the_clear_returns_as_the_message_has_it(server, ask, streamed):
    server.strict = False  # Only open servers reason in the clear.
    clear = {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "secret"}]}
    server.default = both(response(clear, said("Hi.")))
    reply = (await ask(stream=streamed)).message
    assert reply.reasoning == "secret"
    await ask(replace(reply, reasoning="masked"))
    assert server.requests[1].json["input"] == [json.loads(json.dumps(clear).replace("secret", "masked")), said("Hi.")]


@pytest.mark.parametrize(
    ("body", "finish"),
    [
        (response(thought("rs"), reason="max_output_tokens"), "length"),
        *(
            (response(said("A"), reason=r), "length")
            for r in ("max_messages", "steered", "reasoning_deadline_exceeded")
        ),
        (response({**called("c", '{"a'), "status": "incomplete"}), "length"),
        (response(called("c"), reason="content_filter"), "refusal"),
        (response(said("", content=[{"type": "refusal", "refusal": "No."}])), "refusal"),
        (response(called("c", ""), called("d", None)), "tool_calls"),
        (response(said("At the cap.")), "stop"),
    ],
)
async def test_endings(server, ask, streamed, body, finish):
    server.default = both(body)
    answer = await ask(stream=streamed, settings={"max_tokens": 50})
    assert answer.finish == finish
    assert "".join(ask.shown()) == (answer.message.text if streamed else "")
    assert finish != "tool_calls" or [call.arguments for call in answer.message.tool_calls] == ["{}", "{}"]


async def test_a_stop_sequence_cuts_the_answer(server, ask):
    server.default = both(response(said("one END two"), called("c")))
    answer = await ask(stream=True, settings={"stop": ["END"]})
    assert (answer.message.text, answer.message.tool_calls, ask.shown()) == ("one ", (), ["one "])


def failed(code):
    return both(response(said("par"), status="failed", error={"code": code, "message": "sk-very-secret failed."}))


BEGUN = events(response(called("c", '{"a": 1}')))[:4]


@pytest.mark.parametrize(
    ("reply", "code", "retryable"),
    [
        (failed("server_error"), "server_error", True),
        (failed("vector_store_timeout"), "server_error", True),
        (failed("rate_limit_exceeded"), "rate_limited", True),
        (failed("insufficient_quota"), "quota_exceeded", False),
        (failed("context_length_exceeded"), "context_overflow", False),
        *(
            (failed(code), "invalid_request", False)
            for code in ("invalid_prompt", "bio_policy", "data_residency_mismatch", "image_file_not_found")
        ),
        (both(response(status="failed")), "server_error", True),
        (both(response(reason="novel")), "unknown_finish_reason", False),
        (plain(response(status="cancelled")), "unknown_finish_reason", False),
        (sse(*BEGUN, {"type": "error", "code": "slow_down", "message": "Wait."}), "rate_limited", True),
        (sse({"type": "error", "error": {"type": "insufficient_quota"}}), "quota_exceeded", False),
        (sse(*BEGUN), "incomplete_stream", True),
        (stream(*BEGUN), "incomplete_stream", True),
        (sse(*BEGUN, events(response())[-1]), "server_error", True),
        (sse(*BEGUN, b"data: {broken\n\n"), "invalid_response", True),
        (plain({"choices": []}), "invalid_response", True),
        (Reply([b"<html><title>Log in</title></html>"]), "invalid_response", False),
        (Reply([b"<html><title>Bad gateway</title></html>"], 502), "server_error", True),
        (error(429, code="insufficient_quota"), "quota_exceeded", False),
        (error(400, code="context_length_exceeded"), "context_overflow", False),
    ],
)
async def test_failures(server, ask, streamed, reply, code, retryable):
    def with_id(request):
        made = reply(request) if callable(reply) else reply
        return replace(made, headers={**made.headers, "x-request-id": "req_7"})

    server.script(with_id)
    failure = await ask.failure(stream=streamed)
    assert (failure.code, failure.retryable, failure.details["request_id"]) == (code, retryable, "req_7")
    assert "very-secret" not in f"{failure} {failure.details}"


async def test_a_stalled_stream_times_out(server):
    server.script(sse(*BEGUN, end="hang"))
    async with calling(mount(server, timeout=0.1)) as ask:
        failure = await ask.failure(stream=True)
    assert (failure.category, failure.retryable) == ("timeout", True)


@pytest.mark.parametrize("body", [{"store": True}, {"previous_response_id": "r"}, {"text": "low"}])
async def test_body_fields_that_cannot_work_are_refused(server, body):
    with pytest.raises(ParError, match=next(iter(body))):
        async with calling(mount(server, body=body)):
            pass


@pytest.mark.parametrize(
    ("name", "cap", "text", "finish", "usage"),
    [
        ("text.sse", 20, "The capital of France is Paris.", "stop", Usage(27, 8)),
        ("text.json", 20, "The capital of France is Paris.", "stop", Usage(27, 8, 26)),
        ("length.sse", 2, "The capital", "length", Usage(27, 2, 26)),
    ],
)
async def test_llama_cpp_captures(server, ask, name, cap, text, finish, usage):
    server.strict = False  # llama.cpp takes a lower cap than OpenAI does.
    server.script(Reply([(CAPTURES / name).read_bytes()]))
    answer = await ask(stream=True, settings={"max_tokens": cap})
    assert (answer.message.text, "".join(ask.shown()), answer.finish, answer.usage) == (text, text, finish, usage)


@pytest.mark.parametrize("name", ["tool_call.json", "tool_call.sse"])
async def test_llama_cpp_captures_of_a_tool_call(server, ask, name):
    server.script(Reply([(CAPTURES / name).read_bytes()]))
    answer = await ask(stream=True)
    [call] = answer.message.tool_calls
    assert (answer.finish, call.name, call.arguments) == ("tool_calls", "calculator", '{"expression": "1234 * 5678"}')
    assert call.provider_id.startswith("call_")


async def test_prompt_cache_false_sends_no_key(server):
    server.default = plain(response(said("Fine.")))
    tree = {"providers": {"r": {**mount(server)["r"], "prompt_cache": False}}, "agents": {"a": {"model": "r/m"}}}
    async with Host.from_dict(tree) as host:
        await host.agents.invoke("a", "hi")
    assert "prompt_cache_key" not in server.requests[0].json
