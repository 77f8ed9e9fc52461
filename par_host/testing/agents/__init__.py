"""The contract of the `agents` service."""

from par_host.testing.agents.detached import DetachedTests
from par_host.testing.agents.recovery import RecoveryTests
from par_host.testing.agents.runs import RunTests
from par_host.testing.agents.turns import TurnTests

__all__ = ["AgentsContract"]


class AgentsContract(TurnTests, RunTests, RecoveryTests, DetachedTests):
    """Subclass it and supply `mount`, the `[services.agents]` table."""

    service = "agents"
