"""The agents service: definitions, and the ways to run one."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Unpack

from pydantic import BaseModel, Field

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    Agent,
    AnyScope,
    Context,
    Image,
    Input,
    ParError,
    RunArguments,
    RunResult,
    check_name,
    new_id,
)
from par_providers.react.runs import Runs, Stream, outcome
from par_providers.react.turns import Call


class Config(BaseModel):
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that running turns get to end at shutdown.")


class Agents:
    def __init__(self, ctx: Context, agents: dict[str, Agent], runs: Runs, owner: Context | None = None) -> None:
        self._ctx, self._agents, self._runs, self._owner = ctx, agents, runs, owner

    def bind(self, owner: Context) -> "Agents":
        return Agents(self._ctx, self._agents, self._runs, owner)

    def register(self, agent: Agent) -> Callable[[], None]:
        if agent.name in self._agents:
            raise ParError(f"The agent {agent.name!r} exists already.", code="duplicate_agent", remedy="Rename one.")
        self._agents[agent.name] = agent

        def unregister() -> None:
            if self._agents.get(agent.name) is agent:
                del self._agents[agent.name]

        return self._owner.on_stop(unregister) if self._owner else unregister

    def get(self, name: str) -> Agent:
        if name not in self._agents:
            raise ParError.unknown("agent", str(name), self._agents, "An [agents.<name>] table defines one.")
        return self._agents[name]

    async def check(self, name: str) -> Sequence[ParError]:
        agent, faults = self.get(name), []
        try:
            await self._ctx.providers.check(agent.model)
        except Exception as error:
            faults.append(ParError.wrap(error, f"The provider of {agent.model!r}"))
        checks: list[Callable[[], object]] = [partial(self._ctx.tools.list, [tool]) for tool in agent.tools]
        checks += [partial(self._ctx.check_options, {mount: given}) for mount, given in agent.options.items()]
        for check in checks:
            try:
                check()
            except ParError as error:
                faults.append(error)
        return faults

    async def invoke(
        self,
        agent: str,
        input: Input,
        *,
        session_id: str | None = None,
        request_id: str | None = None,
        **arguments: Unpack[RunArguments],
    ) -> RunResult:
        return await outcome(self._begin(self._call(session_id, request_id, **arguments), agent, input, request_id))

    @asynccontextmanager
    async def stream(
        self,
        agent: str,
        input: Input,
        *,
        session_id: str | None = None,
        request_id: str | None = None,
        **arguments: Unpack[RunArguments],
    ) -> AsyncIterator[Stream]:
        call = self._call(session_id, request_id, **arguments)
        stream = Stream(call.session_id)
        call.emit = stream.emit
        stream.follow(self._begin(call, agent, input, request_id))
        try:
            yield stream
        finally:
            await stream.close()

    async def resume(self, session_id: str, **arguments: Unpack[RunArguments]) -> RunResult:
        call = self._call(check_name("session id", session_id), None, **arguments)
        return await outcome(self._runs.start(call.resume, None))

    def _call(
        self,
        session_id: str | None,
        request_id: str | None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        deps: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> Call:
        tenant = DEFAULT_SCOPE if scope is ALL_SCOPES else check_name("scope", scope)
        if request_id is not None:
            check_name("request id", request_id)
            if session_id is None:  # a repeat must find the session that the first try made
                session_id = f"s_{hashlib.sha256(f'{tenant}{chr(0)}{request_id}'.encode()).hexdigest()[:24]}"
        if not isinstance(options, Mapping | None):
            raise ParError("`options` is not a mapping.", remedy='Key it by mount, as in {"retry": False}.')
        session_id = new_id("s") if session_id is None else check_name("session id", session_id)
        return Call(self._ctx, self.get, session_id, scope, deps, options or {})

    def _begin(self, call: Call, agent: str, input: Input, request_id: str | None) -> asyncio.Task[RunResult]:
        work = partial(call.begin, self.get(agent), _parts(input), request_id)
        return self._runs.start(work, request_id and (call.scope, call.session_id, request_id))

    def list(self) -> Sequence[Agent]:
        return tuple(self._agents.values())


def _parts(input: Input) -> list[str | Image]:
    parts: list[Any] = list(input) if isinstance(input, Sequence) and not isinstance(input, str | bytes) else [input]
    for part in parts:
        if not isinstance(part, str | Image):
            raise ParError(f"Input cannot be a {type(part).__name__}.", remedy="Give a string, or strings and Images.")
    if not any(isinstance(part, Image) or part.strip() for part in parts):
        raise ParError("The input is empty.", code="empty_input", remedy="Say something, or use `resume`.")
    return parts
