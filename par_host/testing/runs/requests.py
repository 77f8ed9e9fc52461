"""What a caller asks of a run: to start, to wake, to end, to take input and to be shown."""

import asyncio
from collections import deque
from typing import Any

import pytest

from par_host import (
    ActiveRun,
    Context,
    Host,
    Image,
    ParError,
    RunFault,
    RunMessage,
    SessionEvent,
    SessionTip,
    TextDelta,
    ToolStarted,
    now_ms,
    plugin,
)
from par_host.testing.agents.rig import (
    CANCELLED,
    CHILDREN,
    OWNED,
    REGISTRY,
    Rig,
    ServiceContract,
    logged,
    promises,
    refused,
    same,
    settled,
    until,
)
from par_host.testing.runs.rig import SCOPE, Jobs, begin, complete, end, outcome, queue, rest, start
from par_host.testing.sessions.rig import ONE_WRITER, SCOPED, started

STARTS = "The promise of `start` (the kind's handler advances the session, and the caller gets what that gives)"
WAKES = "The promise of wakes (none is lost, whoever holds the run)"
SHOWN = "The promise of following (the log from the cursor on, with live events in their place, to the end)"
SENT = "The promise of `send` (a run takes a message once, or the sender is told that it has ended)"


class RequestTests(ServiceContract):
    @promises(STARTS)
    async def test_start_gives_what_the_handler_gives(self, rig: Rig) -> None:
        async def look(run: ActiveRun) -> object:
            return host.runs.current() is run, run.claimed, run.detached

        async with (jobs := Jobs(rig, look=look)).host() as host:
            same(await start(host, "j", args=(args := object())), args, "the result")
            same((await host.sessions.tip("j")).status, "completed", "the stored status")
            same(await start(host, "look"), (True, False, False), "current, claimed and detached")
            same(host.runs.current(), None, "the current run of the caller")
            same(await outcome(start(host, "absent", create=False)), "session_not_found", "without `create`")
            await host.sessions.close(await host.sessions.create("chat"))
            same(await outcome(start(host, "chat")), "invalid_input", "a session of another kind")
            same(jobs.advanced, ["j", "look"], "the jobs that ran")

    @promises(REGISTRY)
    async def test_a_kind_has_one_handler(self, rig: Rig) -> None:
        async with rig.host() as host:
            undo = host.runs.register("job", jobs := Jobs(rig))
            with refused("duplicate_run_kind", "a second handler"):
                host.runs.register("job", jobs)
            for handler, settings in list[Any]([(jobs, {"concurrency": 0}), (jobs, {"poll_interval": 0}), (7, {})]):
                with refused("invalid_input", f"{handler} with {settings}"):
                    host.runs.register("other", handler, **settings)
            await start(host, "j")
            undo()
            with refused("unknown_run_kind", "a kind that is undone"):
                await start(host, "k")

    @promises(OWNED)
    async def test_a_plugins_runs_end_before_the_plugin_stops(self, rig: Rig) -> None:
        jobs, held_at_stop = Jobs(rig), []

        @plugin(requires=["runs"])
        def owner(ctx: Context) -> None:
            ctx.runs.register("job", jobs, drain_timeout=0)
            ctx.on_stop(lambda: held_at_stop.append([*jobs.held]))

        async with rig.host(plugins=[owner]) as host:
            await jobs.holding(host, "j", detached=True)
        same(held_at_stop, [[]], "the jobs at work when their plugin stopped")

    @promises(ONE_WRITER)
    async def test_a_second_start_waits_for_the_first(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as one, jobs.host() as two:
            first = await jobs.holding(one, "j")
            same([await outcome(start(host, "j", wait=0)) for host in (one, two)], ["session_busy"] * 2, "no wait")
            second = start(two, "j", wait=float("inf"))
            await asyncio.wait([second], timeout=0.02)
            same(jobs.advanced, ["j"], "while the first has the lease")
            jobs.opened["j"].set()
            await asyncio.gather(first, second)
            same(jobs.advanced, ["j", "j"], "after it")

    @promises(SCOPED)
    async def test_another_scope_reaches_no_run(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as host:
            await jobs.holding(host, "j", scope="ana")
            for request in host.runs.cancel, host.runs.wake, host.runs.resume, host.runs.adopt:
                with refused("session_not_found", f"{request.__name__} from another scope"):
                    await request("j", scope="ben")
            same(jobs.held, ["j"], "the jobs at work")

    @promises(WAKES)
    async def test_a_wake_makes_a_run_due_and_never_later(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as host, jobs.host(worker=True):
            await queue(host, "j", None, status="waiting")
            hour = now_ms() + 3_600_000
            for at in hour, hour + 1000:
                same(await host.runs.wake("j", scope=SCOPE, at=at), True, "the wake")
            await rig.listings()
            same(((await host.sessions.tip("j")).wake_at, jobs.advanced), (hour, []), "its time, and what ran")
            for wrong in list[Any]([1.5e12, -1, 2**53]):
                with refused("invalid_input", f"a wake at {wrong}"):
                    await host.runs.wake("j", scope=SCOPE, at=wrong)
            await host.runs.wake("j", scope=SCOPE)
            same(await settled(host, "j"), "completed", "the woken job")
            same(await host.runs.wake("j", scope=SCOPE), False, "a wake after the end")

    @promises(WAKES)
    async def test_a_wake_of_a_held_run_takes_effect_when_it_lets_go(self, rig: Rig) -> None:
        async def look_then_rest(run: ActiveRun) -> None:
            await begin(run)
            await jobs.pause(run)
            jobs.scripts.pop(run.session.id)
            await rest(run)

        async with (jobs := Jobs(rig)).host() as one, jobs.host(worker=True) as two:
            for id, waker in ("here", one), ("elsewhere", two):
                task = await jobs.holding(one, id, look_then_rest)
                same(await waker.runs.wake(id, scope=SCOPE), True, "the wake")
                jobs.opened[id].set()
                await task
                await until(lambda: jobs.advanced.count(id) == 2)  # noqa: B023

    @promises(WAKES)
    async def test_many_wakes_of_a_held_run_cost_alike_and_the_earliest_counts(self, rig: Rig) -> None:
        async def pause_then_rest(run: ActiveRun) -> None:
            await jobs.pause(run)
            await rest(run)

        async with (jobs := Jobs(rig)).host(poll_interval=60) as host:
            await queue(host, "j", None, status="waiting")
            task, hour = await jobs.holding(host, "j", pause_then_rest), now_ms() + 3_600_000
            for at in range(hour, hour + 100):
                await host.runs.wake("j", scope=SCOPE, at=at)
            assert rig.store.records_read < 1000, f"100 wakes read {rig.store.records_read} records"
            for at in [*range(hour - 1, hour - 41, -1), hour]:
                await host.runs.wake("j", scope=SCOPE, at=at)
            jobs.opened["j"].set()
            await task
            same((await host.sessions.tip("j")).wake_at, hour - 40, "when it is due")

    @promises(WAKES)
    async def test_a_wake_is_kept_if_the_holder_found_nothing_to_do(self, rig: Rig) -> None:
        async def look(run: ActiveRun) -> None:
            jobs.scripts.pop("j")
            await jobs.pause(run)

        async with (jobs := Jobs(rig, j=look)).host(worker=True) as host:
            await queue(host, "j", status="waiting")
            await until(lambda: jobs.held)
            await host.runs.wake("j", scope=SCOPE)
            jobs.opened["j"].set()
            await until(lambda: not jobs.held)
            await rig.listings()
            same(await settled(host, "j"), "completed", "the job")

    @promises(WAKES)
    async def test_a_wake_of_a_child_goes_to_its_outermost_owner(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host(worker=True) as host:
            parent = None
            for id in "top", "middle", "leaf":
                await queue(host, id, None, status="waiting", parent=parent)
                parent = (await host.sessions.tip(id)).header
            await host.runs.wake("leaf", scope=SCOPE)
            await until(lambda: jobs.advanced)
            await rig.listings()
            same(jobs.advanced, ["top"], "what ran")

    @promises(CANCELLED)
    async def test_cancel_ends_a_run_in_any_state(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as one, jobs.host() as two:
            tasks = [await jobs.holding(one, "here"), await jobs.holding(two, "elsewhere")]
            await queue(one, "queued", 3600)
            await queue(one, "waiting", None, status="waiting")
            await queue(one, "cut-off", status="running")
            for id in (ids := ["here", "elsewhere", "queued", "waiting", "cut-off"]):
                same([await one.runs.cancel(id, scope=SCOPE) for _ in range(2)], [True, False], f"two cancels of {id}")
                tip = await two.sessions.tip(id)
                same((tip.status, tip.wake_at), ("cancelled", None), f"the stored state of {id}")
            same([await outcome(task) for task in tasks], ["cancelled"] * 2, "what the callers got")
            same(jobs.abandoned, [(id, "cancelled") for id in ids], "what was abandoned")
            same([tip.header.id for tip in await one.sessions.due()], [], "what is left due")

    @promises(CANCELLED)
    async def test_cancel_ends_a_run_that_has_logged_nothing(self, rig: Rig) -> None:
        async def prepare(run: ActiveRun) -> None:
            await jobs.pause(run)
            await complete(run)

        async with (jobs := Jobs(rig)).host() as one, jobs.host() as two:
            for id, host in ("here", one), ("elsewhere", two):
                await start(one, id)
                task = await jobs.holding(one, id, prepare)
                same(await host.runs.cancel(id, scope=SCOPE), True, f"the cancel from {id}")
                same(await outcome(task), "cancelled", "what the caller got")

    @promises(CANCELLED)
    async def test_a_cancel_that_comes_after_the_end_is_logged_says_so(self, rig: Rig) -> None:
        async def tidy_up(run: ActiveRun) -> None:
            await begin(run)
            end(run)
            await jobs.pause(run)

        async with (jobs := Jobs(rig)).host() as host:
            task = await jobs.holding(host, "j", tidy_up)
            cancelling = await started(host.runs.cancel("j", scope=SCOPE))
            jobs.opened["j"].set()
            await outcome(task)
            same((await cancelling, await settled(host, "j")), (False, "completed"), "the cancel and the job")

    @promises(CANCELLED)
    async def test_a_cancel_that_nobody_awaits_is_met_after_its_holder_died(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as asker:
            await queue(asker, "j", status="running")
            async with jobs.host() as holder:
                await holder.sessions.open("j")
                cancelling = asyncio.create_task(asker.runs.cancel("j", scope=SCOPE))
                while len(await holder.sessions.due()) < 2:
                    assert not cancelling.done(), f"the cancel gave {cancelling.result()} while the run was held"
                    await asyncio.sleep(0.002)
                cancelling.cancel()
                await asyncio.wait([cancelling])
                await rig.store.crash()
        async with jobs.host(worker=True) as worker:
            same((await settled(worker, "j"), jobs.advanced), ("cancelled", []), "the job, and what ran")

    @promises(CHILDREN)
    async def test_cancel_ends_the_children(self, rig: Rig) -> None:
        async def parent(run: ActiveRun) -> None:
            await begin(run)
            id, header = run.session.id, run.session.header
            jobs.scripts[f"{id}-waits"] = rest
            await start(one, f"{id}-waits", parent=header)
            await jobs.holding(one, f"{id}-detached", parent=header, detached=True)
            await jobs.holding(one, f"{id}-unlogged", jobs.pause, parent=header, detached=True)
            if id == "held":
                await (await jobs.holding(one, "held-awaited", parent=header))
            await rest(run)

        async with (jobs := Jobs(rig, held=parent, free=parent)).host() as one, jobs.host() as two:
            start(one, "held")
            await until(lambda: "held-awaited" in jobs.held)
            await start(one, "free")
            same(await two.runs.cancel("held", scope=SCOPE), True, "the cancel of a held parent")
            same(await one.runs.cancel("free", scope=SCOPE), True, "the cancel of a waiting parent")
            same(jobs.held, [], "the children at work")
            for id in "held-waits", "held-detached", "held-awaited", "free-waits", "free-detached":
                same((await two.sessions.tip(id)).status, "cancelled", id)

    @promises(SENT)
    async def test_send_reaches_a_run_that_takes_input(self, rig: Rig) -> None:
        async def listen(run: ActiveRun) -> object:
            run.messages = deque()
            await jobs.hold(run)
            return [message.input for message in run.messages]

        async with (jobs := Jobs(rig)).host() as host:
            task, message = await jobs.holding(host, "j", listen), RunMessage("steer", ["left"])
            await jobs.holding(host, "deaf")
            for each in message, message, RunMessage("follow_up", ["right"]):
                await host.runs.send("j", each, scope=SCOPE)
            with refused("run_ended", "input for a run that takes none"):
                await host.runs.send("deaf", message, scope=SCOPE)
            jobs.opened["j"].set()
            same(await task, [["left"], ["right"]], "what the run took")

    @promises(SENT)
    async def test_send_reaches_another_host_and_only_the_turn_that_it_names(self, rig: Rig) -> None:
        async def listen(run: ActiveRun) -> object:
            run.messages = deque()
            run.session.append("turn/start", {"agent": "a"})
            await jobs.hold(run)
            return [(it.id, it.kind, [*it.input], it.request) for it in run.messages]

        parts: list[Any] = ["é" * 20_000, Image("https://example.com/a.png")]
        message = RunMessage("follow_up", parts, request={"request_id": "r"})
        async with (jobs := Jobs(rig)).host() as there, jobs.host() as here:
            task, _ = await jobs.holding(there, "j", listen), await jobs.holding(there, "deaf")
            await queue(here, "rests", None)
            for host in (here, there) if here.signals.available else (there,):
                await host.runs.send("j", message, scope=SCOPE, turn=0)
                for id, turn in ("j", 7), ("deaf", None), ("rests", None):
                    with refused("run_ended", f"input for {id!r}, turn {turn}"):
                        await host.runs.send(id, RunMessage("steer", ["no"]), scope=SCOPE, turn=turn)
            jobs.opened["j"].set()
            same(await task, [(message.id, "follow_up", parts, {"request_id": "r"})], "what the run took")

    @promises(SHOWN)
    async def test_live_events_reach_a_late_follower_and_another_host(self, rig: Rig) -> None:
        events: list[Any] = [TextDelta("a"), ToolStarted(call_id="c", name="t", arguments={"n": [1]}), TextDelta("b")]

        async def talk(run: ActiveRun) -> None:
            await begin(run)
            run.emit(events[0])
            await jobs.pause(run)
            await until(lambda: run.watched)
            run.emit(events[1])
            run.session.append("job/note", {})
            run.emit(events[2])
            await until(lambda: events[2] in shown)
            end(run)

        async with (jobs := Jobs(rig)).host() as one, jobs.host() as two:
            for id, host in [("here", one), ("there", two)][: 1 + two.signals.available]:
                shown, task = list[Any](), await jobs.holding(one, id, talk)
                async for event in host.runs.follow(id, scope=SCOPE):
                    shown.append(event.type if isinstance(event, SessionEvent) else event)
                    if event == events[0]:
                        jobs.opened[id].set()
                same(shown, ["job/begun", *events[:2], "job/note", events[2], "job/ended"], f"what was shown {id}")
                await task

    @promises(SHOWN)
    async def test_follow_shows_a_run_to_its_end(self, rig: Rig) -> None:
        async def talk(run: ActiveRun) -> None:
            await begin(run)
            await jobs.pause(run)
            run.emit(TextDelta("Hello"))
            end(run)

        async def follow(host: Host, shown: list[str], cursor: int = 0) -> None:
            async for event in host.runs.follow("j", scope=SCOPE, cursor=cursor):
                shown.append(event.type if isinstance(event, SessionEvent) else getattr(event, "text", ""))

        async with (jobs := Jobs(rig)).host() as one, jobs.host() as two:
            await jobs.holding(one, "j", talk)
            here, elsewhere, late = list[str](), list[str](), list[str]()
            following = asyncio.gather(follow(one, here), follow(two, elsewhere))
            await until(lambda: here and elsewhere, following)
            await asyncio.sleep(0.05)  # The other host's subscription may take a moment.
            jobs.opened["j"].set()
            await following
            await follow(two, late, 1)
        same(here, ["job/begun", "Hello", "job/ended"], "what its own host saw")
        same([each for each in elsewhere if each != "Hello"], ["job/begun", "job/ended"], "what another host saw")
        same(late, ["job/ended"], "from a cursor, after the end")

    @promises("The promise of `check` (it names what keeps each unfinished run from going on, and only reads)")
    async def test_check_names_what_cannot_go_on(self, rig: Rig) -> None:
        class Checked(Jobs):
            async def check(self, tip: SessionTip) -> list[ParError]:
                error = ParError("Gone.", code="gone", remedy="Add it.", details={"warning": tip.header.id == "soft"})
                return [] if tip.header.id in ("sound", "outer") else [error]

        async with (jobs := Checked(rig)).host() as host, rig.host() as bare:
            if not hasattr(host.runs, "check"):
                return
            for id in "soft", "sound", "outer":
                await queue(host, id, None, status="waiting")
            for status in "completed", "failed", "cancelled", "interrupted":
                await queue(host, status, None, status=status)
            await queue(host, "inner", None, status="waiting", parent=(await host.sessions.tip("outer")).header)
            await queue(host, "later", 600, scope="ana")
            async with host.sessions.exclusive("soft"):
                found = [(it.id, it.status, it.code, it.warning) for it in await host.runs.check()]
            waiting = [(id, "waiting", "gone", id == "soft") for id in ("inner", "outer", "soft")]
            same(found, [("later", "queued", "gone", False), *waiting], "the faults")
            fault = RunFault("later", "ana", "job", "queued", "gone", "Gone.", "Add it.")
            same(list(await host.runs.check(scope="ana")), [fault], "the faults of one scope")
            same({it.id for it in await bare.runs.check()}, {"later", "outer", "soft", "sound"}, "unserved")
            await queue(host, "sound", None, scope="ben")
            await queue(host, "child", None, parent=(await host.sessions.tip("sound", scope="ben")).header)
            same([it.id for it in await host.runs.check(scope="ben")], ["child", "sound"], "a child and its owner")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Checked, "check", lambda self, tip: 1 / 0)
                same([it.id for it in await host.runs.check(scope="ana")], ["later"], "those whose check raised")
            same((jobs.advanced, jobs.abandoned), ([], []), "what the check set off")

    @promises("The promise of `append` (the events are logged once and in order, whoever holds the run)")
    async def test_append_reaches_a_run_in_any_host(self, rig: Rig) -> None:
        async with (jobs := Jobs(rig)).host() as there, jobs.host() as here:
            await queue(here, "rests", None)
            held = [await jobs.holding(host, id) for host, id in ((here, "here"), (there, "there"))]
            for id in "rests", "here", "there":
                for numbers in (1, 2), (3,):
                    await here.runs.append(id, [("job/note", {"n": n}) for n in numbers], scope=SCOPE)
                notes = [event.data["n"] for event in await there.sessions.read(id) if event.type == "job/note"]
                same(notes, [1, 2, 3], f"the notes in {id!r}")
                jobs.opened[id].set()
            await asyncio.gather(*held)
            same([len(await logged(here, id, "job/note")) for id in ("here", "there")], [3, 3], "the notes in the end")
            same((await here.sessions.tip("rests")).status, "queued", "the status of the run that rests")
