"""`openai` keeps the contract of a model provider, and the contract notices a provider that does not."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from par_host import Message, ModelResponse, ParError, plugin, testing
from support import model_server as wire
from support.built_ins import built_in
from support.contracts import failures

openai = built_in("providers", "openai")

Config = openai.config_type


def chat_answer(reply, body):
    calls = [wire.call(call.name, call.arguments, call.provider_id) for call in reply.tool_calls]
    usage = {"prompt_tokens": reply.usage.input_tokens, "completion_tokens": reply.usage.output_tokens}
    if not body.get("stream"):
        message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": reply.finish}], "usage": usage}
    deltas = [*map(wire.delta, reply.text)]
    for n, call in enumerate(reply.tool_calls):
        pieces = [
            wire.call(call.name, call.arguments[:5], call.provider_id),
            {"function": {"arguments": call.arguments[5:]}},
        ]
        deltas += [wire.delta(tool_calls=[{"index": n, **piece}]) for piece in pieces]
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
            if reply.status != 200:
                return wire.plain(reply.error, reply.status, reply.headers)
            if reply.failure == "hang":
                return wire.Reply(status=None, end="hang")
            made = chat_answer(reply, request.json)
            whole = wire.plain(made) if isinstance(made, dict) else wire.stream(*made[:-1])
            if reply.failure:
                whole.pieces, whole.end = [b"".join(whole.pieces)[:90]], "cut"
            return whole

        async with wire.ModelServer(default=answer) as server:
            yield {"use": "openai", "base_url": server.url}


async def does_nothing(request, real):
    return ModelResponse(Message("assistant"))


async def never_streams(request, real):
    return await real(replace(request, stream=False))


async def strips(request, real):
    response = await real(request)
    return replace(response, message=replace(response.message, content=(response.message.text.strip(),)))


async def keeps_one_call(request, real):
    response = await real(request)
    return replace(response, message=replace(response.message, tool_calls=response.message.tool_calls[:1]))


async def loses_streamed_usage(request, real):
    return replace(await real(request), **{"usage": None} if request.stream else {})


async def hides_a_cut_off(request, real):
    return replace(await real(request), finish="stop")


LATEST = {}


async def shares_one_emit(request, real):
    LATEST["emit"] = request.emit
    return await real(replace(request, emit=lambda event: LATEST["emit"](event)))


async def drops_instructions(request, real):
    return await real(replace(request, instructions=""))


async def drops_images(request, real):
    return await real(replace(request, messages=[replace(m, content=(m.text,)) for m in request.messages]))


async def claims_all_state(request, real):
    return await real(replace(request, messages=[replace(m, provider=request.provider) for m in request.messages]))


async def takes_a_setting(request, real):
    request.settings.pop("stop")
    return await real(request)


async def retries(request, real):
    with suppress(ParError):
        return await real(request)
    return await real(request)


async def raises_its_own(request, real):
    with suppress(ParError):
        return await real(request)
    raise OSError("It failed.")


async def calls_all_retryable(request, real):
    try:
        return await real(request)
    except ParError as error:
        error.retryable = True
        raise


async def returns_a_part(request, real):
    with suppress(ParError, asyncio.CancelledError):
        return await real(request)
    return ModelResponse(Message("assistant", ("This",)))


def sends(**changes):
    """Each change makes a field of the request from the request."""
    return lambda request, real: real(replace(request, **{name: make(request) for name, make in changes.items()}))


def sends_each(change):
    return sends(messages=lambda request: [change(message) for message in request.messages])


def sends_settings(keep):
    return sends(settings=lambda request: dict(item for item in request.settings.items() if keep(*item)))


def fails_with(**attributes):
    async def fault(request, real):
        try:
            return await real(request)
        except ParError as error:
            vars(error).update(attributes)
            raise

    return fault


OPPOSITE = {"user": "assistant", "assistant": "user"}


@pytest.mark.parametrize(
    ("fault", "test", "promise"),
    [
        (does_nothing, "test_text", "The promise of answers"),
        (does_nothing, "whole_conversation", "The promise of requests"),
        (does_nothing, "cancellation", "The promise of cancellation"),
        (never_streams, "test_text", "The promise of deltas"),
        (strips, "unicode", "the text must be"),
        (keeps_one_call, "parallel", "the tool calls must be"),
        (loses_streamed_usage, "usage", "stream=True, the usage must be"),
        (hides_a_cut_off, "cut_off", "the finish must be 'length'"),
        (shares_one_emit, "concurrent", "The promise of deltas"),
        (drops_instructions, "whole_conversation", "lacks 'Answer briefly.'"),
        (sends(messages=lambda r: r.messages[::-1]), "whole_conversation", "out of order"),
        (sends_each(lambda m: replace(m, role="user")), "its_role", "has the role 'user'"),
        (sends_each(lambda m: replace(m, role=OPPOSITE[m.role])), "its_role", "has the role 'user'"),
        (sends_each(lambda m: replace(m, call_id=m.call_id and "x")), "tied", "its call"),
        (sends(tools=lambda r: r.tools[:1]), "every_tool", "lack 'read_tides'"),
        (sends(tools=lambda r: [replace(t, parameters={}) for t in r.tools]), "every_tool", "lack 'city_name'"),
        (sends(tools=lambda r: () if r.stream else r.tools), "every_tool", "lack 'find_weather'"),
        (sends(model=lambda r: f"{r.provider}/other"), "model_is_named", "names the model"),
        (sends(model=lambda r: f"{r.provider}/{r.model}"), "model_is_named", "has no prefix"),
        (sends_settings(lambda name, value: value), "a_setting", "temperature=0 was dropped"),
        (sends_settings(lambda name, value: name != "max_tokens"), "a_setting", "max_tokens=3217 was dropped"),
        (sends_settings(lambda name, value: name != "stop"), "a_setting", "stop was dropped"),
        (sends_settings(lambda name, value: name != "tool_choice"), "a_setting", "tool_choice=required was dropped"),
        (sends_each(lambda m: replace(m, is_error=False)), "a_failed_call", "drops `is_error`"),
        (sends(output_schema=lambda r: None), "output_schema", "lacks 'wind_force'"),
        (sends(tools=lambda r: () if r.output_schema else r.tools), "output_schema", "lacks 'find_weather'"),
        (fails_with(code="invalid_request"), "overflow", "has code invalid_request"),
        (fails_with(code="context_overflow"), "bad_request", "has code context_overflow"),
        (fails_with(details={}), "the_wait", "details['retry_after'] = 7"),
        (fails_with(category="external_failure"), "refused_key", "the category permission_denied"),
        (fails_with(category="external_failure"), "bad_request", "the category invalid_input"),
        (fails_with(category="invalid_input"), "overload", "the category external_failure"),
        (drops_images, "image", "dropped in silence"),
        (claims_all_state, "another_provider", "Promise 7"),
        (takes_a_setting, "unchanged", "The promise to leave the request unchanged"),
        (retries, "overload", "The promise of one attempt"),
        (raises_its_own, "bad_request", "raised another exception"),
        (calls_all_retryable, "bad_request", "must have retryable=False"),
        (returns_a_part, "broken_stream", "gave a response"),
        (returns_a_part, "cancellation", "The promise of cancellation"),
    ],
)
def test_the_broken_promise_is_named(fault, test, promise):
    @plugin
    async def broken(ctx, config: Config):
        class Wrapper:
            async def complete(self, request):
                return await fault(request, real.complete)

        async with openai.running(ctx, config) as real:
            yield Wrapper()

    serve = testing.serve_http(chat_answer, lambda url: {"use": broken, "base_url": url})
    [message] = failures(testing.ModelProviderContract, None, test, serve=serve).values()
    assert promise in message
