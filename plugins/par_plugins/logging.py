"""`logging`: one line for each model call and each tool call, through the standard library's logging."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from pydantic import BaseModel, Field

from par_host import Context, ModelRequest, ModelResponse, ParError, RunContext, ToolRequest, ToolResult, plugin

PRIORITY = -300
"""Outside `pii_mask`, so that what comes back is masked."""
logger = logging.getLogger("par_host.calls")


class Config(BaseModel):
    content: bool = Field(False, description="Also log each request's last message, each reply and each tool result.")
    arguments: bool = Field(False, description="Also log the arguments of tool calls.")
    max_chars: int = Field(500, ge=1, description="Characters after which content and arguments are cut.")


@plugin(per_run=True)
def log_calls(ctx: Context, config: Config) -> None:
    if logger.level == logging.NOTSET:  # mounting asks for the lines, but a level that the application set stands
        logger.setLevel(logging.INFO)

    def write(kind: str, name: str, failed: bool, began: float, run: RunContext, facts: dict[str, object]) -> None:
        level = logging.WARNING if failed else logging.INFO
        if logger.isEnabledFor(level):
            facts.update(ms=round((time.perf_counter() - began) * 1000), agent=run.agent, session=run.session_id)
            # repr escapes quotes, line breaks and controls, so that no text can pose as a field or a line.
            pairs = [f"{key}={value!r}" for key, value in facts.items() if value is not None]
            logger.log(level, "%s %r %s", kind, _cut(name, 200), " ".join(pairs))

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        chosen, began = ctx.options(request.run.options, config), time.perf_counter()
        facts: dict[str, object] = {"outcome": None, "messages": len(request.messages)}
        if chosen.content and request.messages:
            facts["input"] = _cut(request.messages[-1].text, chosen.max_chars)
        try:
            response = await call_next(request)
        except BaseException as error:
            facts["outcome"] = _outcome(error)
            write("model", request.model, True, began, request.run, facts)
            raise
        facts["outcome"] = response.finish
        if usage := response.usage:
            facts.update(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
        if chosen.content:
            facts["output"] = _cut(response.message.text, chosen.max_chars)
        write("model", response.model or request.model, False, began, request.run, facts)
        return response

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_tool_call(
        call: ToolRequest, call_next: Callable[[ToolRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        chosen, name, began = ctx.options(call.run.options, config), call.name, time.perf_counter()
        facts: dict[str, object] = {"outcome": None}
        if chosen.arguments:
            facts["arguments"] = _cut(str(call.loggable_arguments), chosen.max_chars)
        try:
            result = await call_next(call)
        except BaseException as error:
            facts["outcome"] = _outcome(error)
            write("tool", name, True, began, call.run, facts)
            raise
        facts["outcome"] = (result.code or "error") if result.is_error else "waiting" if result.waiting_for else "ok"
        if chosen.content:
            facts["output"] = _cut(result.content, chosen.max_chars)
        write("tool", name, result.is_error, began, call.run, facts)
        return result


def _outcome(error: BaseException) -> str:
    """Never the message, in which a server may quote the conversation."""
    if isinstance(error, ParError):
        return error.code
    return "cancelled" if isinstance(error, asyncio.CancelledError) else type(error).__name__


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"
