"""Reading a callable: its name, its docstring, its parameters and their types."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from par_host import ToolContext

_CONTEXT = re.compile(r"""['"]?(Optional\[|Annotated\[)?(\w+\.)*ToolContext\b""")
_TYPE = r"[\w\[\], |.]*"
_ENTRY = (
    rf"^( *)(?:[:@]param {_TYPE}\bNAME:|NAME(?: : {_TYPE}$| ?\({_TYPE}\):|:|$))"
    r"(?P<note>.*(?:\n+\1 +\S.*)*)\n?"
)
"""A parameter's entry in a Sphinx, NumPy or Google docstring. One that says more than a plain type is not matched."""
_EMPTY_SECTION = re.compile(r"^(?:Args|Arguments|Params|Parameters)(?::(?!\n+ )|\n-+(?!-|\n\S))$\n?", re.MULTILINE)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.hidden: set[str] = set()
        """Parameters that are not the model's to set: a partial's keywords, and the context."""
        target = function
        while isinstance(inner := inspect.unwrap(target), partial):
            self.hidden.update(inner.keywords)
            target = inner.func
        self._target = target
        self.name: str = getattr(function, "__name__", None) or getattr(target, "__name__", type(target).__name__)
        if inspect.isclass(target):
            self.code = target.__init__
        else:
            self.code = target if inspect.isroutine(target) else type(target).__call__
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(self.code)

        every = inspect.signature(function).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in self.hidden]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        self._positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        self._contexts = [p.name for p in named if self._wants_context(p)]
        self.hidden.update(self._contexts)
        self.parameters = {p.name: p for p in named if p.name not in self.hidden}

    def bound(self, keywords: dict[str, Any], context: ToolContext[Any]) -> Callable[[], Any]:
        for name in self._contexts:
            keywords[name] = context
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        return partial(self.function, *positional, **keywords)

    def documentation(self) -> tuple[str, dict[str, str]]:
        """The docstring, and what it says of each parameter."""
        sources = [vars(self.function).get("__doc__")] if isinstance(self.function, partial) else []
        if not inspect.isclass(self._target):
            own = inspect.getdoc(self.code) if inspect.isfunction(self.code) else None
            sources.append(None if own == type.__call__.__doc__ else own)  # A bare `__call__` inherits Python's.
        text = inspect.cleandoc(next(filter(None, sources), self._target.__doc__) or "").strip()
        if "\n" not in text:
            return text, {}
        import docstring_parser

        try:
            # The parser dedents again, and would take a heading on the first line for a summary.
            parsed = docstring_parser.parse(f"\n{text}")
        except Exception:  # Prose may look like a section and not parse as one.
            return text, {}
        notes = {
            name.strip(): " ".join(note.description.split())
            for note in parsed.params
            for name in note.arg_name.split(",")
            if note.description
        }
        return text, notes

    def description(self, text: str, notes: Mapping[str, str], schema: Mapping[str, Any]) -> str:
        """The docstring without the entries that the schema repeats, and those of parameters that are hidden."""
        members = schema.get("properties", {}).values()
        shown = [member.get("description") for member in members if isinstance(member, Mapping)]
        for name, note in notes.items():
            if note in shown or name in self.hidden:
                for entry in re.finditer(_ENTRY.replace("NAME", re.escape(name)), text, re.MULTILINE):
                    if " ".join(entry["note"].split()) == note:
                        text = text[: entry.start()] + text[entry.end() :]
                        break
        return re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text)).strip() if notes else text

    def hint(self, parameter: inspect.Parameter) -> Any:
        """One annotation at a time, since the others may name types that are imported only for checking."""
        if parameter.annotation is parameter.empty:
            return Any
        code = inspect.unwrap(self.code)
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        names = getattr(code, "__globals__", {})
        try:
            return get_type_hints(holder, names, {}, include_extras=True)["it"]
        except NameError:
            return get_type_hints(holder, names, self._local_names(), include_extras=True)["it"]

    def _local_names(self) -> dict[str, Any]:
        """What a postponed annotation could see beside its module: its class, and functions that are still running."""
        code = inspect.unwrap(self.code)
        names = dict(vars(type(getattr(self._target, "__self__", self._target))))
        frame = inspect.currentframe()
        while frame:
            if code.__qualname__.startswith(f"{frame.f_code.co_qualname}.<locals>."):
                names = {**frame.f_locals, **names}
            frame = frame.f_back
        return names

    def _wants_context(self, parameter: inspect.Parameter) -> bool:
        try:
            return _is_context(self.hint(parameter))
        except Exception:  # In ToolContext[Deps], Deps may be imported only for type checking.
            return _is_context(parameter.annotation) or bool(_CONTEXT.match(str(parameter.annotation)))


def _is_context(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    return (origin or hint) is ToolContext
