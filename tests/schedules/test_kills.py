import asyncio
import json
import os
import random
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from par_host import Schedule
from support import forked
from support.postgres import postgres_dsn
from support.serving import eventually

FORWARD, BACK = datetime(2027, 3, 28, 1, tzinfo=UTC), datetime(2027, 10, 31, 1, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
# Berlin's 02:30 does not exist on the first of those days, and comes twice on the second.
SHORT = {
    "daily": ("30 2 * 3,10 0L", [FORWARD, BACK - HOUR / 2]),
    "hourly": ("*/60 1-3 * 3,10 0L", [FORWARD - HOUR, FORWARD, *[BACK + n * HOUR for n in (-2, -1, 0, 1)]]),
}
SUMMER = [FORWARD - HOUR / 2 + n * DAY for n in range(1, 218)]
WHOLE = {
    "daily": ("30 2 * * *", [FORWARD - DAY + HOUR / 2, FORWARD, *SUMMER, BACK + DAY + HOUR / 2]),
    "hourly": (
        "0 * * 3,10 0L",
        [*[FORWARD + n * HOUR for n in range(-2, 21)], *[BACK + n * HOUR for n in range(-3, 22)]],
    ),
}


@pytest.mark.real
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("plan", "store"),
    [
        pytest.param(SHORT, "sqlite", id="short"),
        pytest.param(WHOLE, "sqlite", id="whole", marks=pytest.mark.release),
        *[pytest.param(SHORT, store, id=store, marks=pytest.mark.release) for store in ("jsonl", "postgres")],
    ],
)
async def test_three_workers_that_are_killed_at_random_run_each_tick_once(plan, store, monkeypatch):
    Path("store.json").write_text(json.dumps({"use": store} | ({"dsn": postgres_dsn()} if store == "postgres" else {})))
    expected = sorted((int(at.timestamp()) * 1000, name) for name, (_, times) in plan.items() for at in times)
    monkeypatch.setattr(time, "time_ns", clock := forked.Clock())
    clock.set(expected[0][0] - 3_600_000)
    cron, chance = plan["daily"][0], random.Random(1)
    with forked.forks() as fork:
        async with forked.scheduled_host(cron, worker=False) as host:
            host.tools.register(forked.mark)
            hourly = Schedule(
                cron=plan["hourly"][0], timezone="Europe/Berlin", workflow="mark", inputs={"job": "hourly"}
            )
            await (schedules := host.get("schedules")).set("hourly", hourly)
            workers = [fork(forked.tick, cron) for _ in range(3)]

            async def is_known():
                return any([":daily:" in id async for id in host.sessions.ids()])

            await eventually(is_known)
            for tick in sorted({tick for tick, _ in expected}):
                clock.set(tick)
                for place in chance.sample(range(3), chance.randint(1, 3)):
                    await asyncio.sleep(chance.uniform(0, 0.08))
                    os.kill(workers[place], signal.SIGKILL)
                    workers[place] = fork(forked.tick, cron)

                async def has_run(tick=tick):
                    runs = {job.name: job.last_run for job in await schedules.list() if job.last_run}
                    done = {(run.tick, name) for name, run in runs.items() if run.status == "completed"}
                    await asyncio.sleep(0.03)
                    return done >= {each for each in expected if each[0] == tick}

                await eventually(has_run)
            tasks = await host.tasks.list(limit=1000)
            logs = [await host.sessions.tip(h.id) async for h in host.sessions.headers() if h.kind == "schedule"]
    assert sorted(task.id for task in tasks) == sorted(f"plugin:schedules:{name}:tick:{at}" for at, name in expected)
    # The tool is idempotent, so a call that a kill cut off is made again under its id.
    calls = {call: (int(at), job) for job, call, at in map(str.split, Path("journal").read_text().splitlines())}
    assert sorted((at - at % 600_000, job) for at, job in calls.values()) == expected
    assert len(logs) <= 4 and all(tip.seq < 10 for tip in logs)
