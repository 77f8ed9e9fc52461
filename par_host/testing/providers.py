"""The contract of the `providers` service, which finds a model and calls it through the hooks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, cast

import pytest

from par_host import (
    DEFAULT_SCOPE,
    Agent,
    Context,
    EmbeddingRequest,
    Embeddings,
    Event,
    File,
    Image,
    Message,
    ModelRequest,
    ModelResponse,
    ParError,
    RunContext,
    TextDelta,
    ToolCall,
    ToolContext,
    ToolSpec,
    Usage,
    plugin,
)
from par_host.testing.agents.rig import (
    ANNOUNCED,
    CANCELLED,
    ERRORS,
    HOOKED,
    OWNED,
    REGISTRY,
    Rig,
    ServiceContract,
    cancel,
    promises,
    refused,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.rig import OWN_IDS

ROUTED = "The promise of routing (a request reaches its provider whole, and the response names who answered)"
RESET = "The promise of attempts (calling `call_next` again emits `attempt_reset`, and nothing else does)"
EMBEDDED = "The promise of embeddings (a vector for each text, in order, all of one length and finite)"

KEYED = "The promise of credentials (each call has its run's key, and never falls back on another)"
SPENT = "The promise of spending (each answer is priced, and counts once in its turn and in those above)"
FITTED = "The promise of fitting (a provider gets what it takes, and what it refused does not end a conversation)"


class Ruler:
    """It only embeds: first with the given answers, and then by each text's length."""

    def __init__(self, *answers: Any) -> None:
        self.answers, self.asked = list(answers), list[tuple[str, int]]()

    async def embed(self, model_name: str, texts: Sequence[str]) -> Any:
        self.asked.append((model_name, len(texts)))
        answer = self.answers.pop(0) if self.answers else [[float(len(text)), 1.0] for text in texts]
        if isinstance(answer, Exception):
            raise answer
        return answer


class Keyed:
    """It answers with its key."""

    def __init__(self, key: str = "own") -> None:
        self.key, self.with_api_key = key, Keyed

    async def complete(self, request: ModelRequest) -> ModelResponse:
        return ModelResponse(Message("assistant", (self.key,)))

    async def embed(self, model_name: str, texts: Sequence[str]) -> Any:
        return Embeddings([[len(self.key), len(texts[0])]], Usage(3, 0))


class Picky(ScriptedModel):
    async def check(self, model_name: str) -> None:
        if model_name != "org/known":
            raise LookupError(model_name)


class ProvidersContract(ServiceContract):
    """Subclass it and supply `mount`, the `[services.providers]` table."""

    service = "providers"

    @promises(ROUTED)
    async def test_a_provider_serves_its_prefix_and_the_response_names_it(self, rig: Rig) -> None:
        message, deltas = Message("assistant", ("hi",), state="opaque"), list[Any]()
        asked, tools = (Message("user", ("Go.",)),), (ToolSpec("look", "Look.", {}),)
        request = ModelRequest("mock/org/name", asked, "Be brief.", tools, {"top_p": 0.5}, True, deltas.append)
        async with rig.host(ModelResponse(message, "length", Usage(1, 2))) as host:
            response = await host.providers.complete(request)
        same(
            [replace(each, emit=request.emit, id="") for each in rig.model.requests], [request], "what the provider got"
        )
        expected = ModelResponse(replace(message, provider="mock"), "length", Usage(1, 2), "mock/org/name")
        same(response, expected, "the response")
        same(deltas, [TextDelta("hi")], "the deltas")

    @promises(REGISTRY)
    async def test_a_name_is_served_until_its_undo(self, rig: Rig) -> None:
        async with rig.host() as host:
            undo = host.providers.register("extra", ScriptedModel("first"))
            for name, provider in list[Any]([("", Ruler()), ("a/b", Ruler()), ("x", print)]):
                with refused("invalid_input", f"{provider} as {name!r}"):
                    host.providers.register(name, provider)
            with refused("duplicate_provider", "a second provider of one name"):
                host.providers.register("extra", ScriptedModel("second"))
            same((await host.providers.complete(ModelRequest("extra/x", []))).message.text, "first", "the answer")
            undo()
            with refused("unknown_provider", "a call after the undo"):
                await host.providers.complete(ModelRequest("extra/x", []))
            host.providers.register("extra", ScriptedModel("third"))
            undo()
            same((await host.providers.complete(ModelRequest("extra/x", []))).message.text, "third", "the successor")

    @promises(OWNED)
    async def test_a_stopping_plugin_takes_only_its_own_providers(self, rig: Rig) -> None:
        codes = dict[str, str | None]()

        @plugin(requires=["providers"])
        async def outer(ctx: Context) -> AsyncIterator[None]:
            ctx.providers.register("outer", ScriptedModel())
            yield
            for name in ("outer", "inner"):
                try:
                    await ctx.providers.check(f"{name}/x")
                except ParError as error:
                    codes[name] = error.code

        @plugin(requires=["providers"])
        def inner(ctx: Context) -> None:
            ctx.providers.register("inner", ScriptedModel())

        async with rig.host(plugins=[outer, inner]) as host:
            await host.providers.check("inner/x")
        same(codes, {"inner": "unknown_provider"}, "what was gone once the inner plugin had stopped")

    @promises(ERRORS)
    async def test_check_asks_the_provider_and_calls_no_model(self, rig: Rig) -> None:
        async with rig.host() as host:
            host.providers.register("picky", picky := Picky())
            await host.providers.check("picky/org/known")
            await host.providers.check("mock/any")
            wrong = {"picky/other": "provider_failed", "nobody/x": "unknown_provider", "mock": "unknown_model"}
            for model, code in wrong.items():
                with refused(code, f"the model {model!r}"):
                    await host.providers.check(model)
        same(picky.requests + rig.model.requests, [], "model calls made by `check`")

    @promises(HOOKED)
    async def test_a_wrapper_may_replace_emit_and_options_switch_it_off(self, rig: Rig) -> None:
        async def wrap_model_call(request: Any, call_next: Any) -> Any:
            emit, request.instructions = request.emit, "Shout."
            request.emit = lambda delta: emit(TextDelta(delta.text.upper()))
            return replace(await call_next(request), finish="length")

        deltas, finishes = list[Any](), []
        async with rig.host("x", "x", hooks=[wrap_model_call]) as host:
            for options in {}, {"hooks": False}:
                request = ModelRequest("mock/m", [], stream=True, emit=deltas.append, run=RunContext(options=options))
                finishes.append((await host.providers.complete(request)).finish)
                same(request.instructions, "", "the caller's own request afterwards")
        same([request.instructions for request in rig.model.requests], ["Shout.", ""], "the instructions, on and off")
        same((deltas, finishes), ([TextDelta("X"), TextDelta("x")], ["length", "stop"]), "the answers, on and off")

    @promises(RESET)
    async def test_a_second_attempt_resets_the_first_and_names_the_model_that_answered(self, rig: Rig) -> None:
        def break_off(request: ModelRequest) -> Exception:
            request.emit(TextDelta("first"))
            return OSError()

        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            try:
                return await call_next(request)
            except ParError:
                request.model = "spare/second"
                return await call_next(request)

        deltas = list[Any]()
        async with rig.host(break_off, hooks=[wrap_model_call]) as host:
            host.providers.register("spare", ScriptedModel("second"))
            response = await host.providers.complete(ModelRequest("mock/m", [], stream=True, emit=deltas.append))
        same([getattr(delta, "text", delta.type) for delta in deltas], ["first", "attempt_reset", "second"], "shown")
        same((response.model, response.message.provider), ("spare/second", "spare"), "who answered")

    @promises(OWN_IDS)
    async def test_every_tool_call_gets_a_fresh_id_even_from_a_cache(self, rig: Rig) -> None:
        reply = ModelResponse(Message("assistant", tool_calls=(ToolCall("t", "{bad", "same", "theirs"),) * 2))

        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            return reply if request.model_name == "cached" else await call_next(request)

        calls = list[ToolCall]()
        for _ in range(2):  # a counter that restarts with the host would repeat itself
            async with rig.host(reply, hooks=[wrap_model_call]) as host:
                for model in ("mock/m", "mock/cached"):
                    response = await host.providers.complete(ModelRequest(model, []))
                    same(response.model, model, "the response's model")
                    calls += response.message.tool_calls
        same(len({call.id for call in calls} - {"same", "theirs", ""}), 8, "fresh ids among eight calls")
        same({replace(call, id="") for call in calls}, {ToolCall("t", "{bad", "", "theirs")}, "the rest of each call")

    @promises(ERRORS)
    async def test_a_failed_attempt_is_one_error(self, rig: Rig) -> None:
        async with rig.host(OSError("down"), ParError("Later.", code="busy", retryable=True)) as host:
            for code in ("provider_failed", "busy"):
                with refused(code, "a call to a failing provider"):
                    await host.providers.complete(ModelRequest("mock/m", [], run=RunContext(options={"retry": False})))
        same(len(rig.model.requests), 2, "attempts made for two calls, with no wrapper to repeat them")

    @promises(ANNOUNCED)
    async def test_each_attempt_is_published_with_its_end(self, rig: Rig) -> None:
        run, events = RunContext(agent="a", scope="ana"), list[Any]()
        answer = ModelResponse(Message("assistant", ("hi",)), "length", Usage(1, 2))
        async with rig.host(ParError("No.", code="nope"), answer) as host:
            host.events.subscribe(Event, events.append, run_id=run.id)
            with refused("nope", "a call to a failing provider"):
                await host.providers.complete(ModelRequest("mock/m", [], run=run))
            await host.providers.complete(ModelRequest("mock/m", [], run=run))
        kinds = ["model/requested", "model/failed", "model/requested", "model/responded", "model/truncated"]
        same([event.type for event in events], kinds, "the events")
        same({(e.model, e.run_id, e.agent, e.scope) for e in events}, {("mock/m", run.id, "a", "ana")}, "their run")
        same((events[1].code, events[3].finish, events[3].usage), ("nope", "length", Usage(1, 2)), "their facts")

    @promises(CANCELLED)
    async def test_cancelling_a_call_stops_its_provider(self, rig: Rig) -> None:
        events, never = list[Any](), asyncio.get_running_loop().create_future()
        async with rig.host(lambda request: never) as host:
            host.events.subscribe(Event, events.append, scope=DEFAULT_SCOPE)
            call = asyncio.create_task(host.providers.complete(ModelRequest("mock/m", [])))
            await until(lambda: rig.model.requests, call)
            await cancel(call)
            assert never.cancelled(), "the provider was left running"
        same([getattr(event, "code", event.type) for event in events], ["model/requested", "cancelled"], "the events")

    @promises(EMBEDDED)
    async def test_many_texts_are_embedded_in_order_and_in_batches(self, rig: Rig) -> None:
        async with rig.host() as host:
            host.providers.register("ruler", ruler := Ruler())
            same(list(await host.providers.embed("ruler/org/m", [])), [], "the vectors of no texts")
            same(ruler.asked, [], "calls made for no texts")
            with refused("invalid_input", "a text in the place of a list"):
                await host.providers.embed("ruler/org/m", "text")
            vectors = await host.providers.embed("ruler/org/m", ["x" * (n % 97) for n in range(2100)])
        same([list(vector) for vector in vectors], [[n % 97, 1] for n in range(2100)], "the vectors")
        same({name for name, _ in ruler.asked}, {"org/m"}, "the model's name as the provider got it")
        assert 1 < len(ruler.asked) < 2100, "the texts were not asked for in batches"

    @promises(EMBEDDED)
    async def test_an_answer_that_is_no_vector_for_each_text_is_refused(self, rig: Rig) -> None:
        seconds: list[Any] = [[1.0, 2.0], [], [float("nan")], [float("inf")], ["1"], None]
        async with rig.host() as host:
            for answer in [None, [[1.0]], [[1.0]] * 3, *([[1.0], second] for second in seconds)]:
                undo = host.providers.register("ruler", Ruler(answer))
                with refused("invalid_embedding", f"the answer {answer!r} for two texts"):
                    await host.providers.embed("ruler/m", ["a", "b"])
                undo()

    @promises(ERRORS)
    async def test_a_provider_is_asked_only_for_what_it_makes(self, rig: Rig) -> None:
        async with rig.host() as host:
            host.providers.register("ruler", Ruler())
            with refused("chat_unsupported", "a chat with a provider that only embeds"):
                await host.providers.complete(ModelRequest("ruler/m", []))
            with refused("embedding_unsupported", "an embedding from a provider that only chats"):
                await host.providers.embed("mock/m", ["a"])

    @promises(ERRORS)
    async def test_an_embedding_is_tried_again_only_if_that_may_help_and_not_for_ever(self, rig: Rig) -> None:
        busy = ParError("Later.", code="busy", retryable=True, details={"retry_after": 0})
        async with rig.host() as host:
            host.providers.register("ruler", Ruler(OSError("down"), ParError("Later.", retryable=True), busy))
            with refused("provider_failed", "an embedding from a failing provider"):
                await host.providers.embed("ruler/m", ["a"])
            same(list((await host.providers.embed("ruler/m", ["a"]))[0]), [1, 1], "the vector after a retry")
            host.providers.register("swamped", Ruler(*[busy] * 100))
            with refused("busy", "an embedding from a provider that is always busy"):
                await host.providers.embed("swamped/m", ["a"])

    @promises(KEYED)
    async def test_each_run_has_its_own_key(self, rig: Rig) -> None:
        async def key_of(run: RunContext) -> str:
            return {"ana": "ana's", "blank": " "}[run.scope]

        async with rig.host() as host:
            if not hasattr(providers := host.providers, "register_credentials"):
                return
            providers.register("keyed", Keyed())
            undo, ana = providers.register_credentials("keyed", key_of), RunContext(scope="ana")
            with refused("duplicate_credentials", "a second function"):
                providers.register_credentials("keyed", key_of)
            with refused("unsupported", "credentials for a provider that takes none"):
                providers.register_credentials("mock", key_of)
            same((await providers.complete(ModelRequest("keyed/m", [], run=ana))).message.text, "ana's", "the key")
            same([*(await providers.embed("keyed/m", ["a"], run=ana))[0]], [5, 1], "the vector made with that key")
            for scope in "blank", "absent":
                with refused("missing_api_key", f"a call in the scope {scope!r}"):
                    await providers.complete(ModelRequest("keyed/m", [], run=RunContext(scope=scope)))
            undo()
            same((await providers.complete(ModelRequest("keyed/m", [], run=ana))).message.text, "own", "after the undo")

    @promises(SPENT)
    async def test_every_answer_is_priced_and_counted(self, rig: Rig) -> None:
        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            if request.run.agent == "sub":
                await call_next(request)
            return await call_next(request)

        async def look(tool: ToolContext[Any]) -> None:
            await host.providers.complete(ModelRequest("mock/m", [], run=tool.run))
            await host.agents.invoke("sub", "Go.", parent=tool.run)

        messages = Message("assistant", tool_calls=(ToolCall("look", "{}"),)), *[Message("assistant", ("Hi.",))] * 4
        steps = [ModelResponse(message, usage=Usage(10**n, 0)) for n, message in enumerate(messages)]
        async with rig.host(*steps, tools=[look], hooks=[wrap_model_call]) as host:
            host.agents.register(Agent(name="sub", model="mock/m"))
            if is_priced := hasattr(host.providers, "register_prices"):
                host.providers.register_prices(lambda model, usage, run: None)
                host.providers.register_prices(
                    lambda model, usage, run: {("mock/m", "ana"): 0.25}.get((model, run.scope))
                )
                same(await host.providers.cost("other/m", Usage(1, 1)), None, "the cost with no price")
            usage = (await host.agents.invoke("a", "Go.", scope="ana")).usage
        same(usage and (usage.input_tokens, usage.cost), (11111, 1.25 if is_priced else None), "the turn's usage")

    @promises(HOOKED)
    async def test_an_embedding_passes_its_hooks(self, rig: Rig) -> None:
        async def wrap_embedding_call(request: EmbeddingRequest, call_next: Any) -> Any:
            request.texts, answer = ["masked"], None
            seen.append(
                (request.model, request.run.scope, request.is_local, (answer := await call_next(request)).usage)
            )
            return answer

        seen, on, off = list[Any](), RunContext(scope="ana"), RunContext(options={"hooks": False})
        async with rig.host(hooks=[wrap_embedding_call]) as host:
            host.providers.register("keyed", Keyed())
            same(
                [(await host.providers.embed("keyed/m", ["a"], run=run))[0][1] for run in (on, off)], [6, 1], "lengths"
            )
        same(seen, [("keyed/m", "ana", False, Usage(3, 0))], "what the hook saw")

    @promises(ERRORS)
    async def test_a_choice_of_a_tool_that_is_not_offered_is_refused(self, rig: Rig) -> None:
        look = [ToolSpec("look", "Look.", {})]
        async with rig.host("Hi.", "Hi.") as host:
            for choice, wrong in ("required", []), ({"name": "look"}, [replace(look[0], name="other")]):
                request = ModelRequest("mock/m", [], tools=look, settings={"tool_choice": choice})
                for ask in filter(None, [host.providers.complete, getattr(host.providers, "check_request", None)]):
                    await ask(request)
                    with refused("unsupported_setting", f"{choice} with {wrong}"):
                        await ask(replace(request, tools=wrong))

    @promises(FITTED)
    async def test_a_document_that_a_server_refused_goes_as_its_text(self, rig: Rig) -> None:
        class Taker(Keyed):
            def takes(self, request: ModelRequest, role: str, media_type: str) -> bool:
                return request.model_name == "m" and role == "user"

            async def complete(self, request: ModelRequest) -> ModelResponse:
                sent.append([type(part) for it in request.messages for part in it.content if not isinstance(part, str)])
                if File in sent[-1]:
                    raise ParError("No.", code="invalid_request", details={"refused": "image"})
                return ModelResponse(Message("assistant", (request.messages[0].text,)))

        sent, page = list[Any](), File.from_bytes(b"%PDF-1.4", "application/pdf", name="a.pdf")
        async with rig.host() as host:
            host.providers.register("taker", Taker())
            patch = rig.stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(File, "text", lambda self: asyncio.sleep(0, "Sleet."))  # Reading a PDF needs an extra.
            inputs: Any = [page, Image("https://example.com/a.png")], "Again."
            for input in inputs:
                said = (await host.agents.invoke("a", input, session_id="s", model="taker/m")).text
                assert "Sleet." in said, f"the model got {said!r}"
        same(sent, [[File, Image], [Image], [Image]], "the media of each attempt")

    @promises(FITTED)
    async def test_files_come_in_a_form_that_the_provider_takes(self, rig: Rig) -> None:
        image, notes = Image("https://example.com/a.png"), File.from_bytes(b"Sleet.", "text/plain", name="notes.txt")
        sound = File.from_bytes(b"RIFF\0\0\0\0WAVE", "audio/wav", name="call.wav")
        async with rig.host([ScriptedModel.call("look")] * 2, "Seen.", "Heard.") as host:
            host.tools.register(lambda: [image, sound], name="look")
            host.providers.register("bare", bare := Keyed())
            bare.complete = rig.model.complete  # type: ignore[method-assign]
            await host.agents.invoke("a", ["See.", image, notes], session_id="s", model="bare/m")
            sent = rig.model.requests[-1].messages
            found = [(it.role, [part for part in it.content if not isinstance(part, str)]) for it in sent]
            same(
                found,
                [("user", [image]), ("assistant", []), *[("tool", [])] * 2, *[("user", [image])] * 2],
                "the media",
            )
            assert "Sleet." in sent[0].text and "notes.txt" in sent[0].text and "call.wav" in sent[2].text, (
                f"it got {sent}"
            )
            with refused("unsupported_file", "input that the provider cannot take"):
                await host.agents.invoke("a", ["Hear.", sound], session_id="s", model="bare/m")
            bare.takes = lambda request, role, media_type: True  # type: ignore[attr-defined]
            await host.agents.invoke("a", "Again.", session_id="s", model="bare/m")
            same(
                [it.has_media for it in rig.model.requests[-1].messages[2:5]],
                [True, True, False],
                "the media if it takes all",
            )

    @promises(FITTED)
    async def test_what_a_server_refused_is_left_out_from_then_on(self, rig: Rig) -> None:
        good, bad = (Image(f"https://example.com/{name}.png") for name in ("good", "bad"))

        def answer(request: ModelRequest) -> Any:
            parts = [part for it in request.messages for part in (*it.content, it.state)]
            for part, subject in (bad, "image"), ("Rude.", "text"), ("stale", "state"):
                if part in parts:
                    return ParError("No.", code="invalid_request", details={"refused": subject})
            return ModelResponse(Message("assistant", ("Fine.",), state="stale" if parts[-2] == "Think." else None))

        async with rig.host(*[answer] * 40) as host:
            await host.agents.invoke("a", ["Kept.", good], session_id="s")
            for wrong in ["See.", bad], ["Rude."]:
                with refused("invalid_request", f"the input {wrong}"):
                    await host.agents.invoke("a", wrong, session_id="s")  # type: ignore[arg-type]
                await host.agents.invoke("a", "Next.", session_id="s")
                same(
                    rig.model.requests[-1].messages[0].content,
                    ("Kept.", good),
                    "the first input",
                )
            for text in "Think.", "Last.":
                same((await host.agents.invoke("a", text, session_id="s")).text, "Fine.", "the answer")
            asked = len(rig.model.requests)
            await host.agents.invoke("a", "Again.", session_id="s")
            same(len(rig.model.requests) - asked, 1, "the attempts once all that was refused is known")
            host.tools.register(lambda: bad, name="look")
            host.providers.register("other", ScriptedModel(ScriptedModel.call("look"), answer, answer))
            same((await host.agents.invoke("a", "Look.", model="other/m")).text, "Fine.", "after a tool's bad image")

    @promises(FITTED)
    async def test_a_schema_that_a_server_refused_goes_in_the_instructions(self, rig: Rig) -> None:
        async with rig.host(ParError("No.", details={"refused": "schema"}), "{}") as host:
            await host.providers.complete(ModelRequest("mock/m", [], output_schema={"title": "Wind"}))
        same(
            [(bool(it.output_schema), "Wind" in it.instructions) for it in rig.model.requests],
            [(True, False), (False, True)],
            "it",
        )

    @promises(ERRORS)
    async def test_an_answer_that_is_no_response_is_refused(self, rig: Rig) -> None:
        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            return "Hi." if request.model_name == "hook" else await call_next(request)

        async with rig.host(hooks=[wrap_model_call]) as host:
            host.providers.register("odd", cast(Any, SimpleNamespace(complete=lambda request: asyncio.sleep(0, "Hi."))))
            for model in "odd/hook", "odd/m":
                with refused("internal", f"a text from {model}"):
                    await host.providers.complete(ModelRequest(model, []))

    @promises(SPENT)
    async def test_a_providers_price_list_gives_the_cost(self, rig: Rig) -> None:
        """The lists come with the `prices` extra. Without it, only "free" is known."""
        usages = Usage(1000), Usage(1000, 100), Usage(1000, 0, 400), Usage(1000, 0, 0, 400)
        async with rig.host() as host:
            if not hasattr(host.providers, "cost"):
                return
            for name, vendor in ("gift", "free"), ("paid", "anthropic"), ("anthropic", None):
                host.providers.register(name, cast(Any, SimpleNamespace(complete=print, price_list=vendor)))
            same([await host.providers.cost(it, usages[0]) for it in ("gift/m", "paid/m")], [0, None], "the costs")
            for name in ("paid", "anthropic") if find_spec("genai_prices") else ():
                costs = [await host.providers.cost(f"{name}/claude-sonnet-5-6", usage) for usage in usages]
                same(costs, [0.002, 0.003, 0.00124, 0.0022], f"the costs at {name}")

    @promises(FITTED)
    async def test_only_the_part_that_a_server_objects_to_is_named_and_left_out(self, rig: Rig) -> None:
        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            if request.model_name == "joined":
                request.messages = [Message("user", tuple(part for it in request.messages for part in it.content))]
            return await call_next(request)

        def answer(request: ModelRequest) -> Any:
            if not any(bad in it.content for it in request.messages):
                return "Fine."
            return ParError("No.", code="invalid_request", details={"refused": "image", "part": bad.digest})

        good, bad = Image("https://example.com/good.png"), Image.from_bytes(b"GIF89a", "image/gif")
        forms: Any = ("m", bad), ("m", File.from_bytes(b"GIF89a", "image/gif", name="a.gif")), ("joined", bad)
        async with rig.host(*[answer] * 12, hooks=[wrap_model_call]) as host:
            for number, (model, part) in enumerate(forms):
                send = partial(host.agents.invoke, "a", session_id=f"s{number}", model=f"mock/{model}")
                [error] = await asyncio.gather(send(["See.", good, part]), return_exceptions=True)
                assert "part 3 of the input (an image, image/gif of 6 bytes)." in str(error), f"it gave {error}"
                await send(["Next.", "Please."])
                kept = [part for it in rig.model.requests[-1].messages for part in it.content]
                same((kept[:2], "image" in str(kept[2]), kept[3:]), (["See.", good], True, ["Next.", "Please."]), model)

    @promises(FITTED)
    async def test_the_likeliest_culprits_go_first_and_an_outage_leaves_nothing_out(self, rig: Rig) -> None:
        def answer(request: ModelRequest) -> Any:
            sent.append("".join(key for key in parts if any(parts[key] in it.content for it in request.messages)))
            return error

        parts: Any = {"A": Image("https://example.com/a"), "B": Image("https://example.com/b")}
        parts |= {key: f"Text {key}" for key in "atbn"}
        history = [Message("user", (parts["a"], parts["A"])), Message("tool", (parts["t"],), call_id="c")]
        history += [Message("assistant", ("Hi.",)), Message("user", (parts["b"], parts["B"]))]
        cases = {
            ParError("No.", code="invalid_request"): "ABatbn Aatbn Aatn atn",
            ParError("No.", code="request_too_large"): "ABatbn Aatbn atbn",
            ParError("No.", code="context_overflow"): "ABatbn Aatbn",
            ParError("No.", details={"refused": "text"}): "ABatbn Aatbn Aatn Aan n",
            ParError("No.", code="down"): "ABatbn",
        }
        async with rig.host(*[answer] * 20) as host:
            for error, expected in cases.items():
                sent = list[str]()
                with refused(error.code, "a request that is always refused"):
                    await host.providers.complete(ModelRequest("mock/m", [*history, Message("user", (parts["n"],))]))
                same(sent, expected.split(), f"the parts of each attempt after {error.code} {error.details}")
