"""What every contract suite stands on."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import pytest

from par_host import Context, Host, Plugin, plugin


class Contract:
    """A suite that an author adopts by subclassing it and supplying the `mount` fixture.

    Tests are written `async` and run in a loop of their own, so the suites need no async plugin for pytest and
    conflict with none. Each runs in an empty working directory. One that is skipped or expected to fail has failed.
    """

    timeout: float = 90
    """Seconds after which a test that still waits has failed."""

    def __init_subclass__(cls) -> None:
        for name, test in list(vars(cls).items()):
            if name.startswith("test_") and inspect.iscoroutinefunction(test):
                setattr(cls, name, _blocking(test))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """The one hook that pytest calls on a class, and early enough for a skip by a mark or a fixture."""
        if not metafunc.config.pluginmanager.is_registered(_NoSkips):
            metafunc.config.pluginmanager.register(_NoSkips, "par_host_contracts")

    @pytest.fixture
    def mount(self) -> Mapping[str, Any]:
        """The table that selects the plugin under test, as it would stand in compose.toml."""
        pytest.fail(f"{type(self).__name__} needs a `mount` fixture that returns a table such as {{'use': 'name'}}.")

    @pytest.fixture(autouse=True)
    def _empty_directory(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.chdir(tmp_path)


class StoreContract(Contract):
    """A suite of a service that rests on a session store."""

    @pytest.fixture
    def storage(self) -> Mapping[str, Any]:
        """The `[services.session_storage]` table of an empty store."""
        return {"use": "memory"}


class _NoSkips:
    @staticmethod
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and issubclass(getattr(item, "cls", None) or object, Contract):
            reason = vars(report).pop("wasxfail", report.longrepr[-1] if isinstance(report.longrepr, tuple) else "")
            report.outcome = "failed"
            report.longrepr = f"Every promise of a contract is required, so a skipped test has failed. {reason}"
        return report


def service_of(host: Host, name: str) -> Any:
    """Any service of a running host, even one that applications cannot reach."""
    return host._services[name]


async def open_store(stack: AsyncExitStack, table: Mapping[str, Any]) -> Any:
    """A session store that lasts until the stack closes, so that several hosts can be given it."""
    owner = Host.from_dict({"services": {"session_storage": dict(table)}})
    return service_of(await stack.enter_async_context(owner), "session_storage")


def adding(hooks: Sequence[Callable[..., Any]]) -> Plugin:
    @plugin
    def add_hooks(ctx: Context) -> None:
        for hook in hooks:
            ctx.hooks.add(hook)

    return add_hooks


def _blocking(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(test)
    def run(self: Contract, *arguments: Any, **fixtures: Any) -> None:
        # Not asyncio.run, which waits for ever on a teardown that hangs or a task that ignores its cancellation.
        loop = asyncio.new_event_loop()
        task = loop.create_task(test(self, *arguments, **fixtures))
        try:
            loop.run_until_complete(asyncio.wait([task], timeout=self.timeout))
            assert task.done(), (
                f"The promise to finish (nothing hangs): {test.__name__} still waited after {self.timeout} seconds, "
                f"in {_waiting_in(task)}"
            )
            task.result()
        finally:
            loop.run_until_complete(_wind_up())
            loop.close()
            if task.done() and not task.cancelled():
                task.exception()  # what its cancellation set off is no news

    return run


def _waiting_in(task: "asyncio.Task[None]") -> str:
    names = []
    waiting: object = task.get_coro()
    while code := getattr(waiting, "cr_code", None):
        names.append(code.co_qualname)
        waiting = getattr(waiting, "cr_await", None)
    return " > ".join(names)


async def _wind_up() -> None:
    """Cancel what is left, again and again, since a cleanup may hang as well. What outlasts that is abandoned."""
    loop = asyncio.get_running_loop()
    for last_step in (None, loop.shutdown_asyncgens):
        if last_step:
            await asyncio.wait([loop.create_task(last_step())], timeout=5)
        for patience in (0.5, *[0.1] * 20):
            if left := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in left:
                    task.cancel()
                await asyncio.wait(left, timeout=patience)
