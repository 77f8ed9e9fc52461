"""Deleting sessions: one, a tenant's, or those that have grown old."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack

from par_host import ALL_SCOPES, UNKNOWN_SCOPE, AnyScope, ParError, SessionStorage, StoredSession, now_ms
from par_providers.sessions.admission import in_scope
from par_providers.sessions.leases import Leases
from par_providers.sessions.reading import all_stored

FINISHED = (None, "completed", "failed", "cancelled", "interrupted")
AT_ONCE = 100
"""Deletions that run together share a commit and one scrub of the store."""
logger = logging.getLogger("par_host.sessions")


class Removal:
    def __init__(self, storage: SessionStorage, leases: Leases, deleted: Callable[[str, str | None], None]) -> None:
        self._storage, self._leases, self._deleted = storage, leases, deleted

    async def delete(self, id: str, scope: AnyScope) -> None:
        # A damaged header hides the scope, so only ALL_SCOPES can delete such a session.
        await self._delete(id, scope, lenient=scope is ALL_SCOPES)

    async def _delete(self, id: str, scope: AnyScope, *, lenient: bool) -> None:
        async with self._leases.held(id, in_scope(id, scope), self._leases.wait, lenient=lenient) as (lease, stored):
            await self._storage.delete(lease)
            self._deleted(id, stored.header.scope if stored else None)

    async def erase(self, scope: str, live: Iterable[str]) -> None:
        """A session that cannot be deleted spares no other. One made meanwhile, such as a fork, goes too."""
        failures: dict[str, BaseException] = {}
        ids = set(live)
        for _ in range(10):  # bounded, since the tenant may still be at work
            ids |= {stored.header.id async for stored in all_stored(self._storage, scope)} - failures.keys()
            if not ids:
                break
            while group := [ids.pop() for _ in range(min(AT_ONCE, len(ids)))]:
                deletions = (self._delete(id, scope, lenient=True) for id in group)
                for id, error in zip(group, await asyncio.gather(*deletions, return_exceptions=True), strict=True):
                    if error and getattr(error, "code", None) != "session_not_found":
                        failures[id] = error
        else:
            raise ParError(f"Sessions of {scope!r} keep appearing.", category="timeout", remedy="Stop its runs first.")
        if failures:
            first = ParError.wrap(next(iter(failures.values())), "Deleting")
            message = f"{len(failures)} session(s) of {scope!r} remain. {first.message}"
            raise ParError(
                message, category=first.category, code=first.code, retryable=first.retryable, remedy=first.remedy
            )
        if unknown := [repr(stored.header.id) for stored in await self._storage.list(scope=UNKNOWN_SCOPE, limit=10)]:
            raise ParError(
                f"Damage hides whose these sessions are: {', '.join(unknown)}.",
                code="session_corrupt",
                remedy="Delete them by id, or export their salvage and import it into its scope.",
            )

    async def retain(self, days: float) -> None:
        """Sweep now and then, for ever."""
        while True:
            try:
                families = await self._expired(now_ms() - days * 86_400_000)
                for start in range(0, len(families), AT_ONCE):
                    await asyncio.gather(*map(self._delete_family, families[start : start + AT_ONCE]))
            except ParError as error:
                logger.warning("Old sessions could not be listed: %s", error)
            await asyncio.sleep(min(3600, days * 86_400 / 10))

    async def _expired(self, cutoff: float) -> list[dict[str, str]]:
        """The revisions of each old and finished session together with its children, by id. A fork stands alone."""
        revisions: dict[str, str | None] = {}
        children = defaultdict(list)
        async for stored in all_stored(self._storage, ALL_SCOPES):
            header = stored.header
            revisions[header.id] = stored.revision if _is_done(stored, cutoff) else None
            children[header.parent if header.inherited is None else None].append(header.id)
        families = []
        for root in [id for parent, ids in children.items() if parent not in revisions for id in ids]:
            members = [root]
            for member in members:
                members += children.get(member, ())
            family = {id: revision for id in members if (revision := revisions[id])}
            if len(family) == len(members):
                families.append(family)
        return families

    async def _delete_family(self, family: dict[str, str]) -> None:
        """All or none: nothing goes unless every member can be leased, and is as it was listed."""
        try:
            async with AsyncExitStack() as stack:
                held = []
                for id, revision in family.items():
                    lease, stored = await stack.enter_async_context(self._leases.held(id, in_scope(id, ALL_SCOPES), 0))
                    if stored is None or stored.revision != revision:
                        return
                    held.append((lease, stored.header))
                for lease, header in reversed(held):  # the root last, so that after a crash it leads to the rest
                    await self._storage.delete(lease)
                    self._deleted(header.id, header.scope)
        except ParError as error:
            if error.code not in ("session_busy", "session_not_found"):
                logger.warning("An old session could not be deleted: %s", error)


def _is_done(stored: StoredSession, cutoff: float) -> bool:
    return stored.updated_at < cutoff and stored.wake_at is None and stored.status in FINISHED
