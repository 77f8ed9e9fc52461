"""What was released keeps working, and the check of that can fail."""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import par_host

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "surface.py")))
RELEASED = script.RELEASED.read_text(encoding="utf-8").splitlines()
PRELUDE = "from dataclasses import dataclass\nfrom typing import *\nfrom pydantic import BaseModel\n"


def test_nothing_released_is_broken():
    found = script.breaks(RELEASED, script.surface())
    changes = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    upgrading = changes.split("###")[1] if "## Unreleased" in changes else ""
    names = {each: each.removeprefix("config ").split()[0].removeprefix("par_host.") for each in found}
    found = [each for each, name in names.items() if f"`{name}`" not in upgrading]
    assert not found, "Keep these working, or name each with its upgrade step in CHANGELOG.md."


def test_changes_to_the_real_package_are_seen(monkeypatch):
    monkeypatch.delattr(par_host.Host, "erase")
    monkeypatch.setattr(par_host.ModelProvider, "warm", lambda self: None, raising=False)
    monkeypatch.setattr(par_host, "PLUGIN_API", 0)
    monkeypatch.setattr(par_host, "DEFAULT_SCOPE", "main")
    monkeypatch.setattr(par_host.TurnEnded, "type", "turn/over")
    monkeypatch.setattr("par_plugins.server.api.workflows.table", [])
    installed = [point for point in par_host.installed_plugins() if point.name not in ("retry", "chat")]
    monkeypatch.setattr(par_host, "installed_plugins", lambda: installed)
    assert set(script.breaks(RELEASED, script.surface())) >= {
        "par_host.Host.erase is gone",
        "par_host.ModelProvider.warm is newly required",
        "plugin API is no longer: runs 1",
        "entry point par_host.plugins retry is gone",
        "config plugins.retry is gone",
        "par chat is gone",
        'par_host.DEFAULT_SCOPE is no longer: is "default"',
        'par_host.TurnEnded is no longer: type "turn/ended"',
        "route GET /api/workflows is gone",
    }


def lines(source):
    """Of what the source defines: `x`, a `Config`, or arguments given to `add`."""
    parser = argparse.ArgumentParser()
    names = {"__name__": __name__, "add": parser.add_argument}
    exec(PRELUDE + source, names)
    if "Config" in names:
        return ["x: table", *script.describe_config("x", names["Config"])]
    return list(script.describe("x", names["x"]) if "x" in names else script.describe_command("x", parser))


PROTOCOL, CONFIG, RECORD = "class x(Protocol):\n a: int", "class Config(BaseModel):\n a: ", "@dataclass\nclass x:\n "


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("def x(a): ...", "def x(b): ...", "x(a) is gone"),
        ("def x(a, b): ...", "def x(b, a): ...", "x(a) is no longer: position 1"),
        ("def x(a): ...", "def x(*, a): ...", "x(a) is no longer: position 1"),
        ("def x(a=1): ...", "def x(a): ...", "x(a) is newly required"),
        ("def x(a=1): ...", "def x(a=2): ...", "x(a) is no longer: default 1"),
        ("x = Literal['p', 'q']", "x = Literal['p']", "x is no longer: takes q"),
        (CONFIG + "int = 1", CONFIG + "int = 2", "x.a is no longer: default 1"),
        ("add('--a', default=1)", "add('--a', default=2)", "x --a is no longer: default 1"),
        ("def x(): ...", "def x(*, a): ...", "x(a) is newly required"),
        ("def x(): ...", "async def x(): ...", "x is no longer: function"),
        (RECORD + "a: int", RECORD + "b: int", "x.a is gone"),
        (RECORD + "a: int", RECORD + "a: int; b: int", "x(b) is newly required"),
        (PROTOCOL, PROTOCOL + "; b: int", "x.b is newly required"),
        (PROTOCOL, PROTOCOL + "\n def b(self): ...", "x.b is newly required"),
        (CONFIG + "int = 1", CONFIG + "int", "x.a is newly required"),
        (CONFIG + "int; b: int = 1", CONFIG + "int", "x.b is gone"),
        (CONFIG + "Literal['p', 'q']", CONFIG + "Literal['p']", "x.a is no longer: takes q"),
        ("add('--a')", "add('--b')", "x --a is gone"),
        ("add('--a')", "add('--a', required=True)", "x --a is newly required"),
        ("add('--a', action='store_true')", "add('--a')", "x --a is no longer: switch"),
        ("add('a', nargs='?')", "add('a')", "x #1 is newly required"),
    ],
)
def test_a_break_is_caught(old, new, broken):
    assert broken in script.breaks(lines(old), lines(new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def x(a): ...", "def x(a=1, b=2, *, c=3): ..."),
        ("def x(a, /): ...", "def x(b, /): ..."),
        ("def x(*, a, b): ...", "def x(b, a): ..."),
        (RECORD + "a: int", RECORD + "a: int; b: int = 1\n def c(self, d): ..."),
        (CONFIG + "int", "class Inner(BaseModel):\n c: int\n" + CONFIG + "int = 1; b: Inner | None = None"),
        ("add('--a')", "add('-a', '--a'); add('b', nargs='*')"),
    ],
)
def test_an_addition_passes(old, new):
    assert script.breaks(lines(old), lines(new)) == []


def test_a_new_protocol_passes():
    assert script.breaks(["y: value"], ["y: value", *lines(PROTOCOL)]) == []


def api(sent, received):
    def part(fields):
        properties = {name.strip("?"): {"type": kind} for name, kind in fields.items()}
        schema = {"properties": properties, "required": [name for name in fields if "?" not in name]}
        return {"content": {"application/json": {"schema": schema}}}

    operation = {"operationId": "x", "parameters": [], "requestBody": part(sent), "responses": {"200": part(received)}}
    return list(script.describe_api({"paths": {"/x": {"post": operation}}}))


@pytest.mark.parametrize(
    ("sent", "received", "broken"),
    [
        ({"a?": "string", "c?": "string"}, {"b": "string", "d": "string"}, []),
        ({"a": "string", "c": "string"}, {"b": "string"}, ["route POST /x body.c is newly required"]),
        ({"a": "integer"}, {"b": "string"}, ["route POST /x body.a is no longer: string"]),
        ({"a": "string"}, {"b?": "string"}, ["route POST /x 200.b is no longer: always there"]),
        ({"a": "string"}, {}, ["route POST /x 200.b is gone"]),
    ],
)
def test_a_route_may_grow_but_not_break(sent, received, broken):
    assert script.breaks(api({"a": "string"}, {"b": "string"}), api(sent, received)) == broken


@pytest.mark.real
def test_a_default_host_leaves_the_rare_types_for_later_and_every_name_resolves():
    code = "import par_host, sys; par_host.Host.from_dict({}); print(*sys.modules)"
    code += "; from par_host import *; print(*sys.modules)"
    before, after = map(str.split, subprocess.check_output([sys.executable, "-c", code], text=True).splitlines())
    assert {*after} - {*before} >= {f"par_host.{module}" for module in par_host._LATER}
