import asyncio

import pytest

from par_host import (
    Event,
    Message,
    ModelRequest,
    ModelResponse,
    ParError,
    RunContext,
    TextDelta,
    ToolCall,
    Usage,
    plugin,
)
from support.bare import bare

ANSWER = ModelResponse(Message("assistant", ("hi",)), usage=Usage(1, 2))


class Model:
    """Emits its name, then gives or raises its one reply."""

    def __init__(self, reply=ANSWER):
        self.reply = reply

    async def complete(self, request):
        request.emit(TextDelta(request.model_name))
        if isinstance(self.reply, BaseException):
            raise self.reply
        return self.reply

    async def check(self, model_name):
        if model_name != "known":
            raise LookupError(model_name)


def registry(*plugins, **models):
    instances = {f"providers.{name}": model for name, model in models.items()}
    return bare(*plugins, keep=["events", "providers"], instances=instances)


def hook(function):
    def middleware(ctx):
        ctx.hooks.add(function)

    return plugin(middleware)


async def test_a_mount_serves_its_prefix_and_the_response_names_it():
    deltas = []
    async with bare(keep=["events", "providers"], providers={"hub": {"use": plugin(lambda ctx: Model())}}) as host:
        providers = host.providers
        response = await providers.complete(ModelRequest("hub/org/name", [], emit=deltas.append))
    assert (response.model, response.message.provider, response.usage) == ("hub/org/name", "hub", Usage(1, 2))
    assert deltas == [TextDelta("org/name")]
    with pytest.raises(ParError, match="no provider"):
        await providers.check("hub/known")


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("gpt-5", "<provider>/<model>"),
        ("main/", "full name"),
        ("/x", "full name"),
        ("mian/x", r"'main'.*providers.mian"),
    ],
)
async def test_an_unknown_model_says_what_to_do(model, advice):
    async with registry(main=Model()) as host:
        with pytest.raises(ParError, match=advice):
            await host.providers.complete(ModelRequest(model, []))
        with pytest.raises(ParError, match=advice):
            await host.providers.check(model)


async def test_check_asks_the_provider():
    async with registry(main=Model()) as host:
        await host.providers.check("main/known")
        with pytest.raises(ParError, match="'main' raised LookupError: other"):
            await host.providers.check("main/other")


async def test_registering_by_hand():
    async with registry(main=Model()) as host:
        for name, model, cause in ("main", Model(), "exists"), ("a/b", Model(), "slash"), ("x", print, "complete"):
            with pytest.raises(ParError, match=cause):
                host.providers.register(name, model)
        undo = host.providers.register("extra", Model())
        await host.providers.check("extra/known")
        undo()
        with pytest.raises(ParError, match="no provider"):
            await host.providers.check("extra/known")


async def test_a_second_attempt_resets_the_first_and_names_the_model_that_answered():
    async def wrap_model_call(request, call_next):
        try:
            return await call_next(request)
        except ParError:
            request.model = "spare/second"
            return await call_next(request)

    deltas, events = [], []
    request = ModelRequest("main/first", [], emit=deltas.append, run=RunContext(agent="a"))
    async with registry(hook(wrap_model_call), main=Model(OSError()), spare=Model()) as host:
        host.events.subscribe(Event, events.append)
        assert (await host.providers.complete(request)).model == "spare/second"
        assert request.model == "main/first"
        assert [getattr(delta, "text", delta.type) for delta in deltas] == ["first", "attempt_reset", "second"]
    assert [(event.type, event.model, event.agent) for event in events] == [
        ("model/requested", "main/first", "a"),
        ("model/failed", "main/first", "a"),
        ("model/requested", "spare/second", "a"),
        ("model/responded", "spare/second", "a"),
    ]


async def test_a_wrapper_may_replace_emit_and_options_switch_it_off():
    async def wrap_model_call(request, call_next):
        emit = request.emit
        request.emit = lambda delta: emit(TextDelta(delta.text.upper()))
        return await call_next(request)

    deltas = []
    async with registry(hook(wrap_model_call), main=Model()) as host:
        for options in {}, {"middleware": False}:
            await host.providers.complete(
                ModelRequest("main/x", [], emit=deltas.append, run=RunContext(options=options))
            )
    assert deltas == [TextDelta("X"), TextDelta("x")]


@pytest.mark.parametrize("cached", [False, True])
async def test_every_tool_call_gets_a_fresh_id_even_from_a_cache(cached):
    reply = ModelResponse(Message("assistant", tool_calls=(ToolCall("t", id="same", provider_id="p"),) * 2))

    async def wrap_model_call(request, call_next):
        return reply if cached else await call_next(request)

    async with registry(hook(wrap_model_call), main=Model(reply)) as host:
        responses = [await host.providers.complete(ModelRequest("main/x", [])) for _ in range(2)]
    calls = [call for response in responses for call in response.message.tool_calls]
    assert len({call.id for call in calls} - {"same"}) == 4
    assert {call.provider_id for call in calls} == {"p"}
    assert responses[0].model == "main/x"


@pytest.mark.parametrize(
    ("reply", "raised", "code"),
    [
        (OSError("down"), ParError, "provider_failed"),
        (ParError("Later.", code="busy"), ParError, "busy"),
        ("text", ParError, "internal"),
        (ModelResponse("text"), ParError, "provider_failed"),
        (asyncio.CancelledError(), asyncio.CancelledError, "cancelled"),
    ],
)
async def test_whatever_a_provider_does_its_attempt_ends_in_one_event(reply, raised, code):
    events = []
    async with registry(main=Model(reply)) as host:
        host.events.subscribe(Event, events.append)
        with pytest.raises(raised):
            await host.providers.complete(ModelRequest("main/x", []))
    assert [event.type for event in events] == ["model/requested", "model/failed"]
    assert events[1].code == code


async def test_a_wrapper_must_return_a_response():
    async def wrap_model_call():
        return "text"

    async with registry(hook(wrap_model_call)) as host:
        with pytest.raises(ParError, match="Return a ModelResponse"):
            await host.providers.complete(ModelRequest("main/x", []))
