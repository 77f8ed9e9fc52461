"""What a call means for a session: a new turn, more of an unfinished one, or a result that is already there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from par_host import (
    Agent,
    AnyScope,
    Context,
    Image,
    LogicalSession,
    ParError,
    RunContext,
    RunEvent,
    RunResult,
    TextDelta,
    Turn,
)
from par_providers.react import journal
from par_providers.react.loop import Loop


@dataclass(slots=True)
class Call:
    """One `invoke`, `stream` or `resume`."""

    ctx: Context
    find_agent: Callable[[str], Agent]
    session_id: str
    scope: AnyScope
    deps: Any
    options: Mapping[str, Any]
    emit: Callable[[RunEvent], None] | None = None

    async def begin(self, agent: Agent, parts: list[str | Image], request_id: str | None) -> RunResult:
        async with self.ctx.sessions.exclusive(self.session_id, scope=self.scope, create=True) as session:
            _check_kind(session)
            request = {}
            if request_id is not None:
                request = {"request_id": request_id, "digest": journal.digest(request_id, agent.name, parts)}
                if result := await self._repeat(session, request):
                    return result
            _make_way(session)
            turn = await self._prepare(session, agent, parts)
            journal.start_turn(session, turn, request)
            return await Loop(self.ctx, agent, session, turn, stream=self.emit is not None).run()

    async def resume(self) -> RunResult:
        async with self.ctx.sessions.exclusive(self.session_id, scope=self.scope) as session:
            _check_kind(session)
            if session.turn is None or not await journal.has_input(session):
                raise ParError(
                    f"The session {session.id!r} has no turn to resume.",
                    code="nothing_to_resume",
                    remedy="Start one with `invoke`.",
                )
            return await self._report(session, session.turn.start) or await self._continue(session)

    async def _repeat(self, session: LogicalSession, request: dict[str, str]) -> RunResult | None:
        """The result under a request id that the session has seen. None if the turn has yet to begin."""
        name, start = request["request_id"], await session.find_request(request["request_id"])
        if start is None:
            return None
        first = await session.event_at(start)
        if first is None or first.data.get("digest") != request["digest"]:
            raise ParError(
                f"The request id {name!r} was used with other input, or another agent.",
                code="request_conflict",
                remedy="Give each request an id of its own.",
            )
        if result := await self._report(session, start):
            return result
        if session.turn is None or session.turn.start != start:
            raise ParError(
                f"The request {name!r} did not complete, and the conversation has since moved on.",
                code="request_superseded",
                remedy="Look at what it did, and if need be send it again under a new id.",
            )
        return await self._continue(session) if await journal.has_input(session) else None

    async def _report(self, session: LogicalSession, start: int) -> RunResult | None:
        result = await journal.logged_result(session, start)
        if result and result.text and self.emit:
            self.emit(TextDelta(result.text))
        return result

    async def _continue(self, session: LogicalSession) -> RunResult:
        assert session.turn
        agent = self.find_agent(session.turn.agent)
        turn = await self._prepare(session, agent, [])
        journal.resume_turn(session)
        return await Loop(self.ctx, agent, session, turn, stream=self.emit is not None).run()

    async def _prepare(self, session: LogicalSession, agent: Agent, parts: list[str | Image]) -> Turn:
        options = _merged(agent.options, self.options)
        self.ctx.check_options(options)
        run = RunContext(session, agent.name, session.header.scope, options, self.deps)
        if self.emit:
            run.emit = self.emit
        turn = Turn(run, parts, agent.instructions, list(self.ctx.tools.list(agent.tools)))
        await self.ctx.hooks.call("prepare_turn", turn, options=options)
        return turn


def _make_way(session: LogicalSession) -> None:
    """New input ends a turn that was cut off. None of its tools run: the model hears how each was left."""
    status = session.turn.status if session.turn else None
    if status == "waiting":
        raise ParError(
            f"The session {session.id!r} is waiting for a decision.",
            code="session_waiting",
            remedy="Resume it before you send more.",
        )
    if status == "running":
        journal.end_turn(session, "interrupted")
    session.repair()


def _check_kind(session: LogicalSession) -> None:
    if session.header.kind != "conversation":
        raise ParError(
            f"The session {session.id!r} is of the kind {session.header.kind!r}.", remedy="Name a conversation."
        )


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**base, **over}
    for name in base.keys() & over.keys():
        if isinstance(base[name], Mapping) and isinstance(over[name], Mapping):
            merged[name] = {**base[name], **over[name]}
    return merged
