"""The records and events of `workflows`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from par_host.services.approvals import Approval
from par_host.services.events import Event
from par_host.services.values import value_type
from par_host.services.workflows import WorkflowStatus


@value_type(frozen=True, slots=True)
class WorkflowRun:
    run_id: str
    """Also the id of its session."""
    workflow: str
    status: WorkflowStatus
    scope: str
    created_at: int
    output: Any = None
    error: Mapping[str, Any] | None = None
    """Of a failed run: `step`, `category`, `code` and `message`."""
    approvals: Sequence[Approval] = ()
    """Those that a waiting run waits for."""
    unresolved: Sequence[str] = ()
    """The paths of the tool steps that were cut off, and wait for `resolve`."""
    deadline: int | None = None
    """When a waiting run must be resumed even if nobody acts, because an approval or a timeout expires."""


@value_type(frozen=True, slots=True)
class StepState:
    path: str
    """Ids or positions joined by dots, with an item or a round in brackets: `review[2].draft`."""
    kind: str
    depth: int
    """How many steps enclose it."""
    status: Literal["running", "waiting", "unresolved", "completed", "failed", "cancelled"]
    name: str = ""
    """Of its agent, tool or workflow."""
    output: Any = None
    error: Mapping[str, Any] | None = None
    session_id: str | None = None
    """An agent step's conversation."""
    started_at: int | None = None
    ended_at: int | None = None


class WorkflowStarted(Event):
    """A host begins a run, or takes up an unfinished one. Of the workflow events, `run_id` is the run's."""

    type: ClassVar[str] = "workflow/started"
    workflow: str


class WorkflowStepStarted(Event):
    """An agent, tool or approval step begins, or is taken up."""

    type: ClassVar[str] = "workflow/step_started"
    workflow: str
    path: str
    kind: str
    name: str


class WorkflowStepEnded(Event):
    type: ClassVar[str] = "workflow/step_ended"
    workflow: str
    path: str
    status: str
    """As in `StepState`."""
    seconds: float


class WorkflowEnded(Event):
    type: ClassVar[str] = "workflow/ended"
    workflow: str
    status: str
    """As in `WorkflowRun`. `running` means that this host left it to another."""
    seconds: float
