"""One host on a thread of its own. A kill blocks that thread, so not even a `finally` runs until all is judged."""

import asyncio
import inspect
import json
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeAlias

from par_host import Context, Host, Lease, ModelRequest, ParError, RecordBatch, ToolRequest, now_ms, plugin
from par_host.testing.sandbox import Sandbox

Write: TypeAlias = RecordBatch | str
"""A batch, or the id of a deleted session."""
Step: TypeAlias = Callable[[Host], object] | None
_HASTE = {"poll_interval": 0.01, "drain_timeout": 0}
_DISK_TURNS = 20
"""A write lands after this many turns of the loop, so a host that does not wait for it gets ahead, as with a disk."""
_BY_TIMING = ("worker/", "control/", "task/", "workflow/", "step/wait", "turn/wait", "turn/resume")
"""How often these are logged depends on which of two concurrent things comes first."""


class Life:
    """Its store begins with `writes`, and so with no lease, and adds to them. It is killed at the point `fatal`."""

    def __init__(self, sandbox: Sandbox, writes: list[Write], fatal: str | None) -> None:
        self._sandbox, self._writes, self._fatal = sandbox, writes, fatal
        self.points: list[str] = []
        """Those worth a kill: of a write of several events, only its two ends."""
        self.reached: set[str] = set()
        self.certain: set[str] = set()
        """Those that every run must reach, however its events are ordered and grouped into writes."""
        self.answers: Counter[str | None] = Counter()
        self.was_killed = False
        self._counts: Counter[str] = Counter()
        self._tools: dict[str, str] = {}
        self._is_ready = self._is_checking = self._is_over = False
        self._writing = 0
        self._doing = "the host was starting"
        self._error: BaseException | None = None
        self._stopped, self._judged = threading.Event(), threading.Event()
        self._cancel: Callable[[], object] = lambda: None

    def run(self, setup: Step, steps: Sequence[Step], check: Step, timeout: float) -> None:
        """Return once it has been killed or has passed the check. After each step, its background work ends."""

        def live() -> None:
            try:
                asyncio.run(self._live(setup, steps, check))
            except BaseException as error:
                self._error = error
            self._stopped.set()

        others = set(threading.enumerate())
        self._thread = threading.Thread(target=live, name="par_crashes", daemon=True)
        self._thread.start()
        if not self._stopped.wait(timeout):
            raise TimeoutError(f"It did not end in {timeout:g} s: {self._doing}. If it is only slow, raise `timeout=`.")
        if self._error:
            raise self._error
        for thread in set(threading.enumerate()) - others:
            if self.was_killed and thread.name.startswith("tool "):  # No thread can be killed, so the kill comes later.
                thread.join(1)

    def end(self, timeout: float) -> None:
        """Let it free its files and threads. It can no longer store anything or begin a call."""
        self._is_over = True
        with suppress(RuntimeError):  # The loop has closed.
            self._cancel()
        self._judged.set()
        self._thread.join(timeout)

    async def _live(self, setup: Step, steps: Sequence[Step], check: Step) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)

        @plugin(provides="session_storage", per_run=False)
        async def store(ctx: Context) -> AsyncIterator[Any]:
            async with _memory_store().running(ctx, None) as self._store:
                await self._watch_store()
                self._watch_calls(ctx)
                yield self._store

        host = self._sandbox.host({"worker": True, "services.session_storage": {"use": store}})
        for mount in host.mounts:
            if mount.config and mount.provides in ("agents", "workflows", "tasks"):
                known = type(mount.config).model_fields
                mount.config = mount.config.model_copy(update={key: _HASTE[key] for key in _HASTE if key in known})
        async with host:
            await self._call("`setup`", setup, host)
            self._is_ready = True
            for step in steps:
                await self._call("the scenario", step, host)
                await self._settle()
            self._is_checking = True
            if await self._call("`check`", check, host) is False:
                raise AssertionError("`check` returned False.")
            self._doing = "the host was stopping"

    async def _call(self, name: str, step: Step, host: Host) -> object:
        self._doing = f"{name} had not returned"
        result = step(host) if step else None
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(f"A generator does nothing when it is called, so take `yield` out of {name}.")
        return await result if inspect.isawaitable(result) else result

    async def _settle(self) -> None:
        """Wait until no run is under way or due. One that waits for a person or a later time is at rest."""
        seen = None
        while True:
            due = [*await self._store.list(due_by=now_ms()), *await self._store.list(status="running")]
            if not (due or self._writing) and seen == len(self._writes):
                return
            seen = None if due else len(self._writes)
            names = {f"the {each.header.kind} {each.header.name or each.header.id!r}" for each in due}
            self._doing = f"{', '.join(sorted(names)) or 'background work'} had not come to rest"
            await asyncio.sleep(0.003)

    def _reach(self, names: Sequence[tuple[str, bool]], end: int = 0) -> None:
        """Pass points that are all the same moment, each with whether it is certain. The one at `end` names it."""
        if self._is_checking or self._is_over or not names:
            return
        points = []
        for name, is_certain in names:
            self._counts[name] += 1
            points.append(name if self._counts[name] == 1 else f"{name} (time {self._counts[name]})")
            if is_certain:
                self.certain.add(points[-1])
        self.reached.update(points)
        self.points.append(points[end])
        if self._fatal in points:
            self.was_killed = True
            self._stopped.set()
            self._judged.wait()

    def _refuse_if_over(self) -> None:
        if self._is_over:
            raise ParError("The host was killed.", category="cancelled")

    def _watch_calls(self, ctx: Context) -> None:
        innermost = ctx.hooks.add(priority=10**9, always=True)

        @innermost
        async def wrap_model_call(request: ModelRequest, call_next: Any) -> Any:
            model = f"the model of `{request.run.agent}`" if request.run.agent else "the model"
            self._reach([(f"before {model} was asked", True)])
            self._refuse_if_over()
            response = await call_next(request)
            self._reach([(f"after {model} answered and before its answer was stored", True)])
            return response

        @innermost
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            again = " again" * (call.id in self._tools)
            self._reach([(f"before `{call.name}` was called{again}", not again)])
            self._refuse_if_over()
            self._tools.setdefault(call.id, "")
            result = await call_next(call)
            if not result.waiting_for and (self._tools[call.id] or not call.run.session):
                self._reach([(f"after `{call.name}` ran and before its result was stored", True)])
            return result

    async def _watch_store(self) -> None:
        store = self._store
        append, delete, listing = store.append, store.delete, store.list
        for write in self._writes:
            lease = await store.acquire(write if isinstance(write, str) else write.header.id, 0)
            await (delete(lease) if isinstance(write, str) else append(lease, write))
            await store.release(lease)

        async def written(lease: Lease, batch: RecordBatch | None = None) -> Any:
            self._writing += 1
            try:
                for _ in range(_DISK_TURNS):
                    await asyncio.sleep(0)
            finally:
                self._writing -= 1
            events = [json.loads(record) for record in batch.records] if batch else []
            things = [self._describe(event, batch.header.kind) for event in events] if batch else []
            things = things or [("a new session", False) if batch else ("a deletion", True)]
            self._reach([(f"before {thing} was stored", is_certain) for thing, is_certain in things])
            revision = await (append(lease, batch) if batch else delete(lease))
            if not self._is_over:
                self._writes.append(batch or lease.session_id)
            if batch:
                answers = sum(event["type"] == "assistant/message" for event in events)
                self.answers[batch.header.name or batch.header.id] += answers
            self._reach([(f"after {thing} was stored", is_certain) for thing, is_certain in things], -1)
            if any(event["type"] == "tool/call" for event in events):
                self._refuse_if_over()
            return revision

        async def listed(**filters: Any) -> Any:
            """A worker finds no work until `setup` has registered the tools."""
            return await listing(**filters) if self._is_ready or filters.get("due_by") is None else []

        store.append, store.delete, store.list = written, written, listed

    def _describe(self, event: dict[str, Any], kind: str) -> tuple[str, bool]:
        type, data = event["type"], event["data"]
        if type == "tool/call":
            self._tools[data["call_id"]] = data["name"]
            return f"the call of `{data['name']}`", True
        if type == "tool/result" and (name := self._tools.get(data["call_id"])):
            return f"the result of `{name}`", True
        return f"the {kind}'s `{type}`", not type.startswith(_BY_TIMING)


@cache
def _memory_store() -> Any:
    return entry_points(group="par_host.services.session_storage")["memory"].load()
