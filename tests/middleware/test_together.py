"""What shows only when the middleware is combined, or meets an older session."""

import asyncio
import logging

import pytest

from par_host import ModelFailed, TextDelta
from support.agents import call, failing, running, said


async def test_history_from_before_the_mask_is_masked_on_its_way_to_the_model():
    async with running("1", "2", "3", plugins={"pii_mask": {}}) as (host, model):
        await host.agents.invoke("a", "I am a@example.com", session_id="s", options={"pii_mask": False})
        for _ in "23":
            await host.agents.invoke("a", "Who am I?", session_id="s")
    assert [said(request)[0][1] for request in model.requests[1:]] == ["I am [REDACTED]"] * 2


async def test_logging_sees_only_masked_text_and_a_unix_time_is_no_phone_number(caplog):
    async def at(time: int) -> dict:
        return {"time": time, "who": "a@example.com", "phone": 4155550123}

    plugins = {"pii_mask": {}, "logging": {"content": True, "arguments": True}}
    with caplog.at_level(logging.INFO):
        async with running(call("at", time=1735689600), "b@example.com", tools=[at], plugins=plugins) as (host, model):
            await host.agents.invoke("a", "c@example.com")
    assert said(model.requests[1])[-1][1] == '{"time":1735689600,"who":"[REDACTED]","phone":"[REDACTED]"}'
    assert "[REDACTED]" in caplog.text
    assert "@example.com" not in caplog.text


async def test_a_timeout_is_published_as_one():
    seen, plugins = [], {"timeout": {"seconds": 0.01}, "retry": {"max_attempts": 1}}
    async with running(lambda request: asyncio.Event().wait(), plugins=plugins) as (host, _):
        host.events.subscribe(ModelFailed, seen.append)
        with failing("timeout"):
            await host.agents.invoke("a", "go")
    assert [event.code for event in seen] == ["timeout"]


@pytest.mark.parametrize(
    ("deltas", "text"), [(["a</think>b<", "think>secret</think>c"], "bc"), (["a</think>1 <", " 2"], "1 < 2")]
)
async def test_a_lone_closing_tag_loses_nothing_that_was_held_back(deltas, text):
    def stream(request):
        for delta in deltas:
            request.emit(TextDelta(delta))
        request.stream = False
        return "".join(deltas)

    async with running(stream, plugins={"think_tag_strip": {}}) as (host, _), host.agents.stream("a", "go") as run:
        shown = ""
        async for event in run:
            shown = "" if event.type == "attempt_reset" else shown + (event.text if event.type == "text_delta" else "")
        assert shown == (await run.result()).text == text
