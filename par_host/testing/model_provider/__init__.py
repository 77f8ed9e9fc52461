"""The contract of a model provider."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    suppress,
)
from dataclasses import replace
from email.utils import formatdate
from typing import Any, TypeAlias
from urllib.parse import unquote

import pytest

from par_host import Citation, File, Host, Message, ParError, ToolCall, Usage
from par_host.testing.contract import Contract
from par_host.testing.model_provider.probe import (
    ANSWERS,
    ASKS,
    BROKEN,
    CANCELS,
    CAPABILITIES,
    FAILS,
    FAILURES,
    IMAGES,
    KEY,
    MORE_FAILURES,
    NAME,
    OWN_STATE,
    PNG,
    SETTINGS,
    UNCHANGED,
    Probe,
)
from par_host.testing.model_provider.serving import Table, WantedReply, serve_http

__all__ = ["ModelProviderContract", "WantedReply", "serve_http"]

Serve: TypeAlias = Callable[[WantedReply], Table | AbstractContextManager[Table] | AbstractAsyncContextManager[Table]]

_UNICODE = 'Grüße, 世界 👩\u200d🚀\u2028 "quoted" \\ \n\ndata: [DONE]\n '
_FILES = {"pdf": ("application/pdf", b"%PDF-1.4\n1 0 obj<</Type/Page>>endobj\n%%EOF\n")}
_FILES |= {"audio": ("audio/wav", b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0@\x1f\0\0\1\0\x08\0data\0\0\0\0")}
_CATEGORIES = {"rate_limited": "rate_limited", "timeout": "timeout"}
_CATEGORIES |= dict.fromkeys(("authentication_failed", "permission_denied", "quota_exceeded"), "permission_denied")
_CATEGORIES |= dict.fromkeys(("server_error", "tool_use_failed", "invalid_response"), "external_failure")
_CATEGORIES |= {"unknown_finish_reason": "external_failure"}
_RETRIED = "rate_limited", "timeout", "server_error", "tool_use_failed", "invalid_response"
_CALLS = (
    ToolCall("find_weather", '{"city_name": "Oslo"}', provider_id="issuedID1"),
    ToolCall("read_tides", provider_id="issuedID2"),
    ToolCall("read_tides", '{"depth_unit": "cubits"}', provider_id="issuedID3"),
)


def _roles(value: Any, text: str, role: str = "") -> Iterator[str]:
    """The nearest `role` around each place of the text."""
    if isinstance(value, Mapping):
        role, value = str(value.get("role", role)).lower(), list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _roles(item, text, role)
    elif isinstance(value, str) and text in value:
        yield role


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
    capabilities: Collection[str] = ()
    """What else the provider does and the fake server acts out, such as "reasoning". Each adds checks."""
    dialects: Mapping[str, Collection[str]] = {}
    """Other ways in which a server may say the same, by `reply.dialect`, each with the capabilities that it lacks."""

    @pytest.fixture
    def serve(self) -> Serve:
        """A function that takes a `WantedReply` and sets up a fake server to answer so. `serve_http` makes one.

        It returns the provider's table, or a context manager, sync or async, that gives the table.
        """
        pytest.fail(f"{type(self).__name__} needs a `serve` fixture. par_host.testing.serve_http makes one.")

    def _can(self, dialect: str) -> set[str]:
        lacks = set(self.dialects.get(dialect, ()))
        unknown = {*self.capabilities, *lacks} - CAPABILITIES
        assert not unknown, f"{min(unknown)!r} is no capability. These are: {', '.join(sorted(CAPABILITIES))}"
        return set(self.capabilities) - lacks

    def _in_dialects(self, reply: WantedReply, *needs: str) -> Iterator[WantedReply]:
        """The reply in each dialect that has what it needs, without the parts that this dialect lacks."""
        for dialect in dict.fromkeys(("", *self.dialects)):
            if (can := self._can(dialect)).issuperset(needs):
                blank: dict[str, Any] = {"reasoning": "", "state": "", "citations": (), "request_id": ""}
                usage = replace(reply.usage, **{name: 0 for name in Usage.TOKENS[2:] if name not in can})
                lacking = {name: value for name, value in blank.items() if name not in can}
                yield replace(reply, dialect=dialect, usage=usage, requests=[], paths=[], **lacking)

    @asynccontextmanager
    async def _probe(self, serve: Serve, reply: WantedReply, *other_mounts: str) -> AsyncIterator[Probe]:
        async with AsyncExitStack() as stack:
            table = serve(reply)
            if isinstance(table, AbstractAsyncContextManager):
                table = await stack.enter_async_context(table)
            elif isinstance(table, AbstractContextManager):
                table = stack.enter_context(table)
            can = self._can(reply.dialect)
            mounts = dict.fromkeys((NAME, *other_mounts), {**table, "api_key": KEY} if "api_key" in can else table)
            tree = {"providers": mounts, "plugins": {"retry": {"enabled": False}}}
            yield Probe(await stack.enter_async_context(Host.from_dict(tree)), reply, self.model, can)

    async def _check_answers(self, serve: Serve, wanted: WantedReply, *needs: str) -> None:
        for reply in self._in_dialects(wanted, *needs):
            async with self._probe(serve, reply) as probe:
                for stream in (False, True):
                    await probe.check_answer(stream)

    async def test_text(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("It will rain in Oslo."))
        await self._check_answers(serve, WantedReply("I cannot help with that.", finish="refusal"), "refusal")

    async def test_reasoning_and_citations(self, serve: Serve) -> None:
        sources = Citation("https://a.example/", "Forecast", "Sleet."), Citation("https://b.example/", "", " Gales.")
        await self._check_answers(serve, WantedReply("Sleet. Gales.", reasoning=_UNICODE, citations=sources))

    async def test_unicode_and_white_space(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply(_UNICODE))

    async def test_a_tool_call(self, serve: Serve) -> None:
        call = ToolCall("find_weather", '{"city_name": "Oslo"}', provider_id="id_1")
        await self._check_answers(serve, WantedReply(tool_calls=(call,), finish="tool_calls"))

    async def test_parallel_tool_calls_after_a_text(self, serve: Serve) -> None:
        cities = enumerate(["Lima", _UNICODE, "Lima"])
        calls = tuple(ToolCall("find_weather", json.dumps({"city_name": c}), provider_id=f"id_{n}") for n, c in cities)
        await self._check_answers(serve, WantedReply("Let me look.", calls, finish="tool_calls"))
        await self._check_answers(serve, WantedReply(tool_calls=_CALLS, finish="tool_calls"))

    async def test_usage(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("Yes.", usage=Usage(123_456, 789, 100_000, 2_000, 55)))
        for usage in Usage(), Usage(11, 0), Usage(0, 7):
            await self._check_answers(serve, WantedReply("Yes.", usage=usage), "no_usage")

    async def test_an_answer_that_was_cut_off(self, serve: Serve) -> None:
        await self._check_answers(serve, WantedReply("It will ra", finish="length"))
        calls = _CALLS[2], replace(_CALLS[0], arguments=BROKEN)
        await self._check_answers(serve, WantedReply(tool_calls=calls, finish="length"), "broken_arguments")

    async def test_concurrent_calls_keep_apart(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("One answer for each of the callers.")) as probe:
            calls = [probe.check_answer(stream=number % 4 > 0) for number in range(8)]
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

    async def test_the_whole_conversation_is_sent(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            history = _history(NAME)
            texts = [message.text for message in history]
            for stream in (False, True):
                await probe.body_for(*history, instructions="Answer briefly.", stream=stream)
                for text in ("Answer briefly.", *texts, "Oslo", "Lima"):
                    assert probe.sent(text), f"{ASKS}: the request lacks {text!r}"
                found = sorted(texts, key=probe.place)
                assert found == texts, f"{ASKS}: the messages are out of order: {found}"

    async def test_each_message_keeps_its_role(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            first, answer, last = _history(NAME)[0], Message("assistant", ("To Oslo.",)), Message("user", ("Why?",))
            body = await probe.body_for(first, answer, last)
            with suppress(ValueError):  # It need not be JSON.
                for message, wrong in (answer, {"user", "system"}), (last, {"assistant", "model", "system"}):
                    roles = wrong.intersection(_roles(json.loads(body), message.text))
                    assert not roles, f"{ASKS}: the {message.role}'s message has the role {min(roles)!r}"
            other = await probe.body_for(first, replace(answer, role="user"), last)
            assert body != other, f"{ASKS}: the request does not tell the assistant's words from the user's"

    async def test_each_result_is_tied_to_its_call(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            history = _history(NAME)
            body = await probe.body_for(*history)
            counts = body.count("call_0"), body.count("issued_id_0")
            assert counts != (1, 1), f"{ASKS}: a call and its result have different ids"
            history[2:4] = replace(history[2], call_id="call_1"), replace(history[3], call_id="call_0")
            assert body != await probe.body_for(*history), f"{ASKS}: the request does not tie a result to its call"

    async def test_a_failed_call_is_told_from_one_that_succeeded(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            body = await probe.body_for(*(history := _history(NAME)))
            history[3] = replace(history[3], is_error=False)
            assert body != await probe.body_for(*history), (
                f"{ASKS}: it drops `is_error`. Put it in the text, if need be"
            )

    async def test_an_output_schema_is_sent_or_refused(self, serve: Serve) -> None:
        schema: Any = {"type": "object", "properties": {"wind_force": {"type": "string", "enum": ["gale"]}}}
        schema |= {"required": ["wind_force"]}
        async with self._probe(serve, WantedReply('{"wind_force": "gale"}')) as probe:
            for stream in (False, True):
                if response := await probe.honours(output_schema=schema, stream=stream):
                    assert "gale" in response.message.text, f"{SETTINGS}: the `output_schema` was not enforced"
                    for text in ("wind_force", "gale", "find_weather"):
                        assert probe.sent(text), f"{SETTINGS}: with an `output_schema`, the request lacks {text!r}"
            if await probe.honours(output_schema={**schema, "additionalProperties": {"type": "string"}}):
                assert probe.sent("wind_force"), f"{SETTINGS}: an `output_schema` with free keys was dropped"

    async def test_every_tool_is_sent_whole(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            for stream in (False, True):
                await probe.body_for(stream=stream)
                labels = [text for tool in probe.request().tools for text in (tool.name, tool.description)]
                for text in (*labels, "city_name", "required", "depth_unit", "fathoms"):
                    assert probe.sent(text), f"{ASKS}: the request's tools lack {text!r}"
            if "too_many_tools" in probe.can:
                tools = [replace(probe.request().tools[0], name=f"tool_{number}") for number in range(1000)]
                with pytest.raises(ParError) as refusal:
                    await probe.complete(probe.request(tools=tools))
                assert refusal.value.code == "too_many_tools", f"{FAILS}: 1,000 tools gave {refusal.value.code}"

    async def test_the_model_is_named(self, serve: Serve) -> None:
        async with self._probe(serve, reply := WantedReply("Sun.")) as probe:
            said = await probe.body_for() + unquote("".join(reply.paths))
            assert self.model in said, f"{ASKS}: neither the body nor `reply.paths` names the model {self.model!r}"
            assert f"{NAME}/{self.model}" not in said, f"{ASKS}: send `request.model_name`, which has no prefix"

    async def test_a_setting_takes_effect_or_is_refused(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun. HALT Rain.")) as probe:
            for stream in (False, True):
                for name, value in ("temperature", 0.375), ("top_p", 0.625), ("max_tokens", 3217), ("temperature", 0):
                    plain = await probe.body_for(stream=stream)
                    if await probe.honours(settings={name: value}, stream=stream):
                        assert probe.sent(str(value)) and probe.body != plain, f"{SETTINGS}: {name}={value} was dropped"
            if response := await probe.honours(settings={"stop": ["HALT"]}):
                assert probe.sent("HALT") or "Rain" not in response.message.text, f"{SETTINGS}: stop was dropped"
            plain = await probe.body_for()
            for name, choice in ("tool_choice", "required"), ("tool_choice", "none"), ("reasoning_effort", "high"):
                if await probe.honours(settings={name: choice}):
                    assert probe.body != plain, f"{SETTINGS}: {name}={choice} was dropped"
            if await probe.honours(settings={"tool_choice": {"name": "read_tides"}}):
                is_named = probe.body.count("read_tides") > probe.body.count("find_weather")
                assert is_named, f"{SETTINGS}: the tool that tool_choice names was dropped"

    async def test_tools_can_be_withheld_or_hosted(self, serve: Serve) -> None:
        for reply in self._in_dialects(WantedReply("Sun.")):
            async with self._probe(serve, reply) as probe:
                plain = await probe.body_for()
                withheld = await probe.body_for(tools=(), withheld_tools=probe.request().tools)
                assert withheld != plain, f"{ASKS}: withheld tools are offered like any others"
                await probe.honours(tools=(), settings={"tool_choice": "auto"})
                if "web_search" in probe.can:
                    searching = await probe.body_for(settings={"tools": ["web_search"]})
                    assert searching != plain and probe.sent("read_tides"), (
                        f"{SETTINGS}: web_search must join the tools"
                    )
                if "reasoning" in probe.can and await probe.honours(settings={"reasoning_effort": "none"}):
                    assert probe.body != plain, f"{SETTINGS}: reasoning_effort=none was dropped"

    async def test_an_image_is_sent_or_refused(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("A dot.")) as probe:
            await probe.check_part("an image", PNG, Message("user", ("What is this?", IMAGES[0])))
            history = _history(NAME)[:4]
            history[2] = replace(history[2], content=("What is this?", IMAGES[0]))
            await probe.check_part("a tool's image", PNG, *history)
        for name, (media_type, data) in _FILES.items():
            message = Message("user", ("What is this?", File.from_bytes(data, media_type)))
            for reply in self._in_dialects(WantedReply("Nothing."), name):
                async with self._probe(serve, reply) as probe:
                    await probe.check_part(name, base64.b64encode(data).decode(), message)

    async def test_a_history_with_gaps_is_sent(self, serve: Serve) -> None:
        for reply in self._in_dialects(WantedReply("Sun.")):
            async with self._probe(serve, reply) as probe:
                history = [*_history("another"), Message("assistant"), *_history(NAME)[:1]]
                call = ToolCall(
                    "read_tides", BROKEN if "broken_arguments" in probe.can else "{}", "call_2", "issued_id_2"
                )
                for each in call, replace(call, id="call_3"):  # Some servers number their calls afresh in each answer.
                    history += [Message("assistant", tool_calls=(each,), provider=NAME)]
                    history += [Message("tool", (f"Ebb at {each.id[-1]}",), call_id=each.id)]
                await probe.body_for(*history)
                for text in [message.text for message in history]:
                    assert probe.sent(text), f"{ASKS}: a history with empty answers lacks {text!r}"

    async def test_what_a_server_issued_goes_back_to_it_alone(self, serve: Serve) -> None:
        wanted = WantedReply("Wait.", _CALLS, finish="tool_calls", reasoning="Ask the station", state="c2lnbmF0dXJl")
        thought = WantedReply("Sleet.", reasoning=wanted.reasoning)
        for reply in *self._in_dialects(wanted), *self._in_dialects(thought, "reasoning_echo"):
            issued = {"reasoning_echo": reply.reasoning, "state": reply.state}
            issued["call_ids"] = "issuedID3" * bool(reply.tool_calls)
            issued = {name: text for name, text in issued.items() if text and name in self._can(reply.dialect)}
            async with self._probe(serve, reply, *["another"] * bool(issued)) as probe:
                counts = []
                for stream in (False, True):
                    answer = await probe.check_answer(stream)
                    results = [Message("tool", ("Sleet",), call_id=call.id) for call in answer.tool_calls]
                    request = probe.request(*probe.request().messages, answer, *results or [Message("user", ("Why?",))])
                    await probe.ask(request, ASKS)
                    counts.append({name: probe.body.count(text) for name, text in issued.items()})
                    for name, text in issued.items():
                        assert probe.sent(text), f"{ASKS}: with {name}, the next request must hold {text!r}"
                assert counts[0] == counts[1], f"{ASKS}: a streamed answer goes back unlike a plain one: {counts}"
                if issued:
                    await probe.ask(replace(request, model=f"another/{self.model}"), OWN_STATE)
                    assert not any(map(probe.sent, issued.values())), f"{OWN_STATE}: another mount got {probe.body}"

    async def test_another_providers_state_is_not_sent(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            history = _history("another")
            history[1] = replace(history[1], reasoning="private thought", state="opaque signature")
            await probe.ask(probe.request(*history), OWN_STATE)
            for text in ("private thought", "opaque signature", "issued_id_0"):
                assert not probe.sent(text), f"{OWN_STATE}: the request holds {text!r}"
            assert probe.sent("Sleet all day"), f"{ASKS}: the request lacks the result of another provider's tool call"

    async def test_the_request_is_left_unchanged(self, serve: Serve) -> None:
        async with self._probe(serve, WantedReply("Sun.")) as probe:
            for stream in (False, True):
                settings = {"temperature": 0.5, "max_tokens": 4096, "stop": ["END"]}
                request = probe.request(*_history(NAME), instructions="Be brief.", settings=settings, stream=stream)
                before = repr(request)
                await probe.ask(request, ANSWERS)
                assert repr(request) == before, f"{UNCHANGED}: it became {request}"

    async def _check_failure(
        self, serve: Serve, wanted: WantedReply, *categories: str, retryable: bool, needs: Collection[str] = ()
    ) -> list[ParError]:
        errors = []
        for reply in self._in_dialects(replace(wanted, request_id="req_7"), *needs):
            can = self._can(reply.dialect)
            echo = f" Key: {KEY}" * ("api_key" in can) + f"\n\x1b[2J{' and so on' * 300}" * ("error_words" in can)
            async with self._probe(serve, replace(reply, echo=echo)) as probe:
                errors += [await probe.check_failure(each, *categories, retryable=retryable) for each in (False, True)]
        return errors

    async def _check_code(self, serve: Serve, reply: WantedReply, *needs: str) -> None:
        code = (FAILURES | MORE_FAILURES).get(reply.failure, "")
        category = _CATEGORIES.get(code, "invalid_input")
        await self._check_failure(serve, reply, category, retryable=code in _RETRIED, needs=needs)

    async def test_a_rate_limit(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="rate_limit"), "rate_limited", retryable=True)

    async def test_the_wait_that_a_server_asks_for(self, serve: Serve) -> None:
        for reply in WantedReply(failure="rate_limit", retry_after=7), WantedReply(failure="overload", retry_after=41):
            await self._check_failure(serve, reply, "rate_limited", "external_failure", retryable=True)
        waits = [({"retry-after-ms": "1500", "retry-after": "2"}, 1.5, 0.0), ({"retry-after": "0"}, 0, 0)]
        waits += [({"retry-after": formatdate(time.time() + 86400, usegmt=True)}, 86400, 3600)]
        waits += [({"retry-after-ms": "soon", "retry-after": "-5"}, -1, 0)]
        for headers, seconds, leeway in waits:
            reply = WantedReply(failure="rate_limit", more_headers=headers)
            for error in await self._check_failure(
                serve, reply, "rate_limited", retryable=True, needs=["retry_headers"]
            ):
                wait = error.details.get("retry_after", -1)
                assert abs(wait - seconds) <= leeway, f"{FAILS}: {headers} gave the details {error.details}"
        for reply, category, retryable in (
            (WantedReply(failure="bad_request", more_headers={"x-should-retry": "true"}), "invalid_input", True),
            (WantedReply(failure="rate_limit", more_headers={"x-should-retry": "false"}), "rate_limited", False),
        ):
            await self._check_failure(serve, reply, category, retryable=retryable, needs=["retry_headers"])

    async def test_a_refused_key(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="unauthorized"), "permission_denied", retryable=False)

    async def test_an_overload(self, serve: Serve) -> None:
        reply = WantedReply(failure="overload")
        await self._check_failure(serve, reply, "external_failure", "rate_limited", retryable=True)

    async def test_a_bad_request(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="bad_request"), "invalid_input", retryable=False)

    async def test_the_other_refusals(self, serve: Serve) -> None:
        for failure in sorted(FAILURES.keys() - {"rate_limit", "overload", "bad_request", "unauthorized"}):
            await self._check_code(serve, WantedReply(failure=failure))
        for failure in MORE_FAILURES:
            for setting in ("top_p", "max_tokens") if failure == "setting" else [""]:
                await self._check_code(serve, WantedReply("It will rain.", failure=failure, setting=setting), failure)

    async def test_a_context_overflow(self, serve: Serve) -> None:
        await self._check_failure(serve, WantedReply(failure="context_overflow"), "invalid_input", retryable=False)

    async def test_a_broken_stream(self, serve: Serve) -> None:
        reply = WantedReply("This answer never reaches its end.", failure="broken_stream")
        await self._check_failure(serve, reply, "external_failure", retryable=True)
        reply = WantedReply(failure="no_answer")
        await self._check_failure(serve, reply, "external_failure", retryable=True, needs=["no_answer"])
        failures: Any = "rate_limit", "server_error", "bad_request", "unauthorized", "context_overflow"
        for failure in failures:
            await self._check_code(serve, WantedReply("It will rain.", failure=failure, late=True), "late_errors")

    async def test_cancellation(self, serve: Serve) -> None:
        async with self._probe(serve, reply := WantedReply(failure="hang")) as probe:
            for stream in (False, True):
                reply.requests.clear()
                call = asyncio.create_task(probe.complete(probe.request(stream=stream)))
                while not (reply.requests or call.done()):
                    await asyncio.sleep(0.002)
                call.cancel()
                await asyncio.wait([call], timeout=self.timeout / 9)
                assert call.done(), f"{CANCELS}: it went on"
                assert call.cancelled(), f"{CANCELS}: it gave {call.exception() or call.result()!r}"
