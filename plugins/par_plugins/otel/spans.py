"""What all spans share: how they begin and fail, and whether they may hold content."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from par_host import Context, ParError, RunContext, Usage
from par_plugins.otel.config import Config

T = TypeVar("T")
LONGEST_NAME = 200


class Spans:
    def __init__(self, ctx: Context, config: Config, tracer: Tracer) -> None:
        self._ctx, self._config, self._tracer = ctx, config, tracer

    def start(
        self,
        name: str,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        parent: context.Context | None = None,
    ) -> Span:
        return self._tracer.start_span(cut(name), parent, kind, known(attributes))

    def captures(self, span: Span, run: RunContext) -> bool:
        """A run's options may switch capture off, and never on."""
        config = self._config
        return config.capture_content and span.is_recording() and self._ctx.options(run.options, config).capture_content

    def text(self, text: str) -> str:
        return cut(text, self._config.max_chars)


@contextmanager
def current(span: Span, *, end: bool = True) -> Iterator[None]:
    """The library's own record of an exception would hold its text, in which a server may quote the conversation."""
    with trace.use_span(span, end_on_exit=end, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except BaseException as error:
            fail(span, code_of(error))
            raise


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def fail(span: Span, code: str) -> None:
    span.set_attribute("error.type", cut(code))
    span.set_status(StatusCode.ERROR)


def code_of(error: BaseException) -> str:
    if isinstance(error, ParError):
        return error.code
    return "cancelled" if isinstance(error, asyncio.CancelledError) else type(error).__name__


def of_run(run: RunContext) -> dict[str, Any]:
    """A workflow's tool step has a session, which is no conversation."""
    return {"gen_ai.agent.name": run.agent, "gen_ai.conversation.id": run.session_id if run.agent else None}


def of_usage(usage: Usage | None) -> dict[str, Any]:
    if usage is None:
        return {}
    return known(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        }
    )


def known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: cut(value) if type(value) is str else value for key, value in attributes.items() if value is not None}


def cut(text: str, limit: int = LONGEST_NAME) -> str:
    """Also without lone surrogates, which OTLP cannot encode."""
    return (text if len(text) <= limit else f"{text[:limit]}…").encode(errors="replace").decode()
