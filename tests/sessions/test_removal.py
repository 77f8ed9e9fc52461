"""Erasure and retention."""

import asyncio
import time

import pytest

from par_host import ALL_SCOPES, Host, SessionDeleted, plugin
from par_host.testing import ScriptedModel
from support.agents import failing

DAY = 86_400


async def make(host, id, *, parent=None, scope="default", **state):
    session = await host.sessions.create(id, parent=parent, scope=scope)
    session.append("test/note", {}, **state)
    await host.sessions.close(session)
    return session


async def ids(host):
    return {id async for id in host.sessions.ids(scope=ALL_SCOPES)}


async def test_every_erase_hook_runs_after_the_sessions_are_gone_even_if_one_fails():
    seen = []

    @plugin
    def broken(ctx):
        @ctx.hooks.add
        async def erase_scope():
            raise OSError("disk")

    @plugin(requires=["sessions"])
    def keeper(ctx):
        @ctx.hooks.add
        async def erase_scope(scope):
            seen.append((scope, await ids(ctx)))

    async with Host.from_dict({"plugins": {"broken": {"use": broken}, "keeper": {"use": keeper}}}) as host:
        host.events.subscribe(SessionDeleted, lambda event: seen.append(event.session_id))
        await make(host, "s", scope="ana")
        with failing("erase_incomplete") as caught:
            await host.erase("ana")
    assert "'broken'" in str(caught.value)
    assert sorted(seen, key=str) == [("ana", set()), "s"]


async def test_a_busy_session_is_named_and_spares_no_other():
    async with Host.from_dict({"services": {"sessions": {"wait": 0.01}}}) as host:
        for number in range(120):
            await make(host, f"s{number}", scope="ana")
        async with host.sessions.exclusive("s7", scope="ana"):
            with failing("erase_incomplete") as caught:
                await host.erase("ana")
        assert ("'s7'" in str(caught.value), await ids(host)) == (True, {"s7"})
        await host.erase("ana")
        assert await ids(host) == set()


@pytest.mark.parametrize("scope", [ALL_SCOPES, "", None])
async def test_erase_takes_exactly_one_scope(scope):
    async with Host.from_dict({}) as host:
        with failing("invalid_input"):
            await host.erase(scope)


async def test_retention_deletes_old_finished_families_and_nothing_else(monkeypatch):
    async with Host.from_dict({}) as host:
        with monkeypatch.context() as past:
            then = time.time_ns() - 10 * DAY * 10**9
            past.setattr(time, "time_ns", lambda: then)
            done = await make(host, "old", status="completed")
            await make(host, "old-step", parent=done)
            await make(host, "due", wake_at=2**50)
            await make(host, "waiting-step", parent=await make(host, "waiting", status="waiting"), status="completed")
            await make(host, "open-step", parent=await make(host, "open"), status="running")
            await make(host, "held-step", parent=await make(host, "held"))
            revived = await make(host, "revived")
        await make(host, "revived-step", parent=revived)
        await host.sessions.close(await host.sessions.fork("old", None, "fork"))
        everything = await ids(host)
        async with Host.from_dict({}):
            await asyncio.sleep(0.05)
        assert await ids(host) == everything, "retention is off by default"
        keeping = {"services": {"sessions": {"retention_days": 5}}}
        async with host.sessions.exclusive("held-step"), Host.from_dict(keeping), asyncio.timeout(20):
            while {"old", "old-step"} & await ids(host):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
        assert everything - await ids(host) == {"old", "old-step"}


async def test_a_plugins_projection_ends_with_the_plugin():
    class Count:
        def initial(self, header):
            return 0

        def apply(self, state, event):
            return state + 1

    made = []
    counter = plugin(requires=["sessions"])(lambda ctx: made.append(ctx.sessions.register_projection_port(Count())))
    async with Host.from_dict({"plugins": {"counter": {"use": counter}}}) as host:
        await make(host, "s")
        assert await made[0].state("s") == 1
    with failing("projection_removed"):
        await made[0].state("s")


async def test_a_run_that_erases_its_own_scope_is_told_why_it_remains():
    model = ScriptedModel(ScriptedModel.call("forget"), lambda request: request.messages[-1].text)
    tree = {"services": {"sessions": {"wait": 0.01}}, "agents": {"a": {"model": "mock/m", "tools": ["*"]}}}
    async with Host.from_dict(tree, instances={"providers.mock": model}) as host:

        @host.tools.register
        async def forget() -> None:
            await host.erase("ana")

        await make(host, "old", scope="ana")
        result = await host.agents.invoke("a", "Forget me", session_id="s", scope="ana")
        assert "'s' is erasing its own scope" in result.text and await ids(host) == {"s"}
