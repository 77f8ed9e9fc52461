"""`think_tag_strip`: moves the reasoning that a model writes between tags out of its text."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, Field

from par_host import (
    AttemptReset,
    Context,
    Image,
    ModelRequest,
    ModelResponse,
    ReasoningDelta,
    RunEvent,
    TextDelta,
    plugin,
)

PRIORITY = 10


class Config(BaseModel):
    tags: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9_:|-]+$")], ...] = Field(
        ("think", "reasoning"), min_length=1, description="Tag names, without angle brackets. Case counts."
    )
    keep_reasoning: bool = Field(True, description="False discards what stood between the tags.")


@plugin
def think_tag_strip(ctx: Context, config: Config) -> None:
    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        own = ctx.options(request.run.options, config)
        if request.stream:
            request.emit = live = _Splitter(own, request.emit)
            response = await call_next(request)
            live.finish()
        else:
            response = await call_next(request)
        message = response.message
        if "<" not in (text := message.text) or not _tags(own.tags)[0].search(text):
            return response
        whole = _Splitter(own, lambda event: None)
        whole(TextDelta(text))
        whole.finish()
        text, others = "".join(whole.text), [part for part in message.content if not isinstance(part, str)]
        content: tuple[str | Image, ...] = (text, *others) if text else tuple(others)
        reasoning = message.reasoning + "".join(whole.reasoning)
        return replace(response, message=replace(message, content=content, reasoning=reasoning))


@lru_cache(maxsize=64)
def _tags(names: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str]]:
    """A pattern for the tags, and every way that one can begin."""
    tags = [f"<{slash}{name}>" for name in names for slash in ("", "/")]
    beginnings = frozenset(tag[:end] for tag in tags for end in range(1, len(tag)))
    return re.compile(f"({'|'.join(map(re.escape, tags))})"), beginnings


class _Splitter:
    """An `emit` that sorts text into text and reasoning. It holds back only what may be the start of a tag."""

    def __init__(self, config: Config, emit: Callable[[RunEvent], None]) -> None:
        self._pattern, self._beginnings = _tags(config.tags)
        self._keep, self._emit = config.keep_reasoning, emit
        self._reset()

    def _reset(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self._held = ""
        self._closer: str | None = None
        self._tagged = self._answering = False

    def __call__(self, event: RunEvent) -> None:
        if not isinstance(event, TextDelta):
            if isinstance(event, AttemptReset):
                self._reset()
            elif isinstance(event, ReasoningDelta):
                self.reasoning.append(event.text)
            self._emit(event)
            return
        text, self._held = self._held + event.text, ""
        if (start := text.rfind("<")) < 0:
            self._put(text)
            return
        text, held = (text[:start], text[start:]) if text[start:] in self._beginnings else (text, "")
        for number, piece in enumerate(self._pattern.split(text)):
            (self._tag if number % 2 else self._put)(piece)
        self._held = held  # last, since a lone closing tag resets everything

    def finish(self) -> None:
        self._put(self._held)

    def _tag(self, tag: str) -> None:
        if tag == self._closer:
            self._closer = None
        elif self._closer:
            self._put(tag)
        elif tag[1] != "/":
            self._closer = f"</{tag[1:]}"
        elif not self._tagged and self.text:  # the prompt opened the span, so what went out as text was reasoning
            earlier, thought = "".join(self.reasoning), "".join(self.text)
            self.text, self.reasoning, self._answering = [], [], False
            self._emit(AttemptReset())
            if reasoning := earlier + thought * self._keep:
                self(ReasoningDelta(reasoning))
        self._tagged = True

    def _put(self, text: str) -> None:
        if self._closer:
            if text and self._keep:
                self(ReasoningDelta(text))
        elif text := text.lstrip() if self._tagged and not self._answering else text:
            self._answering = self._answering or not text.isspace()
            self.text.append(text)
            self._emit(TextDelta(text))
