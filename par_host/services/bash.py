"""The `bash` tool's commands, policies and events."""

from collections.abc import Awaitable, Mapping
from dataclasses import field
from pathlib import Path
from typing import ClassVar, Protocol

from par_host.services.events import Event
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class BashCommand:
    """One program and its arguments. No shell reads them."""

    argv: tuple[str, ...]
    cwd: Path
    timeout: float
    env: Mapping[str, str] = field(repr=False)
    """All of its environment."""


class BashPolicy(Protocol):
    def __call__(self, command: BashCommand, /) -> BashCommand | Awaitable[BashCommand]:
        """Return the command to allow it, or another to run in its place. Raise a `ParError` to reject it.

        It runs on the event loop, and may be asked about one call several times.
        """


class BashInvoked(Event):
    """A command is about to start, as the policies left it."""

    type: ClassVar[str] = "bash/invoked"
    call_id: str
    argv: tuple[str, ...]
    cwd: str
    timeout: float
    risk: str
    """`low`, `medium`, `high` or `critical`."""


class BashCompleted(Event):
    type: ClassVar[str] = "bash/completed"
    call_id: str
    outcome: str
    """`exited`, `signalled`, `timeout`, `cancelled` or `failed`."""
    exit_code: int | None = None
    signal: int | None = None
    seconds: float
    truncated: bool = False
