"""What a post means for its chat: a new turn, an edit, a regeneration, more of a turn, or only another look at one."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from par_host import Context, DetachedRun, HttpExchange, ParError, check_name, now_ms
from par_host.toolkit import Transcript
from par_plugins.chat_ui.history import JOINED, Asked, History, Request, digest, ids_of
from par_plugins.chat_ui.posts import Part, Post, invalid

Locks = WeakValueDictionary[tuple[object, str], asyncio.Lock]
_UNFINISHED = ("running", "waiting", "interrupted")


@dataclass
class Following:
    turn: int
    """The seq of its start."""
    run: DetachedRun | None
    """None for a turn that later ones have followed."""
    since: int = -1
    """The seq of the wait up to which the client has seen it."""


class Chat:
    """One request to one chat. Each call of a service comes after the exchange's check for it."""

    def __init__(self, ctx: Context, exchange: HttpExchange, agent: str, post: Post) -> None:
        self.ctx, self.exchange, self.agent, self.post = ctx, exchange, exchange.agent(agent), post
        self.id, self.scope, self._log = check_name("chat id", post.chat), exchange.scope, History(None)
        declared = {"ask_user", *(tool.name for tool in self.agent.client_tools)}
        self._tools = [tool for tool in post.tools if str(tool.get("name")) not in declared] or None

    async def take(self, locks: Locks) -> Following:
        """Twins take turns here, so that the second finds what the first began. Elsewhere, request ids tell them."""
        async with locks.setdefault((self.scope, self.id), asyncio.Lock()):
            await self._read()
            post = self.post
            # A resume may leave out the answer that it is about, and so end with a message that is not new.
            is_resume = post.intent is None and post.decisions and self._log.find(post.message_id)
            return await (self._take_answers() if post.input is None or is_resume else self._take_message(post.input))

    async def rejoin(self) -> Following | None:
        """None if no turn runs or waits."""
        await self._read()
        log = self._log
        return await self._follow(log.turn) if log.turn is not None and log.status in _UNFINISHED else None

    async def _read(self) -> None:
        try:
            await self.exchange.read_conversation(self.id)
        except ParError as error:
            if error.code != "session_not_found":
                raise
            return
        tip = await self.ctx.sessions.tip(self.id, scope=self.scope)
        self.scope, self._log = tip.header.scope, History(tip)
        await self._log.read(self.ctx)

    async def _take_message(self, parts: Sequence[Part]) -> Following:
        post, log = self.post, self._log
        if not any(not isinstance(part, str) or part.strip() for part in parts) and post.intent != "regenerate":
            raise ParError("The message is empty.", code="empty_input", remedy="Say something.")
        content = [part if isinstance(part, str) else part.digest for part in parts]
        request = Request(digest(post.message_id), digest(post.attempt or post.intent), digest(self.id, content))
        asked = log.find(post.message_id)
        if (turn := self._repeated(request, asked)) is not None:
            return await self._follow(turn)
        intent, request_id = post.intent, request.id(log.turn)
        if asked and intent in (None, "send"):
            text = "\n".join(part for part in parts if isinstance(part, str))
            is_same = asked.request.input == request.input if asked.request else asked.text == text
            if intent == "send" and not is_same:
                raise _conflict()
            is_open = asked.turn == log.turn and log.status in (*_UNFINISHED, "failed")
            if is_same and asked.turn is not None and (intent or is_open):
                if not intent:
                    await self.exchange.resume_turn(self.id)
                    await self.ctx.runs.append(self.id, [(JOINED, {"request_id": request_id})], scope=self.scope)
                return await self._follow(asked.turn)
            intent = "regenerate" if is_same else "edit"
        await self.exchange.chat(self.agent.name, self.id)
        arguments: dict[str, Any] = {"scope": self.scope, "request_id": request_id}
        if asked and intent == "regenerate":
            await self.exchange.regenerate(self.id, self.agent.name)
            if asked != log.asked[-1]:  # The regeneration drops the later messages, once nothing has refused it.
                arguments["message_id"] = asked.id
                self.exchange.agent(asked.agent or self.agent.name)  # The exchange has checked only the last one's.
            if log.status in _UNFINISHED:
                await self._check_again(asked)
                await self._rewind(None)
            run = await self.ctx.conversations.start_regenerate(self.id, agent=self.agent.name, **arguments)
        else:
            arguments |= {"session_id": self.id, "client_tools": self._tools, "on_busy": "interrupt"}
            if asked and hasattr(self.ctx.agents, "check_input"):  # An edit that is refused must drop nothing.
                await self.ctx.agents.check_input(self.agent.name, parts, **arguments)
            await (self._rewind(asked) if asked else self._leave_wait())
            run = await self.ctx.agents.start(self.agent.name, parts, **arguments)
        self.exchange.goes_on(self.id)
        return Following(run.cursor, run)

    def _repeated(self, request: Request, asked: Asked | None) -> int | None:
        """The turn that this very request has begun already."""
        post, log = self.post, self._log
        if (first := log.requests.get((request.message, request.attempt))) is None:
            return None
        turn, is_same = first[0], first[1] == request.input or post.intent == "regenerate"
        stands = asked is not None and asked.turn == turn
        if post.attempt is None:  # Two wishes for a new answer look alike, and so do two edits to one text.
            if not (stands and is_same and (post.intent == "edit" or (turn, log.status) == (log.turn, "running"))):
                return None
            stands = turn == log.turn
        if not is_same:
            raise _conflict()
        if not stands:
            cause = "This request was served, and the conversation has since moved on."
            raise ParError(cause, code="request_superseded", remedy="Load the chat again, or send a new message.")
        return turn

    async def _check_again(self, asked: Asked) -> None:
        """A regeneration that the hooks or guardrails refuse must not cancel a turn."""
        if hasattr(self.ctx.agents, "check_input"):
            read = partial(self.ctx.sessions.read, self.id, scope=self.scope)
            [said] = await read(asked.seq, asked.seq + 1)
            start = {} if asked.turn is None else (await read(asked.turn, asked.turn + 1))[0].data
            kept: dict[str, Any] = {name: start.get(name) for name in ("options", "variables")}
            parts = Transcript.input_of(said)
            await self.ctx.agents.check_input(self.agent.name, parts, session_id=self.id, scope=self.scope, **kept)

    async def _rewind(self, to: Asked | None) -> None:
        await self.exchange.rewind_conversation(self.id)
        if self._log.status in _UNFINISHED:
            run = await self.ctx.agents.attach(self.id, scope=self.scope)
            if run.cursor == self._log.turn:  # A twin on another server may have begun a later one.
                await self._check_wait_is_own()
                await run.cancel()
        if to:
            await self.ctx.conversations.rewind(self.id, to.id, scope=self.scope)

    async def _check_wait_is_own(self) -> None:
        """A user may walk away from a question to them, but must not undo a request to others by accident."""
        for id in self._log.awaited()[0]:
            approval = await self.ctx.approvals.get(id, scope=self.scope)
            if approval.status == "pending" and not self.exchange.may_decide(approval):
                cause = "The chat is waiting for someone else's decision."
                raise ParError(cause, code="session_waiting", remedy="Wait for it, or cancel the turn.")

    async def _leave_wait(self) -> None:
        """The new turn ends the one that waits. What the client has answered meanwhile is stored first."""
        await self._check_wait_is_own()
        if any((decision := self.post.decisions.get(id)) and decision.approved for id in self._log.awaited()[0]):
            raise invalid("A new message would stop the call that this request approves.", "Send the decision first.")
        await self._decide()
        if results := self._results():
            await self._resume(results, settings={"tool_choice": "none"})

    async def _take_answers(self) -> Following:
        post, log = self.post, self._log
        asked = log.find(post.message_id)
        turn, since = asked.turn if asked else log.turn, -1
        if turn is None:
            cause = "The chat has no turn to go on with, and the last message is not a user's."
            raise ParError(cause, code="nothing_to_resume", remedy="Send a message.")
        for start, wait in log.waits:
            approvals, calls = ids_of(wait)
            if start >= turn and (post.decisions.keys() & approvals or post.results.keys() & calls):
                turn, since = start, wait.seq
        if post.decisions and since < 0:
            cause = f"This turn has no approval {min(post.decisions)[:100]!r}."
            raise ParError(cause, code="approval_not_found", remedy="Use the id that the stream gave.")
        if turn == log.turn:
            await self._decide()
        following = await self._follow(turn)
        following.since = since
        return following

    async def _decide(self) -> None:
        exchange, allowed = self.exchange, []
        for id in self._log.awaited()[0]:
            if not (decision := self.post.decisions.get(id)):
                continue
            approval = await self.ctx.approvals.get(id, scope=self.scope)
            if approval.status == "pending" and (decision.approved is not None or exchange.may_decide(approval)):
                await exchange.decide(id, decision.arguments, True)
                allowed.append((id, decision))
        for id, decision in allowed:
            try:
                await self.ctx.approvals.decide(
                    id,
                    approve=bool(decision.approved),
                    by=exchange.caller.name,
                    roles=exchange.caller.roles,
                    reason=decision.reason or "",
                    arguments=decision.arguments,
                    scope=self.scope,
                )
            except ParError as error:
                if error.code not in ("already_decided", "approval_expired"):  # The stream shows what stands.
                    raise

    def _results(self) -> dict[str, Any]:
        return {id: self.post.results[id] for id in self._log.awaited()[1] if id in self.post.results}

    async def _follow(self, turn: int) -> Following:
        """A turn that can go on does so here, whichever server began it."""
        ctx, log = self.ctx, self._log
        if turn != log.turn:
            return Following(turn, None)
        approvals = [await ctx.approvals.get(id, scope=self.scope) for id in log.awaited()[0]]
        is_due = bool(log.tip and log.tip.wake_at is not None and log.tip.wake_at <= now_ms())
        can_go_on = log.status == "failed" or any(each.status != "pending" for each in approvals)
        if (results := self._results()) or (can_go_on and not is_due):
            return Following(turn, await self._resume(results))
        if is_due and not ctx.sessions.get(self.id, scope=self.scope):
            with suppress(ParError):  # A caller who may not take it over may still watch.
                await self.exchange.resume_turn(self.id)
                await ctx.runs.adopt(self.id, scope=self.scope)
                self.exchange.goes_on(self.id)
        run = await ctx.agents.attach(self.id, scope=self.scope)
        return Following(turn, run if run.cursor == turn else None)

    async def _resume(self, results: Mapping[str, Any], **more: Any) -> DetachedRun:
        await self.exchange.resume_turn(self.id)
        if results:
            more |= {"tool_results": results, "request_id": f"ui:{digest(*results)}"}
        run = await self.ctx.agents.start_resume(self.id, scope=self.scope, client_tools=self._tools, **more)
        self.exchange.goes_on(self.id)
        return run


def _conflict() -> ParError:
    cause = "The message was sent before under this id, with other content."
    return ParError(cause, code="request_conflict", remedy="Give each message, and each run, an id of its own.")
