"""`approvals`: decisions by people, which outlive the process that asked for them. Each is a session of its own."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from par_host.errors import ParError
from par_host.services.definition import optional_member
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope, check_name
from par_host.services.session_log import SessionHeader
from par_host.services.values import value_type

if TYPE_CHECKING:
    from par_host.services.tools import ToolRequest

ApprovalStatus: TypeAlias = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


@value_type(frozen=True, slots=True)
class ApprovalPolicy:
    """Who may decide, and for how long."""

    roles: Sequence[str] = ()
    """The decider needs one of these. With none, any of the server's staff may decide."""
    expires_in: float | None = None
    """Seconds."""
    prompt: str = ""
    confirmation: bool = False
    """Whether it only asks the user to confirm. The server then lets the user decide, but not change the arguments."""

    def __post_init__(self) -> None:
        roles = self.roles if isinstance(self.roles, Iterable) and not isinstance(self.roles, str) else [self.roles]
        object.__setattr__(self, "roles", tuple(check_name("role", role) for role in roles))
        seconds = self.expires_in
        if seconds is not None and (type(seconds) not in (int, float) or not 0 < seconds <= 1e9):
            remedy = "Give seconds above 0 and up to 1e9, or None for no limit."
            raise ParError(f"An approval cannot have expires_in={seconds!r}.", remedy=remedy)
        if not isinstance(self.prompt, str):
            raise ParError("An approval's prompt is not text.", remedy="Pass a string.")
        if not isinstance(self.confirmation, bool):
            raise ParError("An approval's `confirmation` is not a bool.", remedy="Pass True or False.")


@value_type(frozen=True, slots=True)
class Approval:
    id: str
    scope: str
    session_id: str
    """The session to resume: the outermost one, if a sub-agent asked, or the workflow run."""
    tool: str
    arguments: Mapping[str, Any]
    """What runs if it is approved: as asked, or as the decider changed them."""
    prompt: str
    roles: Sequence[str]
    """One of these is enough, unless several policies apply that share none: then it takes one from each."""
    created_at: int
    expires_at: int | None
    status: ApprovalStatus = "pending"
    by: str | None = None
    reason: str = ""
    confirmation: bool = False
    """Whether every policy that applies calls it the user's own confirmation, and nobody has escalated it."""
    call_id: str = ""
    """The call that it is for, which may be a sub-agent's."""


ApprovalHandler: TypeAlias = Callable[[Approval], Awaitable[None] | None]


class ApprovalService(Protocol):
    async def review(self, call: "ToolRequest", policy: ApprovalPolicy | None) -> Approval | None:
        """For the tool path: the approval that this call has, or a new one if `policy` or the composition wants one.

        A new one is durable, and its handlers have been awaited, before this returns. None means that none is needed.
        Raises `approval_required` without a session, and `approval_mismatch` if it is another tool's or session's.
        """

    async def withdraw(self, call_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """The call will never run. Harmless if it has no approval, or a decided one.

        It takes along those that the tool asked for itself, under the ids `<call_id>#1`, `<call_id>#2` and so on.
        """

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Approval:
        """It takes no lease. Raises `approval_not_found`, also for another scope's."""

    @optional_member
    async def idle(self, run: SessionHeader, ids: Sequence[str]) -> Mapping[str, Approval]:
        """Those of a workflow run's approvals, by id, that are pending and for which `review` has nothing to do.

        It may leave any out. A resume passes over the items of a map or a parallel step that wait only for these.
        """

    async def list(
        self, *, scope: AnyScope = DEFAULT_SCOPE, session_id: str | None = None, pending: bool = True
    ) -> Sequence[Approval]:
        """Oldest first. `pending=False` gives the others too."""

    async def decide(
        self,
        id: str,
        *,
        approve: bool,
        by: str,
        roles: Sequence[str] = (),
        reason: str = "",
        arguments: Mapping[str, Any] | None = None,
        resume: bool = False,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> Approval:
        """Record a decision, durably; it runs nothing. `roles` are the decider's. `resume` leaves the rest to a worker.

        The first decision wins. The very same one again gives the recorded outcome; another is `already_decided`.
        Also raises `approval_not_found`, `role_required` and `approval_expired`, and then changes nothing.
        """

    async def escalate(
        self,
        id: str,
        *,
        to: Sequence[str],
        by: str,
        roles: Sequence[str] = (),
        reason: str = "",
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> Approval:
        """Leave it pending for the roles `to`, in place of the earlier ones. Raises as `decide` does."""

    def add_handler(self, handler: ApprovalHandler) -> Callable[[], None]:
        """Tell a function of each new or escalated approval. If it decides before it returns, the run never waits.

        One that fails leaves the approval pending. Returns the undo.
        """
