"""The pytest plugin. Every test run on the machine loads this, so it imports par_host only once a test uses it."""

import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from par_host import Host, ModelProvider
    from par_host.testing import ScriptedModel
    from par_host.testing.referee import Referee
    from par_host.testing.sandbox import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("par_compose", "the composition files of the par_host fixture (default: compose.toml)", type="paths")
    parser.addini("par_block_paid_models", "fail any test whose model call would leave this machine", type="bool")
    parser.addoption("--par-crash", metavar="POINT", help="have the par_crashes fixture kill only at this point")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "par_host(overrides=None, instances=None): change the par_host fixture")
    config.addinivalue_line("markers", "par_allow_paid_models: let this test's model calls leave this machine")
    if pytest_asyncio := sys.modules.get("pytest_asyncio"):
        # A host must live in its test's loop, and a fixture's loop is fixed when it is declared.
        loops = ModuleType("par_host_loops")
        for scope in "function", "class", "module", "package", "session":
            setattr(loops, scope, pytest_asyncio.fixture(_runner(), name=f"_par_host_{scope}", loop_scope=scope))
        config.pluginmanager.register(loops)
    if config.getini("par_block_paid_models"):
        _referee(config)


@pytest.fixture
def par_model(request: pytest.FixtureRequest) -> "ScriptedModel":
    """The test's model: add steps with `par_model.script(...)`. A surplus call or an unused step fails the test."""
    return _referee(request.config).watch(request.node).model


@pytest.fixture
def par_overrides() -> dict[str, Any]:
    """Dotted keys to lay over the composition. Define a fixture of this name to give some."""
    return {}


@pytest.fixture
def par_host_factory(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    par_model: "ScriptedModel",
    par_overrides: dict[str, Any],
) -> Callable[..., "Host"]:
    """`(overrides=None, instances=None)` gives a host like `par_host`, not started. A test's hosts share their data."""
    return _sandbox(request, tmp_path_factory, par_overrides, par_model).host


@pytest.fixture
def par_crashes(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    par_model: "ScriptedModel",
    par_overrides: dict[str, Any],
) -> Callable[..., list[str]]:
    """`(scenario, check, setup=, reset=, recover=, timeout=)` kills at each point in turn, recovers, and checks."""
    from par_host.testing.crashes import Crashes

    sandbox = partial(_sandbox, request, tmp_path_factory, par_overrides)
    test = str(request.config.cwd_relative_nodeid(request.node.nodeid))
    return Crashes(sandbox, par_model, test, request.config.getoption("par_crash"))


@pytest.fixture
def par_host(request: pytest.FixtureRequest, par_host_factory: Callable[..., "Host"]) -> Any:
    """The application's host, running, with `par_model` for every model provider and with data of its own."""
    pytest_asyncio = sys.modules.get("pytest_asyncio")
    if pytest_asyncio and pytest_asyncio.is_async_test(request.node):
        given = request.node.get_closest_marker("asyncio").kwargs
        scope = given.get("loop_scope") or request.config.getini("asyncio_default_test_loop_scope")
        return request.getfixturevalue(f"_par_host_{scope}")
    if "anyio_backend" in request.fixturenames:
        if (backend := request.getfixturevalue("anyio_backend_name")) != "asyncio":
            pytest.skip(f"A host runs on asyncio, not on {backend}.")
        return request.getfixturevalue("_par_host_anyio")
    remedy = "Mark an async test with asyncio or anyio, or use par_host_factory."
    pytest.fail(f"The par_host fixture needs the event loop of an async test. {remedy}", pytrace=False)


@pytest.fixture
def par_replay(request: pytest.FixtureRequest, par_overrides: dict[str, Any]) -> Callable[..., None]:
    """`(file, setup=None, overrides=None, deps=None, output_type=None)` fails if an exported session now differs."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from par_host.replay.recording import Recording
    from par_host.testing.replaying import Report, rerun

    files = request.config.getini("par_compose") or [request.config.rootpath / "compose.toml"]
    laid = dict(par_overrides)
    for marker in reversed(list(request.node.iter_markers("par_host"))):
        laid.update(marker.kwargs.get("overrides") or next(iter(marker.args), None) or {})

    def replay(
        file: str, *, setup: Any = None, overrides: Any = None, deps: Any = None, output_type: Any = None
    ) -> None:
        __tracebackhide__ = True
        typed = {} if output_type is None else {"output_type": output_type}

        async def report() -> Report:
            recording = await Recording.exported(request.path.parent / file)
            return await rerun(recording, files, {**laid, **(overrides or {})}, setup, deps=deps, **typed)

        with ThreadPoolExecutor(1) as thread:  # with a loop of its own, it serves plain and async tests alike
            found = thread.submit(asyncio.run, report()).result()
        if found.difference:
            pytest.fail("\n\n".join([str(found.difference), *found.notes]), pytrace=False)

    return replay


def _sandbox(
    request: pytest.FixtureRequest, folders: pytest.TempPathFactory, overrides: dict[str, Any], model: "ModelProvider"
) -> "Sandbox":
    from par_host.testing.sandbox import Sandbox

    files = request.config.getini("par_compose") or [request.config.rootpath / "compose.toml"]
    sandbox = Sandbox(files, folders.mktemp("par"), model)
    sandbox.change(overrides)
    for marker in reversed(list(request.node.iter_markers("par_host"))):  # the nearest is laid last
        if unknown := marker.kwargs.keys() - {"overrides", "instances"}:
            pytest.fail(f"The par_host marker takes overrides= and instances=, not {min(unknown)}=.", pytrace=False)
        sandbox.change(*marker.args, **marker.kwargs)
    return sandbox


def _runner() -> Callable[..., AsyncIterator["Host"]]:
    """A new function each time, since pytest-asyncio keeps its settings on it."""

    async def running(par_host_factory: Callable[..., "Host"]) -> AsyncIterator["Host"]:
        async with par_host_factory() as host:
            yield host

    return running


_par_host_anyio = pytest.fixture(_runner(), name="_par_host_anyio")


def _referee(config: pytest.Config) -> "Referee":
    from par_host.testing.referee import Referee

    if not (referee := config.pluginmanager.get_plugin("par_host_referee")):
        referee = Referee(everywhere=config.getini("par_block_paid_models"))
        config.pluginmanager.register(referee, "par_host_referee")
    return referee
