"""The response to a chat request, whole or as server-sent events. The turn lasts only as long as its client."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from par_host import ParError, Usage, new_id
from par_plugins.server import bodies, errors
from par_plugins.server.openai.answering import Answer, Outbox
from par_plugins.server.openai.calls import packed
from par_plugins.server.openai.exchange import Exchange


class Completion(Response):
    def __init__(
        self,
        exchange: Exchange,
        answer: Callable[[Outbox | None], Coroutine[Any, Any, Answer]],
        *,
        stream: bool,
        include_usage: bool,
        keep_alive: float,
    ) -> None:
        super().__init__()
        self._exchange, self._answer, self._include_usage = exchange, answer, include_usage
        self._outbox, self._keep_alive = Outbox() if stream else None, keep_alive
        self._about = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": exchange.agent}

    @property
    def _names(self) -> dict[str, str]:
        return {"x-session-id": self._exchange.session_id, "x-request-id": self._exchange.request_id}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = asyncio.create_task(self._answer(self._outbox))
        try:
            await bodies.while_connected(Request(scope, receive), self._reply(turn, scope, receive, send))
        finally:
            turn.cancel()
            await asyncio.gather(turn, return_exceptions=True)

    async def _reply(self, turn: asyncio.Task[Answer], scope: Scope, receive: Receive, send: Send) -> None:
        """A stream opens only with its first text, so that an earlier failure has a status of its own."""
        if outbox := self._outbox:
            turn.add_done_callback(lambda _: outbox.news.set())
            await self._news(outbox)
            if outbox.pieces or not turn.done() or not turn.exception():
                await self._stream(turn, outbox, send)
                return
        await asyncio.wait([turn])
        if isinstance(answer := _outcome(turn), ParError):
            response = errors.error_response("/v1/chat/completions", answer)
            # A retry may reach another process, which would run the tools again unless it finds the turn.
            if self._exchange.used_tools and not self._exchange.resumes:
                response.headers["x-should-retry"] = "false"
        else:
            message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None, **_text(answer)}
            if answer.calls:
                message |= {"content": answer.text or None, "tool_calls": self._calls(answer)}
            choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": answer.finish}
            body = {**self._about, "object": "chat.completion", "choices": [choice], "usage": _usage(answer.usage)}
            response = Response(bodies.to_json({**body, **_approvals(answer)}), media_type="application/json")
        response.headers.update(self._names)
        await response(scope, receive, send)

    async def _stream(self, turn: asyncio.Task[Answer], outbox: Outbox, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        kind = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        headers = [(name.encode(), value.encode()) for name, value in {**kind, **self._names}.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # The role shares a write with the first text, and the rest of a text's chunk is encoded only once.
        opening = self._delta({"role": "assistant", "content": ""})
        before, _, after = self._delta({"content": ""}).rpartition('""')
        while True:
            is_over, text = turn.done(), outbox.take()
            news = f"{before}{json.dumps(text)}{after}" if text else "" if is_over else ": keep-alive\n\n"
            if opening or news:
                await write(opening + news)
                opening = ""
            if is_over:
                break
            if not turn.done():
                await self._news(outbox)
        if isinstance(answer := _outcome(turn), ParError):
            await write(_event(errors.described_for_openai(answer)), more=False)
            return
        rest = self._delta(_text(answer)) if answer.text else ""
        for index, call in enumerate(self._calls(answer)):
            rest += self._delta({"tool_calls": [{"index": index, **call}]})
        rest += self._delta({}, answer.finish, **_approvals(answer))
        if self._include_usage:
            rest += self._chunk([], usage=_usage(answer.usage))
        await write(rest + "data: [DONE]\n\n", more=False)

    def _calls(self, answer: Answer) -> list[dict[str, Any]]:
        return [
            {
                "id": packed(call.id, self._exchange.session_id),
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in answer.calls
        ]

    def _delta(self, delta: dict[str, Any], finish: str | None = None, **more: Any) -> str:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish}], **more)

    def _chunk(self, choices: list[Any], **more: Any) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return _event({**self._about, "object": "chat.completion.chunk", "choices": choices, **usage, **more})

    async def _news(self, outbox: Outbox) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive):
                await outbox.news.wait()


def _outcome(turn: asyncio.Task[Answer]) -> Answer | ParError:
    try:
        return turn.result()
    except ParError as error:
        return error
    except Exception as error:
        return errors.unexpected(error)


def _event(data: object) -> str:
    return f"data: {bodies.to_json(data)}\n\n"


def _text(answer: Answer) -> dict[str, str]:
    return {"refusal" if answer.is_refusal else "content": answer.text}


def _approvals(answer: Answer) -> dict[str, list[str]]:
    return {"approvals": answer.approvals} if answer.approvals else {}


def _usage(usage: Usage | None) -> dict[str, Any] | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
