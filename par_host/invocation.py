"""What a subcommand of `par` receives."""

import dataclasses
import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from par_host.arguments import explained
from par_host.environment import Environment
from par_host.errors import CompositionError, Fault, ParError
from par_host.kernel import mounts
from par_host.kernel.composition import Composition
from par_host.kernel.host import Host
from par_host.kernel.mounts import Mount

if TYPE_CHECKING:
    from par_host.explain import Setting

# C0 and C1 controls but tab and newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@explained
def printable(text: str) -> str:
    """Foreign text that cannot drive a terminal: carriage returns go, and other controls are spelled out."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)


class Invocation:
    """One call of `par`.

    A `par_host.commands` entry point names a module with `configure(parser)` and `async def run(invocation)`, which
    returns the exit code or None for 0. The first line of its docstring is its summary. Ctrl-C and SIGTERM cancel
    `run`, and a `ParError` that leaves it is reported.
    """

    def __init__(self, args: Namespace, files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> None:
        self.args = args
        self.files = tuple(files) or (Path("compose.toml"),)
        """From `-c`, in order."""
        self.overrides = dict(overrides or {})
        """From `--set`."""
        self.stdout = sys.stdout
        """The real one, even while a command sends stray prints elsewhere."""
        self._printed_json = False

    def host(
        self, overrides: Mapping[str, Any] | None = None, *, background: bool = True, may_work: bool = False
    ) -> Host:
        """The host, checked but not started. The command's own `overrides` lie over those of `--set`.

        Without `background` no `on_ready` is called, so no plugin begins work of its own, such as retention.
        It is a worker only if `overrides` say so, since most commands end too soon to be one; with `may_work`
        the composition decides.
        """
        idle = {} if may_work else {"worker": False}
        laid = {**self.overrides, **idle, **(overrides or {})}
        return Host(Composition.of_files(self.files), laid, None, background=background)

    def sessions_host(self, *more: str) -> Host:
        """A host with only the session services and `more`, and no background work, so no other fault counts."""
        kept = {("services", name) for name in ("events", "session_storage", "sessions", "session_query", *more)}
        others = [mount for mount in self.selection()[0] if mount.key not in kept]
        off = {f"{mount.section}.{json.dumps(mount.name, ensure_ascii=False)}.enabled": False for mount in others}
        try:
            return self.host(off, background=False)
        except CompositionError:  # a store may require what another plugin provides
            return self.host(background=False)

    def selection(self, *, load: bool = False) -> tuple[Sequence[Mount], Sequence[Fault]]:
        """The mounts, and the faults found on the way. It never raises, and imports the plugins only with `load`."""
        composition = self._composition()
        return mounts.select(composition, {}, load=load), composition.faults

    def explain(self) -> Sequence["Setting"]:
        """Each `key` with its `value`, `origin` and `variables`, secrets hidden. It works on a faulty composition."""
        from par_host.explain import TracedComposition

        composition = TracedComposition.of_files(self.files)
        composition.add_overrides(self.overrides)
        return composition.settings(mounts.select(composition, {}, load=True))

    def origin(self, *key: str) -> str:
        """The file that set a key, as in `origin("agents", "assistant", "model")`."""
        return self._composition().origin(key).label

    def expand(self, text: str) -> str:
        """Replace `${NAME}` as the first file would: from the environment, then from the .env beside it."""
        return Environment(self.files[0].absolute().parent).expand(text)

    def print_json(self, value: object) -> None:
        """Print the call's one JSON value. Dataclasses become objects."""
        print(json.dumps(value, indent=2, default=_plain), file=self.stdout, flush=True)
        self._printed_json = True

    def report(self, error: ParError, **beside: object) -> None:
        """Show a failure on stderr and, under `--json`, as the JSON value with `beside`, unless that is out."""
        print(f"par: {printable(str(error))}", file=sys.stderr, flush=True)
        if getattr(self.args, "json", False) and not self._printed_json:
            names = ("category", "code", "message", "remedy", "retryable", "details")
            faults = error.faults if isinstance(error, CompositionError) else ()
            self.print_json({**beside, "error": {**{name: getattr(error, name) for name in names}, "faults": faults}})

    def _composition(self) -> Composition:
        composition = Composition.of_files(self.files)
        composition.add_overrides(self.overrides)
        return composition


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.name[0] != "_"}
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=str)
