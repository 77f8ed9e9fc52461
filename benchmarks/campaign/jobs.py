"""What the witness heard of one client's workflow runs or tasks, held against what the public API says of them."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from par_host import Host, ParError, StepState

WORKFLOWS: Mapping[str, Sequence[Sequence[str]]] = {
    "in_turn": [["pay1"], ["look2"], ["pay3"]],
    "fan_in": [["pay1", "look2", "pay3"], ["pay4"]],
    "fan_out": [["look1"], ["pay2", "pay3"]],
}
"""The ids of the steps, each named after its tool. Those of one inner list run in parallel."""


@dataclass
class Stored:
    status: str
    output: Any
    steps: Mapping[str, StepState]


class Job:
    """A workflow run or a task. Its id decides what it does."""

    def __init__(self, kind: str, client: str, id: str) -> None:
        self.kind, self.client, self.id = kind, client, id
        self.shape = random.Random(id).choice([*WORKFLOWS, *(("pay", "pay", "look") if kind == "task" else ())])
        self.stages = WORKFLOWS.get(self.shape, [["tool"]])
        self.kills = 0
        """How many it has lived through."""
        self.is_stored = self.is_accepted = self.is_acknowledged = False
        self.output: Any = None
        self.effects: list[tuple[str, str]] = []
        """The step and the receipt of each, in the order in which they were made."""
        self.skipped: set[str] = set()
        self._completed: dict[str, Any] = {}

    def receipts(self, step: str) -> list[str]:
        return [receipt for made_by, receipt in self.effects if made_by == step]

    @classmethod
    def brief(cls, output: Any) -> Any:
        """A tool's result repeats its receipt, and a line to the witness must be short enough to be written whole."""
        if isinstance(output, list):
            return [*map(cls.brief, output)]
        return output[:8] if isinstance(output, str) else output

    async def read(self, host: Host, scope: str) -> Stored | None:
        try:
            record = await (host.tasks if self.kind == "task" else host.workflows).status(self.id, scope=scope)
        except ParError as error:
            if error.code not in ("run_not_found", "task_not_found"):
                raise
            return None
        try:
            steps = await host.workflows.steps(record.run_id, scope=scope) if record.run_id else ()
        except ParError as error:
            if error.code != "run_not_found":  # A task may name its run before that is stored.
                raise
            steps = ()
        tools = {step.path.rpartition(".")[2]: step for step in steps if step.kind == "tool"}
        return Stored(record.status, self.brief(record.output), tools)

    def faults(self, stored: Stored | None) -> Iterator[tuple[str, str]]:
        """Each broken promise, as its kind and the thing concerned."""
        if not stored and (self.is_accepted or self.is_stored):
            yield "accepted work lost", self.id
        self.is_stored = stored is not None
        status, steps = (stored.status, stored.steps) if stored else ("missing", {})
        if self.is_acknowledged and not (stored and (status, stored.output) == ("completed", self.output)):
            yield "acknowledged result lost", f"{self.id} is {status}"
        if status in ("failed", "cancelled"):
            yield "run failed", f"{self.id} is {status}"
        completed = {id: self.brief(step.output) for id, step in steps.items() if step.status == "completed"}
        for id, output in self._completed.items():
            if id not in completed or completed[id] != output:
                yield "completed step lost", f"{self.id}/{id}"
        self._completed = completed

        for id in (id for ids in self.stages for id in ids):
            key, receipts = f"{self.id}/{id}", self.receipts(id)
            if len(receipts) > 1 and (id.startswith("pay") or self.shape == "pay"):
                yield "tool run twice", key
            if receipts and id not in steps:
                yield "effect without a logged call", key
            if status == "completed" and id not in completed:
                yield "step left out", key
            if id in completed and completed[id] not in receipts[-1:] + [None] * (id in self.skipped):
                yield "untrue result", key
        if stored and status == "completed":
            last = [completed.get(id) for id in self.stages[-1]]
            if stored.output != (last if last[1:] else last[0]):
                yield "untrue result", self.id

        stage_of = {id: at for at, ids in enumerate(self.stages) for id in ids}
        order = [stage_of[id] for id, _ in self.effects]
        before = {id for ids in self.stages[: max(order, default=0)] for id in ids}
        if order != sorted(order) or before - completed.keys():
            yield "steps out of order", f"{self.id}: {' '.join(id for id, _ in self.effects)}"

    def phase(self, stored: Stored | None) -> str:
        """Where a kill has left it."""
        if not stored:
            return "sent, not stored"
        if stored.status == "completed":
            return "ended, not acknowledged"
        if stored.status in ("waiting", "suspended"):
            return "waiting to be resolved or taken up"
        if begun := [id for id, step in stored.steps.items() if step.status != "completed"]:
            return "effect made, result not stored" if any(map(self.receipts, begun)) else "call started, no effect yet"
        return "between steps" if stored.steps else "stored, no step begun"


class JobLedger:
    """The client sends one job at a time."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name
        self.jobs: dict[str, Job] = {}
        self.open: Job | None = None
        self.unchecked: set[Job] = set()
        self.effects: list[Mapping[str, Any]] = []

    def hear(self, mark: Mapping[str, Any]) -> None:
        id, _, step = (mark.get("request") or mark.get("key", "")).partition("/")
        if mark["what"] == "sent":
            self.open = self.jobs[id] = Job(self.kind, self.name, id)
        if not id:
            return
        self.unchecked.add(job := self.jobs[id])
        match mark["what"]:
            case "accepted":
                job.is_accepted = True
            case "acknowledged":
                job.is_acknowledged, job.output, self.open = True, mark["output"], None
            case "effect":
                job.effects.append((step, mark["receipt"]))
                self.effects.append(mark)
            case "resolving" if mark["action"] == "skip":
                job.skipped.add(mark["step"])
