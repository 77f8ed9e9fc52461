"""Promises 1 to 3: a short run of the crash campaign. Also that its checks can fail, and that the benchmarks run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from par_host import Message, ToolCall
from par_host.testing.sessions.logs import is_valid_request

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
KINDS = ("turn", "workflow", "task")
BROKEN = """
import os, pickle
from par_host import plugin
from par_providers.storage.memory import MemoryStorage

class Lazy(MemoryStorage):
    '''Acknowledges every write, and saves with every thirtieth.'''
    writes = 0

    async def append(self, lease, batch):
        revision = await super().append(lease, batch)
        self.writes += 1
        if self.writes % 30 == 0:
            with open("draft", "wb") as file:
                pickle.dump((self._sessions, self._waking, self._children, self._records), file)
            os.replace("draft", "saved")
        return revision

@plugin(provides="session_storage")
def lazy(ctx):
    store = Lazy()
    if os.path.exists("saved"):
        with open("saved", "rb") as file:
            store._sessions, store._waking, store._children, store._records = pickle.load(file)
    return store
"""


def campaign(store, kills, *options):
    command = [sys.executable, BENCHMARKS / "crashes.py", "--store", store, "--kills", str(kills), "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": os.getcwd()})
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)


@pytest.mark.real
@pytest.mark.parametrize("store", ["sqlite", "jsonl", "postgres", pytest.param("pgbouncer", marks=pytest.mark.release)])
def test_kills_at_random_moments_break_no_promise(store):
    done, report = campaign(store, 12)
    assert (done.returncode, report["faults"]) == (0, {}), done.stderr
    assert report["totals"]["kills"] == 12
    assert report["kills with a stored, unfinished run of the kind"].keys() >= set(KINDS)
    assert all(report[f"{kind}s"]["acknowledged"] and report[f"{kind}s"]["tool effects"] for kind in KINDS)
    assert any("effect made, result not stored" in report[f"where kills left {kind}s"] for kind in KINDS)


@pytest.mark.real
def test_the_campaign_catches_a_store_that_acknowledges_before_it_writes():
    Path("broken.py").write_text(BROKEN)
    done, report = campaign("broken:lazy", 20, "--processes", "2", "--evidence", "found")
    assert done.returncode == 1 and report["totals"]["kills"] == 20
    assert report["faults"].keys() >= {f"{kind}: effect without a logged call" for kind in KINDS}
    # Chance decides which kind of run loses an answer or repeats a payment.
    of_jobs = {fault.partition(": ")[2] for fault in report["faults"] if fault.startswith(("workflow", "task"))}
    assert of_jobs >= {"accepted work lost", "acknowledged result lost", "tool run twice", "steps out of order"}
    assert report["faults"].keys() & {"turn: acknowledged result lost", "turn: tool run twice"}
    assert [bool(json.loads(file.read_text())["faults"]) for file in Path("found").iterdir()] == [True, True]


def test_the_campaigns_model_refuses_what_providers_refuse():
    user, asks = Message("user"), Message("assistant", tool_calls=(ToolCall("t", id="a"), ToolCall("t", id="b")))
    a, b = Message("tool", call_id="a"), Message("tool", call_id="b")
    assert is_valid_request([user, asks, a, b, user])
    for messages in ([asks, a], [asks, b, a], [asks, a, user, b], [asks, a, b, b], [user, a]):
        assert not is_valid_request(messages)


@pytest.mark.release
def test_the_deletion_benchmark_runs():
    command = [sys.executable, BENCHMARKS / "deletion.py", "--size", "200", "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Deleting" in done.stdout and "Cancelling" in done.stdout


@pytest.mark.release
def test_the_sessions_benchmark_runs():
    done = subprocess.run([sys.executable, BENCHMARKS / "sessions.py", "--size", "200"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "a second" in done.stdout and "peaks at" in done.stdout
