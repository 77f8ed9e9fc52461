"""What `par plugin check` demands of a package's imports and tests, without the cost of building it."""

import json
import sys
from pathlib import Path

import pytest

from par_plugins.commands.plugin import imports
from support.cli import par
from support.packaging import ROOT, call


@pytest.mark.parametrize(
    "source",
    [
        "import par_providers.storage.sqlite",
        "def later():\n    from par_plugins import bash",
        "from par_host import kernel",
        "from par_host.kernel.host import *",
        "from par_host.toolkit.stores.sqlite import SqliteDatabase",
        "from par_host.toolkit.network import _private",
        "from par_host.testing.storage.harness import opened",
        "import par_host as par\npar.kernel.host",
        "from par_host import toolkit\ntoolkit.http",
        "import importlib\nimportlib.import_module('par_providers.bus')",
        "from other_store.client import connect",
    ],
)
def test_a_forbidden_import_is_found(source):
    assert imports.find(source.encode(), ["other_store"])[0] == len(source.splitlines())


def test_public_names_pass():
    assert not imports.find(
        b"import other_store_kin, par_host.testing as t\nt.LoaderContract, t.__file__", ["other_store"]
    )
    for path in [*ROOT.glob("examples/*/par_*/*.py"), *ROOT.glob("providers/par_providers/storage/jsonl/__init__.py")]:
        assert not imports.find(path.read_bytes().replace(b"par_providers", b"acme"), []), path


def probe(kind, step, *edits, more=""):
    """The error of a step of the check on an edited scaffold, which is made to look installed."""
    par("plugin", "new", "acme", "--kind", kind)
    points = Path("acme/pyproject.toml").read_text().partition("[project.entry-points.")[2].partition("\n\n")[0]
    (info := Path("acme/src/acme-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "RECORD").write_text("acme/__init__.py,,\n")
    (info / "entry_points.txt").write_text("[" + points.replace('"', "") + f"\n{more}")
    for path, old, new in edits:
        text = Path("acme", path).read_text()
        assert old in text
        Path("acme", path).write_text(text.replace(old, new))
    env = {"PYTHONPATH": str(Path("acme/src").resolve()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTEST_PLUGINS"] = "xdist.plugin"  # The check passes an option to it, if it is installed.
    report = Path("report.json").resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("acme")
        call(sys.executable, "-m", "par_plugins.commands.plugin.probe", step, "acme", report, env=env)
    return json.loads(report.read_text()).get("error")


MODULE, TESTS = "src/acme/__init__.py", "tests/test_contract.py"
BESIDE = '{"use": "basic_tools"}\n\n    @pytest.fixture\n    def composition(self): return {"plugins": {"acme": {}}}'


@pytest.mark.release
def test_a_feature_may_not_import_storage():
    error = probe("feature", "load", (MODULE, "Context, plugin", "Context, SessionStorage, plugin"))
    assert error["code"] == "forbidden_import" and "par_host.SessionStorage" in error["message"]


@pytest.mark.real
def test_each_entry_point_needs_the_contract_of_its_kind():
    """The loader has met its own, so only the other is named."""
    error = probe(
        "loader", "test", more="[par_host.services.session_storage]\nhollow = par_providers.storage.memory:memory"
    )
    assert error["code"] == "no_contract"
    assert error["message"].startswith("No StorageContract ran on the entry point hollow")


@pytest.mark.release
@pytest.mark.parametrize(
    ("kind", "edits", "contract"),
    [
        ("feature", [(TESTS, '{"use": "acme"}', BESIDE)], "PluginContract"),
        ("loader", [(TESTS, "acme:load", "par_plugins.documents.loaders.text:load")], "LoaderContract"),
        (
            "storage",
            [(TESTS, '"acme"}', '"memory", }'), (TESTS, "t):\n", "t):\n    lease_life = 0\n")],
            "StorageContract",
        ),
    ],
)
def test_a_contract_that_ran_on_something_else_does_not_count(kind, edits, contract):
    assert probe(kind, "test", *edits)["message"].startswith(f"No {contract} ran on the entry point acme")


@pytest.mark.real
def test_a_skipped_contract_is_named_as_skipped():
    error = probe("feature", "test", ("tests/test_contract.py", "class Test", "@pytest.mark.skip\nclass Test"))
    assert error["code"] == "test_skipped"
