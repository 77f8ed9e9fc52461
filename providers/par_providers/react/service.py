"""The agents service: definitions, and the ways to run one."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    Agent,
    AnyScope,
    Context,
    Input,
    ModelRequest,
    ParError,
    RunContext,
    RunResult,
    SessionHeader,
    ToolSpec,
    check_counts,
    check_name,
    new_id,
)
from par_host.toolkit import templates
from par_providers.react import busy, client_tools, code, handoff, journal, record, subagents
from par_providers.react.handles import Detached, Stream
from par_providers.react.loop import together
from par_providers.react.names import tool_name
from par_providers.react.output import output_of
from par_providers.react.registry import KIND, AgentRegistry
from par_providers.react.request import Notice, TurnRequest, checked_settings, parts_of
from par_providers.react.templates import variables_of

Result = RunResult[Any]
_ON_BUSY = ("wait", "reject", "interrupt", "steer")


class Agents:
    def __init__(self, registry: AgentRegistry) -> None:
        self._registry, self._ctx = registry, registry.ctx
        self._owner: Context | None = None
        self._by_request: dict[Hashable, TurnRequest] = {}
        """The calls with a request id that are under way here."""

    def bind(self, owner: Context) -> "Agents":
        bound = copy(self)
        bound._owner = owner
        return bound

    def register(self, agent: Agent) -> Callable[[], None]:
        agents = self._registry.agents
        if agent.name in agents:
            raise ParError(f"The agent {agent.name!r} exists already.", code="duplicate_agent", remedy="Rename one.")
        name = tool_name(agent.name)
        if agent.as_tool:
            tool, about = subagents.tool_of(agent, self._registry), agent.description or "Ask another agent."
            about = about if name == agent.name else f"{agent.name}: {about}"
            self._ctx.tools.register(tool, name=name, description=about, idempotent=True, timeout=math.inf)
        agents[agent.name] = agent

        def unregister() -> None:
            if agents.get(agent.name) is agent:
                del agents[agent.name]
                if agent.as_tool:
                    with suppress(ParError):
                        self._ctx.tools.unregister(name)

        return self._owned(unregister)

    def register_deps(self, agent: str, factory: Callable[[RunContext], Any]) -> Callable[[], None]:
        deps = self._registry.deps
        deps[self.get(agent).name] = factory

        def unregister() -> None:
            if deps.get(agent) is factory:
                del deps[agent]

        return self._owned(unregister)

    def get(self, name: str) -> Agent:
        return self._registry.agent(name)

    async def check(self, name: str) -> Sequence[ParError]:
        agent, faults = self.get(name), []
        try:
            await self._ctx.providers.check(agent.model)
        except Exception as error:
            faults.append(ParError.wrap(error, f"The provider of {agent.model!r}", quote=True))
        checks: list[Callable[[], object]] = [
            partial(self._ctx.tools.list, [tool]) for tool in self._registry.patterns(agent)
        ]
        if isinstance(text := agent.instructions, str):
            checks += [lambda: [*templates.references(text, prose=True)]]
        checks += [partial(code.resolved, each, self._ctx.root) for each in code.functions_of(agent)]
        checks += [partial(self._check_offer, agent)]
        checks += [partial(self.get, target.agent) for target in handoff.targets_of(agent).values()]
        checks += [partial(output_of, agent.output_type, self._ctx.root)]
        checks += [partial(self._ctx.check_options, {mount: given}) for mount, given in agent.options.items()]
        for check in checks:
            try:
                check()
            except ParError as error:
                faults += [error] * all(str(error) != str(fault) for fault in faults)
        if check_request := getattr(self._ctx.providers, "check_request", None):
            try:
                tools = self._offer(agent)
                await check_request(ModelRequest(agent.model, (), tools=tools, settings=agent.model_settings))
            except ParError as error:
                faults += [error] * all(error.code != fault.code for fault in faults)
        return faults

    def _offer(self, agent: Agent) -> Sequence[ToolSpec]:
        own = handoff.tools_of(agent, self._registry)
        return [*own, *client_tools.declared(self._registry, agent)]

    def _check_offer(self, agent: Agent) -> None:
        if agent.stop_at_tools or agent.client_tools:
            client_tools.check_distinct(tools := self._offer(agent), [tool.name for tool in agent.client_tools])
            for name in sorted({*agent.stop_at_tools} - (names := {tool.name for tool in tools})):
                raise ParError.unknown("tool", name, names, "`stop_at_tools` must name tools of this agent.")

    async def invoke(self, agent: str, input: Input, **arguments: Any) -> Result:
        return await self._run(self._request(agent, input, arguments)).outcome()

    async def generate(self, agent: str, input: Input, **arguments: Any) -> Result:
        call = self._request(agent, input, arguments)
        call.generate = True
        return await self._run(call).outcome()

    def stream(self, agent: str, input: Input, **arguments: Any) -> AbstractAsyncContextManager[Stream]:
        return self._streamed(partial(self._request, agent, input, arguments))

    def stream_resume(self, session_id: str, **arguments: Any) -> AbstractAsyncContextManager[Stream]:
        return self._streamed(partial(_resumption, session_id, **arguments))

    @asynccontextmanager
    async def _streamed(self, request: Callable[[], TurnRequest]) -> AsyncIterator[Stream]:
        call = request()
        call.stream = True
        stream = Stream(self._run(call))
        try:
            yield stream
        finally:
            await stream.close()

    async def invoke_parallel(
        self, calls: Iterable[Any], *, max_concurrency: int = 4, on_failure: str = "cancel", **arguments: Any
    ) -> Sequence[Result | ParError]:
        if on_failure not in ("cancel", "continue") or type(max_concurrency) is not int or max_concurrency < 1:
            raise ParError(
                "These are no valid settings.",
                remedy='max_concurrency is 1 or more; on_failure "cancel" or "continue".',
            )
        each = [_named(call) for call in calls]
        waiting = iter(enumerate(each))
        results: dict[int, Result | ParError] = {}

        async def lane() -> None:
            for position, call in waiting:
                try:
                    results[position] = await self.invoke(**{**arguments, **call})
                except ParError as error:
                    if on_failure == "cancel":
                        for _ in waiting:  # With the queue empty, no other lane begins a call.
                            pass
                        raise
                    results[position] = error

        if each:
            await together([asyncio.create_task(lane()) for _ in each[:max_concurrency]])
        return [results[position] for position in range(len(each))]

    async def resume(self, session_id: str, **arguments: Any) -> Result:
        return await self._run(_resumption(session_id, **arguments)).outcome()

    async def start(self, agent: str, input: Input, **arguments: Any) -> Detached:
        return await self._detached(self._request(agent, input, arguments))

    async def start_resume(self, session_id: str, **arguments: Any) -> Detached:
        run = await self._detached(call := _resumption(session_id, **arguments))
        run.cursor = call.resumed_at or run.cursor
        return run

    async def check_input(self, agent: str, input: Input, **arguments: Any) -> None:
        call = self._request(agent, input, arguments)
        await busy.check(self._registry, call, call.scope if isinstance(call.scope, str) else DEFAULT_SCOPE)

    async def notify(self, conversation: SessionHeader, text: str, *, source: str, about: int, request_id: str) -> bool:
        check_counts(about=about)
        call = _call(check_name("request id", request_id), session_id=conversation.id, scope=conversation.scope)
        call.input, call.request_id, call.stream, call.begun = parts_of(text), request_id, True, asyncio.Event()
        call.notice = Notice(conversation, check_name("source", source), about)
        call.task = self._ctx.runs.start(
            KIND, call.session_id, scope=call.scope, args=call, detached=True, create=False, wait=0
        )
        begun = asyncio.create_task(call.begun.wait())
        try:
            await asyncio.wait([begun, call.task], return_when="FIRST_COMPLETED")
        finally:
            begun.cancel()
        if not call.begun.is_set():
            await call.outcome()
        return call.turn_start is not None

    async def _detached(self, call: TurnRequest) -> Detached:
        if (first := self._by_request.get(_key_of(call))) and first.begun:  # This is a view of the same request.
            call, patience = first, None
        else:
            call.stream, call.begun = True, asyncio.Event()
            patience = self._registry.config.poll_interval if call.request_id and not call.tool_results else None
            self._run(call, detached=True)
        assert call.begun
        waiting = asyncio.create_task(call.begun.wait())
        try:
            while not (await asyncio.wait([waiting, call.task], timeout=patience, return_when="FIRST_COMPLETED"))[0]:
                # Someone holds the session. If that is for this very request, there is no need to wait for its end.
                if (start := await self._running_elsewhere(call)) is not None and call.active is None:
                    call.task.cancel()
                    call.turn_start = start
                    break
        finally:
            waiting.cancel()
        if call.active is None and call.turn_start is not None:
            scope = (await self._ctx.sessions.tip(call.session_id, scope=call.scope)).header.scope
            return Detached(self._registry, call.session_id, scope, call.turn_start)
        if not call.begun.is_set():
            await call.outcome()  # It was refused, or its result was there already.
        assert call.turn_start is not None and call.active
        return Detached(self._registry, call.session_id, call.active.session.header.scope, call.turn_start, call)

    async def attach(
        self, session_id: str, *, cursor: int | None = None, turn: int | None = None, scope: AnyScope = DEFAULT_SCOPE
    ) -> Detached:
        tip = await self._ctx.sessions.tip(session_id, scope=scope)
        scope = tip.header.scope
        if turn is not None:
            check_counts(turn=turn)
        stop = tip.seq if turn is None else min(turn + 1, tip.seq)
        start = await record.latest_start(partial(self._ctx.sessions.read, session_id, scope=scope), stop)
        if start is None or turn not in (None, start):
            which = "turn" if turn is None else f"turn that starts at seq {turn}"
            raise ParError(f"The session {session_id!r} has no {which}.", code="run_not_found", remedy="Start one.")
        run = Detached(self._registry, session_id, scope, start)
        run.is_over = tip.status not in ("running", "waiting") and tip.wake_at is None
        if cursor is not None:
            check_counts(cursor=cursor)
            run.cursor = cursor
        return run

    async def cancel(self, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        header = (await self._ctx.sessions.tip(session_id, scope=scope)).header
        return header.kind == KIND and await self._ctx.runs.cancel(session_id, scope=header.scope)

    def _request(self, agent: str, input: Input, arguments: dict[str, Any]) -> TurnRequest:
        request_id, given = arguments.pop("request_id", None), arguments.pop("client_tools", None)
        if (on_busy := arguments.pop("on_busy", "wait")) not in _ON_BUSY:
            raise ParError(f"`on_busy` cannot be {on_busy!r}.", remedy=f"Choose one of {', '.join(_ON_BUSY)}.")
        call = _call(request_id, **arguments)
        call.agent, call.input, call.request_id = self.get(agent).name, parts_of(input), request_id
        call.client_tools, call.on_busy = client_tools.checked(self.get(agent), given) if given else (), on_busy
        return call

    def _run(self, call: TurnRequest, *, detached: bool = False) -> TurnRequest:
        """A repeat of a request that is under way here waits for it, however long that takes."""
        key, parent = _key_of(call), call.parent.session if call.parent and call.agent else None
        start = partial(
            self._ctx.runs.start,
            KIND,
            call.session_id,
            scope=call.scope,
            args=call,
            parent=parent.header if parent else None,
            detached=detached,
            create=call.agent is not None,
        )
        if call.on_busy == "wait" or key in self._by_request:
            call.task = start(wait=math.inf if key in self._by_request else None)
        else:
            call.task = asyncio.create_task(busy.run_turn(self._registry, call, start))
            self._registry.hold(call.task)
        if key and self._by_request.setdefault(key, call) is call:
            call.task.add_done_callback(lambda _: self._by_request.pop(key))
        return call

    async def _running_elsewhere(self, call: TurnRequest) -> int | None:
        """The start of the session's running turn, if it serves this request and has its input."""
        assert call.request_id
        read = partial(self._ctx.sessions.read, call.session_id, scope=call.scope)
        with suppress(ParError):  # The call itself will meet the same fault.
            tip = await self._ctx.sessions.tip(call.session_id, scope=call.scope)
            if tip.status == "running" and (start := await record.latest_start(read, tip.seq)) is not None:
                turn = await record.read(read, start, tip.seq)
                digest = journal.digest(call.request_id, call.agent or "", call.input)
                is_same = turn.start.get("request_id") == call.request_id and digest.startswith(turn.start["digest"])
                if turn.has_input and is_same:
                    return start
        return None

    def _owned(self, undo: Callable[[], None]) -> Callable[[], None]:
        return self._owner.on_stop(undo) if self._owner else undo

    def list(self) -> Sequence[Agent]:
        return tuple(self._registry.agents.values())


def _call(
    request_id: str | None,
    /,
    *,
    session_id: str | None = None,
    scope: AnyScope = DEFAULT_SCOPE,
    deps: Any = None,
    options: Mapping[str, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    output_type: Any = None,
    model: str | None = None,
    settings: Mapping[str, Any] | None = None,
    parent: RunContext | None = None,
) -> TurnRequest:
    tenant = DEFAULT_SCOPE if scope is ALL_SCOPES else check_name("scope", scope)
    if request_id is not None:
        check_name("request id", request_id)
        if session_id is None:  # A repeat must find the session that the first try made.
            session_id = f"s_{hashlib.sha256(f'{tenant}{chr(0)}{request_id}'.encode()).hexdigest()[:24]}"
            scope = tenant
    if not isinstance(options, Mapping | None) or not isinstance(variables, Mapping | None):
        raise ParError("`options` and `variables` must be mappings.", remedy='Write options={"retry": False}.')
    if session_id is None:  # No scope has it, so none need be searched.
        session_id, scope = new_id("s"), tenant
    check_name("session id", session_id)
    variables = variables_of(variables) if variables else {}
    call = TurnRequest(session_id, scope, deps, options or {}, variables, output_type, model, parent=parent)
    if model is not None or settings is not None:
        call.settings = checked_settings(model, settings)
    return call


def _resumption(
    session_id: str,
    *,
    tool_results: Mapping[str, Any] | None = None,
    regenerate: bool = False,
    agent: str | None = None,
    message_id: str | None = None,
    request_id: str | None = None,
    **arguments: Any,
) -> TurnRequest:
    tools = arguments.pop("client_tools", None)
    if (tool_results or tools is not None) if regenerate else (agent or message_id):
        remedy = "Only a regeneration takes `agent` or `message_id`; only a resume `tool_results` or `client_tools`."
        raise ParError("These arguments do not go together.", remedy=remedy)
    call = _call(request_id, session_id=check_name("session id", session_id), **arguments)
    call.request_id, call.other_tools = request_id, tools
    if regenerate:
        call.regenerate, call.other_agent, call.message_id, call.on_busy = True, agent, message_id, "reject"
    call.tool_results = {} if tool_results is None else client_tools.results_of(tool_results)
    return call


def _key_of(call: TurnRequest) -> Hashable:
    return call.request_id and (
        call.scope,
        call.session_id,
        call.request_id,
        call.agent,
        *call.input,
        client_tools.digest(call),
    )


def _named(call: object) -> Mapping[str, Any]:
    if isinstance(call, Mapping) and call.keys() >= {"agent", "input"}:
        return call
    if isinstance(call, tuple | list) and len(call) == 2:
        return {"agent": call[0], "input": call[1]}
    raise ParError("A call is not valid.", remedy='Give (agent, input), or a mapping with "agent" and "input".')
