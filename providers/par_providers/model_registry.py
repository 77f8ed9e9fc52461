"""`registry`: the providers service. Every model call passes here, and so through the model hooks."""

import asyncio
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import TypeAlias, cast

from par_host import (
    AttemptReset,
    Context,
    EmbeddingProvider,
    ModelFailed,
    ModelProvider,
    ModelRequest,
    ModelRequested,
    ModelResponded,
    ModelResponse,
    ModelTruncated,
    ParError,
    ToolCall,
    new_id,
    plugin,
)
from par_providers.support import embedding

Provider: TypeAlias = ModelProvider | EmbeddingProvider


class ModelRegistry:
    def __init__(self, ctx: Context, providers: dict[str, Provider], owner: Context | None = None) -> None:
        self._ctx, self._providers, self._owner = ctx, providers, owner

    def bind(self, owner: Context) -> "ModelRegistry":
        return ModelRegistry(self._ctx, self._providers, owner)

    def register(self, name: str, provider: Provider) -> Callable[[], None]:
        if not name or "/" in name:
            raise ParError(f"{name!r} cannot name a provider.", remedy="Choose a name with no slash.")
        if not (_has(provider, "complete") or _has(provider, "embed")):
            remedy = "Implement complete(request), or embed(model_name, texts)."
            raise ParError(f"A {type(provider).__name__} is no model provider.", remedy=remedy)
        if name in self._providers:
            raise ParError(f"The provider {name!r} exists already.", code="duplicate_provider", remedy="Rename one.")
        self._providers[name] = provider

        def unregister() -> None:
            if self._providers.get(name) is provider:
                del self._providers[name]

        return self._owner.on_stop(unregister) if self._owner else unregister

    async def check(self, model: str) -> None:
        if check := getattr(self._find(model), "check", None):
            name, _, model_name = model.partition("/")
            try:
                await check(model_name)
            except Exception as error:
                raise ParError.wrap(error, f"The provider {name!r}", code="provider_failed")  # noqa: B904

    async def complete(self, request: ModelRequest) -> ModelResponse:
        response = await self._ctx.hooks.wrap(
            "wrap_model_call", copy(request), self._attempt, options=request.run.options, hand_on=_hand_on
        )
        if not isinstance(response, ModelResponse):
            raise _not_a_response("A wrap_model_call hook", response)
        if not response.message.tool_calls and response.model:
            return response
        # Minted last, since a wrapper may answer from a cache and so repeat itself.
        calls = [ToolCall(c.name, c.arguments, new_id("call"), c.provider_id) for c in response.message.tool_calls]
        message = replace(response.message, tool_calls=tuple(calls))
        return ModelResponse(message, response.finish, response.usage, response.model or request.model)

    async def embed(self, model: str, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        if not _has(provider := self._find(model), "embed"):
            raise ParError(
                f"The provider of {model!r} makes no embeddings.",
                category="unsupported",
                code="embedding_unsupported",
                remedy='Name a model of one that does, such as "onnx/all-MiniLM-L6-v2" or one of `openai`.',
            )
        return await embedding.embed(cast(EmbeddingProvider, provider), model, texts)

    async def _attempt(self, request: ModelRequest) -> ModelResponse:
        provider, events, run, model = self._find_chat(request.model), self._ctx.events, request.run, request.model
        if events.wants(ModelRequested):
            events.publish(ModelRequested.of(run, model=model))
        began = time.perf_counter()
        try:
            response = await provider.complete(request)
            if not isinstance(response, ModelResponse):
                raise _not_a_response(f"The provider {request.provider!r}", response)
            message = replace(response.message, provider=request.provider)
        except asyncio.CancelledError:
            late = request.deadline and asyncio.get_running_loop().time() + 0.001 >= request.deadline
            code = "timeout" if late else "cancelled"
            events.publish(ModelFailed.of(run, model=model, code=code, seconds=time.perf_counter() - began))
            raise
        except Exception as error:
            failure = ParError.wrap(error, f"The provider {request.provider!r}", code="provider_failed")
            events.publish(ModelFailed.of(run, model=model, code=failure.code, seconds=time.perf_counter() - began))
            raise failure  # noqa: B904
        finish, usage = response.finish, response.usage
        if events.wants(ModelResponded):
            seconds = time.perf_counter() - began
            events.publish(ModelResponded.of(run, model=model, finish=finish, usage=usage, seconds=seconds))
        if finish == "length" and events.wants(ModelTruncated):
            events.publish(ModelTruncated.of(run, model=model))
        return ModelResponse(message, finish, usage, model)

    def _find_chat(self, model: str) -> ModelProvider:
        if not _has(provider := self._find(model), "complete"):
            raise ParError(
                f"The provider of {model!r} only makes embeddings, so it cannot answer.",
                category="unsupported",
                code="chat_unsupported",
                remedy="Name a chat model here, and this one as an `embedding_model`.",
            )
        return cast(ModelProvider, provider)

    def _find(self, model: str) -> Provider:
        name, _, model_name = model.partition("/")
        if not (name and model_name):
            raise ParError(
                f"{model!r} is not a model's full name.", code="unknown_model", remedy='Write "<provider>/<model>".'
            )
        if name not in self._providers:
            remedy = f"To use the model {model!r}, add a [providers.{name}] table to the composition."
            raise ParError.unknown("provider", name, self._providers, remedy)
        return self._providers[name]


def _has(provider: Provider, method: str) -> bool:
    return callable(getattr(provider, method, None))


def _hand_on(request: ModelRequest, again: bool) -> ModelRequest:
    if again:
        request.emit(AttemptReset())
    return copy(request)


def _not_a_response(culprit: str, value: object) -> ParError:
    return ParError(
        f"{culprit} returned {type(value).__name__}.", category="internal", remedy="Return a ModelResponse."
    )


@plugin(provides="providers", requires=["events"])
def registry(ctx: Context) -> ModelRegistry:
    return ModelRegistry(ctx, {})
