import asyncio
import inspect
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import pytest

from par_host import Event, plugin, testing
from support.broken_services import Altered, OwnsNothing, Wrapper, assert_all_fail, assert_rejected, broken
from support.built_ins import built_in

bus = built_in("services.events", "bus")


@plugin(provides="events")
async def quick(ctx):
    async with bus.running(ctx, bus.config_type(initial_delay=0)) as service:
        yield service


class TestBus(testing.EventsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "bus", "initial_delay": 0.001, "drain_timeout": 1}


class Hasty(testing.EventsContract):
    timeout = 0.1


class DeliversTwice(Wrapper):
    def publish(self, event):
        self.real.publish(event)
        self.real.publish(event)


class IgnoresTheKind(Wrapper):
    def subscribe(self, kind, handler):
        return self.real.subscribe(Event, handler)


class WantsNothing(Wrapper):
    def wants(self, kind):
        return False


class ForgetsTheUndo(Wrapper):
    def subscribe(self, kind, handler):
        self.real.subscribe(kind, handler)
        return lambda: None


class CallsInline(Wrapper):
    def subscribe(self, kind, handler):
        if inspect.iscoroutinefunction(handler):
            return self.real.subscribe(kind, handler)
        self.publish = lambda event: (self.real.publish(event), handler(event))
        return lambda: None


class DropsAtShutdown(Wrapper):
    def subscribe(self, kind, handler):
        return self.ctx.on_drain(self.real.subscribe(kind, handler))

    def bind(self, owner):
        return DropsAtShutdown(self.real.bind(owner), owner)


class IgnoresFilters(Wrapper):
    def subscribe(self, kind, handler, **where):
        return self.real.subscribe(kind, handler)

    def listen(self, kind, **where):
        return self.real.listen(kind)


class SwallowsFailures(Wrapper):
    def subscribe(self, kind, handler):
        return self.real.subscribe(kind, suppressing(handler))


def suppressing(handler):
    def call(event):
        with suppress(OSError):
            handler(event)

    return call


class ReplaysToAll(Wrapper):
    def replay(self, letter_id):
        for letter in self.real.dead_letters():
            self.real.publish(letter.event)
        self.real.replay(letter_id)


class KeepsTheCallersContext(Wrapper):
    def subscribe(self, kind, handler):
        return self.real.subscribe(kind, partial(copy_context().run, handler))


def never_erases(ctx):
    return Altered(ctx, hooks=Altered(ctx.hooks, add=lambda **options: lambda hook: hook))


class DoesNothing(OwnsNothing):
    wants = publish = lambda self, event: False

    def subscribe(self, kind, handler, **where):
        return lambda: None


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (DeliversTwice, "in_order", "delivery", "async subscriber got"),
        (IgnoresTheKind, "in_order", "delivery", "async subscriber got"),
        (WantsNothing, "wants_follows", "`wants`", "a subclass"),
        (ForgetsTheUndo, "unsubscribing", "the undo", "delivered after"),
        (CallsInline, "stuck_subscriber", "isolation", "inside `publish`"),
        (KeepsTheCallersContext, "callers_context", "isolation", "subscriber's"),
        (IgnoresFilters, "a_filter", "filters", "what passed"),
        (IgnoresFilters, "an_iterator", "`listen`", "what the iterator gave"),
        (SwallowsFailures, "is_repeated", "redelivery", "the deliveries"),
        (ReplaysToAll, "is_replayed", "dead letters", "the two subscribers"),
        (never_erases, "erasing", "dead letters", "whose letters"),
        (DropsAtShutdown, "knock_on", "shutdown", "what the plugin heard"),
        (OwnsNothing, "stopping_plugin", "ownership", "'inner'"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.EventsContract, broken(quick, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(Hasty, broken(bus, DoesNothing))


def test_a_service_that_never_starts_and_ignores_cancellation_hangs_no_test():
    async def stuck(ctx):
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    assert_rejected(Hasty, {"use": type(bus)(stuck, provides="events")}, "in_order", "to finish", "still waited")
