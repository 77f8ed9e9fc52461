"""The answers of `session_query`, and the requests that a host does not make by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Generic, TypeVar

from par_host.services.messages import Usage
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_query import ListSessions, _Selection
from par_host.services.values import value_type

T = TypeVar("T")


@value_type(frozen=True, slots=True)
class SessionStats:
    """Of a session's own events: what a fork inherited counts for its parent alone, and replacing changes nothing."""

    turns: int = 0
    steps: int = 0
    tool_calls: int = 0
    """Those that have a result."""
    usage: Usage = field(default_factory=Usage)
    model_ms: int = 0
    tool_ms: int = 0


@value_type(frozen=True, slots=True)
class SessionInfo:
    id: str
    scope: str
    kind: str
    title: str
    """From the latest `session/title` event, or else the start of the first message from a person."""
    agent: str | None
    """Of the latest turn."""
    status: str | None
    wake_at: int | None
    created_at: int
    updated_at: int
    parent: str | None
    inherited: int | None
    events: int
    stats: SessionStats
    damage: str | None = None
    """Why it cannot be read to its end. The other fields then tell of the part before."""
    active_at: int = 0
    """Of its latest message or rewind, or else of its creation."""
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)


@value_type(frozen=True, slots=True)
class SearchHit:
    """A session, and the first of its messages and titles that has every word."""

    id: str
    seq: int
    snippet: str
    session: SessionInfo


@value_type(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    cursor: str | None = None
    """Put it in the same request for the next page; None after the last. Appends and deletions do not upset it."""
    damaged: Sequence[str] = ()
    """The ids of the sessions that this page lists or passes over, and that could not be read to their end."""


@value_type(frozen=True, slots=True)
class Totals:
    sessions: int
    stats: SessionStats
    damaged: Sequence[str] = ()
    """The ids of those that count only up to their damage."""


@value_type(frozen=True, slots=True)
class Lineage:
    session: SessionInfo
    ancestors: Sequence[SessionInfo]
    """From the parent upwards."""
    descendants: Sequence[SessionInfo]
    """Forks and children, each after its own parent."""
    missing_parent: str | None = None
    """The id at which the ancestors end because it was deleted."""


@value_type(frozen=True, kw_only=True)
class ListConversations(ListSessions):
    """The most recently active first, without children and plugins' own. One that becomes active leaves its place."""

    metadata: Mapping[str, Any] | None = None
    """The values that each must have."""


@value_type(frozen=True)
class SearchSessions(ListSessions):
    """In the same order, those with a message that has all of these words. No character is an operator."""

    text: str


@value_type(frozen=True, kw_only=True)
class SumSessions(_Selection):
    """Their statistics, added up."""


@value_type(frozen=True)
class TraceLineage:
    """Raises `session_not_found`."""

    session_id: str
    scope: AnyScope = field(default=DEFAULT_SCOPE, kw_only=True)


@value_type(frozen=True, kw_only=True)
class ReadEvents:
    """Raises `session_not_found`, and `session_corrupt` on reaching damage."""

    session_id: str = field(kw_only=False)
    scope: AnyScope = DEFAULT_SCOPE
    types: Sequence[str] | None = None
    start: int | None = None
    """The seq to begin at. By default the first, or with `backward` the last."""
    backward: bool = False
    limit: int = 200
    cursor: str | None = None
