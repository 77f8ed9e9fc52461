"""`session_query`: reads that open nothing. They take no lease and change no session, and see this host's live ones.

Every request has a `scope`, outside which nothing exists. A wrong request raises `invalid_input`, and a cursor from
another one `invalid_cursor`. A `limit` is 1 to 1,000.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, overload

from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_log import SessionEvent
from par_host.services.values import value_type

if TYPE_CHECKING:
    from par_host.services.query_values import (
        Lineage,
        Page,
        ReadEvents,
        SearchHit,
        SearchSessions,
        SessionInfo,
        SumSessions,
        Totals,
        TraceLineage,
    )


@value_type(frozen=True, kw_only=True)
class _Selection:
    """Sessions that pass every filter that is set. Times are inclusive."""

    scope: AnyScope = DEFAULT_SCOPE
    kind: str | None = "conversation"
    ids: Sequence[str] | None = None
    status: str | None = None
    agent: str | None = None
    parent: str | None = None
    created_from: int | None = None
    created_to: int | None = None


@value_type(frozen=True, kw_only=True)
class ListSessions(_Selection):
    """The most recently created first."""

    limit: int = 50
    cursor: str | None = None


class SessionQueryService(Protocol):
    @overload
    async def query(self, request: "SearchSessions") -> "Page[SearchHit]": ...  # type: ignore[overload-overlap]

    @overload
    async def query(self, request: ListSessions) -> "Page[SessionInfo]": ...

    @overload
    async def query(self, request: "SumSessions") -> "Totals": ...

    @overload
    async def query(self, request: "TraceLineage") -> "Lineage": ...

    @overload
    async def query(self, request: "ReadEvents") -> "Page[SessionEvent]": ...
