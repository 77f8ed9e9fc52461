"""The contract of `conversations` notices a service that breaks it."""

import pytest

from par_host import ALL_SCOPES, testing
from support.broken_services import Wrapper, assert_rejected, broken, forcing
from support.built_ins import built_in

log = built_in("services.conversations", "log")


class RewindsNothing(Wrapper):
    bind = None

    async def rewind(self, id, message_id, **more):
        pass


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (forcing("list", scope=ALL_SCOPES), "follows_activity", "the list", "'other'"),
        (forcing("list", cursor=None), "follows_activity", "the list", "the second page"),
        (forcing("list", metadata=None), "is_merged", "the list", "those that have True"),
        (forcing("update", title=None), "during_its_turn", "the list", "the title after the turn"),
        (forcing("create", messages=()), "bad_import", "refusal", "invalid_history"),
        (RewindsNothing, "imported_history", "the view", "an imported message"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.ConversationsContract, broken(log, fault), test, promise, detail)
