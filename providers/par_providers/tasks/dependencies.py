"""Tasks that wait for others, without polling.

A task registers beside each dependency before reading its status, and a task that ends is stored before it reads who
has registered. So neither can miss the other. Each stays due until its part is done, so a crash loses neither.
"""

from par_host import (
    TASK_TRANSITIONS,
    Context,
    LogicalSession,
    ParError,
    SessionHeader,
    SessionService,
    SessionTip,
    Task,
    now_ms,
)
from par_providers.tasks.log import KIND, TaskLog, derived_id

_ENDED = [status for status, targets in TASK_TRANSITIONS.items() if not targets]
_SECOND_LOOK_MS = 60_000
"""A deletion that was under way at the registration has not seen it, so a task looks once more after this long."""


async def bind(sessions: SessionService, task: Task, id: str, scope: str) -> dict[str, int]:
    """A task can name only those that exist, and never changes, so no longer cycle than its own id can arise."""
    bound = {}
    for other in task.depends_on:
        if other == id:
            cause = f"The task {id!r} depends on itself, which is a cycle."
            raise ParError(cause, code="invalid_dependency", remedy="Take it out of `depends_on`.")
        if (tip := await find(sessions, other, scope)) is None or tip.header.kind != KIND:
            cause = f"The dependency {other!r} is no task of the scope {scope!r}."
            raise ParError(cause, code="invalid_dependency", remedy="Submit it first, in the same scope.")
        bound[other] = tip.header.created_at
    return bound


async def are_met(sessions: SessionService, session: LogicalSession, log: TaskLog) -> bool | None:
    """False if they never will be. None if it is too soon to say; the task then rests until one of them ends."""
    news = {}
    for id in log.dependencies.keys() - log.succeeded.keys():
        tip = await _dependency(sessions, log, id)
        if tip and not has_ended(tip):
            if not log.has_registered:
                await register_dependant(sessions, tip.header, session.id)
                tip = await _dependency(sessions, log, id)
            if tip and not has_ended(tip):
                continue
        news[id] = tip is not None and tip.status == "completed"
    outcomes = [*log.succeeded.values(), *news.values()]
    all_ended = len(outcomes) == len(log.dependencies)
    match log.task.dependency_mode:
        case "all_success" if not all(outcomes):
            return False
        case "any_success" if outcomes and (any(outcomes) or all_ended):
            return any(outcomes)
        case _ if all_ended:
            return True
    wake_at = None if log.has_registered else now_ms() + _SECOND_LOOK_MS
    log.apply(session.append("task/blocked", {"succeeded": news}, status="pending", wake_at=wake_at))
    return None


async def release(ctx: Context, ended: SessionHeader) -> None:
    """Wake the tasks that wait for one whose end is durable."""
    if await find(ctx.sessions, list_id := derived_id("dependants", ended), ended.scope):
        for id in {event.data["id"] for event in await ctx.sessions.read(list_id, scope=ended.scope)}:
            if (tip := await find(ctx.sessions, id, ended.scope)) and tip.status == "pending":
                await ctx.runs.wake(id, scope=ended.scope)


async def find(sessions: SessionService, id: str, scope: str) -> SessionTip | None:
    try:
        return await sessions.tip(id, scope=scope)
    except ParError as error:
        if error.code != "session_not_found":
            raise
        return None


async def find_same(sessions: SessionService, id: str, scope: str, created_at: int) -> SessionTip | None:
    """None for a task that was deleted, even if another session has taken its id."""
    tip = await find(sessions, id, scope)
    return tip if tip and tip.header.kind == KIND and tip.header.created_at == created_at else None


async def register_dependant(sessions: SessionService, dependency: SessionHeader, id: str) -> None:
    list_id = derived_id("dependants", dependency)
    async with sessions.exclusive(list_id, create=True, kind="task_dependants", parent=dependency) as dependants:
        dependants.append("task/dependant", {"id": id})


async def _dependency(sessions: SessionService, log: TaskLog, id: str) -> SessionTip | None:
    return await find_same(sessions, id, log.header.scope, log.dependencies[id])


def has_ended(tip: SessionTip) -> bool:
    return tip.status in _ENDED
