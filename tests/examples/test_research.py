import shutil

import pytest

from par_host import Host
from support.cli import par
from support.packaging import ROOT


@pytest.fixture(autouse=True)
def example(empty_directory, monkeypatch):
    monkeypatch.delenv("PAR_MODEL", raising=False)
    for file in (ROOT / "examples" / "research").glob("*.toml"):
        shutil.copy(file, ".")


def test_it_gathers_waits_for_an_editor_and_summarizes():
    waiting = par("workflow", "run", "research", "--input", "topic=heat pumps", "--run-id", "pumps", "--json")
    [approval] = waiting.json["approvals"]
    assert (waiting.code, approval["tool"]) == (3, "research/review")
    assert par("approvals", "approve", approval["id"]).code != 0
    assert par("approvals", "approve", "--role=editor", approval["id"]).code == 0
    summary = par("workflow", "resume", "pumps").out
    for part in ("background of", "objections to", "cost of", "safety of", "upkeep of"):
        assert f"{part} heat pumps." in summary


def test_the_other_composition_selects_temporal_over_postgres(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://localhost/research")
    assert {"temporal", "postgres"} <= {mount.use for mount in Host.from_file("temporal.toml").mounts}
