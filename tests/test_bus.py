import asyncio
from contextvars import ContextVar

import pytest

from par_host import Event, ModelFailed, ParError, plugin
from support.bare import bare


class Tick(Event):
    n: int = 0


class Tock(Tick):
    pass


def bus(*plugins, **config):
    return bare(*plugins, keep=["events"], services={"events": config})


async def test_a_subscriber_gets_its_kind_and_subclasses_in_order():
    got = []

    async def handler(event):
        await asyncio.sleep(0.001 * (event.n == 1))
        got.append(event.n)

    async with bus() as host:
        assert not host.events.wants(Tick)
        host.events.subscribe(Tick, handler)
        assert [host.events.wants(kind) for kind in (Event, Tick, Tock, ModelFailed)] == [False, True, True, False]
        for event in Tick(n=1), Event(), Tock(n=2):
            host.events.publish(event)
        assert not got
    assert got == [1, 2]


@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError])
async def test_a_failing_subscriber_is_logged_and_goes_on(error, caplog):
    got = []

    def handler(event):
        got.append(event.n)
        raise error

    async with bus() as host:
        host.events.subscribe(Tick, handler)
        host.events.publish(Tick(n=1))
        host.events.publish(Tick(n=2))
    assert got == [1, 2]
    assert caplog.text.count("A subscriber failed") == 2


async def test_a_stuck_subscriber_delays_no_other_and_is_dropped_at_the_timeout(caplog):
    got = asyncio.Queue()
    async with asyncio.timeout(4), bus(drain_timeout=0.01) as host:
        host.events.subscribe(Tick, lambda event: asyncio.Event().wait())
        host.events.subscribe(Tick, got.put)
        for n in range(2):
            host.events.publish(Tick(n=n))
            assert (await got.get()).n == n
    assert caplog.text.count("did not catch up") == 1
    assert len(asyncio.all_tasks()) == 1


async def test_a_full_queue_loses_its_oldest_and_says_so_once(caplog):
    got = []
    async with bus(queue_size=2) as host:
        host.events.subscribe(Tick, lambda event: got.append(event.n))
        for n in range(5):
            host.events.publish(Tick(n=n))
    assert got == [3, 4]
    assert caplog.text.count("loses its oldest") == 1


async def test_unsubscribing_ends_delivery_at_once():
    got = []
    async with bus() as host:
        undo = host.events.subscribe(Tick, got.append)
        host.events.publish(Tick())
        undo()
        undo()
        host.events.publish(Tick())
    assert not got


async def test_a_plugin_hears_even_knock_on_events_before_its_teardown_and_none_after():
    log = []

    @plugin(requires=["events"])
    async def source(ctx):
        ctx.events.subscribe(Tock, lambda event: ctx.events.publish(Tick(n=2)))
        ctx.on_drain(lambda: ctx.events.publish(Tock(n=1)))
        yield
        ctx.events.publish(Tick(n=3))

    @plugin(requires=["events"])
    async def listener(ctx):
        ctx.events.subscribe(Tick, lambda event: log.append(event.n))
        yield
        log.append("teardown")

    async with bus(source, listener):
        pass
    assert log == [1, 2, "teardown"]


async def test_a_thread_may_publish_and_its_context_does_not_reach_the_handler():
    variable, got = ContextVar("variable", default="own"), []
    async with bus() as host:
        host.events.subscribe(Tick, lambda event: got.append(variable.get()))
        variable.set("publisher's")
        await asyncio.to_thread(host.events.publish, Tick())
    assert got == ["own"]


@pytest.mark.parametrize("arguments", [("model/failed", print), (dict, print), (Tick, None)])
async def test_a_wrong_subscription_is_refused(arguments):
    async with bus() as host:
        with pytest.raises(ParError, match="subclass of Event"):
            host.events.subscribe(*arguments)
