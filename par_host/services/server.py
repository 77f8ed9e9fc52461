"""`server`: the host over HTTP. Not mounted by default."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from par_host.errors import ParError
from par_host.services.agents import Agent
from par_host.services.approvals import Approval
from par_host.services.definition import optional_member
from par_host.services.scopes import ALL_SCOPES, DEFAULT_SCOPE, AnyScope, check_name
from par_host.services.values import value_type

if TYPE_CHECKING:
    from par_host.services.workflow_definition import Workflow

T = TypeVar("T")
_Message = MutableMapping[str, Any]


@value_type(frozen=True, slots=True)
class Caller:
    """Who the client of a request is."""

    name: str
    scope: AnyScope
    """`ALL_SCOPES` for an operator."""
    roles: Sequence[str] = ()
    staff: bool = field(default=False, kw_only=True)
    """Whether it reads the raw logs of its scope, and decides approvals that name no role. An operator always does."""

    def __post_init__(self) -> None:
        check_name("caller's name", self.name)
        roles = [self.roles] if isinstance(self.roles, str) else self.roles
        object.__setattr__(self, "roles", tuple(check_name("role", role) for role in roles))
        if self.scope is ALL_SCOPES:
            object.__setattr__(self, "staff", True)
        else:
            check_name("scope", self.scope)

    @property
    def tenant(self) -> str:
        """The one scope in which the caller creates things. An operator's is the default scope."""
        return DEFAULT_SCOPE if self.scope is ALL_SCOPES else self.scope


@value_type(frozen=True, slots=True)
class HttpRoute:
    """What the `http_routes` hook returns. It is served under /api/plugins/<mount>.

    The handler takes the path's parameters by name, and any of `caller`, `body` and `query`; the last two are
    annotated with pydantic models. What it returns is sent as JSON.
    """

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    """Such as "/ratings/{id}"."""
    handler: Callable[..., Awaitable[Any]]
    roles: Sequence[str] = field(default=(), kw_only=True)
    """The caller needs one of these. With none, any caller will do."""


class CallerAccess(Protocol):
    """What one caller may do and see. A check does nothing but raise to refuse: make it before the service's call.

    Those that let work begin also take one of the caller's running turns, once, until the request ends.
    """

    @property
    def caller(self) -> Caller: ...

    @property
    def scope(self) -> AnyScope:
        """To be passed to every service."""

    @property
    def chosen_agent(self) -> str | None:
        """The one that `regenerate` has allowed, to be passed on."""

    def agents(self) -> list[Agent]:
        """The exposed ones."""

    def agent(self, name: str) -> Agent:
        """Raises `unknown_agent`, also for one that is hidden."""

    def workflows(self) -> "list[Workflow]":
        """The exposed ones."""

    async def chat(
        self, agent: str, session_id: str | None, variables: Iterable[str] | None = None, on_busy: str = "wait"
    ) -> None: ...

    async def read_session(self, id: str) -> None: ...

    async def read_conversation(self, id: str) -> None: ...

    async def resume_turn(self, id: str) -> None: ...

    async def cancel_turn(self, id: str) -> None: ...

    async def rewind_conversation(self, id: str) -> None: ...

    async def regenerate(self, id: str, agent: str | None) -> None: ...

    async def read_approval(self, id: str) -> None: ...

    async def decide(self, id: str, arguments: dict[str, Any] | None, resume: bool) -> None:
        """Pass the caller's name and roles to `approvals.decide`, which checks the roles that an approval names."""

    async def run_workflow(self, name: str, run_id: str | None, inputs: Iterable[str] | None) -> None: ...

    async def read_run(self, id: str) -> None: ...

    async def resume_run(self, id: str) -> None: ...

    def goes_on(self, session_id: str) -> None:
        """Keep the running turn after the request, for as long as the work runs in this session."""

    def may_decide(self, approval: Approval) -> bool:
        """Whether it is worth asking this caller."""

    def shown(self, value: T) -> T | None:
        """An event, approval, `ChatCall` or workflow run, cut to what the caller may see. None if that is nothing.

        It does not look into the objects that `value` holds.
        """

    def shown_error(self, error: ParError, *, from_log: bool = False) -> ParError:
        """`from_log` is for the failure of a turn that was followed, since the log does not say whose words it has."""


class HttpExchange(CallerAccess, Protocol):
    """A request to an `HttpEndpoint`, which has passed the checks of host, origin, caller and rate."""

    @property
    def request(self) -> Any:
        """Starlette's, for the method, headers and query. Reading the body through it would pass the limits by."""

    @property
    def identified(self) -> bool:
        """False for a stranger at an anonymous endpoint, to whom `caller`, `scope` and each check are a 401."""

    async def body(self) -> bytes:
        """Within the limits of size and time. It can be read once."""

    async def json(self) -> dict[str, Any]:
        """The body, which must be one object."""

    async def while_connected(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, and cancel it if the client leaves. Read the body first."""

    def stream(
        self, frames: AsyncGenerator[str], session_id: str, headers: Mapping[str, str] | None = None, *, cut: str = ""
    ) -> Any:
        """A response of server-sent events, each frame with its own blank line, and keep-alive comments between them.

        It ends when the client leaves, and at shutdown once that session no longer runs here. `cut` is the last
        frame in that case, for clients that take any end for a success.
        """


@value_type(frozen=True, slots=True)
class HttpEndpoint:
    """What the `http_routes` hook returns for a protocol that needs a top-level path.

    The handler takes an `HttpExchange`, and the path's parameters by name. It returns an ASGI application, such as a
    Starlette response, or else a value to be sent as JSON.
    """

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    """Such as "/ag-ui/{agent}"."""
    handler: Callable[..., Awaitable[Any]]
    anonymous: bool = field(default=False, kw_only=True)
    """Whether strangers are let in too."""
    own_query: bool = field(default=False, kw_only=True)
    """Whether others write its query, so that a `scope` there is not taken for a tenant."""


class ServerService(Protocol):
    """An ASGI application, which works under any path prefix. It runs on the host's event loop."""

    async def __call__(
        self, scope: _Message, receive: Callable[[], Awaitable[_Message]], send: Callable[[_Message], Awaitable[None]]
    ) -> None: ...

    def listen(self, host: str | None = None, port: int | None = None) -> AbstractAsyncContextManager[str]:
        """Serve on a socket of its own, and give the URL. Leaving the block lets running requests finish.

        Port 0 is any free one. Raises `tokens_required` and `listen_failed`.
        """

    @optional_member
    def access(self, caller: Caller) -> CallerAccess:
        """For a transport other than HTTP, whose caller you have identified. It has no limits of rate or turns."""


class McpServerService(Protocol):
    async def serve_stdio(self, access: CallerAccess) -> None:
        """Serve MCP on this process's stdin and stdout, until stdin ends. Stray prints go to stderr meanwhile."""
