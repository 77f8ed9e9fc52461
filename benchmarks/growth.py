"""Does each service's work cost the same at ten times its size? A unit that costs over 1.5 times as much is marked.

Each measure has a fresh host on SQLite, in a temporary folder; TMPDIR chooses the disk. CPU is that of all threads.
A measure fills its host, and gives for each of its operations the units of work and the work itself. The shortest take
only milliseconds, so on a busy machine check a mark with --times.
"""

import argparse
import asyncio
import contextlib
import gc
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, ClassVar

from par_host import (
    ActiveRun,
    Event,
    Host,
    ListSessions,
    ModelRequest,
    ModelResponse,
    Schedule,
    ScheduleService,
    SearchSessions,
    SumSessions,
    Task,
    Workflow,
    WorkflowStep,
)
from par_host.testing import Recording, ScriptedModel, rerun

FACTOR, NOISE, LOOKS = 10, 1.5, 20
COMPOSITION = """
[providers.mock]
[plugins.schedules]
[agents.chat]
model = "mock/m"
tools = ["noop"]
[agents.payer]
model = "mock/m"
tools = ["pay"]
"""
Operations = AsyncIterator[tuple[str, int, Awaitable[object]]]
MEASURES: dict[str, tuple[Callable[[Host, int], Operations], int]] = {}


class Model:
    """It calls its tool, and then answers."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        called = request.messages[-1].role == "tool"
        return await ScriptedModel("Done." if called else ScriptedModel.call(request.tools[0].name)).complete(request)


async def noop(value: int = 0) -> int:
    return value


def usual(size: int) -> Callable[[Any], None]:
    return lambda measure: MEASURES.update({measure.__name__: (measure, size)})


async def each(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    for number in range(count):
        await work(number)


async def at_once(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    await asyncio.gather(*map(work, range(count)))


def looks(name: str, look: Callable[[int], Awaitable[object]]) -> tuple[str, int, Awaitable[object]]:
    """Work whose cost should not depend on the size at all."""
    return name, LOOKS, each(LOOKS, look)


async def say(host: Host, id: str, count: int = 1) -> None:
    async with host.sessions.exclusive(id, create=True) as session:
        for number in range(count):
            session.append("user/message", {"content": f"Where is order {number} of {id}?"}, "append")


@usual(100)
async def sessions(host: Host, size: int) -> Operations:
    yield "create", size, each(size, lambda n: say(host, f"s{n}"))
    yield "append to one", 10 * size, say(host, "long", 10 * size)
    yield "read one", 10 * size, host.sessions.read("long")
    yield "fork one", 10 * size, host.sessions.fork("long")
    yield "delete", size // 5, each(size // 5, lambda n: host.sessions.delete(f"s{n}"))


@usual(100)
async def queries(host: Host, size: int) -> Operations:
    query = host.session_query.query
    await at_once(size, lambda n: say(host, f"s{n}", 4))
    yield "index", size, query(ListSessions())
    yield looks("a page", lambda _: query(ListSessions()))
    yield looks("a page by status", lambda _: query(ListSessions(status="waiting")))
    yield looks("a rare word", lambda n: query(SearchSessions(f"s{n}")))
    yield looks("a common word", lambda _: query(SearchSessions("order", limit=10)))
    yield "sum", size, query(SumSessions())
    for number in range(size // 2):
        await host.sessions.open(f"s{number}")
    await query(ListSessions())
    yield looks("a page beside open sessions", lambda _: query(ListSessions(limit=10)))


@usual(100)
async def conversations(host: Host, size: int) -> Operations:
    chats, pair = host.conversations, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    yield "create", size // 5, each(size // 5, lambda n: chats.create(f"s{n}", messages=pair))
    yield "import", 2 * size, chats.create("long", messages=pair * size)
    yield "first read", 2 * size, chats.messages("long")
    yield looks("list", lambda _: chats.list(limit=10))
    yield looks("last messages", lambda _: chats.messages("long", limit=20, backward=True))
    yield looks("update", lambda n: chats.update("long", title=f"Title {n}"))
    last = (await chats.messages("long", limit=2 * LOOKS, backward=True)).items[::-1]
    yield looks("rewind", lambda n: chats.rewind("long", last[2 * n + 1].id))


@usual(50)
async def state(host: Host, size: int) -> Operations:
    yield "new keys", size, each(size, lambda n: host.state.update(f"k{n}", lambda _: n, scope="a"))
    yield "update one", size, each(size, lambda n: host.state.update("k0", lambda _: n, scope="a"))
    yield "get", size, each(size, lambda _: host.state.get("k0", scope="a"))


@usual(20)
async def approvals(host: Host, size: int) -> Operations:
    yield "ask", size, each(size, lambda n: host.agents.invoke("payer", "Pay.", session_id=f"s{n}"))
    yield "list", size, host.approvals.list()
    yield "list one session's", 5, each(5, lambda n: host.approvals.list(session_id=f"s{n}"))
    ids = [approval.id for approval in await host.approvals.list()]
    yield "decide", size, each(size, lambda n: host.approvals.decide(ids[n], approve=True, by="benchmark"))


@usual(100)
async def memory(host: Host, size: int) -> Operations:
    yield "add", size, each(size, lambda n: host.memory.upsert(f"m{n}", f"Customer c{n} likes tea."))
    yield looks("search", lambda n: host.memory.search(f"c{n}"))
    yield looks("list", lambda _: host.memory.list())
    yield looks("delete", lambda n: host.memory.delete(f"m{n}"))


@usual(50)
async def tools(host: Host, size: int) -> Operations:
    async def register(number: int) -> None:
        host.tools.register(noop, name=f"tool{number}")

    yield "register", size, each(size, register)
    yield "call", size, each(size, lambda n: host.tools.call(f"tool{n}", {}))
    yield "call at once", size, at_once(size, lambda _: host.tools.call("noop", {}))


@usual(50)
async def agents(host: Host, size: int) -> Operations:
    yield "turns in one session", size, each(size, lambda _: host.agents.invoke("chat", "Hi", session_id="long"))
    yield "turns at once", size, at_once(size, lambda _: host.agents.invoke("chat", "Hi"))


@usual(30)
async def workflows(host: Host, size: int) -> Operations:
    step = WorkflowStep(tool="noop")
    mapped = Workflow(name="map", steps=[WorkflowStep(map="{{items}}", each=[step])])
    yield "steps in turn", size, host.workflows.run(Workflow(name="long", steps=[step] * size))
    yield "items in a map", size, host.workflows.run(mapped, {"items": [*range(size)]})
    yield "runs at once", size, at_once(size, lambda _: host.workflows.run(Workflow(name="one", steps=[step])))


@usual(25)
async def tasks(host: Host, size: int) -> Operations:
    async def backlog() -> None:
        await at_once(size, lambda n: host.tasks.submit(Task(tool="noop"), id=f"t{n}"))
        await each(size, lambda n: host.tasks.wait(f"t{n}"))

    yield "a backlog", size, backlog()
    await host.tasks.list()
    yield looks("a page", lambda _: host.tasks.list(limit=5))


class Job:
    """It rests until it is cancelled."""

    async def advance(self, run: ActiveRun) -> None:
        run.session.append("job/start", {}, status="running", wake_at=run.wake_at)
        await run.begin()
        run.session.append("job/wait", {}, status="waiting")

    async def abandon(self, run: ActiveRun, reason: object) -> None:
        run.session.append("job/end", {}, status="cancelled")


@usual(50)
async def runs(host: Host, size: int) -> Operations:
    host.runs.register("job", Job())
    yield "start at once", size, at_once(size, lambda n: host.runs.start("job", f"j{n}", scope="a"))
    yield "cancel at once", size, at_once(size, lambda n: host.runs.cancel(f"j{n}", scope="a"))


class Ping(Event):
    type: ClassVar[str] = "benchmark/ping"


@usual(200)
async def events(host: Host, size: int) -> Operations:
    async def deliver(count: int, session_id: Callable[[int], str]) -> None:
        for number in range(count):
            host.events.publish(Ping(session_id=session_id(number)))
        while len(heard) < count:
            await asyncio.sleep(0)
        heard.clear()

    heard: list[Event] = []
    host.events.subscribe(Ping, heard.append, session_id="first")
    yield "to one subscriber", 4 * size, deliver(4 * size, lambda _: "first")
    for number in range(size):
        host.events.subscribe(Ping, heard.append, session_id=f"s{number}")
    yield "to each session's subscriber", size, deliver(size, lambda n: f"s{n}")


@usual(20)
async def schedules(host: Host, size: int) -> Operations:
    jobs, job = host.get(ScheduleService), Schedule(cron="0 0 29 2 *", agent="chat", input="Hi")
    yield "set", size, each(size, lambda n: jobs.set(f"job{n}", job))
    yield "list", size, jobs.list()
    yield "remove", size, each(size, lambda n: jobs.remove(f"job{n}"))


@usual(40)
async def replay(host: Host, size: int) -> Operations:
    async def again() -> None:
        report = await rerun(await Recording.stored(host.sessions, "s", "default"), [Path("compose.toml")], {})
        assert report.matched == 2 * size, report

    await each(size, lambda _: host.agents.invoke("chat", "Hi", session_id="s"))
    yield "turns", size, again()


async def costs(measure: Callable[[Host, int], Operations], size: int) -> dict[str, float]:
    """Milliseconds of CPU for a unit of each operation."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("compose.toml").write_text(COMPOSITION)
        async with Host.from_file(instances={"providers.mock": Model()}) as host:
            host.tools.register(noop)
            host.tools.register(noop, name="pay", approval=True)
            await say(host, "first")  # The store is made on first use.
            async for name, units, work in measure(host, size):
                gc.collect()
                gc.freeze()  # Or a full collection of what earlier work left would fall to one size by chance.
                began = time.process_time()
                await work
                found[name] = (time.process_time() - began) / units * 1000
    gc.unfreeze()
    return found


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("services", nargs="*", help=f"by default all: {', '.join(MEASURES)}")
    parser.add_argument("--times", type=int, default=1, help="multiply every size by this")
    arguments = parser.parse_args()
    if arguments.times < 1 or not MEASURES.keys() >= {*arguments.services}:
        parser.error("--times must be 1 or more, and each service one that --help lists")
    print(f"{'ms of CPU for a unit':<44} {'size':>5} {'usual':>8} {f'x{FACTOR}':>8} {'ratio':>6}")
    for service in arguments.services or MEASURES:
        measure, size = MEASURES[service]
        await costs(measure, LOOKS)  # It loads what is lazy.
        size *= arguments.times
        small, large = await costs(measure, size), await costs(measure, FACTOR * size)
        for name, cost in small.items():
            ratio = large[name] / cost
            row = f"{f'{service}: {name}':<44} {size:>5} {cost:>8.3f} {large[name]:>8.3f} {ratio:>6.2f}"
            print(row + "  GROWS" * (ratio > NOISE), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
