"""One module per service: its Protocol and value types, and no implementation."""

from par_host.services.agents import AgentService
from par_host.services.approvals import ApprovalService
from par_host.services.events import EventService
from par_host.services.memory import MemoryService
from par_host.services.providers import ProviderService
from par_host.services.session_query import SessionQueryService
from par_host.services.session_storage import SessionStorage
from par_host.services.sessions import SessionService
from par_host.services.tasks import TaskService
from par_host.services.tools import ToolService
from par_host.services.workflows import WorkflowService

PROTOCOLS: dict[str, type] = {
    "events": EventService,
    "session_storage": SessionStorage,
    "sessions": SessionService,
    "session_query": SessionQueryService,
    "approvals": ApprovalService,
    "providers": ProviderService,
    "memory": MemoryService,
    "tools": ToolService,
    "agents": AgentService,
    "workflows": WorkflowService,
    "tasks": TaskService,
}

RESTRICTED = {"session_storage": ("sessions", "session_query")}
"""Services that only the named services may require, and that are not on the host."""


class Services:
    """The built-in services as typed attributes, shared by `Host` and `Context`."""

    events: EventService
    sessions: SessionService
    session_query: SessionQueryService
    approvals: ApprovalService
    providers: ProviderService
    memory: MemoryService
    tools: ToolService
    agents: AgentService
    workflows: WorkflowService
    tasks: TaskService
