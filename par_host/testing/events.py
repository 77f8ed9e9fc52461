"""The contract of the `events` service."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from par_host import Context, Event, ModelFailed, now_ms, plugin
from par_host.testing.agents.rig import OWNED, Rig, ServiceContract, promises, refused, same, until

DELIVERED = "The promise of delivery (a subscriber gets its kind and the subclasses, once and in order)"
WANTED = "The promise of `wants` (it is true of exactly the kinds that someone would get)"
UNDONE = "The promise of the undo (it ends that subscription, at once)"
APART = "The promise of isolation (no subscriber holds up or harms a publisher, or another subscriber)"
FILTERED = "The promise of filters (only events whose fields are equal, and no field that does not exist)"
ITERATED = "The promise of `listen` (its events in order, until the block or the host ends)"
REDELIVERED = "The promise of redelivery (a handler that fails gets the event again, before any later one)"
KEPT = "The promise of dead letters (listed, counted, replayed to the one who missed them, and erased with a tenant)"
DRAINED = "The promise of shutdown (a plugin hears what was published before its teardown)"


class Tick(Event):
    n: int = 0


class Tock(Tick):
    pass


async def _numbers(ticks: AsyncIterator[Tick]) -> list[int]:
    return [tick.n async for tick in ticks]


class EventsContract(ServiceContract):
    """Subclass it and supply `mount`, the `[services.events]` table, with a short backoff and wait at shutdown."""

    service = "events"

    @promises(DELIVERED)
    async def test_a_subscriber_gets_its_kind_and_subclasses_in_order(self, rig: Rig) -> None:
        slow, quick = list[Event](), list[Event]()

        async def handler(event: Tick) -> None:
            await asyncio.sleep(0.005 if event == sent[0] else 0)
            slow.append(event)

        async with rig.host() as host:
            host.events.subscribe(Tick, handler)
            host.events.subscribe(Event, quick.append)
            for event in (sent := [Tick(n=1), Event(), Tock(n=2, scope="ana")]):
                host.events.publish(event)
            await until(lambda: len(slow) >= 2 and len(quick) >= 3)
        same(slow, [sent[0], sent[2]], "what an async subscriber got")
        same(quick[:3], sent, "what a subscriber to every event got")

    @promises(WANTED)
    async def test_wants_follows_the_subscriptions(self, rig: Rig) -> None:
        async with rig.host() as host:
            assert not host.events.wants(Tick), "a kind is wanted before anyone subscribes"
            undo = host.events.subscribe(Tick, lambda event: None)
            wanted = [host.events.wants(kind) for kind in (Event, Tick, Tock, ModelFailed)]
            same(wanted, [False, True, True, False], "for the base, the kind, a subclass and a stranger")
            undo()
            assert not host.events.wants(Tick), "a kind is wanted after its subscriber left"

    @promises(UNDONE)
    async def test_unsubscribing_ends_delivery_at_once(self, rig: Rig) -> None:
        left, stayed = list[Tick](), list[Tick]()
        async with rig.host() as host:
            undo = host.events.subscribe(Tick, left.append)
            host.events.subscribe(Tick, stayed.append)
            host.events.publish(Tick())
            undo()
            before = len(left)
            undo()
            host.events.publish(Tick())
            await until(lambda: len(stayed) >= 2)
        same(left[before:], [], "delivered after the undo")

    @promises(APART)
    async def test_a_failing_subscriber_goes_on(self, rig: Rig) -> None:
        got = list[int]()

        def handler(event: Tick) -> None:
            got.append(event.n)
            raise (OSError, asyncio.CancelledError, ValueError)[event.n]

        async with rig.host() as host:
            host.events.subscribe(Tick, handler)
            for n in range(3):
                host.events.publish(Tick(n=n))
            await until(lambda: 2 in got)
        same(list(dict.fromkeys(got)), [0, 1, 2], "what a failing subscriber got")

    @promises(APART)
    async def test_a_stuck_subscriber_delays_no_other(self, rig: Rig) -> None:
        got, freed = list[Tick](), asyncio.Event()

        async def stuck(event: Tick) -> None:
            await freed.wait()

        async with rig.host() as host:
            host.events.subscribe(Tick, stuck)
            host.events.subscribe(Tick, got.append)
            try:
                host.events.publish(Tick())
                assert not got, "a handler ran inside `publish`, where it can hold up the publisher"
                host.events.publish(Tick())
                await until(lambda: len(got) >= 2)
            finally:
                freed.set()

    @promises(APART)
    async def test_a_thread_may_publish_and_no_callers_context_reaches_the_handler(self, rig: Rig) -> None:
        variable, got = ContextVar("variable", default="own"), list[object]()
        variable.set("application's")
        (kernels := ContextVar("par_host.example", default="unset")).set("kept")
        async with rig.host() as host:
            variable.set("subscriber's")
            host.events.subscribe(
                Tick, lambda event: got.append((variable.get(), kernels.get(), asyncio.get_running_loop()))
            )
            variable.set("publisher's")
            await asyncio.to_thread(host.events.publish, Tick())
            await until(lambda: got)
        same(got, [("own", "kept", asyncio.get_running_loop())], "the handler's context and loop")

    @promises(FILTERED)
    async def test_a_filter_keeps_equal_fields_and_refuses_a_misspelt_one(self, rig: Rig) -> None:
        got = list[Tick]()
        async with rig.host() as host:
            host.events.subscribe(Tick, got.append, scope="ana", n=1)
            for event in (sent := [Tick(n=1, scope="bo"), Tick(n=2, scope="ana"), Tock(n=1, scope="ana")]):
                host.events.publish(event)
            await until(lambda: got)
            same(got, sent[2:], "what passed the filter")
            with refused("unknown_field", "a misspelt field"):
                host.events.subscribe(Tick, got.append, scop="ana")
            with refused("unknown_field", "a misspelt field"):
                async with host.events.listen(Tick, scop="ana"):
                    pass
            wrong: Any
            for wrong in ("model/failed", print), (dict, print), (Tick, None):
                with refused("invalid_input", f"subscribing with {wrong}"):
                    host.events.subscribe(*wrong)

    @promises(ITERATED)
    async def test_an_iterator_lasts_for_its_block_and_ends_with_the_host(self, rig: Rig) -> None:
        async with AsyncExitStack() as outliving:
            async with rig.host() as host:
                async with host.events.listen(Tick):
                    assert host.events.wants(Tick), "a kind is not wanted while someone listens"
                assert not host.events.wants(Tick), "a kind is wanted after the block"
                ticks = await outliving.enter_async_context(host.events.listen(Tick, scope="ana"))
                for n, scope in enumerate(["ana", "bo", "ana"]):
                    host.events.publish(Tick(n=n, scope=scope))
                reading = asyncio.create_task(_numbers(await outliving.enter_async_context(host.events.listen(Tick))))
                await asyncio.sleep(0)
                host.events.publish(Tick(n=3))
            same([await _numbers(ticks), await reading], [[0, 2], [3]], "what the iterator gave")

    @promises(REDELIVERED)
    async def test_a_failed_delivery_is_repeated(self, rig: Rig) -> None:
        got = list[Tick]()

        def handler(event: Tick) -> None:
            got.append(event)
            if len(got) == 1:
                raise OSError("not yet")

        async with rig.host() as host:
            host.events.subscribe(Tick, handler)
            host.events.publish(first := Tick())
            host.events.publish(second := Tick())
            await until(lambda: second in got)
            same(got, [first, first, second], "the deliveries")
            same(list(host.events.dead_letters()), [], "the dead letters")

    @promises(KEPT)
    async def test_a_dead_letter_is_replayed_to_its_subscriber_alone(self, rig: Rig) -> None:
        missed, mended, other, broken, began = list[Tick](), list[Tick](), list[Tick](), True, now_ms()

        def handler(event: Tick) -> None:
            (missed if broken else mended).append(event)
            if broken:
                raise OSError("down")

        async with rig.host() as host:
            undo = host.events.subscribe(Tick, handler)
            host.events.subscribe(Tick, other.append)
            before = host.events.published
            host.events.publish(tick := Tick())
            await until(host.events.dead_letters)
            [letter], broken = host.events.dead_letters(), False
            same((letter.event, letter.reason, letter.attempts), (tick, "failed", len(missed)), "the dead letter")
            assert "down" in str(letter.error) and letter.subscriber and began <= letter.time <= now_ms(), letter
            same((host.events.published - before, host.events.dropped.get("failed")), (1, 1), "the counts")
            host.events.replay(letter.id)
            await until(lambda: mended)
            with refused("unknown_dead_letter", "a second replay"):
                host.events.replay(letter.id)
            same((mended, other), ([tick], [tick]), "what the two subscribers took")
            broken = True
            host.events.publish(Tock())
            await until(host.events.dead_letters)
            undo()
            for _ in range(2):
                with refused("subscriber_gone", "a replay to one who has left"):
                    host.events.replay(host.events.dead_letters()[0].id)

    @promises(KEPT)
    async def test_what_a_full_queue_cannot_hold_is_a_dead_letter(self, rig: Rig) -> None:
        async with rig.host() as host, host.events.listen(Tick) as ticks:
            events, count = host.events, 0
            while count < 30_000 and events.dropped.get("overflow", 0) < 1100:  # A longer queue is not filled.
                events.publish(Tick(n=(count := count + 1)))
            held = {(await anext(ticks)).n for _ in range(count - events.dropped.get("overflow", 0))}
            lost = [(n, "overflow", 0, None) for n in range(1, count + 1) if n not in held]
            found = [
                (letter.event.model_dump()["n"], letter.reason, letter.attempts, letter.error)
                for letter in events.dead_letters()
            ]
            assert events.published >= count, f"{events.published} of {count} events were counted"
        same(found, lost[-len(found) :], "the dead letters")

    @promises(KEPT)
    async def test_what_a_subscriber_has_not_taken_at_shutdown_is_a_dead_letter(self, rig: Rig) -> None:
        async def stuck(freed: asyncio.Event, event: Tick) -> None:
            await freed.wait()

        async with rig.host() as host:
            (events := host.events).subscribe(Tick, partial(stuck, asyncio.Event()))
            for tick in (sent := [Tick(n=1), Tick(n=2)]):
                events.publish(tick)
        same(
            [(letter.event, letter.reason) for letter in events.dead_letters()], [(e, "shutdown") for e in sent], "them"
        )

    @promises(KEPT)
    async def test_erasing_a_scope_takes_its_dead_letters_even_those_to_come(self, rig: Rig) -> None:
        erased = asyncio.Event()

        async def handler(event: Tick) -> None:
            if event.n:
                await erased.wait()
            raise OSError("down")

        async with rig.host() as host:
            host.events.subscribe(Tick, handler)
            for n, scope in [(0, "ana"), (1, "ana"), (1, "bo")]:
                host.events.publish(Tick(n=n, scope=scope))
            await until(host.events.dead_letters)
            await host.erase("ana")
            erased.set()
            await until(lambda: any(letter.event.scope == "bo" for letter in host.events.dead_letters()))
            same([letter.event.scope for letter in host.events.dead_letters()], ["bo"], "whose letters are left")

    @promises(DRAINED)
    async def test_a_plugin_hears_even_knock_on_events_before_its_teardown(self, rig: Rig) -> None:
        heard = list[object]()

        @plugin(requires=["events"])
        def source(ctx: Context) -> None:
            ctx.events.subscribe(Tock, lambda event: ctx.events.publish(Tick(n=2)))
            ctx.on_drain(lambda: ctx.events.publish(Tock(n=1)))

        @plugin(requires=["events"])
        async def listener(ctx: Context) -> AsyncIterator[None]:
            async def hear(event: Tick) -> None:
                await asyncio.sleep(0.005)
                heard.append(event.n)

            ctx.events.subscribe(Tick, hear)
            yield
            heard.append("teardown")

        async with rig.host(plugins=[source, listener]):
            pass
        same(heard, [1, 2, "teardown"], "what the plugin heard")

    @promises(OWNED)
    async def test_a_stopping_plugin_takes_only_its_own_subscriptions(self, rig: Rig) -> None:
        heard = list[str]()

        @plugin(requires=["events"])
        async def outer(ctx: Context) -> AsyncIterator[None]:
            ctx.events.subscribe(Tick, lambda event: heard.append("outer"))
            yield
            ctx.events.publish(Tick())

        @plugin(requires=["events"])
        def inner(ctx: Context) -> None:
            ctx.events.subscribe(Tick, lambda event: heard.append("inner"))

        async with rig.host(plugins=[outer, inner]):
            pass
        same(heard, ["outer"], "who heard an event once the inner plugin had stopped")
