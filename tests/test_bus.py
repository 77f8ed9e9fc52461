import asyncio

import pytest

from par_host import Event, ParError
from support.bare import bare


class Tick(Event):
    n: int = 0


class Tock(Tick):
    pass


def bus(*plugins, **config):
    return bare(*plugins, keep=["events"], services={"events": config})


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


@pytest.mark.parametrize("arguments", [("model/failed", print), (dict, print), (Tick, None)])
async def test_a_wrong_subscription_is_refused(arguments):
    async with bus() as host:
        with pytest.raises(ParError, match="subclass of Event"):
            host.events.subscribe(*arguments)
