"""The contract of the `agents` service."""

from par_host.testing.agents.calls import CallTests
from par_host.testing.agents.chat import ChatTests
from par_host.testing.agents.definitions import DefinitionTests
from par_host.testing.agents.detached import DetachedTests
from par_host.testing.agents.handovers import HandoverTests
from par_host.testing.agents.outputs import OutputTests
from par_host.testing.agents.recovery import RecoveryTests
from par_host.testing.agents.runs import RunTests
from par_host.testing.agents.steering import SteeringTests
from par_host.testing.agents.stopping import StoppingTests
from par_host.testing.agents.turns import TurnTests

__all__ = ["AgentsContract"]


class AgentsContract(
    TurnTests, RunTests, RecoveryTests, DetachedTests, HandoverTests, StoppingTests, ChatTests, DefinitionTests,
    OutputTests, CallTests, SteeringTests,
):  # fmt: skip
    """Subclass it and supply `mount`, the `[services.agents]` table."""

    service = "agents"
