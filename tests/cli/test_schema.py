"""`par schema`, judged by a validator."""

import tomllib
from pathlib import Path

import jsonschema_rs

from support.cli import par
from support.distributions import Distributions

SOURCE = """
from pydantic import BaseModel, Field, SecretStr
from par_host import plugin
print("noise")

class Part(BaseModel):  # as the mock's is named
    size: int
    token: SecretStr = SecretStr("hunter2")

class Config(BaseModel):
    required: bool = Field(description="Whether it is a must.")
    part: Part = Part(size=1)
    url: str = "https://me:hunter2@example.com"
    child: "Config | None" = None

@plugin(provides="shelves", entries=Part)
def shelf(ctx, config: Config): ...
"""
GOOD = """
extends = ["base.toml"]
services.session_storage = {use = "postgres", pool_size = "${POOL:-2}"}
services.session_storage.path = "x"
services.mine = {use = "unseen:thing", anything = 1}
providers.ollama = {use = "openai", base_url = "${URL}", headers = {a = "b"}, stream_usage = "${USAGE}"}
providers.ollama.timeout = 3
providers.mock.replies = ["text", {tool = "t"}, ["a", {tool = "t", arguments = {a = 1}}]]
plugins.retry = {enabled = false, whatever = 1}
plugins.retry.enabled = "${RETRY}"
plugins.shelf = {required = true, part = {}, child = {part = {size = "${N}"}}}
plugins.own.count = 1
plugins.broken.anything = 1
shelves.top = {size = 2, enabled = true}
agents.a = {temperature = 0.5, tools = ["*"], options = {retry = false}}
"""
WRONG = """
extends = 3
agent.a.model = "x"
agents.a.modle = "x"
agents.a.max_iterations = "many"
services.session_storage.use = "sqlit"
services.session_storage = {use = "memory", path = "x"}
services.session_storage.pth = "x"
providers.ollama = {use = "openai", base_ulr = "x"}
providers.openai.timeout = -1
providers.openai = {use = "mock", timeout = 1}
plugins.retry.enabled = "maybe"
plugins.retry = 3
plugins.basic_tools.anything = 1
plugins.shelf.part.text = "x"
plugins.shelf.child.required = 3
plugins.own.count = "x"
plugins.again = {use = "acme_own:own", cuont = 1}
shelves.top.size = "big"
"""
OWN = """
from pydantic import BaseModel
from par_host import plugin

class Config(BaseModel):
    count: int = 0

@plugin
def own(ctx, config: Config): ...
"""


def test_it_passes_good_layers_and_refuses_wrong_ones(tmp_path, monkeypatch):
    Path("compose.toml").write_text('[plugins.own]\nuse = "acme_own:own"')
    with Distributions(tmp_path / "site", monkeypatch) as site:
        site.install("acme", {"par_host.plugins": {"shelf": "acme:shelf"}}, {"acme": SOURCE, "acme_own": OWN})
        site.install("wreck", {"par_host.plugins": {"broken": "wreck:thing"}}, {"wreck": "raise SystemExit(3)"})
        outcome = par("schema")
    assert outcome.code == 0
    assert "warning: Left out entry point broken = wreck:thing of wreck 1.0" in outcome.err
    assert "Whether it is a must." in outcome.out
    assert "hunter2" not in outcome.out
    jsonschema_rs.meta.validate(outcome.json)
    valid = jsonschema_rs.validator_for(outcome.json).is_valid
    assert [line for line in GOOD.splitlines() if not valid(tomllib.loads(line))] == []
    assert [line for line in WRONG.strip().splitlines() if valid(tomllib.loads(line))] == []


def test_it_needs_no_composition_and_passes_those_that_ship():
    outcome = par("schema")
    assert (outcome.code, outcome.err) == (0, "")
    root = Path(__file__).parents[2]
    for path in (root / "compose.toml", root / "par_host" / "defaults.toml"):
        jsonschema_rs.validate(outcome.json, tomllib.loads(path.read_text()))
