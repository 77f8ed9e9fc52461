"""`audit`: records how each model and tool call ended, in the session that made it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from pydantic import BaseModel, Field

from par_host import (
    Context,
    ModelRequest,
    ModelResponse,
    ParError,
    Projection,
    RunContext,
    SessionEvent,
    SessionHeader,
    ToolRequest,
    ToolResult,
    plugin,
)

EVENT = "audit/call"
Tally: TypeAlias = Counter[tuple[str, str, str]]
"""How many calls there were of each (kind, name, outcome)."""


class Config(BaseModel):
    ignore: list[str] = Field([], description="Tools whose calls are not recorded.")


class Calls:
    """The projection's port."""

    def initial(self, header: SessionHeader) -> Tally:
        return Counter()

    def apply(self, tally: Tally, event: SessionEvent) -> Tally:
        if event.type == EVENT:
            tally[event.data["kind"], event.data["name"], event.data["outcome"]] += 1
        return tally


@contextmanager
def _recording(run: RunContext, kind: str, name: str) -> Iterator[Callable[[str], None]]:
    """Yields the function that records an outcome. A call that raises or is cancelled is recorded here."""

    def record(outcome: str) -> None:
        if run.session:  # a call outside any turn has none
            run.session.append(EVENT, {"agent": run.agent, "kind": kind, "name": name, "outcome": outcome})

    try:
        yield record
    except (ParError, asyncio.CancelledError) as error:
        with suppress(ParError):  # a log that takes no more must not hide the first failure
            record(error.code if isinstance(error, ParError) else "cancelled")
        raise


@plugin(requires=["sessions"], provides="audit")
def audit(ctx: Context, config: Config) -> Projection[Tally]:
    @ctx.hooks.add(priority=-100)  # outermost, to see what other plugins block
    async def wrap_tool_call(
        call: ToolRequest, call_next: Callable[[ToolRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        if call.name in config.ignore:
            return await call_next(call)
        with _recording(call.run, "tool", call.name) as record:
            result = await call_next(call)
        if not result.waiting_for:  # A call that waits, as for an approval, comes again.
            record((result.code or "error") if result.is_error else "ok")
        return result

    @ctx.hooks.add(priority=-100)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        with _recording(request.run, "model", request.model) as record:
            response = await call_next(request)
        record("ok")
        return response

    return ctx.sessions.register_projection_port(Calls())
