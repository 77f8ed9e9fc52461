"""`metrics`: what this host has done since it started, and whether it is well. Not mounted by default."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class Sample(NamedTuple):
    """One line of the Prometheus text. A histogram is its `_bucket`, `_sum` and `_count` samples."""

    name: str
    labels: Mapping[str, str]
    value: float


class Health(NamedTuple):
    live: bool
    """The host takes work: it has not begun to shut down."""
    storage: str
    """`ok`, `timeout`, `absent`, or the code of the error that it gave."""
    last_model_call: int | None
    """When the last attempt ended, in milliseconds since 1970."""
    last_model_outcome: str | None
    """`ok`, or the code of its error."""


class MetricsService(Protocol):
    """Figures come from events, and so may be a moment behind. No label names a tenant, a session or a run."""

    def snapshot(self) -> Sequence[Sample]:
        """A copy of every series. Their number is bounded, whatever names the models and tools go by."""

    def prometheus(self) -> str:
        """The snapshot in Prometheus's text format, version 0.0.4."""

    async def health(self) -> Health:
        """Asks storage, for a bounded time, and calls no model. A failure is in the answer, and is not raised."""
