"""`mcp`: the Model Context Protocol servers that this host uses. Not mounted by default."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from par_host.errors import ParError
from par_host.services.approvals import Approval
from par_host.services.definition import optional_member
from par_host.services.events import Event
from par_host.services.messages import Message
from par_host.services.runs import RunContext
from par_host.services.scopes import DEFAULT_SCOPE
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class McpServer:
    name: str
    transport: str
    """`stdio`, `http` or `sse`."""
    status: str
    """`starting`, `ready`, `needs_login`, `failed`, `stopped` or `disabled`."""
    error: ParError | None
    """Why it is `failed`."""
    tools: Mapping[str, str]
    """From each tool's name on this host to its name on the server."""
    skipped: Mapping[str, str]
    """From the server's name of each tool that cannot be offered to the reason."""


@value_type(frozen=True, slots=True)
class McpResource:
    uri: str
    """With `{placeholders}` if it is a template."""
    name: str
    description: str = ""
    media_type: str | None = None
    template: bool = False


@value_type(frozen=True, slots=True)
class McpContent:
    uri: str
    data: str | bytes
    media_type: str | None = None


@value_type(frozen=True, slots=True)
class McpPrompt:
    name: str
    description: str
    arguments: Mapping[str, bool]
    """Whether each is required."""


@value_type(frozen=True, slots=True)
class McpElicitation:
    """A server asks the user to fill in a form."""

    server: str
    message: str
    schema: Mapping[str, Any]
    run: RunContext | None
    """None if no run is calling the server, or several are and the protocol does not say which is meant."""


class McpService(Protocol):
    """A request raises `unknown_server`, `mcp_unavailable`, `mcp_connection_lost`, `mcp_error` or `timeout`.

    One to a failed server connects again first. Its `run` is what `on_headers` functions and events are given, and
    says whose login is used.
    """

    def servers(self) -> Sequence[McpServer]:
        """As they are now, in the composition's order."""

    async def resources(self, server: str, *, run: RunContext | None = None) -> Sequence[McpResource]: ...

    async def read_resource(self, server: str, uri: str, *, run: RunContext | None = None) -> Sequence[McpContent]: ...

    async def prompts(self, server: str, *, run: RunContext | None = None) -> Sequence[McpPrompt]: ...

    async def render_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None, *, run: RunContext | None = None
    ) -> Sequence[Message]: ...

    def on_elicitation(
        self, callback: Callable[[McpElicitation], Awaitable[Mapping[str, Any] | None] | Mapping[str, Any] | None], /
    ) -> Callable[[], None]:
        """Answer with the form's values, to which the schema's defaults are added, or decline with None.

        The latest callback is asked, and with none every form is declined. Returns the undo.
        """

    def on_headers(
        self, server: str, function: Callable[[RunContext], Awaitable[Mapping[str, str]] | Mapping[str, str]], /
    ) -> Callable[[], None]:
        """Add HTTP headers to each request of a run, which then has a connection to itself. Returns the undo."""

    @optional_member
    async def start_login(self, server: str, *, scope: str = DEFAULT_SCOPE) -> str:
        """The URL that the scope's user is to open. Raises `mcp_no_login` and `mcp_login_failed`."""

    @optional_member
    async def finish_login(self, url: str, *, scope: str = DEFAULT_SCOPE) -> Sequence[Approval]:
        """Take the URL to which the browser came back, in any process. Raises `mcp_login_refused`.

        `scope` is that of the user whom you have identified in that browser. Never take it from the URL.
        Gives the approvals that waited for the login, now decided, whose runs are left to a worker or a `resume`.
        """

    @optional_member
    async def login(self, server: str, *, scope: str = DEFAULT_SCOPE) -> Sequence[Approval]:
        """Start and finish one in this machine's browser. The URL is printed on stderr."""

    @optional_member
    async def logout(self, server: str, *, scope: str = DEFAULT_SCOPE) -> None:
        """Delete the scope's tokens, and have them revoked if the issuer can. Harmless if it has none."""


class McpServerStarted(Event):
    """Also after a reconnection."""

    type: ClassVar[str] = "mcp/server_started"
    server: str
    tools: int


class McpServerFailed(Event):
    type: ClassVar[str] = "mcp/server_failed"
    server: str
    code: str


class McpServerStopped(Event):
    type: ClassVar[str] = "mcp/server_stopped"
    server: str


class McpToolInvoked(Event):
    """Here and in `McpToolCompleted`, `tool` is the name on the server."""

    type: ClassVar[str] = "mcp/tool_invoked"
    server: str
    tool: str
    call_id: str


class McpToolCompleted(Event):
    """However the call ended."""

    type: ClassVar[str] = "mcp/tool_completed"
    server: str
    tool: str
    call_id: str
    is_error: bool
    seconds: float


class McpResourceRead(Event):
    type: ClassVar[str] = "mcp/resource_read"
    server: str
    uri: str


class McpPromptRendered(Event):
    type: ClassVar[str] = "mcp/prompt_rendered"
    server: str
    prompt: str
