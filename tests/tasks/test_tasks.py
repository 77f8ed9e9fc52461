import asyncio
import itertools

import pytest

from par_host import ALL_SCOPES, TASK_TRANSITIONS, Host, ParError, Task
from par_providers.storage.sqlite import SqliteStorage
from par_providers.tasks import dependencies
from par_providers.tasks.log import TaskLog
from support.agents import Gate, failing


def host_in(folder, *, worker=False, **config):
    services = {"session_storage": {"path": str(folder / "s.db")}, "tasks": {"poll_interval": 0.01, **config}}
    return Host.from_dict({"worker": worker, "services": services})


def noting(host, done):
    async def note(text: str = "") -> str:
        done.append(text)
        return text

    host.tools.register(note)


def note(text="", **keys):
    return Task(tool="note", args={"text": text}, **keys)


async def test_of_64_moves_the_18_of_the_table_are_logged():
    accepted = set()
    async with Host.from_dict({"services": {"session_storage": {"use": "memory"}}}) as host:
        for before, after in itertools.product(TASK_TRANSITIONS, repeat=2):
            async with host.sessions.exclusive(None, create=True, kind="task") as session:
                session.append("task/submitted", {"task": {"tool": "t"}, "start_at": 0, "dependencies": {}})
                session.append("task/transition", {"to": before})
                try:
                    (await TaskLog.held(session)).move(session, after, None)
                    accepted.add((before, (await TaskLog.held(session)).status))
                except ParError as error:
                    assert (error.code, session.seq) == ("illegal_transition", 2)
    ends = ["completed", "failed", "cancelled"]
    assert len(accepted) == 18
    assert accepted == {
        *itertools.product(["pending"], ["scheduled", "cancelled"]),
        *itertools.product(["scheduled"], ["running", "cancelled"]),
        *itertools.product(["running"], ["waiting_input", "suspended", *ends]),
        *itertools.product(["waiting_input"], ["running", *ends]),
        *itertools.product(["suspended"], ["scheduled", "running", *ends]),
    }


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "has none"),
        ({"tool": "t", "workflow": "w"}, "tool and workflow"),
        ({"agent": "a"}, "needs `prompt`"),
        ({"tool": "t", "prompt": "Hi"}, "takes no `prompt`"),
        ({"workflow": "w", "retries": 1}, "workflow's steps"),
        ({"tool": "t", "delay": 1, "start_at": 1}, "not both"),
        ({"tool": "t", "priority": 10}, "priority"),
        ({"tool": "t", "depends_on": "one"}, "depends_on"),
    ],
)
def test_a_wrong_task_is_refused(keys, said):
    with pytest.raises(ParError, match=said):
        Task(**keys)


@pytest.mark.parametrize("worker", [True, False])
async def test_the_highest_priority_takes_the_only_place(tmp_path, monkeypatch, worker):
    done, started, opened = [], asyncio.Event(), asyncio.Event()
    listings, listed = asyncio.Queue(), SqliteStorage.list

    def noted(*arguments, **more):
        listings.put_nowait(None)
        return listed(*arguments, **more)

    async def block() -> None:
        started.set()
        await opened.wait()

    async with asyncio.timeout(20), host_in(tmp_path, worker=worker, max_concurrency=1) as host:
        noting(host, done)
        host.tools.register(block)
        await host.tasks.submit(Task(tool="block"), id="block")
        await started.wait()
        late = {"9 delayed": {"delay": 0.01}, "8 dependant": {"depends_on": ["block"]}}
        for name in ("0", "5 first", "5 second", "7", *late):
            await host.tasks.submit(note(name, priority=int(name[0]), **late.get(name, {})), id=name)
            await asyncio.sleep(0.002)
        await asyncio.sleep(0.02)
        monkeypatch.setattr(SqliteStorage, "list", noted)
        for _ in range(2):  # A delayed task joins the queue by a listing, which has ended once the next begins.
            await listings.get()
        assert done == []
        opened.set()
        await host.tasks.wait("0")
    assert done == ["9 delayed", "8 dependant", "7", "5 first", "5 second", "0"]


async def test_a_task_that_waits_for_tasks_lends_them_its_place_and_the_limit_then_holds_again(tmp_path):
    running, most = set(), []

    async def leaf(name: str) -> str:
        running.add(name)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(name)
        return name

    async def split(name: str) -> str:
        parts = [await host.tasks.submit(Task(tool="leaf", args={"name": name + part})) for part in "12"]
        return " ".join(each.output for each in await asyncio.gather(*(host.tasks.wait(each.id) for each in parts)))

    async def outputs(tool, names):
        tasks = [await host.tasks.submit(Task(tool=tool, args={"name": name})) for name in names]
        return [(await host.tasks.wait(task.id)).output for task in tasks]

    async with asyncio.timeout(30), host_in(tmp_path, max_concurrency=1) as host:
        host.tools.register(leaf)
        host.tools.register(split)
        assert await outputs("split", "ab") == ["a1 a2", "b1 b2"]
        assert await outputs("leaf", "cdef") == [*"cdef"]
    assert most == [1] * 8


async def test_a_task_keeps_its_place_while_it_follows_a_turn_that_it_started(empty_directory):
    tree = {"providers": {"mock": {}}, "agents": {"a": {"model": "mock/echo"}}}
    following, seen = asyncio.Event(), []
    async with Host.from_dict({**tree, "services": {"tasks": {"max_concurrency": 1}}}) as host:

        @host.hooks.add
        async def prepare_step(step):
            await following.wait()
            await host.tasks.submit(Task(tool="note"), id="second")
            await asyncio.sleep(0.2)  # With a free place, it would run now.

        @host.tools.register
        async def note() -> None:
            seen.append("second")

        @host.tools.register
        async def relay() -> None:
            async for _ in await host.agents.start("a", "Hi"):
                following.set()
            seen.append("first")

        await host.tasks.wait((await host.tasks.submit(Task(tool="relay"))).id)
        await host.tasks.wait("second")
    assert seen == ["first", "second"]


async def test_a_dependant_is_released_after_a_crash_and_its_log_rests_meanwhile(tmp_path, monkeypatch):
    async def cut_off(sessions, ended):
        raise ParError("Stopped.", code="host_stopping")

    done = []
    async with asyncio.timeout(20), host_in(tmp_path) as host:
        noting(host, done)
        host.tools.register((gate := Gate()).wait)
        await host.tasks.submit(Task(tool="wait"), id="first")
        await host.tasks.submit(note("second", depends_on=["first"]), id="second")
        before = await host.sessions.tip("second")
        monkeypatch.setattr(dependencies, "release", cut_off)
        gate.opened.set()
        await host.tasks.wait("first")
        await asyncio.sleep(0.05)
        assert (await host.sessions.tip("second"), gate.runs, done) == (before, 1, [])
        assert before.wake_at >= before.header.created_at + 60_000
    monkeypatch.undo()
    async with asyncio.timeout(20), host_in(tmp_path, worker=True) as host:
        noting(host, done)
        await host.tasks.wait("second")
    assert (gate.runs, done) == (1, ["second"])
    async with host_in(tmp_path) as host:  # so retention may delete it all
        tips = [await host.sessions.tip(id) async for id in host.sessions.ids(scope=ALL_SCOPES)]
    assert {(tip.status or "completed", tip.wake_at) for tip in tips} == {("completed", None)}


async def test_a_task_that_others_wait_for_is_deleted_only_once_it_has_ended(tmp_path):
    async with asyncio.timeout(20), host_in(tmp_path) as host:
        noting(host, [])
        await host.tasks.submit(note(delay=600), id="first")
        await host.tasks.submit(note(depends_on=["first"]), id="last")
        with failing("session_in_use"):
            await host.sessions.delete("first")
        await host.tasks.cancel("first")
        await host.sessions.delete("first")
        assert (await host.tasks.wait("last")).status == "cancelled"
        assert [id async for id in host.sessions.ids()] == ["last"]


async def test_an_erase_sets_off_no_task_that_waits_for_another(tmp_path):
    done = []
    async with asyncio.timeout(20), host_in(tmp_path, worker=True) as host:
        noting(host, done)
        await host.tasks.submit(note(delay=600), id="0")
        for n in range(1, 5):
            await host.tasks.submit(note(depends_on=[str(n - 1)], dependency_mode="all_complete"), id=str(n))
        await host.erase("default")
        assert (done, [id async for id in host.sessions.ids()]) == ([], [])


async def test_two_workers_and_the_submitter_run_each_task_once(tmp_path):
    done = []
    async with (
        asyncio.timeout(30),
        host_in(tmp_path) as host,
        host_in(tmp_path, worker=True, max_concurrency=2) as one,
        host_in(tmp_path, worker=True, max_concurrency=2) as two,
    ):
        for each in (host, one, two):
            noting(each, done)
        for n in range(12):
            await host.tasks.submit(note(f"{n:02}", depends_on=[str(n // 2)] if n else []), id=str(n))
        assert {(await host.tasks.wait(str(n))).status for n in range(12)} == {"completed"}
    assert sorted(done) == [f"{n:02}" for n in range(12)]


async def test_a_worker_that_lacks_the_tool_leaves_the_task_to_another(tmp_path, caplog):
    async with host_in(tmp_path) as host:
        noting(host, [])
        await host.tasks.submit(note(), id="t", run_here=False)
    async with asyncio.timeout(20), host_in(tmp_path, worker=True) as host:
        while (tip := await host.sessions.tip("t")).seq == 2:
            await asyncio.sleep(0.01)
    assert "no tool named 'note'" in caplog.text
    assert tip.status == "scheduled" and tip.wake_at > tip.header.created_at + 4000


async def test_a_session_that_takes_a_deleted_tasks_id_holds_up_no_other_task(tmp_path):
    async with asyncio.timeout(20), host_in(tmp_path, poll_interval=60) as host:
        noting(host, [])
        await host.tasks.submit(note(delay=600, priority=9), id="taken")
        await host.sessions.delete("taken")
        async with host.sessions.exclusive("taken", create=True) as other:
            other.append("app/note", {}, status="waiting")
        assert (await host.tasks.wait((await host.tasks.submit(note())).id)).status == "completed"
        assert (await host.sessions.tip("taken")).seq == 1


async def test_half_a_surrogate_pair_does_not_make_a_task_conflict_with_itself(tmp_path):
    done = []
    async with asyncio.timeout(20), host_in(tmp_path) as host:
        noting(host, done)
        for _ in range(2):
            await host.tasks.submit(note("cut \ud83d"), id="t")
        await host.tasks.wait("t")
    assert done == ["cut \ufffd"]
