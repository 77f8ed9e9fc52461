"""A turn, reduced to the text and the tool calls that a chat client can take."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from par_host import (
    ALL_SCOPES,
    DEFAULT_SCOPE,
    Agent,
    AttemptReset,
    ClientCall,
    Context,
    ParError,
    Run,
    RunResult,
    SessionEvent,
    StepStarted,
    TextDelta,
    ToolFinished,
    ToolResult,
    Usage,
)
from par_plugins.server import views
from par_plugins.server.access import Access
from par_plugins.server.openai.calls import latest_turn, since_results, unpacked
from par_plugins.server.openai.conversations import Conversations
from par_plugins.server.openai.exchange import Exchange, current
from par_plugins.server.openai.request import ClientMessage

MAX_UNSENT = 1_000_000
"""Characters that may wait for a client that does not read."""
FINISH = {"length": "length", "iteration_limit": "length", "refusal": "content_filter"}
_NOT_RUN = ToolResult("The client did not run this tool.", True, "not_started")


@dataclass(frozen=True)
class Answer:
    text: str
    """What was not streamed."""
    finish: str
    usage: Usage | None
    is_refusal: bool
    approvals: list[str]
    calls: Sequence[ClientCall]


class Outbox:
    """Text on its way to a client. The turn never waits for it."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        self.pieces: list[str] = []
        self._taken = self._unsent = 0

    def put(self, text: str) -> None:
        if self._unsent > MAX_UNSENT:
            cause = "The client fell too far behind the answer, so the turn was cancelled."
            raise ParError(cause, category="cancelled", code="client_too_slow", remedy="Read the stream as it comes.")
        self.pieces.append(text)
        self._unsent += len(text)
        self.news.set()

    def take(self) -> str:
        text = "".join(self.pieces[self._taken :])
        self._taken, self._unsent = len(self.pieces), 0
        self.news.clear()
        return text


async def answer(access: Access, conversations: Conversations, exchange: Exchange, outbox: Outbox | None) -> Answer:
    """Run it as a task of its own."""
    current.set(exchange)
    try:
        return await _answer(access, conversations, exchange, outbox)
    except (ParError, asyncio.CancelledError) as error:
        conversations.note_failure(exchange, "".join(outbox.pieces) if outbox else "")
        if isinstance(error, ParError):
            raise views.shown_error(access.caller, error) from None
        raise


async def _answer(access: Access, conversations: Conversations, exchange: Exchange, outbox: Outbox | None) -> Answer:
    """An answer that is validated is never streamed, since an invalid one is corrected afterwards."""
    ctx = access.ctx
    is_typed = exchange.output_schema is not None or ctx.agents.get(exchange.agent).output_type is not None
    live = None if is_typed or any(each.output_validator for each in agents_of(ctx, exchange.agent)) else outbox
    before, usage, is_passed_on = "", None, True
    try:
        result, text = await _turn(ctx, exchange, live)
    except ParError as error:
        if error.code != "session_waiting":
            raise
        await access.resume_turn(exchange.session_id)
        result, text = await _resumed(ctx, exchange, live)
        if result.approvals:
            text, is_passed_on = "Your message was not passed on. ", False
        else:
            if result.status == "waiting":  # The client has passed over its tool calls.
                await ctx.agents.cancel(exchange.session_id, scope=exchange.scope)
            elif not is_typed:  # The approval was decided, and the client has not yet seen the outcome.
                before = f"{text}\n\n" if result.text else ""
            if live and before:
                live.put(before)
                before = ""
            usage, exchange.said_before = None if result.client_calls else result.usage, None
            result, text = await _turn(ctx, exchange, live)
    calls = result.client_calls[: 1 if exchange.one_call else None] if is_passed_on else ()
    streamed, spent = "".join(live.pieces) if live else "", result.usage
    if calls or exchange.resumes:
        events = since_results(await latest_turn(ctx, exchange.session_id, exchange.scope), exchange.answered_calls)
        spent = _spent(events) if exchange.resumes else spent
        text = _preface(events, calls) if calls and not (streamed or is_typed) else text
    if waiting := result.status == "waiting" and not calls:
        text = ("\n\n" if streamed else "") + text + _notice(result)
    elif is_typed:
        text = result.text if result.output is None else to_json(result.output, fallback=str).decode()
    if not calls:
        conversations.note_reply(exchange, streamed + before + text, waiting=waiting)
    finish = "tool_calls" if calls else FINISH.get(result.finish, "stop")
    approvals = [approval.id for approval in result.approvals]
    return Answer(before + text, finish, usage + spent if usage else spent, waiting and is_typed, approvals, calls)


def agents_of(ctx: Context, name: str) -> list[Agent]:
    """The agent, and all to which its turn may pass."""
    known, names = {agent.name: agent for agent in ctx.agents.list()}, [name]
    for each in names:
        targets = [to if isinstance(to, str) else to.agent for to in known[each].handoffs]
        names += [target for target in targets if target in known and target not in names]
    return [known[each] for each in names]


async def _turn(ctx: Context, exchange: Exchange, outbox: Outbox | None) -> tuple[RunResult[Any], str]:
    """The result, and its text unless that was streamed."""
    if exchange.resumes:
        try:
            return await _with_results(ctx, exchange, outbox)
        except ParError as error:
            if not (exchange.has_input and error.code in ("call_answered", "unknown_call")):
                raise
            exchange.resumes, exchange.session_id = [], exchange.otherwise
    input = exchange.messages[exchange.input_at].parts
    # An operator's new session goes to the default scope. Saying so spares the store a search through all.
    is_new = exchange.scope is ALL_SCOPES and exchange.session_id == exchange.fresh
    arguments: dict[str, Any] = {
        "session_id": exchange.session_id,
        "request_id": exchange.request_id,
        "scope": DEFAULT_SCOPE if is_new else exchange.scope,
        "output_type": exchange.output_schema,
        **({"settings": exchange.settings} if exchange.settings else {}),
        **({"client_tools": exchange.tools} if exchange.tools else {}),
    }
    if outbox is None:
        result = await ctx.agents.invoke(exchange.agent, input, **arguments)
        return result, result.text
    async with ctx.agents.stream(exchange.agent, input, **arguments) as run:
        return await _relayed(ctx, exchange, run, outbox)


async def _with_results(ctx: Context, exchange: Exchange, outbox: Outbox | None) -> tuple[RunResult[Any], str]:
    """The request's tools and settings take the place of the last one's. A repeat has the same request id."""
    results: dict[str, Any] = dict.fromkeys(exchange.calls if exchange.has_input else (), _NOT_RUN) | exchange.results
    said = [message for message in exchange.messages[exchange.answered :] if message.role == "user"]
    logged = [event.data for event in exchange.resumes if event.type in ("turn/start", "turn/resume")]
    own = ctx.agents.get(exchange.agent).model_settings
    arguments: dict[str, Any] = {
        "tool_results": {unpacked(id)[0]: result for id, result in results.items()},
        "request_id": exchange.fingerprint(said).hex(),
        "output_type": exchange.output_schema,
        "client_tools": exchange.tools,
        "settings": {name: own.get(name) for data in logged for name in data.get("settings", ())} | exchange.settings,
    }
    since = since_results(exchange.resumes, exchange.answered_calls)
    is_logged = any(event.type == "user/message" and "source" not in event.data for event in since)
    return await _resumed(ctx, exchange, outbox, () if is_logged else said, **arguments)


async def _resumed(
    ctx: Context, exchange: Exchange, outbox: Outbox | None, said: Sequence[ClientMessage] = (), **arguments: Any
) -> tuple[RunResult[Any], str]:
    if not (said or (outbox and hasattr(ctx.agents, "stream_resume"))):
        result = await ctx.agents.resume(exchange.session_id, scope=exchange.scope, **arguments)
        return result, result.text
    async with ctx.agents.stream_resume(exchange.session_id, scope=exchange.scope, **arguments) as run:
        for message in said:
            run.steer(message.parts)
        return await _relayed(ctx, exchange, run, outbox)


async def _relayed(ctx: Context, exchange: Exchange, run: Run, outbox: Outbox | None) -> tuple[RunResult[Any], str]:
    may_go_on = bool(ctx.agents.get(exchange.agent).max_continuations)
    step_spoke, is_withdrawn, gap = False, False, ""
    async for event in run:
        if is_withdrawn:  # Only now, since a guardrail that takes text back has an error of its own.
            break
        if outbox is None:
            continue
        if isinstance(event, TextDelta) and event.text:
            outbox.put(gap + event.text)
            step_spoke, gap = True, ""
        elif isinstance(event, StepStarted | ToolFinished):
            if outbox.pieces and not (may_go_on and isinstance(event, StepStarted)):
                gap = "" if outbox.pieces[-1].endswith("\n\n") else "\n\n"
            if step_spoke := bool(exchange.said_before):
                outbox.put(gap + (exchange.said_before or ""))
                exchange.said_before = gap = ""
        elif isinstance(event, AttemptReset):
            is_withdrawn = step_spoke
    if is_withdrawn:
        raise ParError(
            "The model's answer was withdrawn after part of it had been sent.",
            category="external_failure",
            code="answer_withdrawn",
            remedy="Discard the text and ask again. A request without `stream` is retried unseen.",
        )
    result = await run.result()
    return result, "" if step_spoke or not result.text else gap + result.text


def _spent(events: Sequence[SessionEvent]) -> Usage:
    """Clients add up their requests' usage, so each has only its own part of the turn's."""
    counted = [event for event in events if event.surface_intent == "append" or event.type == "turn/usage"]
    return sum((Usage.from_counts(event.data["usage"]) for event in counted if "usage" in event.data), Usage())


def _preface(events: Sequence[SessionEvent], calls: Sequence[ClientCall]) -> str:
    """What the model said with these calls, or else its question, which is all that a client without tools shows."""
    asking = [event.data for event in events if event.type == "assistant/message" and event.surface_intent == "append"]
    questions = [str(call.arguments.get("question", "")) for call in calls if call.name == "ask_user"]
    return (asking[-1]["content"] if asking else "") or "\n".join(questions)


def _notice(result: RunResult[Any]) -> str:
    calls = ", ".join(f"`{approval.tool}` (approval `{approval.id}`)" for approval in result.approvals)
    return f"The agent is waiting for a person to approve {calls}. Send another message once that is decided."
