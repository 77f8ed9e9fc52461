"""The contract of the `runs` service, as a plugin with a handler of its own meets it."""

from par_host.testing.runs.recovery import RecoveryTests
from par_host.testing.runs.removal import RemovalTests
from par_host.testing.runs.requests import RequestTests
from par_host.testing.runs.signalled import SignalTests
from par_host.testing.runs.workers import WorkerTests

__all__ = ["RunsContract"]


class RunsContract(RemovalTests, RequestTests, WorkerTests, RecoveryTests, SignalTests):
    """Subclass it and supply `mount`, the `[services.runs]` table."""

    service = "runs"
