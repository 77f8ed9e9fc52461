import asyncio
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, Caller, CompositionError, Host, ParError, Schedule, ScheduleService
from par_plugins.schedules import ticker
from support.cli import par
from support.forked import Clock
from support.serving import TOKENS, bearer, eventually, refusal, served

HOURLY = {"cron": "0 * * * *", "agent": "a", "input": "Hi {{x}}"}
JOBS = "/api/plugins/schedules/jobs"


def ms(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) * 1000


def at(clock_time):
    return ms(f"2027-06-01 {clock_time}")


@pytest.fixture(autouse=True)
def clock(empty_directory, monkeypatch):
    monkeypatch.setattr(time, "time_ns", clock := Clock())
    monkeypatch.setattr(ticker, "NAP", 0.01)
    clock.set(at("07:30"))
    return clock


@asynccontextmanager
async def opened(jobs=None, worker=True, agent="a", **overrides):
    tree = {
        "worker": worker,
        "providers": {"mock": {}},
        "agents": {agent: {"model": "mock/echo"}},
        "workflows": {"ask": {"steps": [{"approval": "Sure?"}]}},
        "services": {"tasks": {"poll_interval": 0.01}},
        "plugins": {"schedules": {"jobs": jobs or {}}},
    }
    async with Host.from_dict(tree, overrides=overrides) as host:
        await asyncio.sleep(0.03)
        yield host, host.get(ScheduleService)


async def until(schedules, condition):
    async def holds():
        return condition(*await schedules.list(scope=ALL_SCOPES))

    await eventually(holds)
    return (await schedules.list(scope=ALL_SCOPES))[0]


def ran(schedules, tick, status="completed"):
    return until(schedules, lambda job: job.last_run and (job.last_run.tick, job.last_run.status) == (at(tick), status))


async def ticks_of(host):
    await asyncio.sleep(0.08)
    return sorted(int(task.id.rpartition(":")[2]) for task in await host.tasks.list(scope=ALL_SCOPES))


@pytest.mark.parametrize(
    ("cron", "zone", "now", "next_run"),
    [
        ("0 8 * * MON-FRI", "Europe/Berlin", "2027-01-01 07:00:01", "2027-01-04 07:00"),
        ("30 2 * * *", "Europe/Berlin", "2027-03-27 12:00", "2027-03-28 01:00"),
        ("30 2 * * *", "Europe/Berlin", "2027-10-31 01:10", "2027-11-01 01:30"),
        ("15 30 2 * * *", "Europe/Berlin", "2027-03-27 12:00", "2027-03-28 01:00:15"),
        ("15 30 2 * * *", "Europe/Berlin", "2027-10-31 00:31", "2027-11-01 01:30:15"),
        ("30 * * * *", "Europe/Berlin", "2027-10-31 00:31", "2027-10-31 01:30"),
        ("0 0 * * *", "America/Santiago", "2027-09-04 12:00", "2027-09-05 04:00"),
        ("*/20 * * * * *", "UTC", "2027-01-01 00:00:21", "2027-01-01 00:00:40"),
    ],
)
async def test_the_next_run(clock, cron, zone, now, next_run):
    clock.set(ms(now))
    async with opened(worker=False, **{"services.session_storage.use": "memory"}) as (_, schedules):
        job = await schedules.set("j", Schedule(**{**HOURLY, "cron": cron, "timezone": zone}))
    assert job.next_run == ms(next_run)


@pytest.mark.real
@pytest.mark.parametrize("composed", [True, False])
async def test_missed_ticks_run_as_one(clock, composed):
    jobs = {"j": HOURLY} if composed else {}
    async with opened(jobs) as (host, schedules):
        if not composed:
            await schedules.set("j", Schedule(**HOURLY))
        clock.set(at("08:00"))
        assert (await ran(schedules, "08:00")).last_run.output == "Hi {{x}}"
    clock.set(at("12:10"))
    async with opened(jobs, worker=False) as (host, schedules):
        assert await ticks_of(host) == [at("08:00")]
    async with opened(jobs) as (host, schedules):
        assert (await ran(schedules, "09:00")).next_run == at("13:00")
        assert await ticks_of(host) == [at("08:00"), at("09:00")]


@pytest.mark.real
async def test_a_tick_is_skipped_until_the_last_run_ends_and_removing_cancels_it(clock):
    async with opened() as (host, schedules):
        await schedules.set("j", Schedule(cron="0 * * * *", workflow="ask", timeout=5400), scope="u")
        clock.set(at("08:00"))
        assert (await ran(schedules, "08:00", "waiting_input")).last_run.approvals
        clock.set(at("09:00"))
        await until(schedules, lambda job: job.skipped == 1)
        clock.set(at("09:31"))
        await ran(schedules, "08:00", "failed")
        clock.set(at("10:00"))
        job = await ran(schedules, "10:00", "waiting_input")
        assert job.skipped == 0 and not await schedules.remove("j") and await schedules.remove("j", scope="u")
        assert (await host.tasks.status(job.last_run.task_id, scope="u")).status == "cancelled"
        clock.set(at("11:00"))
        assert await ticks_of(host) == [at("08:00"), at("10:00")] and not await schedules.list(scope="u")


@pytest.mark.real
async def test_a_rolling_deploy_changes_and_then_removes_a_job(clock):
    old, new = {"j": {**HOURLY, "cron": "0 8,9,11 * * *"}}, {"j": {**HOURLY, "cron": "0 8,10,12 * * *", "input": "New"}}
    async with opened() as (host, schedules):
        async with opened(old), opened(new):
            for tick in "08:00", "09:00", "10:00":
                clock.set(at(tick))
                job = await ran(schedules, tick)
            assert job.last_run.output == "New"
        clock.set(at("11:30"))
        async with opened({"j": {**HOURLY, "cron": "0 11,13 * * *"}}) as (_, changed):  # 11:00 was not yet its time.
            with pytest.raises(ParError, match="application's own"):
                await changed.remove("j")
            clock.set(at("13:00"))
            await ran(schedules, "13:00")
        clock.set(ms("2027-06-03"))
        assert await ticks_of(host) == [*map(at, ("08:00", "09:00", "10:00", "13:00"))]
        assert (await schedules.list())[0].next_run is None
        assert await schedules.remove("j") and not await schedules.list()


@pytest.mark.real
async def test_a_worker_that_lacks_the_agent_leaves_the_tick_and_at_last_reports_it(clock):
    async with opened(worker=False) as (_, schedules):
        await schedules.set("j", Schedule(**HOURLY))
    async with opened(agent="other") as (_, schedules):
        clock.set(at("08:00"))
        await ran(schedules, "08:00", "pending")
        async with opened():
            while (await schedules.list())[0].last_run.status != "completed":
                clock.set(time.time_ns() // 10**6 + 6000)
                await asyncio.sleep(0.03)
        clock.set(at("09:00"))
        await ran(schedules, "09:00", "pending")
        clock.set(at("09:11"))
        job = await ran(schedules, "09:00", "failed")
        assert (job.last_run.error["code"], job.next_run) == ("unknown_agent", at("10:00"))


@pytest.mark.real
async def test_retention_takes_the_runs_and_erase_the_job(clock):
    async with opened() as (host, schedules):
        await schedules.set("j", Schedule(**{**HOURLY, "cron": "0 8 1 * *"}), scope="u")
        clock.set(at("08:00"))
        await ran(schedules, "08:00")

        async def is_tidied():
            """An ended task stays due a little longer, and retention spares what is due."""
            return not await host.sessions.due("task")

        await eventually(is_tidied)
    clock.set(ms("2027-06-20"))
    async with opened(**{"services.sessions.retention_days": 1}) as (host, schedules):
        await until(schedules, lambda job: job.last_run is None)
        clock.set(ms("2027-07-01 08:00"))
        await until(schedules, lambda job: job.last_run and job.last_run.status == "completed")
        await host.erase("u")
        clock.set(ms("2027-08-01 08:00"))
        assert await ticks_of(host) == [] and [id async for id in host.sessions.ids(scope=ALL_SCOPES)] == []


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        *[({"cron": cron}, "cron") for cron in ("", "61 * * * *", "0 0 31 2 *", "@daily", "60 * * * * *", "* " * 7)],
        *[({"timezone": zone}, "timezone") for zone in ("Berlin", "Europe", "../x", "", "localtime", "a\0")],
        ({"workflow": "w"}, "exactly one"),
        ({"input": " "}, "needs `input`"),
    ],
)
def test_a_bad_job_is_a_fault_of_the_composition(keys, said):
    with pytest.raises(CompositionError, match=said) as raised:
        Host.from_dict({"plugins": {"schedules": {"jobs": {"j": {**HOURLY, **keys}}}}})
    assert raised.value.faults[0].key == "plugins.schedules.jobs.j"


@pytest.mark.real
def test_the_commands(clock):
    Path("compose.toml").write_text(
        '[providers.mock]\n[agents.a]\nmodel = "mock/echo"\n[workflows.w]\nsteps = [{agent = "a", prompt = "{{x}}"}]\n'
        '[plugins.schedules.jobs.j]\ncron = "0 10 * * *"\ntimezone = "Europe/Berlin"\nagent = "a"\ninput = "Hello"\n'
        '[plugins.schedules.jobs.k]\ncron = "0 0 1 1 *"\nworkflow = "w"\ninputs = {x = 1}\n'
    )
    assert par("check").code == 0
    for wrong in "j.agent=b", "j.cron=x", "j.timezone=Mars", "k.workflow=v":
        outcome = par("--set", f"plugins.schedules.jobs.{wrong}", "check")
        assert outcome.code == 2 and f"plugins.schedules.jobs.{wrong[0]}" in outcome.err

    async def work():
        async with Host.from_file(overrides={"worker": True, "services.tasks.poll_interval": 0.01}) as host:
            await host.get("schedules").set("mine", Schedule(**{**HOURLY, "cron": "0 0 * * *"}), scope="u")
            with pytest.raises(ParError, match="'x'"):
                await host.get("schedules").set("bad", Schedule(cron="0 0 * * *", workflow="w"))
            clock.set(at("08:00"))
            await until(host.get("schedules"), lambda j, *_: j.last_run and j.last_run.status == "completed")

    asyncio.run(work())
    row = par("schedule", "list").out.splitlines()[1]
    assert "2027-06-02 10:00:00 CEST" in row and "2027-06-01 10:00:00 CEST" in row and "completed: Hello" in row
    assert [par("schedule", "remove", "mine", "--scope", "u").code == 0 for _ in range(2)] == [True, False]
    assert [job["name"] for job in par("schedule", "list", "--json").json] == ["j", "k"]


@pytest.mark.real
async def test_a_tenant_schedules_only_what_it_may_run(clock):
    plugin = {"max_jobs": 2, "min_interval": 600, "jobs": {"own": {**HOURLY, "agent": "hidden"}}}
    job, ben = {**HOURLY, "agent": "assistant"}, bearer("ben")
    config = {"tokens": TOKENS, "agents": ["assistant"], "workflows": []}
    async with served(**config, overrides={"plugins.schedules": plugin}) as (host, client):

        async def put(name, headers=ben, **keys):
            return await client.put(f"{JOBS}/{name}", json={**job, **keys}, headers=headers)

        async def names(token):
            return [each["name"] for each in (await client.get(JOBS, headers=bearer(token))).json()["items"]]

        assert (await put("j", headers=bearer("nobody"))).status_code == 401
        assert refusal(await put("j", agent="hidden"))[1] == "unknown_agent"
        assert refusal(await put("j", agent=None, input="", workflow="payout"))[1] == "unknown_workflow"
        for cron in "*/5 * * * *", "0,55 3,4 1 1 *", "0,1 0 0 * * *":
            assert refusal(await put("j", cron=cron)) == (403, "schedule_too_frequent")
        for name, keys in ("j", {"cron": "x"}), ("j", {"input": "x" * 300_000}), ("a:b", {}), ("j", {"scope": "a"}):
            assert (await put(name, **keys)).status_code == 400
        await host.get("schedules").set("secret", Schedule(**{**job, "agent": "hidden"}), scope="b")
        assert refusal(await put("secret")) == (403, "schedule_locked")
        assert (await client.delete(f"{JOBS}/secret", headers=ben)).status_code == 404
        replies = await asyncio.gather(*[put(name, cron="*/10 * * * *") for name in "jkl"])
        assert sorted(reply.status_code for reply in replies) == [200, 403, 403]
        (name,) = await names("ben")
        assert (await put(name)).json()["next_run"] == at("08:00")
        assert (await put("often", headers=bearer("root"), cron="* * * * *")).status_code == 200
        assert (await names("ana"), await names("root")) == ([], [name, "secret", "often", "own"])
        assert (await client.delete(f"{JOBS}/{name}")).status_code == 404
        assert (await client.delete(f"{JOBS}/{name}", headers=ben)).status_code == 204
        assert f"{JOBS}/{{name}}" in (await client.get("/openapi.json")).json()["paths"]


@pytest.mark.real
async def test_a_job_stops_running_once_its_agent_is_hidden(clock):
    ben = Caller("ben", "b")
    async with opened(**{"plugins.server.agents": ["a"]}) as (_, schedules):
        await schedules.set("j", Schedule(**HOURLY), scope="b", caller=ben)
        clock.set(at("08:00"))
        await ran(schedules, "08:00")
    async with opened(**{"plugins.server.agents": []}) as (host, schedules):
        clock.set(at("09:00"))
        await ran(schedules, "09:00", "pending")
        clock.set(at("09:11"))
        await ran(schedules, "09:00", "failed")
        assert "staff" in (await schedules.list(scope="b", caller=ben))[0].last_run.error["message"]
        assert await ticks_of(host) == [at("08:00")]


@pytest.mark.real
async def test_a_stored_job_and_a_stored_report_of_version_1_go_on(clock):
    async with opened() as (host, schedules):
        for file in sorted((Path(__file__).parent.parent / "formats" / "schedules_v1").glob("*.jsonl")):
            await host.sessions.import_(file.read_text().splitlines())
        clock.set(at("08:00"))
        assert (await ran(schedules, "08:00")).last_run.output == "Hi"

        async def has_reported():
            return any(event.data.get("source") == "task" for event in await host.sessions.read("s", scope="u"))

        await eventually(has_reported)
