"""One chat request, and what its turn has done so far."""

import hashlib
import json
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from par_host import AnyScope, LogicalSession, SessionEvent
from par_plugins.server.openai.calls import unpacked
from par_plugins.server.openai.request import ClientMessage, invalid


@dataclass
class Exchange:
    agent: str
    scope: AnyScope
    client: tuple[str | None, ...]
    messages: Sequence[ClientMessage]
    output_schema: dict[str, Any] | None
    settings: dict[str, Any]
    tools: list[dict[str, Any]]
    one_call: bool
    """Whether the client takes only one tool call at a time."""
    has_user: bool
    """Whether the client says which of its users asks. Several may share a `prompt_cache_key`."""
    is_named: bool = False
    """Whether the client names the session."""
    session_id: str = ""
    request_id: str = ""
    taken_at: int = -1
    """The seq at which it, as a retry, takes up a turn that has answered nobody."""
    fresh: str | None = None
    """The session id that was made for this request, which no scope can have yet."""
    resumes: list[SessionEvent] = field(default_factory=list)
    """The turn that its tool results are for, as it was when the request came."""
    otherwise: str = ""
    """The session of its new message, if that turn takes no more results."""
    session: LogicalSession | None = None
    """Set once this request has begun a turn or answered its calls, which a repeat may not."""
    used_tools: bool = False
    unlogged: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """The events of its messages that belong after the input."""
    said_before: str | None = None
    """What an earlier try wrote of the answer before it was stopped. None until the model is asked."""

    def fingerprint(self, messages: Sequence[ClientMessage], *more: object) -> bytes:
        """Clients often trim a reply before they send it back."""
        parts = [
            [
                s.role,
                s.call_id,
                [call.id for call in s.calls],
                *[p.strip() if isinstance(p, str) else [p.digest] for p in s.parts],
            ]
            for s in messages
        ]
        return hashlib.sha256(json.dumps([self.agent, repr(self.scope), self.client, parts, more]).encode()).digest()

    @cached_property
    def answered(self) -> int:
        """How many of the messages lead up to, and include, the last reply."""
        return max((count for count, message in enumerate(self.messages, 1) if message.role == "assistant"), default=0)

    @cached_property
    def input_at(self) -> int:
        """The position of the last user message, or -1."""
        return max((at for at, message in enumerate(self.messages) if message.role == "user"), default=-1)

    @property
    def has_input(self) -> bool:
        """Otherwise it ends with tool results."""
        return self.messages[-1].role == "user"

    @cached_property
    def calls(self) -> list[str]:
        """The ids in the last reply, as the client has them."""
        return [call.id for call in self.messages[self.answered - 1].calls] if self.answered else []

    @cached_property
    def results(self) -> dict[str, str]:
        """The texts of the tool messages since the last reply, by the client's ids."""
        given = [message for message in self.messages[self.answered :] if message.role == "tool"]
        if len(results := {message.call_id: str(message.parts[0]) for message in given}) < len(given):
            raise invalid("messages", "Two tool messages answer the same call. Send one for each.")
        return results

    @property
    def answered_calls(self) -> set[str]:
        """The runtime's ids of the calls that it answers in the turn that it resumes."""
        return {unpacked(id)[0] for id in self.results} if self.resumes else set()


current: ContextVar[Exchange | None] = ContextVar("openai_exchange", default=None)
