"""The simulator runs in processes of its own, since it takes over the clock."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "simulate.py"


def simulate(*arguments):
    done = subprocess.run([sys.executable, SCRIPT, *map(str, arguments)], capture_output=True, text=True)
    assert done.stderr == ""
    return done.returncode, done.stdout


@pytest.mark.real
def test_the_promises_hold_in_the_first_seeds():
    code, output = simulate("--seeds", 300, "--processes", 1)
    assert (code, output.splitlines()[-1]) == (0, "300 seeds, 0 with a violation"), output
    for name in "kill", "drain", "lapse", "lost_ack", "erase", "client calls", "resolved steps", "schedule":
        assert f" {name}," in output


@pytest.mark.real
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(219898, id="a cancelled call counts its sub-agent once"),
        pytest.param(249674, id="a stopping host stores a failure after a short outage"),
        pytest.param(256243, id="a task ends after its run"),
    ],
)
def test_the_promises_hold_in_a_rare_case(seed):
    code, output = simulate("--first", seed, "--seeds", 1, "--processes", 1)
    assert (code, output.splitlines()[-1]) == (0, "1 seeds, 0 with a violation"), output


@pytest.mark.real
def test_a_seed_replays_exactly():
    first, again, other = (simulate("--show", seed)[1] for seed in (9, 9, 10))
    assert first == again != other
    assert "FAULT" in first


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("lost_approval", marks=pytest.mark.real),
        *(
            pytest.param(fault, marks=pytest.mark.release)
            for fault in ("failed_invoke", "second_refund", "broken_erase", "stale_cancel")
        ),
    ],
)
def test_a_fault_that_is_put_back_is_found(fault):
    code, output = simulate("--put-back", fault, "--seeds", 5000)
    assert code == 1 and output.startswith("seed "), output


@pytest.mark.release
def test_a_failure_is_shrunk():
    found = simulate("--put-back", "lost_approval", "--seeds", 5000)[1]
    show = "--put-back", "lost_approval", "--show", found.split(":")[0].split()[1]
    (whole_code, whole), (least_code, least) = simulate(*show), simulate(*show, "--shrink")
    assert whole_code == least_code == 1 and "and then dropped" in least
    assert len(least) < len(whole)
