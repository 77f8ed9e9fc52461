from dataclasses import replace

import pytest

from par_host import ALL_SCOPES, ParError, new_id, testing
from support.broken_services import OwnsNothing, Wrapper, assert_all_fail, assert_rejected, broken, unannounced
from support.built_ins import built_in

log = built_in("services.approvals", "log")


class TestLog(testing.ApprovalsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "log"}


class AsksAnew(Wrapper):
    async def review(self, call, policy):
        return await self.real.review(replace(call, id=new_id("call")), policy)


class NeverExpires(Wrapper):
    async def review(self, call, policy):
        return await self.real.review(call, policy and replace(policy, expires_in=None))


class NeverWithdraws(Wrapper):
    async def withdraw(self, call_id):
        pass


class EveryoneWins(Wrapper):
    async def decide(self, id, **decision):
        try:
            return await self.real.decide(id, **decision)
        except ParError:
            return await self.real.get(id)


class TellsNobody(Wrapper):
    def add_handler(self, handler):
        return lambda: None


class ReviewsNothing(Wrapper):
    async def review(self, call, policy):
        return None


def deciding_with(**forced):
    class Forced(Wrapper):
        async def decide(self, id, **decision):
            return await self.real.decide(id, **decision | forced)

    return Forced


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (AsksAnew, "outlives_the_host", "durability", "asked again"),
        (deciding_with(arguments=None), "outlives_the_host", "durability", "resumed call"),
        (NeverWithdraws, "list_shows", "durability", "after a withdrawal"),
        (EveryoneWins, "first_decision", "one outcome", "found 4"),
        (deciding_with(roles=["manager"]), "roles_and_scope", "entitlement", "clerk's decision"),
        (deciding_with(scope=ALL_SCOPES), "roles_and_scope", "entitlement", "Another scope's"),
        (NeverExpires, "deadline", "entitlement", "found ('pending'"),
        (TellsNobody, "told_again", "handlers", "after a handler decided"),
        (OwnsNothing, "with_its_plugin", "ownership", "what the handler heard"),
        (deciding_with(resume=False), "makes_it_due", "resuming", "nothing is due"),
        (unannounced, "published", "events", "found []"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.ApprovalsContract, broken(log, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(testing.ApprovalsContract, broken(log, ReviewsNothing))
