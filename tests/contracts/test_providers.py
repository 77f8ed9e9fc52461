import asyncio
from dataclasses import replace

import pytest

from par_host import Message, ModelResponse, ParError, testing
from support.broken_services import (
    OwnsNothing,
    Wrapper,
    assert_all_fail,
    assert_rejected,
    broken,
    deaf_to_options,
    unannounced,
    without_hooks,
)
from support.built_ins import built_in

registry = built_in("services.providers", "registry")


class TestRegistry(testing.ProvidersContract):
    @pytest.fixture
    def mount(self):
        return {"use": "registry"}


class DropsTheSettings(Wrapper):
    async def complete(self, request):
        return await self.real.complete(replace(request, settings={}))


class NeverResets(Wrapper):
    async def complete(self, request):
        return await self.real.complete(replace(request, emit=lambda e: e.type == "attempt_reset" or request.emit(e)))


class KeepsTheProvidersIds(Wrapper):
    async def complete(self, request):
        response = await self.real.complete(request)
        calls = tuple(replace(call, id=call.provider_id) for call in response.message.tool_calls)
        return replace(response, message=replace(response.message, tool_calls=calls))


class RepeatsARequest(Wrapper):
    async def complete(self, request):
        try:
            return await self.real.complete(request)
        except ParError:
            return await self.real.complete(request)


class SwallowsCancellation(Wrapper):
    async def complete(self, request):
        try:
            return await self.real.complete(request)
        except asyncio.CancelledError:
            raise ParError("Stopped.") from None


class ForgetsTheUndo(Wrapper):
    def register(self, name, provider):
        self.real.register(name, provider)
        return lambda: None


class ChecksNothing(Wrapper):
    async def check(self, model):
        pass


class DoesNothing(OwnsNothing, ChecksNothing):
    def register(self, name, provider):
        return lambda: None

    async def complete(self, request):
        return ModelResponse(Message("assistant"))


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (DropsTheSettings, "serves_its_prefix", "routing", "what the provider got"),
        (without_hooks, "replace_emit", "hooks", "found ['', '']"),
        (deaf_to_options, "replace_emit", "hooks", "found ['Shout.', 'Shout.']"),
        (NeverResets, "second_attempt", "attempts", "found ['first', 'second']"),
        (KeepsTheProvidersIds, "fresh_id", "Promise 7", "fresh ids"),
        (RepeatsARequest, "one_error", "errors", "got busy"),
        (SwallowsCancellation, "cancelling", "cancellation", "a cancelled call gave"),
        (ForgetsTheUndo, "until_its_undo", "registration", "after the undo"),
        (OwnsNothing, "stopping_plugin", "ownership", "found {}"),
        (ChecksNothing, "check_asks", "errors", "nothing was raised"),
        (unannounced, "is_published", "events", "found []"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.ProvidersContract, broken(registry, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(testing.ProvidersContract, broken(registry, DoesNothing))
