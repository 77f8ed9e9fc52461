"""What a conversation is made of. All of it is immutable, so that it can be shared and its encoding kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from par_host.arguments import explained
from par_host.services.files import File
from par_host.services.files import Image as Image
from par_host.services.values import value_type

T = TypeVar("T")
Input: TypeAlias = str | Sequence[str | Image | File]


@value_type(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool.

    `arguments` is the JSON text that the model wrote, valid or not. A provider sets only `provider_id`;
    the runtime mints `id`, which is unique everywhere.
    """

    name: str
    arguments: str = "{}"
    id: str = ""
    provider_id: str | None = None


@value_type(frozen=True, slots=True)
class Citation:
    """A source that a hosted tool, such as web search, found for an answer."""

    url: str
    """Or the provider's id of a file."""
    title: str = ""
    text: str = ""
    """The passage of the answer that cites it."""


@value_type(frozen=True, slots=True)
class Message:
    """One message, as a model sees it."""

    role: Literal["user", "assistant", "tool"]
    content: tuple[str | Image | File, ...] = ()
    source: str | None = None
    """User messages: the plugin that wrote it, or None for a person."""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    provider: str | None = None
    """Assistant messages: the provider's mount. It alone gets back `reasoning`, `state` and `provider_id`s."""
    state: str | None = None
    """Assistant messages: whatever else that provider needs back, such as signatures. Opaque to all others."""
    call_id: str | None = None
    """Tool messages: the `ToolCall.id` that this answers."""
    is_error: bool = False
    citations: tuple[Citation, ...] = ()
    omitted: tuple[str, ...] = ()
    """Assistant messages: what the model refused of the messages before, and so is no longer sent."""
    _memo: tuple[object, Any] | None = field(default=None, init=False, repr=False, compare=False)
    _has_media: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for part in self.content:
            if not isinstance(part, str):
                object.__setattr__(self, "_has_media", True)

    @property
    def has_media(self) -> bool:
        """Whether it holds an image or a file."""
        return self._has_media

    @property
    def text(self) -> str:
        return "".join([part for part in self.content if isinstance(part, str)])

    def encoded(self, key: object, encode: Callable[["Message"], T]) -> T:
        """`encode(self)`, remembered while `key` stays equal. It spares a provider re-encoding the history."""
        memo = self._memo
        if memo is None or memo[0] != key:
            memo = (key, encode(self))
            object.__setattr__(self, "_memo", memo)
        return memo[1]


@value_type(frozen=True, slots=True)
class Usage:
    """Tokens, and their cost. Cached tokens are part of `input_tokens`, and reasoning tokens of `output_tokens`."""

    TOKENS: ClassVar = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = field(default=None, compare=False)
    """In the currency of the prices, or None if one of them is unknown."""

    @classmethod
    @explained
    def from_counts(cls, counts: Mapping[str, int]) -> "Usage":
        """From the `usage` of a logged event. A count that is missing is 0, and one that is unknown is ignored."""
        tokens: list[Any] = [counts.get(name, 0) for name in cls.TOKENS]
        tokens.append(counts["cost_nano"] / 1e9 if "cost_nano" in counts else None)
        return cls(*tokens)

    def to_counts(self) -> dict[str, int]:
        """As it is logged: without zeros, and with the cost in billionths."""
        counts = {name: count for name in self.TOKENS if (count := getattr(self, name))}
        return counts if self.cost is None else {**counts, "cost_nano": round(self.cost * 1e9)}

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage | None") -> "Usage":
        if other is None:
            return self
        if self.cost is not None and other.cost is not None:
            cost: float | None = round(self.cost + other.cost, 9)
        else:  # No tokens need no price.
            cost = self.cost if not other.total_tokens else None if self.total_tokens else other.cost
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            cost,
        )

    __radd__ = __add__

    def beyond(self, part: "Usage | None") -> "Usage | None":
        """What this has more than `part`, or None if that is nothing."""
        if part is None:
            return self
        tokens = [max(getattr(self, name) - getattr(part, name), 0) for name in self.TOKENS]
        cost = None if self.cost is None or part.cost is None else max(round(self.cost - part.cost, 9), 0.0)
        fields: list[Any] = [*tokens, cost]
        return Usage(*fields) if any(fields) else None
