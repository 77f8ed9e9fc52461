import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from par_host import ALL_SCOPES, ParError, RunResult, testing
from support.broken_services import (
    Altered,
    OwnsNothing,
    Wrapper,
    assert_all_fail,
    assert_rejected,
    broken,
    forcing,
    unannounced,
    without_hooks,
)
from support.built_ins import built_in

react = built_in("services.agents", "react")

EMPTY = RunResult("", "completed", "s", None)


class TestReact(testing.AgentsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "react"}


class Hasty(testing.AgentsContract):
    timeout = 0.1


def invokes_with(**forced):
    class Overrules(Wrapper):
        async def invoke(self, *arguments, **more):
            return await self.real.invoke(*arguments, **{**more, **forced})

    return Overrules


class ResumesAcrossScopes(Wrapper):
    async def resume(self, session_id, **more):
        return await self.real.resume(session_id, scope=ALL_SCOPES)


class ResumesWithNewInput(Wrapper):
    async def resume(self, session_id, **more):
        return await self.real.invoke("a", "Go on.", session_id=session_id)


class SharesRequestIds(Wrapper):
    async def invoke(self, *arguments, request_id, **more):
        seen = vars(self).setdefault("seen", {})
        if request_id not in seen:
            seen[request_id] = await self.real.invoke(*arguments, request_id=request_id, **more)
        return seen[request_id]


class SwallowsALostWrite(Wrapper):
    async def invoke(self, *arguments, **more):
        with suppress(ParError):
            async with self.real.stream(*arguments, **more) as run:
                async for event in run:
                    if event.type == "text_delta":
                        text = event.text
        return replace(EMPTY, text=text)


class OutlivesItsCaller(Wrapper):
    async def invoke(self, *arguments, **more):
        turn = asyncio.ensure_future(self.real.invoke(*arguments, **more))
        self.ctx.on_drain(turn.cancel)
        return await asyncio.shield(turn)


class ForgetsTheUndo(Wrapper):
    def register(self, agent):
        self.real.register(agent)
        return lambda: None


class NeverFlushes(Wrapper):
    async def invoke(self, *arguments, **more):
        asyncio.ensure_future(self.real.invoke(*arguments, **more)).add_done_callback(asyncio.Task.exception)
        await asyncio.sleep(0.005)
        return EMPTY


def ignores_the_filter(ctx):
    def call(*arguments, allowed, **more):
        return ctx.tools.call(*arguments, **more)

    return Altered(ctx, tools=Altered(ctx.tools, call=call))


def repeats_a_tool(ctx):
    def list(patterns):
        return [replace(spec, idempotent=True) for spec in ctx.tools.list(patterns)]

    def call(*arguments, run, call_id, **more):
        again = call_id in run.session.surface.started
        return ctx.tools.call(*arguments, run=replace(run, session=None) if again else run, call_id=call_id, **more)

    return Altered(ctx, tools=Altered(ctx.tools, list=list, call=call))


def hides_resets(ctx):
    def complete(request):
        return ctx.providers.complete(replace(request, emit=lambda e: e.type == "attempt_reset" or request.emit(e)))

    return Altered(ctx, providers=Altered(ctx.providers, complete=complete))


def asks_what_is_not_logged(ctx):
    def complete(request):
        return ctx.providers.complete(replace(request, messages=request.messages[-1:]))

    return Altered(ctx, providers=Altered(ctx.providers, complete=complete))


class DoesNothing(OwnsNothing):
    session_id = "s"
    get = cancel = lambda self, *arguments: None

    def register(self, agent):
        return lambda: None

    def list(self):
        return []

    async def check(self, name):
        return []

    async def invoke(self, *arguments, **more):
        return EMPTY

    start = resume = result = generate = invoke

    @asynccontextmanager
    async def stream(self, *arguments, **more):
        yield self

    async def __aiter__(self):
        for event in ():
            yield event


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (invokes_with(scope="ben"), "no_other_reaches", "scopes", "`resume` with {'scope': 'ben'}"),
        (ResumesAcrossScopes, "no_other_reaches", "scopes", "`resume` with {'scope': 'ben'}"),
        (SharesRequestIds, "within_its_scope", "scopes", "under one request id"),
        (invokes_with(request_id=None), "after_later_turns", "request ids", "text='again'"),
        (invokes_with(request_id=None), "joins_the_running", "request ids", "'twice'"),
        (invokes_with(session_id=None), "goes_on_in_another_host", "turns", "the requests"),
        (ResumesWithNewInput, "then_reports", "`resume`", "'again'"),
        (forcing("notify", source="user"), "a_notice", "`notify`", "the request"),
        (NeverFlushes, "waits_for_its_flush", "Promise 3", "held the answer up"),
        (SwallowsALostWrite, "cannot_be_stored", "Promise 3", "text='lost'"),
        (repeats_a_tool, "started_tool_again", "Promise 2", "ran twice"),
        (asks_what_is_not_logged, "rebuilt", "Promise 4", "the surface"),
        (OutlivesItsCaller, "keeps_the_finished", "cancellation", "left running"),
        (without_hooks, "hooks_shape", "hooks", "the shaped input"),
        (ignores_the_filter, "does_not_list", "definitions", "unlisted tool"),
        (hides_resets, "withdraws", "streams", "found ['par', 'whole']"),
        (unannounced, "each_stretch", "events", "the events"),
        (invokes_with(options=None), "a_sub_agent_inherits", "definitions", "the child's run"),
        (ForgetsTheUndo, "until_its_undo", "registration", "after the undo"),
        (OwnsNothing, "stopping_plugin", "ownership", "'inner'"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.AgentsContract, broken(react, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(Hasty, broken(react, DoesNothing))
