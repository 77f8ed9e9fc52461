"""`openai` keeps the contract of a model provider, and the contract notices a provider that does not."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from par_host import File, Message, ModelResponse, ParError, TextDelta, Usage, plugin, testing
from par_host.testing.model_provider.probe import CAPABILITIES, KEY, MORE_FAILURES
from support import chat_dialects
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
    """It names no capability, and its server knows of none."""

    @pytest.fixture
    def serve(self):
        return testing.serve_http(chat_answer, lambda url: {"use": "openai", "base_url": url})


class TestOpenAI(testing.ModelProviderContract):
    model = "test-audio-model"
    capabilities = CAPABILITIES
    dialects = chat_dialects.DIALECTS

    @pytest.fixture
    def serve(self):
        return self.serving

    @asynccontextmanager
    async def serving(self, reply):
        def answer(request):
            reply.requests.append(request.body)
            return chat_dialects.http_reply(reply, request.json)

        vendor = reply.dialect if reply.dialect in chat_dialects.VENDORS else "openai"
        async with wire.ModelServer(default=answer, vendor=vendor) as server:
            yield {"use": vendor, "base_url": server.url}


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


def broken_by(fault):
    @plugin
    async def broken(ctx, config: Config):
        class Wrapper:
            def takes(self, *arguments):
                return real.takes(*arguments)

            async def complete(self, request):
                return await fault(request, real.complete)

        async with openai.running(ctx, config) as real:
            yield Wrapper()

    return broken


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
        (does_nothing, "output_schema", "was not enforced"),
        (sends(output_schema=lambda r: None), "output_schema", "lacks 'wind_force'"),
        (sends(tools=lambda r: () if r.output_schema else r.tools), "output_schema", "lacks 'find_weather'"),
        (fails_with(code="invalid_request"), "overflow", "has code invalid_request"),
        (fails_with(code="context_overflow"), "bad_request", "has code context_overflow"),
        (fails_with(details={}), "the_wait", "details['retry_after'] = 7"),
        (fails_with(category="external_failure"), "refused_key", "the category permission_denied"),
        (fails_with(category="external_failure"), "bad_request", "the category invalid_input"),
        (fails_with(category="invalid_input"), "overload", "the category external_failure"),
        (drops_images, "image", "dropped in silence"),
        (sends_each(lambda m: replace(m, content=m.content[-1:])), "image", "the text beside an image"),
        (sends_each(lambda m: replace(m, content=m.content[:1]) if m.source else m), "image", "a tool's image was"),
        (sends(tools=lambda r: r.tools or r.withheld_tools), "withheld", "offered like any others"),
        (sends(messages=lambda r: [m for m in r.messages if m.role != "tool"]), "gaps", "empty answers lacks"),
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
    serve = testing.serve_http(chat_answer, lambda url: {"use": broken_by(fault), "base_url": url})
    [message] = failures(testing.ModelProviderContract, None, test, serve=serve).values()
    assert promise in message


def answers_with(**changes):
    """The changes are to the response, or else to its message."""

    async def fault(request, real):
        response = await real(request)
        if changes.keys() <= {"usage", "finish"}:
            return replace(response, **changes)
        return replace(response, message=replace(response.message, **changes))

    return fault


def mutes(kind):
    return sends(emit=lambda request: lambda event: event.type == kind or request.emit(event))


def forgets_detail(key):
    async def fault(request, real):
        try:
            return await real(request)
        except ParError as error:
            error.details.pop(key, None)
            raise

    return fault


def misjudges(failure):
    async def fault(request, real):
        try:
            return await real(request)
        except ParError as error:
            error.retryable ^= error.details.get("provider_code", failure) == failure
            raise

    return fault


async def streams_at_the_end(request, real):
    response = await real(replace(request, stream=False))
    request.emit(TextDelta(response.message.text))
    return response


async def forgets_call_ids(request, real):
    response = await real(request)
    calls = tuple(replace(call, provider_id=None) for call in response.message.tool_calls)
    return replace(response, message=replace(response.message, tool_calls=calls))


async def runs_cut_calls(request, real):
    response = await real(request)
    return replace(response, finish="tool_calls") if response.message.tool_calls else response


async def invents_usage(request, real):
    response = await real(request)
    return replace(response, usage=response.usage or Usage())


async def parses_past_arguments(request, real):
    for message in request.messages:
        [json.loads(call.arguments) for call in message.tool_calls]
    return await real(request)


async def hides_late_errors(request, real):
    try:
        return await real(request)
    except ParError as error:
        if "reported an error" not in error.message:
            raise
    return ModelResponse(Message("assistant", ("It",)))


async def takes_nothing_for_an_answer(request, real):
    try:
        return await real(request)
    except ParError as error:
        if error.code != "server_error":
            raise
    return ModelResponse(Message("assistant"))


def without(kind):
    return sends_each(lambda m: replace(m, content=tuple(part for part in m.content if not isinstance(part, kind))))


@pytest.mark.parametrize(
    ("capability", "fault", "test", "promise"),
    [
        ("refusal", hides_a_cut_off, "test_text", "the finish must be 'refusal'"),
        ("text_deltas", streams_at_the_end, "test_text", "came in one piece"),
        ("call_deltas", mutes("tool_call_delta"), "a_tool_call", "The promise of deltas"),
        ("call_ids", forgets_call_ids, "a_tool_call", "the call_ids must be"),
        ("reasoning", answers_with(reasoning=""), "reasoning", "the reasoning must be"),
        ("reasoning", mutes("reasoning_delta"), "reasoning", "The promise of deltas"),
        ("reasoning", sends_settings(lambda name, value: value != "none"), "withheld", "reasoning_effort=none"),
        ("citations", answers_with(citations=()), "citations", "the citations must be"),
        *[(name, answers_with(usage=Usage(123_456, 789)), "usage", "the usage must be") for name in Usage.TOKENS[2:]],
        ("no_usage", invents_usage, "usage", "the usage must be None"),
        ("broken_arguments", runs_cut_calls, "cut_off", "the finish must be 'length'"),
        ("broken_arguments", parses_past_arguments, "gaps", "the call failed"),
        ("state", answers_with(state=None), "issued", "with state, the next request must hold"),
        ("reasoning reasoning_echo", sends_each(lambda m: replace(m, reasoning="")), "issued", "with reasoning_echo"),
        ("call_ids", claims_all_state, "issued", "Promise 7"),
        ("pdf", without(File), "image", "pdf was dropped in silence"),
        ("audio", without(File), "image", "audio was dropped in silence"),
        ("web_search", sends_settings(lambda name, value: name != "tools"), "hosted", "web_search must join"),
        ("too_many_tools", fails_with(code="other"), "every_tool", "1,000 tools gave other"),
        ("error_codes", fails_with(code="other"), "refused_key", "the code authentication_failed"),
        ("error_words", fails_with(message="It failed."), "refused_key", "must quote"),
        ("api_key", fails_with(details={"key": KEY}), "refused_key", "shows the API key"),
        *[
            (key, forgets_detail(key), "refused_key", f"details[{key!r}]")
            for key in ("status", "provider_code", "request_id")
        ],
        ("setting", forgets_detail("setting"), "other_refusals", "details['setting'] = 'top_p'"),
        ("setting param", forgets_detail("param"), "other_refusals", "details['param'] = 'top_p'"),
        *[(name, misjudges(name), "other_refusals", f"{name} with stream=False must have") for name in MORE_FAILURES],
        ("no_answer", takes_nothing_for_an_answer, "broken_stream", "no_answer with stream=False gave a response"),
        ("second_image", forgets_detail("part"), "other_refusals", "details['part']"),
        ("late_errors", hides_late_errors, "broken_stream", "inside a 200 with stream=False gave a response"),
        ("retry_headers", fails_with(retryable=True), "the_wait", "must have retryable=False"),
    ],
)
def test_a_capability_is_demanded_of_those_who_name_it(capability, fault, test, promise):
    suite = type("Suite", (testing.ModelProviderContract,), {"capabilities": capability.split()})
    serve = testing.serve_http(chat_dialects.chat_answer, lambda url: {"use": broken_by(fault), "base_url": url})
    [message] = failures(suite, None, test, serve=serve).values()
    assert promise in message


def test_each_dialect_is_tried_with_what_it_has():
    class Suite(testing.ModelProviderContract):
        capabilities = ("reasoning", "citations")
        dialects = {"": {"reasoning", "citations"}, "mistral": {"citations"}}  # noqa: RUF012

    table = {"use": broken_by(answers_with(reasoning="", citations=()))}
    serve = testing.serve_http(chat_dialects.chat_answer, lambda url: {**table, "base_url": url})
    [message] = failures(Suite, None, "reasoning", serve=serve).values()
    assert "in the dialect 'mistral', the reasoning must be" in message


def test_a_misspelt_capability_fails():
    suite = type("Suite", (testing.ModelProviderContract,), {"capabilities": ["resoning"]})
    serve = testing.serve_http(chat_answer, lambda url: {"use": "openai", "base_url": url})
    assert "'resoning' is no capability" in failures(suite, None, "test_text", serve=serve)["test_text"]
