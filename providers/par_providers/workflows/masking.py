"""Masking what a run stores before any turn could. It changes nothing that a step gets."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from par_host import Context, ParError, RunContext, Workflow, WorkflowStep
from par_host.toolkit import templates
from par_host.toolkit.json_data import decimals_in
from par_providers.workflows import checking, conditions
from par_providers.workflows.branches import items_of

Names = templates.Names
Plan = Mapping[str, Workflow]
Read = tuple[str | None, Any]
"""An agent and its prompt, or None and a value that some other step needs as it is."""


class Masking:
    def __init__(self, ctx: Context, scope: str) -> None:
        self._ctx, self._scope = ctx, scope

    async def prompt(self, agent: str, prompt: str) -> str:
        """As the agent's turn would log it."""
        masked: str = await self._masked(agent, "prompt", prompt)
        if prompt.strip() and not masked.strip():
            cause, remedy = "Nothing is left of the prompt once it is masked.", "Say more, or set a `replacement`."
            raise ParError(cause, code="empty_input", remedy=remedy)
        return masked

    async def inputs(self, plan: Plan, name: str, given: dict[str, Any]) -> dict[str, Any]:
        """Each input masked, unless a step could tell."""
        if not self._ctx.hooks.has("mask_inputs"):
            return given
        kept, root = dict(given), plan[name]
        ids = [step.id for _, step, _ in checking.every_step(root)]
        used = {"result", *ids, *checking.survey(root).free, *root.variables, *(root.inputs or ())}
        agents = {step.agent for each in plan.values() for _, step, _ in checking.every_step(each) if step.agent}
        for agent in None, *sorted(agent for agent in agents if self._ctx.agents.get(agent).options):
            for key, value in kept.items():
                if (masked := await self._masked(agent, key, value)) != value and (
                    key not in used or await self._reads_alike(plan, name, kept, {**kept, key: masked})
                ):
                    kept[key] = masked
        return kept

    async def _reads_alike(self, plan: Plan, name: str, *both: Names) -> bool:
        """A prompt is compared once it is masked, since the words around a number may decide whether it is."""
        for one, other in zip_longest(*(_workflow_reads(plan, name, inputs) for inputs in both)):
            await asyncio.sleep(0)  # A map may have very many items.
            if one != other:
                if not (one and other and one[0] and one[0] == other[0]):
                    return False
                if await self._masked(one[0], "prompt", one[1]) != await self._masked(one[0], "prompt", other[1]):
                    return False
        return True

    async def _masked(self, agent: str | None, name: str, value: Any) -> Any:
        ctx, inputs = self._ctx, {name: value}
        if ctx.hooks.has("mask_inputs"):
            run = RunContext(None, agent, self._scope, ctx.agents.get(agent).options if agent else {})
            await ctx.hooks.call("mask_inputs", inputs, run, options=run.options)
        return inputs[name]


def _workflow_reads(plan: Plan, name: str, inputs: Names) -> Iterator[Read]:
    """All that its steps could get of these inputs, on any branch. What only the run can tell counts as null."""
    workflow = plan[name]
    recovery = () if isinstance(workflow.on_failure, str) else workflow.on_failure

    def reads(steps: Sequence[WorkflowStep], known: Names, recovery: Sequence[WorkflowStep]) -> Iterator[Read]:
        for step in steps:
            passed = [*templates.references([step.prompt, step.inputs, step.map])]
            needed = [*templates.references([step.args, step.approval])]
            needed += [each for test in (step.when, step.until) if test for each in conditions.references(test)]
            names = {name: known.get(name) for name, *_ in (*passed, *needed)}
            inner, items = {}, []
            try:
                if step.agent is not None:
                    yield step.agent, templates.text(step.prompt or "", names)
                inner = templates.render(step.inputs, names)
                items = items_of(step.map, names) if step.each else []
            except ParError:
                needed += passed
            yield from (_exactly(reference, names) for reference in needed)
            if step.workflow is not None:
                yield from _workflow_reads(plan, step.workflow, inner)
            for item in (items or [None]) if step.each else ():
                yield from reads(step.each or (), own := {**known, step.item: item}, recovery)
                yield from reads(recovery, own, ())
            for body in step.steps, step.parallel, step.then, step.otherwise, step.loop, step.on_failure:
                if body and not isinstance(body, str):
                    yield from reads(body, known, recovery)

    yield from reads(workflow.steps, known := {**workflow.variables, **inputs}, recovery)
    yield from reads(recovery, known, ())


def _exactly(reference: templates.Reference, names: Names) -> Read:
    try:
        value = templates.look_up(reference, names)
    except ParError:  # The step may fail on it, with an error that names the fields which are there.
        value = names[reference[0]]
    return None, (value, decimals_in(value))
