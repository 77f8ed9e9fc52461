import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
import pytest

from par_host import ParError, plugin
from par_host.kernel import lifecycle
from support.bare import bare


def logged(name, log, **declared):
    async def function(ctx):
        log.append(f"start {name}")
        ctx.on_ready(lambda: log.append(f"ready {name}"))
        ctx.on_drain(lambda: log.append(f"drain {name}"))
        ctx.on_stop(lambda: log.append(f"undo {name}"))
        yield object()
        await asyncio.sleep(0)
        log.append(f"stop {name}")

    function.__name__ = name
    return plugin(provides=name, **declared)(function)


@plugin
def bad_stop(ctx):
    yield
    raise OSError("stuck")


@pytest.mark.parametrize("direction", [1, -1])
async def test_start_follows_dependencies_and_stop_reverses_it(direction):
    log = []
    async with bare(*[logged("db", log), logged("writer", log, requires=["db"])][::direction]):
        assert log == ["start db", "start writer", "ready db", "ready writer"]
    assert log[4:] == ["drain writer", "drain db", "stop writer", "undo writer", "stop db", "undo db"]


@pytest.mark.parametrize("error", [OSError("no"), SystemExit(1), asyncio.CancelledError(), BaseException()])
@pytest.mark.parametrize("when", ["start", "ready"])
async def test_a_failed_start_unwinds(error, when, caplog):
    log = []

    def fail():
        raise error

    @plugin
    def third(ctx):
        ctx.on_ready(fail) if when == "ready" else fail()

    host = bare(logged("db", log), bad_stop, third)
    with pytest.raises(ParError, match=rf"plugins.third.*{type(error).__name__}") as caught:
        await host.start()
    assert (caught.value.code, caught.value.__cause__) == ("plugin_start_failed", error)
    assert log[-2:] == ["stop db", "undo db"]
    assert "stuck" in caplog.text
    await host.close()


async def test_a_plugins_own_error_keeps_its_facts():
    @plugin
    def limited(ctx):
        raise ParError(
            "Slow down.", category="rate_limited", code="x", remedy="Wait.", retryable=True, details={"a": 1}
        )

    with pytest.raises(ParError, match=r"plugins\.limited.*Slow down\. Wait\.") as caught:
        await bare(limited).start()
    error = caught.value
    assert (error.category, error.code, error.retryable, error.details) == ("rate_limited", "x", True, {"a": 1})


async def test_every_cleanup_runs_once_and_failures_come_together():
    log = []

    @plugin
    def sync(ctx):
        yield
        log.append("sync")

    @plugin
    @asynccontextmanager
    async def managed(ctx):
        ctx.on_drain(lambda: 1 / 0)
        ctx.on_stop(lambda: {}["undo"])
        yield
        log.append("managed")

    host = bare(sync, managed, bad_stop)
    await host.close()
    await host.start()
    with pytest.raises(ParError, match=r"(?s)3 cleanups.*ZeroDivisionError.*stuck.*KeyError"):
        await host.close()
    await host.close()
    assert log == ["managed", "sync"]


async def test_concurrent_closes_all_wait_and_one_reports():
    log = []
    host = bare(logged("db", log), bad_stop)
    await host.start()

    async def close():
        try:
            await host.close()
        finally:
            assert log[-1] == "undo db"

    results = await asyncio.gather(close(), close(), close(), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["NoneType", "NoneType", "ParError"]
    assert log.count("stop db") == 1


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_a_failing_stop_does_not_replace_the_blocks_own_exception(error, caplog):
    with pytest.raises(error):
        async with bare(bad_stop):
            raise error
    assert "stuck" in caplog.text


async def test_cancelling_a_start_unwinds_it():
    log, entered = [], asyncio.Event()

    @plugin
    async def scoped(ctx):
        async with anyio.create_task_group(), asyncio.TaskGroup():
            yield
            with anyio.move_on_after(0):
                await asyncio.Event().wait()
            log.append("scope left")

    @plugin
    async def slow(ctx):
        entered.set()
        await asyncio.Event().wait()

    starting = asyncio.create_task(bare(logged("db", log), scoped, slow).start())
    await entered.wait()
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert log == ["start db", "drain db", "scope left", "stop db", "undo db"]
    assert len(asyncio.all_tasks()) == 1


async def test_a_cancelled_close_goes_on_and_the_next_one_waits_for_it():
    log, draining, release = [], asyncio.Event(), asyncio.Event()

    @plugin
    def busy(ctx):
        ctx.on_drain(release.wait)
        ctx.on_drain(draining.set)

    host = bare(logged("db", log), busy)
    await host.start()
    closing = asyncio.create_task(host.close())
    await draining.wait()
    closing.cancel()
    await asyncio.wait([closing])
    assert "stop db" not in log
    release.set()
    await host.close()
    assert log[-2:] == ["stop db", "undo db"]


async def test_cancel_scopes_survive_a_start_and_a_close_from_different_tasks():
    left = []

    @plugin
    async def scoped(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            yield
            group.cancel_scope.cancel()
        left.append(True)

    host = bare(scoped)
    await asyncio.create_task(host.start())
    await asyncio.create_task(host.close())
    assert left


@pytest.mark.parametrize("task_group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_a_crash_in_a_plugins_task_group_stops_the_host_and_spoils_no_cleanup(task_group):
    log, ready, stopped = [], asyncio.Event(), asyncio.Event()

    async def crash():
        await ready.wait()
        raise OSError("lost the line")

    @plugin
    async def worker(ctx):
        ctx.on_stop(stopped.set)
        async with task_group() as group:
            group.start_soon(crash) if hasattr(group, "start_soon") else group.create_task(crash())
            ctx.on_ready(ready.set)
            yield

    host = bare(logged("db", log), worker, logged("later", log))
    await host.start()
    await stopped.wait()
    with pytest.raises(ParError, match=r"plugins\.worker.*lost the line"):
        await host.close()
    assert log[-6:] == ["drain later", "drain db", "stop later", "undo later", "stop db", "undo db"]


async def test_an_on_ready_that_comes_too_late_is_refused():
    contexts = []

    @plugin
    def late(ctx):
        contexts.append(ctx)

    async with bare(late):
        with pytest.raises(ParError, match=r"plugins\.late.*on_ready after the host had started"):
            contexts[0].on_ready(print)


async def test_a_plugins_own_task_may_close_the_host():
    log, stopped = [], asyncio.Event()

    @plugin
    def server(ctx):
        ctx.on_stop(stopped.set)

        @ctx.on_ready
        def serve():
            task = asyncio.create_task(host.close())
            ctx.on_drain(lambda: task)

    host = bare(logged("db", log), server)
    async with host:
        await stopped.wait()
    assert log[-1] == "undo db"


async def test_a_plugin_that_holds_an_inner_host_waits_for_it():
    log = []

    @plugin
    async def outer(ctx):
        async with bare(logged("db", log)):
            yield
        log.append("outer")

    async with bare(outer):
        pass
    assert log[-2:] == ["undo db", "outer"]


async def test_a_stop_that_hangs_is_named_in_the_log(monkeypatch, caplog):
    monkeypatch.setattr(lifecycle, "SLOW_STOP", 0)

    @plugin
    async def stuck(ctx):
        yield
        async with asyncio.timeout(5):
            while "Still waiting for [plugins.stuck]" not in caplog.text:
                await asyncio.sleep(0)

    async with bare(stuck):
        assert not caplog.text
    assert "close()" in caplog.text


async def test_a_restart_gives_users_the_new_instances():
    @plugin(provides="user", requires=["db"])
    def user(ctx):
        return [ctx.db]

    host, instances = bare(logged("db", []), user), []
    for _ in range(2):
        with pytest.raises(ParError, match="not running"):
            host.get("db")
        async with host:
            with pytest.raises(ParError, match="running already"):
                await host.start()
            assert host.user == [host.db]
            instances.append(host.db)
    assert instances[0] is not instances[1]


def test_a_host_left_open_stops_in_order_when_the_loop_ends():
    log = []
    with ThreadPoolExecutor() as pool:  # a loop of its own
        pool.submit(asyncio.run, bare(logged("db", log), logged("writer", log, requires=["db"])).start()).result()
    assert log[4:] == ["drain writer", "drain db", "stop writer", "undo writer", "stop db", "undo db"]
