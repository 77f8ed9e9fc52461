"""The contract of the `agents` service."""

from par_host.testing.agents.recovery import RecoveryTests
from par_host.testing.agents.runs import RunTests
from par_host.testing.agents.turns import TurnTests

__all__ = ["AgentsContract"]


class AgentsContract(TurnTests, RunTests, RecoveryTests):
    """Subclass it and supply `mount`, the `[services.agents]` table."""

    service = "agents"
