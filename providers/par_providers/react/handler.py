"""What a call means for a session: a new turn, more of an unfinished one, or a result that is already there."""

import asyncio
import inspect
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from par_host import (
    ActiveRun,
    Agent,
    LogicalSession,
    ParError,
    Replace,
    RunContext,
    RunResult,
    SessionHeader,
    SessionTip,
    TextDelta,
    ToolCall,
    TurnEnded,
    TurnStarted,
    Work,
    now_ms,
)
from par_host.toolkit import observe
from par_providers.react import checking, client_tools, code, guardrails, journal, record
from par_providers.react.loop import Loop
from par_providers.react.names import tool_name
from par_providers.react.output import loaded_type, name_of, output_of
from par_providers.react.record import TurnRecord
from par_providers.react.registry import AgentRegistry
from par_providers.react.request import Notice, TurnRequest, input_dropped, merged
from par_providers.react.runner import TurnRunner
from par_providers.react.subagents import child_id
from par_providers.react.templates import variables_of

logger = logging.getLogger("par_host.worker")
_ONLY_THE_CALLER_HAS = ("options_required", "output_type_required")


class TurnHandler:
    def __init__(self, registry: AgentRegistry) -> None:
        self._registry, self._ctx = registry, registry.ctx

    async def advance(self, run: ActiveRun) -> RunResult[Any] | None:
        session = run.session
        call: TurnRequest = run.args or TurnRequest(session.id, session.header.scope, stream=True)
        call.active, run.args, run.messages = run, call, call.messages
        try:
            return await self._advance(call, run)
        finally:
            if call.messages and call.turn_start is not None:  # A resume may end before the turn goes on.
                _drop_input(call, session)

    async def _advance(self, call: TurnRequest, run: ActiveRun) -> RunResult[Any] | None:
        session = run.session
        is_tidied = session.wake_at is not None and await self._tidy(session)
        if run.claimed:
            if not is_tidied:
                await self._recover(call, run)
            return None
        if call.notice:
            return await self._notify(call, run, call.notice)
        if call.regenerate:
            return await self._regenerate(call, run)
        return await (self._resume(call, run) if call.agent is None else self._begin(call, run, call.agent))

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        session = run.session
        is_open = session.turn and (session.turn.status in ("running", "waiting") or session.wake_at is not None)
        if is_open and not await self._tidy(session):
            await self._abort(session, None if reason.code == "cancelled" else reason)

    async def _abort(self, session: LogicalSession, failure: ParError | None) -> None:
        """The turn is due until its calls are released, so that a worker makes up for a crash or a failed write."""
        wake_at: int | None = now_ms()
        try:
            if session.surface.pending and session.wake_at is None and not session.header.depth:
                session.append("worker/woken", {}, wake_at=wake_at)
            if _latest_calls(
                session
            ):  # If the lease is lost, this fails, and spares what its new holder has asked for.
                await self._ctx.sessions.flush(session)
            await self._release(session)
            wake_at = None
        finally:
            journal.abort_turn(session, failure, wake_at)

    async def _tidy(self, session: LogicalSession) -> bool:
        """Finish what `_abort` has left, if it has."""
        if is_left := session.wake_at is not None and session.status in ("failed", "cancelled"):
            await self._ctx.sessions.flush(session)
            await self._release(session)
            session.append("worker/done", {}, status=session.status)
        return is_left

    async def check(self, tip: SessionTip) -> Sequence[ParError]:
        header = tip.header
        if (turn := await checking.stored_turn(self._registry, tip)) is None:
            return ()
        faults = await checking.faults(self._registry, tip, turn)
        if header.depth:  # Its parent is its caller, and hands on what it has.
            return faults
        lacking = [*checking.raised_by([partial(self._restore, TurnRequest(header.id, header.scope), turn.start)])]
        if turn.start.get("deps") and not self._deps_factory(turn):
            lacking.append(_deps_required(header))
        for error in lacking:
            error.details = {**error.details, "warning": True}
        return [*faults, *lacking]

    async def _begin(self, call: TurnRequest, run: ActiveRun, name: str) -> RunResult[Any]:
        session, agent, request = run.session, self._registry.agent(name), {}
        if call.request_id is not None:
            request = {"request_id": call.request_id, "digest": journal.digest(call.request_id, name, call.input)}
            if result := await self._repeat(call, run, request):
                return result
        await self._end_interrupted_turn(session)
        context = self._context(call, session, resumed=False)
        if call.deps is None:  # A task, a workflow's step or a client on HTTP cannot give any.
            await self._make_deps(call, context, agent, self._registry.deps.get(name))
        runner, work = TurnRunner(self._registry, call, session, context), Work("turn", name, session.header)
        with await observe(self._ctx, work, merged(agent.options, call.options)):
            imported = session.surface if session.seq and session.turn is None else None
            given = [*call.input]
            turn = await runner.prepare(agent, call.input)
            for seq, data in await guardrails.imported_changes(turn, imported) if imported else ():
                session.append("user/message", data, Replace(seq, seq))
            self._start(call, run, runner, journal.as_stored(request, [*turn.input] != given))
            return await self._drive(call, run, runner, work, partial(journal.note_input, session, turn))

    def _start(self, call: TurnRequest, run: ActiveRun, runner: TurnRunner, more: Mapping[str, Any]) -> None:
        data = {"agent": runner.agent.name, **more, **self._for_resume(call, runner.turn.variables), **_attendance(run)}
        data |= code.needs_of(runner.agent) | code.hooks_of(self._ctx)
        run.session.append("turn/start", data, status="running", wake_at=_due(call, run))

    async def _regenerate(self, call: TurnRequest, run: ActiveRun) -> RunResult[Any]:
        """All that can refuse it comes before the rewind, so that a refusal leaves the old answer."""
        from par_host.toolkit import Transcript

        session, request = run.session, {}
        if call.request_id is not None:
            digest = journal.digest(call.request_id, "", [call.message_id] if call.message_id else [])
            request = {"request_id": call.request_id, "digest": digest}
            if result := await self._repeat(call, run, request):
                return result
        await self._end_interrupted_turn(session)
        await (transcript := Transcript(session.header)).read(session.snapshot_events, session.seq)
        asked = transcript.last_input
        if call.message_id is not None:
            inputs = (each for each in transcript.entries if each.message.role == "user")
            if not (asked := next((each for each in inputs if each.message.id == call.message_id), None)):
                cause = f"The conversation {session.id!r} has no user message {repr(call.message_id)[:80]}."
                raise ParError(cause, code="message_not_found", remedy="Give the id of one that `messages` lists.")
        if not (asked and (said := await session.event_at(asked.message.seq))):
            cause = f"The session {session.id!r} has no user message to answer."
            raise ParError(cause, code="nothing_to_regenerate", remedy="Send one with `invoke`.")
        start = (
            {} if asked.turn is None else (await record.read(session.snapshot_events, asked.turn, session.seq)).start
        )
        agent = self._registry.agent(call.other_agent or start.get("agent") or self._only_agent())
        self._restore(call, start)
        context = self._context(call, session, resumed=False)
        if call.deps is None:
            await self._make_deps(call, context, agent, self._registry.deps.get(agent.name))
        if start.get("deps") and call.deps is None:
            raise _deps_required(session)
        runner, work = TurnRunner(self._registry, call, session, context), Work("turn", agent.name, session.header)
        with await observe(self._ctx, work, merged(agent.options, call.options)):
            turn = await runner.prepare(agent, [*(parts := Transcript.input_of(said))])
            if not asked.is_imported:  # The log has what the hooks made of it and added to it.
                turn.input, turn.context = [*parts], [note for note in turn.context if note[0] == "agents"]
            changes = [] if session.turn else await guardrails.imported_changes(turn, session.surface, but=said.seq)
            rewind = await transcript.rewind(session, said.seq + 1, anew=True)
            call.resumed_at = session.append("session/rewound", rewind, status="completed").seq
            for seq, data in changes:
                if seq in session.surface.seqs:
                    session.append("user/message", data, Replace(seq, seq))
            self._start(call, run, runner, {**request, "regenerates": said.seq})
            return await self._drive(
                call, run, runner, work, partial(journal.note_input_again, session, turn, said.seq)
            )

    async def _notify(self, call: TurnRequest, run: ActiveRun, notice: Notice) -> RunResult[Any] | None:
        session, events = run.session, run.session.snapshot_events
        assert call.request_id
        if session.header.created_at != notice.conversation.created_at:
            raise ParError(f"The session {session.id!r} was deleted.", code="session_not_found", remedy="Drop it.")
        if (seen := await session.find_request(call.request_id)) is not None:
            earlier = await self._read(call, session, seen)
            if earlier.has_input or not earlier.start:
                return None
        if session.status in ("running", "waiting") or session.wake_at is not None:  # One that was cut off goes on.
            cause, remedy = f"The latest turn of {session.id!r} has not ended.", "Send this once it has."
            raise ParError(cause, category="timeout", code="session_busy", retryable=True, remedy=remedy)
        call.turn_start, first = None, await record.latest_start(events, min(notice.about + 1, session.seq))
        if first is None or await record.was_rewound(events, notice.about, session.seq):
            return None
        start = (await record.read(events, first, session.seq)).start
        agent = self._registry.agent(start["agent"])
        self._restore(call, start)
        if call.settings.get("tool_choice", agent.tool_choice) not in (None, "auto", "none"):
            call.settings = {**call.settings, "tool_choice": "auto"}  # Or each report would force another task.
        code.check_present(self._ctx, agent, start.get("needs", ()), start.get("hooks", ()))
        context = self._context(call, session, resumed=False)
        await self._make_deps(call, context, agent, self._registry.deps.get(agent.name))
        if start.get("deps") and call.deps is None:
            raise _deps_required(session)
        session.repair()
        runner, work = TurnRunner(self._registry, call, session, context), Work("turn", agent.name, session.header)
        with await observe(self._ctx, work, merged(agent.options, call.options)):
            turn, marks = await runner.prepare(agent, call.input), {"source": notice.source, "is_input": True}
            self._start(call, run, runner, {"request_id": call.request_id})
            return await self._drive(call, run, runner, work, partial(journal.note_input, session, turn, marks))

    def _only_agent(self) -> str:
        if len(names := [*self._registry.agents]) != 1:
            raise ParError("No agent has answered this message yet.", code="agent_required", remedy="Name an `agent`.")
        return names[0]

    async def _resume(self, call: TurnRequest, run: ActiveRun) -> RunResult[Any]:
        session = run.session
        turn = await self._read(call, session, session.turn.start) if session.turn else TurnRecord()
        if not turn.has_input:
            cause = f"The session {session.id!r} has no turn to resume."
            raise ParError(cause, code="nothing_to_resume", remedy="Start one with `invoke`.")
        if (digest := client_tools.digest(call)) and digest == turn.start.get("results"):
            call.tool_results = {}
        client_tools.check_results(session, turn.client_calls, call.tool_results)
        return await (
            self._report(call, session, turn) if turn.status == "completed" else self._continue(call, run, turn)
        )

    async def _recover(self, call: TurnRequest, run: ActiveRun) -> None:
        """For a worker. A turn that only its caller can continue is left for the caller."""
        session = run.session
        if session.turn is None:
            return
        turn = await self._read(call, session, session.turn.start)
        is_stale = turn.is_attended and now_ms() - turn.active_at >= 1000 * self._registry.config.resume_within
        if turn.status != "completed" and turn.has_input and not is_stale:
            if turn.start.get("deps") and not self._deps_factory(turn):
                raise _deps_required(session)
            if turn.status == "running":  # The crash may have come between a call's result and its release.
                await self._release(session, but_open=True)
            try:
                await self._continue(call, run, turn)
                return
            except ParError as error:
                if session.wake_at is not None and error.code not in _ONLY_THE_CALLER_HAS:
                    raise
                logger.warning("The run of %r could not be continued: %s", session.id, error)
        if session.turn.status == "running":
            await self._end_interrupted_turn(session)
        if session.wake_at is not None:
            session.append("worker/done", {}, status=session.status)

    async def _repeat(self, call: TurnRequest, run: ActiveRun, request: dict[str, str]) -> RunResult[Any] | None:
        """The result under a request id that the session has seen. None if the turn has yet to begin."""
        session, name = run.session, request["request_id"]
        if (start := await session.find_request(name)) is None:
            return None
        turn = await self._read(call, session, start)
        if not turn.start:
            cause = f"The turn of the request {name!r} was rewound."
            raise ParError(cause, code="request_superseded", remedy="To send it again, give it a new id.")
        if not request["digest"].startswith(tuple(turn.digests)):
            cause = f"The request id {name!r} was used with other input, or another agent."
            raise ParError(cause, code="request_conflict", remedy="Give each request an id of its own.")
        if turn.status == "completed" or (call.parent and turn.was_called_off):
            return await self._report(call, session, turn)
        if session.turn is None or session.turn.start != start:
            raise ParError(
                f"The request {name!r} did not complete, and the conversation has since moved on.",
                code="request_superseded",
                remedy="Look at what it did, and if need be send it again under a new id.",
            )
        return await self._continue(call, run, turn) if turn.has_input else None

    async def _read(self, call: TurnRequest, session: LogicalSession, start: int) -> TurnRecord:
        call.turn_start = start
        return await record.read(session.snapshot_events, start, session.seq)

    async def _report(self, call: TurnRequest, session: LogicalSession, turn: TurnRecord) -> RunResult[Any]:
        call.end()
        result = await turn.result(self._registry, session.id, session.header.scope, call.output_type)
        if result.text and call.listener:
            call.listener(TextDelta(result.text))
        return result

    async def _continue(self, call: TurnRequest, run: ActiveRun, turn: TurnRecord) -> RunResult[Any]:
        session, agent = run.session, self._registry.agent(turn.agent)
        changed = self._restore(call, turn.start)
        context = self._context(call, session, resumed=True)
        if call.deps is None:
            await self._make_deps(call, context, agent, self._deps_factory(turn))
        if turn.start.get("deps") and call.deps is None and session.surface.pending:
            raise _deps_required(session)
        code.check_present(self._ctx, agent, turn.needs, turn.start.get("hooks", ()))
        await self._check_tools(session, agent, [*call.client_tools, *map(asdict, turn.client_calls)])
        if call.other_tools is not None:
            first = self._registry.agent(turn.start["agent"])
            tools = client_tools.checked(first, call.other_tools) if call.other_tools else []
            changed |= {} if tools == [*call.client_tools] else {"client_tools": tools}
            call.client_tools = tools
        if digest := client_tools.digest(call):
            changed["results"] = digest
        runner, work = TurnRunner(self._registry, call, session, context), Work("turn", agent.name, session.header)
        with await observe(self._ctx, work, merged(agent.options, call.options)):
            await runner.prepare(agent, [])
            runner.client.awaited = {each.id for each in turn.client_calls}
            results = await client_tools.screened(self._ctx, runner.turn.run, turn.client_calls, call.tool_results)
            call.resumed_at = session.seq
            session.append("turn/resume", changed | _attendance(run), status="running", wake_at=_due(call, run))
            for asked, result in results:
                runner.client.answer(asked.id, asked.name, result, runner.turn.run)
            return await self._drive(call, run, runner, work)

    def _restore(self, call: TurnRequest, start: Mapping[str, Any]) -> dict[str, Any]:
        """Fill the call in from what the turn began with, or refuse if something is missing. Gives what it changes."""
        if lacking := [name for name in start.get("unstored_options", ()) if not _has_option(call.options, *name)]:
            raise ParError(
                f"The turn began with the option {'.'.join(lacking[0])!r}, which is not JSON and so was not stored.",
                code="options_required",
                remedy="Pass it again in options=, or set it in the agent's definition, where every host finds it.",
            )
        if call.output_type is None and (name := start.get("output_type")) and not loaded_type(name):
            raise ParError(
                f"The turn began with the output type {name}, whose validators this host cannot find.",
                code="output_type_required",
                remedy="Pass it again as output_type=, or define it at the top of a module that every host imports.",
            )
        call.options = merged(start.get("options", {}), call.options)
        call.variables = {**start.get("variables", {}), **call.variables}
        call.generate, call.client_tools = start.get("generate", False), start.get("client_tools", ())
        changed = self._for_resume(call, {})
        if call.output_type is None:
            call.output_type = loaded_type(start.get("output_type")) or start.get("output_schema")
        call.model, call.settings = call.model or start.get("model"), {**start.get("settings", {}), **call.settings}
        changed |= {"settings": call.settings} if call.settings else {}
        return {name: value for name, value in changed.items() if value != start.get(name)}

    async def _make_deps(self, call: TurnRequest, context: RunContext, agent: Agent, factory: Any) -> None:
        if factory:
            context.agent, context.options = agent.name, merged(agent.options, call.options)
            context.deps = call.deps = await made if inspect.isawaitable(made := factory(context)) else made

    async def _check_tools(self, session: LogicalSession, agent: Agent, given: Sequence[Any] = ()) -> None:
        """A host that lacks a tool must not use up its call, or the approval for it. Nor that of a sub-agent."""
        surface = session.surface
        called = [pending.name for pending in surface.pending]
        self._ctx.tools.list(checking.awaited_tools(agent, called, journal.offered_tools(session), given))
        for pending in surface.pending:
            if pending.id in surface.started and self._is_agent(pending):
                async with self._ctx.sessions.exclusive(
                    child_id(pending.id), create=True, parent=session.header
                ) as child:
                    if child.turn and child.surface.pending:
                        await self._check_tools(child, self._registry.agent(child.turn.agent))

    async def _drive(
        self,
        call: TurnRequest,
        run: ActiveRun,
        runner: TurnRunner,
        work: Work,
        note_input: Callable[[], None] | None = None,
    ) -> RunResult[Any]:
        """The turn is open in the log. However this ends, it has ended there too, waits, or is left for a worker."""
        session, events, began = run.session, self._ctx.events, time.perf_counter()
        assert session.turn
        call.turn_start = session.turn.start
        if events.wants(TurnStarted):
            events.publish(TurnStarted.of(runner.turn.run))
        status, fault = "cancelled", None
        try:
            if note_input:
                note_input()
            if run.detached:  # A worker that cannot write must not pay for an answer.
                await run.begin()
                if call.begun:
                    call.begun.set()
            result = await _within(runner.agent, Loop(self._ctx, session, runner))
            status = work.status = result.status
            return result
        except BaseException as error:
            failure = ParError.wrap(error, "The turn") if isinstance(error, Exception) else None
            if run.suspended and not failure:
                call.end()
                with suppress(Exception, asyncio.CancelledError):  # Hooks may refuse, or outlast the shutdown.
                    await runner.keep_input()
            _drop_input(call, session)
            if failure:
                status, fault = "failed", failure.code
            with suppress(ParError):  # If the log cannot take it, whoever holds the session next repairs it.
                if failure or not run.suspended:
                    await self._abort(session, failure)
                elif not session.surface.pending:  # Calls that are left stay open, with their approvals.
                    journal.end_turn(session, "interrupted", wake_at=_due(call, run))
            raise
        finally:
            if events.wants(TurnEnded):
                seconds = time.perf_counter() - began
                events.publish(TurnEnded.of(runner.turn.run, status=status, code=fault, seconds=seconds))

    async def _end_interrupted_turn(self, session: LogicalSession) -> None:
        """End a turn that was cut off. None of its tools run: the model hears how each was left."""
        status = session.turn.status if session.turn else None
        if status == "waiting":
            raise ParError(
                f"The session {session.id!r} is waiting for a decision or a client's result.",
                code="session_waiting",
                remedy='Resume it with that, or cancel it, before you send more; on_busy="interrupt" cancels it.',
            )
        if status == "running":
            await self._release(session)
            journal.end_turn(session, "interrupted")
        session.repair()

    async def _release(self, session: LogicalSession, *, but_open: bool = False) -> None:
        """Nobody should be asked about the latest calls any more, and no sub-agent should wait.

        That includes those with a result, which a cancel gives at once, but not those that a fork has from its source.
        """
        scope, surface = session.header.scope, session.surface
        calls = _latest_calls(session)
        withdraws = calls and self._ctx.approvals and not await self._is_copy(session)
        for call in calls:
            if but_open and call in surface.pending:
                continue
            if withdraws:
                await self._ctx.approvals.withdraw(call.id, scope=scope)
            try:
                if self._is_agent(call):
                    child = await self._ctx.sessions.tip(child_id(call.id), scope=scope)
                    if child.header.parent == session.id:  # An import has its source's calls.
                        await self._ctx.runs.cancel(child.header.id, scope=scope)
            except ParError as error:
                if error.code != "session_not_found":  # It may not have begun.
                    raise
        if not but_open:
            await self._ctx.runs.cancel_children(session)

    async def _is_copy(self, session: LogicalSession) -> bool:
        """Whether it was imported under another id while it waited. The approvals are then still its source's."""
        header, start = session.header, session.turn.start if session.turn else 0
        if not (waits := (await record.read(session.snapshot_events, start, session.seq)).approvals):
            return False
        try:
            asker = (await self._ctx.approvals.get(waits[0], scope=header.scope)).session_id
            if asker == header.id:
                return False
            return (await self._ctx.sessions.tip(asker, scope=header.scope)).header == replace(header, id=asker)
        except ParError as error:
            if error.code not in ("approval_not_found", "session_not_found"):
                raise
            return False

    def _is_agent(self, call: ToolCall) -> bool:
        return any(agent.as_tool and tool_name(agent.name) == call.name for agent in self._registry.agents.values())

    def _context(self, call: TurnRequest, session: LogicalSession, *, resumed: bool) -> RunContext:
        scope = session.header.scope
        return RunContext(session, scope=scope, deps=call.deps, emit=call.emit, parent=call.parent, resumed=resumed)

    def _deps_factory(self, turn: TurnRecord) -> Any:
        return self._registry.deps.get(turn.start["agent"]) or self._registry.deps.get(turn.agent)

    def _for_resume(self, call: TurnRequest, variables: dict[str, Any]) -> dict[str, Any]:
        """What another process needs of this call. Of what cannot be stored, only that it was there."""
        output = output_of(call.output_type, self._ctx.root)
        options, unstored = _storable(call.options)
        kept = {
            "options": options,
            "unstored_options": unstored,
            "variables": variables and variables_of(variables),
            "output_schema": output and output.schema,
            "output_type": output and output.has_validators and name_of(call.output_type),
            "deps": call.deps is not None,
            "generate": call.generate,
            "client_tools": call.client_tools,
            "model": call.model,
            "settings": call.settings,
        }
        return {name: value for name, value in kept.items() if value}


async def _within(agent: Agent, loop: Loop) -> RunResult[Any]:
    if agent.timeout is None:
        return await loop.run()
    try:
        async with asyncio.timeout(agent.timeout):
            return await loop.run()
    except TimeoutError:
        raise ParError(
            f"The agent {agent.name!r} did not finish within {agent.timeout:g} seconds.",
            category="timeout",
            code="run_timeout",
            remedy="Raise its timeout, or resume the session.",
        ) from None


def _drop_input(call: TurnRequest, session: LogicalSession) -> None:
    """Record what the turn will never take, but not its content, which no hook has masked."""
    call.end()
    while call.messages:
        if not (message := call.messages.popleft()).request:  # The sender of a request begins a turn with it.
            call.dropped.append(message.kind)
            logger.warning("The turn of %r stopped before it took a %s.", session.id, message.kind)
            with suppress(ParError):
                journal.note_refusal(session, message.id, input_dropped(), kind=message.kind)


def _latest_calls(session: LogicalSession) -> Sequence[ToolCall]:
    """Those of the latest turn's last answer. A fork has none of its source's."""
    surface, since = session.surface, max(session.header.inherited or 0, session.turn.start if session.turn else 0)
    for message, seq in zip(reversed(surface.messages), reversed(surface.seqs), strict=True):
        if message.role == "assistant" and seq >= since:
            return message.tool_calls
    return ()


def _due(call: TurnRequest, run: ActiveRun) -> int | None:
    """A turn that another run awaits is that run's to continue, even in a session of its own."""
    return None if call.parent and not run.detached else now_ms()


def _attendance(run: ActiveRun) -> dict[str, Any]:
    return {} if run.detached else {"attended": True}


def _deps_required(session: LogicalSession | SessionHeader) -> ParError:
    cause = f"The run of {session.id!r} had deps, and this host was given none."
    return ParError(cause, code="deps_required", remedy="Pass deps=, or call agents.register_deps.")


def _storable(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[list[str]]]:
    """The options that are JSON, and the mount and key of each that is not."""
    stored: dict[str, Any] = {}
    unstored = []
    for mount, given in options.items():
        if isinstance(given, Mapping):
            stored[mount] = {key: value for key, value in given.items() if _is_json(value)}
            unstored += [[mount, key] for key in given if key not in stored[mount]]
        elif _is_json(given):
            stored[mount] = given
        else:
            unstored.append([mount])
    return stored, unstored


def _has_option(options: Mapping[str, Any], mount: str, key: str | None = None) -> bool:
    return mount in options and (key is None or not isinstance(options[mount], Mapping) or key in options[mount])


def _is_json(value: object) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return False
