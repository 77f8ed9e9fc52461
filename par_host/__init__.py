"""par-host: the one import for applications and plugin authors."""

from par_host import capabilities
from par_host.errors import CompositionError, Fault, ParError
from par_host.invocation import Invocation, printable
from par_host.kernel.context import Context
from par_host.kernel.discovery import InstalledPlugin, installed_plugins
from par_host.kernel.hooks import Hooks
from par_host.kernel.host import Host
from par_host.kernel.mounts import Mount
from par_host.kernel.plugin import PLUGIN_API, Plugin, plugin
from par_host.services.agents import Agent, AgentService, Run, RunArguments, RunResult, Step, Turn
from par_host.services.events import (
    Event,
    EventService,
    ModelFailed,
    ModelRequested,
    ModelResponded,
    ToolCompleted,
    ToolFailed,
    ToolInvoked,
)
from par_host.services.messages import Image, Input, Message, ToolCall, Usage
from par_host.services.providers import ModelProvider, ModelRequest, ModelResponse, ProviderService
from par_host.services.runs import (
    AttemptReset,
    ReasoningDelta,
    RunContext,
    RunEvent,
    StepStarted,
    TextDelta,
    ToolFinished,
    ToolStarted,
    new_id,
)
from par_host.services.session_storage import (
    Lease,
    RecordBatch,
    SessionStorage,
    SessionStorageReader,
    SessionStorageWriter,
    StorageChanges,
    StoredSession,
)
from par_host.services.sessions import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    AnyScope,
    LogicalSession,
    Replace,
    SessionEvent,
    SessionHeader,
    SessionService,
    Surface,
    SurfaceIntent,
    TurnState,
    now_ms,
)
from par_host.services.tools import ToolContext, ToolRequest, ToolResult, ToolService, ToolSpec

__all__ = [
    "ALL_SCOPES",
    "DEFAULT_SCOPE",
    "PLUGIN_API",
    "Agent",
    "AgentService",
    "AnyScope",
    "AttemptReset",
    "CompositionError",
    "Context",
    "Event",
    "EventService",
    "Fault",
    "Hooks",
    "Host",
    "Image",
    "Input",
    "InstalledPlugin",
    "Invocation",
    "Lease",
    "LogicalSession",
    "Message",
    "ModelFailed",
    "ModelProvider",
    "ModelRequest",
    "ModelRequested",
    "ModelResponded",
    "ModelResponse",
    "Mount",
    "ParError",
    "Plugin",
    "ProviderService",
    "ReasoningDelta",
    "RecordBatch",
    "Replace",
    "Run",
    "RunArguments",
    "RunContext",
    "RunEvent",
    "RunResult",
    "SessionEvent",
    "SessionHeader",
    "SessionService",
    "SessionStorage",
    "SessionStorageReader",
    "SessionStorageWriter",
    "Step",
    "StepStarted",
    "StorageChanges",
    "StoredSession",
    "Surface",
    "SurfaceIntent",
    "TextDelta",
    "ToolCall",
    "ToolCompleted",
    "ToolContext",
    "ToolFailed",
    "ToolFinished",
    "ToolInvoked",
    "ToolRequest",
    "ToolResult",
    "ToolService",
    "ToolSpec",
    "ToolStarted",
    "Turn",
    "TurnState",
    "Usage",
    "capabilities",
    "installed_plugins",
    "new_id",
    "now_ms",
    "plugin",
    "printable",
]
