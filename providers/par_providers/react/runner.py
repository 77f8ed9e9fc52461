"""The state of a running turn: its agent, its limits, and all that makes it go on after an answer."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import asdict, replace
from itertools import takewhile
from typing import Any

from par_host import (
    Agent,
    AgentHandedOff,
    Approval,
    ClientCall,
    HandedOff,
    LogicalSession,
    ModelResponse,
    OutputValidated,
    ParError,
    RunContext,
    RunEvent,
    RunResult,
    Step,
    TextDelta,
    ToolCall,
    ToolSpec,
    Turn,
    TurnContinued,
)
from par_providers.react import code, guardrails, handoff, journal, record, templates
from par_providers.react.client_tools import ClientTools
from par_providers.react.guardrails import OutputGuard
from par_providers.react.names import tool_name
from par_providers.react.output import Output, OutputMismatch, output_of
from par_providers.react.partial_output import PartialOutputs
from par_providers.react.registry import AgentRegistry
from par_providers.react.request import Parts, TurnRequest, load_files, merged, step_settings

_GO_ON = "Your answer was cut off. Go on from exactly where it stopped, and repeat nothing."
_LAST_STEP = "You can call no more tools. Give your best final answer from what you have."


class TurnRunner:
    agent: Agent
    turn: Turn
    _output: Output | None

    def __init__(self, registry: AgentRegistry, call: TurnRequest, session: LogicalSession, run: RunContext) -> None:
        self._registry, self._ctx, self.call, self._session, self._run = registry, registry.ctx, call, session, run
        self._steps = self._continuations = self._corrections = 0
        self.is_last_step = False
        self.withheld_tools: list[ToolSpec] = []
        """The tools of the latest step, if it may call none."""
        self.clock = templates.Clock(session)
        self.client = ClientTools(session)

    async def prepare(self, agent: Agent, parts: Parts) -> Turn:
        """Make this the turn's agent, and let the hooks see any input before it is logged."""
        ctx, call = self._ctx, self.call
        options = merged(agent.options, call.options)
        ctx.check_options(options)
        for function in code.functions_of(agent):  # One that is missing must not cost a model call or a tool's effect.
            if isinstance(function, str):
                code.resolved(function, ctx.root)
        run = replace(self._run, agent=agent.name, options=options)
        await load_files(ctx, parts, self._session.id, run.scope)
        tools: list[ToolSpec] = []
        if not call.generate:
            tools = self.client.offer(self._registry, agent, call, handoff.tools_of(agent, self._registry))
        if isinstance(agent.instructions, str):
            instructions = self.clock.fill(agent, call.variables, tools)
        else:
            instructions, self.clock = await code.instructions(agent, run, ctx.root), templates.Clock(self._session)
        self._output = output_of(agent.output_type if call.output_type is None else call.output_type, ctx.root)
        self.agent, self.turn = agent, Turn(run, parts, instructions, tools, variables=dict(call.variables))
        self.turn.check_input = guardrails.input_check(agent, run, ctx.root)
        self.turn.tool_patterns = () if call.generate else self._registry.patterns(agent)
        if parts and (note := self.clock.take_note()):
            self.turn.context.append(("agents", note))
        await ctx.hooks.call("prepare_turn", self.turn, options=options)
        self.client.check_distinct(self.turn.tools)
        if parts and agent.input_guardrails:
            self.turn.input = await self.turn.checked(self.turn.input)
        return self.turn

    def answer_emit(self, is_live: bool) -> Callable[[RunEvent], None]:
        """Where the deltas of one response go."""
        emit = self.turn.run.emit
        return PartialOutputs(self._output, emit).emit if self._output and is_live else emit

    async def output_guard(self, is_live: bool) -> OutputGuard | None:
        if not self.agent.output_guardrails:
            return None
        session, before = self._session, ""
        if session.turn and session.surface.messages[-1].source == record.CONTINUATION:
            before = (await record.read(session.snapshot_events, session.turn.start, session.seq)).text
        emit = self.answer_emit(True) if is_live else None
        return OutputGuard(self.agent, self.turn.run, self._ctx.root, emit, before)

    async def answer_from_tool(self) -> dict[str, Any] | None:
        """If the latest results hold one that ends the turn, log it as the answer."""
        if not self.agent.stop_at_tools or self._session.surface.pending:
            return None
        messages = self._session.surface.messages
        results = {each.call_id: each for each in takewhile(lambda each: each.role == "tool", reversed(messages))}
        for call in messages[-len(results) - 1].tool_calls if results else ():
            if call.name in self.agent.stop_at_tools and not results[call.id].is_error:
                text = results[call.id].text
                text = await guard.checked(text) if (guard := await self.output_guard(False)) else text
                self.turn.run.emit(TextDelta(text))
                data = {"content": text, "finish": "stop", "from_tool": call.name}
                return self._session.append("assistant/message", data, "append").data
        return None

    async def next_step(self) -> Step:
        session = self._session
        session.repair()  # Each call that was not run gets a result that says so.
        if self.call.messages:
            await self._take_input(follow_up=False)
        agent, turn = self.agent, self.turn
        if self._steps >= agent.max_iterations:
            if agent.on_iteration_limit == "fail":
                raise ParError(
                    f"The agent {agent.name!r} had not finished after {agent.max_iterations} model calls.",
                    category="internal",
                    code="iteration_limit",
                    remedy="Raise its max_iterations, or resume the session.",
                )
            if not self.is_last_step:
                journal.note(session, "agents", _LAST_STEP)
            self.is_last_step = True
        self._steps += 1
        assert session.turn
        if note := self.clock.take_note():
            journal.note(session, "agents", note)
        model, settings = self.call.model or agent.model, step_settings(agent, self.call.settings, session)
        step = Step(turn.run, session, session.turn.steps + 1, model, turn.instructions, list(turn.tools), settings)
        # A continuation is only the rest of a document, which would fit no schema.
        if self._output and session.surface.messages[-1].text != _GO_ON:
            step.output_schema = self._output.asked
        await self._ctx.hooks.call("prepare_step", step, options=turn.run.options)
        self.client.check_distinct(step.tools)
        self.withheld_tools = []
        if self.is_last_step or step.settings.get("tool_choice") == "none":
            self.withheld_tools, step.tools = step.tools, []
            if "tool_choice" in step.settings or "tools" in step.settings:
                step.settings["tool_choice"] = "none"
        return step

    def check_call_count(self, response: ModelResponse) -> None:
        """Of a runaway response only the cost is logged, so that its calls burden no later request."""
        if (count := len(response.message.tool_calls)) > (limit := self._registry.config.max_tool_calls):
            if response.usage:
                self._session.append("turn/usage", {"usage": response.usage.to_counts(), "model": response.model})
            raise ParError(
                f"The model made {count:,} tool calls in one response, and the limit is {limit:,}. None was run.",
                category="external_failure",
                code="too_many_tool_calls",
                remedy="Resume the session to ask again, or raise services.agents.max_tool_calls.",
            )

    def runnable(self, calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
        """The calls that run as tools. There are none if no step is left in which the model could see the results."""
        if self._out_of_steps():
            return ()
        targets = handoff.targets_of(self.agent) if self.agent.handoffs else ()
        return [call for call in calls if not targets or tool_name(call.name) not in targets]

    async def after_tools(self, offered: Sequence[ToolSpec]) -> None:
        if self.agent.handoffs and (target := handoff.carry_out(self._session, self.agent, offered, self._registry)):
            self.turn.run.emit(HandedOff(self.agent.name, target))
            self._ctx.events.publish(AgentHandedOff.of(self.turn.run, to=target))
            await self.prepare(self._registry.agent(target), [])

    async def keep_input(self) -> None:
        """Log all input that is queued, for whoever continues the turn."""
        while self.call.messages:
            await self._take_input(follow_up=True)

    async def wait_for(self, approvals: Sequence[Approval], asked: Sequence[ClientCall]) -> RunResult[Any]:
        await self.keep_input()
        data: dict[str, Any] = {"approvals": [approval.id for approval in approvals]}
        self._session.append(
            "turn/wait", data | ({"client_calls": [*map(asdict, asked)]} if asked else {}), status="waiting"
        )
        return self._result("", "waiting", approvals=tuple(approvals), client_calls=tuple(asked))

    async def conclude(self, answer: dict[str, Any]) -> RunResult[Any] | None:
        """End the turn with this answer, or give None once there is something more for the model."""
        session, call, finish = self._session, self.call, answer.get("finish")
        if finish == journal.STOPPED or (finish == "length" and "tool_calls" not in answer and self._may_continue()):
            self._continuations += finish == "length"
            journal.note(session, record.CONTINUATION, _GO_ON)
            self._ctx.events.publish(TurnContinued.of(self.turn.run))
            return None
        session.repair()  # Calls that were cut short must not be left open for a resume.
        text, citations, self._continuations = answer["content"], record.citations_of(answer), 0
        if call.generate or self.agent.max_continuations or self._run.resumed:  # The answer may be in pieces.
            assert session.turn
            whole = await record.read(session.snapshot_events, session.turn.start, session.seq)
            text, citations = whole.text, whole.citations
        if call.messages and await self._take_input(follow_up=True):
            return None
        written = text
        try:
            output = self._output.parse(text) if self._output else None
            if self.agent.output_validator:
                text, output = await code.validated(
                    self.agent, self.turn.run, self._ctx.root, text, output, self._output
                )
        except OutputMismatch as mismatch:
            # An answer from before a resume uses up no retry, or the resume would fail without asking the model.
            self._corrections += bool(self._steps)
            if self._corrections > self.agent.output_retries or self._out_of_steps():
                raise mismatch.final(text) from None
            journal.note(session, "agents", mismatch.correction)
            return None
        if call.messages and await self._take_input(follow_up=True):  # They came while the validator ran.
            return None
        if self._output:
            self._ctx.events.publish(OutputValidated.of(self.turn.run, attempts=self._corrections + 1))
        finish = finish if finish in journal.CUT_SHORT else "iteration_limit" if self.is_last_step else "stop"
        more: dict[str, Any] = {} if finish == "stop" else {"finish": finish}
        # Search has dropped an answer on which the turn failed, so one that a resume accepts is logged again.
        is_late = not self._steps and "from_tool" not in answer and (self._output or self.agent.output_validator)
        more |= {"text": text} if text != written or is_late else {}
        journal.end_turn(session, "completed", **more)
        return self._result(text, "completed", finish=finish, output=output, citations=citations)

    def _out_of_steps(self) -> bool:
        return self._steps >= self.agent.max_iterations and self.agent.on_iteration_limit == "fail"

    def _may_continue(self) -> bool:
        allowed = self.call.generate or self._continuations < self.agent.max_continuations
        return allowed and self._steps < self.agent.max_iterations

    async def _take_input(self, *, follow_up: bool) -> bool:
        """Log all steering, or if there is none, one follow-up. False if all was refused."""
        is_taken = False
        while message := self.call.earliest("steer") or (self.call.earliest("follow_up") if follow_up else None):
            before = self.turn, copy(self.clock)
            try:
                turn = await self.prepare(self.agent, [*message.input])
            except ParError as error:
                if not message.request:  # Its sender watches for no verdict, and is told by the turn's failure.
                    raise
                self.turn, self.clock = before
                journal.note_refusal(self._session, message.request["request_id"], error)
            else:
                request = journal.as_stored(message.request, [*turn.input] != [*message.input])
                journal.note_input(self._session, turn, request or {"request_id": message.id})
                self.call.untaken.pop(message.id, None)
                self._steps, self._continuations, self._corrections, self.is_last_step = 0, 0, 0, False
                is_taken, follow_up = True, False
            self.call.messages.remove(message)  # Until now, the turn's end would have to report it.
        return is_taken

    def _result(self, text: str, status: Any, **more: Any) -> RunResult[Any]:
        self.call.end()
        assert self._session.turn
        return RunResult(text, status, self._session.id, self._session.turn.usage, agent=self.agent.name, **more)
