"""All that can be refused before a run begins. Each fault names its workflow and the path to its step."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from par_host import ApprovalPolicy, Context, ParError, Workflow, WorkflowStep
from par_host.toolkit import templates
from par_host.toolkit.json_schema import validator_for
from par_providers.workflows import conditions
from par_providers.workflows.tree import LEAVES, inner_ids, placed

MAX_DEPTH = 32
"""How many steps may enclose one another, through sub-workflows too."""
_RESERVED = conditions.KEYWORDS | {"result", "item", "index", "round", "error", "then", "otherwise", "on_failure"}
_surveyed: dict[int, "DefinitionValidator"] = {}


def definition_faults(workflow: Workflow) -> list[ParError]:
    """Those that depend on nothing outside it."""
    return DefinitionValidator(workflow).faults


def survey(workflow: Workflow) -> "DefinitionValidator":
    """A definition is frozen, so those that were used last are not checked again."""
    found = _surveyed.pop(id(workflow), None) or DefinitionValidator(workflow)  # It keeps its workflow's id taken.
    _surveyed[id(workflow)] = found
    if len(_surveyed) > 256:
        del _surveyed[next(iter(_surveyed))]
    return found


def closure(root: Workflow, defined: Mapping[str, Workflow]) -> tuple[dict[str, Workflow], list[ParError]]:
    """The root, followed by all that it may run; and what is wrong with how they call each other."""
    plan = {root.name: root}
    faults: list[ParError] = []
    heights: dict[str, int] = {}

    def visit(workflow: Workflow, callers: tuple[str, ...], above: int) -> int:
        height = 0
        for path, step, depth in every_step(workflow):
            below, found = 0, []
            if (name := step.workflow) is None:
                pass
            elif name in callers:
                cycle = " -> ".join((*callers[callers.index(name) :], name))
                found = [_invalid(f"The workflows run each other in a cycle: {cycle}.", "Use a loop to repeat steps.")]
            elif name not in defined:
                found = [ParError.unknown("workflow", name, defined, "A [workflows.<name>] table defines one.")]
            else:
                found = list(_input_faults(plan.setdefault(name, defined[name]), step.inputs))
                if name not in heights and above + depth < MAX_DEPTH:
                    heights[name] = visit(plan[name], (*callers, name), above + depth)
                if above + depth + (below := heights.get(name, 1)) > MAX_DEPTH and not faults:
                    found.append(_too_deep())
            faults.extend(_at(workflow, path, fault) for fault in found)
            height = max(height, depth + below)
        return height

    visit(root, (root.name,), 0)
    return plan, faults


def name_faults(plan: Mapping[str, Workflow], ctx: Context) -> list[ParError]:
    """What this host lacks, or cannot use."""
    agents, tools = {agent.name for agent in ctx.agents.list()}, {tool.name for tool in ctx.tools.list()}

    def of(step: WorkflowStep) -> Iterator[ParError]:
        if step.agent is not None and step.agent not in agents:
            yield ParError.unknown("agent", step.agent, agents, "An [agents.<name>] table defines one.")
        if step.tool is not None and step.tool not in tools and not _is_served(ctx, step.tool):
            yield ParError.unknown("tool", step.tool, tools)
        if step.approval is not None and ctx.approvals is None:
            cause = "Nobody can be asked without the approvals service."
            yield ParError(cause, category="unsupported", remedy="Enable [services.approvals].")
        if step.output_schema is not None and (flaw := _schema_flaw(json.dumps(step.output_schema))):
            cause = f"The output_schema cannot be used: {flaw}."
            yield ParError(cause, code="invalid_output_type", remedy="Give a JSON Schema.")

    return [_at(each, path, f) for each in plan.values() for path, step, _ in every_step(each) for f in of(step)]


def _is_served(ctx: Context, tool: str) -> bool:
    """Some tools are listed only when they are named."""
    try:
        return "*" not in tool and bool(ctx.tools.list([tool]))
    except ParError:
        return False


def input_faults(workflow: Workflow, inputs: Collection[str]) -> list[ParError]:
    return list(_input_faults(workflow, inputs))


def raise_any(faults: Sequence[ParError]) -> None:
    """All of them as one error, which keeps their code if they share one."""
    if len(faults) == 1:
        raise faults[0]
    if faults:
        listing = "".join(f"\n  - {fault}" for fault in faults[:50]) + ("\n  - ..." if len(faults) > 50 else "")
        code = faults[0].code if len({fault.code for fault in faults}) == 1 else "invalid_workflow"
        details = {"faults": [{"code": fault.code, **fault.details} for fault in faults]}
        raise ParError(f"There are {len(faults)} faults:{listing}", code=code, details=details)


class DefinitionValidator:
    """One walk through a definition, with the names that the interpreter would have at each step."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self.faults: list[ParError] = []
        self.free: dict[str, str] = {}
        """The names that only an input can give, each with the path of its first use."""
        self._given = {*workflow.variables, *(workflow.inputs or ())}
        self._ids: dict[str, str] = {}
        for path, step, depth in every_step(workflow):
            if depth > MAX_DEPTH:
                self._fault(path, _too_deep())
                return
            if step.id:
                self._declare(step.id, path)
        self._in_turn(workflow.steps, "", {"result", *self._given})
        if not isinstance(workflow.on_failure, str):  # it may run in place of the very first step
            self._in_turn(workflow.on_failure, "on_failure", {"result", "error", *self._given})

    def _declare(self, id: str, path: str) -> None:
        if id in _RESERVED:
            self._fault(path, _invalid(f"The id {id!r} is a reserved word.", "Choose another."))
        elif id in self._given:
            self._fault(path, _invalid(f"The id {id!r} is the name of a variable or an input.", "Rename one."))
        elif id in self._ids:
            self._fault(path, _invalid(f"The id {id!r} is also that of the step {self._ids[id]!r}.", "Rename one."))
        self._ids.setdefault(id, path)

    def _in_turn(self, steps: Sequence[WorkflowStep] | None, path: str, visible: set[str]) -> None:
        visible = set(visible)
        for child, step in placed(steps or (), path):
            self._step(step, child, visible)
            visible.update(filter(None, (step.id, *inner_ids(step))))

    def _step(self, step: WorkflowStep, path: str, visible: set[str]) -> None:
        for source in (step.prompt, step.approval, step.args, step.inputs, step.map):
            if source:
                self._uses(templates.references, source, path, visible)
        if step.when is not None:
            self._uses(conditions.references, step.when, path, visible)
        if step.roles:
            try:
                ApprovalPolicy(step.roles)
            except ParError as error:
                self._fault(path, _invalid(error.message, error.remedy))
        for child, branch in placed(step.parallel or (), path):
            self._step(branch, child, visible)
        for body, at in ((step.steps, path), (step.then, f"{path}.then"), (step.otherwise, f"{path}.otherwise")):
            if body:
                self._in_turn(body, at, visible)
        if step.each:
            if step.item != "item" and (step.item in _RESERVED or step.item in self._ids):
                self._fault(path, _invalid(f"The item's name {step.item!r} is reserved, or an id.", "Choose another."))
            if isinstance(step.map, str) and "{{" not in step.map and not isinstance(templates.opened(step.map), list):
                self._fault(path, _invalid("A map needs a list, and this is text.", 'Write map = "{{name}}".'))
            self._in_turn(step.each, f"{path}[*]", {*visible, step.item, "index"})
        if step.loop:
            inner = {*visible, "round", *inner_ids(step)}
            self._in_turn(step.loop, f"{path}[*]", inner)
            if step.until is not None:
                self._uses(conditions.references, step.until, path, inner)
        if step.on_failure and not isinstance(step.on_failure, str):
            self._in_turn(step.on_failure, f"{path}.on_failure", {*visible, "error", *inner_ids(step)})

    def _uses(
        self, references: Callable[[Any], Iterable[templates.Reference]], source: Any, path: str, visible: set[str]
    ) -> None:
        try:
            unseen = dict.fromkeys(name for name, *_ in references(source) if name not in visible)
        except ParError as error:
            self._fault(path, _invalid(error.message, error.remedy))
            return
        for name in unseen:
            if name in self._ids:
                cause = f"The result of the step {self._ids[name]!r} is not there for this one."
                remedy = "A step sees those before it, but not into a map, a recovery or a branch beside its own."
                self._fault(path, _invalid(cause, remedy))
            elif self._workflow.inputs is not None:
                unknown = ParError.unknown("variable", name, visible, "Otherwise add it to `inputs`.")
                self._fault(path, _invalid(unknown.message, unknown.remedy))
            else:
                self.free.setdefault(name, path)

    def _fault(self, path: str, error: ParError) -> None:
        self.faults.append(_at(self._workflow, path, error))


def every_step(workflow: Workflow) -> Iterator[tuple[str, WorkflowStep, int]]:
    """Each with its path and depth. It stops one level past the limit."""

    def below(steps: str | Sequence[WorkflowStep] | None, at: str, depth: int) -> Iterator[Any]:
        if steps is None or isinstance(steps, str) or depth > MAX_DEPTH + 1:
            return
        for path, step in placed(steps, at):
            yield path, step, depth
            if step.kind in LEAVES and step.on_failure is None:
                continue
            yield from below(step.steps or step.parallel, path, depth + 1)
            yield from below(step.each or step.loop, f"{path}[*]", depth + 1)
            for key in ("then", "otherwise", "on_failure"):
                yield from below(getattr(step, key), f"{path}.{key}", depth + 1)

    yield from below(workflow.steps, "", 1)
    yield from below(workflow.on_failure, "on_failure", 1)


def _input_faults(workflow: Workflow, inputs: Collection[str]) -> Iterator[ParError]:
    needed = survey(workflow).free if workflow.inputs is None else dict.fromkeys(workflow.inputs, "")
    extra = [name for name in inputs if name not in needed and name not in workflow.variables]
    for name, path in needed.items():
        if name not in inputs and name not in workflow.variables:
            cause = f"The workflow {workflow.name!r} needs the input {name!r}"
            yield ParError(
                f"{cause}, which its step {path!r} uses." if path else f"{cause}.",
                code="invalid_inputs",
                remedy=f"Give it; it was given {', '.join(map(repr, extra[:20]))}." if extra else "Give it.",
                details={"workflow": workflow.name, "step": path, "input": name},
            )
    for name in () if workflow.inputs is None else extra:
        yield ParError(
            f"The workflow {workflow.name!r} takes no input {name!r}.",
            code="invalid_inputs",
            remedy=ParError.unknown("input", name, [*needed, *workflow.variables], "Otherwise leave it out.").remedy,
            details={"workflow": workflow.name, "step": "", "input": name},
        )


@lru_cache(maxsize=256)
def _schema_flaw(schema: str) -> str | None:
    try:
        validator_for(json.loads(schema))
    except Exception as error:
        return str(error).partition("\n")[0][:300]
    return None


def _at(workflow: Workflow, path: str, error: ParError) -> ParError:
    message = f"Workflow {workflow.name!r}, step {path!r}: {error.message}"
    details = {**error.details, "workflow": workflow.name, "step": path}
    return ParError(message, category=error.category, code=error.code, remedy=error.remedy, details=details)


def _invalid(cause: str, remedy: str) -> ParError:
    return ParError(cause, code="invalid_workflow", remedy=remedy)


def _too_deep() -> ParError:
    return _invalid(f"Steps are nested over {MAX_DEPTH} deep, counting sub-workflows.", "Flatten them.")
