"""The contract of the `signals` service."""

import asyncio
import random
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from typing import Any

import pytest

from par_host import Host, SignalService
from par_host.testing.agents.rig import promises, same
from par_host.testing.contract import Contract, service_of
from par_host.testing.storage.harness import refused

AVAILABLE = "The promise of `available` (it is true where messages reach the other hosts)"
DELIVERED = "The promise of delivery (while all is well, each subscriber gets each message, whole, once and in order)"
APART = "The promise of topics (any text is a topic, and no other topic's messages arrive on it)"
BLOCK = "The promise of the block (a subscription begins when it is entered, and its end ends no other)"
UNHELD = "The promise of `publish` (it never blocks or raises, whatever its subscribers do)"
STOPPED = "The promise of shutdown (what a host published before it stopped is sent, and the others go on)"

_END = b"end"


class Hosts:
    """Starts hosts on one store. Where the store is not durable, there is only ever one."""

    def __init__(self, services: Mapping[str, Any], patience: float) -> None:
        self._services, self._patience = services, patience
        self._only: SignalService | None = None
        self.stack = AsyncExitStack()

    async def signals(self, stack: AsyncExitStack | None = None) -> SignalService:
        """Those of a new host, which stops with `stack`."""
        if self._only:
            return self._only
        host = await (stack or self.stack).enter_async_context(Host.from_dict({"services": dict(self._services)}))
        if service_of(host, "session_storage").location is None:
            self._only = host.signals
        return host.signals

    async def subscribed(self, signals: SignalService, topic: str) -> AsyncIterator[bytes]:
        return await self.stack.enter_async_context(signals.subscribe(topic))

    async def expect(self, messages: AsyncIterator[bytes], expected: list[bytes], what: str) -> None:
        """The subscriber gets these, and then the message `_END`."""
        found: list[bytes] = []
        try:
            async with asyncio.timeout(self._patience):
                while (message := await anext(messages)) != _END:
                    found.append(message)
        except (TimeoutError, StopAsyncIteration):
            raise AssertionError(f"{what}: nothing came after {len(found)} of {len(expected) + 1} messages") from None
        same([(len(each), each[:20]) for each in found], [(len(each), each[:20]) for each in expected], what)
        assert found == expected and all(type(each) is bytes for each in found), f"{what}: a message was changed"


def _publish(signals: SignalService, topic: str, *messages: bytes) -> None:
    for message in (*messages, _END):
        signals.publish(topic, message)


class SignalsContract(Contract):
    """Subclass it and supply `mount`, the `[services.signals]` table, and `storage`, that of an empty store.

    For a store's own signals, `mount` is `{"use": "store"}`. A service may lose messages under strain, but not these.
    """

    patience: float = 20
    """Seconds after which a message that has not come is taken for lost."""

    @pytest.fixture
    def storage(self) -> Mapping[str, Any]:
        return {"use": "sqlite"}

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> Hosts:
        return Hosts({"signals": dict(mount), "session_storage": dict(storage)}, self.patience)

    @promises(AVAILABLE)
    async def test_it_is_available(self, rig: Hosts) -> None:
        same((await rig.signals()).available, True, "available")

    @promises(DELIVERED)
    async def test_every_subscriber_gets_every_message_in_order(self, rig: Hosts) -> None:
        sender, other, third = [await rig.signals() for _ in range(3)]
        subscribers = [await rig.subscribed(signals, "t") for signals in (other, other, third, sender)]
        _publish(sender, "t", *(sent := [b"same", b"same", *(b"%d" % n for n in range(300))]))
        for messages, who in zip(
            subscribers, ["another host", "its second", "a third host", "the sender"], strict=True
        ):
            await rig.expect(messages, sent, f"what {who} got")

    @promises(DELIVERED)
    async def test_a_message_is_any_bytes_of_any_size(self, rig: Hosts) -> None:
        sender, other = await rig.signals(), await rig.signals()
        messages, draw = await rig.subscribed(other, "t"), random.Random(1).randbytes
        sent = [b"", bytes(range(256)), bytes(50_000), *map(draw, (5850, 7999, 8000, 65_536, 3_000_000))]
        _publish(sender, "t", *sent)
        await rig.expect(messages, sent, "the sizes and beginnings")

    @promises(DELIVERED)
    async def test_large_messages_of_two_senders_do_not_mix(self, rig: Hosts) -> None:
        first, second, other = [await rig.signals() for _ in range(3)]
        on_a, on_b = await rig.subscribed(other, "a"), await rig.subscribed(other, "b")
        _publish(first, "a", *(ones := [b"1" * 400_000] * 2))
        _publish(second, "b", *(twos := [b"2" * 400_000] * 2))
        await rig.expect(on_a, ones, "the first sender's")
        await rig.expect(on_b, twos, "the second sender's")

    @promises(APART)
    async def test_topics_are_kept_apart(self, rig: Hosts) -> None:
        sender, other = await rig.signals(), await rig.signals()
        topics = ["a", "A", "a/b", "..", "*", "", "é \"';\0\n\ud800", "x" * 600, "x" * 600 + "y"]
        subscribers = [await rig.subscribed(other, topic) for topic in topics]
        for number, topic in enumerate(topics):
            sender.publish(topic, b"%d" % number)
        for number, (topic, messages) in enumerate(zip(topics, subscribers, strict=True)):
            _publish(sender, topic)
            await rig.expect(messages, [b"%d" % number], f"on {topic[:20]!r}")

    @promises(BLOCK)
    async def test_a_subscription_begins_with_its_block(self, rig: Hosts) -> None:
        sender, other = await rig.signals(), await rig.signals()
        witness = await rig.subscribed(sender, "t")
        for number in range(10):
            _publish(sender, "t", b"before")
            await rig.expect(witness, [b"before"], "what the sender got")
            async with other.subscribe("through") as through:  # What is still on its way arrives before this.
                _publish(sender, "through")
                await rig.expect(through, [], "on a new topic")
            async with other.subscribe("t") as messages:
                _publish(sender, "t", sent := b"%d" % number)
                await rig.expect(messages, [sent], "what came in the block")
            await rig.expect(witness, [sent], "what the sender got")

    @promises(BLOCK)
    async def test_leaving_ends_no_other_subscription(self, rig: Hosts) -> None:
        sender, other = await rig.signals(), await rig.signals()
        stayed = await rig.subscribed(other, "t")
        for signals in sender, other:
            async with signals.subscribe("t"):
                pass
        await rig.subscribed(other, "another")
        _publish(sender, "t", b"after")
        await rig.expect(stayed, [b"after"], "what the one who stayed got")

    @promises(UNHELD)
    async def test_a_subscriber_that_never_reads_holds_up_nobody(self, rig: Hosts) -> None:
        sender, other = await rig.signals(), await rig.signals()
        sender.publish("nobody listens", b"")
        await rig.subscribed(other, "t")
        reader = await rig.subscribed(other, "t")
        for _ in range(3):
            _publish(sender, "t", *(sent := [bytes(1000)] * 500))
            await rig.expect(reader, sent, "what the reader got")

    @promises(STOPPED)
    async def test_a_stopping_host_sends_its_last_messages(self, rig: Hosts) -> None:
        other = await rig.signals()
        messages = await rig.subscribed(other, "t")
        async with AsyncExitStack() as stack:
            sender = await rig.signals(stack)
            _publish(sender, "t", last := bytes(500_000))
        await rig.expect(messages, [last], "a stopped host's messages")
        sender.publish("nobody listens", b"")
        _publish(other, "t", b"on")
        await rig.expect(messages, [b"on"], "what came afterwards")

    @promises(STOPPED)
    async def test_a_stopped_host_takes_no_subscription(self, rig: Hosts) -> None:
        async with AsyncExitStack() as stack:
            messages = await rig.subscribed(signals := await rig.signals(stack), "t")
            _publish(signals, "t")
            await rig.expect(messages, [], "while it ran")
        with refused(None, "A subscription that could get nothing must be refused."):
            await rig.subscribed(signals, "t")
