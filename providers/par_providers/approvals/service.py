"""The `ApprovalService` as one plugin, or the host, sees it."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from itertools import count
from typing import Any

from par_host import (
    DEFAULT_SCOPE,
    AnyScope,
    Approval,
    ApprovalDecided,
    ApprovalEscalated,
    ApprovalExpired,
    ApprovalHandler,
    ApprovalPolicy,
    ApprovalRequested,
    Context,
    Event,
    ParError,
    SessionHeader,
    ToolRequest,
    check_name,
    now_ms,
)
from par_providers.approvals.ledger import Ledger, logger, write
from par_providers.approvals.record import Record, id_of, is_below_its_run, request_data
from par_providers.approvals.rules import Rules

REMIND_MS = 60_000
"""An escalation falls due after this long unless its handlers were called, so that a worker makes up for a crash."""


class Approvals:
    def __init__(self, ctx: Context, rules: Rules, handlers: dict[object, ApprovalHandler]) -> None:
        self._ctx, self._rules, self._handlers, self._ledger = ctx, rules, handlers, Ledger(ctx)
        self._owner: Context | None = None

    def bind(self, owner: Context) -> "Approvals":
        view = copy(self)
        view._owner = owner
        return view

    async def review(self, call: ToolRequest, policy: ApprovalPolicy | None) -> Approval | None:
        policies, session = [*filter(None, [policy]), *self._rules.matching(call.name)], call.run.session
        if not policies and not (call.run.resumed and session):
            return None
        if session is None:
            raise ParError(
                f"The tool {call.name!r} needs approval, which a call outside a session cannot wait for.",
                category="permission_denied",
                code="approval_required",
                remedy="Have an agent call it.",
            )
        record = await self._ledger.find(id_of(call.id), session.header.scope)
        if record is None:
            if not policies:
                return None
            record = await self._request(call, policies)
        if record.asked_in != session.id:
            raise _mismatch("another session")
        if record.logged.tool != call.name:
            await self._end(record, withdraw=True)
            raise _mismatch(f"the tool {record.logged.tool!r}")
        if record.pending and not record.overdue and not record.announced:
            record = await self._announce(record)
        if policy and not record.covers(policy):
            raise ParError(
                f"The changed arguments need the role {' or '.join(map(repr, policy.roles))}, which the decider lacks.",
                category="permission_denied",
                code="approval_mismatch",
                remedy="The tool was not started. Make a new call.",
            )
        return (await self._end(record) if record.overdue else record).logged

    async def withdraw(self, call_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        for number in count():
            if record := await self._ledger.find(id_of(f"{call_id}#{number}" if number else call_id), scope):
                await self._end(record, withdraw=True)
            elif number:
                return

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Approval:
        return (await self._ledger.get(id, scope)).shown

    async def idle(self, run: SessionHeader, ids: Sequence[str]) -> Mapping[str, Approval]:
        has_handlers = bool(self._handlers)
        records = await self._ledger.changes.current(run, ids, announced=has_handlers)
        waiting = (record for record in records.values() if record.pending and not record.overdue)
        return {record.logged.id: record.logged for record in waiting if record.announced or not has_handlers}

    async def list(
        self, *, scope: AnyScope = DEFAULT_SCOPE, session_id: str | None = None, pending: bool = True
    ) -> Sequence[Approval]:
        found = [record.shown for record in await self._ledger.all(scope, session_id, waiting=pending)]
        wanted = (a for a in found if session_id in (None, a.session_id) and (a.status == "pending" or not pending))
        return sorted(wanted, key=lambda approval: (approval.created_at, approval.id))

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
        if not isinstance(approve, bool):  # "no" is true
            raise ParError(f"approve={repr(approve)[:80]} is no decision.", remedy="Pass True or False.")
        if arguments is not None and not approve:
            raise ParError("A rejection cannot change the arguments.", remedy="Approve, or leave them out.")
        roles, decision = _roles(roles), {"approve": approve, "arguments": _as_json(arguments), **_signed(by, reason)}
        seen = await self._ledger.get(id, scope)
        seen.admit(roles, decision)
        if arguments is not None:
            seen.check_arguments(decision["arguments"])
        record, is_first = seen, False
        if seen.pending:
            async with self._ledger.held(seen) as (session, record):
                record.admit(roles, decision)
                if is_first := record.pending:
                    data = decision if arguments is None else {**decision, "roles": [*roles]}
                    write(session, record, "approval/decided", data, now_ms() if resume else None)
                    await self._ctx.sessions.flush(session)
                    self._publish(ApprovalDecided, record, approved=approve, by=by)
                    with suppress(
                        ParError
                    ):  # The approval stays due until its asker is, so a worker makes up for this.
                        if resume and await self._wake_asker(record):
                            session.append("worker/done", {}, status=session.status)
        if resume and not is_first:
            await self._wake_asker(record)
        return record.logged

    async def _wake_asker(self, record: Record) -> bool:
        return await self._ctx.runs.wake(record.logged.session_id, scope=record.logged.scope)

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
        roles, to = _roles(roles), _roles(to)
        if not to:
            raise ParError("An escalation to no role would let anyone decide.", remedy="Name at least one in `to`.")
        data = {"to": [*to], **_signed(by, reason)}
        seen = await self._ledger.get(id, scope)
        seen.admit(roles)
        async with self._ledger.held(seen) as (session, record):
            record.admit(roles)
            reminder = now_ms() + REMIND_MS
            write(session, record, "approval/escalated", data, min(reminder, record.logged.expires_at or reminder))
        self._publish(ApprovalEscalated, record, to=to, by=by)
        return (await self._announce(record)).shown

    def add_handler(self, handler: ApprovalHandler) -> Callable[[], None]:
        if not callable(handler):
            raise ParError(f"{repr(handler)[:80]} is not a function.", remedy="Pass one that takes an Approval.")
        self._handlers[key := object()] = handler

        def undo() -> None:
            self._handlers.pop(key, None)

        return self._owner.on_stop(undo) if self._owner else undo

    async def _request(self, call: ToolRequest, policies: Sequence[ApprovalPolicy]) -> Record:
        id, session = id_of(call.id), call.run.session
        assert session
        await self._ctx.sessions.flush(session)  # or a crash could leave an approval of a call that was never logged
        offered = {tool["name"]: tool.get("parameters") for tool in (session.request_header or {}).get("tools", ())}
        data = {**request_data(call, policies), "parameters": offered.get(call.name)}
        if not is_below_its_run(call.run):  # `list` would not come upon it among the run's descendants.
            await self._ledger.changes.note_request(id, data["session_id"], session.header.scope)
        new = await self._ledger.create(id, session.header, data)
        record = await self._ledger.get(id, session.header.scope)
        if new:
            self._publish(ApprovalRequested, record, run_id=call.run.id, agent=call.run.agent, call_id=call.id)
        return record

    async def _announce(self, seen: Record) -> Record:
        """Tell the handlers, without the lease, which they need to decide. Only success is final."""
        id, scope = seen.logged.id, seen.logged.scope

        async def tell(handler: ApprovalHandler) -> None:
            if inspect.isawaitable(outcome := handler(deepcopy(seen.logged))):
                await outcome

        outcomes = await asyncio.gather(*map(tell, [*self._handlers.values()]), return_exceptions=True)
        for failure in filter(None, outcomes):
            logger.warning("The approval %r was not passed on. %s", id, ParError.wrap(failure, "A handler"))
        heard = bool(outcomes) and not any(outcomes)
        record = await self._ledger.get(id, scope) if outcomes else seen
        if record.pending and (heard or seen.escalations):
            async with self._ledger.held(record, to_change=False) as (session, record):
                if record.pending and record.escalations == seen.escalations:
                    data = {"heard": heard, "escalations": seen.escalations}
                    write(session, record, "approval/announced", data, record.logged.expires_at)
        return record

    async def _end(self, seen: Record, *, withdraw: bool = False) -> Record:
        """Record an expiry or a withdrawal, unless a decision got the lease first."""
        if not seen.pending:
            return seen
        async with self._ledger.held(seen) as (session, record):
            if expired := record.overdue:
                write(session, record, "approval/expired", {})
            elif record.pending and withdraw:
                write(session, record, "approval/withdrawn", {})
        if expired:
            self._publish(ApprovalExpired, record)
        return record

    def _publish(self, kind: type[Event], record: Record, **fields: Any) -> None:
        it = record.logged
        fields |= {"approval_id": it.id, "tool": it.tool, "session_id": it.session_id, "scope": it.scope}
        self._ctx.events.publish(kind(**fields))


def _roles(roles: Sequence[str]) -> Sequence[str]:
    return ApprovalPolicy(roles).roles


def _signed(by: str, reason: str) -> dict[str, str]:
    if not isinstance(reason, str):
        raise ParError(f"The reason {repr(reason)[:80]} is not text.", remedy="Pass a string.")
    return {"by": check_name("name for `by`", by), "reason": reason}


def _as_json(arguments: Mapping[str, Any] | None) -> Any:
    """As the log will give them back, so that a repeated decision compares equal."""
    if arguments is None:
        return None
    try:
        return json.loads(json.dumps({**arguments}, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The changed arguments are not a JSON object: {error}."
        raise ParError(message, code="invalid_arguments", remedy="Pass all of them, as a dict.") from None


def _mismatch(owner: str) -> ParError:
    message = f"The approval of this call belongs to {owner}, so the tool was not started."
    return ParError(message, category="permission_denied", code="approval_mismatch", remedy="Make a new call.")
