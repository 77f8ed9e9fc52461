"""What a task is, and the records and events of `tasks`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Final, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from par_host.services.definition import Definition, data_of, only_kind
from par_host.services.events import Event
from par_host.services.tasks import TaskStatus
from par_host.services.values import value_type

TASK_TRANSITIONS: Final[Mapping[TaskStatus, tuple[TaskStatus, ...]]] = MappingProxyType(
    {
        "pending": ("scheduled", "cancelled"),
        "scheduled": ("running", "cancelled"),
        "running": ("waiting_input", "suspended", "completed", "failed", "cancelled"),
        "waiting_input": ("running", "completed", "failed", "cancelled"),
        "suspended": ("scheduled", "running", "completed", "failed", "cancelled"),
        "completed": (),
        "failed": (),
        "cancelled": (),
    }
)
"""By status, those that may follow it. A task has ended in one that has none."""

_KEYS: Final = {
    "agent": ("prompt", "retries", "retry_delay"),
    "tool": ("args", "retries", "retry_delay"),
    "approval": ("roles", "confirmation"),
    "workflow": ("inputs",),
}
"""By the key that makes a task's kind: the others that not every kind takes."""


class Task(Definition):
    """What to do and when. It has one of `agent`, `tool`, `approval` and `workflow`. No text of it is a template."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    agent: str | None = Field(default=None, description="Ask this agent.")
    tool: str | None = Field(default=None, description="Call this tool.")
    approval: str | None = Field(default=None, description="Ask a person this.")
    workflow: str | None = Field(default=None, description="Run this workflow.")

    prompt: str = Field(default="", description="What the agent is asked.")
    args: dict[str, JsonValue] = Field(default_factory=dict, description="The tool's arguments.")
    roles: tuple[str, ...] = Field(default=(), description="The decider needs one of these.")
    confirmation: bool = Field(default=False, description="True lets the server's user decide it.")
    inputs: dict[str, JsonValue] = Field(default_factory=dict, description="The workflow's inputs.")

    priority: int = Field(default=5, ge=0, le=9, description="Of the tasks that are due, the highest runs first.")
    delay: float | None = Field(default=None, ge=0, le=1e9, description="Seconds from the submit to its start.")
    start_at: int | None = Field(default=None, ge=0, le=10**14, description="Its start, in milliseconds since 1970.")
    timeout: float | None = Field(default=None, gt=0, le=1e9, description="Seconds for a try, a decision or a run.")
    retries: int = Field(default=0, ge=0, le=100, description="How often a failed agent or tool is tried again.")
    retry_delay: float = Field(default=1, ge=0, le=60, description="Seconds before a retry, doubling up to 60.")
    depends_on: tuple[str, ...] = Field(default=(), max_length=1000, description="The ids of earlier tasks.")
    dependency_mode: Literal["all_success", "any_success", "all_complete"] = Field(
        default="all_success", description="What must become of those."
    )

    _as_data = field_validator("args", "inputs", mode="wrap")(data_of)

    @property
    def kind(self) -> str:
        return next(kind for kind in _KEYS if getattr(self, kind) is not None)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        advice = "; give retries to the workflow's steps" if self.workflow and "retries" in given else ""
        only_kind("task", given, _KEYS, advice)
        if self.agent is not None and not self.prompt.strip():
            raise ValueError("A task with `agent` needs `prompt`")
        if self.delay is not None and self.start_at is not None:
            raise ValueError("A task takes `delay` or `start_at`, not both")
        return self


@value_type(frozen=True, slots=True)
class TaskRecord:
    """A task that was submitted, and where it stands."""

    id: str
    """Also the id of its session."""
    task: Task
    status: TaskStatus
    scope: str
    created_at: int
    started_at: int | None = None
    ended_at: int | None = None
    run_id: str | None = None
    """The workflow run that does its work, once it has started."""
    output: Any = None
    error: Mapping[str, Any] | None = None
    """`category`, `code` and `message`, if it failed or its dependencies did."""
    approvals: Sequence[str] = ()
    """The ids of those that it waits for."""
    unresolved: Sequence[str] = ()
    """The steps of its run that were cut off, and wait for `workflows.resolve`."""


class TaskChanged(Event):
    """A transition is durable. `session_id` is the task's id."""

    type: ClassVar[str] = "task/changed"
    previous: TaskStatus | None
    """None for a task that was just submitted."""
    status: TaskStatus
