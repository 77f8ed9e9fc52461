import gc
import os
import time
from zlib import crc32

import pytest

GROUPS = {
    "installs": ("test_packaging.py", "extras/", "examples/test_installed.py", "cli/test_plugin_check.py"),  # one wheel
    "local_model": ("local/",),  # one model in memory at a time
}
"""The `real` tests under these paths run in one worker."""
SAMPLED = (
    "cli/test_approvals.py",
    "cli/test_sessions_moving.py",
    "cli/test_workflow.py",
    "inspector/test_inspector.py",
    "local/test_local_server.py",
    "mcp_client/test_oauth.py",
    "mcp_real/test_conformance.py",
    "models/test_ollama_real.py",
    "queries/test_contract.py::TestPostgresBesideItsStoreBehindPgBouncer",
    "signals/test_processes.py",
    "storage/test_postgres_contract.py::TestSessions",
    "storage/test_postgres_contract.py::TestStorageBehindPgBouncer",
    "stores/test_jsonl_sessions.py",
    "stores/test_ledger.py",
    "stores/test_machine.py",
    "stores/test_runs.py",
    "stores/test_shared_rate.py",
    "temporal/test_contract.py",
    "workflows/test_kills.py",
)
"""Of the `real` tests under each of these, `--all` runs a fixed third, and `--release` all."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that need real components")
    parser.addoption("--release", action="store_true", help="run every test, also the exhaustive ones")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests spend a quarter of their time waiting, which one more worker than there are cores fills."""
    return (yield) + 1


def turn(item):
    """Long groups go first, and single tests fill the gaps. The model may still be downloading, so its group waits."""
    group = item.get_closest_marker("xdist_group")
    return (0, group.args[0] == "local_model", group.args[0]) if group else (1,)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for path in SAMPLED:
        slow = [item for item in items if item.nodeid.startswith(f"tests/{path}") and item.get_closest_marker("real")]
        slow = [item for item in slow if not item.get_closest_marker("release")]
        for item in sorted(slow, key=lambda item: crc32(item.nodeid.encode()))[(len(slow) + 2) // 3 :]:
            item.add_marker(pytest.mark.release)
    for item in items:
        if item.get_closest_marker("release"):
            item.add_marker(pytest.mark.real)
        for group, paths in GROUPS.items():
            if item.nodeid.removeprefix("tests/").startswith(paths) and item.get_closest_marker("real"):
                item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=turn)
    if not config.getoption("--release"):
        left_out = "release" if config.getoption("--all") else "real"
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(left_out)])
        items[:] = [item for item in items if not item.get_closest_marker(left_out)]


def pytest_collection_finish():
    """A full collection over all that the tests import would stop a test for longer than its short timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def pass_time(monkeypatch):
    """Sets the clock of the logs forward, so that a deadline can be too far off to pass by itself."""

    def forward(seconds):
        clock = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: clock() + round(seconds * 1e9))

    return forward


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    """Every test runs in a folder of its own, and sees none of the developer's keys, addresses, models or proxies."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL")) or name in ("AZURE_OPENAI_ENDPOINT", "OLLAMA_HOST", "PAR_MODEL"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
