"""`workflows`: trees of steps, run durably."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from par_host.errors import ParError
from par_host.services.approvals import Approval
from par_host.services.events import Event
from par_host.services.runs import RunContext
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_log import SessionHeader
from par_host.services.workflow_definition import Workflow

WorkflowStatus: TypeAlias = Literal["running", "waiting", "completed", "failed", "cancelled"]


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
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


class WorkflowService(Protocol):
    """A run belongs to the host, not to its caller: only `cancel` ends it. Each raises `run_not_found` if need be."""

    def register(self, workflow: Workflow) -> Callable[[], None]:
        """Returns the undo. Raises `duplicate_workflow` and `invalid_workflow`."""

    def register_deps(self, workflow: str, factory: Callable[[RunContext], Any]) -> Callable[[], None]:
        """How to make `deps`, sync or async, for each agent and tool step in the runs of this workflow."""

    def get(self, name: str) -> Workflow:
        """Raises `unknown_workflow`."""

    def list(self) -> Sequence[Workflow]: ...

    async def check(self, workflow: str | Workflow) -> Sequence[ParError]:
        """All that is bound to fail in a run of it, each with the path to its step."""

    async def run(
        self,
        workflow: str | Workflow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
        parent: SessionHeader | None = None,
    ) -> WorkflowRun:
        """Run it until it has completed or waits. A failure is raised, with `run_id` and `step` in its details.

        A repeated `run_id` joins, continues or reports that run; with other inputs it is a `request_conflict`.
        A run with a `parent` is that session's to continue: where the run would fall due, the parent does.
        """

    async def start(
        self,
        workflow: str | Workflow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
    ) -> WorkflowRun:
        """As `run`, but return once the run is durable."""

    async def resume(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        """Continue as `run` does. One that has ended gives its outcome again."""

    async def resolve(
        self, run_id: str, step: str, action: Literal["retry", "skip", "fail"], *, scope: AnyScope = DEFAULT_SCOPE
    ) -> None:
        """Say what becomes of a tool step that was cut off. It runs nothing: `resume` or a worker does.

        `step` is its path, or its id if no other unresolved step has that. Raises `nothing_to_resolve`.
        """

    async def cancel(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        """End a run and its running steps, from any process. False if it had ended."""

    async def status(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> WorkflowRun:
        """It takes no lease, nor do `steps` and `runs`."""

    async def steps(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[StepState]:
        """Those that have begun, each after the one that encloses it."""

    async def runs(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: WorkflowStatus | None = None, limit: int = 50
    ) -> Sequence[WorkflowRun]:
        """The newest first."""
