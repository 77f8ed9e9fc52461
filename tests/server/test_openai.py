"""The official client against the server, over a real socket."""

import asyncio
import json
import sys
from pathlib import Path

import httpx
import openai
import pytest
from pydantic import BaseModel

from par_host import (
    Agent,
    AttemptReset,
    Host,
    Image,
    Message,
    ModelResponse,
    ParError,
    ServerService,
    TextDelta,
    TurnEnded,
    Usage,
)
from par_host.testing import ScriptedModel

pytestmark = pytest.mark.real
PIXEL = "data:image/png;base64,iVBORw0KGgo="
REFUND = ScriptedModel.call("refund")


class City(BaseModel):
    name: str


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def outage():
    return ParError("It is down.", category="external_failure", retryable=True, details={"retry_after": 0})


class Rig:
    def __init__(self, host, model, client):
        self.host, self.model, self.client, self.refunds = host, model, client, 0

    def offer_refund(self, **how):
        async def refund() -> str:
            self.refunds += 1
            return "Refunded."

        self.host.tools.register(refund, **how)

    async def ask(self, *messages, stream=False, **more):
        """The reply's text and session."""
        raw = await self.client.chat.completions.with_raw_response.create(
            model="clerk", messages=list(messages), stream=stream, **more
        )
        if stream:
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in raw.parse()])
        else:
            text = raw.parse().choices[0].message.content
        return text, raw.headers["x-session-id"]

    def seen(self):
        return [(message.role, message.text) for message in self.model.requests[-1].messages]


@pytest.fixture
async def rig(request):
    server = {"tokens": {"app": {"token": "secret"}}, "agents": ["clerk", "writer"], **getattr(request, "param", {})}
    masks = server.pop("masks", True)
    tree = {
        "plugins": {"server": server, "pii_mask": {"enabled": masks}, "retry": {"enabled": False}},
        "agents": {
            "clerk": {"model": "mock/m", "instructions": "Be brief.", "tools": ["*"]},
            "writer": {"model": "mock/m", "max_continuations": 1},
            "hidden": {"model": "mock/m"},
        },
    }
    model = ScriptedModel()
    async with (
        Host.from_dict(tree, instances={"providers.mock": model}) as host,
        host.get(ServerService).listen(port=0) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="secret") as client,
    ):
        yield Rig(host, model, client)


both_ways = pytest.mark.parametrize("stream", [False, True])


async def test_agents_are_the_models(rig):
    assert [model.id async for model in rig.client.models.list()] == ["clerk", "writer"]
    assert (await rig.client.models.retrieve("clerk")).id == "clerk"
    with pytest.raises(openai.NotFoundError, match="Did you mean") as caught:
        await rig.client.models.retrieve("clerc")
    assert caught.value.code == "unknown_agent"
    with pytest.raises(openai.NotFoundError):
        await rig.client.chat.completions.create(model="hidden", messages=[user("a")])


@both_ways
@pytest.mark.parametrize("rig", [{"agents": ["deaf"]}], indirect=True)
async def test_no_options_keep_the_history_from_an_agent(rig, stream):
    rig.host.agents.register(Agent(name="deaf", model="mock/m"))
    with pytest.raises(ParError, match="no hook that false could switch off"):
        await rig.host.agents.invoke("deaf", "Hi", options={"server": False})
    rig.model.script("Who?")
    messages = [user("I am Ana."), assistant("Hello."), user("Who am I?")]
    answer = await rig.client.chat.completions.create(model="deaf", messages=messages, stream=stream)
    if stream:
        assert [chunk async for chunk in answer]
    assert [message.text for message in rig.model.requests[0].messages] == ["I am Ana.", "Hello.", "Who am I?"]


async def test_a_stream_has_role_deltas_finish_and_usage(rig):
    rig.model.script(*[ModelResponse(Message("assistant", ("One two",)), "length", Usage(5, 2))] * 2)
    ask = {"model": "clerk", "messages": [user("Count")]}
    stream = await rig.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    first, *deltas, last, usage = [chunk async for chunk in stream]
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in deltas) == "One two"
    assert (last.choices[0].finish_reason, usage.choices, usage.usage.total_tokens) == ("length", [], 7)
    async with rig.client.chat.completions.with_streaming_response.create(**ask, stream=True) as response:
        text = await response.text()
    assert text.endswith("data: [DONE]\n\n") and "usage" not in text


async def test_an_answer_that_goes_on_after_a_cut_streams_as_one(rig):
    rig.model.script(ModelResponse(Message("assistant", ("Hal",)), "length"), "ves.")
    stream = await rig.client.chat.completions.create(model="writer", messages=[user("a")], stream=True)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "Halves."


async def test_history_keeps_its_roles_and_is_masked_before_it_is_logged(rig):
    rig.model.script("Yes.")
    picture = [{"type": "text", "text": "I am ana@"}, {"type": "text", "text": "example.com"}]
    picture.append({"type": "image_url", "image_url": {"url": PIXEL}})
    history = [{"role": "system", "content": "Copy cy@example.com"}, user(picture), assistant("Hi ben@example.com")]
    _, session = await rig.ask(*history, user(picture))
    assert rig.seen() == [
        ("user", "The client application says:\nCopy [REDACTED]"),
        ("user", "I am [REDACTED]"),
        ("assistant", "Hi [REDACTED]"),
        ("user", "I am [REDACTED]"),
    ]
    request = rig.model.requests[0]
    assert request.messages[1].content[1] == request.messages[3].content[1] == Image(PIXEL)
    assert (request.instructions, request.settings, request.tools) == ("Be brief.", {}, ())
    assert "example.com" not in "".join([line async for line in rig.host.sessions.export(session)])


@both_ways
async def test_a_conversation_is_stored_once_and_a_branch_apart(rig, stream):
    rig.offer_refund()
    rig.model.script(["Let me see.", REFUND], "Done.", "B", "C", "D")
    history = [{"role": "system", "content": "Be kind."}, user("a")]
    text, session = await rig.ask(*history, stream=stream)
    assert text == ("Let me see.\n\nDone." if stream else "Done.")
    history += [assistant(text), user("b")]
    assert await rig.ask(*history, stream=stream) == ("B", session)
    assert [role for role, _ in rig.seen()] == ["user", "user", "assistant", "tool", "assistant", "user"]
    _, branch = await rig.ask(*history, stream=stream)
    assert branch != session and rig.seen()[1:] == [("user", "a"), ("assistant", text), ("user", "b")]
    assert (await rig.ask(*history, assistant("B"), user("c"), user="another"))[1] not in (session, branch)


async def test_a_session_that_has_moved_on_is_not_continued(rig):
    rig.model.script("A", "Aside", "B")
    _, session = await rig.ask(user("a"))
    await rig.host.agents.invoke("clerk", "aside", session_id=session)
    assert (await rig.ask(user("a"), assistant("A"), user("b")))[1] != session


async def test_a_named_session_is_the_history(rig):
    rig.model.script("A", "B", "Hers", "C")
    named = {"extra_headers": {"X-Session-Id": "mine"}}
    await rig.ask(user("a"), **named)
    assert await rig.ask(user("other"), assistant("other"), user("b"), user("c"), **named) == ("B", "mine")
    assert [text for _, text in rig.seen()] == ["a", "A", "b", "c"]
    await rig.host.agents.invoke("clerk", "Hello", session_id="hers", scope="ana")
    assert await rig.ask(user("a"), extra_headers={"X-Session-Id": "hers"}) == ("C", "hers")
    assert [text for _, text in rig.seen()] == ["a"]


async def test_typed_output_shows_only_the_valid_json(rig):
    rig.model.script(*['{"name": 1}', 'Here: {"name": "Oslo"}'] * 2)
    ask = {"model": "clerk", "messages": [user("Capital?")], "response_format": City}
    assert (await rig.client.chat.completions.parse(**ask)).choices[0].message.parsed == City(name="Oslo")
    async with rig.client.chat.completions.stream(**ask) as stream:
        assert (await stream.get_final_completion()).choices[0].message.parsed == City(name="Oslo")


@both_ways
async def test_an_idempotency_key_runs_once(rig, stream):
    rig.offer_refund()
    rig.model.script(REFUND, "Done.")
    keyed = {"extra_headers": {"Idempotency-Key": "k1"}, "stream": stream}
    assert await rig.ask(user("Refund"), **keyed) == await rig.ask(user("Refund"), **keyed)
    assert rig.refunds == 1
    with pytest.raises(openai.ConflictError):
        await rig.ask(user("Other"), **keyed)


@both_ways
async def test_the_sdk_retries_a_failure_only_before_any_tool(rig, stream):
    rig.offer_refund()
    rig.model.script(outage(), REFUND, outage(), "Never asked for.")
    with pytest.raises(openai.InternalServerError) as caught:
        await rig.ask(user("a"), assistant("A"), user("Refund"), stream=stream)
    assert (caught.value.status_code, rig.refunds, len(rig.model.requests)) == (502, 1, 3)
    assert [text for _, text in rig.seen()] == ["a", "A", "Refund", "", "Refunded."]


async def test_the_sdks_retry_after_a_timeout_repeats_no_tool(rig):
    rig.offer_refund()
    rig.model.script("Warm.", REFUND, lambda request: asyncio.Event().wait(), "Done.")
    await rig.ask(user("Warm up"))
    assert (await rig.ask(user("Refund"), timeout=2))[0] == "Done."
    assert rig.refunds == 1 and rig.seen()[-1] == ("tool", "Refunded.")


@pytest.mark.parametrize("code", ["answer_withdrawn", "external_failure"])
async def test_a_stream_that_cannot_go_on_ends_in_an_error(rig, code):
    def broken(request):
        request.emit(TextDelta("Half\n"))
        if code == "external_failure":
            raise outage()
        request.emit(AttemptReset())
        return "Whole"

    rig.model.script(broken)
    stream = await rig.client.chat.completions.create(model="clerk", messages=[user("a")], stream=True)
    text = ""
    with pytest.raises(openai.APIError) as caught:
        async for chunk in stream:
            text += chunk.choices[0].delta.content
    assert (text, caught.value.code) == ("Half\n", code)


@both_ways
async def test_a_waiting_turn_says_so_and_goes_on_after_the_decision(rig, stream):
    rig.offer_refund(approval=True)
    rig.model.script(REFUND, "It is refunded.", "Welcome.")
    history = [user("Refund")]
    text, session = await rig.ask(*history, stream=stream)
    (approval,) = (await rig.host.agents.resume(session)).approvals
    assert approval.id in text and "`refund`" in text
    history += [assistant(text), user("I approve")]
    text, _ = await rig.ask(*history, stream=stream)
    assert "not passed on" in text and rig.refunds == 0
    await rig.host.approvals.decide(approval.id, approve=True, by="ben")
    reply = await rig.ask(*history, assistant(text), user("Thanks"), stream=stream)
    assert reply == ("It is refunded.\n\nWelcome.", session) and rig.refunds == 1


async def test_a_waiting_turn_is_a_refusal_to_a_parser(rig):
    rig.offer_refund(approval=True)
    rig.model.script(REFUND)
    reply = await rig.client.chat.completions.parse(model="clerk", messages=[user("a")], response_format=City)
    assert reply.approvals[0] in reply.choices[0].message.refusal


async def send_without_reading(rig, stream):
    url = rig.client.base_url
    body = json.dumps({"model": "clerk", "messages": [user("a")], "stream": stream})
    head = f"Host: {url.host}:{url.port}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    _, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\nAuthorization: Bearer secret\r\n\r\n{body}".encode())
    return writer


@both_ways
async def test_a_disconnect_cancels_the_turn(rig, stream):
    asked = asyncio.Event()
    rig.model.script(lambda request: asked.set() or asyncio.Event().wait())
    async with asyncio.timeout(10), rig.host.events.listen(TurnEnded) as ended:
        writer = await send_without_reading(rig, stream)
        await asked.wait()
        writer.close()
        assert (await anext(ended)).status == "cancelled"


@pytest.mark.parametrize("rig", [{"keep_alive": 0.05}], indirect=True)
async def test_a_silent_stream_gets_comments(rig):
    rig.model.script(lambda request: asyncio.Event().wait())
    create = rig.client.chat.completions.with_streaming_response.create
    async with asyncio.timeout(5), create(model="clerk", messages=[user("a")], stream=True) as response:
        received = b""
        async for data in response.http_response.stream:
            if b": keep-alive" in (received := received + data):
                break
    assert b'"role":"assistant"' in received


async def test_the_client_works_against_par_serve(tmp_path):
    (tmp_path / "compose.toml").write_text('[providers.mock]\n[agents.clerk]\nmodel = "mock/echo"')
    par = Path(sys.executable).with_name("par")
    server = await asyncio.create_subprocess_exec(par, "serve", "--port", "0", stdout=asyncio.subprocess.PIPE)
    try:
        url = (await server.stdout.readline()).split()[-1].decode()
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            rig = Rig(None, None, client)
            text, session = await rig.ask(user("Plain words"))
            streamed = await rig.ask(user("Plain words"), assistant(text), user("In a stream"), stream=True)
        assert (text, streamed) == ("Plain words", ("In a stream", session))
    finally:
        server.terminate()
        await server.communicate()


@pytest.mark.parametrize("rig", [{"masks": False}], indirect=True)  # A mask holds such long deltas back.
async def test_a_stalled_client_is_buffered_only_so_far(rig):
    async def endless(request):
        for _ in range(1000):
            request.emit(TextDelta("word " * 20_000))
            await asyncio.sleep(0.001)
        return "All of it was buffered."

    rig.model.script(endless, "Served.")
    async with asyncio.timeout(20), rig.host.events.listen(TurnEnded) as ended:
        writer = await send_without_reading(rig, stream=True)
        assert (await anext(ended)).status == "cancelled"
        assert (await rig.ask(user("b")))[0] == "Served."
        writer.close()


async def test_malformed_requests_get_400_in_openais_shape(rig):
    image = {"type": "image_url", "image_url": {"url": PIXEL}}
    changes = [
        {"model": 1},
        {"messages": []},
        {"messages": [user("a")] * 10_001},
        {"messages": [user(" ")]},
        {"messages": [user(5)]},
        {"messages": [{"role": "system", "content": "a"}]},
        {"messages": [user("a"), assistant("b")]},
        {"messages": [assistant([image]), user("a")]},
        {"messages": [user([{"type": "input_audio"}])]},
        {"messages": [user([{**image, "image_url": {"url": "file:///picture.png"}}])]},
        {"n": 2},
        {"options": {"pii_mask": False}},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": "json:loads"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
    ]
    good = {"model": "clerk", "messages": [user("a")]}
    cases = [(body, {}) for body in ["{", "[]", *[json.dumps({**good, **change}) for change in changes]]]
    cases.append((json.dumps(good), {"X-Session-Id": "s" * 300}))
    async with httpx.AsyncClient(
        headers={"content-type": "application/json", "authorization": "Bearer secret"}
    ) as http:
        for body, headers in cases:
            response = await http.post(f"{rig.client.base_url}chat/completions", content=body, headers=headers)
            assert response.status_code == 400, body[:200]
            assert response.json()["error"].keys() >= {"message", "type", "param", "code"}
    assert not rig.model.requests and not [id async for id in rig.host.sessions.ids()]


@pytest.mark.parametrize("field", ["tool_choice", "function_call"])
async def test_no_tool_runs_when_the_client_forbids_calls(rig, field):
    rig.offer_refund()
    rig.model.script(REFUND, "A refund")
    assert (await rig.ask(user("Give this chat a title."), **{field: "none"}))[0] == "A refund"
    assert (rig.refunds, rig.model.requests[0].tools) == (0, ())
