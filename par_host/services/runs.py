"""What every hook knows of a run, and what a run shows while it goes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, Literal, TypeAlias

from par_host.services.scopes import DEFAULT_SCOPE
from par_host.services.session_log import LogicalSession, SessionHeader
from par_host.services.values import value_type


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


@value_type(slots=True)
class TextDelta:
    text: str
    type: Literal["text_delta"] = "text_delta"


@value_type(slots=True)
class ReasoningDelta:
    text: str
    type: Literal["reasoning_delta"] = "reasoning_delta"


@value_type(slots=True)
class ToolCallDelta:
    """A piece of a call's arguments, as the model writes them."""

    call_id: str
    name: str
    text: str
    type: Literal["tool_call_delta"] = "tool_call_delta"


@value_type(slots=True)
class PartialOutput:
    """The typed output so far, as JSON values that nothing has validated yet."""

    value: Any
    type: Literal["partial_output"] = "partial_output"


@value_type(slots=True)
class HandedOff:
    agent: str
    to: str
    type: Literal["handoff"] = "handoff"


@value_type(slots=True)
class AttemptReset:
    """The model call starts again: withdraw the deltas since the last `step_started`."""

    type: Literal["attempt_reset"] = "attempt_reset"


@value_type(slots=True)
class StepStarted:
    """A model call begins. Steps count from 1 in each turn."""

    step: int
    type: Literal["step_started"] = "step_started"


@value_type(slots=True)
class ToolStarted:
    call_id: str
    name: str
    arguments: Mapping[str, Any]
    type: Literal["tool_started"] = "tool_started"


@value_type(slots=True)
class ToolFinished:
    """Also for a call that was refused, and so never started."""

    call_id: str
    name: str
    content: str
    is_error: bool
    type: Literal["tool_finished"] = "tool_finished"


@value_type(slots=True)
class ToolProgress:
    call_id: str
    name: str
    message: str
    fraction: float | None = None
    type: Literal["tool_progress"] = "tool_progress"


@value_type(slots=True)
class ChildEvent:
    """An event of a sub-agent, kept apart so that its text is not taken for the answer."""

    agent: str
    session_id: str
    event: "RunEvent"
    type: Literal["child_event"] = "child_event"
    call_id: str = ""
    """The parent's call that it serves."""


RunEvent: TypeAlias = (
    TextDelta
    | ReasoningDelta
    | ToolCallDelta
    | PartialOutput
    | HandedOff
    | AttemptReset
    | StepStarted
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | ChildEvent
)
"""An open set: pass over a `type` that you do not know."""


def ignore(event: RunEvent) -> None:
    """The `emit` of a run that nobody watches."""


@value_type(slots=True)
class RunContext:
    """One run, as hooks and services see it. A model or tool call outside any turn has no session and no agent."""

    session: LogicalSession | None = None
    agent: str | None = None
    scope: str = DEFAULT_SCOPE
    options: Mapping[str, Any] = field(default_factory=dict)
    """By mount: the agent's options under the call's. A plugin reads its own with `ctx.options`."""
    deps: Any = field(default=None, repr=False)
    emit: Callable[[RunEvent], None] = field(default=ignore, repr=False)
    id: str = field(default_factory=lambda: new_id("run"))
    parent: "RunContext | None" = field(default=None, repr=False)
    """The run whose tool call this sub-agent serves."""
    resumed: bool = False
    """Whether it continues a turn that an earlier run began."""
    call_id: str | None = field(default=None, compare=False)
    """In the copy that a tool gets: the call to which its spending on models belongs."""

    @property
    def session_id(self) -> str | None:
        return self.session.id if self.session else None


@value_type(slots=True)
class Work:
    """A stretch of work on this host, as `observe_work` sees it. What is resumed is another stretch."""

    kind: str
    """`turn`, `workflow` or `workflow_step`. An open set."""
    name: str
    """Of a turn's agent, else of the workflow."""
    header: SessionHeader
    """Of its session. A workflow's id is the run's, and so is a step's `parent`."""
    path: str = ""
    """A step's."""
    status: str = "running"
    """How it was left, as in `TurnEnded`, `WorkflowRun` or `StepState`. It stays `running` if it raises."""
    code: str | None = None
    """Of the error, if its status is `failed`."""
