"""Conditions, and the faults of a definition."""

from typing import Any

from par_host.testing.agents.rig import promises, same
from par_host.testing.workflows.rig import Rig, WorkflowTests, echo, failure, flow

VALUES = {
    "n": 10,
    "ten": " 10\n",
    "said": "False",
    "text": "Order A-17 is late",
    "none": None,
    "tags": ["a", 2],
    "order": {"total": 9.5, "note": None},
    "json": '{"ok": true, "list": []}',
    "is-new": True,
}
TRUE = """
n == 10 and n != 11 and n >= 10 and n <= 1e1 and n > -1
ten == 10 and ten > 9 and ten > "9" and ten != "10"
"2026-01-02" < "2026-02-01"
{{ order.total }} < 10
order.missing.deeper == null and none != 0 and none != false and true != 1
said == false and not said
is-new and json.ok
true or false and false
not (true and false) and not n == 11
"a" in tags and "2" in tags and "b" not in tags and n in [1, n,]
text contains "late" and "Late" not in text and none not in text and 1 not in none
order has "note" and not order has "x" and json has "ok" and not none has "x" and "total" in order
empty(none) and empty(json.list) and empty(" ") and empty("[]") and not empty(0)
len(tags) == 2 and len(text) == 18 and len(none) == 0 and len(json) == 2
text matches "[A-Z]-\\d+" and text matches '(?i)^order' and not text matches "^late" and n matches "^10$"
"2026-01-01T01:00:00+02:00" < "2026-01-01T00:00:00Z" and not n > 10 and not n < 10 and n <= 10
none == null or none > 1
tags == ["a", 2]
"""
_FAULTS: list[tuple[list[Any], str]] = [
    ([echo("{{b}}"), echo(1, id="b")], "0"),
    ([{"parallel": [echo(1, id="a"), echo("{{a}}")]}], "0.1"),
    ([{"when": "true", "then": echo(1, id="a"), "otherwise": echo("{{a}}")}], "0.otherwise.0"),
    ([{"map": [1], "each": echo(1, id="a")}, echo("{{a}}")], "1"),
    ([echo(1, on_failure=echo(1, id="a")), echo("{{a}}")], "1"),
    ([echo(1, id="a"), {"steps": echo(1, id="a")}], "1.a"),
    ([echo(1, id="result")], "result"),
    ([echo(1, id="price")], "price"),
    ([echo("{{prize}}")], "0"),
    ([echo("{{round}}")], "0"),
    ([{"map": [1], "item": "row", "each": echo("{{item}}")}], "0[*].0"),
    ([{"map": [1], "item": "index", "each": echo(1)}], "0"),
    ([{"map": "price", "each": echo(1)}], "0"),
    ([{"loop": echo(1), "max_rounds": 2, "until": "a = 1"}], "0"),
    ([{"approval": "{{price"}], "0"),
    ([{"approval": "?", "roles": [""]}], "0"),
    ([{"id": "a", "steps": {"tool": "sayy"}}], "a.0"),
    ([{"agent": "nobody", "prompt": "Hi"}], "0"),
    ([echo(1, on_failure=echo("{{prize}}"))], "0.on_failure.0"),
    ([{"agent": "a", "prompt": "Hi", "output_schema": {"type": "nonsense"}}], "0"),
    ([{"workflow": "other"}], "0"),
    ([{"workflow": "w"}], "0"),
]


class DefinitionTests(WorkflowTests):
    @promises("The promise of conditions (they mean the same in every engine)")
    async def test_conditions(self, rig: Rig) -> None:
        async with rig.host() as host:
            steps = [{"when": f"not ({it})", "then": echo(n)} for n, it in enumerate(TRUE.strip().splitlines())]
            await host.workflows.run(flow(*steps, {"when": "n", "then": echo("end")}), VALUES)
            same(rig.tools.ran, ["end"], "the lines that did not hold, and the end")
            for wrong in "text > 1", "none < 1", "tags < tags", "true > 0", "len(n)", "1 in n":
                run = host.workflows.run(flow({"when": wrong, "then": echo(1)}), VALUES)
                same(await failure(run), ("condition_failed", "0"), f"the outcome of {wrong}")

    @promises("The promise of checks (a fault is named with its step, and nothing is stored)")
    async def test_a_fault_is_refused_with_its_path(self, rig: Rig) -> None:
        async with rig.host() as host:
            for steps, path in _FAULTS:
                faults = await host.workflows.check(workflow := flow(*steps, inputs=["price"]))
                same([(it.details["workflow"], it.details["step"]) for it in faults], [("w", path)], f"in {steps}")
                same(await failure(host.workflows.run(workflow, {"price": 1})), (faults[0].code, path), "the run")
            same([*await host.workflows.runs()], [], "the runs")

    @promises("The promise of `check` (what a stored run needs and this host lacks is named)")
    async def test_runs_check_names_what_a_waiting_run_lacks(self, rig: Rig) -> None:
        async with rig.host() as host:
            await host.workflows.run(flow({"approval": "?"}, echo(1)), run_id="r")
            same([*await host.runs.check()], [], "the faults in its own host")
        async with rig.host(tools=False, worker=None) as host:
            same([(it.id, it.code) for it in await host.runs.check()], [("r", "unknown_tool")], "the faults")
