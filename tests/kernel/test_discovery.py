import subprocess
import sys
from pathlib import Path

import pytest

from par_host import PLUGIN_API, Host, installed_plugins, plugin
from support.bare import bare, faults_of
from support.distributions import Distributions

HEAD = "from par_host import plugin\n"
WORKING = HEAD + "@plugin(provides='thing')\ndef thing(ctx): return __name__"


def install(site, name, source, target=None):
    return site.install(name, {"par_host.plugins": {"thing": target or f"{name}:thing"}}, {name: source})


async def test_an_unselected_plugin_is_listed_but_never_imported(site):
    install(site, "eager", "open('marker', 'w').close()\nraise RuntimeError")
    async with bare(plugins={"thing": {"enabled": False}}):
        [found] = [found for found in installed_plugins() if found.name == "thing"]
    assert (found.group, found.distribution, found.version) == ("par_host.plugins", "eager", "1.0")
    assert not Path("marker").exists()
    faults_of(bare, plugins={"thing": {}})
    assert Path("marker").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
        ("import not_there", "not_there"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def (", "SyntaxError"),
        ("", "AttributeError"),
        ("def thing(ctx): ...", "not a plugin"),
        (HEAD + "@plugin\ndef thing(ctx, config): ...", "wrong parameters"),
        (HEAD + f"@plugin(api={PLUGIN_API + 1}, yet_unknown=1)\ndef thing(ctx): ...", f"plugin API {PLUGIN_API + 1}"),
    ],
)
def test_a_selected_broken_plugin_is_named_with_distribution_and_entry_point(site, source, cause):
    @plugin(requires=["thing"])
    def user(ctx): ...

    install(site, "broken", source)
    [fault] = faults_of(bare, plugins={"thing": {}, "user": {"use": user}}).values()
    assert "thing = broken:thing of broken 1.0" in fault.cause
    assert cause in fault.cause


def test_a_newer_api_is_refused_in_a_plugin_given_directly():
    @plugin(api=PLUGIN_API + 1)
    def future(ctx): ...

    assert "Upgrade" in faults_of(bare, future)["plugins.future"].remedy


async def test_two_distributions_claiming_a_name_matter_once_it_is_selected(site):
    install(site, "first", WORKING)
    install(site, "second", WORKING)
    assert not bare().mounts
    fault = faults_of(bare, plugins={"thing": {}})["plugins.thing"]
    assert "of first 1.0" in fault.cause
    assert "of second 1.0" in fault.cause
    async with bare(plugins={"thing": {"use": "second:thing"}}) as host:
        assert host.thing == "second"


def test_one_distribution_on_the_path_twice_counts_once(site, tmp_path, monkeypatch):
    install(site, "twice", WORKING)
    Distributions(tmp_path / "ahead", monkeypatch).install("twice", {"par_host.plugins": {"thing": "a:b"}}, version="2")
    assert [found.version for found in installed_plugins() if found.name == "thing"] == ["2"]


async def test_damaged_metadata_harms_no_other_distribution(site, caplog):
    (site.install("damaged", {}) / "entry_points.txt").write_text("[par_host.plugins]\nno equals sign")
    install(site, "sound", WORKING, target="sound : thing [extra]")
    async with bare(plugins={"thing": {}}) as host:
        assert host.thing == "sound"
    assert "damaged" in caplog.text


async def test_a_plugin_beside_the_file_needs_no_packaging(site, write):
    write("app/myapp.py", WORKING)
    write("app/compose.toml", '[plugins.mine]\nuse = "myapp:thing"')
    async with Host.from_file("app/compose.toml") as host:
        assert host.thing == "myapp"


def test_a_child_process_finds_it_too_and_imports_no_web_framework(site):
    install(site, "sound", WORKING)
    script = "import sys, par_host; par_host.Host.from_dict({'plugins': {'thing': {}}}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"sound", "pluggy", "dependency_injector.providers", "importlib_metadata"} <= set(modules)
    assert not {"kernel_probe", "dependency_injector.containers", "starlette", "dotenv"} & set(modules)
