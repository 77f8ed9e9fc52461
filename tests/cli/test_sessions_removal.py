"""`par sessions delete`, `par erase`, and what none of these commands may need or start."""

from pathlib import Path

import pytest

from support.cli import par, par_terminal
from support.stored import exports, store

KEEPER = """
from pathlib import Path
from par_host import SessionDeleted, plugin

@plugin(requires=["events"])
async def keeper(ctx):
    @ctx.hooks.add
    async def erase_scope(scope):
        Path("erased").write_text(scope)

    async def deleted(event):
        Path(f"deleted-{event.session_id}").touch()

    ctx.events.subscribe(SessionDeleted, deleted)
"""


@pytest.fixture(autouse=True)
def two_tenants(empty_directory):
    Path("compose.toml").touch()
    store("a", "Ana's secret", scope="user:ana")
    store("b", "Hello", scope="user:ben")


@pytest.fixture
def keeper(install):
    install("[par_host.plugins]\nkeeper = acme:keeper", {"acme.py": KEEPER})
    return "--set", "plugins.keeper={}"


def test_delete_goes_on_past_a_missing_session_and_tells_plugins(keeper):
    outcome = par("sessions", "delete", "typo", "a", "a", *keeper)
    assert (outcome.code, outcome.err.count("par: "), "'typo'" in outcome.err) == (2, 1, True)
    assert (list(exports()), Path("deleted-a").exists()) == (["b"], True)


def test_erase_runs_every_hook_and_leaves_no_text(keeper):
    assert par("sessions", "search", "secret", "--json").json
    outcome = par("erase", "user:ana", *keeper)
    assert outcome.code == 0
    assert outcome.err == "Erased the scope 'user:ana' (1 session), with its memories and all other data.\n"
    assert (list(exports()), Path("erased").read_text()) == (["b"], "user:ana")
    assert not [path for path in Path(".par").rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_erase_refuses_to_go_without_a_plugin():
    assert (par("erase", "user:ana", "--set", "plugins.absent={}").code, list(exports())) == (2, ["a", "b"])


@pytest.mark.parametrize("words", ["sessions fork a", "sessions delete a", "erase user:ana"])
def test_no_model_key_is_needed_and_no_retention_starts(words):
    Path("strict.toml").write_text(
        'services.sessions.retention_days = 1e-9\nproviders.openai.api_key = "${PAR_TEST_UNSET_KEY}"\n'
        'agents.assistant.model = "openai/gpt-5"'
    )
    assert par(*words.split(), "-c", "strict.toml").code == 0
    assert "b" in exports()


@pytest.mark.release
@pytest.mark.parametrize("words", ["sessions delete a", "erase user:ana"])
def test_a_terminal_is_asked_first(words):
    for answer, code, left in (("\n", 1, ["a", "b"]), ("y\n", 0, ["b"])):
        with par_terminal(*words.split()) as terminal:
            terminal.expect("[y/N]")
            terminal.type(answer)
            assert (terminal.process.wait(30), list(exports())) == (code, left)
    store("a", "Again", scope="user:ana")
    with par_terminal(*words.split(), "--yes") as terminal:
        assert (terminal.process.wait(30), list(exports())) == (0, ["b"])
