"""Following and steering a turn of another process. These hosts never poll, so only signals can pass a test."""

import asyncio
from itertools import groupby

import pytest

from par_host import Image, ServerService, Task
from support.agents import failing
from support.postgres import pooled, postgres_dsn
from support.serving import client_of, frames
from support.signalled import HEAD, TEXT, Watcher, holder, host_on

pytestmark = pytest.mark.real
BEGUN = "".join(HEAD)


@pytest.fixture(params=["sqlite", "jsonl", "postgres", pytest.param("pgbouncer", marks=pytest.mark.release)])
def storage(request):
    if request.param == "pgbouncer":
        return {"use": "postgres", "dsn": pooled(postgres_dsn()), "lease": 2}
    return {"use": request.param, **({"dsn": postgres_dsn()} if request.param == "postgres" else {})}


async def inputs(host):
    return [event.data["content"] for event in await host.sessions.read("s") if event.type == "user/message"]


@pytest.mark.parametrize("how", ["start", "stream", "invoke"])
async def test_late_followers_get_the_whole_text_between_the_logged_events(storage, how):
    async with holder(storage, how) as other, host_on(storage) as (host, _), host_on(storage) as (third, _):
        watchers = []
        for each in host, host, third:
            watchers.append(Watcher(await each.agents.attach("s")))
            await watchers[-1].sees(BEGUN)
        other.go_on()
        for watcher in watchers:
            await watcher.ends()
            assert watcher.text == f"{TEXT}go"
            assert watcher.logged == list(await host.sessions.read("s"))
            kinds = [
                "user/message",
                "step_started",
                "text_delta",
                "assistant/message",
                "child_event",
                "tool/result",
                "turn/end",
            ]
            assert [kind for kind, _ in groupby(e.type for e in watcher.seen if e.type in kinds)] == [
                *kinds[:-1],
                *kinds[1:4],
                "turn/end",
            ]
            children = [event for event in watcher.seen if event.type == "child_event"]
            assert {child.agent for child in children} == {"helper"}
            assert "".join(child.event.text for child in children[1:]) == "from the helper"


async def test_a_follower_goes_on_with_a_worker_that_starts_after_the_holder_died(storage):
    async with host_on(storage) as (host, _):
        async with holder(storage, "start"):
            watcher = Watcher(run := await host.agents.attach("s"))
            await watcher.sees(BEGUN)
        async with holder(storage, "worker") as worker:
            await watcher.sees(BEGUN * 2)
            await run.steer("left")
            worker.go_on()
            await watcher.ends()
        assert watcher.text == f"{BEGUN}{TEXT}go left"
        assert watcher.logged == list(await host.sessions.read("s"))


async def test_input_that_died_with_its_holder_is_given_back_to_its_sender():
    async with host_on(storage := {"use": "sqlite"}) as (host, _):
        async with holder(storage, "start"):
            await (run := await host.agents.attach("s")).follow_up("lost")
        async with holder(storage, "worker") as worker:
            worker.go_on()
            await run.result()
        assert await inputs(host) == ["go"] and [message.input for message in run.untaken_input()] == [["lost"]]


@pytest.mark.parametrize("is_here", [True, False])
async def test_a_follower_sees_the_cancel_of_a_turn_whose_holder_died(storage, is_here):
    async with host_on(storage) as (host, _), host_on(storage) as (third, _):
        async with holder(storage, "start"):
            await (watcher := Watcher(await host.agents.attach("s"))).sees(BEGUN)
        assert await (host if is_here else third).agents.cancel("s")
        await watcher.ends()
        assert watcher.logged == list(await host.sessions.read("s"))


async def test_input_is_taken_once_and_in_order_whether_awaited_or_not(storage):
    picture = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(2_000_000), "image/png")
    async with holder(storage, "start") as other, host_on(storage) as (host, _):
        async with host_on(storage) as (brief, _):
            run = await brief.agents.attach("s")
            run.follow_up("then")
            run.steer("left")
            run.steer("right")
        run, stale = await host.agents.attach("s"), await host.agents.attach("s")
        await run.follow_up(["look", picture])
        other.go_on()
        assert (await run.result()).text == "go left right then look"
        *texts, last = await inputs(host)
        assert texts == ["go", "left", "right", "then"] and last[1]["size"] == 2_000_008
        for handle in run, stale:
            with failing("run_ended"):
                await handle.steer("late")


@pytest.mark.parametrize("awaited", [True, False])
async def test_a_cancel_reaches_the_holder_and_its_end_the_followers(storage, awaited):
    async with holder(storage, "start"), host_on(storage) as (host, _):
        watcher = Watcher(run := await host.agents.attach("s"))
        await watcher.sees(BEGUN)
        async with host_on(storage) as (brief, _):
            cancel = (await brief.agents.attach("s")).cancel()
            assert not awaited or await cancel
        await watcher.ends()
        assert [event.data["status"] for event in watcher.logged if event.type == "turn/end"] == ["cancelled"]
        assert not await run.cancel()
        with failing("run_ended"):
            await run.steer("late")


async def test_the_servers_stream_has_the_deltas_of_another_process(storage):
    async with (
        holder(storage, "start") as other,
        host_on(storage, plugins={"server": {}}) as (host, _),
        host.get(ServerService).listen(port=0) as url,
        client_of(url) as client,
        client.stream("GET", "/api/sessions/s/stream") as reply,
    ):
        body = ""
        async for chunk in reply.aiter_text():
            if "two " in (body := body + chunk):
                other.go_on()
    text = "".join(data["text"] for name, _, data in frames(body) if name == "live" and data["type"] == "text_delta")
    assert text.replace("\ufffd", "\ud83d") == f"{TEXT}go" and frames(body)[-1][0] == "end"


async def test_a_wait_for_a_task_hears_of_its_start_and_its_end(storage):
    async with host_on(storage) as (host, _):
        task = await host.tasks.submit(Task(tool="wait"), run_here=False)
        started, ended = (asyncio.create_task(host.tasks.wait(task.id, until=until)) for until in (["running"], []))
        async with holder(storage, "worker") as worker, asyncio.timeout(30):
            assert (await started).status == "running"
            worker.go_on()
            assert (await ended).status == "completed"
