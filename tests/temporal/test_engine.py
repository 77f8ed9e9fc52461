"""What `temporal` has beyond the contract: its workers, its server, and what goes wrong with them."""

import asyncio
import hashlib
import os
import socket
import sys
from contextlib import ExitStack

import pytest

from par_host import Host, ParError, Task
from support.cli import par_child
from support.postgres import postgres_dsn
from support.temporal import Temporal, free_port
from support.temporal_hosts import Cluster, call, flow, until

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("temporal")]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


async def reaches(host, run_id, status):
    async def has():
        return (run := await host.workflows.status(run_id)).status == status and run

    return await until(has)


async def test_a_killed_workers_step_goes_to_the_other_and_only_an_idempotent_one_is_repeated(cluster):
    cluster.engine["heartbeat_timeout"] = 2
    both = {"parallel": [call("look", "a"), call("pay", "b", id="b")]}
    async with cluster.host() as host:
        with cluster.worker_process() as first, cluster.holding("a"), cluster.holding("b"):
            run = await host.workflows.start(flow(call("pay", "before"), both, call("pay", "after")))
            await until(lambda: cluster.pids("began", "a") and cluster.pids("began", "b"))
            first.kill()
            first.wait()
        with cluster.worker_process() as second:
            waiting = await reaches(host, run.run_id, "waiting")
            assert [path.rpartition(".")[2] for path in waiting.unresolved] == ["b"]
            await host.workflows.resolve(run.run_id, "b", "skip")
            assert (await reaches(host, run.run_id, "completed")).output == "after"
    began = {text: cluster.pids("began", text) for text in ("before", "a", "b", "after")}
    assert began == {"before": [first.pid], "a": [first.pid, second.pid], "b": [first.pid], "after": [second.pid]}


@pytest.mark.release
async def test_the_other_worker_finishes_unaided_when_the_killed_one_held_the_run_too(cluster):
    cluster.engine["heartbeat_timeout"] = 2
    async with cluster.host() as host:  # it leaves the run due, for the first worker to claim
        run = await host.workflows.start(flow(call("pay", "before"), call("look", "a"), call("pay", "after")))
    async with cluster.host() as host:
        with ExitStack() as processes:
            with cluster.holding("a"):
                first = processes.enter_context(cluster.worker_process())
                await until(lambda: cluster.pids("began", "a"))
                second = processes.enter_context(cluster.worker_process())
                first.kill()
                first.wait()
            assert (await reaches(host, run.run_id, "completed")).output == "after"
            second.terminate()
            assert await asyncio.to_thread(second.wait, 20) == 0
    began = {text: cluster.pids("began", text) for text in ("before", "a", "after")}
    assert began == {"before": [first.pid], "a": [first.pid, second.pid], "after": [second.pid]}


async def test_cancelling_stops_the_step_on_another_host_and_temporal_holds_no_user_data(cluster):
    from temporalio.client import Client

    async with cluster.host() as host, cluster.host(worker=True):
        with cluster.holding("private"):
            steps = flow(call("pay", "private-result"), call("pay", "private"))
            run = await host.workflows.start(steps, run_id="private-run", scope="private-user")
            await until(lambda: cluster.pids("began", "private"))
            assert await host.workflows.cancel(run.run_id, scope="private-user")
            assert cluster.pids("cut", "private") == cluster.pids("began", "private") == [os.getpid()]
        ids = [id async for id in host.sessions.ids(scope="private-user") if id.startswith("step_")]
    client = await Client.connect(cluster.engine["address"])
    queue = cluster.engine["task_queue"]  # in the id, so that stores in one namespace never meet
    scope = hashlib.sha256(b"private-user").hexdigest()[:16]
    histories = [await client.get_workflow_handle(f"{queue}/{scope}/{id}").fetch_history() for id in ids]
    stored = b"".join(event.SerializeToString() for history in histories for event in history.events)
    assert len(ids) == 2
    assert all(id.encode() in stored for id in ids)
    assert b"private" not in stored


async def test_an_execution_of_format_1_is_named_by_its_id_alone_and_is_performed(cluster):
    from temporalio.client import Client

    client, queue = await Client.connect(cluster.engine["address"]), cluster.engine["task_queue"]
    async with cluster.host(drain_timeout=0) as host:
        await host.workflows.start(flow(call("pay", "a")), scope="ana")

        async def steps():
            return [id async for id in host.sessions.ids(scope="ana") if id.startswith("step_")]

        [id] = await until(steps)
    async with cluster.host(worker=True, task_queue=f"{queue}/old") as host:
        await client.execute_workflow("par.step", 10.0, id=f"{queue}/old/{id}", task_queue=f"{queue}/old")
        assert (await host.sessions.tip(id, scope="ana")).status == "completed"


async def test_a_step_that_a_drain_cuts_off_is_retried_elsewhere(cluster):
    async with cluster.host(heartbeat_timeout=600) as host:
        with cluster.holding("a"):
            async with cluster.host(worker=True):
                run = await host.workflows.start(flow(call("look", "a")))
                await until(lambda: cluster.pids("began", "a"))
            assert cluster.pids("cut", "a")
        async with cluster.host(worker=True):
            assert (await reaches(host, run.run_id, "completed")).output == "a"


async def test_a_drain_lets_another_hosts_step_finish(cluster):
    async with cluster.host() as host, cluster.host(worker=True, drain_timeout=30) as worker:
        with cluster.holding("a"):
            run = await host.workflows.start(flow(call("pay", "a")))
            await until(lambda: cluster.pids("began", "a"))
            closing = asyncio.create_task(worker.close())
            await asyncio.sleep(0.3)
        await closing
        assert (await reaches(host, run.run_id, "completed")).output == "a"


async def test_a_worker_keeps_to_its_step_concurrency_and_a_step_that_nobody_takes_is_warned_of(cluster, caplog):
    async with cluster.host(heartbeat_timeout=1.5) as host, cluster.host(worker=True, step_concurrency=1):
        with cluster.holding("a"):
            run = await host.workflows.start(flow({"parallel": [call("look", "a"), call("look", "a")]}))
            await until(lambda: "no worker with room" in caplog.text)
            assert len(cluster.pids("began", "a")) == 1
        assert (await reaches(host, run.run_id, "completed")).output == ["a", "a"]
    assert cluster.engine["task_queue"] in caplog.text


@pytest.mark.parametrize("way", ["run", "resume", "status", "task", "task status"])
async def test_steps_that_wait_for_other_runs_leave_their_places_to_them(cluster, way):
    async with cluster.host(worker=True, step_concurrency=1) as host:

        async def is_done(id):
            return (await host.tasks.status(id)).status == "completed"

        @host.tools.register
        async def nest(text: str) -> str:
            if way == "run":
                return (await host.workflows.run(flow(call("pay", text)))).output
            if way in ("resume", "status"):
                id = (await host.workflows.start(flow(call("pay", text)))).run_id
                return (await (host.workflows.resume(id) if way == "resume" else reaches(host, id, "completed"))).output
            id = (await host.tasks.submit(Task(tool="pay", args={"text": text}))).id
            if way == "task status":
                await until(lambda: is_done(id))
            return (await host.tasks.wait(id)).output

        async with asyncio.timeout(30):
            run = await host.workflows.run(flow({"parallel": [call("nest", "a"), call("nest", "b")]}))
        assert run.output == ["a", "b"]


@pytest.mark.release
async def test_a_worker_that_cannot_do_the_step_is_an_error_and_the_run_is_kept(tmp_path):
    async def case(code, **wrong):
        (tmp_path / code).mkdir()
        cluster = Cluster(tmp_path / code)
        async with cluster.host() as host:
            async with cluster.host(worker=True, **wrong):
                with pytest.raises(ParError, match=cluster.engine["task_queue"]) as raised:
                    await host.workflows.run(flow(call("pay", "a")), run_id=code)
            assert raised.value.code == code
            async with cluster.host(worker=True):
                assert (await host.workflows.resume(code)).output == "a"

    await asyncio.gather(case("foreign_store", dsn=postgres_dsn()), case("unknown_tool", tools=False))


async def test_without_a_server_a_run_is_kept_and_goes_on_once_there_is_one(cluster, caplog):
    server = Temporal()
    async with cluster.host(worker=True, address=server.address) as host:
        with pytest.raises(ParError, match=server.address) as raised:
            await host.workflows.run(flow(call("pay", "a")), run_id="r")
        assert (raised.value.code, raised.value.retryable) == ("temporal_unavailable", True)
        assert [run.status for run in await host.workflows.runs()] == ["running"]
        try:
            await asyncio.to_thread(server.start)
            assert (await host.workflows.resume("r")).output == "a"
            await host.close()
        finally:
            server.stop()
    assert "takes no steps yet" in caplog.text


async def test_a_silent_server_and_an_unknown_namespace_are_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for wrong, cause in [({"address": address, "timeout": 0.2}, "within 0.2"), ({"namespace": "nope"}, "nope")]:
            async with cluster.host(**wrong) as host:
                with pytest.raises(ParError, match=cause):
                    await host.workflows.run(flow(call("pay", "a")))


def test_checking_needs_no_server(cluster):
    outcome = par_child("-c", str(cluster.file(address=f"127.0.0.1:{free_port()}")), "check")
    assert outcome.code == 0, outcome


async def test_a_missing_extra_gives_the_install_command(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "temporalio", None)
    with pytest.raises(ParError, match=r"\.\[temporal\]"):
        async with cluster.host() as host:
            await host.workflows.run(flow(call("pay", "a")))


@pytest.mark.parametrize("wrong", [{"address": "http://x"}, {"tls_cert": "a.pem"}, {"heartbeat_timeout": 0}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(ParError, match=next(iter(wrong))):
        Host.from_dict({"services": {"workflows": {"use": "temporal", **wrong}}})
