"""The last resort for a request that no longer fits, so that one huge message cannot end a session for good."""

from par_host import LogicalSession, Message, ParError, Replace

KEPT = 1500
"""Characters that stay at each end of a message."""


def make_room(session: LogicalSession, error: ParError) -> bool:
    """Shorten the largest tool results and unanswered earlier inputs, if that may help. The log keeps them whole."""
    if error.code not in ("context_overflow", "request_too_large") or not session.turn:
        return False
    messages, seqs = session.surface.messages, session.surface.seqs
    large = {
        seq: message
        for seq, message, following in zip(seqs, messages, (*messages[1:], None), strict=True)
        if len(message.text) > 3 * KEPT
        and (message.role == "tool" or (seq < session.turn.start and _unanswered(message, following)))
    }
    largest = max((len(message.text) for message in large.values()), default=0)
    for seq, message in large.items():
        if 2 * len(text := message.text) > largest:
            content = f"{text[:KEPT]}\n[{len(text) - 2 * KEPT:,} characters were cut to fit the model.]\n{text[-KEPT:]}"
            about = (
                {"call_id": message.call_id, "is_error": message.is_error} if message.call_id else {"source": "agents"}
            )
            session.append(
                "tool/result" if message.call_id else "user/message", {"content": content, **about}, Replace(seq, seq)
            )
    return bool(large)


def _unanswered(message: Message, following: Message | None) -> bool:
    return message.role == "user" and following is not None and following.role == "user"
