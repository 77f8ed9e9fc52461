"""`tools`: the registry, and the one guarded path by which any tool runs."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, overload

from par_host.services.approvals import Approval, ApprovalPolicy
from par_host.services.files import File, Image
from par_host.services.messages import Usage
from par_host.services.runs import RunContext
from par_host.services.values import value_type

DepsT = TypeVar("DepsT")
F = TypeVar("F", bound=Callable[..., Any])


@value_type(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it. Nobody changes `parameters`, so a provider may keep its encoding."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    """The JSON Schema of the arguments object."""
    idempotent: bool = False
    """Whether the runtime may run one call again when it cannot tell how the first run ended."""
    output_schema: Mapping[str, Any] | None = None
    """The JSON Schema of its result, if it declares one. No model is shown it."""


@value_type(frozen=True, slots=True)
class ToolContext(Generic[DepsT]):
    """Annotate a tool's parameter with this to receive it. It stays out of the schema."""

    call_id: str
    """Unique, and the same when a call is run again: a ready idempotency key."""
    run: RunContext
    on_progress: Callable[[str, float | None], None] | None = field(default=None, repr=False)
    """Where `progress` goes. The tools service sets it."""
    name: str = ""
    """The name by which the tool was called."""
    _keys: Iterator[int] = field(default_factory=count, init=False, repr=False, compare=False)

    def next_key(self) -> str:
        """An idempotency key for one of several effects. A call that is run again gets the same ones, in order."""
        return f"{self.call_id}_{next(self._keys)}"

    def progress(self, message: str, fraction: float | None = None) -> None:
        """Tell those who watch the run how far the tool is, with `fraction` from 0 to 1. Any thread may call it."""
        if self.on_progress:
            self.on_progress(message, fraction)

    @property
    def deps(self) -> DepsT:
        return self.run.deps  # type: ignore[no-any-return]

    @property
    def scope(self) -> str:
        return self.run.scope

    @property
    def session_id(self) -> str | None:
        return self.run.session_id


@value_type(slots=True)
class ToolRequest:
    """One call on its way through `wrap_tool_call`. A wrapper may assign to `name` and `arguments`."""

    id: str
    name: str
    arguments: dict[str, Any]
    run: RunContext = field(default_factory=RunContext)
    by_model: bool = False
    """Whether a model made the call. If not, code reads the result as a value, so a wrapper adds no note to it."""
    decided: Mapping[str, Any] = field(default_factory=dict)
    """Those of the arguments that an approval's decider changed, as they entered the wrappers."""

    @property
    def loggable_arguments(self) -> dict[str, Any]:
        """Without a decider's values, which reach the tool unmasked."""
        return {name: "[changed]" if name in self.decided else value for name, value in self.arguments.items()}


@value_type(frozen=True, slots=True)
class ToolResult:
    """What the model is told. A tool may return one; any other value is turned into text or JSON."""

    content: str
    is_error: bool = False
    code: str | None = None
    """Why it is an error, such as `unknown_tool`, `invalid_arguments`, `timeout` or `tool_failed`.

    On a success, `instructions` marks content that the server shows only to staff.
    With `deferred` a tool vouches that it has had no effect, so a wrapper may call it again, or have the call wait.
    """
    usage: Usage | None = None
    """What the tool spent on models. Calls and children that were given `tool.run` count once, with or without it."""
    waiting_for: Sequence[Approval] = ()
    """If any, this is no result yet: nothing is logged, and the call is made again when the run is resumed.

    A tool may return that itself only if it is idempotent.
    """
    is_json: bool = field(default=False, compare=False)
    """Whether `content` is the JSON of a value that was no text, such as a number or a list."""
    is_none: bool = field(default=False, compare=False)
    """Whether the empty `content` stands for None."""
    decimals: Sequence[int] = field(default=(), compare=False)
    """Which of the value's scalars are decimals, as `toolkit.json_data.decimals_in` counts them."""
    files: Sequence[Image | File] = ()
    """The model gets these after `content`. A tool may also return one, or a list or dict with some in it."""

    @classmethod
    def of_files(cls, value: object) -> "ToolResult | None":
        """The result for an `Image` or a `File`, or for a list or dict with some in it. None for any other value."""
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else (value,)
        if {File, Image}.isdisjoint(map(type, items)):
            return None
        from pydantic_core import to_json

        files = tuple(item for item in items if isinstance(item, Image | File))
        shown = [item.label if isinstance(item, Image | File) else item for item in items]
        if isinstance(value, dict):
            return cls(to_json(dict(zip(value, shown, strict=True)), fallback=str).decode(), is_json=True, files=files)
        lines = [item if isinstance(item, str) else to_json(item, fallback=str).decode() for item in shown]
        return cls("\n".join(lines), files=files)


ApprovalSetting: TypeAlias = (
    bool | ApprovalPolicy | Callable[[ToolRequest], bool | ApprovalPolicy | Awaitable[bool | ApprovalPolicy]]
)


class ToolService(Protocol):
    @overload
    def register(
        self,
        function: F,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        idempotent: bool = False,
        timeout: float | None = None,
        max_concurrency: int | None = None,
        approval: ApprovalSetting = False,
    ) -> F: ...

    @overload
    def register(
        self,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        idempotent: bool = False,
        timeout: float | None = None,
        max_concurrency: int | None = None,
        approval: ApprovalSetting = False,
    ) -> Callable[[F], F]: ...

    def register(self, function: Any = None, /, **settings: Any) -> Any:
        """Add a function as a tool; also a decorator, with or without settings. Raises `duplicate_tool`.

        Name, description and schema come from the function. With `parameters`, a JSON Schema, the checked arguments
        are passed as keywords. `output_schema` is a JSON Schema or a type. `timeout` is in seconds.
        A function given as `approval` sees the arguments as the tool would receive them.
        A name that ends in `*` serves each name that begins so and has no tool. `list` gives these only by name.
        """

    def unregister(self, name: str) -> None: ...

    def list(self, patterns: Sequence[str] | None = None) -> Sequence[ToolSpec]:
        """Every tool, or those that match names and `*` patterns. A plain name that is missing is `unknown_tool`."""

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        run: RunContext | None = None,
        call_id: str | None = None,
        allowed: Collection[str] | None = None,
    ) -> ToolResult:
        """Run a tool through the hooks and then the checks. `arguments` may be JSON text; `allowed` is the filter.

        Whatever goes wrong with the call is an error result. With a session in `run`, `tool/call` is durable before
        the body runs and `tool/result` is appended after it; only a failure to log raises.
        """
