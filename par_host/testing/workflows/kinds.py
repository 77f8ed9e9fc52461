"""What each kind of step gives."""

import asyncio
from typing import Any

from par_host import ToolRequest, ToolResult
from par_host.testing.agents.rig import HOOKED, promises, said, same, until
from par_host.testing.workflows.rig import Rig, WorkflowTests, boom, echo, failure, flow, hold, use

RESULTS = "The promise of results (a run's outcome follows from its definition and its steps, never from their timing)"
TEMPLATES = "The promise of templates (a value keeps its type, and text in a result stays text)"
LIMITS = "The promise of limits (as many steps run at once as are allowed, and no more)"


class KindTests(WorkflowTests):
    @promises(RESULTS)
    async def test_an_agent_answers_in_text_or_by_a_schema(self, rig: Rig) -> None:
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        first = {"id": "text", "agent": "a", "prompt": "On {{topic}}"}
        second = {"id": "data", "agent": "a", "prompt": "Count {{text}}", "output_schema": schema}
        async with rig.host("owls", '{"n": 3}') as host:
            run = await host.workflows.run(flow(first, second, echo(["{{text}}", "{{data.n}}"])), {"topic": "birds"})
        same((run.status, run.output), ("completed", ["owls", 3]), "the outcome")
        same([said(each) for each in rig.model.requests], [[("user", "On birds")], [("user", "Count owls")]], "asked")

    @promises(RESULTS)
    async def test_sequences_conditions_and_sub_workflows_hand_on_results(self, rig: Rig) -> None:
        inner = flow(echo(["{{n}}", "{{unit}}"]), name="inner", variables={"unit": "kg"})
        outer = flow(
            {"steps": [echo(2, id="n")]},
            {"when": "n > 5", "then": echo("big", id="big"), "otherwise": echo("small"), "id": "size"},
            {"when": "n > 5", "then": echo("never"), "id": "nothing"},
            {"workflow": "inner", "inputs": {"n": "{{n}}"}},
            echo(["{{size}}", "{{big}}", "{{nothing}}", "{{result}}"]),
        )
        async with rig.host(workflows=[inner]) as host:
            same((await host.workflows.run(outer)).output, ["small", None, None, [2, "kg"]], "the output")
        same(rig.tools.ran[:-1], [2, "small", [2, "kg"]], "what ran")

    @promises(RESULTS)
    async def test_a_loop_ends_by_its_condition_or_its_bound(self, rig: Rig) -> None:
        early = {"loop": echo("{{round}}"), "max_rounds": 9, "until": "result == 2"}
        async with rig.host() as host:
            run = await host.workflows.run(flow(early, {"loop": echo(["{{result}}"]), "max_rounds": 2}))
        same((run.output, rig.tools.ran), ([[2]], [1, 2, [2], [[2]]]), "the output and what ran")

    @promises(RESULTS)
    async def test_results_come_in_order_whichever_is_quicker(self, rig: Rig) -> None:
        both = {"parallel": [use("after", "slow", {"other": "quick"}, id="slow"), echo("quick")], "id": "both"}
        each = {"map": ["x", "y"], "item": "it", "each": use("after", "{{it}}", {"other": "y"}), "id": "each"}
        async with rig.host() as host:
            run = await host.workflows.run(flow(both, each, echo(["{{both}}", "{{slow}}", "{{each}}"])))
        same(run.output, [["slow", "quick"], "slow", ["x", "y"]], "the output")

    @promises(RESULTS)
    async def test_the_first_success_is_the_first_in_order(self, rig: Rig) -> None:
        slow = {"when": "index == 1", "then": use("after", "slow", {"other": "quick"}), "otherwise": echo("quick")}
        each = {"when": "index == 0", "then": boom("bad"), "otherwise": slow}
        async with rig.host() as host:
            run = await host.workflows.run(flow({"map": [0, 1, 2], "each": each, "reduce": "first_success"}))
            same(run.output, "slow", "the output")
            none = flow({"map": ["x", "y"], "each": boom("{{item}}"), "reduce": "first_success", "id": "m"})
            same(await failure(host.workflows.run(none)), ("boom", "m[0].0"), "the failure where none succeeds")

    @promises(RESULTS)
    async def test_a_majority_ignores_failures_and_a_tie_goes_to_the_earliest(self, rig: Rig) -> None:
        each = {"when": "item == 'bad'", "then": boom("bad"), "otherwise": echo("{{item}}")}
        votes = flow({"map": "{{votes}}", "each": each, "reduce": "majority"})
        async with rig.host() as host:
            for given, winner in (["b", "a", "a"], "a"), (["bad", "bad", "b", "a"], "b"):
                same((await host.workflows.run(votes, {"votes": given})).output, winner, f"the majority of {given}")

    @promises(TEMPLATES)
    async def test_a_template_that_stands_alone_keeps_its_type(self, rig: Rig) -> None:
        given = {"n": 1, "digits": "12", "list": [1.5, True, None]}
        steps = echo("{{digits}}", id="text"), echo(["{{n}}", "{{text}}", "{{list}}", "{{n}} kg", "{{unit}}"])
        async with rig.host() as host:
            run = await host.workflows.run(flow(*steps, variables={"unit": "g", "n": 0}), given)
        same(run.output, [1, "12", [1.5, True, None], "1 kg", "g"], "the output")

    @promises(TEMPLATES)
    async def test_text_in_a_result_is_never_expanded(self, rig: Rig) -> None:
        steps = {"agent": "a", "prompt": "Say {{text}}"}, echo(["{{result}}", "<{{result}}>"])
        async with rig.host("{{secret}}") as host:
            run = await host.workflows.run(flow(*steps, variables={"secret": "42"}), {"text": "{{secret}}"})
        same(run.output, ["{{secret}}", "<{{secret}}>"], "the output")
        same(said(rig.model.requests[0]), [("user", "Say {{secret}}")], "the prompt")

    @promises(LIMITS)
    async def test_a_step_and_a_workflow_each_limit_what_runs_at_once(self, rig: Rig) -> None:
        items = {"map": [1, 2, 3], "each": hold("{{item}}")}
        nested = {"parallel": [{"map": [1, 2], "each": hold("{{item}}")}, hold(3)]}
        async with rig.host() as host:
            for workflow in flow({**items, "max_concurrency": 2}), flow(nested, max_concurrency=2):
                rig.tools.opened.clear()
                run = asyncio.create_task(host.workflows.run(workflow))
                await until(lambda: len(rig.tools.held) >= 2, run)
                await asyncio.sleep(rig.moment / 2)
                same(len(rig.tools.held), 2, "the steps that ran at once")
                rig.tools.opened.set()
                same((await run).status, "completed", "the status")

    @promises(HOOKED)
    async def test_a_tool_step_passes_the_hooks_and_the_checks(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            if call.arguments["value"] == "blocked":
                return ToolResult("Not this.", True, "blocked")
            call.arguments["value"] += "!"
            return await call_next(call)

        async with rig.host(hooks=[wrap_tool_call]) as host:
            same((await host.workflows.run(flow(echo("hi")))).output, "hi!", "the rewritten call")
            same(await failure(host.workflows.run(flow(echo("blocked")))), ("blocked", "0"), "the blocked call")
            mistyped = host.workflows.run(flow(boom("x", {"times": "{{times}}"})), {"times": "many"})
            same(await failure(mistyped), ("invalid_arguments", "0"), "the mistyped call")
        same(rig.tools.ran, ["hi!"], "what ran")
