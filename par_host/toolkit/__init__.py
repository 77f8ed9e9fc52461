"""Ready-made parts for plugin authors. The built-in plugins use the same ones. Each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from par_host.toolkit import json_data as json_data
    from par_host.toolkit import json_schema as json_schema
    from par_host.toolkit import network as network
    from par_host.toolkit import search_terms as search_terms
    from par_host.toolkit import templates as templates
    from par_host.toolkit import wire_json as wire_json
    from par_host.toolkit.encodings import declared_encoding as declared_encoding
    from par_host.toolkit.encodings import decode_text as decode_text
    from par_host.toolkit.encodings import detect_encoding as detect_encoding
    from par_host.toolkit.extras import missing_extra as missing_extra
    from par_host.toolkit.html import html_to_text as html_to_text
    from par_host.toolkit.http.sse import SseParser as SseParser
    from par_host.toolkit.lazy import Lazy as Lazy
    from par_host.toolkit.listing import list_records as list_records
    from par_host.toolkit.models.clients import ChatCompletionsClient as ChatCompletionsClient
    from par_host.toolkit.models.compatible import compatible_provider as compatible_provider
    from par_host.toolkit.models.config import HttpProviderConfig as HttpProviderConfig
    from par_host.toolkit.models.endpoint import ModelEndpoint as ModelEndpoint
    from par_host.toolkit.models.errors import classify_http_error as classify_http_error
    from par_host.toolkit.models.history import wire_ids as wire_ids
    from par_host.toolkit.models.names import CURRENT_MODELS as CURRENT_MODELS
    from par_host.toolkit.models.parser import ResponseParser as ResponseParser
    from par_host.toolkit.models.tools import ToolEncoder as ToolEncoder
    from par_host.toolkit.models.vendor import Vendor as Vendor
    from par_host.toolkit.observers import observe as observe
    from par_host.toolkit.requests import rebuild_request as rebuild_request
    from par_host.toolkit.scoped_storage import ScopedStorage as ScopedStorage
    from par_host.toolkit.scoped_storage import StoredLog as StoredLog
    from par_host.toolkit.stores import checksums as checksums
    from par_host.toolkit.stores.file_leases import FileLeases as FileLeases
    from par_host.toolkit.stores.group_commit import GroupCommit as GroupCommit
    from par_host.toolkit.stores.migrating import without_migration as without_migration
    from par_host.toolkit.stores.postgres import PostgresDatabase as PostgresDatabase
    from par_host.toolkit.stores.signals import SignalHub as SignalHub
    from par_host.toolkit.stores.sqlite import SqliteDatabase as SqliteDatabase
    from par_host.toolkit.transcript import Transcript as Transcript
    from par_host.toolkit.workspace import Workspace as Workspace
    from par_host.toolkit.workspace import Workspaces as Workspaces
else:
    _MODULES = {
        "CURRENT_MODELS": "models.names",
        "ChatCompletionsClient": "models.clients",
        "FileLeases": "stores.file_leases",
        "GroupCommit": "stores.group_commit",
        "HttpProviderConfig": "models.config",
        "Lazy": "lazy",
        "ModelEndpoint": "models.endpoint",
        "PostgresDatabase": "stores.postgres",
        "ResponseParser": "models.parser",
        "ScopedStorage": "scoped_storage",
        "SignalHub": "stores.signals",
        "SqliteDatabase": "stores.sqlite",
        "SseParser": "http.sse",
        "StoredLog": "scoped_storage",
        "ToolEncoder": "models.tools",
        "Transcript": "transcript",
        "Vendor": "models.vendor",
        "Workspace": "workspace",
        "Workspaces": "workspace",
        "checksums": "stores.checksums",
        "classify_http_error": "models.errors",
        "compatible_provider": "models.compatible",
        "declared_encoding": "encodings",
        "decode_text": "encodings",
        "detect_encoding": "encodings",
        "html_to_text": "html",
        "json_data": "json_data",
        "json_schema": "json_schema",
        "list_records": "listing",
        "missing_extra": "extras",
        "network": "network",
        "observe": "observers",
        "rebuild_request": "requests",
        "search_terms": "search_terms",
        "templates": "templates",
        "wire_ids": "models.history",
        "without_migration": "stores.migrating",
        "wire_json": "wire_json",
    }
    __all__ = list(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULES[name]}")
        globals()[name] = value = module if name == _MODULES[name].rpartition(".")[2] else getattr(module, name)
        return value

    def __dir__():
        return __all__
