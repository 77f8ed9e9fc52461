"""What is accepted is applied, and what is not applied is refused with a ParError."""

import io
import json
import pkgutil
from pathlib import Path
from typing import ClassVar

import pytest
from pydantic import BaseModel

from par_host import Agent, Event, Host, ParError, RunContext, Schedule, Task, Workflow, installed_plugins, plugin
from par_host.testing import ScriptedModel
from support.bare import faults_of
from support.cli import par

call = ScriptedModel.call


class Style(BaseModel):
    tone: str = "plain"
    size: int = 1


def deaf(ctx, config: Style):
    @ctx.hooks.add
    def prepare_turn(turn):
        turn.instructions += config.tone


def hearing(ctx, config: Style):
    @ctx.hooks.add
    def prepare_turn(turn):
        turn.instructions += tone_of(ctx, turn, config)


def tone_of(ctx, turn, config):
    return ctx.options(turn.run.options, config).tone


def hosting(plugins, model=None, **options):
    agents = {"a": {"model": "mock/m", "tools": ["*"], "options": options}}
    tree = {"services": {"session_storage": {"use": "memory"}}, "plugins": plugins, "agents": agents}
    return Host.from_dict(tree, instances={"providers.mock": model or ScriptedModel()})


@pytest.fixture
def folders():
    for name in "public", "private":
        Path(name).mkdir()
        Path(name, "note.txt").write_text(f"in {name}\n")


def test_every_built_in_says_which_options_it_applies():
    groups = ("par_host.plugins", "par_host.providers", "par_host.services.")
    ours = [one for one in installed_plugins() if one.distribution == "par-host" and one.group.startswith(groups)]
    assert len(ours) > 50
    for one in ours:
        found = pkgutil.resolve_name(one.target)
        assert found.per_run is not None, one
        assert isinstance(found.per_run, bool) or set(found.per_run) <= found.config_type.model_fields.keys(), one


@pytest.mark.parametrize(
    ("name", "table", "given", "said"),
    [
        ("basic_tools", {}, False, "no hook"),
        ("agents", None, {"max_depth": 1}, "agents.max_depth"),
        ("skills", {}, {"builtin_triggers": True}, "may set active"),
        ("file_tools", {}, {"prefix": "x"}, "file_tools.prefix"),
        ("file_tools", {"read_only": True}, {"read_only": False}, "read-only"),
        ("file_tools", {"roots": ["public"]}, {"roots": ["private"]}, "outside"),
        ("file_tools", {}, {"roots": ["absent"]}, "no folder"),
        ("file_tools", {}, {"roots": [".", ".env"]}, "secrets"),
        ("bash", {"roots": ["public"]}, {"roots": ["private"]}, "outside"),
        ("bash", {}, {"policy": "absent_module:policy"}, "absent_module"),
        ("own", {"use": plugin(deaf)}, {"tone": "brief"}, "own.tone"),
        ("own", {"use": plugin(per_run=["tone"])(hearing)}, {"size": 2}, "may set tone"),
    ],
)
async def test_an_option_that_would_be_ignored_is_refused(folders, name, table, given, said):
    async with hosting({} if table is None else {name: table}, **{name: given}) as host:
        [fault] = await host.agents.check("a")
        assert (fault.code, said in str(fault)) == ("invalid_options", True), fault
        with pytest.raises(ParError, match=said):
            await host.agents.invoke("a", "Go")


async def test_a_plugin_that_reads_its_options_need_not_declare_them():
    model = ScriptedModel("Done.")
    async with hosting({"own": {"use": plugin(hearing)}}, model, own={"tone": "brief"}) as host:
        await host.agents.invoke("a", "Go")
    assert model.requests[0].instructions == "brief"


async def test_an_agent_is_confined_by_its_options(folders):
    calls = [
        call("read", path="note.txt"),
        call("read", path="../private/note.txt"),
        call("write", path="n", content=""),
    ]
    model, confined = ScriptedModel(calls, "Done."), {"read_only": True, "roots": ["public"]}
    async with hosting({"file_tools": {}, "bash": {}}, model, file_tools=confined, bash=False) as host:
        await host.agents.invoke("a", "Go")
        for options in confined, False:
            run = RunContext(options={"file_tools": options})
            assert (await host.tools.call("write", {"path": "n", "content": ""}, run=run)).code == "permission_denied"
    offered = {tool.name for tool in model.requests[0].tools}
    assert offered & {"read", "grep", "write", "edit", "bash"} == {"read", "grep"}
    shown = " ".join(message.text for message in model.requests[1].messages)
    assert "in public" in shown and "in private" not in shown and not [*Path().rglob("n")]


async def test_a_tenants_narrowed_folder_is_its_own_and_is_erased(folders):
    async with hosting({"file_tools": {}}) as host:
        run = RunContext(scope="ana", options={"file_tools": {"roots": ["public"]}})
        assert (await host.tools.call("read", {"path": "note.txt"}, run=run)).code == "file_not_found"
        assert (await host.tools.call("ls", {"path": ".."}, run=run)).code == "outside_workspace"
        await host.tools.call("write", {"path": "own.txt", "content": "hers"}, run=run)
        read = await host.tools.call("read", {"path": "public/own.txt"}, run=RunContext(scope="ana"))
        assert "hers" in read.content
        await host.erase("ana")
    assert not [*Path().rglob("own.txt")]


async def test_bash_applies_the_options_of_a_run(folders, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    async with hosting({"bash": {"approval": "never"}}) as host:

        async def run(*argv, **options):
            return await host.tools.call("bash", {"argv": argv}, run=RunContext(options={"bash": options or False}))

        assert json.loads((await run("cat", "note.txt", roots=["public"])).content)["stdout"] == "in public\n"
        assert json.loads((await run("printenv", "COLOUR", pass_env=["COLOUR"])).content)["stdout"] == "red\n"
        assert (await run("touch", "n", policy="read_only")).code == "command_rejected"
        assert (await run("touch", "n", approval="medium")).is_error
        assert (await run("touch", "n")).code == "permission_denied"
    assert not Path("n").exists()


async def test_file_tools_and_bash_are_mounted_twice(folders):
    names = "public", "private"
    mounts = {
        use + name: {"use": use, "roots": [name], "prefix": name} for use in ("file_tools", "bash") for name in names
    }
    async with hosting(mounts) as host:
        for name in names:
            assert f"in {name}" in (await host.tools.call(f"{name}_read", {"path": "note.txt"})).content
            assert f"in {name}" in (await host.tools.call(f"{name}_bash", {"argv": ["cat", "note.txt"]})).content


@pytest.mark.parametrize(
    ("section", "name", "home"),
    [
        ("plugins", "ollama", "[providers.ollama]"),
        ("plugins", "jsonl", '[services.session_storage] with use = "jsonl"'),
        ("plugins", "session_storage", "[services.session_storage]"),
        ("providers", "budget", "[plugins.budget]"),
        ("services", "budget", "[plugins.budget]"),
    ],
)
def test_a_misplaced_plugin_is_told_its_section(section, name, home):
    assert home in faults_of(Host.from_dict, {section: {name: {}}})[f"{section}.{name}"].remedy


def test_check_sees_what_a_worker_would_and_takes_up_no_work():
    Path("only_workers.py").write_text(
        "from par_host import ParError, plugin\n"
        "@plugin\n"
        "def start(ctx):\n"
        "    if ctx.worker:\n"
        "        ctx.on_ready(lambda: open('worked', 'w').close())\n"
        "        ctx.hooks.add(check_setup)\n"
        "def check_setup():\n"
        "    raise ParError('No queue is set.')\n"
    )
    for worker, code, said in ("false", 0, ""), ("true", 2, "No queue is set"), ('"ture"', 2, "worker"):
        Path("compose.toml").write_text(f'worker = {worker}\nplugins.own.use = "only_workers:start"')
        outcome = par("check")
        assert (outcome.code, said in outcome.err) == (code, True), outcome.err
    assert not Path("worked").exists()


class Charged(Event):
    type: ClassVar[str] = "billing/charged"
    cents: int


@pytest.mark.parametrize("model", [Agent, Task, Workflow, Schedule, Charged])
def test_bad_data_for_a_public_model_is_a_par_error(model):
    for make, given in (model.model_validate, 3), (model.model_validate_json, "{"), (model.model_validate_strings, {}):
        with pytest.raises(ParError, match=f"This {model.__name__} is not valid"):
            make(given)


def test_a_wrong_or_changed_event_is_a_par_error():
    with pytest.raises(ParError, match="cents"):
        Charged(cents="many")
    with pytest.raises(ParError, match="frozen"):
        Charged(cents=1).cents = 2


async def test_an_import_takes_bytes_and_refuses_what_is_no_text():
    async with hosting({}) as host:
        await host.sessions.close(await host.sessions.create("s"))
        data = "".join([f"{line}\n" async for line in host.sessions.export("s")]).encode()
        assert (await host.sessions.import_(io.BytesIO(data), id="copy")).header.id == "copy"
        for wrong in Path("s.jsonl"), None, [{}], [b"\xff"], io.TextIOWrapper(io.BytesIO(b"\xff"), "utf-8"):
            with pytest.raises(ParError) as caught:
                await host.sessions.import_(wrong)
            assert caught.value.code == "invalid_export"


@pytest.mark.parametrize("always", [True, False])
async def test_false_is_refused_where_every_hook_runs_anyway(always):
    @plugin(per_run=False)
    def guard(ctx):
        @ctx.hooks.add(always=always)
        async def prepare_turn(turn): ...

    agent = {"model": "mock/echo", "options": {"guard": False}}
    tree = {"providers": {"mock": {}}, "plugins": {"guard": {"use": guard}}, "agents": {"a": agent}}
    async with Host.from_dict(tree) as host:
        assert [fault.code for fault in await host.agents.check("a")] == ["invalid_options"] * always
