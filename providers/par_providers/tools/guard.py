"""The one path by which any tool runs: hooks outside, checks inside, and the log before and after."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from par_host import (
    ActiveRun,
    Context,
    File,
    ParError,
    RunContext,
    ToolCompleted,
    ToolContext,
    ToolFailed,
    ToolFinished,
    ToolInvoked,
    ToolProgress,
    ToolProgressed,
    ToolRequest,
    ToolResult,
    ToolStarted,
    Usage,
)
from par_providers.tools.approval import ApprovalCheck
from par_providers.tools.execution import ConcurrencyLimiter, ToolExecution
from par_providers.tools.revision import differing
from par_providers.tools.tool import Tool
from par_providers.tools.values import as_result, failure, parse


class GuardedCall:
    """One call. What it must know for sure is kept here, where no wrapper can change it."""

    def __init__(
        self,
        ctx: Context,
        find: Callable[[str, Collection[str] | None], Tool],
        limiter: ConcurrencyLimiter,
        timeout: float,
        run: RunContext,
        id: str,
        name: str,
        allowed: Collection[str] | None,
    ) -> None:
        self._ctx, self._find, self._limiter, self._timeout = ctx, find, limiter, timeout
        self._run, self._session, self._id, self._name = run, run.session, id, name
        self._allowed = (allowed,) if isinstance(allowed, str) else allowed
        self._since = time.perf_counter()
        self._attempts: list[tuple[Tool, bytes, ToolExecution]] = []
        self._resumed = bool(run.session and id in run.session.surface.started)
        self._by_model = self._is_pending()
        self._log_failure: ParError | None = None
        self._approval = ApprovalCheck(ctx, run, id, self._by_model)
        self._waiting: ToolResult | None = None
        self._late_note = ""
        self._payer, self._first_seq = run.call_id or id, run.session.seq if run.session else 0
        self._counted: Usage | None = None
        self._over = self._changed = False

    async def make(self, arguments: object) -> ToolResult:
        try:
            name, check = self._name, self._approval
            result = await self._through_hooks(name, arguments, {})
            while check.passes_again and check.revision:
                check.passes_again, self._waiting = False, None
                proposal = check.revision.proposal(given := parse(arguments))
                self._note_names(given, proposal)  # A hook may refuse them before they reach the tool.
                result = await self._through_hooks(name, proposal, parse(check.revision.decided))
        except asyncio.CancelledError:
            if (active := self._active_run()) and active.suspended:  # A worker takes the call up, as after a crash.
                raise
            fate = "outcome unknown. It may have had its effect" if self._ran or self._resumed else "it was not started"
            with suppress(Exception):  # Repair answers a call that is left open.
                await self._settle(ToolResult(f"The call was cancelled: {fate}.", True, "cancelled", self._usage(None)))
            self._over = True
            if self._approval.may_be_pending and self._session:
                with suppress(ParError):  # If the lease is lost, the approval is its new holder's.
                    await self._ctx.sessions.flush(self._session)
                    await self._approval.withdraw()
            raise
        finally:
            self._over = True
        if self._log_failure:
            if self._by_model and not (self._ran or self._resumed):  # The log may yet be stored, `tool/call` included.
                with suppress(ParError):
                    self._finish(
                        ToolResult("The call could not be recorded, and was not started.", True, "not_started")
                    )
            raise self._log_failure
        result = self._final_result(result)
        if result.waiting_for:
            return result
        result = await self._settle(result)
        if active := self._active_run():
            active.progressed()
        if self._approval.may_be_pending:
            await self._approval.withdraw()
        return result

    async def _settle(self, result: ToolResult) -> ToolResult:
        """What a tool reports as spent is most often in the log already, and must not count twice."""
        try:
            if result.usage:
                await self._read_counted()
        except (ParError, asyncio.CancelledError):
            self._counted = result.usage
            raise
        finally:  # The tool has run, so its result is logged even under a cancel.
            result = self._finish(result)
        return result

    def _is_pending(self) -> bool:
        """Whether a model has made this call, and waits for its result."""
        return bool(self._session and any(call.id == self._id for call in self._session.surface.pending))

    def _active_run(self) -> ActiveRun | None:
        return self._ctx.runs.current() if self._ctx.runs else None

    def _final_result(self, result: ToolResult) -> ToolResult:
        """What the hooks returned. They cannot drop a wait, a refusal, the usage or the note on changed arguments."""
        usage = self._usage(result.usage)
        if self._waiting:
            result = self._waiting
        elif self._approval.refusal and not result.is_error:
            result = self._approval.refusal
        elif result.waiting_for and any(
            execution.began and not tool.spec.idempotent for tool, _, execution in self._attempts
        ):
            result = ToolResult(
                "The tool did run, and asked to wait, as only an idempotent one may.", True, "tool_failed"
            )
        elif self._late_note:
            result = replace(result, content=f"{self._late_note}\n{result.content}")
        return result if usage is result.usage else replace(result, usage=usage)

    def _usage(self, returned: Usage | None) -> Usage | None:
        """What every attempt spent, unless a hook has done a sum of its own."""
        spent = [
            execution.result.usage for _, _, execution in self._attempts if execution.result and execution.result.usage
        ]
        return sum(spent, Usage()) if spent and (returned is None or returned in spent) else returned

    async def _read_counted(self) -> None:
        """The providers service has logged what the tool spent through it, so reporting that adds nothing."""
        if session := self._session:
            # The call may have begun before a wait or a crash.
            asked = zip(reversed(session.surface.seqs), reversed(session.surface.messages), strict=True)
            first = next(seq for seq, message in asked if message.tool_calls) if self._is_pending() else self._first_seq
            for event in await session.snapshot_events(first):
                if event.type == "turn/usage" and event.data.get("call_id") == self._payer:
                    self._counted = Usage.from_counts(event.data["usage"]) + self._counted

    @property
    def _ran(self) -> bool:
        return any(execution.began for _, _, execution in self._attempts)

    @property
    def _fate(self) -> str:
        if self._ran:
            return "The tool did run."
        return "The tool may have run earlier." if self._resumed else "The tool was not started."

    async def _through_hooks(self, name: str, arguments: object, decided: dict[str, Any]) -> ToolResult:
        try:
            request = ToolRequest(self._id, name, parse(arguments), self._run, self._by_model, decided)
        except ParError as error:
            return failure(error)
        try:
            result = await self._ctx.hooks.wrap("wrap_tool_call", request, self._attempt, options=self._run.options)
            if not isinstance(result, ToolResult):
                raise ParError(f"A hook returned {type(result).__name__}, not a ToolResult.", code="hook_failed")
            result = as_result(result)
            for file in result.files:
                if isinstance(file, File):  # It may come from another session.
                    await file.read()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            code = error.code if isinstance(error, ParError) else "hook_failed"
            return ToolResult(f"{failure(error, 'A hook').content.rstrip('.')}. {self._fate}", True, code)
        return result

    async def _attempt(self, request: ToolRequest) -> ToolResult:
        """What the innermost `call_next` is. A wrapper may call it several times, even at once."""
        if self._waiting:
            return self._waiting
        try:
            tool = self._find(request.name, self._allowed)
            self._name = request.name
            arguments = parse(request.arguments)
            text, execution = self._prepare(tool, arguments)
        except Exception as error:
            return failure(error, "Checking the arguments")
        if self._resumed and not tool.spec.idempotent:  # The caller cannot know this, since a hook may rename a call.
            return ToolResult("The tool was started before a crash: outcome unknown.", True, "outcome_unknown")
        self._check_live()
        try:
            granted = await self._approval.review(tool, arguments)
        except Exception as error:
            self._log_failure = ParError.wrap(error, "Asking for approval")
            raise self._log_failure from self._log_failure.__cause__
        if isinstance(granted, ToolResult):
            result = granted
        elif revision := self._approval.revision:
            result = await self._run_changed(tool, revision.asked, granted)
        elif granted is arguments or to_json(granted) == text:
            result = await self._run_once(tool, arguments, text, execution)
        else:
            result = await self._run_changed(tool, arguments, granted)
        if result.waiting_for and (result is granted or tool.spec.idempotent):
            self._waiting = result
        return result

    def _prepare(self, tool: Tool, arguments: dict[str, Any]) -> tuple[bytes, ToolExecution]:
        text, loop, thread = to_json(arguments), asyncio.get_running_loop(), threading.get_ident()

        def on_progress(message: str, fraction: float | None) -> None:
            fraction = None if fraction is None or math.isnan(fraction) else min(max(float(fraction), 0.0), 1.0)
            event = ToolProgress(self._id, tool.spec.name, as_result(message).content, fraction)
            if threading.get_ident() == thread:
                self._show(event)
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._show, event)

        run = replace(self._run, call_id=self._payer)
        context: ToolContext[Any] = ToolContext(self._id, run, on_progress, tool.spec.name)
        return text, ToolExecution(tool.signature.bound(tool.schema.keywords(arguments, text), context))

    def _show(self, event: ToolProgress) -> None:
        if self._over:  # A thread may outlive its timeout.
            return
        self._run.emit(event)
        if self._ctx.events.wants(ToolProgressed):
            fields = {"name": event.name, "message": event.message, "fraction": event.fraction}
            self._ctx.events.publish(ToolProgressed.of(self._run, call_id=self._id, **fields))

    async def _run_changed(self, tool: Tool, asked: dict[str, Any], approved: dict[str, Any]) -> ToolResult:
        """Only a model is told of the change. Its note passes through the hooks, which may mask what was written."""
        note, self._late_note = f"[Approved with changed arguments: {to_json(approved).decode()}]", ""
        try:
            text, execution = self._prepare(tool, approved := parse(approved))
        except Exception as error:
            result = failure(error, "Checking the arguments")
        else:
            self._changed = approved != asked
            result = await self._run_once(tool, approved, text, execution)
        if approved == asked or result.waiting_for or not self._by_model:
            return result
        if tool.spec.output_schema and not result.is_error:  # Hooks parse it, so a note without values comes later.
            self._note_names(asked, approved)
            return result
        return replace(result, content=f"{note}\n{result.content}")

    def _note_names(self, asked: dict[str, Any], approved: dict[str, Any]) -> None:
        if self._by_model:
            self._late_note = f"[Approved with changed arguments: {', '.join(differing(asked, approved))}]"

    async def _run_once(
        self, tool: Tool, arguments: dict[str, Any], text: bytes, execution: ToolExecution
    ) -> ToolResult:
        for earlier, given, first in () if tool.spec.idempotent else self._attempts:
            if earlier is tool:
                refusal = ToolResult("The tool was started once already, and is not run again.", True, "already_run")
                return first.result if first.result and given == text else refusal
        self._attempts.append(attempt := (tool, text, execution))
        try:
            result = await self._admit(tool, arguments, execution)
            if result.code == "deferred":
                execution.began = False
                if self._session and not (self._ran or self._resumed or self._over):
                    self._session.append("tool/deferred", {"call_id": self._id})
            return result
        finally:
            if not execution.began:
                self._attempts.remove(attempt)

    async def _admit(self, tool: Tool, arguments: dict[str, Any], execution: ToolExecution) -> ToolResult:
        name, timeout = tool.spec.name, tool.timeout or self._timeout
        try:
            slot = await self._limiter.acquire(tool, max(timeout, self._timeout))
        except ParError as error:
            return failure(error)
        try:
            await self._record(name, {} if self._changed else arguments)  # The approval keeps a decider's arguments.
            self._run.emit(ToolStarted(self._id, name, arguments))
            if self._ctx.events.wants(ToolInvoked):
                self._ctx.events.publish(ToolInvoked.of(self._run, call_id=self._id, name=name))
        except BaseException:
            self._limiter.release(slot)
            raise
        return await execution.run(self._limiter, slot, timeout)

    async def _record(self, name: str, arguments: dict[str, Any]) -> None:
        """Returns only if the tool may run."""
        if self._session and not self._log_failure and not self._over:
            try:
                self._session.append(
                    "tool/call",
                    {"call_id": self._id, "name": name, "arguments": arguments}
                    | ({"changed": True, "approval": self._approval.id} if self._changed else {}),
                )
                await self._ctx.sessions.flush(self._session)
            except Exception as error:
                self._log_failure = ParError.wrap(error, "Logging a tool call")
        self._check_live()

    def _check_live(self) -> None:
        if self._log_failure:
            raise self._log_failure
        if self._over:
            raise ParError(
                "The call has its result already.", code="hook_failed", remedy="Await call_next in the hook."
            )

    def _finish(self, result: ToolResult) -> ToolResult:
        run, events, seconds = self._run, self._ctx.events, time.perf_counter() - self._since
        try:
            self._append(result, seconds)
        except ParError as error:
            if error.code not in ("event_too_large", "file_too_large"):
                raise
            files = f" and {len(result.files):,} file(s)" if result.files else ""
            size = f"The result, of {len(result.content):,} characters{files}, is too large to keep."
            result = ToolResult(f"{self._fate} {size} Ask for less at a time.", True, "result_too_large", result.usage)
            self._append(result, seconds)
        name = as_result(self._name).content
        run.emit(ToolFinished(self._id, name, result.content, result.is_error))
        if result.is_error:
            if events.wants(ToolFailed):
                events.publish(ToolFailed.of(run, call_id=self._id, name=name, code=result.code, seconds=seconds))
        elif events.wants(ToolCompleted):
            events.publish(ToolCompleted.of(run, call_id=self._id, name=name, seconds=seconds))
        return result

    def _append(self, result: ToolResult, seconds: float) -> None:
        if session := self._session:
            data: dict[str, Any] = {
                "call_id": self._id,
                "content": result.content,
                "is_error": result.is_error,
                "code": result.code,
                "ms": round(seconds * 1000),
            }
            if usage := result.usage and result.usage.beyond(self._counted):
                data["usage"] = usage.to_counts()
            if result.files:
                data["files"] = result.files
            asked = self._is_pending()
            if not asked:  # A resumed workflow step reads the value back.
                data |= {key: mark for key in ("is_json", "is_none", "decimals") if (mark := getattr(result, key))}
            session.append("tool/result", data, "append" if asked else None)
