"""The contract of the `state` service, which keeps small values of one mount and one scope."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import pytest

from par_host import ALL_SCOPES, Context, Host, ListSessions, plugin
from par_host.testing.agents.rig import promises, refused, same, until
from par_host.testing.contract import StoreContract, open_store
from par_host.testing.sessions.rig import PATIENCE

KEPT = "The promise of keeping (a value lasts until it is changed, deleted or erased)"
PRIVATE = "The promise of privacy (a key belongs to one mount and one scope)"
ATOMIC = "The promise of one writer (no update is lost, and one that fails changes nothing)"


def count(old: Any) -> Any:
    return (old or 0) + 1


class StateRig:
    """Starts hosts on one store. `views` has the service as the mounts "a" and "b" of the latest see it."""

    def __init__(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> None:
        self._mount, self._storage, self._store = mount, storage, None
        self.stack = AsyncExitStack()
        self.views: dict[str, Any] = {}

    async def host(self, **sessions: Any) -> Host:
        @plugin(requires=["state"])
        def user(ctx: Context) -> None:
            self.views[ctx.name] = ctx.state

        if self._store is None:
            self._store = await open_store(self.stack, self._storage)
        tree = {
            "services": {"state": dict(self._mount), "sessions": sessions},
            "plugins": {name: {"use": user} for name in "ab"},
        }
        return await self.stack.enter_async_context(Host.from_dict(tree, instances={"session_storage": self._store}))


class StateContract(StoreContract):
    """`mount` is the `[services.state]` table. Override `storage` to run it on another session store."""

    timeout: float = PATIENCE

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> StateRig:
        return StateRig(mount, storage)

    @promises(KEPT)
    async def test_a_value_outlives_its_host(self, rig: StateRig) -> None:
        key, value = "ü/" * 128, {"text": "é\n\0", "list": [1, 2.5, None, True]}
        first = await rig.host()
        same(await first.state.get(key, scope="s"), None, "a key that was never set")
        same(await first.state.update(key, lambda old: [old], scope="s"), [None], "what the first change made")
        (await first.state.update(key, lambda old: value, scope="s"))["list"].clear()
        (await first.state.get(key, scope="s"))["list"].clear()
        same(await first.state.get(key, scope="s"), value, "the value, after its copies were changed")
        await first.close()
        state = (await rig.host()).state
        same(await state.get(key, scope="s"), value, "the value in the next host")
        await state.update(key, lambda old: old.update(text="new") or old, scope="s")
        same((await state.get(key, scope="s"))["text"], "new", "a value that was changed in place")

    @promises(KEPT)
    async def test_a_deleted_key_begins_anew(self, rig: StateRig) -> None:
        one, other = (await rig.host()).state, (await rig.host()).state
        await one.delete("n", scope="s")
        for _ in range(2):
            await one.update("n", count, scope="s")
        await other.delete("n", scope="s")
        same(await one.get("n", scope="s"), None, "a deleted key")
        same(await one.update("n", count, scope="s"), 1, "the count after a delete")

    @promises(KEPT)
    async def test_retention_spares_a_value(self, rig: StateRig) -> None:
        host = await rig.host()
        await host.state.update("n", count, scope="s")
        await host.sessions.close(await host.sessions.create("newer", scope="s"))
        sweeper = await rig.host(retention_days=1e-6)
        while "newer" in [id async for id in host.sessions.ids(scope="s")]:
            await asyncio.sleep(0.01)
        await sweeper.close()
        same(await host.state.get("n", scope="s"), 1, "a value older than a session that retention deleted")

    @promises(PRIVATE)
    async def test_mounts_and_scopes_share_no_key(self, rig: StateRig) -> None:
        host = await rig.host()
        views = {**rig.views, "the application": host.state}
        places = [(name, scope) for name in views for scope in ("s", "t")]
        for name, scope in places:
            same(await views[name].update("n", count, scope=scope), 1, f"the first count of {name} in {scope}")
        same([*(await host.session_query.query(ListSessions(scope="s"))).items], [], "the scope's conversations")
        await views["a"].delete("n", scope="s")
        found = [await views[name].get("n", scope=scope) for name, scope in places]
        same(found, [None, 1, 1, 1, 1, 1], "the values after one was deleted")
        await host.erase("t")
        found = [await views[name].get("n", scope=scope) for name, scope in places]
        same(found, [None, None, 1, None, 1, None], "the values after one scope was erased")
        with refused("invalid_input", "Reading all scopes"):
            await views["b"].get("n", scope=ALL_SCOPES)

    @promises(ATOMIC)
    async def test_no_update_is_lost(self, rig: StateRig) -> None:
        states = [(await rig.host()).state for _ in range(2)]
        counts = await asyncio.gather(*(state.update("n", count, scope="s") for state in states * 10))
        same(sorted(counts), list(range(1, 21)), "what twenty updates in two hosts returned")

    @promises(ATOMIC)
    async def test_a_delete_takes_its_turn_among_updates(self, rig: StateRig) -> None:
        state = (await rig.host()).state
        await state.update("n", lambda old: 100, scope="s")
        updates = [asyncio.create_task(state.update("n", count, scope="s")) for _ in range(10)]
        await until(updates[0].done)
        await state.delete("n", scope="s")
        after = [n for n in await asyncio.gather(*updates) if n < 100]
        same(await state.get("n", scope="s"), len(after) or None, "the count of the updates that followed the delete")

    @promises(ATOMIC)
    async def test_a_failed_update_changes_nothing(self, rig: StateRig) -> None:
        async def later(old: Any) -> int:
            return 2

        state: Any = (await rig.host()).state
        await state.update("n", count, scope="s")
        for key in "n", "new":
            with pytest.raises(ZeroDivisionError):
                await state.update(key, lambda old: 1 / 0, scope="s")
            for change in lambda old: {1}, lambda old: float("nan"), lambda old: "\ud800", later, 5:
                with refused("invalid_state", "A change that gives no JSON"):
                    await state.update(key, change, scope="s")
            with refused("state_too_large", "A value over 64 KB"):
                await state.update(key, lambda old: "é" * 32_768, scope="s")
        same([await state.get(key, scope="s") for key in ("n", "new")], [1, None], "the values")
        await state.update("n", lambda old: "é" * 32_767, scope="s")
        for key, scope in ("", "s"), ("n", ""):
            with refused("invalid_input", f"The key {key!r} in the scope {scope!r}"):
                await state.get(key, scope=scope)
