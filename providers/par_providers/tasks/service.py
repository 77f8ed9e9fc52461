"""The `TaskService`."""

from collections.abc import Collection, Sequence
from contextlib import aclosing, nullcontext
from copy import copy
from hashlib import sha256
from typing import Any

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    TASK_TRANSITIONS,
    AnyScope,
    Context,
    ListSessions,
    ParError,
    SessionTip,
    Task,
    TaskRecord,
    TaskStatus,
    ToolContext,
    check_name,
    new_id,
    now_ms,
)
from par_host.toolkit import list_records
from par_host.toolkit.json_data import decimals_in
from par_host.toolkit.wire_json import as_logged
from par_providers.tasks import dependencies, reports, work
from par_providers.tasks.handler import TaskHandler
from par_providers.tasks.log import KIND, TaskLog, not_found, session_status


class Tasks:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._sessions, self.handler = ctx, ctx.sessions, TaskHandler(ctx)
        self.tickets = reports.Tickets(ctx)

    async def submit(
        self,
        task: Task,
        *,
        id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
        run_here: bool = True,
        report_to: ToolContext[Any] | None = None,
    ) -> TaskRecord:
        if not isinstance(task, Task):
            raise ParError(f"A {type(task).__name__} is no task.", remedy="Pass a `Task`.")
        scope = DEFAULT_SCOPE if scope is ALL_SCOPES else check_name("scope", scope)
        conversation, is_of_call = None, report_to is not None and id is None
        if report_to is not None:
            if not isinstance(report_to, ToolContext) or scope not in (DEFAULT_SCOPE, report_to.scope):
                raise ParError("A task cannot report there.", remedy="Pass the tool's `ToolContext`, and no `scope`.")
            id = f"task_{sha256(report_to.next_key().encode()).hexdigest()[:24]}" if is_of_call else id
            scope, conversation = report_to.scope, await reports.conversation_of(self._ctx, report_to)
        is_new, id = id is None, new_id("task") if id is None else check_name("task id", id)
        is_new = is_new or await dependencies.find(self._sessions, id, scope) is None
        if not (is_new and (log := await self._store(task, id, scope, conversation))):
            try:
                log = await TaskLog.read(self._sessions, id, scope)
            except ParError as error:
                raise _taken(id) if error.code == "task_not_found" else error from None
            # A call that is run again may build its task anew, such as with a later `start_at`.
            masked = {"prompt": log.task.prompt} if log.digest == _digest(id, task.prompt) else {}
            is_same = is_of_call or log.task == Task(**as_logged(task.model_dump(exclude_defaults=True) | masked))
            if not is_same or (conversation and log.ticket != reports.ticket_id(conversation, id)):
                raise _taken(id)
            if held := self._sessions.get(id, scope=scope):  # The first submit may not be on disk yet.
                await self._sessions.flush(held)
        if run_here:
            await self._ctx.runs.adopt(id, scope=scope)
        return log.record

    async def status(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> TaskRecord:
        if not (log := await TaskLog.read(self._sessions, id, scope)).has_ended:
            getattr(self._ctx.workflows, "stand_aside", nullcontext)()
        return log.record

    async def wait(self, id: str, *, until: Collection[TaskStatus] = (), scope: AnyScope = DEFAULT_SCOPE) -> TaskRecord:
        _check_statuses(statuses := [until] if isinstance(until, str) else until)
        log = await TaskLog.read(self._sessions, id, scope)

        def is_over(tip: SessionTip) -> bool:
            if self._ctx.stopping and not dependencies.has_ended(tip):
                cause, remedy = "The host is shutting down.", "The task is stored: wait on a running host."
                raise ParError(cause, category="cancelled", code="host_stopping", retryable=True, remedy=remedy)
            return False

        if not (log.has_ended or log.status in statuses):
            events: Any = self._ctx.runs.follow(id, scope=log.header.scope, cursor=log.seq, until=is_over)
            try:
                with getattr(self._ctx.workflows, "standing_aside", nullcontext)():
                    async with aclosing(events):
                        async for event in events:
                            log.apply(event)
                            if log.has_ended or log.status in statuses:
                                break
            except ParError as error:
                raise not_found(id) if error.code == "session_not_found" else error from None
            if held := self._sessions.get(id, scope=log.header.scope):  # What is returned must be on disk.
                await self._sessions.flush(held)
        return log.record

    async def cancel(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        if (log := await TaskLog.read(self._sessions, id, scope)).has_ended:
            return False
        await self._ctx.runs.cancel(id, scope=log.header.scope)
        return (await self.status(id, scope=log.header.scope)).status == "cancelled"

    async def list(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: TaskStatus | None = None, limit: int = 50
    ) -> Sequence[TaskRecord]:
        _check_statuses([] if status is None else [status])

        async def read(id: str, scope: str) -> TaskRecord | None:
            record = await self.status(id, scope=scope)
            return record if status in (None, record.status) else None

        request = ListSessions(scope=scope, kind=KIND, status=status and session_status(status), limit=limit)
        return await list_records(self._ctx, "task", request, read, gone=["task_not_found"])

    async def _store(self, task: Task, id: str, scope: str, conversation: SessionTip | None) -> TaskLog | None:
        """None if the id is taken."""
        await work.check(work.workflows_of(self._ctx), task)
        submitted: dict[str, Any] = {
            "task": task.model_dump(mode="json", exclude_defaults=True),
            "start_at": task.start_at or (now_ms() + round(task.delay * 1000) if task.delay else 0),
            "dependencies": await dependencies.bind(self._sessions, task, id, scope),
        }
        mask = getattr(self._ctx.workflows, "mask_prompt", None)
        if task.agent and mask and (prompt := await mask(task.agent, task.prompt, scope)) != task.prompt:
            submitted["task"]["prompt"], submitted["digest"] = prompt, _digest(id, task.prompt)
        if decimals := decimals_in(task.inputs):
            submitted["decimals"] = decimals
        if conversation:
            submitted["ticket"] = await reports.promise(self._ctx, conversation, id)
        try:
            async with self._sessions.exclusive(id, scope=scope, create=True, kind=KIND) as session:
                if session.seq == 0 and session.header.kind == KIND:  # or another submit was quicker
                    event = session.append("task/submitted", submitted, status="pending", wake_at=now_ms())
                    await self.handler.admit(session, log := TaskLog(session.header, [event]))
                    return log
        except ParError as error:
            if error.code in ("storage_failure", "lease_lost"):  # The write may have landed all the same.
                error = copy(error)  # A store may raise the same one for other sessions.
                error.remedy = f"{error.remedy} The task may be stored, so submit it again only with id={id!r}.".strip()
                error.details = {"task_id": id}
                raise error from None
            if error.code not in ("session_not_found", "session_busy"):  # The caller sees whose the id is.
                raise
        return None


def _check_statuses(statuses: Collection[str]) -> None:
    for status in statuses:
        if status not in TASK_TRANSITIONS:
            raise ParError.unknown("status", str(status), TASK_TRANSITIONS)


def _digest(id: str, prompt: str) -> str:
    """Short, or a masked number could be found by trying each."""
    return sha256(ascii([id, prompt]).encode()).hexdigest()[:4]


def _taken(id: str) -> ParError:
    cause = f"The id {id!r} was used for another task, or is another session's."
    return ParError(cause, code="request_conflict", remedy="Give each task an id of its own.")
