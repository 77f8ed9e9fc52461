"""A host that can run a turn. Each service that a turn passes through is tested in one."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, ClassVar

import pytest

from par_host import ALL_SCOPES, Context, Host, ModelProvider, ModelRequest, Plugin, SessionStorage, SessionTip, plugin
from par_host.errors import ParError
from par_host.testing.contract import StoreContract, adding, open_store, service_of
from par_host.testing.scripted import ScriptedModel, ScriptStep
from par_host.testing.sessions import rig as sessions
from par_host.testing.sessions.rig import PATIENCE, WatchedStorage

REGISTRY = "The promise of registration (a name is served from its registration to its undo, and never doubled)"
OWNED = "The promise of ownership (what a plugin registers is undone when it stops, and nothing else is)"
HOOKED = "The promise of hooks (every call passes through them, unless the run's options switch them off)"
ANNOUNCED = "The promise of events (what a run does is shown and published, under that run's name)"
CANCELLED = "The promise of cancellation (it stops the work, reaches the caller unchanged, and is recorded)"
ERRORS = "The promise of errors (a failure is reported with its code, and no foreign exception escapes)"
ENDS = "Promise 10 (every run ends: recoveries are counted and bounded)"
SAME_RUN = "Promise 8 (a run is the same run wherever it goes on)"
CHILDREN = "Promise 9 (a run's children are part of it)"
TOLD = "Promise 3 (work whose caller was told that it failed is not done behind the caller's back)"
DRAINS = "The promise of draining (a stopping host takes no new work, and leaves its own as a worker can continue it)"
INTERVAL = 0.01
"""Seconds between the listings of a host that has `quick`."""
_CODES = {
    "timeout": "session_busy run_timeout",
    "cancelled": "cancelled host_stopping",
    "unsupported": "unsupported chat_unsupported embedding_unsupported unsupported_file",
    "permission_denied": "missing_api_key client_tools_not_allowed guardrail_tripped",
    "external_failure": "invalid_output too_many_tool_calls invalid_embedding",
    "internal": "iteration_limit run_crashed provider_failed",
}
_CATEGORIES = {code: category for category, codes in _CODES.items() for code in codes.split()}

Test = Callable[..., Coroutine[Any, Any, None]]


class _NoRuns:
    async def advance(self, run: object) -> None: ...

    async def abandon(self, run: object, reason: object) -> None: ...


@plugin(requires=["runs"])
def quick(ctx: Context) -> None:
    """A host looks for work at the least interval of all its kinds."""
    ctx.runs.register("quick", _NoRuns(), poll_interval=INTERVAL)


def pass_time(stack: AsyncExitStack, seconds: float) -> None:
    """Set the clock of the logs forward, until the stack closes."""
    clock, patch = time.time_ns, stack.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(time, "time_ns", lambda: clock() + round(seconds * 1e9))


@asynccontextmanager
async def steering(host: Host, count: int = 1) -> AsyncIterator[None]:
    """The block ends once so many messages have reached a running turn, whose log shows them only later.

    A service that does not steer by `runs.send` is given some seconds instead.
    """
    kind, sent = type(service_of(host, "runs")), list[object]()
    send = kind.send

    def noting(*arguments: Any, **more: Any) -> object:
        (sending := asyncio.ensure_future(send(*arguments, **more))).add_done_callback(sent.append)
        return sending

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "send", noting)
        yield
        with suppress(TimeoutError):
            await asyncio.wait_for(until(lambda: len(sent) >= count), PATIENCE / 2)


class Rig:
    """Starts hosts on one store, in turn or side by side. `model` and `store` are those of the latest."""

    model: ScriptedModel
    store: WatchedStorage

    def __init__(self, service: str, mount: Mapping[str, Any], storage: Mapping[str, Any] | None = None) -> None:
        self._service, self._mount, self._storage = service, mount, storage or {"use": "memory"}
        self._real: SessionStorage | None = None
        self.stack = AsyncExitStack()

    async def provider(self, model: ScriptedModel) -> ModelProvider:
        """What answers as "mock". Override it to put something between the host and the script."""
        return model

    @asynccontextmanager
    async def host(
        self,
        *steps: ScriptStep,
        tools: Sequence[Callable[..., Any]] = (),
        hooks: Sequence[Callable[..., Any]] = (),
        plugins: Sequence[Plugin] = (),
        agent: Mapping[str, Any] | None = None,
        worker: bool = False,
        services: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> AsyncIterator[Host]:
        """It has the agent "a", whose model "mock/m" plays `steps`. `hooks` belong to the mount "hooks"."""

        if self._real is None:
            self._real = await open_store(self.stack, self._storage)
        self.model, self.store = ScriptedModel(*steps), (store := WatchedStorage(self._real))
        mounts = {"hooks": adding(hooks), **{each.function.__name__: each for each in plugins}}
        tables = {name: dict(table) for name, table in (services or {}).items()}
        tree = {
            "worker": worker,
            "services": {**tables, self._service: {**self._mount, **tables.get(self._service, {})}},
            "plugins": {name: {"use": each} for name, each in mounts.items()},
            "agents": {"a": {"model": "mock/m", "tools": ["*"], **(agent or {})}},
        }
        instances = {"session_storage": store, "providers.mock": await self.provider(self.model)}
        async with Host.from_dict(tree, instances=instances) as host:
            try:
                for tool in tools:
                    host.tools.register(tool)
                yield host
            finally:  # or a test that failed midway would hold up the drain, and be taken to hang
                store.writable.set()
                for tool in tools:
                    if isinstance(work := getattr(tool, "__self__", None), Work):
                        work.opened.set()

    def hasty(
        self, *steps: ScriptStep, plugins: Sequence[Plugin] = (), **more: Any
    ) -> AbstractAsyncContextManager[Host]:
        """A host that looks for work often, and at its stop cuts off whatever runs."""
        given = more.pop("services", {})
        services = {name: {"drain_timeout": 0, **given.get(name, {})} for name in ("agents", "workflows")}
        return self.host(*steps, plugins=[quick, *plugins], services=given | services, **more)

    async def die(self) -> None:
        """A tool that kills its process."""
        await self.store.crash()
        await asyncio.Event().wait()

    async def deaths(self, id: str, worker: Callable[[], AbstractAsyncContextManager[Host]], most: int = 8) -> int:
        """Start a worker again and again, as a supervisor does, until the run has ended. Gives how many died."""
        for count in range(most):
            pass_time(self.stack, 10)
            async with worker() as host:
                while not (self.store.has_crashed or has_ended(await host.sessions.tip(id))):
                    await asyncio.sleep(0.002)
                if not self.store.has_crashed:
                    return count
        raise AssertionError(f"the run killed {most} workers in a row, and has not ended")

    async def approve(self, host: Host) -> None:
        """Grant the next approval that is asked for, and leave the rest to a worker."""
        while not (asked := await host.approvals.list()):
            await asyncio.sleep(0.002)
        await host.approvals.decide(asked[0].id, approve=True, by="ana", resume=True)

    async def listings(self, count: int = 3) -> None:
        """Wait until the latest host has looked for work so many more times."""
        calls = self.store.calls
        wanted = calls["list"] + count
        await until(lambda: calls["list"] >= wanted)


class ServiceContract(StoreContract):
    service: ClassVar[str]
    timeout: float = 3 * PATIENCE

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> Rig:
        return Rig(self.service, mount, storage)


def promises(promise: str) -> Callable[[Test], Test]:
    """Whether the test fails by an assertion or by a stray exception, it names this promise."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        async def run(self: ServiceContract, rig: Rig) -> None:
            try:
                async with rig.stack:
                    await test(self, rig)
            except AssertionError as error:
                raise AssertionError(f"{promise}: {error}") from error
            except (Exception, asyncio.CancelledError) as error:
                raise AssertionError(f"{promise}: unexpected {type(error).__name__}: {error}") from error

        return run

    return decorate


def same(found: object, expected: object, what: str) -> None:
    assert found == expected, f"{what}: expected {expected!r}, found {found!r}"


@contextmanager
def refused(code: str, what: str) -> Iterator[list[ParError]]:
    """After the block, the list holds the error."""
    with sessions.refused(code, f"{what} must be refused"):
        try:
            yield (caught := list[ParError]())
        except ParError as error:
            caught.append(error)
            if error.code == code and code in _CATEGORIES:
                expected = _CATEGORIES[code], code in ("session_busy", "host_stopping")
                same((error.category, error.retryable), expected, f"the category and `retryable` of {code}")
            raise


async def until(condition: Callable[[], object], task: "asyncio.Future[Any] | None" = None) -> None:
    """Wait for the condition, which `task` must bring about before it ends."""
    while not condition():
        assert not (task and task.done()), f"the call ended too soon, with {task and task.result()!r}"
        await asyncio.sleep(0.001)


def has_ended(tip: SessionTip) -> bool:
    return tip.status not in (None, "running", "waiting") and tip.wake_at is None


async def settled(host: Host, id: str) -> str | None:
    """The stored status of a run, once it neither runs nor is due."""
    while (tip := await host.sessions.tip(id)).status == "running" or tip.wake_at is not None:
        await asyncio.sleep(0.002)
    return tip.status


async def cancel(task: "asyncio.Task[Any]") -> None:
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled(), f"a cancelled call gave {task.exception() or task.result()!r}"


async def logged(host: Host, session_id: str, kind: str) -> list[Mapping[str, Any]]:
    async with host.sessions.exclusive(session_id, scope=ALL_SCOPES) as session:
        return [event.data for event in await session.snapshot_events() if event.type == kind]


def said(request: ModelRequest) -> list[tuple[str, str]]:
    return [(message.role, message.text) for message in request.messages]


class Work:
    """Tools that note their runs: `add` ends at once, and `wait` when it is `opened`."""

    def __init__(self) -> None:
        self.added: list[tuple[int, int]] = []
        self.waits, self.cancelled, self.opened = 0, False, asyncio.Event()

    async def add(self, a: int, b: int = 0) -> int:
        """Add two numbers."""
        self.added.append((a, b))
        return a + b

    async def wait(self) -> str:
        self.waits += 1
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return "through"
