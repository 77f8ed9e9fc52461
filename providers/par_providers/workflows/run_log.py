"""One run's session, and what its events amount to."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from pydantic_core import from_json, to_json

from par_host import (
    AnyScope,
    Approval,
    Context,
    LogicalSession,
    ParError,
    SessionEvent,
    SessionHeader,
    Workflow,
    WorkflowRun,
)
from par_providers.workflows.branches import Branches
from par_providers.workflows.outcomes import StepSuspended

KIND = "workflow"
CACHED_RUNS = 64
UNSTORED_START = ("storage_failure", "lease_lost")
_STATES = ("workflow/start", "workflow/resume", "workflow/wait", "workflow/end")


@dataclass
class RunLog:
    header: SessionHeader
    start: dict[str, Any]
    """`workflow`, `inputs`, and by name the `definitions` of it and of all that it may run."""
    latest: SessionEvent
    approvals: Sequence[str] = ()
    """The ids of those that its latest wait was for."""
    unfinished: dict[str, Branches] = field(default_factory=dict)
    """What the interpreter keeps between the passes of this host."""
    closing: dict[str, Any] | None = None
    """How it is to end, if it was cut off while its steps were being cancelled."""

    @classmethod
    def of(cls, header: SessionHeader, events: Sequence[SessionEvent]) -> "RunLog":
        if header.kind != KIND or header.inherited is not None or not events or events[0].type != "workflow/start":
            raise not_found(header.id)
        return cls(header, events[0].data, events[0]).after(events)

    def after(self, events: Sequence[SessionEvent]) -> "RunLog":
        log, approvals = copy(self), list(self.approvals)
        for event in events:
            if event.type in _STATES:
                log.latest = event
            if event.type in ("workflow/closing", "workflow/end"):
                log.closing = event.data if event.type == "workflow/closing" else None
            if event.type == "workflow/wait" and "settled" not in event.data:
                approvals = list(event.data["approvals"])
            elif event.type == "workflow/wait":
                for id in event.data["settled"]:
                    approvals.remove(id)
                for position, id in zip(event.data["positions"], event.data["approvals"], strict=True):
                    approvals.insert(position, id)
        log.approvals = approvals
        return log

    def append_wait(self, session: LogicalSession, wait: StepSuspended, wake_at: int | None) -> None:
        """If some approvals stay from the last wait, only those that are new or settled are logged."""
        data, before, now = wait.to_json(), set(self.approvals), set(wait.approvals)
        if before & now and len(before) + len(now) == len(self.approvals) + len(wait.approvals):
            new = {position: id for position, id in enumerate(wait.approvals) if id not in before}
            data |= {"approvals": [*new.values()], "positions": [*new], "settled": sorted(before - now)}
        self.latest = session.append("workflow/wait", data, status="waiting", wake_at=wake_at)
        self.approvals = wait.approvals

    async def idle_approvals(self, ctx: Context) -> Mapping[str, Approval]:
        """Of those that it waited for, some that surely wait still."""
        idle = getattr(ctx.approvals, "idle", None)
        return await idle(self.header, self.approvals) if idle and len(self.approvals) > 1 else {}

    @cached_property
    def workflows(self) -> dict[str, Workflow]:
        return {name: _parsed(to_json(definition)) for name, definition in self.start["definitions"].items()}

    @property
    def has_ended(self) -> bool:
        return self.latest.type == "workflow/end"

    @property
    def never_began(self) -> bool:
        """Whether it failed because its start could not be stored. A repeat of the request then begins it."""
        error = self.latest.data.get("error") or {}
        return error.get("step") == "" and error.get("code") in UNSTORED_START

    @property
    def wait(self) -> dict[str, Any]:
        return self.latest.data if self.latest.type == "workflow/wait" else {}

    @property
    def status(self) -> Any:
        return self.latest.data["status"] if self.has_ended else "waiting" if self.wait else "running"

    async def shown(self, ctx: Context) -> WorkflowRun:
        header, wait, end = self.header, self.wait, self.latest.data if self.has_ended else {}
        ids, idle = (self.approvals, await self.idle_approvals(ctx)) if wait else ((), {})
        return WorkflowRun(
            header.id,
            self.start["workflow"],
            self.status,
            header.scope,
            header.created_at,
            end.get("output"),
            end.get("error"),
            tuple([idle.get(id) or await ctx.approvals.get(id, scope=header.scope) for id in ids]),
            tuple(wait.get("unresolved", ())),
            wait.get("deadline"),
        )


class RunLogs:
    """Reads runs. It keeps the latest that wait in a map or a parallel step, since each is resumed many times."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._kept: dict[SessionHeader, RunLog] = {}

    async def read(self, run_id: str, scope: AnyScope) -> RunLog:
        try:
            header = (await self._ctx.sessions.tip(run_id, scope=scope)).header
            if header.kind != KIND:
                raise not_found(run_id)
            return await self._caught_up(header, partial(self._ctx.sessions.read, run_id, scope=header.scope))
        except ParError as error:
            if error.code == "session_not_found":
                raise not_found(run_id) from None
            raise

    async def held(self, session: LogicalSession) -> RunLog:
        return await self._caught_up(session.header, session.snapshot_events)

    def keep(self, log: RunLog) -> None:
        """Call this once its latest event is durable."""
        self._kept.pop(log.header, None)
        if log.wait and log.unfinished:
            self._kept[log.header] = log
        if len(self._kept) > CACHED_RUNS:
            del self._kept[next(iter(self._kept))]

    async def _caught_up(
        self, header: SessionHeader, read: Callable[[int], Awaitable[Sequence[SessionEvent]]]
    ) -> RunLog:
        if log := self._kept.get(header):
            events = await read(log.latest.seq)
            if log.latest in events[:1]:  # Otherwise the store was restored from a backup.
                log, types = log.after(events[1:]), [event.type for event in events[1:]]
                if types.count("workflow/resume") > types.count("workflow/wait"):
                    log.unfinished = {}  # A pass that was cut off may have left steps open in any branch.
                return log
        return RunLog.of(header, await read(0))


@lru_cache(maxsize=64)
def _parsed(definition: bytes) -> Workflow:
    return Workflow(**from_json(definition))


def not_found(run_id: str) -> ParError:
    return ParError(f"There is no workflow run {run_id!r}.", code="run_not_found", remedy="Check the id and the scope.")
