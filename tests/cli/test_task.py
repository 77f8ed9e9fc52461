import time
from pathlib import Path

import pytest

from support.cli import HOSTILE, STAGE, par, par_process, wait_for

COMPOSITION = f"""{STAGE}
[plugins.traces]
use = "support.task_tools:tools"

[services.tasks]
poll_interval = 0.02

[services.workflows]
poll_interval = 0.02

[workflows.greet]
steps = [{{ tool = "say", args = {{ text = "Hello {{{{name}}}}" }} }}]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("compose.toml").write_text(COMPOSITION)


def submit(id, line):
    outcome = par("task", "submit", "--id", id, *line.split())
    assert (outcome.code, outcome.out) == (0, f"{id}\n"), outcome.err


def reaches(id, status):
    deadline = time.monotonic() + 30
    while (record := par("task", "status", id, "--json").json)["status"] != status:
        assert time.monotonic() < deadline, record
        time.sleep(0.03)
    return record


def test_submit_only_stores():
    submit("a", "--tool pay --input name=paid --priority 7 --scope ana")
    submit("b", "--workflow greet --input name=Bo --at 2100-01-01T00:00Z --depends-on a --scope ana")
    assert not Path("paid").exists()
    listed = {record["id"]: record for record in par("task", "list", "--json").json}
    assert (listed["a"]["status"], listed["a"]["task"]["priority"]) == ("scheduled", 7)
    assert (listed["b"]["status"], listed["b"]["task"]["start_at"]) == ("pending", 4102444800000)
    assert "tool pay" in par("task", "list", "--status", "scheduled").out
    assert "a (all_success)" in par("task", "status", "b").out
    assert "no task 'a'" in par("task", "cancel", "a", "--scope", "bo").err
    assert par("task", "cancel", "a", "--json").json["status"] == "cancelled"
    assert "Nothing changed" in par("task", "cancel", "a").err


@pytest.mark.parametrize(
    ("words", "code", "out", "err"),
    [
        (["--agent", "assistant", "--prompt", "{{x}}"], 0, "{{x}}\n", "[task] task_"),
        (["--workflow", "greet", "--input", "name=Bo"], 0, "Hello Bo\n", "[task]"),
        (["--agent", "assistant", "--prompt", "fail"], 1, "", "The task is failed"),
        (["--approval", HOSTILE], 3, "", "par approvals approve --resume"),
        (["--tool", "sya"], 2, "", "Did you mean 'say'?"),
        (["--workflow", "greet"], 2, "", "needs the input 'name'"),
        (["--tool", "say", "--at", "soon"], 2, "", "is not a time"),
        (["--tool", "say", "--delay", "nan"], 2, "", "delay"),
    ],
)
def test_submit_and_wait(words, code, out, err):
    outcome = par("task", "submit", "--wait", *words)
    assert (outcome.code, outcome.out, err in outcome.err) == (code, out, True), outcome.err
    assert "\x1b" not in outcome.err + par("task", "list").out


@pytest.mark.real
def test_tasks_outlive_a_killed_worker():
    Path("hold").touch()
    submit("pay", "--tool pay --input name=paid --retries 3")
    submit("look", "--tool look --input name=looked")
    submit("ask", "--approval Ship?")
    submit("last", "--tool pay --input name=shipped --depends-on pay --depends-on look --depends-on ask")
    with par_process("worker") as worker:
        wait_for("paid")
        wait_for("looked")
        [approval] = reaches("ask", "waiting_input")["approvals"]
        worker.kill()
    Path("hold").unlink()
    with par_process("worker") as worker:
        assert reaches("look", "completed")["output"] == "looked"
        run_id = reaches("pay", "suspended")["run_id"]
        assert f"par workflow resolve {run_id} tool skip" in par("task", "status", "pay").err
        assert par("workflow", "resolve", run_id, "tool", "skip").code == 0
        reaches("pay", "completed")
        assert not Path("shipped").exists()
        assert par("approvals", "approve", approval, "--resume").code == 0
        reaches("last", "completed")

        Path("hold").touch()
        submit("stuck", "--tool pay --input name=stuck")
        wait_for("stuck")
        assert par("task", "cancel", "stuck", "--json").json["status"] == "cancelled"
        worker.terminate()
        assert "[task] last completed" in worker.communicate(timeout=30)[1].decode()
    assert [Path(name).read_text() for name in ("paid", "looked", "shipped")] == ["x", "xx", "x"]


@pytest.mark.real
def test_a_worker_finishes_the_task_of_a_killed_submitter():
    Path("hold").touch()
    with par_process("task", "submit", "--id", "t", "--tool", "look", "--input", "name=looked", "--wait"):
        wait_for("looked")
    Path("hold").unlink()
    with par_process("worker"):
        assert reaches("t", "completed")["output"] == "looked"
