"""`workflows`: trees of steps, run durably."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from par_host.errors import ParError
from par_host.services.runs import RunContext
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.session_log import SessionHeader
from par_host.services.workflow_definition import Workflow

if TYPE_CHECKING:
    from par_host.services.workflow_values import (
        StepState,
        WorkflowRun,
    )

WorkflowStatus: TypeAlias = Literal["running", "waiting", "completed", "failed", "cancelled"]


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
    ) -> "WorkflowRun":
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
    ) -> "WorkflowRun":
        """As `run`, but return once the run is durable."""

    async def resume(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> "WorkflowRun":
        """Continue as `run` does. One that has ended gives its outcome again."""

    async def resolve(
        self, run_id: str, step: str, action: Literal["retry", "skip", "fail"], *, scope: AnyScope = DEFAULT_SCOPE
    ) -> None:
        """Say what becomes of a tool step that was cut off. It runs nothing: `resume` or a worker does.

        `step` is its path, or its id if no other unresolved step has that. Raises `nothing_to_resolve`.
        """

    async def cancel(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        """End a run and its running steps, from any process. False if it had ended."""

    async def status(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> "WorkflowRun":
        """It takes no lease, nor do `steps` and `runs`."""

    async def steps(self, run_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence["StepState"]:
        """Those that have begun, each after the one that encloses it."""

    async def runs(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: WorkflowStatus | None = None, limit: int = 50
    ) -> Sequence["WorkflowRun"]:
        """The newest first."""
