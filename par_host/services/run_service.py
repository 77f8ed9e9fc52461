"""`runs`: the one owner of durable work. A run is a session that a handler takes forward under its lease.

The session's `status` and `wake_at` say where the run stands:

- "running", with `wake_at` set: a host has it, or had it when it stopped. A worker recovers it.
- "completed", "failed", "cancelled" or "interrupted": it has ended.
- Any other, such as "waiting": it rests until `wake_at`, or until it is woken.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, Protocol

from par_host.errors import ParError
from par_host.services.definition import optional_member
from par_host.services.files import File, Image
from par_host.services.runs import RunEvent, new_id
from par_host.services.scopes import ALL_SCOPES, AnyScope
from par_host.services.session_log import LogicalSession, SessionEvent, SessionHeader
from par_host.services.sessions import SessionTip
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class RunMessage:
    """Input for a run that is under way. It is not stored until the run takes it."""

    kind: Literal["steer", "follow_up"]
    input: Sequence[str | Image | File]
    id: str = field(default_factory=lambda: new_id("msg"))
    request: Mapping[str, str] = field(default_factory=dict)
    """The `request_id` and `digest` to log with it, by which its sender finds it again."""


@value_type(frozen=True, slots=True)
class RunFault:
    """One reason why this host could not continue a stored run."""

    id: str
    scope: str
    kind: str
    status: str | None
    code: str
    message: str
    remedy: str
    warning: bool = False
    """Whether it may go on all the same, as when its caller can pass the missing `deps` to `resume`."""


class ActiveRun(Protocol):
    """A run while this host holds its lease."""

    session: LogicalSession
    args: Any
    """What `start` was given. It is never stored, so a worker has None, and it is dropped once the run's task ends."""
    messages: deque[RunMessage] | None
    """Where `send` puts input. A handler that takes any sets it, and sets None again once it takes no more."""

    @property
    def shown(self) -> Sequence[tuple[int, RunEvent]]:
        """Its latest live events, each with the length of the log at the time."""

    @property
    def claimed(self) -> bool:
        """Whether it was found due, rather than started by a caller."""

    @property
    def detached(self) -> bool:
        """Whether it goes on without a caller, as a claimed run does."""

    @property
    def wake_at(self) -> int | None:
        """What to store with the status "running": now; or None for a child, which its parent continues."""

    @property
    def suspended(self) -> bool:
        """Whether it is being cancelled only because the host stops. Leave the log as it is, for a worker."""

    @property
    def watched(self) -> bool:
        """Whether anyone follows it, in any process."""

    def emit(self, event: RunEvent) -> None:
        """Show an event to the followers. It is not stored."""

    async def begin(self) -> None:
        """Make the log durable, and tell the followers and whoever waits in `resume`."""

    def progressed(self) -> None:
        """Note finished work, such as a tool call or a step. That resets the count of recoveries."""


class RunHandler(Protocol):
    """Both methods run under the run's lease.

    A handler may also define `async priority(header)`, a number: of its due runs, those with the highest go first.
    And `async check(tip)`, a list of `ParError`: what would keep this host from continuing that unfinished run. It has
    no lease, and only reads. An error with `warning` in its details is one that need not stop the run.
    """

    async def advance(self, run: ActiveRun) -> Any:
        """Work until the run ends or waits, and log that. A claimed run that raises a `ParError` is put off.

        One that rests, and raises `session_busy` with nothing logged, stays due and is soon tried again.
        Store the status "running" and `await run.begin()` before any work, since only then is a crash counted.
        """

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        """End the run in its log, unless it has ended. It runs no tool. The reason's category may be `cancelled`."""


class RunService(Protocol):
    def register(
        self,
        kind: str,
        handler: RunHandler,
        *,
        concurrency: int = 16,
        drain_timeout: float | None = 30,
        poll_interval: float = 0.5,
    ) -> Callable[[], None]:
        """Have the handler serve the sessions of this kind. Returns the undo.

        Args:
            concurrency: How many due runs this host claims at once.
            drain_timeout: Seconds that its runs get at shutdown. None lets them go on while other kinds drain.
            poll_interval: Seconds between listings of due work. A host uses the least of all its kinds.
        """

    def start(
        self,
        kind: str,
        id: str,
        *,
        scope: AnyScope,
        args: Any = None,
        parent: SessionHeader | None = None,
        detached: bool = False,
        create: bool = True,
        wait: float | None = None,
        tell_parent: bool = True,
    ) -> "asyncio.Task[Any]":
        """Lease the session and `advance` it, in a task that gives what that gives. Raises `host_stopping`.

        Cancelling the task ends the run. At shutdown, a `detached` one is left for a worker instead.

        Args:
            wait: Seconds to wait for the lease, which may be infinite; by default, those of `sessions`.
            tell_parent: False if the parent's handler finds and cancels this child by itself.
        """

    async def resume(self, id: str, *, scope: AnyScope) -> None:
        """Continue a run in the background of this host. Returns once it has begun, or is in other hands."""

    async def adopt(self, id: str, *, scope: AnyScope) -> None:
        """Have this host claim the run whenever it is due, even if it is no worker."""

    async def wake(self, id: str, *, scope: AnyScope, at: int | None = None) -> bool:
        """Make a run due, by default now; for a child, its outermost owner. False if it has ended.

        It never waits for the run. A wake that comes while the run is held takes effect when it is let go.
        """

    async def cancel(self, id: str, *, scope: AnyScope) -> bool:
        """End a run and its children, from any process. False if it had ended. A later turn is spared."""

    async def append(self, id: str, events: Sequence[tuple[str, Mapping[str, Any]]], *, scope: AnyScope) -> None:
        """Log these types and data in a run's session, even while another host holds it. They must be no messages.

        Returns once they are durable. Raises `session_busy` if the holder does not answer; the request then holds.
        """

    async def cancel_children(self, session: LogicalSession) -> None:
        """Cancel the runs that were started with this held session as their `parent`, since its latest turn began."""

    def send(self, id: str, message: RunMessage, *, scope: str, turn: int | None = None) -> Awaitable[None]:
        """Hand input to whoever holds the run, or only to the turn that starts at seq `turn`.

        A run of this host has it at once. For another host's, await the result.
        Raises `run_ended`, `timeout`, and without signals `unsupported` for a run in another process.
        """

    def follow(
        self, id: str, *, scope: AnyScope, cursor: int = 0, until: Callable[[SessionTip], bool] | None = None
    ) -> AsyncIterator[SessionEvent | RunEvent]:
        """The logged events from `cursor` on, with live ones between them, until the run ends or rests."""

    @optional_member
    async def check(self, *, scope: AnyScope = ALL_SCOPES) -> Sequence[RunFault]:
        """What keeps this host from continuing each unfinished run, by scope and id. It only reads, with no lease."""

    def current(self) -> ActiveRun | None:
        """The run on whose behalf the calling task works."""
