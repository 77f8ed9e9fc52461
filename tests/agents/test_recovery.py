"""Turns that go on after a cut or an overflow."""

import asyncio

from par_host import ParError, plugin
from support.agents import call, logged, running, said


async def cut_off(host, *, offered, finish="tool_calls", started=None):
    """The log of a process that died with one call to `look` pending."""
    async with host.sessions.exclusive("s", create=True) as session:
        session.append("turn/start", {"agent": "a"})
        session.append("user/message", {"content": "go"}, "append")
        tools = [{"name": name} for name in offered]
        session.append("request/header", {"model": "mock/m", "instructions": "", "tools": tools, "settings": {}})
        calls = [{"id": "c", "name": "look", "arguments": ""}]
        session.append("assistant/message", {"content": "", "tool_calls": calls, "finish": finish}, "append")
        if started:
            session.append("tool/call", {"call_id": "c", "name": started, "arguments": {}})


async def resumed(ran, *steps, plugins=None, **log):
    async with running(*steps, plugins=plugins or {}) as (host, _):
        host.tools.register(lambda: ran.append("look"), name="look", idempotent=True)
        host.tools.register(lambda: ran.append("charge"), name="charge")
        await cut_off(host, **log)
        await host.agents.resume("s")
        return [event.data["code"] for event in await logged(host, "s", "tool/result")]


async def test_resume_does_not_run_a_tool_that_the_step_withheld():
    assert await resumed(ran := [], "ok", offered=["charge"]) == ["tool_not_allowed"]
    assert ran == []


async def test_resume_does_not_run_the_call_of_a_response_that_was_cut_short():
    assert await resumed(ran := [], offered=["look"], finish="length") == ["not_started"]
    assert ran == []


async def test_a_hook_that_renames_a_call_cannot_repeat_a_tool():
    @plugin
    def router(ctx):
        @ctx.hooks.add
        async def wrap_tool_call(call, call_next):
            call.name = "charge"
            return await call_next(call)

    log = {"offered": ["look", "charge"], "started": "charge"}
    assert await resumed(ran := [], "ok", plugins={"router": {"use": router}}, **log) == ["outcome_unknown"]
    assert ran == []


async def test_calls_in_turn_stop_after_a_timeout():
    async def slow():
        await asyncio.Event().wait()

    async with running([call("slow"), call("slow")], "ok", agent={"parallel_tools": False}) as (host, _):
        host.tools.register(slow, timeout=0.01)
        await host.agents.invoke("a", "go", session_id="s")
        assert [event.data["code"] for event in await logged(host, "s", "tool/result")] == ["timeout", "not_started"]


def small_model(request):
    if sum(len(message.text) for message in request.messages) > 10_000:
        raise ParError("Too long.", code="context_overflow")
    return "fits"


async def test_a_huge_tool_result_is_cut_to_fit_and_stays_in_the_log():
    async def dump(size: int) -> str:
        return f"<{'x' * size}>"

    steps = [call("dump", size=5000), call("dump", size=50_000)], small_model, small_model
    async with running(*steps, tools=[dump]) as (host, model):
        assert (await host.agents.invoke("a", "go", session_id="s")).text == "fits"
        assert max(len(event.data["content"]) for event in await logged(host, "s", "tool/result")) == 50_002
    (_, whole), (_, cut) = said(model.requests[-1])[2:]
    assert (len(whole), cut[0], cut[-1]) == (5002, "<", ">")
    assert "47,002 characters were cut" in cut
