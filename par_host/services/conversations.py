"""`conversations`: what a chat screen needs of sessions."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol, Unpack

from par_host.services.agents import DetachedRun, RegenerateArguments, Run, RunResult
from par_host.services.files import File, Image
from par_host.services.messages import Citation, Message
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.values import value_type

if TYPE_CHECKING:
    from par_host.services.query_values import Page, SessionInfo


@value_type(frozen=True, slots=True)
class ChatCall:
    """A tool call in an answer."""

    id: str
    name: str
    arguments: str
    """The JSON text that the model wrote."""
    offset: int = 0
    """How many characters of the answer's text came before it."""
    result: str | None = None
    """None while it has none."""
    is_error: bool = False
    files: tuple[Image | File, ...] = ()
    """Those of its result."""


@value_type(frozen=True, slots=True)
class ChatMessage:
    """A person's message, or an answer with the tool calls that led to it."""

    id: str
    """It is valid in this session only."""
    role: Literal["user", "assistant"]
    text: str
    seq: int
    """Of its first event in the log."""
    created_at: int
    files: tuple[Image | File, ...] = ()
    """A large image comes as a `File`. No bytes are loaded until one is `read`."""
    tool_calls: tuple[ChatCall, ...] = ()
    citations: tuple[Citation, ...] = ()
    cut: bool = False
    """Whether the answer was stopped, or ran into its limit of tokens."""
    agent: str | None = None
    """The one that was asked, or that answered. None for an imported message."""


class ConversationService(Protocol):
    """A call that names a conversation raises `session_not_found` and `not_a_conversation`."""

    async def list(
        self,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> "Page[SessionInfo]":
        """The most recently active first, without sub-agents' sessions. Each has all the values of `metadata`."""

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> "SessionInfo": ...

    async def messages(
        self,
        id: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        limit: int = 200,
        cursor: str | None = None,
        backward: bool = False,
    ) -> "Page[ChatMessage]":
        """As a user sees them, oldest first. With `backward`, the latest page comes first."""

    async def create(
        self,
        id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        messages: Sequence[Message | Mapping[str, Any]] = (),
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "SessionInfo":
        """Store a history, whole or not at all. Raises `invalid_history` and `session_exists`."""

    async def update(
        self,
        id: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "SessionInfo":
        """Set the title, and these keys of the metadata; None removes one. A running turn is no obstacle."""

    async def rewind(self, id: str, message_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """That message and all after it leave the conversation. The log keeps them.

        Raises `message_not_found`, `session_busy` and `session_waiting`.
        """

    async def regenerate(self, id: str, **arguments: Unpack[RegenerateArguments]) -> RunResult[Any]:
        """Answer the last user message anew, with the arguments of its turn under these.

        Raises `nothing_to_regenerate`, `session_busy`, `session_waiting`, and what `invoke` does.
        """

    def stream_regenerate(self, id: str, **arguments: Unpack[RegenerateArguments]) -> AbstractAsyncContextManager[Run]:
        """As `agents.stream` is to `invoke`."""

    async def start_regenerate(self, id: str, **arguments: Unpack[RegenerateArguments]) -> DetachedRun:
        """As `agents.start` is to `invoke`."""
