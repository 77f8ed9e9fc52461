"""The agents, served as models of OpenAI's Chat Completions API."""

import time
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from par_host import Agent, Context
from par_plugins.server.access import Access
from par_plugins.server.api.table import RequestContext, Table
from par_plugins.server.openai.answering import agents_of, answer
from par_plugins.server.openai.completion import Completion
from par_plugins.server.openai.conversations import Conversations
from par_plugins.server.openai.exchange import Exchange
from par_plugins.server.openai.history import add_hooks
from par_plugins.server.openai.request import ChatRequest, invalid


def operations(ctx: Context) -> Table:
    table, conversations, started = Table(), Conversations(ctx), int(time.time())
    add_hooks(ctx)

    def described(agent: Agent) -> dict[str, Any]:
        return {"id": agent.name, "object": "model", "created": started, "owned_by": "par-host"}

    @table.add("GET", "/v1/models", Access.browse)
    async def models(call: RequestContext) -> dict[str, Any]:
        return {"object": "list", "data": [described(agent) for agent in call.agents()]}

    @table.add("GET", "/v1/models/{id:path}", Access.browse)
    async def model(call: RequestContext, id: str) -> dict[str, Any]:
        return described(call.agent(id))

    @table.add("POST", "/v1/chat/completions", _chat)
    async def complete(call: RequestContext, body: ChatRequest) -> Response:
        agents = agents_of(ctx, body.model)
        body.check(agents)
        request, client = call.request, (call.caller.name, body.user, body.safety_identifier, body.prompt_cache_key)
        asked = body.output_schema, body.settings(agents[0]), body.client_tools, body.parallel_tool_calls is False
        has_user = bool(body.user or body.safety_identifier)
        exchange = Exchange(body.model, call.scope, client, body.conversation(), *asked, has_user)
        # OpenAI's SDKs mark their retries with this header.
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        session_id, key = _id(request, "X-Session-Id"), _id(request, "Idempotency-Key")
        await conversations.place(call, exchange, session_id, key, is_retry=is_retry)
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        work, keep_alive = partial(answer, call, conversations, exchange), call.config.keep_alive
        return Completion(exchange, work, stream=bool(body.stream), include_usage=include_usage, keep_alive=keep_alive)

    return table


async def _chat(call: RequestContext, model: str) -> None:
    await call.chat(model, _id(call.request, "X-Session-Id"))


def _id(request: Request, header: str) -> str | None:
    value = request.headers.get(header)
    if value is not None and not (0 < len(value) <= 256 and value.isascii() and value.isprintable()):
        raise invalid(None, f"The header {header} must be 1 to 256 printable ASCII characters.")
    return value
