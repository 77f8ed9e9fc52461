"""From `par plugin new` to a working plugin, with par-host installed from its wheel, and with no pip or pytest.

The only index is a server on 127.0.0.1. It offers this environment's packages, and a decoy par-host 99.
"""

import json
import os
import re
import shutil
import sys
import threading
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pytest

from par_host import ParError, installed_plugins
from par_plugins.commands.plugin import probe
from par_plugins.commands.plugin.this_host import pins
from support.cli import PAR
from support.packaging import Venv, built_wheel, call

pytestmark = pytest.mark.real
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
release = partial(pytest.param, marks=pytest.mark.release)


def offer(shelf, name, version, contents=None, requires=(), tag="py3-none-any"):
    stem = f"{name.replace('-', '_')}-{version}"
    if contents is None:
        metadata = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
            *(f"Requires-Dist: {r}" for r in requires),
        ]
        contents = {
            f"{stem}.dist-info/METADATA": "\n".join(metadata),
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{stem}.dist-info/RECORD": "",
        }
    (shelf / name).mkdir(exist_ok=True)
    with zipfile.ZipFile(shelf / name / f"{stem}-{tag}.whl", "w") as wheel:
        for path, data in contents.items():
            wheel.writestr(path, data)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """The variables that point uv at it. With them comes the list of paths that it was asked for."""
    shelf, asked = tmp_path_factory.mktemp("index"), []
    for name in [*(pin.partition("==")[0] for pin in pins()), "setuptools"]:
        found = distribution(name)
        files = [file for file in found.files if file.suffix != ".pyc" and ".." not in file.parts]
        tag = found.read_text("WHEEL").rpartition("Tag: ")[2].split()[0]
        offer(shelf, name, found.version, {str(file): file.read_binary() for file in files}, tag=tag)
    offer(shelf, "par-host", "99")
    offer(shelf, "pluggy", "99")  # empty, so a check that took the newest version would fail
    offer(shelf, "other-plugin", "1", requires=["par-host[testing]"])

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

        def handle(self):
            with suppress(ConnectionError):  # uv hangs up once it has a wheel's metadata
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=shelf)) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        variables = dict.fromkeys(("UV_DEFAULT_INDEX", "UV_INDEX"), url)
        variables |= {"UV_NO_CONFIG": "1"}
        variables |= {"UV_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "no_proxy": "127.0.0.1"}
        assert UV, "These tests need uv, which the dev extra installs."
        yield variables | {"PATH": str(Path(UV).parent)}, asked
        server.shutdown()


@pytest.fixture
def env(index):
    variables, asked = index
    asked.clear()
    yield variables
    assert not [path for path in asked if "par_host-99" in path], "The decoy was fetched."


@pytest.fixture(scope="module")
def venv(tmp_path_factory, index):
    folder = tmp_path_factory.mktemp("venv")
    call(UV, "venv", "--python", sys.executable, folder, env=index[0])
    pluggy = f"pluggy=={distribution('pluggy').version}"
    call(UV, "pip", "install", "--python", folder, "--compile", built_wheel(tmp_path_factory), pluggy, env=index[0])
    return Venv(folder)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def ask_in_every_way(name):
    """For par-host: in another spelling, with an extra, and through a dependency."""
    edit(f"{name}/pyproject.toml", 'dependencies = ["par-host', 'dependencies = ["other-plugin", "Par_Host[testing]')


def failure(env):
    done = call(PAR, "plugin", "check", "acme", "--json", env=env, check=False)
    assert done.returncode == 1, done.stderr
    error = json.loads(done.stdout)["error"]
    assert error["remedy"] in done.stderr
    return error["code"], done.stderr


@pytest.mark.parametrize(
    ("kind", "contract", "prompt", "shown"),
    [
        ("feature", "PluginContract", [], "Hello, Ana!"),
        release("storage", "StorageContract", ["--set", "agents.assistant.tools=[]"], "Done"),
        release(
            "provider", "ModelProviderContract", ["--set", "agents.assistant.model=my-provider/echo"], "You said: Hi"
        ),
    ],
)
def test_new_then_check_then_one_line(kind, contract, prompt, shown, venv, env):
    name = f"my-{kind}"
    made = json.loads(venv.run("par", "plugin", "new", name, "--kind", kind, "--json").stdout)
    if kind == "feature":
        ask_in_every_way(name)
    checked = json.loads(venv.run("par", "plugin", "check", name, "--json", env=env).stdout)
    assert contract in checked["contracts"]
    assert [point["name"] for point in checked["entry_points"]] == [name]
    assert {path.name for path in Path(name).iterdir()} == {Path(file).parts[0] for file in made["files"]}
    assert sum(path.is_file() for path in Path(name).rglob("*")) == len(made["files"])

    call(UV, "pip", "install", "--python", venv.folder, "--no-deps", f"./{name}", env=env)
    tool = '{tool = "my_feature_greet", arguments = {name = "Ana"}}, ' * (kind == "feature")
    rest = f'[providers.mock]\nreplies = [{tool}"Done"]\n[agents.assistant]\nmodel = "mock/x"\ntools = ["*"]'
    Path("compose.toml").write_text(f"{made['compose']}\n{rest}")
    said = venv.run("par", "run", "Hi", "--session", "s", *prompt).stdout
    if kind == "storage":
        assert [path.name for path in Path().glob(".par/*.db")] == ["my_storage.db"]
    else:
        said = venv.run("par", "sessions", "show", "s").stdout
    assert shown in said


def test_without_uv_it_says_how_to_get_it(venv):
    venv.run("par", "plugin", "new", "acme")
    done = call(venv.folder / "bin/par", "plugin", "check", "acme", env={"PATH": os.devnull}, check=False)
    assert done.returncode and "pip install uv" in done.stderr


@pytest.mark.release
def test_a_checkout_gives_this_par_host_to_whoever_asks(env):
    """The other successes start from the wheel."""
    call(PAR, "plugin", "new", "acme")
    ask_in_every_way("acme")
    assert "acme-0.1.0-py3-none-any.whl is ready" in call(PAR, "plugin", "check", "acme", env=env).stdout


@pytest.mark.release
@pytest.mark.parametrize(("key", "code"), [("dependencies", "install_failed"), ("requires", "build_failed")])
def test_a_version_that_only_the_index_has_is_not_fetched(key, code, env):
    call(PAR, "plugin", "new", "acme")
    edit("acme/pyproject.toml", f"{key} = [", f'{key} = ["par-host[testing]>=99", ')
    found, said = failure(env)
    assert found == code
    assert ">=99" in said


@pytest.mark.parametrize(
    ("path", "old", "new", "code", "named"),
    [
        release("pyproject.toml", '"par_host.plugins"', '"parhost.plugins"', "no_entry_point", "project.entry-points"),
        release("src/acme/__init__.py", "\n\n", "\nimport acme.stale\n", "load_failed", "No module named 'acme.stale'"),
        ("src/acme/__init__.py", "    # The model", "    1 / 0  #", "test_failed", "ZeroDivisionError"),
        release(
            "tests/test_contract.py", "class TestContract", "class Contract", "no_contract", "No contract test ran"
        ),
        release(
            "tests/test_own.py", "import acme", "import pytest; pytest.importorskip('gone')", "test_skipped", "test_own"
        ),
        release("pyproject.toml", "testpaths", 'addopts = "-k own"\ntestpaths', "test_skipped", "TestContract::test_"),
    ],
    ids=["no entry point", "stale module", "broken", "no contract", "skipped", "deselected"],
)
def test_a_broken_package_fails(path, old, new, code, named, env):
    call(PAR, "plugin", "new", "acme")
    Path("acme/build/lib/acme").mkdir(parents=True)
    Path("acme/build/lib/acme/stale.py").touch()
    # Whatever else is wrong, this passes only against the wheel.
    edit("acme/pyproject.toml", "testpaths", 'pythonpath = ["src"]\ntestpaths')
    Path("acme/tests/test_own.py").write_text("import acme\ndef test_it(): assert 'site-packages' in acme.__file__")
    edit(f"acme/{path}", old, new)
    found, said = failure(env)
    assert found == code
    assert named in said


def test_a_loader_is_an_entry_point_that_loads():
    loader = next(point for point in installed_plugins() if point.group == "par_host.loaders")
    assert probe._load(loader) is None
    with pytest.raises(ParError, match="not a loader"):
        probe._load(replace(loader, target="math:pi"))


ANSWER = """
import json

def answer(reply, request):
    blocks = [{"type": "text", "text": reply.text}] * bool(reply.text)
    for call in reply.tool_calls:
        blocks.append({"type": "tool_use", "id": call.provider_id, "name": call.name})
        blocks[-1]["input"] = json.loads(call.arguments)
    stop = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[reply.finish]
    usage = {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": stop, "usage": usage}
"""


@pytest.mark.release
@pytest.mark.parametrize(
    ("kind", "built_in", "contract"),
    [
        ("provider", "par_providers.models.anthropic", "ModelProviderContract"),
        ("storage", "par_providers.storage.jsonl", "StorageContract"),
        ("feature", "par_plugins.file_tools", "PluginContract"),
    ],
)
def test_a_built_in_passes_as_a_package_of_its_own(kind, built_in, contract, env):
    """Nothing changes in the copy but the name of its package."""
    call(PAR, "plugin", "new", "acme", "--kind", kind)
    for file in Path(import_module(built_in).__file__).parent.glob("*.py"):
        text = file.read_text(encoding="utf-8").replace(built_in, "acme")
        assert not re.search("par_providers|par_plugins", text), f"{file} leans on another built-in."
        Path("acme/src/acme", file.name).write_text(text, encoding="utf-8")
    edit("acme/pyproject.toml", "acme:start", f"acme:{built_in.rpartition('.')[2]}")
    if kind == "provider":
        edit("acme/tests/test_contract.py", "class TestContract", f"{ANSWER}\nclass TestContract")
        edit("acme/tests/test_contract.py", '("text_deltas",)', "()")  # That fake server answers in one piece.
    checked = json.loads(call(PAR, "plugin", "check", "acme", "--json", env=env).stdout)
    assert checked["contracts"] == [contract]
