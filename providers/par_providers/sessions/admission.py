"""Which caller may have the session under an id."""

from collections.abc import Callable

from par_host import ALL_SCOPES, DEFAULT_SCOPE, AnyScope, ParError, SessionHeader, check_name, new_id

Admit = Callable[[SessionHeader | None], None]
"""Sees the header under an id, or None, and raises if the caller may not go on."""


def new_header(id: str | None, scope: AnyScope, kind: str, parent: SessionHeader | None = None) -> SessionHeader:
    id = new_id("s") if id is None else id
    if parent:
        return SessionHeader(id, parent.scope, kind, parent=parent.id, depth=parent.depth + 1)
    return SessionHeader(id, DEFAULT_SCOPE if scope is ALL_SCOPES else scope, kind)


def in_scope(id: str, scope: AnyScope, *, must_exist: bool = True) -> Admit:
    check_name("session id", id)
    if scope is not ALL_SCOPES:
        check_name("scope", scope)

    def admit(header: SessionHeader | None) -> None:
        if must_exist if header is None else scope not in (ALL_SCOPES, header.scope):
            where = "" if scope is ALL_SCOPES else f" in the scope {scope!r}"
            raise ParError(
                f"There is no session {id!r}{where}.", code="session_not_found", remedy="Check the id and the scope."
            )

    return admit


def only_new(header: SessionHeader | None) -> None:
    if header:
        raise taken(header.id)


def taken(id: str) -> ParError:
    return ParError(f"The session id {id!r} is taken.", code="session_exists", remedy="Open it, or choose another id.")
