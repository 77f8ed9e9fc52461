"""One module per service: its Protocol and value types, and no implementation.

Every start imports every Protocol. So value types that no turn uses stand apart, in the modules named `*_values`.
"""

from par_host.services.agents import AgentService
from par_host.services.approvals import ApprovalService
from par_host.services.conversations import ConversationService
from par_host.services.events import EventService
from par_host.services.memory import MemoryService
from par_host.services.providers import ProviderService
from par_host.services.run_service import RunService
from par_host.services.session_query import SessionQueryService
from par_host.services.session_storage import SessionStorage
from par_host.services.sessions import SessionService
from par_host.services.signals import SignalService
from par_host.services.state import StateService
from par_host.services.tasks import TaskService
from par_host.services.tools import ToolService
from par_host.services.workflows import WorkflowService

PROTOCOLS: dict[str, type] = {
    "events": EventService,
    "session_storage": SessionStorage,
    "signals": SignalService,
    "sessions": SessionService,
    "session_query": SessionQueryService,
    "runs": RunService,
    "state": StateService,
    "approvals": ApprovalService,
    "providers": ProviderService,
    "memory": MemoryService,
    "tools": ToolService,
    "agents": AgentService,
    "conversations": ConversationService,
    "workflows": WorkflowService,
    "tasks": TaskService,
}

RESTRICTED = {"session_storage": ("sessions", "session_query", "signals")}
"""Services that only the named services may require, and that are not on the host. Errors name the first two."""

STORES = ("session_storage", "session_query", "memory")
"""The services whose settings say where data is kept."""

IMPLIED = ("signals", "runs", "state", "conversations")
"""Default services that a composition need not switch off when it switches off what they require."""


class Services:
    """The built-in services as typed attributes, shared by `Host` and `Context`."""

    events: EventService
    signals: SignalService
    sessions: SessionService
    session_query: SessionQueryService
    runs: RunService
    state: StateService
    approvals: ApprovalService
    providers: ProviderService
    memory: MemoryService
    tools: ToolService
    agents: AgentService
    conversations: ConversationService
    workflows: WorkflowService
    tasks: TaskService
