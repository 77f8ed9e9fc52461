"""The contract of a model provider."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    suppress,
)
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeAlias
from urllib.parse import unquote

import pytest

from par_host import Host, Image, Message, ModelRequest, ModelResponse, ParError, TextDelta, ToolCall, ToolSpec, Usage
from par_host.testing.contract import Contract
from par_host.testing.model_provider.serving import Table, WantedReply, serve_http

__all__ = ["ModelProviderContract", "WantedReply", "serve_http"]

Serve: TypeAlias = Callable[[WantedReply], Table | AbstractContextManager[Table] | AbstractAsyncContextManager[Table]]

ANSWERS = "The promise of answers (a response is what the server said, whether plain or streamed)"
DELTAS = "The promise of deltas (those of a streamed call add up to its text)"
ASKS = "The promise of requests (the server is told all of the conversation)"
SETTINGS = "The promise of settings (each takes effect, or the call fails as `unsupported`)"
OWN_STATE = "Promise 7 (a provider's ids and opaque state go back only to the provider that issued them)"
FAILS = "The promise of failures (each is a ParError, retryable only if the same request could succeed later)"
ONCE = "The promise of one attempt (retrying is a wrapper's job)"
CANCELS = "The promise of cancellation (a call ends at once, and CancelledError passes unchanged)"
UNCHANGED = "The promise to leave the request unchanged (a wrapper may send it again)"

_NAME = "under_test"
_UNICODE = 'Grüße, 世界 👩\u200d🚀\u2028 "quoted" \\ \n\ndata: [DONE]\n '
_SCHEMA = {"type": "object", "properties": {"city_name": {"type": "string"}}, "required": ["city_name"]}
_OTHER_SCHEMA = {"type": "object", "properties": {"depth_unit": {"type": "string", "enum": ["fathoms", "cubits"]}}}
_PARTS: Any = "image", "text", "state", "schema"
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="


class Line:
    """The provider, with a server behind it that answers as `reply` says."""

    def __init__(self, host: Host, reply: WantedReply, model: str) -> None:
        self.complete, self._reply, self._model = host.providers.complete, reply, model

    def request(self, *messages: Message, **fields: Any) -> ModelRequest:
        tools = [ToolSpec("find_weather", "Tells the weather.", deepcopy(_SCHEMA))]
        history = list(messages) or [Message("user", ("Hello?",))]
        tools.append(ToolSpec("read_tides", "Gives the tide table.", deepcopy(_OTHER_SCHEMA)))
        return ModelRequest(f"{_NAME}/{self._model}", history, tools=tools, **fields)

    async def ask(self, request: ModelRequest, promise: str) -> ModelResponse:
        try:
            return await self.complete(request)
        except ParError as error:
            raise AssertionError(f"{promise}: the call failed. {error}") from error

    async def check_answer(self, stream: bool) -> None:
        events: list[Any] = []
        response = await self.ask(self.request(stream=stream, emit=events.append), ANSWERS)
        reply, message = self._reply, response.message
        for what, got, wanted in (
            ("role", message.role, "assistant"),
            ("text", message.text, reply.text),
            ("tool calls", _calls(message.tool_calls), _calls(reply.tool_calls)),
            ("finish", response.finish, reply.finish),
            ("usage", response.usage, reply.usage),
        ):
            assert got == wanted, f"{ANSWERS}: with stream={stream}, the {what} must be {wanted!r}, not {got!r}"
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        assert not stream or text == reply.text, f"{DELTAS}: they gave {text!r} for {reply.text!r}"
        for call in message.tool_calls if (pieces := [it for it in events if it.type == "tool_call_delta"]) else ():
            shown = "".join(it.text for it in pieces if (it.call_id, it.name) == (call.id, call.name))
            assert shown == call.arguments, f"{DELTAS}: they gave {shown!r} for {call}"

    async def honours(self, **fields: Any) -> ModelResponse | None:
        """None if the provider says that it cannot."""
        try:
            return await self.complete(self.request(**fields))
        except ParError as error:
            assert error.category == "unsupported", f"{SETTINGS}: {fields} failed otherwise. {error}"
            return None

    async def body_for(self, *messages: Message, **fields: Any) -> str:
        """The suite knows no API's format, but requests that mean different things must differ in any."""
        await self.ask(self.request(*messages, **fields), ASKS)
        return self.body

    @property
    def body(self) -> str:
        """That of the latest request. JSON is written in one way, however it was sent."""
        assert self._reply.requests, f"{ASKS}: `reply.requests` is empty, so the fake server got or recorded nothing"
        body = self._reply.requests[-1]
        if isinstance(body, bytes | str):
            try:
                body = json.loads(body)
            except ValueError:
                return body.decode() if isinstance(body, bytes) else body
        return json.dumps(body, ensure_ascii=False, default=str)

    def place(self, text: str) -> int:
        """Where the latest request holds this text, however it was escaped, or -1."""
        return max(map(self.body.find, (text, json.dumps(text)[1:-1])))

    def sent(self, text: str) -> bool:
        return self.place(text) >= 0


def _roles(value: Any, text: str, role: str = "") -> Iterator[str]:
    """The nearest `role` around each place of the text."""
    if isinstance(value, Mapping):
        role, value = str(value.get("role", role)).lower(), list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _roles(item, text, role)
    elif isinstance(value, str) and text in value:
        yield role


def _calls(calls: tuple[ToolCall, ...]) -> list[tuple[str, Any]]:
    """Arguments are compared as values, since some servers send an object and not its text."""
    try:
        return [(call.name, json.loads(call.arguments)) for call in calls]
    except (TypeError, ValueError):
        raise AssertionError(f"{ANSWERS}: arguments must be the JSON text that the server sent: {calls}") from None


def _history(provider: str) -> list[Message]:
    calls = tuple(
        ToolCall(tool, json.dumps({"city_name": city}), f"call_{number}", f"issued_id_{number}")
        for number, (tool, city) in enumerate([("find_weather", "Oslo"), ("read_tides", "Lima")])
    )
    return [
        Message("user", ("Où va-t-on, 世界?",)),
        Message("assistant", ("Let me look.",), tool_calls=calls, provider=provider),
        Message("tool", ("Sleet all day",), call_id="call_0"),
        Message("tool", ("The station is down",), call_id="call_1", is_error=True),
        Message("user", ("And tomorrow?",)),
    ]


class ModelProviderContract(Contract):
    """What a `[providers.<name>]` plugin promises. Subclass it and supply the `serve` fixture."""

    model = "test-model"
    """The model that is asked for, without the provider's prefix."""

    @pytest.fixture
    def serve(self) -> Serve:
        """A function that takes a `WantedReply` and sets up a fake server to answer so. `serve_http` makes one.

        It returns the provider's table, or a context manager, sync or async, that gives the table.
        """
        pytest.fail(f"{type(self).__name__} needs a `serve` fixture. par_host.testing.serve_http makes one.")

    @asynccontextmanager
    async def _line(self, serve: Serve, reply: WantedReply) -> AsyncIterator[Line]:
        async with AsyncExitStack() as stack:
            table = serve(reply)
            if isinstance(table, AbstractAsyncContextManager):
                table = await stack.enter_async_context(table)
            elif isinstance(table, AbstractContextManager):
                table = stack.enter_context(table)
            tree = {"providers": {_NAME: table}, "plugins": {"retry": {"enabled": False}}}
            yield Line(await stack.enter_async_context(Host.from_dict(tree)), reply, self.model)

    async def _check_answers(self, serve: Serve, reply: WantedReply) -> None:
        async with self._line(serve, reply) as line:
            for stream in (False, True):
                await line.check_answer(stream)

    async def test_text(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("It will rain in Oslo."))

    async def test_unicode_and_white_space(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply(_UNICODE))

    async def test_a_tool_call(self, serve: Serve) -> None:
        call = ToolCall("find_weather", '{"city_name": "Oslo"}', provider_id="id_1")
        await self._check_answers(serve, WantedReply(tool_calls=(call,), finish="tool_calls"))

    async def test_parallel_tool_calls_after_a_text(self, serve: Serve) -> None:
        cities = enumerate(["Lima", _UNICODE, "Lima"])
        calls = tuple(ToolCall("find_weather", json.dumps({"city_name": c}), provider_id=f"id_{n}") for n, c in cities)
        await self._check_answers(serve, WantedReply("Let me look.", calls, finish="tool_calls"))

    async def test_usage(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("Yes.", usage=Usage(123_456, 789)))

    async def test_an_answer_that_was_cut_off(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("It will ra", finish="length"))

    async def test_concurrent_calls_keep_apart(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("One answer for each of the callers.")) as line:
            calls = [line.check_answer(stream=number % 4 > 0) for number in range(8)]
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if outcome:
                    raise outcome

    async def test_the_whole_conversation_is_sent(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            history = _history(_NAME)
            texts = [message.text for message in history]
            for stream in (False, True):
                await line.body_for(*history, instructions="Answer briefly.", stream=stream)
                for text in ("Answer briefly.", *texts, "Oslo", "Lima"):
                    assert line.sent(text), f"{ASKS}: the request lacks {text!r}"
                found = sorted(texts, key=line.place)
                assert found == texts, f"{ASKS}: the messages are out of order: {found}"

    async def test_each_message_keeps_its_role(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            first, answer, last = _history(_NAME)[0], Message("assistant", ("To Oslo.",)), Message("user", ("Why?",))
            body = await line.body_for(first, answer, last)
            with suppress(ValueError):  # It need not be JSON.
                for message, wrong in (answer, {"user", "system"}), (last, {"assistant", "model", "system"}):
                    roles = wrong.intersection(_roles(json.loads(body), message.text))
                    assert not roles, f"{ASKS}: the {message.role}'s message has the role {min(roles)!r}"
            other = await line.body_for(first, replace(answer, role="user"), last)
            assert body != other, f"{ASKS}: the request does not tell the assistant's words from the user's"

    async def test_each_result_is_tied_to_its_call(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            history = _history(_NAME)
            body = await line.body_for(*history)
            counts = body.count("call_0"), body.count("issued_id_0")
            assert counts != (1, 1), f"{ASKS}: a call and its result have different ids"
            history[2:4] = replace(history[2], call_id="call_1"), replace(history[3], call_id="call_0")
            assert body != await line.body_for(*history), f"{ASKS}: the request does not tie a result to its call"

    async def test_a_failed_call_is_told_from_one_that_succeeded(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            body = await line.body_for(*(history := _history(_NAME)))
            history[3] = replace(history[3], is_error=False)
            assert body != await line.body_for(*history), f"{ASKS}: it drops `is_error`. Put it in the text, if need be"

    async def test_an_output_schema_is_sent_or_refused(self, serve: Serve) -> None:
        schema = {"type": "object", "properties": {"wind_force": {"type": "string", "enum": ["gale"]}}}
        async with self._line(serve, WantedReply('{"wind_force": "gale"}')) as line:
            for stream in (False, True):
                if await line.honours(output_schema=schema, stream=stream):
                    for text in ("wind_force", "gale", "find_weather"):
                        assert line.sent(text), f"{SETTINGS}: with an `output_schema`, the request lacks {text!r}"

    async def test_every_tool_is_sent_whole(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            for stream in (False, True):
                await line.body_for(stream=stream)
                labels = [text for tool in line.request().tools for text in (tool.name, tool.description)]
                for text in (*labels, "city_name", "required", "depth_unit", "fathoms"):
                    assert line.sent(text), f"{ASKS}: the request's tools lack {text!r}"

    async def test_the_model_is_named(self, serve: Serve) -> None:
        async with self._line(serve, reply := WantedReply("Sun.")) as line:
            said = await line.body_for() + unquote("".join(reply.paths))
            assert self.model in said, f"{ASKS}: neither the body nor `reply.paths` names the model {self.model!r}"
            assert f"{_NAME}/{self.model}" not in said, f"{ASKS}: send `request.model_name`, which has no prefix"

    async def test_a_setting_takes_effect_or_is_refused(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun. HALT Rain.")) as line:
            for stream in (False, True):
                for name, value in ("temperature", 0.375), ("top_p", 0.625), ("max_tokens", 3217), ("temperature", 0):
                    plain = await line.body_for(stream=stream)
                    if await line.honours(settings={name: value}, stream=stream):
                        assert line.sent(str(value)) and line.body != plain, f"{SETTINGS}: {name}={value} was dropped"
            if response := await line.honours(settings={"stop": ["HALT"]}):
                assert line.sent("HALT") or "Rain" not in response.message.text, f"{SETTINGS}: stop was dropped"
            plain = await line.body_for()
            for name, choice in ("tool_choice", "required"), ("tool_choice", "none"), ("reasoning_effort", "high"):
                if await line.honours(settings={name: choice}):
                    assert line.body != plain, f"{SETTINGS}: {name}={choice} was dropped"
            if await line.honours(settings={"tool_choice": {"name": "read_tides"}}):
                is_named = line.body.count("read_tides") > line.body.count("find_weather")
                assert is_named, f"{SETTINGS}: the tool that tool_choice names was dropped"

    async def test_an_image_is_sent_or_refused(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("A dot.")) as line:
            image = Image.from_bytes(base64.b64decode(_PNG), "image/png")
            try:
                await line.complete(line.request(Message("user", ("What is this?", image))))
            except ParError as error:
                assert error.category == "unsupported", f"{ASKS}: an image must be sent, or be `unsupported`. {error}"
            else:
                assert line.sent(_PNG), f"{ASKS}: an image was dropped in silence. Send it, or raise `unsupported`"

    async def test_another_providers_state_is_not_sent(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            history = _history("another")
            history[1] = replace(history[1], reasoning="private thought", state="opaque signature")
            await line.ask(line.request(*history), OWN_STATE)
            for text in ("private thought", "opaque signature", "issued_id_0"):
                assert not line.sent(text), f"{OWN_STATE}: the request holds {text!r}"
            assert line.sent("Sleet all day"), f"{ASKS}: the request lacks the result of another provider's tool call"

    async def test_the_request_is_left_unchanged(self, serve: Serve) -> None:
        async with self._line(serve, WantedReply("Sun.")) as line:
            for stream in (False, True):
                settings = {"temperature": 0.5, "max_tokens": 4096, "stop": ["END"]}
                request = line.request(*_history(_NAME), instructions="Be brief.", settings=settings, stream=stream)
                before = repr(request)
                await line.ask(request, ANSWERS)
                assert repr(request) == before, f"{UNCHANGED}: it became {request}"

    async def _check_failure(self, serve: Serve, reply: WantedReply, *categories: str, retryable: bool) -> None:
        async with self._line(serve, reply) as line:
            for stream in (False, True):
                case = f"{reply.failure} with stream={stream}"
                reply.requests.clear()
                try:
                    response = await line.complete(line.request(stream=stream))
                except ParError as error:
                    assert error.code != "provider_failed", f"{FAILS}: {case} raised another exception. {error}"
                    assert error.retryable == retryable, f"{FAILS}: {case} must have retryable={retryable}. {error}"
                    wanted = " or ".join(categories)
                    assert error.category in categories, f"{FAILS}: {case} must have the category {wanted}. {error}"
                    is_overflow = reply.failure == "context_overflow"  # Compaction acts on this code.
                    assert (error.code == "context_overflow") == is_overflow, f"{FAILS}: {case} has code {error.code}"
                    part = reply.failure if reply.failure in _PARTS else None
                    assert error.details.get("refused") == part, f"{FAILS}: {case} must have details['refused'] {part}"
                    wait = error.details.get("retry_after")
                    assert reply.retry_after in (None, wait), (
                        f"{FAILS}: {case} must have details['retry_after'] = {reply.retry_after}, not {wait!r}"
                    )
                else:
                    raise AssertionError(f"{FAILS}: {case} gave a response, {response}")
                assert len(reply.requests) == 1, f"{ONCE}: {case} left {len(reply.requests)} in `reply.requests`"

    async def test_a_rate_limit(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="rate_limit"), "rate_limited", retryable=True)

    async def test_the_wait_that_a_server_asks_for(self, serve: Serve) -> None:
        for reply in WantedReply(failure="rate_limit", retry_after=7), WantedReply(failure="overload", retry_after=41):
            await self._check_failure(serve, reply, "rate_limited", "external_failure", retryable=True)

    async def test_a_refused_key(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="unauthorized"), "permission_denied", retryable=False)

    async def test_an_overload(self, serve: Serve) -> None:
        reply = WantedReply(failure="overload")
        await self._check_failure(serve, reply, "external_failure", "rate_limited", retryable=True)

    async def test_a_bad_request(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="bad_request"), "invalid_input", retryable=False)

    async def test_the_other_refusals(self, serve: Serve) -> None:
        cases: Any = {"server_error": "external_failure", "too_slow": "timeout"}
        cases |= dict.fromkeys(("forbidden", "no_credit"), "permission_denied")
        for failure, category in (cases | dict.fromkeys(("no_model", "too_large", *_PARTS), "invalid_input")).items():
            retryable = category in ("external_failure", "timeout")
            await self._check_failure(serve, WantedReply(failure=failure), category, retryable=retryable)

    async def test_a_context_overflow(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="context_overflow"), "invalid_input", retryable=False)

    async def test_a_broken_stream(self, serve: Serve) -> None:
        reply = WantedReply("This answer never reaches its end.", failure="broken_stream")
        await self._check_failure(serve, reply, "external_failure", retryable=True)

    async def test_cancellation(self, serve: Serve) -> None:
        async with self._line(serve, reply := WantedReply(failure="hang")) as line:
            for stream in (False, True):
                reply.requests.clear()
                call = asyncio.create_task(line.complete(line.request(stream=stream)))
                while not (reply.requests or call.done()):
                    await asyncio.sleep(0.002)
                call.cancel()
                await asyncio.wait([call], timeout=self.timeout / 9)
                assert call.done(), f"{CANCELS}: it went on"
                assert call.cancelled(), f"{CANCELS}: it gave {call.exception() or call.result()!r}"
