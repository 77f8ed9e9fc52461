"""A run's `options`: what an agent or a call lays over the config of a mount."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from par_host.errors import ParError
from par_host.tables import M, NoConfig, validated
from par_host.validation import explain, spelling

if TYPE_CHECKING:
    from par_host.kernel.hooks import HookRegistry
    from par_host.kernel.mounts import Mount

_OUTSIDE_RUNS = ("erase_scope", "check_setup", "http_routes", "authenticate")


class Options:
    """Those that the mounts of one host take."""

    def __init__(self, mounts: "list[Mount]", root: Path, hooks: "HookRegistry") -> None:
        self._mounts, self._root, self._hooks = mounts, root, hooks
        self.checks: list[tuple[Mount, Callable[[Any], object]]] = []

    def lay_over(self, base: M, mount: "Mount", given: Any) -> M:
        if not (given := _as_table(base, given)) or not isinstance(given, Mapping):
            return base
        declared = mount.plugin.per_run if mount.plugin else None
        return self._overlay(base, given, mount.name, True if declared is None else declared)

    def check(self, options: Mapping[str, Any]) -> None:
        for name, given in options.items():
            if mounts := [mount for mount in self._mounts if mount.name == name]:
                self._check_one(mounts[-1], _as_table(mounts[-1].config, given))
            elif given is not False:
                known = [mount.name for mount in self._mounts if mount.section == "plugins"]
                raise ParError.unknown("plugin", name, known, "`options` are keyed by the name of a mounted plugin.")

    def _check_one(self, mount: "Mount", given: Any) -> None:
        assert mount.plugin
        remedy = ""
        if isinstance(given, Mapping):
            made = self._overlay(mount.config or NoConfig(), given, mount.name, mount.plugin.applies)
            try:
                for check in [check for owner, check in self.checks if owner is mount]:
                    check(made)
            except Exception as error:
                remedy = str(ParError.wrap(error, "Checking them"))
        elif not isinstance(given, bool):
            remedy = "Give a table of that plugin's keys, or false for off."
        elif not (given or self._hooks.switchable(mount).difference(_OUTSIDE_RUNS) or mount.plugin.applies):
            remedy = "It has no hook that false could switch off. To withhold its tools, leave them out of `tools`."
        if remedy:
            raise ParError(f"The options of {mount.name!r} are not valid.", code="invalid_options", remedy=remedy)

    def _overlay(self, base: M, given: Mapping[str, Any], name: str, applied: bool | tuple[str, ...]) -> M:
        """`base` with these keys replaced. Its paths are absolute already, and new ones start at the root."""
        model = type(base)
        table = {**{spelling(model, key): value for key, value in base if key in base.model_fields_set}, **given}
        try:
            made = validated(model, table, (), lambda key: self._root)
        except Exception as error:
            faults = [f"{'.'.join((name, *key))}: {cause} {fix}" for key, cause, fix in explain(model, table, error)]
        else:
            if applied is True:
                return made
            keys = [spelling(model, key) for key in applied or ()]
            changed = [spelling(model, key) for key, value in made if value != getattr(base, key, None)]
            if not (fixed := [key for key in changed if key in given and key not in keys]):
                return made
            faults = [f"{name}.{key}: The plugin does not apply it for an agent or a call." for key in fixed]
            faults += [f"Set it in the plugin's own table. Options may set {', '.join(keys) or 'none of its keys'}."]
        raise ParError("These options are not valid.", code="invalid_options", remedy=" ".join(faults))


def _as_table(base: BaseModel | None, given: Any) -> Any:
    """An option that is neither a table nor a switch is the value of the key that the model names as `shorthand`."""
    key = getattr(type(base), "shorthand", None)
    return {key: given} if key and not isinstance(given, Mapping | bool) else given


def may_read_options(function: Callable[..., Any]) -> bool:
    """False only if its source shows that it neither names options nor hands its context or its name to other code."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return True
    if hasattr(function, "__wrapped__") or getattr(tree, "name", None) != function.__name__:
        return True
    ctx, nodes = next(iter(inspect.signature(function).parameters)), [*ast.walk(tree)]
    members = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    uses = [members.get(node) for node in nodes if isinstance(node, ast.Name) and node.id == ctx]
    return "options" in members.values() or None in uses or "name" in uses
