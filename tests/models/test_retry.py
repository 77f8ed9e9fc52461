import asyncio
import time

import pytest

from par_host import ParError, plugin
from par_host.testing import ScriptedModel
from support.model_calls import calling, calling_openai
from support.model_server import completion, delta, error, finish, stream, until

AT_ONCE = {"initial_delay": 0}


def busy(**details):
    return ParError("Busy.", retryable=True, details=details)


def scripted(model, **retry):
    return calling(retry=retry, instances={"providers.mock": model})


@pytest.fixture
def waits(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    return waits


async def test_three_attempts_by_default(waits):
    model = ScriptedModel(busy(), busy(), busy())
    async with scripted(model) as ask:
        assert (await ask.failure()).details["attempts"] == 3
    model.assert_done()
    assert len(waits) == 2


async def test_the_delay_doubles_to_its_cap(waits):
    async with scripted(ScriptedModel(*[busy()] * 4, "ok"), max_attempts=5, initial_delay=2, max_delay=10) as ask:
        await ask()
    assert all(0.75 * full <= wait <= full for wait, full in zip(waits, [2, 4, 8, 10], strict=True))


async def test_it_fails_rather_than_retry_early(waits):
    model = ScriptedModel(busy(retry_after=30), busy(retry_after=31))
    async with scripted(model, max_retry_after=30) as ask:
        assert (await ask.failure()).details["retry_after"] == 31
    assert waits == [30]


async def test_it_really_waits_as_long_as_the_server_asks(server):
    server.script(error(429, {"retry-after-ms": "100"}), completion("ok"))
    async with calling_openai(server, retry=AT_ONCE) as ask:
        began = time.monotonic()
        assert (await ask()).message.text == "ok"
    assert time.monotonic() - began >= 0.1


@pytest.mark.parametrize(("options", "calls"), [({"max_attempts": 2}, 2), (False, 1)])
async def test_options_of_a_run(options, calls):
    model = ScriptedModel(*[busy()] * calls)
    async with scripted(model, **AT_ONCE) as ask:
        await ask.failure(options={"retry": options})
    model.assert_done()


async def test_cancelling_ends_the_wait():
    model = ScriptedModel(busy(retry_after=100))
    async with scripted(model) as ask:
        task = asyncio.create_task(ask())
        await until(lambda: model.requests)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_text_of_a_failed_attempt_is_withdrawn(server):
    server.script(stream(delta("par"), done=False), stream(delta("whole"), finish()))
    async with calling_openai(server, retry=AT_ONCE) as ask:
        assert (await ask(stream=True)).message.text == "whole"
    assert [event.type for event in ask.events] == ["text_delta", "attempt_reset", "text_delta"]


@pytest.mark.parametrize(("code", "attempts"), [(503, 3), (400, 1)])
async def test_only_what_may_pass_is_retried(server, code, attempts):
    server.default = stream(delta("par"), {"error": {"code": code}})
    async with calling_openai(server, retry=AT_ONCE) as ask:
        await ask.failure(stream=True)
    assert len(server.requests) == attempts


async def test_a_malformed_tool_call_gets_a_bounded_correction(server):
    fields = {"code": "tool_use_failed", "failed_generation": "<function=add{"}
    server.script(error(400, **fields), stream({"error": fields}), error(400, **fields))
    async with calling_openai(server, retry={"initial_delay": 1000, "max_delay": 1000}) as ask:
        assert (await ask.failure()).code == "tool_use_failed"
    assert [len(request.messages) for request in server.requests] == [1, 2, 2]
    assert "malformed" in server.requests[-1].messages[-1]["content"]


@plugin
def counter(ctx):
    for priority in (50, 150):

        async def wrap_model_call(request, call_next, priority=priority):
            request.emit(priority)
            return await call_next(request)

        ctx.hooks.add(wrap_model_call, priority=priority)


async def test_there_is_room_on_both_sides():
    instances = {"providers.mock": ScriptedModel(busy(), "ok")}
    async with calling(retry=AT_ONCE, plugins={"counter": {"use": f"{__name__}:counter"}}, instances=instances) as ask:
        await ask()
    assert [event for event in ask.events if isinstance(event, int)] == [50, 150, 150]
