import asyncio
from dataclasses import replace

import pytest

from par_host import ALL_SCOPES, testing
from par_providers.runs import log
from support.broken_services import Altered, Wrapper, assert_rejected, broken, forcing


class TestLog(testing.RunsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "log"}


def handling(**changes):
    """The service sees each handler with these methods changed."""

    class Changed(Wrapper):
        def register(self, kind, handler, **settings):
            methods = {name: change(handler, self.ctx.sessions) for name, change in changes.items()}
            return self.real.register(kind, Altered(handler, **methods), **settings)

    return Changed


def polling(handler, sessions):
    async def advance(run):
        async def poll():
            while True:
                await sessions.due("control")
                await asyncio.sleep(0.01)

        task = asyncio.create_task(poll())
        try:
            return await handler.advance(run)
        finally:
            task.cancel()

    return advance


def always_progressing(handler, sessions):
    async def advance(run):
        run.progressed()
        return await handler.advance(run)

    return advance


class OnlySaysCancelled(Wrapper):
    async def cancel(self, id, **options):
        return True


class WakesOnlyTheFree(Wrapper):
    async def wake(self, id, *, scope, **more):
        return bool(self.ctx.sessions.get(id, scope=scope)) or await self.real.wake(id, scope=scope, **more)


class SendsTwice(Wrapper):
    def send(self, id, message, **more):
        return self.real.send(id, replace(message, id=object()), **more)


def never_stopping(ctx):
    return Altered(ctx, stopping=False)


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (forcing("start", args=None), "start_gives", "`start`", "the result"),
        (forcing("cancel", scope=ALL_SCOPES), "another_scope", "scopes", "must be refused"),
        (forcing("wake", at=None), "never_later", "wakes", "its time"),
        (WakesOnlyTheFree, "nothing_to_do", "wakes", "found 'waiting'"),
        (OnlySaysCancelled, "any_state", "cancellation", "two cancels"),
        (forcing("start", tell_parent=False), "the_children", "Promise 9", "at work"),
        (SendsTwice, "send_reaches_a_run", "`send`", "what the run took"),
        (forcing("follow", cursor=0), "follow_shows", "following", "from a cursor"),
        (forcing("register", concurrency=16), "its_concurrency", "due work", "found 3"),
        (handling(priority=lambda *_: None), "priority_goes_first", "order", "the order"),
        (handling(advance=polling), "cost_one_listing", "one listing", "more often"),
        (handling(advance=always_progressing), "kills_its_workers", "Promise 10", "killed 8 workers"),
        (handling(check=lambda *_: None), "check_names", "`check`", "the faults"),
        (forcing("check", scope=ALL_SCOPES), "check_names", "`check`", "one scope"),
        (never_stopping, "clean_drain", "patience", "run_crashed"),
        (forcing("start", detached=True), "failed_its_caller", "Promise 3", "found ('completed', 2)"),
        (forcing("start", detached=False), "leaves_a_detached", "draining", "what the stop ended"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.RunsContract, broken(log, fault), test, promise, detail)
