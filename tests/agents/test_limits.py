"""Instruction variables, continuation, and the limits on steps and time."""

import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from par_host import Message, ModelResponse, ParError
from support.agents import Gate, call, failing, logged, running


def cut(text):
    return ModelResponse(Message("assistant", (text,)), "length")


@dataclass
class User:
    name: str
    tags: tuple[str, ...] = ("vip",)
    new: bool = True
    boss: None = None


async def ping() -> str:
    return "pong"


@pytest.mark.parametrize(
    ("template", "given", "filled"),
    [
        ("{{ who }} in {{place}}", {"who": "Ana"}, "Ana in Oslo"),
        ("{{place}}", {"place": "Rome"}, "Rome"),
        ("{{user.name}} {{ user.tags.0 }} {{user.new}}{{user.boss.name}}", {"user": User("Ana")}, "Ana vip true"),
        ("{{first-day}} {{due}}", {"first-day": date(2031, 3, 9), "due": [Decimal("1.10")]}, '2031-03-09 ["1.10"]'),
        (r"""\{{a.b}} \{{a b}} {{"{{"}}a}} {{"a": 1}} {{top: 0}}""", {}, '{{a.b}} {{a b}} {{a}} {{"a": 1}} {{top: 0}}'),
        (r'\{{who}} {"a": {"b": 1}} {{1}}', {}, '{{who}} {"a": {"b": 1}} {{1}}'),
        ("{{who}}", {"who": r"{{place}} \1 \{{x}}"}, r"{{place}} \1 \{{x}}"),
        ("{{agent}} {{tools}} {{who}}", {"who": ("é", 1)}, 'a ping ["é", 1]'),
    ],
)
async def test_variables_are_filled_once_and_kept_for_a_resume(template, given, filled):
    agent = {"instructions": template, "variables": {"place": "Oslo"}}
    async with running(ParError("Down.", code="down"), tools=[ping], agent=agent) as (host, first):
        with failing("down"):
            await host.agents.invoke("a", "Go", session_id="s", variables=given)
    async with running("Hi.", tools=[ping], agent=agent) as (host, second):
        await host.agents.resume("s")
    assert first.requests[0].instructions == second.requests[0].instructions == filled


async def test_the_date_and_time_are_variables():
    async with running("Hi.", agent={"instructions": "{{current_date}} {{current_time}}"}) as (host, model):
        await host.agents.invoke("a", "Go")
    assert re.fullmatch(r"(\d{4}-\d\d-\d\d) \1T[\d:]{8}\+00:00", model.requests[0].instructions)


@pytest.mark.parametrize(
    ("template", "user", "code"),
    [
        ("{{user.nmae}}", User("Ana"), "unknown_variable"),
        ("{{user.name}}", "Ana", "unknown_variable"),
        ("{{user}}", object(), "invalid_variables"),
        *[(each, "Ana", "invalid_template") for each in ("{{user[0]}}", "{{ user | upper }}", "{{#user}}", "{{user}")],
    ],
)
async def test_no_placeholder_reaches_the_model(template, user, code):
    async with running(agent={"instructions": template}) as (host, model):
        assert [fault.code for fault in await host.agents.check("a")] == [code] * (code == "invalid_template")
        with failing(code):
            await host.agents.invoke("a", "Go", variables={"user": user})
    assert not model.requests


async def test_variables_are_masked_in_the_log():
    async with running("Hi.", agent={"instructions": "For {{who}}"}, plugins={"pii_mask": {}}) as (host, model):
        await host.agents.invoke("a", "Go", session_id="s", variables={"who": "ana@example.com"})
        log = str([event.data for event in await logged(host, "s")])
    assert ("example.com" in log, "'who': '[REDACTED]'" in log) == (False, True)
    assert model.requests[0].instructions == "For [REDACTED]"


async def test_a_typed_answer_is_joined_across_a_resume():
    agent = {"max_continuations": 1, "output_type": list[int]}
    async with running(cut("[1,"), ParError("Down.", code="down"), "2]", agent=agent) as (host, model):
        with failing("down"):
            await host.agents.invoke("a", "Go", session_id="s")
        assert (await host.agents.resume("s")).output == [1, 2]
    assert [request.output_schema is None for request in model.requests] == [False, True, True]


@pytest.mark.parametrize(("most", "text", "finish"), [(2, "ab", "length"), (9, "abc", "stop")])
async def test_generate_has_no_tools_and_goes_on_up_to_the_iteration_limit(most, text, finish):
    async with running(cut("a"), cut("b"), "c", tools=[ping], agent={"max_iterations": most}) as (host, model):
        result = await host.agents.generate("a", "Go")
    assert (result.text, result.finish) == (text, finish)
    assert not any(request.tools for request in model.requests)


@pytest.mark.parametrize("last", ["Best.", ["Best.", call("ping")]])
async def test_the_limit_may_ask_for_a_best_answer(last):
    agent = {"max_iterations": 2, "on_iteration_limit": "answer"}
    async with running(call("ping"), call("ping"), last, tools=[ping], agent=agent) as (host, model):
        result = await host.agents.invoke("a", "Go", session_id="s")
        assert await host.agents.resume("s") == result
        assert [e.data["content"] for e in await logged(host, "s", "tool/result")].count("pong") == 2
    assert (result.text, result.finish) == ("Best.", "iteration_limit")
    assert [len(request.tools) for request in model.requests] == [1, 1, 0]


@pytest.mark.real
async def test_the_time_limit_stops_a_tool_and_a_resume_goes_on():
    gate = Gate()
    async with running(call("wait"), tools=[gate.wait], agent={"timeout": 1.5}) as (host, _):
        with failing("run_timeout") as caught:
            await host.agents.invoke("a", "Go", session_id="s")
    assert (caught.value.category, gate.cancelled) == ("timeout", True)
    async with running("Late.", tools=[gate.wait], agent={"timeout": 30}) as (host, _):
        assert ((await host.agents.resume("s")).text, gate.runs) == ("Late.", 1)


async def test_max_tool_calls_bounds_one_response():
    ran, services = [], {"agents": {"max_tool_calls": 2}}
    async with running([call("note")] * 2, [call("note")] * 3, services=services) as (host, _):
        host.tools.register(lambda: ran.append(1), name="note")
        with pytest.raises(ParError, match="made 3 tool calls in one response, and the limit is 2"):
            await host.agents.invoke("a", "go")
    assert len(ran) == 2
