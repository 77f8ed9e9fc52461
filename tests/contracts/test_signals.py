import asyncio
from contextlib import asynccontextmanager

import pytest

from par_host import testing
from par_providers.signals import store
from support.broken_services import Wrapper, assert_all_fail, assert_rejected, broken
from support.postgres import pooled, postgres_dsn


class TestStores(testing.SignalsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "store"}

    @pytest.fixture(params=["memory", "sqlite", "jsonl", "deep", pytest.param("postgres", marks=pytest.mark.real)])
    def storage(self, request):
        if request.param == "deep":
            return {"use": "sqlite", "path": f"{'é' * 100}/sessions.db"}
        return {"use": request.param, **({"dsn": postgres_dsn()} if request.param == "postgres" else {})}


@pytest.mark.real
class TestBehindPgBouncer(TestStores):
    @pytest.fixture
    def storage(self):
        return {"use": "postgres", "dsn": pooled(postgres_dsn())}


class Hasty(testing.SignalsContract):
    patience = 0.2


class Brisk(testing.SignalsContract):
    patience = 1.5


class Fault(Wrapper):
    def bind(self, owner):
        return self


class Unavailable(Fault):
    available = False


class Doubles(Fault):
    def publish(self, topic, data):
        self.real.publish(topic, data)
        self.real.publish(topic, data)


class Truncates(Fault):
    def publish(self, topic, data):
        self.real.publish(topic, data[:7999])


class ShortensTopics(Fault):
    def publish(self, topic, data):
        self.real.publish(topic[:63], data)

    def subscribe(self, topic):
        return self.real.subscribe(topic[:63])


class StaysInItsHost(Fault):
    def publish(self, topic, data):
        self.real.publish(f"{id(self)}{topic}", data)

    def subscribe(self, topic):
        return self.real.subscribe(f"{id(self)}{topic}")


class SubscribesAtTheFirstRead(Fault):
    @asynccontextmanager
    async def subscribe(self, topic):
        async def messages():
            async with self.real.subscribe(topic) as real:
                async for message in real:
                    yield message

        yield messages()


class LeavesForAll(Fault):
    @asynccontextmanager
    async def subscribe(self, topic):
        async with self.real.subscribe(topic) as messages:
            yield messages
        self.publish = lambda topic, data: None


class RaisesWhenFull(Fault):
    count = 0

    def publish(self, topic, data):
        self.count += 1
        if self.count > 1000:
            raise asyncio.QueueFull
        self.real.publish(topic, data)


class ForgetsAtShutdown(Fault):
    def publish(self, topic, data):
        asyncio.get_running_loop().call_later(1, self.real.publish, topic, data)


class DoesNothing(Unavailable):
    def publish(self, topic, data):
        pass


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (Unavailable, "is_available", "`available`", "found False"),
        (Doubles, "in_order", "delivery", "what another host got"),
        (StaysInItsHost, "in_order", "delivery", "nothing came after 0"),
        (Truncates, "any_size", "delivery", "(7999,"),
        (ShortensTopics, "kept_apart", "topics", "on 'xxx"),
        (SubscribesAtTheFirstRead, "begins_with", "the block", "nothing came"),
        (LeavesForAll, "leaving", "the block", "who stayed"),
        (RaisesWhenFull, "never_reads", "`publish`", "QueueFull"),
        (ForgetsAtShutdown, "last_messages", "shutdown", "a stopped host's"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    # A fault by which nothing comes uses up the patience. Any other needs enough of it for the messages to come.
    suites = dict.fromkeys([StaysInItsHost, SubscribesAtTheFirstRead, LeavesForAll], Hasty) | {ForgetsAtShutdown: Brisk}
    assert_rejected(suites.get(fault, testing.SignalsContract), broken(store, fault), test, promise, detail)


@pytest.mark.release
def test_doing_nothing_fails_every_test():
    assert_all_fail(Hasty, broken(store, DoesNothing))
