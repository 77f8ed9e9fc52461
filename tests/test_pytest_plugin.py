"""The pytest plugin, as another project meets it. Its tests run in a process of their own."""

import pytest

pytest_plugins = ["pytester"]

COMPOSE = """
[services.session_storage]
use = "postgres"
dsn = "${UNSET_DATABASE}"
[services.session_query]
path = "real-index"
[services.memory]
use = "postgres"
dsn = "${UNSET_DATABASE}"
[providers.openai]
api_key = "${UNSET_KEY}"
[providers.other]
use = "openai"
[plugins.notes]
use = "notes:notes"
written = ".par/written"
[agents.assistant]
model = "openai/gpt"
instructions = "file"
[agents.second]
model = "other/gpt"
"""
NOTES = """
from pathlib import Path
from pydantic import BaseModel
from par_host import plugin

class Config(BaseModel):
    default: Path = Path(".par/default")
    written: Path

@plugin
def notes(ctx, config: Config):
    assert (ctx.root / "notes.py").is_file()
    for path in config.default, config.written, ctx.root / ".par" / "rooted":
        path.parent.mkdir(exist_ok=True)
        path.touch()
"""
APPLICATION = """
import asyncio, contextlib
import pytest
from par_host import ParError
from par_host.testing import ScriptedModel

async def ask(host, agent="assistant", **keywords):
    return (await host.agents.invoke(agent, "Hi", **keywords)).text

async def swallow(host):
    with contextlib.suppress(ParError):
        await ask(host)

@pytest.mark.parametrize("again", [0, 1])
async def test_every_provider_is_scripted_and_no_data_is_shared(par_host, par_model, again):
    par_model.script("one", "two")
    assert [await ask(par_host, session_id="s"), await ask(par_host, "second")] == ["one", "two"]
    assert len(par_model.requests[0].messages) == 1

def test_hosts_of_one_test_share_data(par_host_factory, par_model):
    async def life():
        async with par_host_factory() as host:
            await ask(host, session_id="s")
    par_model.script("one", "two")
    asyncio.run(life())
    asyncio.run(life())
    assert len(par_model.requests[1].messages) == 3

class TestOverrides:
    @pytest.fixture
    def par_overrides(self):
        return {"agents.assistant.instructions": "fixture"}

    async def test_fixture(self, par_host, par_model):
        par_model.script(lambda request: request.instructions)
        assert await ask(par_host) == "fixture"

    @pytest.mark.par_host(
        overrides={"agents.assistant.instructions": "marker"},
        instances={"providers.openai": ScriptedModel(lambda request: request.instructions)},
    )
    async def test_marker(self, par_host):
        assert await ask(par_host) == "marker"

async def test_fails_unused(par_host, par_model):
    par_model.script("never")

async def test_fails_surplus(par_host):
    await swallow(par_host)

async def test_fails_late_step(par_host, par_model):
    await swallow(par_host)
    par_model.script("late")

async def test_fails_once(par_host, par_model):
    par_model.script("never")
    assert False

async def test_skip_is_no_failure(par_host, par_model):
    par_model.script("never")
    pytest.skip()

def test_sync(par_host):
    pass
"""
LOOPS = """
import asyncio
import pytest

@pytest.mark.{mark}
async def test_{number}(par_host, par_model):
    assert "par-host" in [task.get_name() for task in asyncio.all_tasks()]
    par_model.script("one")
    assert (await par_host.agents.invoke("assistant", "Hi")).text == "one"
"""
# Beneath the guard lie a fake transport and a fake connect, so nothing is sent even if it fails.
GUARDED = """
import contextlib, socket
import httpcore, httpx, pytest
from par_host import Host, ParError
from par_host.toolkit.http.connection import DirectConnection, Response

sent = []
REMOTE = "https://models.invalid/v1"

async def transport(self, request):
    sent.append(request.url.host.decode())

    async def body():
        yield b'{"choices": [{"message": {"content": "real"}, "finish_reason": "stop"}]}'

    return httpcore.Response(200, content=body())

httpcore.AsyncConnectionPool.handle_async_request = httpcore.AsyncHTTPConnection.handle_async_request = transport

async def send(self, request):
    return Response(200, [], (await transport(self, request)).stream)

DirectConnection.send = send
socket.socket.connect = lambda self, address: sent.append(address[0])

class OtherLibrary:
    async def complete(self, request):
        with socket.socket() as connection:
            connection.connect(("models.invalid", 443))

async def ask(url=REMOTE, use="openai", **keywords):
    provider = {"use": use, "base_url": url} if use == "openai" else {"use": use}
    async with Host.from_dict({"providers": {"p": provider}, "agents": {"a": {"model": "p/m"}}}, **keywords) as host:
        return (await host.agents.invoke("a", "Hi")).text

async def test_fails_raised(par_model):
    await ask()

async def test_fails_swallowed(par_model):
    with contextlib.suppress(ParError):
        await ask()

async def test_fails_other_library(par_model):
    await ask(instances={"providers.p": OtherLibrary()})

def test_nothing_was_sent():
    assert sent == []

async def test_this_machine_passes(par_model):
    assert await ask(use="mock") == "Hi"
    for host in "localhost", "127.0.0.1", "[::1]":
        assert await ask(f"http://{host}:8080/v1") == "real"

async def test_other_traffic_passes(par_model):
    assert (await httpx.AsyncHTTPTransport().handle_async_request(httpx.Request("POST", REMOTE))).is_success

@pytest.mark.par_allow_paid_models
async def test_lifted(par_model):
    assert await ask() == "real"

async def test_without_fixtures():
    assert await ask() == "real"
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a project's tests with only the named plugins, and gives the output and the names of those that failed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, *ini, plugins=("asyncio",)):
        ini += ("asyncio_default_fixture_loop_scope = function",) * ("asyncio" in plugins)
        pytester.makeini("\n".join(["[pytest]", "filterwarnings = error", *ini]))
        pytester.makepyfile(test_it=tests, notes=NOTES)
        result = pytester.runpytest_subprocess("--strict-markers", *(f"-p{name}" for name in ("par_host", *plugins)))
        return result, {line.split("::")[-1].split()[0] for line in result.outlines if line.startswith("FAILED")}

    return run


def test_it_costs_nothing_unless_used(run):
    tests = """
        import sys

        def test_it(request):
            assert "par_host_pytest" in sys.modules
            assert not {"par_host", "pydantic", "httpx"} & set(sys.modules)
            assert request.fixturenames == ["request"]
    """
    run(tests, plugins=())[0].assert_outcomes(passed=1)


def test_an_application_is_scripted_strictly_and_keeps_its_data(run, pytester):
    pytester.makefile(".toml", compose=COMPOSE)
    real = pytester.mkdir(".par")
    result, failed = run(APPLICATION, "asyncio_mode = auto")
    result.assert_outcomes(passed=5, failed=4, skipped=1, errors=1)
    assert failed == {"test_fails_unused", "test_fails_surplus", "test_fails_late_step", "test_fails_once"}
    result.stdout.fnmatch_lines(["*or use par_host_factory.", "*1 step(s) and got 0*", "*0 step(s) and got 1*"])
    assert not any(real.iterdir())
    assert not (pytester.path / "real-index").exists()


@pytest.mark.real
@pytest.mark.parametrize(
    ("plugins", "marks"),
    [
        (["asyncio", "anyio"], ["asyncio", "asyncio(loop_scope='session')", "anyio"]),
        (["anyio"], ["anyio"]),
    ],
)
def test_the_host_runs_in_the_loop_of_its_test(run, pytester, plugins, marks):
    pytester.makefile(".toml", another=COMPOSE)
    tests = "".join(LOOPS.format(mark=mark, number=number) for number, mark in enumerate(marks))
    result, _ = run(tests, "par_compose = another.toml", plugins=plugins)
    result.assert_outcomes(passed=len(marks))


@pytest.mark.parametrize("everywhere", [False, pytest.param(True, marks=pytest.mark.real)])
def test_a_paid_call_fails_before_anything_is_sent(run, everywhere):
    result, failed = run(GUARDED, "asyncio_mode = auto", f"par_block_paid_models = {everywhere}")
    result.assert_outcomes(passed=5 - everywhere, failed=3 + everywhere)
    expected = {"test_fails_raised", "test_fails_swallowed", "test_fails_other_library"}
    assert failed == expected | ({"test_without_fixtures"} if everywhere else set())
    result.stdout.fnmatch_lines(["This test called the model 'p/m' at models.invalid*par_allow_paid_models*"])
