import asyncio

import pytest

from par_host import CompositionError, Host, ModelFellBack, ParError, TextDelta
from support.agents import call, failing, logged, running


def plugins(*models, **more):
    return {"fallback": {"models": list(models)}, "retry": {"max_attempts": 1}, **more}


def down(message="Down."):
    return ParError(message, category="external_failure", code="server_error", retryable=True)


def asked(model):
    return [request.model_name for request in model.requests]


async def test_only_the_model_call_is_repeated_and_no_tool():
    paid, seen = [], []

    async def pay() -> str:
        paid.append(1)
        return "paid"

    async with running(call("pay"), down(), "Done.", tools=[pay], plugins=plugins("mock/b")) as (host, model):
        host.events.subscribe(ModelFellBack, seen.append)
        assert (await host.agents.invoke("a", "Pay", session_id="s")).text == "Done."
        assert [event.data["model"] for event in await logged(host, "s", "assistant/message")] == ["mock/m", "mock/b"]
    assert (paid, asked(model)) == ([1], ["m", "m", "b"])
    assert [(e.model, e.to, e.code, e.session_id) for e in seen] == [("mock/m", "mock/b", "server_error", "s")]


@pytest.mark.parametrize(
    ("category", "code", "helps"),
    [
        ("external_failure", "connection_failed", True),
        ("rate_limited", "rate_limited", True),
        ("timeout", "timeout", True),
        ("permission_denied", "quota_exceeded", True),
        ("permission_denied", "authentication_failed", True),
        ("permission_denied", "permission_denied", True),
        ("invalid_input", "missing_api_key", True),
        ("permission_denied", "budget_exceeded", False),
        ("invalid_input", "invalid_request", False),
        ("invalid_input", "context_overflow", False),
        ("internal", "hook_failed", False),
    ],
)
async def test_which_failures_move_on(category, code, helps):
    error = ParError("No.", category=category, code=code)
    async with running(error, "Backup.", plugins=plugins("mock/b")) as (host, _):
        if helps:
            assert (await host.agents.invoke("a", "Hi")).text == "Backup."
        else:
            with failing(code) as caught:
                await host.agents.invoke("a", "Hi")
            assert caught.value is error


async def test_no_model_is_tried_twice_and_the_error_tells_of_all():
    steps = down("One."), down("Two."), ParError("Three.", code="invalid_request", details={"request_id": "r3"})
    async with running(*steps, plugins=plugins("mock/m", "mock/b", "mock/b", "mock/c", "mock/d")) as (host, model):
        with failing("invalid_request") as caught:
            await host.agents.invoke("a", "Hi")
    assert asked(model) == ["m", "b", "c"]
    assert caught.value.message == "3 models failed. mock/m: One. mock/b: Two. mock/c: Three."
    assert caught.value.details["failures"][2] == {"model": "mock/c", "code": "invalid_request", "request_id": "r3"}


async def test_each_model_gets_its_attempts():
    retry = {"max_attempts": 2, "initial_delay": 0}
    async with running(*[down() for _ in range(4)], plugins=plugins("mock/b", retry=retry)) as (host, model):
        with failing("server_error"):
            await host.agents.invoke("a", "Hi")
    assert asked(model) == ["m", "m", "b", "b"]


async def test_the_deltas_of_a_model_that_stalled_are_withdrawn():
    async def stall(request):
        request.emit(TextDelta("half"))
        await asyncio.Event().wait()

    mounts = plugins("mock/b", timeout={"seconds": 0.2})
    async with running(stall, "whole", plugins=mounts) as (host, _), host.agents.stream("a", "Hi") as run:
        shown = [getattr(event, "text", event.type) async for event in run]
    assert shown == ["step_started", "half", "attempt_reset", "whole"]


async def test_an_agent_and_a_call_choose_their_own_list_or_none():
    agent = {"options": {"fallback": {"models": ["mock/b"]}}}
    async with running(down(), "1", down(), "2", down(), agent=agent, plugins=plugins()) as (host, model):
        await host.agents.invoke("a", "Hi")
        await host.agents.invoke("a", "Hi", options={"fallback": {"models": ["mock/c"]}})
        with failing("server_error"):
            await host.agents.invoke("a", "Hi", options={"fallback": False})
    assert asked(model) == ["m", "b", "m", "c", "m"]


async def test_a_wrong_name_is_found_before_any_outage():
    with pytest.raises(CompositionError, match=r"fallback\.models"):
        async with Host.from_dict({"plugins": plugins("no-slash")}):
            pass
    with pytest.raises(ParError, match="Did you mean 'mock'"):
        async with running(plugins=plugins("mokc/b")):
            pass
