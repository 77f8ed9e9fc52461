"""One run while this host has it, and the kinds of run that the host knows."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from par_host import (
    LogicalSession,
    ParError,
    RunEvent,
    RunHandler,
    RunMessage,
    SessionHeader,
    SessionService,
    SessionTip,
    StepStarted,
    now_ms,
)

logger = logging.getLogger("par_host.worker")
Key: TypeAlias = tuple[str, str]
"""A run's scope and id."""
Shown: TypeAlias = tuple[int, RunEvent]
"""A live event, with the length of the log at the time."""
FINISHED = (None, "completed", "failed", "cancelled", "interrupted")
MAX_SHOWN = 100_000
"""A follower that falls further behind loses live events, but never logged ones."""

current: ContextVar["Run | None"] = ContextVar("par_host.run", default=None)


def key_of(header: SessionHeader) -> Key:
    return header.scope, header.id


def is_child(header: SessionHeader) -> bool:
    return header.parent is not None and header.inherited is None


def is_unfinished(run: SessionTip | LogicalSession) -> bool:
    return run.status not in FINISHED or run.wake_at is not None


def is_due(run: SessionTip | LogicalSession) -> bool:
    return run.wake_at is not None and run.wake_at <= now_ms()


def cancelled() -> ParError:
    return ParError("The run was cancelled.", category="cancelled")


@dataclass(eq=False)
class Kind:
    handler: RunHandler
    concurrency: int
    drain_timeout: float | None
    poll_interval: float
    runs: dict["Run", None] = field(default_factory=dict)
    draining: bool = False


class Place:
    """A claimed run's share of its kind's concurrency. `count` is told of each change in how much of it is used."""

    def __init__(self, count: Callable[[int], None]) -> None:
        self._count, self._waits = count, 0

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Around a wait for another run, which may need this very place. It is taken back even past the limit."""
        self._add_waits(1)
        try:
            yield
        finally:
            self._add_waits(-1)

    def leave(self) -> None:
        """A wait that never ends, so nothing that outlives the run takes the place back."""
        self._add_waits(1)

    def _add_waits(self, more: int) -> None:
        before, self._waits = self._waits, self._waits + more
        if change := bool(before) - bool(self._waits):
            self._count(change)


class Run:
    session: LogicalSession
    task: "asyncio.Task[Any]"

    def __init__(
        self, sessions: SessionService, args: Any = None, *, detached: bool = False, claimed: bool = False
    ) -> None:
        self._sessions, self.args, self.detached, self.claimed = sessions, args, detached, claimed
        self.messages: deque[RunMessage] | None = None
        self.owner: Run | None = None
        """The run in this host whose child this is."""
        self.place: Place | None = None
        """That of the claimed run which it is, or within which it was started."""
        self.child_of: tuple[Key, str] | None = None
        """Its parent, and the id by which the parent's log names it."""
        self.owner_stops: Callable[[], bool] | None = None
        """For a child of work that is no run of this host, such as a step that a workflow engine handed to it."""
        self.is_new = False
        """Whether a caller has started it afresh, and it has not yet been made durable by `begin`."""
        self.only_continues = False
        """Whether it is to do nothing if the run has ended while it waited for the lease."""
        self.is_held = self.has_ended = self.has_requests = self.is_drained = False
        self.was_cancelled = False
        """Whether someone has asked for its end."""
        self.held_seq = self.held_at = 0
        self.is_stored = False
        """Whether its wait is durable, so that its caller must hear of that, whatever fails afterwards."""
        self.unstored: ParError | None = None
        """Why its last events could not be stored, if so."""
        self.has_attempts = False
        """Whether its log has recoveries that no progress has followed."""
        self.has_progressed = False
        self.begun: asyncio.Event | None = None
        self.shown: deque[Shown] = deque(maxlen=MAX_SHOWN)
        self.emitted = self.step_begins = 0
        """How many live events there were, in all and before the current step."""
        self.listener: Callable[[Run, Shown | None], None] | None = None
        """Set while anyone follows the run. None in place of an event means that the log has news."""

    def hold(self, session: LogicalSession) -> None:
        self.session, self.is_held, self.held_seq, self.held_at = session, True, session.seq, now_ms()

    @property
    def wake_at(self) -> int | None:
        return None if is_child(self.session.header) else now_ms()

    @property
    def suspended(self) -> bool:
        if self.was_cancelled:
            return False
        if self.is_drained and self.detached:
            return True
        return self.owner.suspended if self.owner else bool(self.owner_stops and self.owner_stops())

    @property
    def cancel_took(self) -> bool:
        """False if the run had logged an end of its own before the cancellation reached it."""
        has_own_end = self.session.seq > self.held_seq and self.session.status in ("completed", "failed")
        return self.was_cancelled and not has_own_end

    @property
    def watched(self) -> bool:
        return self.listener is not None or (self.owner is not None and self.owner.watched)

    def emit(self, event: RunEvent) -> None:
        if type(event) is StepStarted:
            self.step_begins = self.emitted
            if not (self.detached or self.listener):  # Nobody can still ask for an earlier step's events.
                self.shown.clear()
        self.emitted += 1
        self.shown.append(shown := (self.session.seq, event))
        if self.listener:
            self.listener(self, shown)

    async def begin(self) -> None:
        try:
            await self._sessions.flush(self.session)
        except ParError:
            if self.is_new and not is_child(self.session.header):  # Its caller hears that it did not start.
                self.detached = False
            raise
        self.is_new = False
        if self.begun:
            self.begun.set()
        if self.listener:
            self.listener(self, None)

    def progressed(self) -> None:
        self.has_progressed = True
        if self.has_attempts and not self.has_ended:
            self.has_attempts = False
            self.session.append("worker/progressed", {})
        if self.owner:
            self.owner.progressed()

    def cancel(self) -> None:
        if not (self.was_cancelled or self.has_ended):  # A second cancellation would cut the clean-up short.
            self.was_cancelled = True
            self.task.cancel()
