import inspect
import warnings
from typing import Annotated

import pytest
from pydantic import BaseModel

from par_host import DeprecatedUsed, Host, deprecated, plugin

RETIRED = deprecated(since="1.2", removed_in="2.0", use="`fresh`")


async def events_of(plugins, act=lambda: None):
    seen = []
    listener = plugin(requires=["events"])(lambda ctx: ctx.events.subscribe(DeprecatedUsed, seen.append))
    async with Host.from_dict({"plugins": {**plugins, "listener": {"use": listener}}}):
        act()
    return seen


async def test_a_function_warns_once_at_its_caller_and_tells_each_host_once():
    @RETIRED
    def stale(number: int) -> int:
        return number + 1

    with pytest.warns(DeprecationWarning, match=r"stale is deprecated since 1.2 and goes in 2.0. Use `fresh`") as told:
        runs = [await events_of({}, lambda: (stale(1), stale(2))) for _ in "12"]
    assert [warning.filename for warning in told] == [__file__]
    assert [[(event.since, event.removed_in, event.use) for event in seen] for seen in runs] == [
        [("1.2", "2.0", "`fresh`")]
    ] * 2
    assert (stale(1), list(inspect.signature(stale).parameters)) == (2, ["number"])


async def test_an_async_function_stays_async():
    @RETIRED
    async def stale():
        return 7

    assert inspect.iscoroutinefunction(stale)
    with pytest.warns(DeprecationWarning, match="stale"):
        assert await stale() == 7


async def test_a_hook_warns_the_plugin_that_implements_it_and_still_runs():
    results = []

    @plugin
    def owner(ctx):
        @ctx.hooks.define
        @RETIRED
        async def old_hook(value): ...

        @ctx.on_ready
        async def fire():
            results.extend(await ctx.hooks.call("old_hook", 1))

    @plugin
    def user(ctx):
        @ctx.hooks.add
        async def old_hook(value):
            return value + 1

    assert await events_of({"owner": {"use": owner}}) == []
    with pytest.warns(DeprecationWarning, match=r"old_hook, which \[plugins.user\]"):
        assert len(await events_of({"user": {"use": user}, "owner": {"use": owner}})) == 1
    assert results == [2]


class Server(BaseModel):
    addr: Annotated[str, RETIRED] = ""


class Config(BaseModel):
    servers: dict[str, Server] = {}


async def test_a_config_key_warns_only_when_it_is_set():
    @plugin
    def client(ctx, config: Config): ...

    with warnings.catch_warnings(action="error"):
        assert await events_of({"client": {"use": client, "servers": {"a": {}}}}) == []
    with pytest.warns(FutureWarning, match=r"plugins\.client\.servers\.a\.addr is deprecated"):
        (event,) = await events_of({"client": {"use": client, "servers": {"a": {"addr": "x"}}}})
    assert Server.model_json_schema()["properties"]["addr"]["deprecated"]
    assert event.name == "The key plugins.client.servers.a.addr"
