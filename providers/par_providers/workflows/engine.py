"""What tells the engines apart: where an agent, tool or approval step is performed."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pydantic import BaseModel, Field

from par_host import SessionHeader
from par_providers.workflows.step_log import StepLog


class Config(BaseModel):
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that running steps get to end at shutdown.")
    poll_interval: float = Field(default=0.5, gt=0, description="Seconds between looks at what other processes did.")
    worker_concurrency: int = Field(default=16, ge=1, description="How many runs a worker continues at once.")


class Engine(Protocol):
    async def perform(
        self, id: str, run: SessionHeader, start: Mapping[str, Any], began: Callable[[], None]
    ) -> StepLog:
        """Give the durable log of the step `id` once it has ended or waits. Call `began` unless it had ended before.

        A new step's session begins with `start`.
        """

    async def stop(self, id: str) -> None:
        """Have whoever performs the step let go of its session."""
