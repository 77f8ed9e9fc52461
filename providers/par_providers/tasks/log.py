"""One task's session, and what its events amount to."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

from par_host import (
    TASK_TRANSITIONS,
    AnyScope,
    LogicalSession,
    ParError,
    SessionEvent,
    SessionHeader,
    SessionService,
    Task,
    TaskRecord,
    TaskStatus,
)
from par_host.toolkit.json_data import with_decimals

KIND = "task"


class TaskLog:
    def __init__(self, header: SessionHeader, events: Sequence[SessionEvent]) -> None:
        if header.kind != KIND or header.inherited is not None or not events or events[0].type != "task/submitted":
            raise not_found(header.id)
        self.header, self.seq, submitted = header, len(events), events[0].data
        keys = submitted["task"]
        if "decimals" in submitted:
            keys = {**keys, "inputs": with_decimals(keys["inputs"], submitted["decimals"])}
        self.task = Task(**keys)
        self.start_at: int = submitted["start_at"]
        self.dependencies: dict[str, int] = submitted["dependencies"]
        """When each was created, so that a later task under the same id is not taken for it."""
        self.digest: str | None = submitted.get("digest")
        """Of the prompt as it was given, if that was masked."""
        self.ticket: str | None = submitted.get("ticket")
        """If it is to report to a conversation."""
        self.succeeded: dict[str, bool] = {}
        """Of the dependencies that were seen to have ended. Retention may delete them afterwards."""
        self.has_registered = False
        """Whether its dependencies know that it waits."""
        self.record = TaskRecord(header.id, self.task, "pending", header.scope, header.created_at)
        for event in events[1:]:
            self.apply(event)

    @classmethod
    async def read(cls, sessions: SessionService, id: str, scope: AnyScope) -> "TaskLog":
        try:
            header = (await sessions.tip(id, scope=scope)).header
            return cls(header, await sessions.read(id, scope=header.scope) if header.kind == KIND else ())
        except ParError as error:
            if error.code == "session_not_found":
                raise not_found(id) from None
            raise

    @classmethod
    async def held(cls, session: LogicalSession) -> "TaskLog":
        return cls(session.header, await session.snapshot_events())

    @property
    def status(self) -> TaskStatus:
        return self.record.status

    @property
    def has_ended(self) -> bool:
        return not TASK_TRANSITIONS[self.status]

    @property
    def run_id(self) -> str:
        return derived_id("wf", self.header)

    def move(self, session: LogicalSession, status: TaskStatus, wake_at: int | None, **facts: Any) -> None:
        """The only way to another status."""
        if status not in TASK_TRANSITIONS[self.status]:
            cause = f"The task {self.header.id!r} cannot go from {self.status} to {status}."
            raise ParError(cause, category="internal", code="illegal_transition")
        data = {"from": self.status, "to": status, **facts}
        self.apply(session.append("task/transition", data, status=session_status(status), wake_at=wake_at))

    def apply(self, event: SessionEvent) -> None:
        data = event.data
        if event.type == "task/blocked":
            self.succeeded |= data["succeeded"]
            self.has_registered = True
        elif event.type == "task/transition":
            started_at = self.record.started_at or (event.time if data["to"] == "running" else None)
            self.record = replace(
                self.record,
                status=data["to"],
                started_at=started_at,
                ended_at=None if TASK_TRANSITIONS[data["to"]] else event.time,
                run_id=self.run_id if started_at else None,
                output=data.get("output"),
                error=data.get("error"),
                approvals=tuple(data.get("approvals", ())),
                unresolved=tuple(data.get("unresolved", ())),
            )


def session_status(status: str) -> str:
    """A decision or a resolve wakes only a session that is "waiting"."""
    return "waiting" if status in ("waiting_input", "suspended") else status


def derived_id(prefix: str, task: SessionHeader) -> str:
    """With the task's time in it, so that a task which takes a deleted one's id inherits nothing."""
    return f"{prefix}_{sha256(f'task {task.id} {task.created_at}'.encode()).hexdigest()[:24]}"


def not_found(id: str) -> ParError:
    return ParError(f"There is no task {id!r}.", code="task_not_found", remedy="Check the id and the scope.")
