import asyncio
import math
from contextlib import suppress

import pytest

from par_host import Event, ParError, RunContext, ToolResult


def counter(host, **settings):
    runs = []

    @host.tools.register(**settings)
    async def bump(by: float = 1):
        runs.append(by)
        return len(runs)

    return runs


async def logged(session):
    return [(event.type, event.data) for event in await session.snapshot_events()]


async def test_arguments(host):
    runs = counter(host)
    for empty in ("", " \n", None, "null", "{}", {}):
        assert not (await host.tools.call("bump", empty)).is_error
    host.tools.register(lambda by=None: runs.append(by), name="anything")
    deep = '{"by":' + "[" * 100 + "]" * 100 + "}"
    broken = ['{"by":', "{} x", "[]", "3", '"{}"', "false", '{"by":NaN}', '{"by":1e999}', '{"by":"\\ud800"}', "\ud800"]
    for wrong in (*broken, deep, "[" * 10**6, {"by": math.nan}, {"by": object()}, [], 0):
        assert (await host.tools.call("anything", wrong)).code == "invalid_arguments", wrong
    assert runs == [1] * 6


async def test_lookup_suggests_only_allowed_tools(host):
    runs = counter(host)
    result = await host.tools.call("bumb")
    assert (result.code, "Did you mean 'bump'" in result.content) == ("unknown_tool", True)
    assert "bump" not in (await host.tools.call("bumb", allowed=["calculator"])).content
    assert (await host.tools.call("bump", allowed=[])).code == "tool_not_allowed"
    assert not runs


@pytest.mark.parametrize(
    ("error", "content", "code"),
    [
        (ValueError("Bad"), "raised ValueError (reference ", "tool_failed"),
        (ParError("No order.", code="no_order", remedy="Ask again."), "No order. Ask again.", "no_order"),
        (SystemExit(2), "raised SystemExit (reference ", "tool_failed"),
        (asyncio.CancelledError(), "raised CancelledError (reference ", "tool_failed"),
    ],
)
async def test_a_raising_tool_gives_an_error_result(tools, error, content, code):
    @tools.register
    def blocking():
        raise error

    @tools.register
    async def awaiting():
        raise error

    for result in await tools.call("blocking"), await tools.call("awaiting"):
        assert (content in result.content, result.is_error, result.code) == (True, True, code)


@pytest.mark.parametrize("fault", [ValueError("Oops"), asyncio.CancelledError(), "not a result"])
@pytest.mark.parametrize(("after", "fate"), [(False, "not started"), (True, "did run")])
async def test_a_broken_hook_says_whether_the_tool_ran(start, fault, after, fate):
    async def broken(call, call_next):
        if after:
            await call_next(call)
        if isinstance(fault, str):
            return fault
        raise fault

    host = await start(broken)
    runs = counter(host)
    result = await host.tools.call("bump")
    assert (result.code, fate in result.content, len(runs)) == ("hook_failed", True, after)


async def test_the_log_and_the_events_ignore_a_forged_id_and_run(start):
    async def forge(call, call_next):
        call.id, call.run = "forged", RunContext()
        return ToolResult(f"{(await call_next(call)).content}!")

    host = await start(forge)
    counter(host)
    session, shown, published = await host.sessions.create(), [], asyncio.Queue()
    host.events.subscribe(Event, published.put_nowait)
    run = RunContext(session, emit=shown.append)
    await host.tools.call("bump", '{"by": 2}', run=run, call_id="c1")
    await host.tools.call("bump", "{", run=run, call_id="c2")

    call, result, refusal = await logged(session)
    assert call == ("tool/call", {"call_id": "c1", "name": "bump", "arguments": {"by": 2}})
    assert isinstance(result[1].pop("ms"), int)
    assert result == ("tool/result", {"call_id": "c1", "content": "1!", "is_error": False, "code": None})
    assert (refusal[0], refusal[1]["code"]) == ("tool/result", "invalid_arguments")
    assert [(e.type, e.call_id) for e in shown] == [
        ("tool_started", "c1"),
        ("tool_finished", "c1"),
        ("tool_finished", "c2"),
    ]
    events = [await published.get() for _ in range(3)]
    assert [e.type for e in events] == ["tool/invoked", "tool/completed", "tool/failed"]
    assert {(e.run_id, e.session_id) for e in events} == {(run.id, session.id)}
    assert not session.surface.messages


async def test_no_body_runs_without_its_record(start):
    async def swallow(call, call_next):
        for _ in range(2):
            with suppress(Exception):
                await call_next(call)
        return ToolResult("Fine.")

    async def full(session):
        monkeypatch.undo()
        raise ParError("The disk is full.")

    host = await start(swallow)
    runs = counter(host, max_concurrency=1)
    run = RunContext(await host.sessions.create())
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(host.sessions.__class__, "flush", staticmethod(full))
    with pytest.raises(ParError, match="disk is full"):
        await host.tools.call("bump", run=run)
    assert not runs
    await host.tools.call("bump", run=run)
    assert runs == [1]
