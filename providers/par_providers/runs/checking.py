"""Finding the stored runs that this host could not continue. It only reads, and takes no lease."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from par_host import AnyScope, ParError, RunFault, SessionHeader, SessionService, SessionTip
from par_providers.runs import inbox, v1
from par_providers.runs.active import Key, Kind, is_child, is_unfinished, key_of
from par_providers.runs.holder import no_handler

_DAMAGED = ("session_corrupt", "unsupported_format")
_BUILT_IN = ("approval", "conversation", "schedule", "task", "task_report", "workflow")
_PAGE = 256


class StoreCheck:
    def __init__(self, sessions: SessionService, kinds: Mapping[str, Kind]) -> None:
        self._sessions, self._kinds = sessions, kinds
        self._children: dict[Key, set[str]] = {}

    async def faults(self, scope: AnyScope) -> Sequence[RunFault]:
        found: dict[Key, list[RunFault]] = {}
        awaited = []
        async for tip in self._tips(scope):
            if _may_go_on(tip) and (errors := await self._errors(tip.header)):
                found[key_of(tip.header)] = [*dict.fromkeys(_fault(tip, error) for error in errors)]
                if is_child(tip.header) and tip.wake_at is None:
                    awaited.append(tip.header)
        for child in awaited:  # The outermost run is the one that a person knows, and can cancel.
            faults = [fault for fault in found[key_of(child)] if not fault.warning]
            if faults and (owner := await self._owner(child)):
                known = found.setdefault(key_of(owner.header), [])
                for fault in faults:
                    if not any(fault.message in each.message for each in known):
                        message = f"It waits for {child.id!r}: {fault.message}"
                        known.append(
                            replace(
                                fault, id=owner.header.id, kind=owner.header.kind, status=owner.status, message=message
                            )
                        )
        return [fault for key in sorted(found) for fault in found[key]]

    async def _tips(self, scope: AnyScope) -> AsyncIterator[SessionTip]:
        if hasattr(self._sessions, "tips"):
            async for tip in self._sessions.tips(scope=scope):
                yield tip
        else:
            async for header in self._sessions.headers(scope=scope):
                yield SessionTip(header, 0, None, None)

    async def _errors(self, header: SessionHeader) -> Sequence[ParError]:
        try:
            # The listing may be old by now, and hides damage.
            tip = await self._sessions.tip(header.id, scope=header.scope)
            if not await self._goes_on(tip):
                return ()
            if (kind := self._kinds.get(header.kind)) is None:
                return [_unhandled(tip)] if await self._is_run(tip) else ()
            if damage := await self._sessions.verify(header.id, scope=header.scope):
                remedy = "Copy what is readable with `par sessions verify --salvage`, or restore it from a backup."
                return [ParError(f"Its log is damaged: {damage[0].cause}", code="session_corrupt", remedy=remedy)]
            errors = [*(await check(tip) or ())] if (check := getattr(kind.handler, "check", None)) else []
            if not all(isinstance(error, ParError) for error in errors):
                raise TypeError("it must return a list of ParError")
            return errors
        except Exception as error:
            failure = ParError.wrap(error, f"The check of a run of the kind {header.kind!r}", quote=True)
            if failure.code in ("storage_failure", "host_not_running"):  # That says nothing about this run.
                raise
            return () if failure.code == "session_not_found" and await self._is_gone(header) else [failure]

    async def _goes_on(self, tip: SessionTip) -> bool:
        """A child that a drain interrupted has no `wake_at`, since its parent continues it."""
        if tip.status == "interrupted" and tip.wake_at is None and is_child(tip.header):
            return await self._owner(tip.header) is not None
        return is_unfinished(tip) and _may_go_on(tip)

    async def _is_run(self, tip: SessionTip) -> bool:
        """A child that its parent did not start as a run, such as a workflow's step, is only a part of that parent."""
        header = tip.header
        if tip.wake_at is not None or not is_child(header):
            return True
        if (key := (header.scope, str(header.parent))) not in self._children:
            children = self._children[key] = set()
            with suppress(ParError):  # A damaged parent is reported by itself.
                for start in range(0, (await self._sessions.tip(key[1], scope=key[0])).seq, _PAGE):
                    events = await self._sessions.read(key[1], start, start + _PAGE, scope=key[0])
                    children |= {event.data["id"] for event in events if event.type == "worker/child"}
        return header.id in self._children[key]

    async def _owner(self, header: SessionHeader) -> SessionTip | None:
        """The outermost of the unfinished runs around it."""
        owner = None
        for _ in range(header.depth):
            try:
                tip = await self._sessions.tip(str(header.parent), scope=header.scope)
            except ParError as error:
                if error.code not in (*_DAMAGED, "session_not_found"):
                    raise
                break
            if not is_unfinished(tip):
                break
            owner, header = tip, tip.header
        return owner

    async def _is_gone(self, header: SessionHeader) -> bool:
        try:
            await self._sessions.tip(header.id, scope=header.scope)
        except ParError as error:
            return error.code == "session_not_found"
        return False


def _may_go_on(tip: SessionTip) -> bool:
    """Damage may hide a status, so one that has none is looked at too. "kept" marks data that is no run."""
    if tip.header.kind == inbox.KIND or tip.header.kind in v1.TICKET_KINDS:
        return False
    if tip.status == "interrupted" and is_child(tip.header):
        return True
    return tip.wake_at is not None or tip.status not in ("completed", "failed", "cancelled", "interrupted", "kept")


def _unhandled(tip: SessionTip) -> ParError:
    """No log tells a plugin's run from a session that it takes with `sessions.claim`, which needs no handler."""
    error = no_handler(tip.header.kind)
    if tip.header.kind not in _BUILT_IN:
        error.details = {"warning": True}
        error.remedy += " Nothing is missing if a plugin takes them with `sessions.claim`."
    return error


def _fault(tip: SessionTip, error: ParError) -> RunFault:
    header, warning = tip.header, bool(error.details.get("warning"))
    return RunFault(header.id, header.scope, header.kind, tip.status, error.code, error.message, error.remedy, warning)
