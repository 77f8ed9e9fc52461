"""Two `par worker` processes on one PostgreSQL database."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from par_host import Host
from support.cli import par_process
from support.postgres import postgres_dsn
from support.teller import until

pytestmark = pytest.mark.real

COMPOSITION = """
[services.session_storage]
use = "postgres"
dsn = "DSN"
lease = 2

[services.workflows]
use = "embedded"
poll_interval = 0.1

[plugins.jobs]
use = "jobs:jobs"

[workflows.job]
steps = [
  { approval = "Begin?" },
  { id = "first", tool = "once", args = { what = "first" } },
  { id = "middle", tool = "slow" },
  { tool = "once", args = { what = "{{first}}+{{middle}}" } },
]
"""
JOBS = """
import asyncio, os
from pathlib import Path
from par_host import plugin

def book(what):
    with open("ledger", "a") as ledger:
        print(what, os.getpid(), file=ledger)
    return what

@plugin(requires=["tools"])
def jobs(ctx):
    ctx.on_ready(lambda: Path(f"ready-{os.getpid()}").touch())

    @ctx.tools.register
    async def once(what: str) -> str:
        return book(what)

    @ctx.tools.register(idempotent=True)
    async def slow() -> str:
        is_first = "slow" not in Path("ledger").read_text()
        book("slow")
        if is_first:
            await asyncio.Event().wait()
        return "slow"
"""


def ledger():
    lines = Path("ledger").read_text().splitlines() if Path("ledger").exists() else []
    return [(what, int(pid)) for what, pid in map(str.split, lines)]


async def test_one_is_killed_in_an_idempotent_step_and_the_other_finishes_the_run(monkeypatch, tmp_path):
    Path("compose.toml").write_text(COMPOSITION.replace("DSN", postgres_dsn()))
    Path("jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    env = {"PYTHONPATH": str(tmp_path)}
    with par_process("worker", env=env) as one, par_process("worker", env=env) as two:
        workers = {one.pid: one, two.pid: two}
        until(lambda: all(Path(f"ready-{pid}").exists() for pid in workers))
        async with Host.from_file("compose.toml") as host:
            [approval] = (await host.workflows.run("job", run_id="r")).approvals
            await host.approvals.decide(approval.id, approve=True, by="tester", resume=True)

        until(lambda: len(ledger()) == 2)
        await asyncio.sleep(0.5)  # five looks by the other, which leaves a live worker's run alone
        [_, (_, victim)] = ledger()
        os.kill(victim, signal.SIGKILL)
        assert workers.pop(victim).wait() == -signal.SIGKILL
        [survivor] = workers

        async with Host.from_file("compose.toml") as host, asyncio.timeout(30):
            while (run := await host.workflows.status("r")).status == "running":
                await asyncio.sleep(0.05)
    assert (run.status, run.output) == ("completed", "first+slow")
    assert ledger() == [("first", victim), ("slow", victim), ("slow", survivor), ("first+slow", survivor)]
