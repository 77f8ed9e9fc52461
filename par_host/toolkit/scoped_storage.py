"""Ids belong to a scope, but a store keys on one string. This maps the one to the other, above any store.

A session is stored under a key made of its id and its scope, and its stored header has the id as `name`. One that
format 1 stored lies under its plain id, and stays there. None is ever stored so again, so two hosts cannot disagree
about where a new session goes.
"""

import re
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256

from par_host.errors import ParError
from par_host.services.scopes import ALL_SCOPES, AnyScope, check_name
from par_host.services.session_log import PLUGIN_PREFIX, SessionHeader
from par_host.services.session_storage import UNKNOWN_SCOPE, Lease, RecordBatch, SessionStorage, StoredSession
from par_host.services.sessions import SessionTip

_KEY = re.compile(r"(.+)-([0-9a-f]{16})([0-9a-f]{16})", re.DOTALL)
_DAMAGED = ("session_corrupt", "unsupported_format")
_KEPT = [field for field in SessionHeader.__slots__ if field not in ("id", "name")]
_DUE_PAGE = 20_000
_REMEMBERED = 1024
_SCOPES_NAMED = 20


@lru_cache(256)
def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _prefix(id: str) -> str:
    """All scopes' keys for one id begin alike, so one short listing finds them."""
    return f"{id[:220]}-{_digest(id)}"


class ScopedStorage:
    """A store as `sessions` and `session_query` see it. No header or error that it gives has a key in it."""

    FILES = f"{PLUGIN_PREFIX}stored-file:"
    """How the id and the key begin of a session that holds only the bytes of another's file. No listing shows it."""

    def __init__(self, storage: SessionStorage) -> None:
        self.raw = storage
        self._is_plain: dict[str, bool] = {}
        """By key, whether a session that was not found under it lies under its plain id."""
        self._due: dict[str | None, dict[tuple[str, str, int], SessionTip]] = {}
        """By kind, the latest answer of `due`. A worker asks often, and most of a backlog has not changed."""

    @staticmethod
    def key(id: str, scope: str) -> str:
        """What the store calls a session that is made today."""
        return _prefix(id) + _digest(scope)

    def log(self, id: str, scope: str, *, is_new: bool = False) -> "StoredLog":
        """The place of one session, which need not exist. `is_new` says that its id has just been drawn."""
        key = self.key(id, scope)
        return StoredLog(self, id, scope, key, False if is_new else self._is_plain.get(key))

    async def scope_of(self, id: str, unstored: Collection[str] = ()) -> str | None:
        """The one scope that has this id, counting those in `unstored`. Raises `session_ambiguous` for several."""
        scopes = {*unstored, *(await self._keys_by_scope(id))}
        if len(scopes) > 1:
            raise self.ambiguous(id, scopes)
        return scopes.pop() if scopes else None

    @staticmethod
    def ambiguous(id: str, scopes: Collection[str]) -> ParError:
        """The error for an id that is looked up in all scopes, and that these have."""
        named, more = sorted(scopes)[:_SCOPES_NAMED], " and more" * (len(scopes) > _SCOPES_NAMED)
        return ParError(
            f"Several scopes have the id {id!r}: {', '.join(map(repr, named))}{more}.",
            code="session_ambiguous",
            remedy="Name one: `scope=` in Python, `--scope` in a command, `?scope=` in a URL.",
            details={"session_id": id, "scopes": named},
        )

    async def list(self, scope: AnyScope) -> AsyncIterator[StoredSession]:
        """Every session, in no order that a caller can use."""
        if scope is not ALL_SCOPES:
            check_name("scope", scope)
        after = None
        while page := await self.raw.list(scope=scope, after=after):
            after = page[-1].header.id
            for stored in page:
                yield _shown(stored)

    async def children(self, scope: str, parents: Collection[str]) -> Sequence[StoredSession]:
        """The sessions of this scope that name one of these as their parent, forks included."""
        if indexed := getattr(self.raw, "children", None):
            found = [*map(_shown, await indexed(scope, [*parents]))]
            return [stored for stored in found if stored.header.scope == scope and stored.header.parent in parents]
        return [stored async for stored in self.list(scope) if stored.header.parent in parents]

    async def due(self, kind: str | None, by: int) -> Sequence[SessionTip]:
        """The sessions of every scope whose `wake_at` is not later than `by`, in no order that a caller can use."""
        known, found, after = self._due.pop(kind, {}), {}, None
        while True:
            page = await self.raw.list(kind=kind, due_by=by, after=after, limit=_DUE_PAGE)
            for stored in page:
                header = stored.header
                # Mending a header changes no revision, but a listing gives a damaged one no time of creation.
                version = header.id, stored.revision, header.created_at
                found[version] = known.get(version) or _tip(_shown(stored))
            if len(page) < _DUE_PAGE:
                break
            after = page[-1].header.id
        if found:
            self._due[kind] = found
        return [*found.values()]

    async def describe(self, key: str) -> StoredSession | None:
        """The session that the store has under a key from its `changes`. A damaged one is told as well as can be."""
        try:
            stored = await self.raw.stat(key)
        except ParError as error:
            if error.code not in _DAMAGED:
                raise
            stored = await self._listed(key)
        return stored and _shown(stored)

    async def _listed(self, key: str) -> StoredSession | None:
        after = key[:-1]
        while page := await self.raw.list(after=after, limit=100):
            for stored in page:
                if (after := stored.header.id) >= key:
                    return stored if after == key else None
        return None

    async def _keys_by_scope(self, id: str) -> dict[str, str]:
        prefix = _prefix(id)
        for limit in 2, _SCOPES_NAMED + 1:  # Most ids have one scope, and the rows after it are wasted.
            page = await self.raw.list(after=prefix, limit=limit)
            matches = [stored for stored in page if stored.header.id.startswith(prefix)]
            if len(matches) < limit:
                break
        keys = {shown.scope: each.header.id for each in matches if (shown := _shown(each).header).id == id}
        if (plain := await self.describe(id)) and plain.header.id == id:
            keys.setdefault(plain.header.scope, id)
        return keys

    def _remember(self, key: str, is_plain: bool) -> None:
        self._is_plain[key] = is_plain
        if len(self._is_plain) > _REMEMBERED:
            del self._is_plain[next(iter(self._is_plain))]


class StoredLog:
    """One session's place in the store. Call `stat` before `read`, and again under a lease, since it may move `key`."""

    def __init__(self, storage: ScopedStorage, id: str, scope: str, key: str, is_plain: bool | None) -> None:
        self._storage, self._raw, self.id, self.scope = storage, storage.raw, id, scope
        self._own_key, self._is_plain = key, is_plain
        self.key = id if is_plain else key

    async def stat(self) -> StoredSession | None:
        try:
            if self.scope == UNKNOWN_SCOPE:  # Damage hides the scope from which its key was made.
                self.key = (await self._storage._keys_by_scope(self.id)).get(self.scope, self._own_key)
                return self._checked(await self._raw.stat(self.key))
            if self._is_plain and (stored := await self._stat_plain()):
                return stored
            if (stored := await self._raw.stat(self.key)) or self._is_plain is False:
                return self._checked(stored)
            return await self._stat_plain()
        except ParError as error:
            raise self._unkeyed(error) from error.__cause__

    async def describe(self) -> StoredSession | None:
        """After `stat` has met damage: what a listing says of the session."""
        return await self._storage.describe(self.key)

    async def read(self, start: int, stop: int) -> Sequence[str]:
        try:
            return await self._raw.read(self.key, start, stop)
        except ParError as error:
            raise self._unkeyed(error) from error.__cause__

    async def acquire(self, wait: float) -> Lease | None:
        try:
            return await self._raw.acquire(self.key, wait)
        except ParError as error:
            raise self._unkeyed(error) from error.__cause__

    async def append(self, lease: Lease, batch: RecordBatch) -> str:
        if (key := lease.session_id) != self.id:
            header = _renamed(batch.header, key, self.id)
            batch = RecordBatch(
                header, batch.start, batch.records, batch.updated_at, batch.status, batch.wake_at, batch.create
            )
        try:
            return await self._raw.append(lease, batch)
        except ParError as error:
            raise self._unkeyed(error) from error.__cause__

    async def delete(self, lease: Lease) -> None:
        try:
            await self._raw.delete(lease)
        except ParError as error:
            raise self._unkeyed(error) from error.__cause__

    async def _stat_plain(self) -> StoredSession | None:
        """The session of format 1, if it is this scope's. Another scope's must not show, even by its damage."""
        try:
            stored = await self._raw.stat(self.id)
        except ParError as error:
            if error.code not in _DAMAGED:
                raise
            listed = await self._storage.describe(self.id)
            if listed and listed.header.id == self.id and listed.header.scope in (self.scope, UNKNOWN_SCOPE):
                self._settle(is_plain=True)
                raise
            stored = None
        is_ours = stored is not None and stored.header.name is None and stored.header.scope == self.scope
        self._settle(is_plain=is_ours)
        return stored if is_ours else None

    def _settle(self, *, is_plain: bool) -> None:
        self._is_plain, self.key = is_plain, self.id if is_plain else self._own_key
        self._storage._remember(self._own_key, is_plain)

    def _checked(self, stored: StoredSession | None) -> StoredSession | None:
        if stored is None:
            return None
        if (stored.header.name or stored.header.id, stored.header.scope) != (self.id, self.scope):
            raise ParError(
                f"The session {self.id!r} is damaged: its header is another session's.",
                category="external_failure",
                code="session_corrupt",
                remedy="Restore the session from a backup, or delete it.",
                details={"session_id": self.id},
            )
        return _with_header(stored, _renamed(stored.header, self.id, None))

    def _unkeyed(self, error: ParError) -> ParError:
        quoted = repr(self._own_key if self.key == self.id else self.key)
        error.message = error.message.replace(quoted, repr(self.id))
        error.args = (error.message,)
        if error.details.get("session_id") == self.key:
            error.details = {**error.details, "session_id": self.id}
        return error


def _shown(stored: StoredSession) -> StoredSession:
    header = stored.header
    key, id = header.id, header.name
    if id is not None and key.startswith(id[:220]) and key.endswith(_digest(header.scope)):
        return _with_header(stored, _renamed(header, id, None))
    # It is of format 1, or its header is damaged. A key then still tells the id, unless that was too long for it.
    if (parts := _KEY.fullmatch(key)) and parts[2] == _digest(parts[1]):
        scope = header.scope if parts[3] == _digest(header.scope) else UNKNOWN_SCOPE
        return _with_header(stored, replace(header, id=parts[1], scope=scope, name=None))
    return stored if id is None else _with_header(stored, _renamed(header, key, None))


def _renamed(header: SessionHeader, id: str, name: str | None) -> SessionHeader:
    """As `replace`, without checking every field again, which a long listing would feel."""
    copy, put = object.__new__(SessionHeader), object.__setattr__
    for field in _KEPT:
        put(copy, field, getattr(header, field))
    put(copy, "id", id)
    put(copy, "name", name)
    return copy


def _tip(stored: StoredSession) -> SessionTip:
    return SessionTip(stored.header, stored.seq, stored.status, stored.wake_at)


def _with_header(stored: StoredSession, header: SessionHeader) -> StoredSession:
    return StoredSession(header, stored.seq, stored.revision, stored.updated_at, stored.status, stored.wake_at)
