"""The contract of the `workflows` service."""

from par_host.testing.workflows.definitions import DefinitionTests
from par_host.testing.workflows.failures import FailureTests
from par_host.testing.workflows.handovers import HandoverTests
from par_host.testing.workflows.kinds import KindTests
from par_host.testing.workflows.removal import RemovalTests
from par_host.testing.workflows.runs import RunTests
from par_host.testing.workflows.waits import WaitTests

__all__ = ["WorkflowsContract"]


class WorkflowsContract(RemovalTests, KindTests, FailureTests, WaitTests, RunTests, HandoverTests, DefinitionTests):
    """Subclass it and supply `mount`, the `[services.workflows]` table."""
