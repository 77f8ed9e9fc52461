"""Runs between hosts whose signals arrive, are doubled or are lost."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain, repeat
from typing import Any

from par_host import ActiveRun, File, RunMessage, StepStarted, TextDelta, plugin
from par_host.testing.agents.rig import Rig, ServiceContract, promises, same, until
from par_host.testing.runs.rig import SCOPE, Jobs, begin, end, outcome, queue


class Wire:
    """Signals that come as often as `copies` says in turn. The last stays, since a cycle could lose every resend."""

    available = True

    def __init__(self, *copies: int) -> None:
        self.copies, self.queues = chain(copies * 8, repeat(copies[-1])), dict[asyncio.Queue[bytes], str]()
        self.mount = {"use": plugin(provides="signals")(lambda ctx: self)}

    def publish(self, topic: str, data: bytes) -> None:
        for inbox in [inbox for inbox, its in self.queues.items() if its == topic] * next(self.copies):
            inbox.put_nowait(data)

    @asynccontextmanager
    async def subscribe(self, topic: str) -> AsyncIterator[AsyncIterator[bytes]]:
        async def messages() -> AsyncIterator[bytes]:
            while True:
                yield await inbox.get()

        self.queues[inbox := asyncio.Queue[bytes]()] = topic
        yield messages()


async def watch(events: AsyncIterator[Any], shown: list[str]) -> None:
    async for event in events:
        shown.append(getattr(event, "text", event.type))


class SignalTests(ServiceContract):
    @promises("The promise of signals (with them nothing waits for a listing, and their loss changes no result)")
    async def test_signals_make_it_sooner_and_change_no_result(self, rig: Rig) -> None:
        async def talk(run: ActiveRun) -> object:
            run.messages = deque()
            await begin(run)
            for event in TextDelta("old"), StepStarted(2), TextDelta("a"):
                run.emit(event)
            await jobs.pause(run)
            for word in words[1:]:
                run.emit(TextDelta(word))
                await asyncio.sleep(0.025)
            end(run)
            return [await part.read() for it in run.messages for part in it.input if isinstance(part, File)]

        words, message = [*"abcde"], RunMessage("steer", [File.from_bytes(b"Sleet.", "text/plain", name="a.txt")])
        for id, copies, interval in ("sure", [2], 600), ("lossy", [1, 1, 0, 2], 0.02), ("deaf", [0], 0.01):
            services = {name: {"poll_interval": interval} for name in ("agents", "workflows", "tasks")}
            given: Any = {"services": {**services, "signals": Wire(*copies).mount}, "poll_interval": interval}
            async with (jobs := Jobs(rig)).host(**given) as there, jobs.host(**given) as here:
                task, shown, late = await jobs.holding(there, id, talk), list[str](), list[str]()
                following = [asyncio.create_task(watch(here.runs.follow(id, scope=SCOPE), shown))]
                if id != "deaf":
                    await here.runs.send(id, message, scope=SCOPE)
                await until(lambda: "a" in shown if id == "sure" else shown)  # noqa: B023
                following.append(asyncio.create_task(watch(here.runs.follow(id, scope=SCOPE), late)))
                await until(lambda: late)  # noqa: B023
                jobs.opened[id].set()
                same((await asyncio.gather(task, *following))[0], [b"Sleet."] * (id != "deaf"), f"{id}: what it took")
                for each in shown, late:
                    said = [it for it in each if it in words]
                    same(said, words if id == "sure" else words[: len(said)], f"{id}: the deltas")
                    same([it for it in each if "/" in it], ["job/begun", "job/ended"], f"{id}: the log")
                held = await jobs.holding(there, f"{id} held")
                await queue(there, f"{id} queued", 3600)
                for name in f"{id} held", f"{id} queued":
                    watching = asyncio.create_task(watch(here.runs.follow(name, scope=SCOPE), seen := list[str]()))
                    await until(lambda: seen)
                    await asyncio.sleep(0.02)
                    same(await (here if "held" in name else there).runs.cancel(name, scope=SCOPE), True, name)
                    await watching
                same(await outcome(held), "cancelled", f"{id}: the run")
