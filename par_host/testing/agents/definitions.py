"""What each key of an agent's definition does."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from par_host import (
    Agent,
    Message,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    ParError,
    ReasoningDelta,
    RunContext,
    TextDelta,
    Usage,
)
from par_host.testing.agents.rig import SAME_RUN, Rig, ServiceContract, Work, promises, refused, said, same, until
from par_host.testing.scripted import ScriptedModel
from par_host.toolkit.json_schema import validator_for

DEFINED = "The promise of definitions (each key of an agent has its effect)"
GUARDED = "The promise of guardrails (what they refuse is neither sent, shown nor logged)"
call = ScriptedModel.call
ADD, TO_B = call("add", a=1), call("transfer_to_b", task="Refund 7")
CUT = [ModelResponse(Message("assistant", (text,)), "length") for text in ("[1,", "2")]


@dataclass
class City:
    name: str


def _known(city: City, run: RunContext) -> City:
    if city.name != run.deps:
        raise ModelRetry("Not there.")
    return City(city.name.title())


_FORESEEN = "unknown_function", "invalid_output_type", "invalid_template", "unknown_agent", "client_tool_conflict"
_CITY = {"output_type": City, "output_retries": 1}
_OUTCOMES: list[tuple[dict[str, Any], list[Any], Any]] = [  # the agent, its model's steps, the output or the code
    ({"stop": ("x",)}, [CUT[0]], ("[1,", "length")),
    ({"max_continuations": 1}, CUT, ("[1,2", "length")),
    ({"max_continuations": 2, "output_type": list[int]}, [*CUT, "]"], ([1, 2], "stop")),
    ({"max_iterations": 1, "on_iteration_limit": "answer"}, [ADD, "Best."], ("Best.", "iteration_limit")),
    ({"stop_at_tools": ["add"]}, [call("add"), ADD], ("1", "stop")),
    ({"timeout": 0.05}, [lambda request: asyncio.Future()], "run_timeout"),
    ({"output_type": int}, ['{"value": 0}'], (0, "stop")),
    ({"output_type": {"type": "array", "items": {"type": "integer"}}}, ['["x"]', '{"value": [1]}'], ([1], "stop")),
    (_CITY, ['{"name": 7}', 'See [1]: {"name": "a}"}.'], (City("a}"), "stop")),
    (_CITY, ['So:\n```json\n{"name": "a"}\n```'], (City("a"), "stop")),
    (_CITY, ['{"name": "a"} or {"name": "b"}', "{}"], "invalid_output"),
    ({**_CITY, "output_validator": _known}, ['{"name": "mu"}', '{"name": "oslo"}'], (City("Oslo"), "stop")),
    ({"output_validator": lambda text: text != "Maybe."}, ["Maybe.", "Yes."], ("Yes.", "stop")),
    ({"output_guardrails": [lambda text: text.upper(), lambda text: f"{text}!"]}, ["hi"], ("HI!", "stop")),
    ({"output_type": int, "output_validator": lambda n: n + 1}, ["1"], (2, "stop")),
    ({"output_validator": lambda text: text.upper()}, ["hi"], ("HI", "stop")),
    ({"output_guardrails": [lambda text: text.replace("1,2", "*")], "max_continuations": 1}, CUT, ("[1,*", "length")),
    ({"output_validator": lambda text: 7}, ["hi"], "hook_failed"),
    *[({"instructions": it}, [], "hook_failed") for it in (lambda: 7, lambda: 1 / 0)],
    ({"instructions": "{{agent.absent}}"}, [], "unknown_variable"),
    ({"input_guardrails": [lambda text: False]}, [], "guardrail_tripped"),
    ({"input_guardrails": [lambda text: {}]}, [], "hook_failed"),
    ({"instructions": {"function": "json:absent"}}, [], "unknown_function"),
    ({"output_type": {"type": "nonsense"}}, [], "invalid_output_type"),
    ({"instructions": "{{who}}"}, [], "unknown_variable"),
    ({"instructions": "{{ who | upper }}"}, [], "invalid_template"),
    ({"output_validator": "json:absent"}, [], "unknown_function"),
    ({"client_tools": [{"name": "add"}]}, [], "client_tool_conflict"),
    ({"instructions": {"function": "builtins:repr"}, "output_guardrails": ["string:capwords"]}, ["hi"], ("Hi", "stop")),
    ({"stop_at_tools": ["add"], "output_guardrails": [lambda text: f"{text}!"]}, [ADD], ("1!", "stop")),
    ({"output_type": int, "output_retries": 9, "max_iterations": 2}, ["x", "y"], "invalid_output"),
    ({"output_type": bool, "output_validator": lambda it: not it}, ["true"], (False, "stop")),
    ({"handoffs": ["absent"]}, [], "unknown_agent"),
    ({"handoffs": ["b"]}, [[TO_B, ADD, TO_B], "[7]"], ([7], "stop")),
]


class DefinitionTests(ServiceContract):
    @promises(DEFINED)
    async def test_each_key_shapes_the_outcome_and_a_repeat_gives_the_same(self, rig: Rig) -> None:
        async with rig.host(tools=[Work().add]) as host:
            host.agents.register(Agent(name="b", model="mock/m", output_type=list[int]))
            for number, (keys, steps, expected) in enumerate(_OUTCOMES):
                host.agents.register(Agent(name=(name := f"a{number}"), model="mock/m", tools=["add"], **keys))
                rig.model.script(*steps)
                faults = [fault.code for fault in await host.agents.check(name)]
                same(faults, [expected] * (expected in _FORESEEN), f"the faults of {keys}")
                if isinstance(expected, str):
                    with refused(expected, f"a turn of {keys}"):
                        await host.agents.invoke(name, "Go.")
                for _ in range(0 if isinstance(expected, str) else 2):
                    it = await host.agents.invoke(name, "Go.", deps="oslo", request_id=name)
                    same((it.text if it.output is None else it.output, it.finish), expected, f"the outcome of {keys}")
                rig.model.assert_done()

    @promises(SAME_RUN)
    async def test_variables_settings_and_the_model_hold_in_another_host(self, rig: Rig) -> None:
        text = r"{{ who.name }} in {{place}} {{agent}} {{tools}} \{{x}}"
        agent = {"instructions": text, "variables": {"place": "Oslo"}, "top_p": 0.5, "tool_choice": "required"}
        given: Any = {"variables": {"who": City("{{place}}")}, "settings": {"temperature": 0}, "model": "mock/big"}
        async with rig.host(ADD, ParError("Down.", code="down"), tools=[Work().add], agent=agent) as host:
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "Go.", session_id="s", output_type=int, **given)
        first = rig.model.requests[0]
        async with rig.host('{"value": 1}', "2", tools=[Work().add], agent=agent) as host:
            same((await host.agents.resume("s", output_type=int)).output, 1, "the output")
            await host.agents.invoke("a", "More.", session_id="s", output_type=int, **given)
        for it, choice in zip([first, *rig.model.requests], ("required", "auto", "required"), strict=True):
            same((it.model, it.instructions), ("mock/big", "{{place}} in Oslo a add {{x}}"), "the request")
            expected = {"top_p": 0.5, "temperature": 0, "tool_choice": choice}
            same({"tool_choice": "auto", **it.settings}, expected, "the settings")
            assert "integer" in str(it.output_schema), "the model is not given the schema"

    @promises(DEFINED)
    async def test_a_handoffs_target_goes_on_with_its_own_definition(self, rig: Rig) -> None:
        target = Agent(name="b", model="mock/other", instructions=lambda run: f"Bill {run.deps}.", description="Bills.")
        for context, opening in (True, "Help."), (False, "Refund 7"):
            async with rig.host(TO_B, "Done.", agent={"handoffs": [{"agent": "b", "context": context}]}) as host:
                host.agents.register(target)
                host.agents.register_deps("a", lambda run: run.scope)
                same((await host.agents.invoke("a", "Help.", scope="ana")).agent, "b", "who answered")
            first, last = rig.model.requests
            assert "Bills." in first.tools[0].description, "the model is not told what the target is for"
            fits = validator_for(dict(first.tools[0].parameters)).is_valid
            same([fits(it) for it in ({}, {"task": "x"}, {"task": 7})], [context, True, False], "what a transfer takes")
            found = last.model, last.instructions, [*last.tools], said(last)[0], len(last.messages)
            same(found, ("mock/other", "Bill ana.", [], ("user", opening), 3 if context else 1), "the target's request")

    @promises(GUARDED)
    async def test_text_is_shown_only_once_it_has_passed(self, rig: Rig) -> None:
        for piecewise, expected in (False, ["One. Two"]), (True, ["One. ", "Two"]):
            guard = {"check": lambda text: "secret" not in text, "piecewise": piecewise}
            agent = {"output_guardrails": [guard], "input_guardrails": [lambda text, run: f"{run.agent}: {text}"]}
            async with rig.host("One. Two", "The secret is 7. Bye.", agent=agent) as host:
                async with host.agents.stream("a", "Hi", session_id=(id := f"s{piecewise}")) as run:
                    same([it.text async for it in run if it.type == "text_delta"], expected, "the deltas")
                with refused("guardrail_tripped", "an answer with a secret"):
                    async with host.agents.stream("a", "More", session_id=id) as run:
                        async for event in run:
                            assert "secret" not in repr(event), f"{event} was shown"
                assert "secret" not in repr(await host.sessions.read(id)), "the secret was logged"
            same(said(rig.model.requests[-1])[-1], ("user", "a: More"), "the input")

    @promises(GUARDED)
    async def test_what_was_shown_is_withdrawn_by_a_retry_or_a_refusal_whose_cost_counts(self, rig: Rig) -> None:
        async def talk(request: ModelRequest) -> Any:
            request.emit(ReasoningDelta("Hm."))
            request.emit(TextDelta("One. T"))
            await until(lambda: shown.count("One. ") == len(rig.model.requests))
            if len(rig.model.requests) == 1:
                return ParError("Cut.", retryable=True, details={"retry_after": 0})
            return ModelResponse(Message("assistant", ("secret",)), usage=Usage(1, 2))

        shown, guard = list[str](), {"check": lambda text: "secret" not in text, "piecewise": True}
        async with rig.host(talk, talk, "Fine.", agent={"output_guardrails": [guard]}) as host:
            with refused("guardrail_tripped", "an answer with a secret"):
                async with host.agents.stream("a", "Hi", session_id="s") as run:
                    async for it in run:
                        shown += [getattr(it, "text", "reset")] * it.type.endswith(("_delta", "_reset"))
            same((shown, (await host.agents.resume("s")).usage), (["One. ", "reset"] * 2, Usage(1, 2)), "it")

    @promises(DEFINED)
    async def test_a_sub_agent_gives_its_output_its_failure_or_its_wait(self, rig: Rig) -> None:
        ask, work = call("b", input="Go."), Work()
        steps: Any = ask, ParError("Down.", code="down"), ask, ADD, '{"name": "Oslo"}', "Done."
        async with rig.host(*steps, agent={"instructions": "{{current_date}}"}) as host:
            host.tools.register(work.add, approval=True)
            undo = host.agents.register(Agent(name="b", model="mock/m", tools=["add"], as_tool=True, output_type=City))
            days = {datetime.now(UTC).date().isoformat()}
            [asked] = (await host.agents.invoke("a", "Go.", session_id="s")).approvals
            await host.approvals.decide(asked.id, approve=True, by="ana")
            same(((await host.agents.resume("s")).text, work.added), ("Done.", [(1, 0)]), "the answer, and what ran")
            undo()
            same([tool.name for tool in host.tools.list()], ["add"], "the tools after the undo")
        failed, answered = [it for it in rig.model.requests[-1].messages if it.role == "tool"]
        same((failed.is_error, "Down." in failed.text, answered.text), (True, True, '{"name":"Oslo"}'), "the results")
        assert rig.model.requests[0].instructions in {*days, datetime.now(UTC).date().isoformat()}, "the date is wrong"

    @promises(DEFINED)
    async def test_one_huge_message_does_not_end_a_conversation(self, rig: Rig) -> None:
        def answer(request: ModelRequest) -> Any:
            fits = sum(len(it.text) for it in request.messages) < 50_000
            return "Fits." if fits else ParError("Too long.", code="context_overflow")

        async with rig.host([call("read", n=4400), call("read", n=100_000)], *[answer] * 9) as host:
            host.tools.register(lambda n: f"Head{'.' * n}tail", name="read")
            same((await host.agents.invoke("a", "Go.", session_id="s")).text, "Fits.", "the answer")
            with refused("context_overflow", "a huge input"):
                await host.agents.invoke("a", f"Head{'.' * 100_000}tail", session_id="s")
            same((await host.agents.invoke("a", "Sorry.", session_id="s")).text, "Fits.", "the next answer")
        small, large, _, input = rig.model.requests[-1].messages[2:6]
        found = len(small.text), large.is_error, {it.text[:4] + it.text[-4:] for it in (large, input)}
        same(found, (4408, False, {"Headtail"}), "the small result, and the ends of what was cut")

    @promises(DEFINED)
    async def test_generate_and_invoke_parallel(self, rig: Rig) -> None:
        work, down = Work(), ParError("Down.", code="down")

        async def reply(request: ModelRequest) -> Any:
            if (text := request.messages[-1].text) == "bad":
                await until(lambda: work.waits)
            return {"slow": call("wait"), "bad": down}.get(text, text + request.run.scope)

        async with rig.host(*CUT, "]", *[reply] * 5, tools=[work.wait]) as host:
            found = (await host.agents.generate("a", "Go.")).text, [*rig.model.requests[0].tools]
            same(found, ("[1,2]", []), "generate")
            for wrong in dict[str, Any](max_concurrency=0), {"on_failure": "ignore"}, {"calls": [("a", "Go."), "ab"]}:
                with refused("invalid_input", f"`invoke_parallel` with {wrong}"):
                    await host.agents.invoke_parallel(**{"calls": [("a", "Go.")], **wrong})
            with refused("down", "calls of which one fails"):
                await host.agents.invoke_parallel([("a", "slow"), ("a", "bad"), ("a", "never")], max_concurrency=2)
            same((work.cancelled, len(rig.model.requests)), (True, 5), "whether the other stopped, and the requests")
            calls: Any = [("a", "1"), ("a", "bad"), {"agent": "a", "input": "2", "scope": "y"}]
            results = await host.agents.invoke_parallel(calls, on_failure="continue", scope="x")
            same([it.code if isinstance(it, ParError) else it.text for it in results], ["1x", "down", "2y"], "results")

    @promises(DEFINED)
    async def test_regenerate_answers_the_last_message_anew(self, rig: Rig) -> None:
        steps = "One.", ADD, "Two.", "Anew.", "Again."
        async with rig.host(*steps, tools=[Work().add], agent={"instructions": "{{who}}"}) as host:
            for text, deps in ("Ana", "db"), ("Ben", None):
                await host.agents.invoke("a", text, session_id="s", variables={"who": text}, deps=deps, request_id=text)
            if hasattr(host.agents, "stream_resume"):
                same((await host.agents.resume("s", regenerate=True, model="mock/big")).text, "Anew.", "the answer")
                it = rig.model.requests[-1]
                found = it.model, it.instructions, [message.text for message in it.messages]
                same(found, ("mock/big", "Ben", ["Ana", "One.", "Ben"]), "the request")
                host.agents.register(Agent(name="b", model="mock/m", instructions="Not {{who}}."))
                again = partial(host.agents.resume, "s", regenerate=True, agent="b")
                asked, answer, *_ = (await host.conversations.messages("s")).items
                for code, id in ("message_not_found", answer.id), ("deps_required", asked.id):
                    with refused(code, "a regeneration"):
                        await again(message_id=id)
                host.agents.register_deps("b", lambda run: run.agent)
                await again(message_id=asked.id)
                it = rig.model.requests[-1]
                same((it.instructions, said(it), it.run.deps), ("Not Ana.", [("user", "Ana")], "b"), "an earlier one")
                with refused("request_superseded", "the repeat of a request that was rewound"):
                    await host.agents.invoke("a", "Ben", session_id="s", request_id="Ben")

    @promises("The promise of `check` (what a stored turn needs and this host lacks is named)")
    async def test_runs_check_names_what_a_waiting_turn_lacks(self, rig: Rig) -> None:
        def prepare_step(step: object) -> None: ...

        guarded = {"output_guardrails": [lambda text: True]}
        async with rig.host([ADD, call("look")], agent=guarded) as host:
            host.tools.register(Work().add, approval=True)
            host.tools.register(lambda: None, name="look")
            host.hooks.add(prepare_step)
            await host.agents.invoke("a", "Go.", session_id="s")
        async with rig.host(agent=guarded, tools=[Work().add]) as host:
            same([fault.code for fault in await host.runs.check()], ["unknown_hook"], "the faults without the hook")
            with refused("unknown_hook", "a resume without the hook"):
                await host.agents.resume("s")
        cases: list[Any] = [
            (guarded, [Work().add], []),
            (guarded, [], ["unknown_tool"]),
            ({}, [Work().add], ["unknown_guardrail"]),
            ({**guarded, "tools": []}, [Work().add], ["tool_not_allowed"]),
            ({**guarded, "instructions": "{{who}}"}, [Work().add], ["unknown_variable"]),
            ({**guarded, "model": "nobody/x"}, [Work().add], ["unknown_provider"]),
            ({"output_guardrails": ["json:absent"]}, [Work().add], ["unknown_function"]),
        ]
        for agent, tools, codes in cases:
            async with rig.host(agent=agent, tools=tools) as host:
                host.hooks.add(prepare_step)
                same([fault.code for fault in await host.runs.check()], codes, f"the faults with {agent}")
