"""The races' harness, with par as its only contender. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

RACE = Path(__file__).resolve().parents[1] / "benchmarks" / "race"
ONLY_PAR = ["-c", "par", "--python", f"par={sys.executable}"]
pytestmark = pytest.mark.real


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=RACE, capture_output=True, text=True)


@pytest.mark.release
def test_a_quick_race_saves_verified_samples_and_resumes(tmp_path):
    saved = tmp_path / "results.json"
    race = ["race.py", "--quick", *ONLY_PAR, "--json", saved, "-w", "paced", "tls", "cold"]
    done = python(*race)
    assert done.returncode == 0, done.stderr
    assert "CPU per turn over TLS" in done.stdout and "speed.svg" not in done.stdout
    results = json.loads(saved.read_text())
    assert [len(samples["par"]) for samples in results["samples"].values()] == [1, 1, 1]

    results["samples"]["cold"]["par"].clear()
    saved.write_text(json.dumps(results))
    resumed = python(*race, "--resume")
    assert [line.partition(":")[0] for line in resumed.stderr.splitlines()] == ["round 1 cold par"]


@pytest.mark.release
def test_a_quick_durable_race_runs_on_both_stores_and_resumes(tmp_path):
    saved = tmp_path / "durable.json"
    workloads = ["sqlite-steps", "sqlite-idle", "postgres-backlog-100", "postgres-turn"]
    race = ["durable.py", "--quick", *ONLY_PAR, "--json", saved, "-w", *workloads]
    done = python(*race)
    assert done.returncode == 0, done.stderr
    assert "SQLite: CPU per step" in done.stdout and "PostgreSQL: rate of two workers" in done.stdout
    results = json.loads(saved.read_text())
    assert results["samples"]["postgres-backlog-100"]["par"][0]["server_cpu_ms"] > 0

    results["samples"]["sqlite-steps"]["par"].clear()
    saved.write_text(json.dumps(results))
    resumed = python(*race, "--resume")
    assert [line.partition(":")[0] for line in resumed.stderr.splitlines()] == ["round 1 sqlite-steps par"]


@pytest.mark.parametrize(("effects", "refused"), [("-1 2 0 1", False), ("0 1 1 2", True), ("0 2", True)])
def test_a_backlog_counts_only_with_each_effect_once(tmp_path, effects, refused):
    (tmp_path / "effects").write_text(effects)
    done = python("-c", "import durable, sys; durable.verify_effects(durable.Path(sys.argv[1]), 3)", tmp_path)
    assert (bool(done.returncode), "once each" in done.stderr) == (refused, refused)


@pytest.mark.parametrize(("claim", "seen"), [("tls=True", "'tls_requests': 0"), ("pace_ms=1", "'pauses': 0")])
def test_a_sample_that_did_easier_work_is_refused(claim, seen):
    script = f"""
import sys, race
from contextlib import ExitStack
from dataclasses import replace
verify = race.verify
race.verify = lambda load, stats: verify(replace(load, {claim}), stats)
with ExitStack() as stack:
    race.prepare(stack, "par", sys.executable, "stream", race.Load(1, 1, warmup=0, chunks=3), 60)()
"""
    assert seen in python("-c", script).stderr.partition("the server saw")[2]


def test_the_table_and_the_chart_compare_medians_with_the_best_peer(tmp_path):
    rates = {"par": 400, "openai_agents": 50, "langgraph": 20, "pydantic_ai": 10, "agno": 100}
    fanout = {
        name: [{"turns_per_s": rate * luck, "peak_rss_mb": 4000 / rate} for luck in (9, 1, 0.5)]
        for name, rate in rates.items()
    }
    results = {"machine": "m", "storage": "sqlite", "quick": False, "failures": [], "samples": {"fanout": fanout}}
    results["versions"] = {name: {} for name in rates}
    saved = tmp_path / "results.json"

    def verdicts():
        saved.write_text(json.dumps(results))
        rows = python("report.py", saved).stdout.splitlines()[2:4]
        return [[cell.strip() for cell in row.split("|")[-4:-1]] for row in rows]

    assert verdicts() == [["4", "≥ 8", "no"], ["0.25", "≤ 0.5", "yes"]]
    bars = ElementTree.fromstring(python("chart.py", saved).stdout).findall("{*}rect")
    widths = [float(bar.get("width")) for bar in bars[:5]]
    assert [width / widths[0] * 400 for width in widths] == pytest.approx(list(rates.values()), rel=0.02)

    fanout["agno"].clear()
    assert verdicts() == [["8", "≥ 8", "yes (provisional)"], ["0.125", "≤ 0.5", "yes (provisional)"]]


def test_par_is_sound_after_a_cancel():
    done = python("stress.py", *ONLY_PAR, "-s", "cancel")
    assert (done.returncode, json.loads(done.stdout)["sound"]) == (0, True)
