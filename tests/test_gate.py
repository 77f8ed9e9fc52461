"""A feature that reaches for storage is refused twice: by import-linter, and by the kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from par_host import CompositionError, Host, ParError, SessionStorage, plugin

ROOT = Path(__file__).parent.parent


def test_import_linter_refuses_each_way_in(tmp_path):
    shutil.copytree(ROOT / "plugins" / "par_plugins", "par_plugins", ignore=shutil.ignore_patterns("__pycache__"))
    ways = ["par_host.services.session_storage", "par_providers.storage.memory", "sqlite3"]
    Path("par_plugins/nosy.py").write_text("".join(f"import {module}\n" for module in ways))
    command = [Path(sys.executable).parent / "lint-imports", "--config", ROOT / "pyproject.toml", "--no-cache"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    done = subprocess.run([*command, "--contract", "storage"], env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert [module for module in ways if f"par_plugins.nosy -> {module}" in done.stdout] == ways


@pytest.mark.parametrize("how", ["requires", "optional"])
def test_the_kernel_refuses_a_feature_that_declares_storage(how):
    nosy = plugin(**{how: ["session_storage"]})(lambda ctx: None)
    with pytest.raises(CompositionError, match=r"plugins\.nosy: Only sessions and session_query may require"):
        Host.from_dict({"plugins": {"nosy": {"use": nosy}}})


@pytest.mark.parametrize("key", ["session_storage", SessionStorage])
async def test_the_kernel_gives_it_to_no_feature_and_no_application(key):
    nosy = plugin(requires=["sessions"])(lambda ctx: ctx.get(key))
    with pytest.raises(ParError, match="session_storage"):
        await Host.from_dict({"plugins": {"nosy": {"use": nosy}}}).start()
    async with Host.from_dict({}) as host:
        with pytest.raises(ParError, match="not on the host"):
            host.get(key)
