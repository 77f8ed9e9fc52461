"""When a surface is compacted, and by how much."""

from dataclasses import dataclass

from par_host import Context, LogicalSession, Message, ParError, Replace, RunContext, SessionCompacted
from par_plugins.compaction import spans, summary, tokens
from par_plugins.compaction.config import Config

LEAST_GAIN = 0.1
"""A share of the threshold. It keeps a request that cannot shrink much from being compacted at every step."""
LEAST_SUMMARIZED = 50
"""Tokens below which a span is not worth a model call."""


@dataclass(slots=True)
class Compactor:
    """For one model call of an open turn."""

    ctx: Context
    config: Config
    run: RunContext
    session: LogicalSession
    model: str

    async def before_step(self, header_tokens: int) -> None:
        config = self.config
        used = await tokens.reported(self.session)
        messages = self.session.surface.messages
        estimate = header_tokens + tokens.in_messages(messages)
        used = used or estimate
        window = config.window if config.strategy == "sliding_window" else None
        if used >= config.threshold:
            # This is how many of the model's tokens make one estimated token.
            scale = min(max(used / max(estimate, 1), 0.25), 4)
            chosen = self._choose((used - config.target * config.threshold) / scale, window)
            gain = scale * sum(tokens.in_messages(spans.fresh(messages[span])) for span in chosen)
            if gain >= min(LEAST_GAIN, 1 - config.target) * config.threshold:
                try:
                    await self._replace(chosen, "threshold", config.summary_input_tokens)
                except ParError as error:
                    if not summary.may_pass(error):
                        raise
                    # The threshold lies below the model's limit, so the request probably still fits.
                    summary.logger.warning(
                        "A summary failed with %s, so session %r is compacted later.", error.code, self.run.session_id
                    )
                return
        if window and len(messages) > window:
            await self._replace(self._choose(0, window), "window", 0)

    async def after_overflow(self) -> bool:
        """Whether the surface shrank. The model's real limit is unknown, so a summariser too gets only half."""
        before = tokens.in_messages(self.session.surface.messages)
        await self._replace(
            self._choose(before / 2, None), "overflow", min(self.config.summary_input_tokens, before // 2)
        )
        return tokens.in_messages(self.session.surface.messages) < before

    def _choose(self, excess: float, window: int | None) -> list[slice]:
        assert self.session.turn
        return spans.choose(self.session.surface, self.session.turn.start, excess, window)

    async def _replace(self, chosen: list[slice], reason: str, summary_limit: int) -> None:
        surface, config = self.session.surface, self.config
        for span in chosen:
            messages, seqs, text = surface.messages[span], surface.seqs[span], None
            if config.strategy == "summarize":
                if tokens.in_messages(spans.fresh(messages)) < LEAST_SUMMARIZED and len(chosen) > 1:
                    continue
                text = await summary.summarize(self.ctx, config, self.run, self.model, messages, summary_limit)
            content = text or summary.note(config, messages)
            freed = tokens.in_messages(messages) - tokens.in_message(Message("user", (content,)))
            if freed <= 0 and reason != "window":
                continue
            data = {"content": content, "source": spans.SOURCE}
            self.session.append("user/message", data, Replace(seqs[0], seqs[-1]))
            if self.ctx.events.wants(SessionCompacted):
                facts = {"reason": reason, "summarized": bool(text), "messages": len(messages), "tokens": freed}
                self.ctx.events.publish(SessionCompacted.of(self.run, **facts))
