"""Which task runs next: for a worker any that is due, and for another host those that it submitted."""

from par_host import Context, LogicalSession, ParError, SessionHeader, now_ms
from par_providers.tasks.course import Course
from par_providers.tasks.dependencies import find, find_same, has_ended
from par_providers.tasks.log import KIND, TaskLog, derived_id, if_free


class SharedQueue:
    """Storage finds what is due by kind and time alone. So a task that is ready to run hands its due time over to a
    ticket: a session beside it, whose kind names the priority. Tickets change only under their task's lease.
    """

    def __init__(self, ctx: Context, course: Course) -> None:
        self._sessions, self._course = ctx.sessions, course

    def add(self, log: TaskLog) -> None:
        """It is found like any other."""

    async def claim(self, kind: str) -> LogicalSession | None:
        while session := await self._sessions.claim(KIND):
            try:
                await self._line_up(session)
            except ParError as error:
                self._course.postpone(session, error)
            finally:
                await self._sessions.close(session)
        for priority in range(9, -1, -1):
            if ticket := await self._sessions.claim(f"task_ticket_{priority}"):
                return ticket
        return None

    async def serve(self, ticket: LogicalSession) -> None:
        try:
            task = await find(self._sessions, ticket.header.parent or ticket.id, ticket.header.scope)
            if task is None or derived_id("ticket", task.header) != ticket.id:  # it was deleted
                ticket.append("worker/done", {}, status="completed")
                return
            async with if_free(self._sessions, task.header) as session:
                if session is None:
                    ticket.append("worker/postponed", {"code": "session_busy"}, wake_at=now_ms() + 5000)
                elif await _advance(self._course, session):
                    await self._sessions.flush(session)
                    ticket.append("worker/done", {}, status="completed")
                    await self._sessions.flush(ticket)
        finally:
            await self._sessions.close(ticket)

    async def _line_up(self, session: LogicalSession) -> None:
        log = await TaskLog.held(session)
        if not await self._course.settle(session, log):
            return
        id, kind = derived_id("ticket", log.header), f"task_ticket_{log.task.priority}"
        # Whoever has claimed a ticket that is due waits for this task's lease.
        if (tip := await find(self._sessions, id, log.header.scope)) is None or tip.wake_at is None:
            async with self._sessions.exclusive(id, create=True, kind=kind, parent=log.header) as ticket:
                ticket.append("task/ready", {}, status="waiting", wake_at=min(session.wake_at or 1, now_ms()))
        session.append("task/queued", {}, status=session.status)


class OwnQueue:
    """These tasks stay due while they run, so that a worker finds them after a crash."""

    def __init__(self, ctx: Context, course: Course) -> None:
        self._sessions, self._course = ctx.sessions, course
        self._own: list[dict[str, SessionHeader]] = [{} for _ in range(10)]
        """By priority, in the order of their submits."""
        self._served: set[str] = set()

    def add(self, log: TaskLog) -> None:
        self._own[log.task.priority][log.header.id] = log.header

    async def claim(self, kind: str) -> SessionHeader | None:
        for tasks in reversed(self._own):
            for header in [header for id, header in tasks.items() if id not in self._served]:
                tip = await find_same(self._sessions, header.id, header.scope, header.created_at)
                if tip is None or (has_ended(tip) and tip.wake_at is None):
                    del tasks[header.id]
                elif _is_due(tip.wake_at) or (tip.status == "waiting" and await self._is_decided(header)):
                    self._served.add(header.id)
                    return header
        return None

    async def serve(self, task: SessionHeader) -> None:
        try:
            async with if_free(self._sessions, task) as session:
                if session:
                    if session.status == "waiting":
                        session.append("worker/woken", {}, wake_at=now_ms())
                    if _is_due(session.wake_at):  # or another host has seen to it
                        await _advance(self._course, session)
        finally:
            self._served.discard(task.id)

    async def _is_decided(self, task: SessionHeader) -> bool:
        """With resume=True, which makes the approval due. Only a worker would pass that on to the task."""
        for id in (await TaskLog.read(self._sessions, task.id, task.scope)).record.approvals:
            if (tip := await find(self._sessions, id, task.scope)) and _is_due(tip.wake_at):
                return True
        return False


async def _advance(course: Course, session: LogicalSession) -> bool:
    """False if this host is stopping, and leaves the task as due as it was."""
    try:
        if await course.settle(session, log := await TaskLog.held(session)):
            await course.run(session, log)
    except ParError as error:
        if error.code == "host_stopping":
            return False
        course.postpone(session, error)
    return True


def _is_due(wake_at: int | None) -> bool:
    return wake_at is not None and wake_at <= now_ms()
