"""`tasks`: work that is stored now and run later, by priority, time and dependencies."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.tools import ToolContext

if TYPE_CHECKING:
    from par_host.services.task_values import Task, TaskRecord

TaskStatus: TypeAlias = Literal[
    "pending", "scheduled", "running", "waiting_input", "suspended", "completed", "failed", "cancelled"
]


class TaskService(Protocol):
    """Each method that takes an id raises `task_not_found`, also for another scope's."""

    async def submit(
        self,
        task: "Task",
        *,
        id: str | None = None,
        scope: AnyScope = DEFAULT_SCOPE,
        run_here: bool = True,
        report_to: ToolContext[Any] | None = None,
    ) -> "TaskRecord":
        """Return once it is durable. Any worker may run it, and with `run_here` so may this host while it lives.

        A repeated `id` gives that task; with another `task` it is a `request_conflict`. An unknown agent, tool or
        workflow is refused, as is an `invalid_dependency`.

        With `report_to`, the task has that call's scope and an id that a repeat of the call finds, and its end begins
        one turn of the call's conversation. Raises `no_conversation`.
        """

    async def status(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> "TaskRecord":
        """It takes no lease, nor do `wait` and `list`."""

    async def wait(
        self, id: str, *, until: Collection[TaskStatus] = (), scope: AnyScope = DEFAULT_SCOPE
    ) -> "TaskRecord":
        """Return once it has ended, however it did, or is seen in one of the statuses `until`."""

    async def cancel(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> bool:
        """End a task and its work, from any process. False if it had ended."""

    async def list(
        self, *, scope: AnyScope = DEFAULT_SCOPE, status: TaskStatus | None = None, limit: int = 50
    ) -> Sequence["TaskRecord"]:
        """The newest first."""
