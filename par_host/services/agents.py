"""`agents`: definitions, and the loop that runs them."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from par_host.errors import ParError
from par_host.services.messages import Image, Input, Usage
from par_host.services.runs import RunContext, RunEvent
from par_host.services.sessions import AnyScope, LogicalSession
from par_host.services.tools import ToolSpec


class _ParErrors(type(BaseModel)):  # type: ignore[misc]
    """Calling the class raises `ParError`; the composition validates it directly, to report each key."""

    def __call__(cls, /, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise ParError(f"This {cls.__name__} is not valid ({faults}).", remedy="Correct these fields.") from None


if TYPE_CHECKING:  # a metaclass of our own would hide the fields from a type checker
    _Definition = BaseModel
else:

    class _Definition(BaseModel, metaclass=_ParErrors, defer_build=True):
        pass


class Agent(_Definition):
    """The same as an `[agents.<name>]` table."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1)
    model: str = Field(pattern=r"^[^/]+/.+", description='"<provider>/<model>", such as "openai/gpt-5".')
    instructions: str = Field(default="", description="The system prompt.")
    tools: Sequence[str] = Field(default=(), description="Tool names, or patterns with `*`.")
    options: Mapping[str, Any] = Field(default_factory=dict, description="By mount: its options, or false for off.")
    max_iterations: int = Field(default=25, ge=1, description="The most model calls in one run.")
    parallel_tools: bool = Field(default=True, description="False runs a response's tool calls in turn.")
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    stop: Sequence[str] | None = None


@dataclass(slots=True)
class Turn:
    """What `prepare_turn` may change, before anything is logged."""

    run: RunContext
    input: list[str | Image]
    """Empty when a turn is resumed: its input is in the log already, and nothing more is added."""
    instructions: str
    tools: list[ToolSpec]
    """What the model is offered, and all that it may call."""
    context: list[tuple[str, str]] = field(default_factory=list)
    """(source, text) pairs, logged as user messages ahead of the input. The source is the plugin's name."""


@dataclass(slots=True)
class Step:
    """What `prepare_step` may change before a model call. Messages change only through `session`."""

    run: RunContext
    session: LogicalSession
    number: int
    model: str
    instructions: str
    tools: list[ToolSpec]
    settings: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunResult:
    text: str
    status: Literal["completed", "waiting"]
    session_id: str
    usage: Usage | None
    """The turn's total, or None if the model's server never reported any."""
    finish: str = "stop"
    """How the last response ended: `stop`, or `length` or `refusal` if `text` is not a whole answer."""


class Run(Protocol):
    """A turn in progress. Iterating ends when the turn does, and raises what it raised."""

    @property
    def session_id(self) -> str: ...

    def __aiter__(self) -> AsyncIterator[RunEvent]: ...

    async def result(self) -> RunResult: ...

    def cancel(self) -> None:
        """Stop the turn and its tools. Iterating then ends quietly, and `result` raises `cancelled`."""


class RunArguments(TypedDict, total=False):
    scope: AnyScope
    deps: Any
    options: Mapping[str, Any] | None


class AgentService(Protocol):
    def register(self, agent: Agent) -> Callable[[], None]:
        """Returns the undo. Raises `duplicate_agent`."""

    def get(self, name: str) -> Agent:
        """Raises `unknown_agent`."""

    def list(self) -> Sequence[Agent]: ...

    async def check(self, name: str) -> Sequence[ParError]:
        """All that is bound to fail in a run of this agent: its model, tools and options."""

    async def invoke(
        self,
        agent: str,
        input: Input,
        *,
        session_id: str | None = None,
        request_id: str | None = None,
        **arguments: Unpack[RunArguments],
    ) -> RunResult:
        """Run one turn, in a new session or the one named. It returns once the turn is durable.

        A repeated `request_id` waits for, continues or reports the turn that it began.
        """

    def stream(
        self,
        agent: str,
        input: Input,
        *,
        session_id: str | None = None,
        request_id: str | None = None,
        **arguments: Unpack[RunArguments],
    ) -> AbstractAsyncContextManager[Run]:
        """The same turn, with its events as they happen. Leaving the block early cancels it."""

    async def resume(self, session_id: str, **arguments: Unpack[RunArguments]) -> RunResult:
        """Continue the latest turn where it stopped, with no new input. A completed one gives its result again."""
