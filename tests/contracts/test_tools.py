import asyncio

import pytest

from par_host import ParError, RunContext, ToolResult, testing
from support.broken_services import (
    Altered,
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

registry = built_in("services.tools", "registry")


class TestRegistry(testing.ToolsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "registry"}


def runs_before_its_record(ctx):
    return Altered(ctx, sessions=Altered(ctx.sessions, flush=lambda session: asyncio.sleep(0)))


def registers_with(**forced):
    class Overrules(Wrapper):
        def register(self, function, /, **settings):
            return self.real.register(function, **{**settings, **forced})

    return Overrules


def calls_with(**forced):
    class Overrules(Wrapper):
        async def call(self, *arguments, **more):
            return await self.real.call(*arguments, **{**more, **forced})

    return Overrules


class FiltersBeforeTheHooks(Wrapper):
    async def call(self, name, arguments=None, *, allowed=None, **more):
        if allowed is not None and name not in allowed and name in [spec.name for spec in self.list()]:
            return ToolResult("Not allowed.", True, "tool_not_allowed")
        return await self.real.call(name, arguments, **more)


class Raises(Wrapper):
    async def call(self, *arguments, **more):
        if (result := await self.real.call(*arguments, **more)).is_error:
            raise ParError(result.content)
        return result


class NeverUnregisters(Wrapper):
    def unregister(self, name):
        pass


class DoesNothing(OwnsNothing, NeverUnregisters):
    def register(self, function=None, /, **settings):
        return function or (lambda function: function)

    def list(self, patterns=None):
        return []

    async def call(self, *arguments, **more):
        return ToolResult("")


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (runs_before_its_record, "durable_before", "Promise 2", "the body ran while"),
        (runs_before_its_record, "record_fails", "Promise 2", "the body ran though"),
        (registers_with(idempotent=True), "can_repeat", "Promise 2", "expected 1, found 4"),
        (registers_with(idempotent=True), "began_earlier", "Promise 2", "idempotent=False"),
        (registers_with(max_concurrency=None), "overlap", "limits", "expected 2, found 3"),
        (registers_with(parameters={"type": "object"}), "wrong_arguments", "checks", "invalid_arguments"),
        (FiltersBeforeTheHooks, "hands_on", "checks", "took outside"),
        (calls_with(run=RunContext()), "and_its_run", "calls", "c db ana s"),
        (calls_with(call_id=None), "forged_id", "Promise 7", "the ids in the log"),
        (without_hooks, "may_block", "hooks", "a blocked call"),
        (deaf_to_options, "may_block", "hooks", "switched off"),
        (Raises, "goes_wrong", "errors", "unexpected ParError"),
        (NeverUnregisters, "is_taken", "registration", "after `unregister`"),
        (OwnsNothing, "stopping_plugin", "ownership", "'decorated'"),
        (unannounced, "shown_and_published", "events", "found []"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.ToolsContract, broken(registry, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(testing.ToolsContract, broken(registry, DoesNothing))
