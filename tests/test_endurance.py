"""The scale, growth and soak benchmarks run, and their checks can fail. Their figures are not judged here."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def run(script, arguments):
    return subprocess.run([sys.executable, BENCHMARKS / script, *arguments.split()], capture_output=True, text=True)


@pytest.mark.release
def test_the_scale_benchmark_runs():
    done = run("scale.py", "--size 2 --stores jsonl")
    assert done.stdout.count("growth: turns x10") == 2 and not done.stderr, done.stdout + done.stderr


@pytest.mark.release
def test_the_growth_benchmark_runs():
    done = run("growth.py", "tools events")
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, "", 6), done.stdout + done.stderr


@pytest.mark.release
def test_the_soak_finds_each_planted_leak_and_nothing_else():
    done = run("soak.py", "--minutes 0.01 --warm 0 --leak memory blocks descriptors threads tasks")
    failures = [line.partition(",")[0] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    measures = ["resident MB", "blocks", "descriptors", "threads", "tasks"]
    assert failures == [f"FAILED: not flat: {measure}" for measure in measures], done.stdout + done.stderr
    assert done.returncode == 1 and not done.stderr


def test_their_server_refuses_what_providers_refuse():
    is_valid = runpy.run_path(str(BENCHMARKS / "strict_server.py"))["is_valid"]
    user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    asks = {"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}
    a, b = ({"role": "tool", "tool_call_id": call} for call in "ab")
    assert is_valid([user, asks, a, b, answer, user])
    for rest in ([asks, a], [asks, b, a], [asks, a, user, b], [a], [answer], [{**answer, "content": ""}, user]):
        assert not is_valid([user, *rest])
