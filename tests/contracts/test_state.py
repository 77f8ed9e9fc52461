"""The contract of `state` notices a service that breaks it."""

import pytest

from par_host import plugin, testing
from par_host.testing.state import StateRig
from par_providers.state import State


class SharedByMounts(State):
    bind = None


class LosesUpdates(State):
    async def update(self, key, change, *, scope):
        old = await self.get(key, scope=scope)
        return await super().update(key, lambda _: change(old), scope=scope)


class DeletesNothing(State):
    async def delete(self, key, *, scope):
        pass


class IgnoresTheScope(State):
    async def get(self, key, *, scope):
        return await super().get(key, scope="s")


class ClearsBeforeItChanges(State):
    async def update(self, key, change, *, scope):
        await self.delete(key, scope=scope)
        return await super().update(key, change, scope=scope)


@pytest.mark.parametrize(
    ("fault", "test", "promise"),
    [
        (SharedByMounts, "test_mounts_and_scopes_share_no_key", "privacy"),
        (LosesUpdates, "test_no_update_is_lost", "one writer"),
        (IgnoresTheScope, "test_mounts_and_scopes_share_no_key", "privacy"),
        (ClearsBeforeItChanges, "test_a_failed_update_changes_nothing", "one writer"),
        (DeletesNothing, "test_a_deleted_key_begins_anew", "keeping"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise):
    broken = plugin(provides="state", requires=["sessions"])(lambda ctx: fault(ctx.sessions))
    with pytest.raises(AssertionError, match=rf"The promise of {promise} \(.*\): (?!unexpected)"):
        getattr(testing.StateContract(), test)(StateRig({"use": broken}, {"use": "memory"}))
