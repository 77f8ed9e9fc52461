import asyncio
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest

from par_host import Message, ModelResponse, ParError, Usage
from support.agents import Gate, call, cancelled, failing, running

logger = logging.getLogger("par_host.calls")


@pytest.fixture
def lines(caplog):
    yield lambda: [re.sub(r"ms=\d+", "ms=N", r.getMessage()) for r in caplog.records if r.name == logger.name]
    logger.setLevel(logging.NOTSET)


async def shout(text: str) -> str:
    return text.upper()


async def converse(config=None, options=None, text="private"):
    answer = ModelResponse(Message("assistant", ("reply",)), usage=Usage(7, 2))
    async with running(call("shout", text=text), answer, tools=[shout], plugins={"logging": config or {}}) as (host, _):
        await host.agents.invoke("a", text, session_id="s", options=options)


async def test_calls_are_logged_with_outcome_and_time_but_no_content(lines):
    await converse()
    assert lines() == [
        "model 'mock/m' outcome='tool_calls' messages=1 ms=N agent='a' session='s'",
        "tool 'shout' outcome='ok' ms=N agent='a' session='s'",
        "model 'mock/m' outcome='stop' messages=3 input_tokens=7 output_tokens=2 ms=N agent='a' session='s'",
    ]


async def test_only_the_pass_that_ran_a_tool_is_ok(lines):
    async with running(call("shout", text="a"), "Done.", plugins={"logging": {}}) as (host, _):
        host.tools.register(shout, approval=True)
        [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"text": "b"})
        await host.agents.resume("s")
    assert re.findall(r"tool 'shout' outcome='(\w+)'", "".join(lines())) == ["waiting", "waiting", "ok"]


async def test_content_is_an_option(lines):
    await converse({"content": True})
    first, tool, last = lines()
    assert "input='private'" in first
    assert "output='PRIVATE'" in tool
    assert "arguments" not in tool
    assert "output='reply'" in last


async def test_arguments_are_an_option_of_a_call(lines):
    await converse(options={"logging": {"arguments": True}})
    assert ["private" in line.lower() for line in lines()] == [False, True, False]
    assert "PRIVATE" not in lines()[1]


async def test_long_values_are_cut(lines):
    await converse({"content": True, "max_chars": 4})
    assert "input='priv…'" in lines()[0]


async def test_a_call_switches_it_off(lines):
    await converse(options={"logging": False})
    assert lines() == []


async def test_a_level_that_the_application_set_stands(lines):
    logger.setLevel(logging.WARNING)
    await converse()
    assert lines() == []


async def test_no_text_can_forge_a_line(lines):
    text = "x\nmodel 'm' outcome='stop'\r\x1b[2K\u2028\x85 %s"
    await converse({"content": True, "arguments": True}, text=text)
    async with running(call(text), "ok", plugins={"logging": {}}) as (host, _):
        await host.agents.invoke("a", "Hi", session_id="s\u2028t")
    assert len(lines()) == 6
    assert all(line.isprintable() for line in lines())


async def test_failures_are_warnings_with_a_code_and_no_message(lines, caplog):
    gate = Gate()
    steps = call("missing"), ParError("It quotes private text.", code="invalid_request"), call("wait")
    async with running(*steps, tools=[gate.wait], plugins={"logging": {}}) as (host, _):
        with failing("invalid_request"):
            await host.agents.invoke("a", "Hi")
        task = asyncio.create_task(host.agents.invoke("a", "Hi"))
        await gate.entered.wait()
        await cancelled(task)
    warned = [r.getMessage().split()[2] for r in caplog.records if (r.name, r.levelname) == (logger.name, "WARNING")]
    assert warned == ["outcome='unknown_tool'", "outcome='invalid_request'", "outcome='cancelled'"]
    assert "private" not in "".join(lines())


@pytest.mark.real
def test_par_shows_the_lines_on_standard_error():
    Path("compose.toml").write_text('[providers.mock]\n[plugins.logging]\n[agents.a]\nmodel = "mock/m"\n')
    par = Path(sys.executable).with_name("par")
    done = subprocess.run([par, "run", "Hi"], capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL)
    assert done.stdout == "Hi\n"
    assert "model 'mock/m' outcome='stop'" in done.stderr
