import sys
from pathlib import Path

import pytest

from support.cli import STAGE


@pytest.fixture
def staged(empty_directory):
    Path("compose.toml").write_text(STAGE)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a distribution as pip would: its entry points, and its files. Each of those starts with `acme`."""

    def install(entry_points, files, name="acme"):
        site = tmp_path / f"site-{name}"
        metadata = {
            f"{name}-1.2.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n",
            f"{name}-1.2.dist-info/entry_points.txt": entry_points,
        }
        for path, text in {**metadata, **files}.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        monkeypatch.syspath_prepend(site)

    yield install
    for module in [module for module in sys.modules if module.startswith("acme")]:
        del sys.modules[module]
