"""The `ollama` provider, against a scripted server on loopback."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest

from par_host import Host, Image, Message, ModelRequest, ParError, RunContext, ToolCall, ToolSpec, Usage, plugin
from par_host.testing import ModelProviderContract
from support.built_ins import built_in
from support.model_calls import calling, user
from support.model_server import ModelServer, Reply, plain

ADD = ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]})
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}}
DOT = Image.from_bytes(b"a dot", "image/png")


def said(content="", **message):
    return {"message": {"role": "assistant", "content": content, **message}, "done": False}


def done(reason="stop", **counts):
    return {**said(), "done": True, "done_reason": reason, **counts}


def lines(*events, **options):
    pieces = [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in events]
    return Reply(pieces, headers={"content-type": "application/x-ndjson"}, **options)


def refusal(status, words):
    return plain({"error": words}, status)


class Ollama(ModelServer):
    """It answers all but chats and embeddings by itself. Those take the next of `answers`, or else "ok"."""

    def __init__(self):
        super().__init__(default=self._route)
        self.version, self.window, self.loaded = "0.24.0", 4096, None
        self.shown = {
            "capabilities": ["completion", "tools", "vision"],
            "model_info": {"general.architecture": "qwen3", "qwen3.context_length": 262144},
        }
        self.answers, self.chats, self.loads = [], [], 0

    def answer(self, request):
        return self.answers.pop(0) if self.answers else lines(said("ok"), done())

    def _route(self, request):
        match request.target:
            case "/api/version":
                return plain({"version": self.version})
            case "/api/show":
                return plain(self.shown) if self.shown else refusal(404, f"model '{request.json['model']}' not found")
            case "/api/ps":
                ours = [{"name": "m:latest", "context_length": self.loaded}] if self.loaded else []
                return plain({"models": [*ours, {"name": "other/m:latest", "context_length": 99999}]})
            case "/api/chat" if not request.json["messages"]:
                self.loaded, self.loads = self.window, self.loads + 1
                return plain(done("load"))
            case "/api/chat" | "/api/embed":
                self.chats.append(request.json)
                return self.answer(request)
        return Reply([b"404 page not found"], 404)


@pytest.fixture
async def server():
    async with Ollama() as server:
        yield server


def calling_ollama(server, **config):
    return calling({"ollama": {"base_url": server.url, **config}})


@pytest.fixture
async def ask(server):
    async with calling_ollama(server) as ask:
        yield ask


class TestContract(ModelProviderContract):
    capabilities = (
        *("reasoning", "reasoning_echo", "call_ids", "text_deltas", "cache_read_tokens", "no_usage", "api_key"),
        *("error_codes", "error_words", "status", "retry_headers", "unknown_finish", "garbled", "conflict"),
        *("no_path", "redirect", "retired_model", "low_credit", "tool", "setting"),
    )

    @pytest.fixture
    def serve(self):
        @asynccontextmanager
        async def serve(reply):
            def answer(request):
                reply.requests.append(request.json)
                if reply.status != 200:
                    return plain({"error": reply.error["error"]["message"]}, reply.status, reply.headers)
                if reply.failure == "hang":
                    return Reply(status=None, end="hang")
                events = [said(thinking=char) for char in reply.reasoning] + [said(char) for char in reply.text]
                for call in reply.tool_calls:
                    function = {"name": call.name, "arguments": json.loads(call.arguments)}
                    events.append(said(tool_calls=[{"id": call.provider_id, "function": function}]))
                counts = {"prompt_eval_count": reply.usage.input_tokens, "eval_count": reply.usage.output_tokens}
                counts["prompt_eval_cached_count"] = reply.usage.cache_read_tokens
                reason = {"length": "length", "unknown_finish": "bored"}.get(reply.failure or reply.finish, "stop")
                whole = lines(*events) if reply.failure == "broken_stream" else lines(*events, done(reason, **counts))
                whole.pieces[1:1] = [b'{"damaged\n'] * (reply.failure == "garbled")
                return whole

            async with Ollama() as server:
                server.answer = answer
                yield {"use": "ollama", "base_url": server.url}

        return serve


async def unused_client(**config):
    """It is only looked at, so its address is never called."""
    ollama, made = built_in("providers", "ollama"), []

    @plugin
    async def watched(ctx, config: ollama.config_type):
        async with ollama.running(ctx, config) as client:
            made.append(client)
            yield client

    async with Host.from_dict({"providers": {"ollama": {"use": watched, **config}}}):
        return made[0]


@pytest.mark.parametrize(
    ("variable", "root"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("0.0.0.0:8000", "http://127.0.0.1:8000"),
        (":8000", "http://127.0.0.1:8000"),
        (' "box.test" ', "http://box.test:11434"),
        ("box.test:99999", "http://box.test:11434"),
        ("http://box.test", "http://box.test:80"),
        ("https://box.test/llm/", "https://box.test:443/llm"),
        ("http://api:8000/v1", "http://api:8000"),
        ("::1", "http://[::1]:11434"),
        ("[::]:8000", "http://[::1]:8000"),
        ("ollama.com", "https://ollama.com:443"),
    ],
)
async def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, variable, root):
    monkeypatch.setenv("OLLAMA_HOST", variable)
    assert (await unused_client()).url("/api/chat") == f"{root}/api/chat"
    assert (await unused_client(base_url="http://api")).url("/api/chat") == "http://api/api/chat"


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/api", "/api/chat", "/v1/chat/completions"])
async def test_a_pasted_base_url_works(server, path):
    async with calling_ollama(server, base_url=f"http://127.0.0.1:{server.port}{path}") as ask:
        assert (await ask()).message.text == "ok"


async def test_the_key_variable_is_for_the_cloud_alone(server, monkeypatch):
    await (await unused_client()).check("m")
    with pytest.raises(ParError, match="OLLAMA_API_KEY"):
        await (await unused_client(base_url="https://ollama.com")).check("m")
    monkeypatch.setenv("OLLAMA_API_KEY", "cloud-key")
    assert "cloud-key" in (await unused_client(base_url="https://ollama.com")).secrets()
    assert "cloud-key" not in (await unused_client()).secrets()
    async with calling_ollama(server) as ask:
        await ask()
    assert not any("authorization" in request.headers for request in server.requests)


class Signing(httpx.Auth):
    def sync_auth_flow(self, request):
        request.headers["signed"] = request.method
        yield request


class AsyncSigning(httpx.Auth):
    async def async_auth_flow(self, request):
        request.headers["signed"] = request.method
        yield request


@pytest.mark.parametrize("auth", [Signing, AsyncSigning])
async def test_every_request_carries_the_tenants_key_and_the_applications_auth(server, auth):
    async with calling_ollama(server, auth=auth(), api_key="shared") as ask:
        ask.host.providers.register_credentials("ollama", lambda run: f"key-of-{run.scope}")
        await ask.host.providers.complete(ModelRequest("ollama/m", [user("hi")], run=RunContext(scope="a")))
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer key-of-a"}
    methods = {request.target: request.headers["signed"] for request in server.requests}
    assert methods == {"/api/version": "GET", "/api/show": "POST", "/api/ps": "GET", "/api/chat": "POST"}


async def test_a_chat_forbids_truncation_and_the_model_is_surveyed_once(server, ask):
    await asyncio.gather(ask(), ask())
    asked = len(server.requests)
    await ask()
    assert (len(server.requests), server.loads) == (asked + 1, 1)
    assert server.chats[-1] == {
        "model": "m",
        "messages": [{"role": "user", "content": "hi"}],
        "options": {"num_ctx": 32768},
        "stream": True,
        "truncate": False,
        "shift": False,
    }


@pytest.mark.parametrize(
    ("state", "shown", "config", "window", "loads"),
    [
        ({"window": 65536}, {}, {}, 65536, 1),
        ({"window": 65536, "loaded": 2048}, {}, {}, 65536, 1),
        ({"loaded": 32768}, {}, {}, 32768, 0),
        ({}, {"parameters": 'stop "x"\nnum_ctx     131072'}, {}, 131072, 0),
        ({}, {"parameters": "num_ctx     1.048576e+06"}, {}, 1048576, 0),
        ({}, {"parameters": "num_ctx     2048"}, {}, 32768, 0),
        ({}, {"model_info": {"general.architecture": "a", "a.context_length": 8192}}, {}, 8192, 0),
        ({"window": 65536}, {}, {"context_size": 2048}, 2048, 0),
        ({}, {"remote_host": "https://ollama.com:443"}, {}, None, 0),
    ],
)
async def test_the_window(server, state, shown, config, window, loads):
    vars(server).update(state)
    server.shown |= shown
    async with calling_ollama(server, **config) as ask:
        await ask()
    assert (server.chats[0]["options"].get("num_ctx"), server.loads) == (window, loads)


async def test_a_cloud_model_is_not_loaded(server, ask):
    await ask(model="ollama/m:120b-cloud")
    assert (server.chats[0]["options"], server.loads) == ({}, 0)


async def test_a_server_that_would_truncate_gets_no_chat(server, ask, caplog):
    server.version = "0.12.5"
    error = await ask.failure()
    assert (error.code, server.chats) == ("server_too_old", [])
    assert "0.12.5" in error.message and "0.12.6" in error.remedy
    server.version = "0.12.10-rc1"
    assert (await ask()).message.text == "ok"
    server.version = "0.0.0"
    await ask(model="ollama/another")
    assert "has no version" in caplog.text


@pytest.mark.parametrize(
    ("reply", "code", "remedy"),
    [
        (refusal(400, "the input length exceeds the context length"), "context_overflow", "raise `context_size`"),
        (lines({"error": "the prompt is longer than the context length"}), "context_overflow", "is 32768 tokens"),
        (refusal(400, "library/m:latest does not support tools"), "tools_unsupported", "synthesized_tools"),
        (refusal(400, '"m" does not support thinking'), "unsupported_setting", "`reasoning_effort`"),
        (refusal(500, 'option "top_k" must be of type integer'), "invalid_request", "`top_k`"),
        (refusal(500, "failed to process inputs: image: unknown format"), "invalid_request", "JPEG"),
        (refusal(500, "model requires more system memory (9 GiB)"), "server_error", "Lower `context_size`"),
        (lines(said("a"), {"error": "error parsing tool call: raw='{'"}), "tool_use_failed", "Try again"),
        (lines(said("a"), done("unload")), "unknown_finish_reason", "log"),
        (Reply([b'{"message": {"content": "a"}, "do']), "incomplete_stream", "Try again"),
        (Reply([b"<html>Sign in</html>"]), "invalid_response", "Ollama's own API"),
        (lines({"choices": []}), "invalid_response", "Ollama's own API"),
    ],
)
async def test_a_failure_names_its_remedy(server, ask, reply, code, remedy):
    server.answers.append(reply)
    error = await ask.failure(settings={"reasoning_effort": "low", "top_k": "x"})
    assert error.code == code and remedy in error.remedy


async def test_a_window_at_the_models_limit_is_not_said_to_be_raisable(server, ask):
    server.answers.append(refusal(400, "the input length exceeds the context length"))
    assert "cannot pass this one's 262144" in (await ask.failure(settings={"num_ctx": 262144})).remedy


async def test_a_missing_model_and_a_stopped_server(server, ask):
    server.shown = None
    error = await ask.failure(model="ollama/qwen3:8b")
    assert error.code == "unknown_model" and "`ollama pull qwen3:8b`" in error.remedy
    await server.__aexit__()
    error = await ask.failure()
    assert error.code == "connection_failed" and "`ollama serve`" in error.remedy


async def test_settings_land_where_ollama_reads_them(server):
    body = {"keep_alive": "1h", "think": True, "seed": 1, "options": {"num_predict": 5, "min_p": 0.1}}
    common = {"temperature": 0, "top_p": 0.5, "max_tokens": 9, "stop": "END", "reasoning_effort": "none"}
    async with calling_ollama(server, body=body, context_size=100) as ask:
        await ask(settings={**common, "top_k": 3, "num_ctx": 200, "options": {"seed": 2, "newer": 1}})
        await ask(settings={"reasoning_effort": "high", "tool_choice": "auto", "seed": None})
    first, second = server.chats
    assert (first["keep_alive"], first["think"], second["think"]) == ("1h", False, "high")
    own = {"top_k": 3, "num_ctx": 200, "seed": 2, "newer": 1, "min_p": 0.1}
    assert first["options"] == {"temperature": 0, "top_p": 0.5, "num_predict": 9, "stop": ["END"], **own}
    assert second["options"] == {"num_ctx": 100, "seed": 1, "num_predict": 5, "min_p": 0.1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tool_choice", "required"),
        ("tool_choice", {"name": "add"}),
        ("tools", ["web_search"]),
        ("parallel_tool_calls", False),
        ("truncate", True),
        ("options", 3),
        ("format", "json"),
    ],
)
async def test_a_setting_that_would_be_ignored_is_refused(server, ask, name, value):
    request = ModelRequest("ollama/m", [user("hi")], tools=[ADD], settings={name: value}, output_schema=SCHEMA)
    for attempt in (ask.host.providers.check_request, ask.host.providers.complete):
        with pytest.raises(ParError) as caught:
            await attempt(request)
        assert (caught.value.code, caught.value.details["setting"]) == ("unsupported_setting", name)
    assert not server.requests


@pytest.mark.parametrize("name", ["shift", "top_kk"])
async def test_so_is_such_a_field_of_body(server, name):
    with pytest.raises(ParError, match=name):
        async with calling_ollama(server, body={name: 1}):
            pass


async def test_a_format_is_sent_only_when_no_tool_is(server, ask):
    await ask(tools=[ADD], output_schema=SCHEMA)
    await ask(tools=[ADD], output_schema=SCHEMA, settings={"tool_choice": "none"})
    await ask(withheld_tools=[ADD])
    assert [("tools" in chat, chat.get("format")) for chat in server.chats] == [
        (True, None),
        (False, SCHEMA),
        (False, None),
    ]
    assert all('"sum"' in chat["messages"][0]["content"] for chat in server.chats[:2])


async def test_a_tools_schema_is_put_in_the_keywords_that_ollama_keeps(server, ask):
    node = {"type": "object", "title": "Node", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    properties = {
        "unit": {"allOf": [{"$ref": "#/$defs/Unit"}], "description": "Its unit."},
        "count": {"type": "integer", "description": "How many.", "minimum": 1},
        "either": {"oneOf": [{"const": 1}, {"type": "array", "items": {"$ref": "#/$defs/Unit"}}]},
        "anything": True,
        "node": {"$ref": "#/$defs/Node"},
    }
    definitions = {"Unit": {"enum": ["m", "s"]}, "Node": node}
    await ask(tools=[ToolSpec("f", "", {"properties": properties, "$defs": definitions, "required": ["unit"]})])
    assert server.chats[0]["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "required": ["unit"],
        "$defs": definitions,
        "properties": {
            "unit": {"enum": ["m", "s"], "description": "Its unit."},
            "count": {"type": "integer", "description": 'How many. {"minimum":1}'},
            "either": {"anyOf": [{"enum": [1]}, {"type": "array", "items": {"enum": ["m", "s"]}}]},
            "anything": {},
            "node": {"type": "object", "properties": {"next": {"description": '{"$ref":"#/$defs/Node"}'}}},
        },
    }


async def test_an_answer_cut_at_any_byte_is_read_and_goes_back_whole(server, ask):
    call = {"id": "call_x", "function": {"index": 0, "name": "add", "arguments": {"a": 1}}}
    counts = {"prompt_eval_count": 9, "eval_count": 4, "prompt_eval_cached_count": 5}
    data = b"\r\n".join(lines(said(thinking="Hm."), said("Grüße"), said(tool_calls=[call]), done(**counts)).pieces)
    server.answers.append(Reply([bytes([byte]) for byte in data.rstrip()]))
    response = await ask(tools=[ADD], stream=True)
    assert (response.finish, response.usage) == ("tool_calls", Usage(9, 4, 5))
    assert (ask.shown("reasoning_delta"), ask.shown()) == (["Hm."], ["Grüße"])
    await ask(user("hi"), response.message, Message("tool", ("1", DOT), call_id=response.message.tool_calls[0].id))
    assert server.chats[1]["messages"][1:] == [
        {"role": "assistant", "content": "Grüße", "thinking": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "1", "images": ["YSBkb3Q="], "tool_name": "add", "tool_call_id": "call_x"},
    ]


async def test_another_providers_broken_call_is_sent_in_a_form_that_ollama_reads(server, ask):
    theirs = Message("assistant", tool_calls=(ToolCall("add", '{"a', "c1", "toolu_1"),), provider="anthropic")
    await ask(user("hi"), theirs, Message("tool", ("Bad JSON.",), call_id="c1", is_error=True))
    _, reply, result = server.chats[0]["messages"]
    assert reply["tool_calls"][0]["function"]["arguments"] == {}
    assert result["tool_call_id"] == reply["tool_calls"][0]["id"] != "toolu_1"


@pytest.mark.parametrize(
    ("image", "capabilities"),
    [(Image("https://pictures.test/a.png"), ["vision"]), (Image("data:image/png;base64,!"), []), (DOT, ["completion"])],
)
async def test_an_image_that_would_go_unseen_fails_its_turn_and_no_later_one(server, image, capabilities):
    server.shown["capabilities"] = capabilities
    composition = {
        "providers": {"ollama": {"base_url": server.url}},
        "services": {"session_storage": {"use": "memory"}},
        "agents": {"a": {"model": "ollama/m"}},
    }
    async with Host.from_dict(composition) as host:
        with pytest.raises(ParError, match="part 2 of the input") as caught:
            await host.agents.invoke("a", ["Look.", image], session_id="s")
        assert (caught.value.details["refused"], caught.value.details["part"]) == ("image", image.digest)
        assert (await host.agents.invoke("a", "Never mind.", session_id="s")).text == "ok"
    assert [any("images" in message for message in chat["messages"]) for chat in server.chats] == [False]


async def test_a_history_with_many_images_by_url_goes_on(ask):
    images = [Image(f"https://pictures.test/{number}.png") for number in range(40)]
    assert (await ask(user(*images), Message("assistant", ("Nice.",)), user("And?"))).message.text == "ok"


async def test_embeddings_forbid_truncation(server):
    server.answers += [plain({"embeddings": [[1.0], [2.0]]}), refusal(400, "input exceeds maximum context length")]
    async with calling_ollama(server, context_size=512, body={"keep_alive": 0, "think": True}) as ask:
        assert await ask.host.providers.embed("ollama/m", ["a", "b"]) == [[1.0], [2.0]]
        with pytest.raises(ParError, match="`context_size`") as caught:
            await ask.host.providers.embed("ollama/m", ["long"])
    assert caught.value.code == "context_overflow"
    wanted = {"model": "m", "input": ["a", "b"], "truncate": False, "keep_alive": 0, "options": {"num_ctx": 512}}
    assert server.chats[0] == wanted
