"""`par check` and `par plugins`."""

from pathlib import Path

from support.cli import par

TRAP = {"acme.py": "open('imported', 'w').close()\nraise RuntimeError('boom')"}


def test_check_shows_who_provides_what_and_from_which_file(staged):
    Path("test.toml").write_text('[services.session_storage]\nuse = "memory"')
    words = ("-c", "compose.toml", "check", "-c", "test.toml", "--set", "plugins.basic_tools={}")
    report = par(*words, "--json").json
    mounts = {mount["name"]: (mount["use"], mount["distribution"], mount["file"]) for mount in report["mounts"]}
    assert mounts["events"] == ("bus", "par-host", "defaults")
    assert mounts["session_storage"] == ("memory", "par-host", "test.toml")
    assert mounts["stage"] == ("support.cli:stage", None, "compose.toml")
    assert mounts["basic_tools"] == ("basic_tools", "par-host", "overrides")
    assert report["agents"] == [{"name": "assistant", "model": "stage/model", "tools": ["say"]}]
    assert Path("stopped").exists()
    shown = par(*words)
    row = next(line.split() for line in shown.out.splitlines() if line.startswith("services.session_storage"))
    assert (shown.code, row[1], row[2], row[-1]) == (0, "memory", "par-host", "test.toml")


def test_check_needs_no_agents_service():
    Path("compose.toml").write_text("services.agents.enabled = false\nservices.workflows.enabled = false")
    assert par("check", "--json").json["agents"] == []


def test_check_lists_every_fault_of_the_file():
    Path("compose.toml").write_text('[plugins.retyr]\n[plugins.retry]\nmax_attempts = "many"')
    outcome = par("check", "--json")
    faults = {fault["key"]: fault for fault in outcome.json["error"]["faults"]}
    assert (outcome.code, set(faults)) == (2, {"plugins.retyr", "plugins.retry.max_attempts"})
    assert "compose.toml: plugins.retyr: " in outcome.err
    assert "Traceback" not in outcome.err


def test_check_lists_every_fault_of_every_agent(staged):
    Path("more.toml").write_text('[agents.other]\nmodel = "nobody/m"\ntools = ["sya"]\noptions.retry.tries = 1')
    outcome = par("check", "--json", "-c", "compose.toml", "-c", "more.toml", "--set", "agents.assistant.model=x/m")
    assert outcome.code == 2
    assert {(fault["file"], fault["key"]) for fault in outcome.json["error"]["faults"]} == {
        ("overrides", "agents.assistant.model"),
        ("more.toml", "agents.other.model"),
        ("more.toml", "agents.other.tools"),
        ("more.toml", "agents.other.options"),
    }


def selected(outcome):
    assert outcome.code == 0
    return {(row["group"].removeprefix("par_host."), row["name"]) for row in outcome.json if row["selected"]}


def test_plugins_imports_none_even_if_selected(install):
    install("[par_host.plugins]\non = acme:on\noff = acme:off\npinned = acme:pinned", TRAP)
    Path("compose.toml").write_text('[plugins.mine]\nuse = "on"\n[plugins.other]\nuse = "acme:pinned"')
    outcome = par("plugins", "--json", "--set", "plugins.retry.enabled=false")
    assert {name for group, name in selected(outcome) if group == "plugins"} == {"on", "pinned"}
    off = {"name": "off", "group": "par_host.plugins", "distribution": "acme", "version": "1.2", "selected": False}
    assert off in outcome.json
    assert ["on", "par_host.plugins", "acme", "1.2", "yes"] in [row.split() for row in par("plugins").out.splitlines()]
    assert not Path("imported").exists()


def test_plugins_works_with_no_composition_or_a_faulty_one():
    defaults = selected(par("plugins", "--json"))
    assert ("services.session_storage", "sqlite") in defaults
    assert ("services.session_storage", "memory") not in defaults
    for text in ("not toml", "[plugins.absent]"):
        Path("compose.toml").write_text(text)
        outcome = par("plugins", "--json")
        assert (selected(outcome), outcome.err.startswith("warning: compose.toml")) == (defaults, True)
