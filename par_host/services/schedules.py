"""`schedules`: agents and workflows that run by the clock. `[plugins.schedules]` provides it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from par_host.services.definition import Definition, data_of, only_kind
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.server import Caller
from par_host.services.tasks import TaskStatus
from par_host.services.values import value_type


class Schedule(Definition):
    """The same as a `[plugins.schedules.jobs.<name>]` table."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cron: str = Field(max_length=400, description="Minute, hour, day, month and weekday; or six, with seconds first.")
    timezone: str = Field(default="UTC", max_length=64, description='Such as "Europe/Berlin".')
    agent: str | None = Field(default=None, description="Ask this agent, in a new conversation each time.")
    input: str = Field(default="", description="What the agent is asked.")
    workflow: str | None = Field(default=None, description="Run this workflow.")
    inputs: dict[str, JsonValue] = Field(default_factory=dict, description="The workflow's inputs.")
    timeout: float | None = Field(default=None, gt=0, le=1e9, description="Seconds for one run, as on a task.")

    _as_data = field_validator("inputs", mode="wrap")(data_of)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        only_kind(
            "schedule", self.model_dump(exclude_defaults=True).keys(), {"agent": ["input"], "workflow": ["inputs"]}
        )
        if self.agent is not None and not self.input.strip():
            raise ValueError("A schedule with `agent` needs `input`")
        return self


@value_type(frozen=True, slots=True)
class ScheduledRun:
    tick: int
    """When it was due."""
    task_id: str
    status: TaskStatus
    output: Any = None
    error: Mapping[str, Any] | None = None
    approvals: Sequence[str] = ()
    """The ids of those that it waits for."""


@value_type(frozen=True, slots=True)
class ScheduleRecord:
    name: str
    scope: str
    schedule: Schedule
    composed: bool
    """Whether it comes from a composition."""
    next_run: int | None
    """None for one that has left this host's composition, or was cancelled."""
    last_run: ScheduledRun | None = None
    """None before the first, and once retention has deleted its task."""
    skipped: int = 0
    """The ticks that came while that run had not ended."""


class ScheduleService(Protocol):
    """With a `caller` of the server, a method does and shows only what that caller may."""

    async def set(
        self, name: str, schedule: Schedule, *, scope: str = DEFAULT_SCOPE, caller: Caller | None = None
    ) -> ScheduleRecord:
        """Add or replace a job, and return once it is durable. Raises `invalid_schedule` and `schedule_locked`."""

    async def remove(self, name: str, *, scope: str = DEFAULT_SCOPE, caller: Caller | None = None) -> bool:
        """Delete a job and cancel its run. False if there is none. Raises `schedule_locked`."""

    async def list(self, *, scope: AnyScope = DEFAULT_SCOPE, caller: Caller | None = None) -> Sequence[ScheduleRecord]:
        """By scope and name."""
