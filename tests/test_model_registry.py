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
        with pytest.raises(ParError, match="'main' raised LookupError"):
            await host.providers.check("main/other")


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
        host.events.subscribe(Event, events.append, scope=RunContext().scope)
        with pytest.raises(raised):
            await host.providers.complete(ModelRequest("main/x", []))
    assert [event.type for event in events] == ["model/requested", "model/failed"]
    assert events[1].code == code
