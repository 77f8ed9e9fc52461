"""Hosts that share a store, and tools that note what they do."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import pytest

from par_host import Host, ParError, ToolContext, Workflow, WorkflowRun
from par_host.testing.contract import Contract, adding, open_store
from par_host.testing.scripted import ScriptedModel, ScriptStep
from par_host.testing.sessions.rig import WatchedStorage

Step = dict[str, Any]


class Tools:
    """They outlast a host. Each notes its `value` in `ran` as it begins."""

    def __init__(self) -> None:
        self.ran: list[Any] = []
        self.stopped: list[Any] = []
        self.held: list[Any] = []
        self.opened = asyncio.Event()

    async def echo(self, value: Any) -> Any:
        self.ran.append(value)
        return value

    async def boom(self, value: Any, times: int = 1000) -> Any:
        """Fail the first few times for each value."""
        self.ran.append(value)
        if self.ran.count(value) <= times:
            raise ParError(f"No {value}.", code="boom")
        return value

    async def hold(self, value: Any) -> Any:
        """End once `opened` is set."""
        self.ran.append(value)
        self.held.append(value)
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.stopped.append(value)
            raise
        finally:
            self.held.remove(value)
        return value

    async def after(self, value: Any, other: Any, fail: bool = False) -> Any:
        """End a little after a call with the value `other` has begun."""
        self.ran.append(value)
        while other not in self.ran:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.03)
        if fail:
            raise ParError(f"No {value}.", code="boom")
        return value

    async def who(self, tool: ToolContext[Any]) -> list[Any]:
        return [tool.scope, tool.deps]

    def register(self, host: Host) -> None:
        for function in (self.echo, self.boom, self.hold, self.after, self.who):
            host.tools.register(function)
        host.tools.register(self.hold, name="hold_again", idempotent=True)
        host.tools.register(self.boom, name="boom_again", idempotent=True)
        host.tools.register(self.echo, name="pay", approval=True)


class Rig:
    """Starts hosts on one store, in turn or side by side. `model` is that of the latest."""

    model: ScriptedModel
    store: WatchedStorage
    """That of the latest host that is `mortal`."""

    def __init__(self, mount: Mapping[str, Any], storage: Mapping[str, Any], worker: bool, moment: float) -> None:
        self._mount, self._storage, self._worker = mount, storage, worker
        self._shared: dict[str, Any] = {}
        self.moment, self.tools, self.stack = moment, Tools(), AsyncExitStack()

    @asynccontextmanager
    async def host(
        self,
        *script: ScriptStep,
        workflows: Sequence[Workflow] = (),
        hooks: Sequence[Callable[..., Any]] = (),
        worker: bool | None = False,
        tools: bool = True,
        sessions: Mapping[str, Any] | None = None,
        mortal: bool = False,
    ) -> AsyncIterator[Host]:
        """It has the agent "a", whose model plays `script`. A `mortal` one can crash, and stops without waiting.

        With `worker=None` it is no worker, even where all others must be.
        """

        services: dict[str, dict[str, Any]] = {
            "workflows": dict(self._mount),
            "agents": {"poll_interval": 0.02},
            "sessions": {**(sessions or {})},
        }
        if mortal:
            services["workflows"]["drain_timeout"] = 0
        if self._storage.get("use") != "memory" and not mortal:
            services["session_storage"] = dict(self._storage)
        elif not self._shared:  # it would end with its host
            self._shared["session_storage"] = await open_store(self.stack, self._storage)
        self.model, instances = ScriptedModel(*script), {} if "session_storage" in services else dict(self._shared)
        if mortal:
            self.store = instances["session_storage"] = WatchedStorage(self._shared["session_storage"])
        tree = {
            "worker": worker is not None and (worker or self._worker),
            "services": services,
            "plugins": {"hooks": {"use": adding(hooks)}},
            "agents": {"a": {"model": "mock/m", "tools": ["*"]}},
        }
        async with Host.from_dict(tree, instances={**instances, "providers.mock": self.model}) as host:
            if tools:
                self.tools.register(host)
            for workflow in workflows:
                host.workflows.register(workflow)
            try:
                yield host
            except BaseException:  # or a test that failed midway would hold up the drain, and be taken to hang
                self.tools.opened.set()
                raise


class WorkflowTests(Contract):
    timeout: float = 30
    worker: bool = False
    """Whether every host must be a worker, since only workers perform steps."""
    moment: float = 0.25
    """Seconds in which a step or two have surely begun. The suite's timeouts and deadlines are multiples of it."""

    @pytest.fixture
    def storage(self) -> Mapping[str, Any]:
        """The `[services.session_storage]` table of an empty store."""
        return {"use": "sqlite"}

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> Rig:
        return Rig(mount, storage, self.worker, self.moment)


def flow(*steps: Step, name: str = "w", **keys: Any) -> Workflow:
    return Workflow.model_validate({"name": name, "steps": steps, **keys})


def use(tool: str, value: Any, args: Mapping[str, Any] | None = None, **keys: Any) -> Step:
    return {"tool": tool, "args": {"value": value, **(args or {})}, **keys}


echo = functools.partial(use, "echo")
boom = functools.partial(use, "boom")
hold = functools.partial(use, "hold")


async def failure(work: Awaitable[object]) -> tuple[str, object]:
    """The code of what it raises, and the step."""
    try:
        found = await work
    except ParError as error:
        return error.code, error.details.get("step")
    raise AssertionError(f"expected a failure, found {found!r}")


async def reaches(host: Host, run_id: str, *statuses: str) -> WorkflowRun:
    while (run := await host.workflows.status(run_id)).status not in statuses:
        await asyncio.sleep(0.01)
    return run


async def states(host: Host, run_id: str) -> dict[str, str]:
    return {step.path: step.status for step in await host.workflows.steps(run_id)}
