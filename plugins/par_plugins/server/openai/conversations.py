"""Which session a request belongs to."""

import hashlib
import time
from contextlib import suppress
from typing import Any

from par_host import Context, ListConversations, ParError, SessionEvent, new_id, now_ms
from par_plugins.server.access import Access
from par_plugins.server.openai.calls import latest_turn, unpacked
from par_plugins.server.openai.exchange import Exchange
from par_plugins.server.openai.request import ClientMessage, invalid

REMEMBERED = 10_000
SEARCHED = 200
"""The conversations of a scope among which a retry looks for a first try that went to another process."""
RETRY_WINDOW = 900
"""Seconds, above the SDKs' default timeout. An older request of the same words is not the one being retried."""


class Conversations:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._ends: dict[bytes, tuple[str, int | None]] = {}
        """By history, the session that ends with it and its length then."""
        self._tries: dict[bytes, tuple[float, str, str]] = {}
        """By request, the time, session and request id of its latest try."""

    async def place(
        self, access: Access, exchange: Exchange, named: str | None, key: str | None, *, is_retry: bool
    ) -> None:
        """Give the exchange its session and request id, and the turn that its tool results are for."""
        asker = named or await _asker(access, exchange)
        is_needed = exchange.results or (is_retry if named else exchange.calls)
        turn = await latest_turn(self._ctx, asker, exchange.scope) if asker and is_needed else []
        if key is not None:  # The id derives from the key alone, so that a retry finds the session in any process.
            digest = hashlib.sha256(f"{exchange.scope!r}\0{key}".encode()).hexdigest()
            exchange.session_id, exchange.request_id = named or f"s_{digest[:24]}", key
        else:
            given = named or (asker if not exchange.results and _waits_for(turn, exchange) else None)
            await self._place(exchange, named, given, turn, is_retry)
        if asker and exchange.results and turn and turn[0].data["agent"] == exchange.agent:
            await access.resume_turn(asker)
            exchange.resumes, exchange.otherwise, exchange.session_id = turn, exchange.session_id, asker
        elif not exchange.has_input:
            if named and turn:
                raise invalid("model", "These tool results are for the turn of another model. Name that one.")
            if exchange.input_at < 0 or not exchange.results.keys() <= {*exchange.calls}:
                remedy = "Send each after the user's message and the assistant's that has its call."
                cause, details = "A tool message answers no call.", {"param": "messages"}
                raise ParError(cause, code="unknown_call", remedy=remedy, details=details)

    async def _place(
        self, exchange: Exchange, named: str | None, given: str | None, turn: list[SessionEvent], is_retry: bool
    ) -> None:
        asked = exchange.output_schema, exchange.settings, exchange.tools, named
        request = exchange.fingerprint(exchange.messages, *asked)
        # The id begins with the request's mark, so that another process knows a retry by its turn.
        mark = f"req_{request.hex()[:16]}"
        if is_retry and (tried := self._tries.get(request)) and time.monotonic() - tried[0] < RETRY_WINDOW:
            _, exchange.session_id, exchange.request_id = tried
        elif is_retry and named and _is_try(turn, mark):
            exchange.session_id, exchange.request_id = named, turn[0].data["request_id"]
        elif is_retry and not named and (found := await self._tried_elsewhere(exchange, mark)):
            exchange.session_id, exchange.request_id = found
        else:
            known = given or await self._continued(exchange)
            exchange.session_id = known or new_id("s")
            exchange.fresh = None if known else exchange.session_id
            exchange.request_id = new_id(mark)
        _remember(self._tries, request, (time.monotonic(), exchange.session_id, exchange.request_id))

    async def _tried_elsewhere(self, exchange: Exchange, mark: str) -> tuple[str, str] | None:
        """Only a retry pays for this, and nothing more is stored."""
        latest = await self._ctx.session_query.query(ListConversations(scope=exchange.scope, limit=SEARCHED))
        for chat in latest.items:
            if now_ms() - chat.active_at >= 1000 * RETRY_WINDOW:
                break
            if not chat.damage and _is_try(turn := await latest_turn(self._ctx, chat.id, chat.scope), mark):
                return chat.id, turn[0].data["request_id"]
        return None

    def note_reply(self, exchange: Exchange, text: str, *, waiting: bool) -> None:
        """A session that waits may be resumed by someone else, and is still this conversation."""
        if waiting or exchange.session:
            seq = exchange.session.seq if exchange.session and not waiting else None
            history = exchange.fingerprint([*exchange.messages, ClientMessage("assistant", (text,))])
            _remember(self._ends, history, (exchange.session_id, seq))

    async def _continued(self, exchange: Exchange) -> str | None:
        """A session is continued once. A second request with the same history is a branch, and gets its own."""
        if end := self._ends.pop(exchange.fingerprint(exchange.messages[: exchange.answered]), None):
            session_id, seq = end
            with suppress(ParError):  # The session may have been deleted.
                if seq in (None, (await self._ctx.sessions.tip(session_id, scope=exchange.scope)).seq):
                    return session_id
        return None


async def _asker(access: Access, exchange: Exchange) -> str | None:
    """The session that made the last calls. One that the caller cannot reach counts as none, as if it were gone."""
    session_id = next(filter(None, (unpacked(id)[1] for id in (*exchange.results, *exchange.calls))), None)
    try:
        await access.chat(exchange.agent, session_id)
    except ParError as error:
        if error.code != "session_not_found":
            raise
        return None
    return session_id


def _is_try(turn: list[SessionEvent], mark: str) -> bool:
    is_recent = bool(turn) and now_ms() - turn[0].time < 1000 * RETRY_WINDOW
    return is_recent and turn[0].data.get("request_id", "").startswith(mark)


def _waits_for(turn: list[SessionEvent], exchange: Exchange) -> bool:
    asked = turn[-1].data.get("client_calls", ()) if turn and turn[-1].type == "turn/wait" else ()
    return not {call["id"] for call in asked}.isdisjoint(unpacked(id)[0] for id in exchange.calls)


def _remember(table: dict[bytes, Any], key: bytes, value: object) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        del table[next(iter(table))]
