"""One provider under test, and what the suite demands of each of its answers and errors."""

import json
from collections.abc import Container
from copy import deepcopy
from typing import Any

from par_host import Host, Image, Message, ModelRequest, ModelResponse, ParError, ToolCall, ToolSpec
from par_host.testing.model_provider.serving import WantedReply

ANSWERS = "The promise of answers (a response is what the server said, whether plain or streamed)"
DELTAS = "The promise of deltas (those of a streamed call add up to its text)"
ASKS = "The promise of requests (the server is told all of the conversation)"
SETTINGS = "The promise of settings (each takes effect, or the call fails as `unsupported`)"
OWN_STATE = "Promise 7 (a provider's ids and opaque state go back only to the provider that issued them)"
FAILS = "The promise of failures (each is a ParError, retryable only if the same request could succeed later)"
ONCE = "The promise of one attempt (retrying is a wrapper's job)"
CANCELS = "The promise of cancellation (a call ends at once, and CancelledError passes unchanged)"
UNCHANGED = "The promise to leave the request unchanged (a wrapper may send it again)"

NAME = "under_test"
KEY = "key-of-the-contract-suite"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
IMAGES = Image(f"data:image/png;base64,{PNG}"), Image("data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=")
BROKEN = '{"city_name": "Os'
PARTS = "image", "text", "state", "schema", "tool", "setting"
FAILURES: dict[Any, str] = {
    "rate_limit": "rate_limited",
    "too_slow": "timeout",
    "too_large": "request_too_large",
    "unauthorized": "authentication_failed",
    "forbidden": "permission_denied",
    "no_credit": "quota_exceeded",
    "no_model": "unknown_model",
    "overload": "server_error",
    "server_error": "server_error",
    **dict.fromkeys(("bad_request", *PARTS[:4]), "invalid_request"),
}
"""The code of each failure that every fake server acts out."""
MORE_FAILURES: dict[Any, str] = {
    "conflict": "server_error",
    "no_path": "not_found",
    "redirect": "redirected",
    "retired_model": "unknown_model",
    "insufficient_quota": "quota_exceeded",
    "low_credit": "quota_exceeded",
    "tool_use_failed": "tool_use_failed",
    "unknown_finish": "unknown_finish_reason",
    "garbled": "invalid_response",
    **dict.fromkeys(("tool", "second_image", "setting"), "invalid_request"),
}
"""Each of these is a capability."""
CAPABILITIES = {
    *("reasoning", "state", "citations", "refusal", "call_ids", "broken_arguments", "text_deltas", "call_deltas"),
    *("cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "no_usage", "reasoning_echo", "pdf", "audio"),
    *("web_search", "error_codes", "error_words", "status", "provider_code", "request_id", "param", "api_key"),
    *("late_errors", "retry_headers", "no_answer", "too_many_tools", *MORE_FAILURES),
}
_SCHEMA = {"type": "object", "properties": {"city_name": {"type": "string"}}, "required": ["city_name"]}
_OTHER_SCHEMA = {"type": "object", "properties": {"depth_unit": {"type": "string", "enum": ["fathoms", "cubits"]}}}


class Probe:
    """The provider, with a server behind it that answers as `reply` says."""

    def __init__(self, host: Host, reply: WantedReply, model: str, can: Container[str]) -> None:
        self.complete, self._reply, self._model = host.providers.complete, reply, model
        self.can = can

    def request(self, *messages: Message, **fields: Any) -> ModelRequest:
        tools = [ToolSpec("find_weather", "Tells the weather.", deepcopy(_SCHEMA))]
        history = list(messages) or [Message("user", ("Hello?",))]
        tools.append(ToolSpec("read_tides", "Gives the tide table.", deepcopy(_OTHER_SCHEMA)))
        return ModelRequest(f"{NAME}/{self._model}", history, **{"tools": tools, **fields})

    async def ask(self, request: ModelRequest, promise: str) -> ModelResponse:
        try:
            return await self.complete(request)
        except ParError as error:
            raise AssertionError(f"{promise}: the call failed. {error}") from error

    async def check_answer(self, stream: bool) -> Message:
        events: list[Any] = []
        response = await self.ask(self.request(stream=stream, emit=events.append), ANSWERS)
        reply, message, can = self._reply, response.message, self.can
        case = f"with stream={stream}{self._where}"
        optional = {
            "reasoning": (message.reasoning, reply.reasoning),
            "citations": (message.citations, reply.citations),
            "call_ids": ([it.provider_id for it in message.tool_calls], [it.provider_id for it in reply.tool_calls]),
        }
        for what, got, wanted in (
            ("role", message.role, "assistant"),
            ("text", message.text, reply.text),
            ("tool calls", _calls(message.tool_calls), _calls(reply.tool_calls)),
            ("finish", response.finish, reply.finish),
            ("usage", response.usage, reply.usage if reply.usage.total_tokens else None),
            *[(name, *pair) for name, pair in optional.items() if name in can],
        ):
            assert got == wanted, f"{ANSWERS}: {case}, the {what} must be {wanted!r}, not {got!r}"
        for kind, whole in ("text", reply.text), ("reasoning", reply.reasoning):
            texts = [event.text for event in events if event.type == f"{kind}_delta"]
            if stream and (whole or kind == "text"):
                assert "".join(texts) == whole, f"{DELTAS}: {case}, they gave {texts!r} for {whole!r}"
                assert len(texts) != 1 or "text_deltas" not in can, f"{DELTAS}: {case}, the {kind} came in one piece"
        pieces = [it for it in events if it.type == "tool_call_delta"]
        for call in message.tool_calls if pieces or (stream and "call_deltas" in can) else ():
            shown = "".join(it.text for it in pieces if (it.call_id, it.name) == (call.id, call.name))
            is_blank = not shown and call.arguments == "{}"
            assert is_blank or shown == call.arguments, f"{DELTAS}: {case}, they gave {shown!r} for {call}"
        return message

    async def check_failure(self, stream: bool, *categories: str, retryable: bool) -> ParError:
        reply = self._reply
        case = f"{reply.failure}{' inside a 200' * reply.late} with stream={stream}{self._where}"
        reply.requests.clear()
        asked = [Message("user", ("Compare these.", *IMAGES))] if reply.failure == "second_image" else []
        settings = {"top_p": 0.5, "max_tokens": 4096} if reply.setting else {}
        try:
            response = await self.complete(self.request(*asked, stream=stream, settings=settings))
        except ParError as error:
            assert error.code != "provider_failed", f"{FAILS}: {case} raised another exception. {error}"
            assert error.retryable == retryable, f"{FAILS}: {case} must have retryable={retryable}. {error}"
            wanted = " or ".join(categories)
            assert error.category in categories, f"{FAILS}: {case} must have the category {wanted}. {error}"
            self._check_details(error, f"{FAILS}: {case}")
            assert len(reply.requests) == 1, f"{ONCE}: {case} left {len(reply.requests)} in `reply.requests`"
            return error
        raise AssertionError(f"{FAILS}: {case} gave a response, {response}")

    def _check_details(self, error: ParError, case: str) -> None:
        reply, failure = self._reply, self._reply.failure or ""
        is_overflow = failure == "context_overflow"  # Compaction acts on this code.
        assert (error.code == "context_overflow") == is_overflow, f"{case} has code {error.code}"
        code = (FAILURES | MORE_FAILURES).get(failure) if "error_codes" in self.can else None
        assert code in (None, error.code), f"{case} must have the code {code}, not {error.code}"
        wanted: dict[str, Any] = {"refused": failure if failure in PARTS else None}
        wanted |= {"retry_after": reply.retry_after} if reply.retry_after else {}
        wanted |= {"setting": reply.setting} if reply.setting else {}
        wanted |= {"refused": "image", "part": IMAGES[1].digest} if failure == "second_image" else {}
        if reply.status != 200:
            said = reply.error["error"]
            known = {"status": reply.status, "provider_code": failure, "request_id": reply.request_id}
            wanted |= {key: it for key, it in {**known, "param": said.get("param")}.items() if key in self.can}
            words = said["message"].removesuffix(reply.echo).rstrip(".").split(" at ")[0]  # APIs word a place freely.
            words, told = reply.headers.get("location", words), error.message
            is_line = words in told and told.isprintable() and len(told) < 2000 and "</" not in told
            assert is_line or "error_words" not in self.can, (
                f"{case} must quote {words!r} in one short, plain line. {error}"
            )
        for key, value in wanted.items():
            got = error.details.get(key)
            assert got == value, f"{case} must have details[{key!r}] = {value!r}, not {got!r}"
        assert KEY not in f"{error} {error.details}", f"{case} shows the API key"

    @property
    def _where(self) -> str:
        return f" in the dialect {self._reply.dialect!r}" if self._reply.dialect else ""

    async def check_part(self, name: str, data: str, *messages: Message) -> None:
        """`data` is the part in base64, and "What is this?" stands beside it."""
        try:
            await self.complete(self.request(*messages))
        except ParError as error:
            assert name not in self.can, f"{ASKS}: {name} is among the capabilities, and was refused. {error}"
            assert error.category == "unsupported", f"{ASKS}: {name} must be sent, or be `unsupported`. {error}"
        else:
            assert self.sent(data), f"{ASKS}: {name} was dropped in silence. Send it, or raise `unsupported`"
            assert self.sent("What is this?"), f"{ASKS}: the text beside {name} was dropped"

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


def _calls(calls: tuple[ToolCall, ...]) -> list[tuple[str, Any]]:
    """Arguments are compared as values, since some servers send an object and not its text."""
    try:
        return [(call.name, BROKEN if call.arguments == BROKEN else json.loads(call.arguments)) for call in calls]
    except (TypeError, ValueError):
        raise AssertionError(f"{ANSWERS}: arguments must be the JSON text that the server sent: {calls}") from None
