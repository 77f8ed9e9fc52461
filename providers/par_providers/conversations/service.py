"""The conversations service."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from par_host import (
    DEFAULT_SCOPE,
    AgentService,
    AnyScope,
    ChatMessage,
    Context,
    DetachedRun,
    File,
    Image,
    ListConversations,
    ListSessions,
    Page,
    ParError,
    Run,
    RunResult,
    SessionEvent,
    SessionInfo,
    SessionTip,
)
from par_host.toolkit import Transcript
from par_providers.conversations import history, labels

_WARM = 16
"""So many transcripts are kept, so that paging and polling read only what is new."""
_PATIENCE = 5
"""Seconds for which a rewind waits for a holder that is no turn."""


class Conversations:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._sessions = ctx, ctx.sessions
        self._warm: dict[tuple[str, str], tuple[Transcript, Sequence[SessionEvent]]] = {}

    async def get(self, id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> SessionInfo:
        return await self._info(id, (await self._tip(id, scope)).header.scope)

    async def messages(
        self,
        id: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        limit: int = 200,
        cursor: str | None = None,
        backward: bool = False,
    ) -> Page[ChatMessage]:
        if type(limit) is not int or not 1 <= limit <= 1000:
            raise ParError("The `limit` is not valid.", remedy="Give a whole number from 1 to 1000.")
        if cursor is not None and not (isinstance(cursor, str) and re.fullmatch(r"[0-9]{1,15}", cursor)):
            cause = "The cursor does not come from a page of messages."
            raise ParError(cause, code="invalid_cursor", remedy="Start again without one.")
        tip = await self._tip(id, scope)
        entries = (await self._transcript(tip)).entries
        at = len(entries) if backward else 0
        if cursor is not None:
            at = bisect_left(entries, int(cursor), key=lambda entry: entry.message.seq)
        start, stop = (max(at - limit, 0), at) if backward else (at, at + limit)
        edge = start if backward else stop
        following = str(entries[edge].message.seq) if 0 < edge < len(entries) else None
        return Page([self._readable(entry.message, tip) for entry in entries[start:stop]], following)

    def _readable(self, message: ChatMessage, tip: SessionTip) -> ChatMessage:
        """Each caller gets files of its own, so that a transcript never holds the bytes that one of them reads."""
        if not (message.files or any(call.files for call in message.tool_calls)):
            return message
        read = partial(self._sessions.read_file, tip.header.id, scope=tip.header.scope)

        def bound(files: Sequence[Image | File]) -> tuple[Image | File, ...]:
            return tuple([File.from_part(each.to_part(), read) if isinstance(each, File) else each for each in files])

        calls = tuple([replace(call, files=bound(call.files)) if call.files else call for call in message.tool_calls])
        return replace(message, files=bound(message.files), tool_calls=calls)

    async def create(
        self,
        id: str | None = None,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        messages: Sequence[Any] = (),
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> SessionInfo:
        described, imported = labels.events_of(title, metadata, {}), history.parsed(messages)
        session = await history.store(self._ctx, id, scope, imported, described)
        return await self._info(session.id, session.header.scope)

    async def update(
        self,
        id: str,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> SessionInfo:
        info = await self.get(id, scope=scope)
        if not (events := labels.events_of(title, metadata, info.metadata)):
            return info
        await self._ctx.runs.append(id, events, scope=info.scope)
        return await self._info(id, info.scope)

    async def rewind(self, id: str, message_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        tip = await self._tip(id, scope)
        _check_rests(id, tip.status)
        async with self._sessions.exclusive(id, scope=tip.header.scope, wait=_PATIENCE) as session:
            _check_rests(id, session.turn.status if session.turn else None)
            transcript = await self._transcript(await self._tip(id, tip.header.scope))
            if not (entry := next((it for it in reversed(transcript.entries) if it.message.id == message_id), None)):
                cause = f"The conversation {id!r} has no message {repr(message_id)[:80]}."
                raise ParError(cause, code="message_not_found", remedy="Give the id of one that `messages` lists.")
            session.append("session/rewound", await transcript.rewind(session, entry.start), status="completed")

    async def regenerate(self, id: str, **arguments: Any) -> RunResult[Any]:
        return await self._agents.resume(id, regenerate=True, **arguments)

    def stream_regenerate(self, id: str, **arguments: Any) -> AbstractAsyncContextManager[Run]:
        return self._agents.stream_resume(id, regenerate=True, **arguments)

    async def start_regenerate(self, id: str, **arguments: Any) -> DetachedRun:
        return await self._agents.start_resume(id, regenerate=True, **arguments)

    @property
    def _agents(self) -> AgentService:
        if self._ctx.agents is None:
            raise ParError("This host has no agents.", category="unsupported", remedy="Enable [services.agents].")
        return self._ctx.agents

    async def _tip(self, id: str, scope: AnyScope) -> SessionTip:
        tip = await self._sessions.tip(id, scope=scope)
        if tip.header.kind != "conversation":
            cause = f"The session {id!r} is of the kind {tip.header.kind!r}."
            raise ParError(cause, code="not_a_conversation", remedy="Name a conversation.")
        return tip

    async def _info(self, id: str, scope: str) -> SessionInfo:
        for info in (await self._ctx.session_query.query(ListSessions(scope=scope, ids=[id]))).items:
            return info
        raise ParError(f"There is no session {id!r}.", code="session_not_found", remedy="Check its id and its scope.")

    async def _transcript(self, tip: SessionTip) -> Transcript:
        """One that is being brought up to date is out of the cache, so no two tasks feed it."""
        header = tip.header
        read = partial(self._sessions.read, header.id, scope=header.scope)
        transcript, last = self._warm.pop(key := (header.scope, header.id), (None, ()))
        # The session may have been made again, or have lost events that were never stored.
        if not (transcript and transcript.header == header and await read(transcript.seq - 1, transcript.seq) == last):
            transcript, last = Transcript(header), ()
        if transcript.seq < tip.seq:
            await transcript.read(read, tip.seq)
            last = await read(max(transcript.seq - 1, 0), transcript.seq)
        if transcript.seq:
            self._warm[key] = transcript, last
            if len(self._warm) > _WARM:
                del self._warm[next(iter(self._warm))]
        return transcript

    async def list(
        self,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[SessionInfo]:
        request = ListConversations(scope=scope, metadata=metadata, limit=limit, cursor=cursor)
        return await self._ctx.session_query.query(request)


def _check_rests(id: str, status: str | None) -> None:
    if status == "running":
        cause, remedy = f"A turn of {id!r} is running, or was cut off.", "Let it end, or cancel it."
        raise ParError(cause, category="timeout", code="session_busy", retryable=True, remedy=remedy)
    if status == "waiting":
        cause = f"The session {id!r} is waiting for a decision or a client's result."
        raise ParError(cause, code="session_waiting", remedy="Resume it with that, or cancel it.")
