"""What every contract suite stands on."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

import pytest

from par_host import Host


class Contract:
    """A suite that an author adopts by subclassing it and supplying the `mount` fixture.

    Tests are written `async` and run in a loop of their own, so the suites need no async plugin for pytest and
    conflict with none. Each runs in an empty working directory.
    """

    def __init_subclass__(cls) -> None:
        for name, test in list(vars(cls).items()):
            if name.startswith("test_") and inspect.iscoroutinefunction(test):
                setattr(cls, name, _blocking(test))

    @pytest.fixture
    def mount(self) -> Mapping[str, Any]:
        """The table that selects the plugin under test, as it would stand in compose.toml."""
        pytest.fail(f"{type(self).__name__} needs a `mount` fixture that returns a table such as {{'use': 'name'}}.")

    @pytest.fixture(autouse=True)
    def _empty_directory(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.chdir(tmp_path)


def service_of(host: Host, name: str) -> Any:
    """Any service of a running host, even one that applications cannot reach."""
    return host._services[name]


def _blocking(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(test)
    def run(*arguments: Any, **fixtures: Any) -> None:
        asyncio.run(test(*arguments, **fixtures))

    return run
