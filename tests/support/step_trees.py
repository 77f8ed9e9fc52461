"""Seeded random step trees, and the comparison of an engine with the naive evaluator.

async with Host.from_dict({..., "agents": AGENTS}, instances={"providers.mock": world := World()}) as host:
    world.equip(host)
    await compare(host, world, tree(seed), waits=True)
"""

import asyncio
import itertools
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from par_host import Message, ModelResponse, ParError, Workflow
from support.naive_steps import INPUTS, KINDS, Expected, Race, answer_of, approves

AGENTS = {"a": {"model": "mock/m"}}


@dataclass
class Tree:
    name: str
    """Of the root. No two seeds share a name."""
    workflows: dict
    """Plain tables, by name."""


def tree(seed, size=12):
    """It has about `size` steps."""
    for attempt in range(100):
        maker = _Maker(random.Random(f"{seed} {attempt}"), f"t{seed}", size)
        made = Tree(maker.workflow(depth=0), maker.workflows)
        with suppress(Race):
            if len(Expected(made).steps) <= 5 * size:
                return made
    raise AssertionError(f"The seed {seed} gives no usable tree.")


class _Maker:
    def __init__(self, rng, prefix, size):
        self.rng, self.prefix, self.left, self.numbers, self.workflows = rng, prefix, size, itertools.count(), {}

    def workflow(self, depth):
        name, rng = f"{self.prefix}_{next(self.numbers)}", self.rng
        visible = ["x", "xs", "result"]
        steps = self.steps(visible, depth, most=4)
        table = {
            "name": name,
            "steps": [*steps, self.tool(visible, "note", 4)],
            "max_concurrency": rng.choice([1, 2, 8]),
        }
        table["on_failure"] = rng.choice(["fail", "fail", "continue", [self.tool(["result"], "note")]])
        self.workflows[name] = table | {"inputs": ["x", "xs"]} | ({"timeout": 600} if rng.random() < 0.2 else {})
        return name

    def steps(self, visible, depth, most=2):
        """Adds to `visible` what later steps see."""
        return [self.step(visible, depth) for _ in range(self.rng.randint(1, most))]

    def tool(self, visible, name, most=2):
        seen = [f"{{{{{each}}}}}" for each in ["result", *self.rng.sample(visible, min(most, len(visible)))]]
        return {"tool": name, "args": {"tag": f"{self.prefix} {next(self.numbers)}", "seen": seen}}

    def step(self, visible, depth):
        rng, before = self.rng, [*visible]
        self.left -= 1
        leaves = ("tool", "tool", "tool", "agent", "approval")
        kinds = leaves if depth > 2 or self.left < 0 else (*leaves, *KINDS[3:], "map", "parallel")
        step = self.of_kind(rng.choice(kinds), visible, depth + 1)
        if rng.random() < 0.15:
            step["timeout"] = 600  # never reached, but it changes how the step is logged
        if rng.random() < 0.3:
            step["on_failure"] = rng.choice(["continue", "fail", None, None]) or self.steps(before, depth + 2)
        if rng.random() < 0.6:
            visible.append(step.setdefault("id", f"s{next(self.numbers)}"))
        return step

    def of_kind(self, kind, visible, depth):
        rng, number = self.rng, next(self.numbers)
        limit = rng.choice([{}, {}, {"max_concurrency": 1}, {"max_concurrency": 2}])
        match kind:
            case "tool":
                step = self.tool(visible, rng.choice(["note", "note", "note", "vote", "shaky", "shaky", "guarded"]))
                return step | rng.choice([{}, {"retries": 1, "retry_delay": 0}])
            case "agent":
                return {"agent": "a", "prompt": f"{self.prefix} {number} {{{{{rng.choice(visible)}}}}}"}
            case "approval":
                return {"approval": f"{number} {{{{{rng.choice(visible)}}}}}"}
            case "steps":
                return {"steps": self.steps(visible, depth, most=3)}
            case "workflow":
                return {
                    "workflow": self.workflow(depth),
                    "inputs": {"x": f"{{{{{rng.choice(visible)}}}}}", "xs": [3, 4]},
                }
            case "map":
                each = self.steps([*visible, "index", f"item{number}"], depth)
                reduce = rng.choice(["collect", "first_success", "majority"])
                source = rng.choice(["{{xs}}", "{{xs}}", ["{{result}}", "b"], [5, 6, 7, 8], []])
                return {"map": source, "item": f"item{number}", "each": each, "reduce": reduce, **limit}
            case "loop":
                inner = [*visible, "round"]
                step = {"loop": self.steps(inner, depth), "max_rounds": rng.randint(1, 3)}
                visible += inner[len(visible) + 1 :]
                return step | rng.choice([{}, {"until": self.condition(inner)}])
        condition, views = self.condition(visible), [[*visible] for _ in range(rng.randint(2, 3))]
        if kind == "parallel":
            step = {"parallel": [self.step(view, depth) for view in views], **limit}
        else:
            bodies = zip(("then", "otherwise"), views[: rng.randint(1, 2)], strict=False)
            step = {"when": condition} | {key: self.steps(view, depth) for key, view in bodies}
        visible += [name for view in views for name in view[len(visible) :]]
        return step

    def condition(self, visible):
        counters = [f"{name} == 1" for name in ("index", "round") if name in visible]
        return self.rng.choice([*counters, f"{self.rng.choice(visible)} {self.rng.choice(['==', '!='])} null"])


class World:
    """The tools, the model and the decider. Each call takes a random moment."""

    def __init__(self):
        self.calls = Counter()
        self._rng = random.Random(0)

    def equip(self, host):
        def named(name):
            async def tool(tag: str, seen: list):
                return await self._call(name, tag, seen)

            return tool

        for name in "note", "vote", "shaky", "guarded":
            host.tools.register(named(name), name=name, approval=name == "guarded", idempotent=True)

    async def complete(self, request):
        return ModelResponse(Message("assistant", (await self._call("model", request.messages[0].text, []),)), "stop")

    async def _call(self, name, tag, seen):
        self.calls[json.dumps([tag, seen], sort_keys=True)] += 1
        await asyncio.sleep(self._rng.choice([0, 0, 0.001, 0.004]))
        if (answer := answer_of(name, tag, seen)) is None:
            raise ParError("No luck.", code="boom")
        return answer


async def compare(host, world, tree, *, waits):
    """Run the tree, and hold it against the evaluator. With `waits`, each pass is followed by one decision."""

    async def decide(approval):
        approve = approves(approval.arguments or approval.prompt)
        await host.approvals.decide(approval.id, approve=approve, by="rule")

    service, expected, run_id = host.workflows, Expected(tree), f"{tree.name}_{waits}"
    undos = [service.register(Workflow(**table)) for table in tree.workflows.values()]
    undos += [] if waits else [host.approvals.add_handler(decide)]
    earlier = world.calls.copy()
    try:
        run = await service.run(tree.name, INPUTS, run_id=run_id)
        while run.status == "waiting":
            assert {each.id for each in await host.approvals.list(session_id=run_id)} == {a.id for a in run.approvals}
            await decide(run.approvals[-1])
            run = await service.resume(run_id)
        assert (run.output, set()) == (expected.output, expected.causes)
    except ParError as error:
        assert (error.details.get("step"), error.code) in expected.causes, error
    finally:
        for undo in undos:
            undo()
    assert not await host.approvals.list(session_id=run_id)

    shown = {step.path: (step.kind, step.status, step.output) for step in await service.steps(run_id)}
    assert [*shown] == [path for path in expected.steps if path in shown]
    for path, state in expected.steps.items():
        assert shown.get(path) in (state, *[None, (state[0], "cancelled", None)] * (path in expected.optional)), path
    ended = [path for path in expected.calls if shown.get(path) == expected.steps[path]]
    made = Counter({call: n for call, n in (world.calls - earlier).items() if f'"{tree.name.split("_")[0]} ' in call})
    assert made == Counter(call for path in ended for call in expected.calls[path])
