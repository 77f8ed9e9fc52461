import asyncio
import sys
import time
from contextlib import suppress
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path

import pytest

from par_host import (
    Agent,
    ApprovalPolicy,
    Event,
    Host,
    Message,
    ModelResponse,
    ParError,
    RunContext,
    Task,
    ToolContext,
    TurnEnded,
    Usage,
    Workflow,
    deprecated,
    plugin,
)
from par_host.testing import ScriptedModel
from support.bare import bare


class Tick(Event):
    n: int = 0


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.001)


def fail(event):
    raise OSError("down")


def letters(host):
    return [(letter.event.n, letter.reason, letter.attempts) for letter in host.events.dead_letters()]


def bus(*plugins, **config):
    return bare(*plugins, keep=["events"], services={"events": config})


@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError])
async def test_a_failing_subscriber_is_logged_and_goes_on(error, caplog):
    got = []

    def handler(event):
        got.append(event.n)
        raise error

    async with bus(max_attempts=1) as host:
        host.events.subscribe(Tick, handler)
        host.events.publish(Tick(n=1))
        host.events.publish(Tick(n=2))
    assert got == [1, 2]
    assert caplog.text.count("failed on event") == 2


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
        assert letters(host) == [(n, "overflow", 0) for n in range(3)]
    assert got == [3, 4]
    assert caplog.text.count("loses its oldest") == 1


@pytest.mark.parametrize(
    ("config", "waits"),
    [
        ({"max_attempts": 3, "initial_delay": 0.02}, [0.02, 0.04]),
        ({"max_attempts": 2, "initial_delay": 600, "max_delay": 0.02}, [0.02]),
    ],
)
async def test_redelivery_backs_off_and_ends_in_a_dead_letter(config, waits):
    times = []
    async with bus(**config) as host:
        host.events.subscribe(Tick, lambda event: fail(times.append(time.monotonic())))
        host.events.publish(Tick())
        await until(host.events.dead_letters)
        assert letters(host) == [(0, "failed", config["max_attempts"])]
        assert "OSError: down" in host.events.dead_letters()[0].error
    assert all(b - a > 0.9 * wait for (a, b), wait in zip(pairwise(times), waits, strict=True))


async def test_a_delivery_times_out():
    async with bus(delivery_timeout=0.005, initial_delay=0) as host:
        host.events.subscribe(Tick, lambda event: asyncio.Event().wait())
        host.events.publish(Tick())
        await until(host.events.dead_letters)
        assert letters(host) == [(0, "timeout", 3)]


async def test_only_the_newest_dead_letters_are_kept_and_a_leaver_gets_no_replay():
    async with bus(queue_size=1, dead_letters=2) as host:
        async with host.events.listen(Tick) as ticks:
            for n in range(5):
                host.events.publish(Tick(n=n))
            assert (await anext(ticks)).n == 4
        with pytest.raises(ParError, match="has left"):
            host.events.replay(host.events.dead_letters()[0].id)
        assert letters(host) == [(2, "overflow", 0), (3, "overflow", 0)]
        assert host.events.dropped == {"overflow": 4}


async def test_shutdown_waits_out_no_backoff():
    tried = []
    async with asyncio.timeout(5), bus(initial_delay=30, drain_timeout=30) as host:
        host.events.subscribe(Tick, lambda event: fail(tried.append(event)))
        host.events.publish(Tick())
        await until(lambda: tried)
    assert len(tried) == 2


async def test_shutdown_outlasts_neither_a_deaf_handler_nor_an_endless_one():
    freed = asyncio.Event()

    async def deaf(event):
        while not freed.is_set():
            with suppress(asyncio.CancelledError):
                await freed.wait()

    try:
        async with asyncio.timeout(5), bus(drain_timeout=0.01) as host:
            events = host.events
            events.subscribe(Tick, deaf, n=0)
            events.subscribe(Tick, lambda event: events.publish(Tick(n=1)))
            events.publish(Tick())
    finally:
        freed.set()
    assert events.dropped == {"shutdown": 2}


async def test_a_subscriber_may_close_the_host():
    async with asyncio.timeout(5), bus(drain_timeout=30) as host:
        closed = asyncio.Event()

        async def close(event):
            await host.close()
            closed.set()

        host.events.subscribe(Tick, close)
        host.events.publish(Tick())
        await closed.wait()


def agent_host(*replies, **plugins):
    tree = {
        "services": {"session_storage": {"use": "memory"}},
        "agents": {"a": {"model": "mock/m"}},
        "plugins": {name: {"use": use} for name, use in plugins.items()},
    }
    return Host.from_dict(tree, instances={"providers.mock": ScriptedModel(*replies)})


async def test_a_subscriber_may_start_a_turn_on_the_session_that_it_heard_about():
    answers = asyncio.Queue()

    async def follow_up(event):
        result = await host.agents.invoke("a", "And?", session_id=event.session_id, request_id=event.id)
        answers.put_nowait(result.text)

    @plugin(requires=["events"])
    def follower(ctx):
        @ctx.hooks.add
        async def prepare_turn(turn):  # subscribed from inside the turn, which holds the session
            if "And?" not in turn.input:
                ctx.events.subscribe(TurnEnded, follow_up, run_id=turn.run.id)

    async with asyncio.timeout(5), agent_host("one", "two", follower=follower) as host:
        await host.agents.invoke("a", "Go", session_id="s")
        assert await answers.get() == "two"


async def test_a_turn_ends_as_completed_failed_or_cancelled():
    seen, never = [], asyncio.get_running_loop().create_future()
    async with agent_host("one", ParError("No.", code="nope"), lambda request: never) as host:
        host.events.subscribe(TurnEnded, seen.append, scope="ana", session_id="s")
        await host.agents.invoke("a", "Go", session_id="s", scope="ana")
        with pytest.raises(ParError):
            await host.agents.invoke("a", "Go", session_id="s", scope="ana")
        async with host.agents.stream("a", "Go", session_id="s", scope="ana") as run:
            await anext(aiter(run))
    assert [(e.status, e.code) for e in seen] == [("completed", None), ("failed", "nope"), ("cancelled", None)]
    assert len({e.id for e in seen}) == len({e.run_id for e in seen}) == 3
    assert abs(seen[0].time / 1000 - time.time()) < 60


# Every built-in event needs a scenario: a function that causes it through the public API.
# A feature that adds a type adds its scenario below, and its row to docs/observability.md.

SCENARIOS = {}


def emits(*types):
    return lambda scenario: SCENARIOS.setdefault(scenario, types) and scenario


@emits("turn/started", "model/requested", "model/responded", "model/truncated", "turn/ended")
async def a_cut_answer(watch):
    async with agent_host(ModelResponse(Message("assistant", ("Onc",)), "length", Usage(1, 1))) as host:
        await watch(host).agents.invoke("a", "Go")


@emits("model/failed")
async def a_failing_model(watch):
    async with agent_host(ParError("No.")) as host:
        with pytest.raises(ParError):
            await watch(host).agents.invoke("a", "Go")


@emits("model/failed", "model/fell_back", "model/responded")
async def a_fallback(watch):
    async with agent_host(ParError("Down.", category="external_failure"), "one", fallback="fallback") as host:
        await watch(host).agents.invoke("a", "Go", options={"retry": False, "fallback": {"models": ["mock/spare"]}})


@emits("tool/invoked", "tool/completed", "tool/failed")
async def tool_calls(watch):
    async def ping() -> str:
        """Answer."""
        return "pong"

    async with agent_host() as host:
        watch(host).tools.register(ping)
        await host.tools.call("ping")
        await host.tools.call("absent")


@emits("session/compacted")
async def a_compaction(watch):
    options = {"compaction": {"strategy": "sliding_window", "window": 1}}
    async with agent_host("one", "two", compaction="compaction") as host:
        await host.agents.invoke("a", "Go", session_id="s")
        await watch(host).agents.invoke("a", "Go", session_id="s", options=options)


@emits("tool/progressed")
async def a_tools_progress(watch):
    def work(tool: ToolContext) -> None:
        tool.progress("Half", 0.5)

    async with agent_host() as host:
        watch(host).tools.register(work)
        await host.tools.call("work")


@emits("approval/requested", "approval/escalated", "approval/decided")
async def an_approval(watch):
    async with agent_host() as host:
        watch(host).tools.register(lambda: None, name="pay", approval=True)
        [asked] = (await host.tools.call("pay", run=RunContext(await host.sessions.create()))).waiting_for
        await host.approvals.escalate(asked.id, to=["owner"], by="ana")
        await host.approvals.decide(asked.id, approve=True, by="bo", roles=["owner"])


@emits("approval/expired")
async def an_approval_that_nobody_decides(watch):
    async with agent_host() as host:
        watch(host).tools.register(lambda: None, name="pay", approval=ApprovalPolicy(expires_in=0.01))
        host.approvals.add_handler(lambda approval: asyncio.sleep(0.02))
        await host.tools.call("pay", run=RunContext(await host.sessions.create()))


@emits("agent/handed_off", "turn/continued", "agent/output_validated")
async def a_handoff_to_a_long_typed_answer(watch):
    cut = ModelResponse(Message("assistant", ("[1,",)), "length", Usage(1, 1))
    async with agent_host(ScriptedModel.call("transfer_to_c"), cut, "2]") as host:
        host.agents.register(Agent(name="b", model="mock/m", handoffs=["c"]))
        host.agents.register(Agent(name="c", model="mock/m", output_type=list[int], max_continuations=1))
        await watch(host).agents.invoke("b", "Go")


@emits("workflow/started", "workflow/step_started", "workflow/step_ended", "workflow/ended")
async def a_workflow(watch):
    async with agent_host("one") as host:
        await watch(host).workflows.run(Workflow(name="w", steps=[{"agent": "a", "prompt": "Go"}]))


@emits("bash/invoked", "bash/completed")
async def a_command(watch):
    async with agent_host(bash="bash") as host:
        await watch(host).tools.call("bash", {"argv": ["pwd"]})


@emits("skill/activated", "skill/deactivated")
async def a_skill(watch):
    tree = {"services": {"session_storage": {"use": "memory"}}, "plugins": {"skills": {"discover": False}}}
    async with Host.from_dict(tree) as host:
        await watch(host).get("skills").activate("translator", "s")
        await host.get("skills").deactivate("translator", "s")


@emits("memory/upserted")
async def an_upsert(watch):
    async with agent_host() as host:
        await watch(host).memory.upsert("trip", "Book a train", collection="plans")


@emits("task/changed", "task/changed", "task/changed")
async def a_cancelled_task(watch):
    async with agent_host() as host:
        await watch(host).tasks.submit(Task(agent="a", prompt="Go", delay=600), id="t")
        await host.tasks.cancel("t")


@emits("session/deleted")
async def a_deletion(watch):
    async with agent_host("one") as host:
        await host.agents.invoke("a", "Go", session_id="s")
        await watch(host).sessions.delete("s")


@emits("host/deprecated_used", "host/shutdown_initiated", "host/shutdown_completed")
async def a_hosts_life(watch):
    async with bus() as host:
        watch(host)
        with pytest.warns(DeprecationWarning):
            deprecated(since="1.1", removed_in="2.0", use="another")(lambda: None)()


@emits(
    "mcp/tool_invoked",
    "mcp/server_failed",
    "mcp/tool_completed",
    "mcp/server_started",
    "mcp/resource_read",
    "mcp/prompt_rendered",
    "mcp/server_stopped",
)
async def an_mcp_server(watch):
    script = Path(__file__).parent / "mcp_client" / "raw_server.py"
    servers = {"s": {"command": sys.executable, "args": ["-IS", str(script)]}}
    async with Host.from_dict({"plugins": {"mcp": {"servers": servers}}}) as host:
        await watch(host).tools.call("mcp__s__crash")
        await host.get("mcp").read_resource("s", "note://a")
        await host.get("mcp").render_prompt("s", "p")


@pytest.mark.parametrize(
    "scenario", [pytest.param(each, marks=[pytest.mark.real] if each is an_mcp_server else []) for each in SCENARIOS]
)
async def test_a_scenario_emits_its_events_in_order(scenario):
    seen = []
    await scenario(lambda host: host.events.subscribe(Event, seen.append) and host)
    assert tuple(event.type for event in seen if event.type in SCENARIOS[scenario]) == SCENARIOS[scenario]


def test_every_built_in_event_has_a_scenario():
    def below(kind):
        return [found for child in kind.__subclasses__() for found in (child, *below(child))]

    for entry in distribution("par-host").entry_points:  # a plugin's module may define events of its own
        if entry.group.startswith("par_host."):
            entry.load()
    ours = ("par_host.services.", "par_host.kernel.", "par_plugins.", "par_providers.")
    built_in = sorted(kind.type for kind in below(Event) if kind.__module__.startswith(ours))
    assert built_in == sorted({name for types in SCENARIOS.values() for name in types})


async def test_filtered_subscribers_hear_their_own_until_they_leave():
    async with Host.from_dict({}) as host:
        filters = [
            {},
            {"session_id": "a"},
            {"session_id": "a"},
            {"scope": "x", "session_id": "b"},
            {"session_id": None},
            {"n": 2},
        ]
        heard = [[] for _ in filters]
        leave = [host.events.subscribe(Tick, own.append, **where) for own, where in zip(heard, filters, strict=True)]
        leave[2]()
        leave[2]()
        for n, (scope, id) in enumerate([("x", "a"), ("x", "b"), ("y", "b"), ("x", None)]):
            host.events.publish(Tick(n=n, scope=scope, session_id=id))
        await until(lambda: heard[-1])
        assert [[tick.n for tick in own] for own in heard] == [[0, 1, 2, 3], [0], [], [1], [3], [2]]
        for undo in leave:
            assert host.events.wants(Tick)
            undo()
        assert not host.events.wants(Tick)
