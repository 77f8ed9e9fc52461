"""The hooks: a call is admitted under its limits, and each attempt that a vendor would bill is recorded."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from par_host import (
    DEFAULT_SCOPE,
    Context,
    EmbeddingRequest,
    Embeddings,
    ModelRequest,
    ModelResponse,
    ParError,
    ReasoningDelta,
    RunContext,
    RunEvent,
    TextDelta,
    Usage,
)
from par_plugins.budget import estimates
from par_plugins.budget.config import Config
from par_plugins.budget.estimates import Amount, Forecast, Hold
from par_plugins.budget.ledger import Ledger
from par_plugins.budget.pricing import Pricing
from par_plugins.budget.tally import ESTIMATE
from par_plugins.budget.turn_limits import TurnLimits

NextCall = Callable[[ModelRequest], Awaitable[ModelResponse]]
_admitted: ContextVar[list[bool] | None] = ContextVar("par_host.budget", default=None)
"""A call that is made from within one that was admitted, as by a router, would wait for that one's end for ever."""
_inner: ContextVar[list[Usage | None] | None] = ContextVar("par_host.budget.inner", default=None)
"""What the calls that a provider has made, to serve the present call, have reported. They have entries of their own."""


class Meter:
    def __init__(self, ctx: Context, config: Config, pricing: Pricing, ledger: Ledger) -> None:
        self._ctx, self._config, self._pricing, self._ledger = ctx, config, pricing, ledger
        self._limits, self._forecast = TurnLimits(ctx, config, pricing), Forecast()

    async def admit(self, request: ModelRequest, call_next: NextCall) -> ModelResponse:
        run, scope = request.run, self._scope_of(request.run)
        limited, cap = self._limits.over(run), self._ctx.options(run.options, self._config).cap_of(scope)
        if not (limited or cap) or _admitted.get():
            return await call_next(request)
        shown = estimates.in_request(request)
        hold = partial(self._hold, request.model, run, shown, request.settings)
        with ExitStack() as in_flight:
            if limited:
                await self._limits.admit(run, limited, hold, in_flight)
            if cap:
                await self._ledger.admit(scope, cap, partial(hold, cap.scope_money is not None), in_flight)
            in_flight.callback(_admitted.reset, _admitted.set(is_open := [True]))
            in_flight.callback(is_open.clear)  # A task that the call began may outlive it.
            response = await call_next(request)
            self._forecast.learn(request.model, shown, response.usage or Usage())
            return response

    async def wrap_model_call(self, request: ModelRequest, call_next: NextCall) -> ModelResponse:
        """The entry is on disk before the answer can be, so no crash leaves an answer that was not counted."""
        run, emit, streamed = request.run, request.emit, []

        def listen(event: RunEvent) -> None:
            if isinstance(event, TextDelta | ReasoningDelta):
                streamed.append(event.text)
            emit(event)

        def estimate(output: int) -> Usage:
            return Usage(estimates.in_request(request) + estimates.in_tools(request), output)

        request.emit, outer, inner = listen, _inner.get(), list[Usage | None]()
        token, reported = _inner.set(inner), None
        try:
            response = await call_next(request)
            reported = response.usage
        except (asyncio.CancelledError, ParError) as error:
            if (streamed or _was_cut_off(error)) and not inner:
                usage = estimate(estimates.tokens_in("".join(streamed)) if streamed else 0)
                self._enter_estimate(request.model, run, usage)
            raise
        finally:
            _inner.reset(token)
            if outer is not None:
                outer.append(reported)
        tokens = [usage.total_tokens if usage else 0 for usage in (reported, *inner)]
        if inner and tokens[0] in (*tokens[1:], sum(tokens[1:])):  # The provider has only passed the call on.
            return response
        if response.usage and response.usage.total_tokens:
            await self._enter(request.model, run, response.usage)
            return response
        usage = estimate(estimates.in_messages([response.message]) + estimates.tokens_in(response.message.reasoning))
        for each, session in self._limits.sessions_of(run):
            if each is not run or run.call_id:  # A turn's own answers are estimated from its log.
                with suppress(ParError):
                    session.append(ESTIMATE, {"usage": usage.to_counts(), "model": request.model})
        await asyncio.shield(self._enter_estimate(request.model, run, usage))
        return response

    async def wrap_embedding_call(
        self, request: EmbeddingRequest, call_next: Callable[[EmbeddingRequest], Awaitable[Embeddings]]
    ) -> Embeddings:
        run, scope, shown = request.run, self._scope_of(request.run), sum(map(estimates.tokens_in, request.texts))
        with ExitStack() as in_flight:
            if (cap := self._ctx.options(run.options, self._config).cap_of(scope)) and not _admitted.get():
                hold = partial(self._hold, request.model, run, shown, {"max_tokens": 0}, cap.scope_money is not None)
                if cap.scope_tokens is not None or (await hold()).worst.money:  # A free model needs no money.
                    await self._ledger.admit(scope, cap, hold, in_flight)
            try:
                found = await call_next(request)
            except asyncio.CancelledError:
                self._enter_estimate(request.model, run, Usage(shown))
                raise
            self._forecast.learn(request.model, shown, usage := found.usage or Usage(shown))
            if found.usage:
                await self._enter(request.model, run, usage)
            else:
                await asyncio.shield(self._enter_estimate(request.model, run, usage))
            return found

    def _enter(self, model: str, run: RunContext, usage: Usage) -> Awaitable[None]:
        call = {"agent": run.agent, "model": model}
        if usage.cost is None and (cost := self._pricing.own(model, usage, run)) is not None:
            usage = replace(usage, cost=cost)  # A replacement of the providers service may price nothing.
        return self._ledger.record(self._scope_of(run), call, usage)

    def _enter_estimate(self, model: str, run: RunContext, usage: Usage) -> asyncio.Task[None]:
        """It runs in a task of its own, since the call's may be under a cancel."""
        scope, call = self._scope_of(run), {"agent": run.agent, "model": model, "estimated": 1}

        async def enter() -> None:
            await self._ledger.record(scope, call, replace(usage, cost=await self._pricing.cost(model, usage, run)))

        return self._ledger.track(scope, enter())

    async def _hold(
        self, model: str, run: RunContext, shown: int, settings: Mapping[str, Any], needs_price: bool
    ) -> Hold:
        value = partial(self._pricing.amount, model, run) if needs_price else _tokens_alone
        return await self._forecast.hold(model, shown, settings, value)

    def _scope_of(self, run: RunContext) -> str:
        """A call that names no run is still the tenant's, if it is made during one of the tenant's runs."""
        if run.scope == DEFAULT_SCOPE and not run.session and self._ctx.runs and (active := self._ctx.runs.current()):
            return active.session.header.scope
        return run.scope


def _was_cut_off(error: BaseException) -> bool:
    """A vendor bills such a call, even if it had only reasoned or begun a tool call. A refusal is free."""
    if not isinstance(error, ParError):
        return True
    return error.code == "incomplete_stream" or (error.code == "timeout" and "status" not in error.details)


async def _tokens_alone(usage: Usage) -> Amount:
    return Amount(usage.total_tokens)
