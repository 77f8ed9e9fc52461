"""The OpenAPI document."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from par_plugins.server.api.table import Operation, Seq, respond
from par_plugins.server.config import Name


@dataclass(frozen=True)
class Error:
    category: str
    code: str
    message: str
    remedy: str
    retryable: bool


@dataclass(frozen=True)
class Failure:
    error: Error


def document_route(operations: Sequence[Operation]) -> Route:
    built = cache(lambda: _document(operations))

    async def endpoint(request: Request) -> Response:
        return respond({**built(), "servers": [{"url": request.scope.get("root_path") or "/"}]})

    return Route("/openapi.json", endpoint)


def _document(operations: Sequence[Operation]) -> dict[str, Any]:
    types = [Failure, *(kind for each in operations for kind in (each.hints.get("body"), *each.responses.values()))]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(types) if not isinstance(kind, str | None)],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> dict[str, Any]:
        if isinstance(kind, str):
            return {"content": {kind: {}}}
        return {"content": {"application/json": {"schema": schemas[kind, "validation"]}}} if kind else {}

    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        summary, _, description = (inspect.getdoc(each.handler) or "").partition("\n\n")
        answers = {str(n): {"description": HTTPStatus(n).phrase, **content(kind)} for n, kind in each.responses.items()}
        entry = paths.setdefault(each.path, {})[each.method.lower()] = {
            "operationId": each.handler.__name__,
            "summary": summary,
            "description": description,
            "parameters": _parameters(each),
            "responses": {**answers, "default": {"description": "A failure", **content(Failure)}},
            "security": [{"bearer": []}] if each.path.startswith("/api/") else [],
        }
        if body := each.hints.get("body"):
            required = any(field.is_required() for field in body.model_fields.values())
            entry["requestBody"] = {"required": required, **content(body)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "par-host", "version": version("par-host")},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    found = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": TypeAdapter(Seq if name == "seq" else Name).json_schema(),
        }
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    if query := operation.hints.get("query"):
        for name, schema in query.model_json_schema()["properties"].items():
            found.append({"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]})  # a URL has no null
    return found
