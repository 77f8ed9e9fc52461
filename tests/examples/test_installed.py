"""The examples as a third party's packages: built, installed beside the par-host wheel, and tested there."""

import json
import os
import shutil
import tomllib

import pytest

from support.packaging import ROOT, built_wheel, uv_venv
from support.postgres import postgres_dsn
from support.redis import redis_program, redis_server

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder, needs = tmp_path_factory.mktemp("examples"), set()
    litter = shutil.ignore_patterns("build", "*.egg-info")
    sources = [shutil.copytree(EXAMPLES / name, folder / name, ignore=litter) for name in ("audit", "redis_store")]
    for source in sources:
        file = tomllib.loads((source / "pyproject.toml").read_text())
        project = file["project"]
        needs |= {
            *file["build-system"]["requires"],
            *project["dependencies"],
            *project["optional-dependencies"]["test"],
        }
    venv = uv_venv(tmp_path_factory, f"{built_wheel(tmp_path_factory)}[postgres]", *needs - {"par-host"})
    return venv.install("--no-index", "--no-deps", "--no-build-isolation", *sources)


def own_tests(venv, name, **env):
    """Run from a copy without the package's source, so that only the installed one can be imported."""
    shutil.copytree(EXAMPLES / name / "tests", "tests")
    shutil.copy(EXAMPLES / name / "pyproject.toml", ".")
    env["PYTHONDONTWRITEBYTECODE"] = ""  # or each process that the tests start would compile everything again
    return venv.run("pytest", "-v", "--basetemp", "temporary", "tests", env=env).stdout


@pytest.mark.release
def test_the_redis_store_passes_its_tests(venv):
    output = own_tests(venv, "redis_store", PATH=f"{redis_program().parent}{os.pathsep}{os.defpath}")
    assert "TestStorage::" in output and "TestSessions::" in output and "SKIPPED" not in output


@pytest.mark.release
def test_the_audit_plugin_passes_its_tests_on_every_store(venv, tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        stores = [{"use": "postgres", "dsn": postgres_dsn()}, {"use": "redis", "url": server.url}]
        output = own_tests(venv, "audit", AUDIT_TEST_STORES=json.dumps(stores))
    for store in ("memory", "sqlite", "jsonl", "postgres", "redis"):
        assert f"test_every_outcome_is_counted[{store}] PASSED" in output
    assert "TestPlugin::" in output and "SKIPPED" not in output


@pytest.mark.release
def test_par_audit_reports_on_par_run(venv, tmp_path):
    composition = '[plugins.audit]\n[providers.mock]\n[agents.assistant]\nmodel = "mock/any"\n'
    (tmp_path / "compose.toml").write_text(composition)
    assert "Count the model and tool calls" in venv.run("par", "--help").stdout
    venv.run("par", "run", "assistant", "Hello")
    assert venv.run("par", "audit").stdout.split() == ["1", "model", "mock/any", "ok"]
    missing = venv.run("par", "audit", "nowhere", check=False)
    assert missing.returncode and "nowhere" in missing.stderr and "Traceback" not in missing.stderr
