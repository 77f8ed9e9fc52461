"""The shape of a definition: paths, and which ids a step hands to those after it."""

from collections.abc import Iterator, Sequence

from par_host import WorkflowStep

LEAVES = ("agent", "tool", "approval")


def placed(steps: Sequence[WorkflowStep], path: str) -> Iterator[tuple[str, WorkflowStep]]:
    """Each step of a list with its path."""
    for position, step in enumerate(steps):
        yield f"{path}.{step.id or position}" if path else str(step.id or position), step


def inner_ids(step: WorkflowStep) -> list[str]:
    """Those within it that later steps see. A map's items, a sub-workflow and a recovery keep theirs."""
    bodies = (step.steps, step.parallel, step.then, step.otherwise, step.loop)
    inner = [child for body in bodies for child in body or ()]
    return [name for child in inner for name in (child.id, *inner_ids(child)) if name]
