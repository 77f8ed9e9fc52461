"""Fakes and contract suites, for applications and plugin authors."""

from importlib import import_module
from typing import Any

from par_host.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel"]

# Imported on first use, and left out of `__all__`, since they need pytest.
_SUITES = {
    "AgentsContract": "agents",
    "EventsContract": "events",
    "ProvidersContract": "providers",
    "ToolsContract": "tools",
    "ModelProviderContract": "model_provider",
    "PluginContract": "plugin",
    "WantedReply": "model_provider",
    "serve_http": "model_provider",
    "SessionQueryContract": "query",
    "SessionsContract": "sessions",
    "StorageContract": "storage",
}


def __getattr__(name: str) -> Any:
    if name not in _SUITES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUITES[name]}"), name)
