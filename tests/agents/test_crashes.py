"""Real processes that die in the middle of a turn."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.agents import call, logged, running, said

DOOMED = """
import asyncio, os, sys
from par_host import Host
from par_host.testing import ScriptedModel

def note(name):
    with open("effects", "a") as effects:
        print(name, file=effects)

async def done(): note("done"); return "done"
async def fatal(): note("fatal"); os._exit(9)
async def later(): note("later")

async def think(request):
    await host.sessions.flush(request.run.session) if sys.argv[1] == "model" else None
    return os._exit(9) if sys.argv[1] == "model" else [ScriptedModel.call(n) for n in ("done", "fatal", "later")]

async def main():
    global host
    agent = {"model": "mock/m", "tools": ["*"], "parallel_tools": False}
    async with Host.from_dict({"agents": {"a": agent}}, instances={"providers.mock": ScriptedModel(think)}) as host:
        for tool in done, fatal, later:
            host.tools.register(tool)
        await host.agents.invoke("a", "go", session_id="s", request_id="r")

asyncio.run(main())
"""


def crash(where="tool"):
    assert subprocess.run([sys.executable, "-c", DOOMED, where]).returncode == 9


def register(host, idempotent=False):
    for name in ("done", "fatal", "later"):

        def tool(name: str = name) -> str:
            with open("effects", "a") as effects:
                print(name, file=effects)
            return name

        host.tools.register(tool, name=name, idempotent=idempotent)


def effects():
    return Path("effects").read_text().split()


async def codes(host):
    return [event.data.get("code") for event in await logged(host, "s", "tool/result")]


async def test_a_new_message_after_a_crash_tells_the_model_how_each_call_was_left():
    crash()
    async with running("one", "two") as (host, model):
        register(host, idempotent=True)
        for text in "next", "again":
            await host.agents.invoke("a", text, session_id="s")
        assert await codes(host) == [None, "outcome_unknown", "not_started"]
        assert [e.data["status"] for e in await logged(host, "s", "turn/end")] == ["interrupted", *["completed"] * 2]
    assert effects() == ["done", "fatal"]
    assert "outcome unknown" in said(model.requests[0])[3][1].lower()


@pytest.mark.parametrize(
    ("idempotent", "parallel", "ran", "left"),
    [
        (False, True, ["later"], [None, None, "outcome_unknown"]),
        (False, False, [], [None, "outcome_unknown", "not_started"]),
        (True, False, ["fatal", "later"], [None, None, None]),
    ],
)
async def test_resume_runs_again_only_what_is_idempotent(idempotent, parallel, ran, left):
    crash()
    async with running("finished", agent={"parallel_tools": parallel}) as (host, _):
        register(host, idempotent)
        assert (await host.agents.resume("s")).text == "finished"
        assert await codes(host) == left
    assert effects() == ["done", "fatal", *ran]


async def test_a_crash_during_the_model_call_keeps_the_input_for_the_repeat():
    crash("model")
    async with running(call("done"), "finished") as (host, model):
        register(host)
        assert (await host.agents.invoke("a", "go", session_id="s", request_id="r")).text == "finished"
    assert said(model.requests[0]) == [("user", "go")]


async def test_a_turn_that_open_has_repaired_can_still_be_resumed():
    crash()
    async with running("finished") as (host, _):
        await host.sessions.close(await host.sessions.open("s"))
        assert (await host.agents.resume("s")).text == "finished"
    assert effects() == ["done", "fatal"]
