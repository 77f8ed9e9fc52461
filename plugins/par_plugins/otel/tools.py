"""The span of a tool call."""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from opentelemetry.trace import INVALID_SPAN, Span

from par_host import ToolRequest, ToolResult
from par_plugins.otel.spans import Spans, current, fail, holding, of_run

Next = Callable[[ToolRequest], Awaitable[ToolResult]]
UNKNOWN = "(unknown)"
_span: ContextVar[Span] = ContextVar("otel_tool", default=INVALID_SPAN)


class ToolSpans:
    def __init__(self, spans: Spans) -> None:
        self._spans, self.arguments = spans, Arguments(spans)

    async def wrap_tool_call(self, call: ToolRequest, call_next: Next) -> ToolResult:
        spans, run = self._spans, call.run
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        span = spans.start(f"execute_tool {call.name}", attributes | of_run(run))
        with current(span), holding(_span, span):
            result = await call_next(call)
            if result.waiting_for:
                span.set_attribute("par.status", "waiting")
                return result
            if result.is_error:
                fail(span, result.code or "tool_failed")
            if result.code == "unknown_tool":  # A model wrote that name, so it is content.
                span.update_name(f"execute_tool {UNKNOWN}")
                span.set_attribute("gen_ai.tool.name", UNKNOWN)
            if spans.captures(span, run):
                span.set_attribute("gen_ai.tool.call.result", spans.text(result.content))
            return result


class Arguments:
    """Arguments are captured by the innermost hook, as the tool gets them."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans

    async def wrap_tool_call(self, call: ToolRequest, call_next: Next) -> ToolResult:
        if self._spans.captures(span := _span.get(), call.run):
            text = json.dumps(call.loggable_arguments, ensure_ascii=False, default=str, skipkeys=True)
            span.set_attribute("gen_ai.tool.call.arguments", self._spans.text(text))
        return await call_next(call)
