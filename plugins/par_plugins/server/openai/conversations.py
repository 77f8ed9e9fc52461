"""Which session a request belongs to. Two people behind one token may say the same, and must not share one."""

import hashlib
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from par_host import Context, ListConversations, ParError, SearchSessions, SessionEvent, SessionHeader, new_id, now_ms
from par_plugins.server.access import Access
from par_plugins.server.openai.calls import latest_turn, unpacked
from par_plugins.server.openai.exchange import Exchange
from par_plugins.server.openai.request import ClientMessage, invalid
from par_plugins.server.views import CLIENT

REMEMBERED = 10_000
SEARCHED = 200
"""The conversations of a scope among which a retry looks for a first try that went to another process."""
RETRY_WINDOW = 900
"""Seconds, above the SDKs' default timeout. An older request of the same words is not the one being retried."""
LOST_ANSWER_WINDOW = 10
"""Seconds, above the SDKs' longest pause before a retry."""
COMPARED = 20
"""The conversations that are read to see whether another has the same history. With more alike, one is assumed to."""


@dataclass(slots=True)
class _End:
    """The session that ended with a history. It is None if the history does not tell whose that is."""

    session_id: str | None = None
    seq: int | None = None
    """Its length then, or None if it waits."""
    knows_more: bool = False
    """Whether the model sees more in it than the client does."""
    is_continued: bool = False


@dataclass(slots=True)
class _Try:
    time: float
    session_id: str
    taken_at: float = -1
    """The seq at which a retry took up its turn. Infinite once a client has been sent any of the answer."""


class Conversations:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._ends: dict[bytes, _End] = {}
        """By history."""
        self._tries: dict[str, _Try] = {}
        """By request id."""

    async def place(
        self, access: Access, exchange: Exchange, named: str | None, key: str | None, *, is_retry: bool
    ) -> None:
        """Give the exchange its session and request id, and the turn that its tool results are for."""
        asker = named or await _asker(access, exchange)
        exchange.is_named = named is not None
        is_needed = exchange.results or (exchange.calls and not named)
        turn = await latest_turn(self._ctx, asker, exchange.scope) if asker and is_needed else []
        if key is not None:  # The id derives from the key alone, so that a retry finds the session in any process.
            digest = hashlib.sha256(f"{exchange.scope!r}\0{key}".encode()).hexdigest()
            exchange.session_id, exchange.request_id = named or f"s_{digest[:24]}", key
        else:
            given = named or (asker if not exchange.results and _waits_for(turn, exchange) else None)
            await self._place(exchange, named, asker, given, is_retry)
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
        self, exchange: Exchange, named: str | None, asker: str | None, given: str | None, is_retry: bool
    ) -> None:
        asked = exchange.output_schema, exchange.settings, exchange.tools, named
        # The id begins with the request's mark, so that any process knows a retry by its turn.
        mark = f"req_{exchange.fingerprint(exchange.messages, *asked).hex()[:16]}"
        end = self._ends.get(exchange.fingerprint(exchange.messages[: exchange.answered])) or _End()
        if is_retry and (found := await self._retried(exchange, mark, named, asker, end)):
            exchange.request_id, exchange.session_id, exchange.taken_at = found
        else:
            known = given or await self._continued(exchange, end)
            exchange.session_id = known or new_id("s")
            exchange.fresh = None if known else exchange.session_id
            exchange.request_id = new_id(mark)
        _remember(self._tries, exchange.request_id, _Try(time.monotonic(), exchange.session_id, exchange.taken_at))

    async def _retried(
        self, exchange: Exchange, mark: str, named: str | None, asker: str | None, end: _End
    ) -> tuple[str, str, int] | None:
        """The request id and session of the try that a retry goes on with, and the seq at which it does."""
        since = time.monotonic() - RETRY_WINDOW
        recent = [(id, each) for id, each in reversed(self._tries.items()) if id.startswith(mark) and each.time > since]
        tries = {id: each.session_id for id, each in recent[:SEARCHED]}
        if asker or exchange.has_user or (recent and recent[0][1].session_id == end.session_id):
            tries = tries or await self._logged_tries(exchange, mark, named)
            return next(((id, session_id, -1) for id, session_id in tries.items()), None)
        return await self._anonymous_try(exchange, mark, tries)

    async def _logged_tries(self, exchange: Exchange, mark: str, named: str | None) -> dict[str, str]:
        """Sessions by request id, the latest first. Only a retry pays for this, and nothing more is stored."""
        since, tries = now_ms() - 1000 * RETRY_WINDOW, {}
        if named:
            sessions = [(named, exchange.scope)]
        else:
            latest = await self._ctx.session_query.query(ListConversations(scope=exchange.scope, limit=SEARCHED))
            sessions = [(chat.id, chat.scope) for chat in latest.items if chat.active_at > since and not chat.damage]
        for id, scope in sessions:
            if _request_of(turn := await latest_turn(self._ctx, id, scope)).startswith(mark) and turn[0].time > since:
                tries[_request_of(turn)] = id
        return tries

    async def _anonymous_try(self, exchange: Exchange, mark: str, tries: dict[str, str]) -> tuple[str, str, int] | None:
        """Any try may be a stranger's, so a retry gets a turn that has answered nobody, and gets it alone.

        An answer counts as lost on its way to this client only if it is the sole try's, and was given just now.
        """
        has_acted, since = False, now_ms() - 1000 * LOST_ANSWER_WINDOW
        fresh_answers: dict[str, str | None] = {}
        async with aclosing(self._stopped(exchange, mark, tries)) as turns:
            async for id, session_id, turn in turns:
                is_answered = any(e.type == "turn/wait" or e.data.get("status") == "completed" for e in _states(turn))
                if not is_answered and turn[-1].seq > (self._tries[id].taken_at if id in self._tries else -1):
                    return id, session_id, turn[-1].seq
                has_acted |= any(event.type == "tool/result" or event.data.get("approvals") for event in turn)
                fresh_answers[id] = session_id if is_answered and _states(turn)[-1].time > since else None
        if len(fresh_answers.keys() | tries.keys()) == 1:
            for id, answered_in in fresh_answers.items():
                if answered_in:
                    return id, answered_in, -1
        if has_acted:
            raise ParError(
                "An identical request has called tools and was answered. It may have been this one, or another user's.",
                code="request_conflict",
                remedy="Send it anew to run it again. With `user` or an `Idempotency-Key`, a retry gets its answer.",
            )
        return None

    async def _stopped(
        self, exchange: Exchange, mark: str, tries: dict[str, str]
    ) -> AsyncGenerator[tuple[str, str, list[SessionEvent]]]:
        """The turns of these tries, then of other processes' tries, and last of those that it had to wait for."""
        running, scope = {}, exchange.scope
        for is_own in True, False:
            for id, session_id in (tries if is_own else await self._logged_tries(exchange, mark, None)).items():
                if _request_of(turn := await latest_turn(self._ctx, session_id, scope)) != id:
                    continue
                if _states(turn)[-1].type in ("turn/start", "turn/resume"):
                    running[id] = session_id
                else:
                    yield id, session_id, turn
        for id, session_id in running.items():  # One whose client has left is about to be cancelled.
            async with self._ctx.sessions.exclusive(session_id, scope=scope):
                turn = await latest_turn(self._ctx, session_id, scope)
            if _request_of(turn) == id:
                yield id, session_id, turn

    def note_failure(self, exchange: Exchange, streamed: str) -> None:
        """A front end keeps the text that it was sent. Without any, the turn is free for the next retry."""
        if streamed:
            self.note_reply(exchange, streamed, is_whole=False)
        elif (tried := self._tries.get(exchange.request_id)) and tried.taken_at == exchange.taken_at:
            tried.taken_at = -1

    def note_reply(self, exchange: Exchange, text: str, *, waiting: bool = False, is_whole: bool = True) -> None:
        """A session that waits may be resumed by someone else, and is still this conversation."""
        if tried := self._tries.get(exchange.request_id):
            tried.taken_at = math.inf
        history = exchange.fingerprint([*exchange.messages, ClientMessage("assistant", (text,))])
        end, id, session = self._ends.get(history), exchange.session_id, exchange.session
        # A named session may hold much that is not in this history.
        if (end and end.session_id != id) or not is_whole or (exchange.is_named and not exchange.has_user):
            end = None
        elif waiting:
            end = _End(id)
        elif session:
            knows_more = any(m.role == "tool" or m.source not in (None, CLIENT) for m in session.surface.messages)
            end = _End(id, session.seq, knows_more)
        _remember(self._ends, history, end or _End())

    async def _continued(self, exchange: Exchange, end: _End) -> str | None:
        """A session is continued once. A second request with the same history is a branch, and gets its own."""
        if end.session_id and not end.is_continued:
            end.is_continued = True
            with suppress(ParError):  # The session may have been deleted.
                tip = await self._ctx.sessions.tip(end.session_id, scope=exchange.scope)
                is_in_doubt = end.knows_more and not exchange.has_user
                if end.seq in (None, tip.seq) and not (is_in_doubt and await self._may_have_twin(tip.header)):
                    return end.session_id
        return None

    async def _may_have_twin(self, session: SessionHeader) -> bool:
        """Another process, or this one before a restart, may have given the same reply to the same messages."""
        read, scope = self._ctx.sessions.read, session.scope
        events = await read(session.id, scope=scope)
        said = {*_texts(events, "user/message"), *_texts(events, "assistant/message")[-1:]}
        longest = max(said, key=len)
        words = [word for word in longest.split() if len(word) <= 200] or [longest[:200]]
        clue = " ".join(words[:: len(words) // 100 + 1])  # From all of it, since a template may fill its start.
        alike = await self._ctx.session_query.query(SearchSessions(clue, scope=scope, limit=COMPARED))
        if alike.cursor or session.id not in [hit.id for hit in alike.items]:
            return True
        for hit in alike.items:
            if hit.id != session.id:
                theirs = await read(hit.id, scope=scope)
                if said <= {*_texts(theirs, "user/message"), *_texts(theirs, "assistant/message")}:
                    return True
        return False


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


def _request_of(turn: list[SessionEvent]) -> str:
    return str(turn[0].data.get("request_id", "")) if turn else ""


def _states(turn: list[SessionEvent]) -> list[SessionEvent]:
    return [event for event in turn if event.type in ("turn/start", "turn/resume", "turn/wait", "turn/end")]


def _texts(events: Sequence[SessionEvent], type: str) -> list[str]:
    """Of the messages that a client has too."""
    own = [event for event in events if event.type == type and event.surface_intent == "append"]
    contents = [event.data["content"] for event in own if "source" not in event.data]
    parts = [[content] if isinstance(content, str) else content for content in contents]
    return [" ".join(part.strip() for part in each if isinstance(part, str)) for each in parts]


def _waits_for(turn: list[SessionEvent], exchange: Exchange) -> bool:
    asked = turn[-1].data.get("client_calls", ()) if turn and turn[-1].type == "turn/wait" else ()
    return not {call["id"] for call in asked}.isdisjoint(unpacked(id)[0] for id in exchange.calls)


def _remember(table: dict[Any, Any], key: bytes | str, value: object) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        del table[next(iter(table))]
