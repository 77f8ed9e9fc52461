"""`pii_mask`: keeps personal data from the model and from the log."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from par_host import (
    AttemptReset,
    Citation,
    Context,
    EmbeddingRequest,
    Embeddings,
    File,
    Image,
    LogicalSession,
    Message,
    ModelRequest,
    ModelResponse,
    ParError,
    ReasoningDelta,
    RunContext,
    RunEvent,
    SessionHeader,
    Step,
    TextDelta,
    ToolCallDelta,
    ToolRequest,
    ToolResult,
    ToolSpec,
    Turn,
    plugin,
)
from par_plugins.pii_mask.masker import MaskedStream, Masker
from par_plugins.pii_mask.masking import Mask, Turns

PRIORITY = -200
"""Outermost, since what a wrapper returns is logged."""
BEFORE_RETRIEVAL = 900
"""Plugins search with the input at 1000, and an embedding model must not see it unmasked."""
LAST = 1_000_000
"""For what is logged on the way in, after every other plugin has had its say."""

Kind = Literal["email", "phone", "ssn", "card"]
NextTool = Callable[[ToolRequest], Awaitable[ToolResult]]


class Config(BaseModel):
    kinds: tuple[Kind, ...] = Field(("email", "phone", "ssn", "card"), description="The built-in patterns in use.")
    patterns: tuple[str, ...] = Field((), description="More regular expressions; each is matched within a line.")
    replacement: str = Field("[REDACTED]", description="The plain text that stands in a match's place.")

    @field_validator("patterns")
    @classmethod
    def _compilable(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for number, pattern in enumerate(patterns, 1):
            try:
                re.compile(pattern)
            except (re.error, OverflowError):
                raise ValueError(f"Pattern {number} is not a valid regular expression") from None
        return patterns


@plugin(per_run=True, optional=["documents", "workflows"])
def pii_mask(ctx: Context, config: Config) -> None:
    history, turns = _History(), Turns()
    known: dict[tuple[Masker, str], str] = {}

    def masker(run: RunContext) -> Mask:
        own = ctx.options(run.options, config)
        return Mask((own.kinds, own.patterns, own.replacement), run.scope, turns)

    async def instructions(mask: Mask, text: str) -> str:
        """Instructions are long, and rarely change between steps."""
        if (masked := known.pop(key := (mask.masker, text), None)) is None:
            masked = await mask.text(text)
        known[key] = masked
        if len(known) > 64:
            del known[next(iter(known))]
        return masked

    @ctx.hooks.add(priority=BEFORE_RETRIEVAL)
    @ctx.hooks.add(priority=LAST)
    async def prepare_turn(turn: Turn) -> None:
        mask = masker(turn.run)
        turn.input = await _parts(mask.data, turn.input, strict=True)
        turn.variables = turn.variables and await mask.value(json.loads(json.dumps(turn.variables, default=str)))
        turn.context = [(source, await mask.data(text)) for source, text in turn.context]

    @ctx.hooks.add(priority=LAST)
    async def prepare_step(step: Step) -> None:
        # The turn's instructions reach the log only through the step.
        step.instructions = await instructions(masker(step.run), step.instructions)

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        mask, session = masker(request.run), request.run.session
        if session is None or request.messages is not session.surface.messages:
            request.instructions = await instructions(mask, request.instructions)
            request.messages = [await _message(mask, message, request.tools) for message in request.messages]
        else:
            request.messages = await history.masked(mask, session, request.tools)
        live = None
        if request.stream:
            request.emit = live = _MaskedEmit(mask, request.emit)
        try:
            response = await call_next(request)
        except ParError as error:
            raise await _error(mask, error) from error.__cause__
        if live:
            await live.flush()
        message = await _message(mask, response.message, request.tools)
        return response if message is response.message else replace(response, message=message)

    @ctx.hooks.add(priority=LAST)
    async def wrap_embedding_call(
        request: EmbeddingRequest, call_next: Callable[[EmbeddingRequest], Awaitable[Embeddings]]
    ) -> Embeddings:
        if not request.is_local:
            mask = masker(request.run)
            request.texts = [await mask.data(text) for text in request.texts]
        return await call_next(request)

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_tool_call(call: ToolRequest, call_next: NextTool) -> ToolResult:
        mask = masker(call.run)
        call.arguments = await mask.value(call.arguments)
        try:
            result = await call_next(call)
        except ParError as error:
            raise await _error(mask, error) from error.__cause__
        content = await mask.data(result.content)
        if result.files:
            parts = await _parts(mask.data, result.files)
            content = "\n".join([content, *(part for part in parts if isinstance(part, str))])
            result = replace(result, files=tuple(part for part in parts if not isinstance(part, str)))
        return result if content is result.content else replace(result, content=content)

    def mask_rewritten_arguments() -> None:
        @ctx.hooks.add(priority=LAST)
        async def wrap_tool_call(call: ToolRequest, call_next: NextTool) -> ToolResult:
            mask, given = masker(call.run), call.arguments
            call.arguments = await mask.value(given)
            # The tool gets what a person wrote for it. Only the hooks on the way saw that masked.
            for name, value in call.decided.items():
                [masked] = (await mask.value({name: value})).values()  # The name may say what a number is.
                if masked == value or name not in given:
                    continue
                if given[name] not in (masked, value):
                    text = f"A hook changed the decider's value of {name} while it was masked."
                    return ToolResult(f"{text} The tool was not started.", True, "approval_mismatch")
                call.arguments[name] = value
            return await call_next(call)

    mask_rewritten_arguments()

    async def keep_whole() -> Callable[[str, int], tuple[int, int]]:
        """No pattern would know the halves of a value that lies in two passages."""
        return Masker(config.kinds, config.patterns, config.replacement).whole

    async def mask_inputs(inputs: dict[str, Any], run: RunContext) -> None:
        for name, value in inputs.items():
            [inputs[name]] = (await masker(run).value({name: value})).values()  # The name may say what a number is.

    for hook in keep_whole, mask_inputs:
        with suppress(ParError):  # Each exists only where `documents` or `workflows` has defined it.
            ctx.hooks.has(hook.__name__)
            ctx.hooks.add(hook)


async def _parts(
    mask: Callable[[str], Awaitable[str]], parts: Iterable[str | Image | File], *, strict: bool = False
) -> list[str | Image | File]:
    """Neighbouring texts are joined if a value spans them."""
    masked: list[str | Image | File] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        if not is_text:
            masked += [await _file(mask, part, strict) if isinstance(part, File) else part for part in group]
            continue
        texts = [str(part) for part in group]
        each = [await mask(text) for text in texts]
        whole = await mask("".join(texts)) if len(texts) > 1 else each[0]
        masked += each if whole == "".join(each) else [await mask("".join(each)) if each != texts else whole]
    return masked


async def _file(mask: Callable[[str], Awaitable[str]], file: File, strict: bool) -> str | File:
    """A document with something to hide gives way to its masked text. One that cannot be read never passes."""
    name = await mask(file.name)
    try:
        text = await file.text() if file.is_document else ""
        if (masked := await mask(text)) != text:
            return file.with_text(masked, name[:255])
        return file if name == file.name else File.from_bytes(await file.read(), file.media_type, name[:255])
    except ParError as error:
        if strict or error.retryable or error.code == "storage_failure":
            error.remedy = f"{error.remedy} pii_mask lets no document pass unread."
            raise
        return f"(A file was withheld, since it cannot be checked for personal data: {error.code}.)"


async def _message(mask: Mask, message: Message, tools: Sequence[ToolSpec]) -> Message:
    content = tuple(await _parts(mask.text if message.role == "assistant" else mask.data, message.content))
    reasoning, state = message.reasoning and await mask.text(message.reasoning), message.state
    calls = [
        replace(
            call,
            name=call.name if any(tool.name == call.name for tool in tools) else await mask.text(call.name),
            arguments=await mask.data(call.arguments),
        )
        for call in message.tool_calls
    ]
    if state and (reasoning != message.reasoning or await mask.data(state) != state):
        state = None  # It may be signed, and a server refuses a signed block that was changed.
    cited = [
        Citation(await mask.text(c.url), await mask.text(c.title), await mask.text(c.text)) for c in message.citations
    ]
    masked = replace(
        message, content=content, reasoning=reasoning, tool_calls=tuple(calls), state=state, citations=tuple(cited)
    )
    return message if masked == message else masked


async def _error(mask: Mask, error: ParError) -> ParError:
    error.message, error.remedy = await mask.data(error.message), error.remedy and await mask.data(error.remedy)
    error.args = tuple(await mask.value(error.args))
    return error


class _History:
    """A session may hold messages from before the mask. Each is looked at once, unless it has something to hide."""

    def __init__(self) -> None:
        self._clean_below: dict[tuple[Masker, SessionHeader], int] = {}

    async def masked(self, mask: Mask, session: LogicalSession, tools: Sequence[ToolSpec]) -> Sequence[Message]:
        surface, key = session.surface, (mask.masker, session.header)
        checked, clean_below = self._clean_below.pop(key, 0), session.seq
        logged, seqs = surface.messages, list(surface.seqs)
        messages, is_clean = list(logged), True
        for position in [position for position, seq in enumerate(seqs) if seq >= checked]:
            if (masked := await _message(mask, messages[position], tools)) is not messages[position]:
                messages[position], clean_below, is_clean = masked, min(clean_below, seqs[position]), False
        self._clean_below[key] = clean_below
        if len(self._clean_below) > 4096:
            del self._clean_below[next(iter(self._clean_below))]
        return logged if is_clean else messages


class _MaskedEmit:
    def __init__(self, mask: Mask, emit: Callable[[RunEvent], None]) -> None:
        self._mask, self._emit = mask, emit
        self._text = MaskedStream(mask.masker, lambda text: emit(TextDelta(text)), mask.long)
        self._reasoning = MaskedStream(mask.masker, lambda text: emit(ReasoningDelta(text)), mask.long)

    def __call__(self, event: RunEvent) -> None:
        if isinstance(event, TextDelta):
            self._text.add(event.text)
        elif isinstance(event, ReasoningDelta):
            self._reasoning.add(event.text)
        elif not isinstance(event, ToolCallDelta):  # Escapes could hide a match, so arguments are masked only whole.
            if isinstance(event, AttemptReset):
                self._text.take()
                self._reasoning.take()
            self._emit(event)

    async def flush(self) -> None:
        if text := await self._mask.text(*self._reasoning.take()):
            self._emit(ReasoningDelta(text))
        if text := await self._mask.text(*self._text.take()):
            self._emit(TextDelta(text))
