"""`openai` keeps the contract of a model provider, and the contract notices a provider that does not."""

from contextlib import asynccontextmanager

import pytest

from par_host import testing
from support import model_server as wire


def chat_answer(reply, body):
    calls = [wire.call(call.name, call.arguments, call.provider_id) for call in reply.tool_calls]
    usage = {"prompt_tokens": reply.usage.input_tokens, "completion_tokens": reply.usage.output_tokens}
    if not body.get("stream"):
        message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": reply.finish}], "usage": usage}
    deltas = [*map(wire.delta, reply.text), *(wire.delta(tool_calls=[{"index": n, **c}]) for n, c in enumerate(calls))]
    return [*deltas, wire.finish(reply.finish), {"choices": [], "usage": usage}, "[DONE]"]


class TestOpenAIOverTheShippedServer(testing.ModelProviderContract):
    @pytest.fixture
    def serve(self):
        return testing.serve_http(chat_answer, lambda url: {"use": "openai", "base_url": url})


class TestOpenAI(testing.ModelProviderContract):
    @pytest.fixture
    def serve(self):
        return self.serving

    @asynccontextmanager
    async def serving(self, reply):
        def answer(request):
            reply.requests.append(request.body)
            if status := {"rate_limit": 429, "overload": 503, "bad_request": 400}.get(reply.failure):
                return wire.error(status)
            if reply.failure == "hang":
                return wire.Reply(status=None, end="hang")
            made = chat_answer(reply, request.json)
            whole = wire.plain(made) if isinstance(made, dict) else wire.stream(*made[:-1])
            if reply.failure:
                whole.pieces, whole.end = [b"".join(whole.pieces)[:90]], "cut"
            return whole

        async with wire.ModelServer(default=answer) as server:
            yield {"use": "openai", "base_url": server.url}
