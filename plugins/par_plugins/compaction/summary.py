"""What stands in place of a span: a model's summary of it, or a note that it is gone."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from par_host import Context, Message, ModelRequest, ParError, RunContext
from par_plugins.compaction import tokens
from par_plugins.compaction.config import Config
from par_plugins.compaction.spans import SOURCE

DROPPED = "[Earlier messages were dropped.]"
HEADING = "[Summary of earlier messages]\n"
SHORTEST_ENTRY = 200
ACCOUNT_CODES = ("quota_exceeded", "missing_api_key", "authentication_failed", "permission_denied")
logger = logging.getLogger("par_host.compaction")


async def summarize(
    ctx: Context, config: Config, run: RunContext, model: str, messages: Sequence[Message], limit: int
) -> str | None:
    """None if no summary came that is smaller than `messages`. The model gets at most `limit` tokens of them."""
    assert run.session
    request = ModelRequest(
        config.summary_model or model,
        [Message("user", (_transcript(messages, limit * tokens.BYTES_PER_TOKEN),))],
        config.summary_instructions,
        settings={"max_tokens": config.summary_tokens},
        run=replace(run, options={**run.options, ctx.name: False}, emit=lambda event: None),
    )
    try:
        response = await ctx.providers.complete(request)
    except ParError as error:
        if error.code == "budget_exceeded" or may_pass(error):  # A later try should find the history whole.
            raise
        fault = f"failed with {error.code}"
    else:
        text = response.message.text.strip()
        if not text or response.finish == "refusal":
            fault = "was empty or refused"
        elif tokens.in_message(Message("user", (HEADING, text))) >= tokens.in_messages(messages):
            fault = "was no smaller than its source"
        else:
            return HEADING + text
    logger.warning("A summary by %r %s, so session %r is truncated instead.", request.model, fault, run.session_id)
    return None


def may_pass(error: ParError) -> bool:
    """Whether the same summary may succeed later, after an outage or once the account is put right."""
    return error.retryable or error.code in ACCOUNT_CODES


def note(config: Config, messages: Sequence[Message]) -> str:
    """For dropped messages. One failed summary does not cost the earlier ones."""
    earlier = [message.text.removesuffix(DROPPED) for message in messages if message.source == SOURCE]
    kept = "\n".join(filter(None, map(str.strip, earlier))) if config.strategy == "summarize" else ""
    return f"{tokens.clipped(kept, 2 * config.summary_tokens * tokens.BYTES_PER_TOKEN)}\n{DROPPED}".lstrip()


def _transcript(messages: Sequence[Message], size: int) -> str:
    """The longest messages are shortened first, and earlier summaries last."""
    entries = [(_entry(message), message.source == SOURCE) for message in messages]
    longest = size
    while True:
        text = "\n\n".join(entry if whole else tokens.clipped(entry, longest) for entry, whole in entries)
        if longest <= SHORTEST_ENTRY or len(text.encode(errors="replace")) <= size:
            return tokens.clipped(text, size)
        longest //= 2


def _entry(message: Message) -> str:
    parts = [part if isinstance(part, str) else part.label for part in message.content]
    parts += [f"[calls {call.name} with {call.arguments}]" for call in message.tool_calls]
    return f"{message.role}{' (error)' if message.is_error else ''}: {' '.join(parts)}"
