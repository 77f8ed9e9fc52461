"""What is read from an answer: its typed output, whole and in part, and its citations."""

import json
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Field

from par_host import Citation, Message, ModelRequest, ModelResponse, ParError, TextDelta, Usage
from par_host.testing.agents.rig import Rig, ServiceContract, promises, refused, same
from par_host.toolkit.json_schema import validator_for

READ = "The promise of outputs (the result has what the model meant, and never a guess)"


class City(BaseModel):
    name: str
    people: int


class Node(BaseModel):
    value: int | None
    below: list["Node"] = []


class Nowhere(BaseModel):
    why: str = Field(default="unknown", validation_alias="because")


OSLO, TEXT = City(name="Oslo", people=7), '{"name": "Oslo", "people": 7}'
WRONG, OTHER = '{"name": "Oslo", "people": "many"}', '{"name": "example", "people": 0}'
_OBEYING: list[Any] = [  # the type, the answer and the output
    (City.model_json_schema(), TEXT, OSLO.model_dump()),
    (list[City], f'{{"value": [{TEXT}]}}', [OSLO]),
    (Node | None, '{"value": null}', None),
    (Node, '{"value": 1, "below": [{"value": 2}]}', Node(value=1, below=[Node(value=2)])),
    ({"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}}, '{"value": [1, [2]]}', [1, [2]]),
    (City | Nowhere, '{"value": {"name": "Oslo", "people": 7, "note": "big"}}', OSLO),
    (City | Nowhere, '{"value": {"because": "war"}}', Nowhere.model_construct(why="war")),
    (list[Decimal], '{"value": [12345678901234567.10, 2]}', [Decimal("12345678901234567.10"), 2]),
]
_LOOSE: list[Any] = [
    *[(City, it % TEXT, OSLO) for it in ("{a} %s {b}", "In [0, 9) :-{ %s", '{"temp": 3} gave %s, "so')],
    *[(City, it % TEXT, OSLO) for it in (f" <think>{OTHER}</think>%s", f"%s, so:\r\n```json\r\n{TEXT[:-1]} }}\r\n```")],
    (City, 'It is {"name": "}``` </think> \\" [", "people": 7}.', City(name='}``` </think> " [', people=7)),
    (Node | None, '{"value": null, "below": []}', Node(value=None)),
    *[(Node | None, it, Node(value=3)) for it in ('{"value": 3}', '{"value": {"value": 3}}')],
    (list[str], 'As [1] and [2, 3] say: ["a"]', ["a"]),
    *[(int, it, 3) for it in ("It is\n```\n3\n```", '{"value": 3, "unit": "kg"}', '{"value": 3, "value": 3}')],
]
_UNCLEAR: list[Any] = [
    *[(City, f"{a} or, say,\n```json\n{b}\n```") for a, b in ((TEXT, OTHER), (WRONG, OTHER), (OTHER, WRONG))],
    *[(City, f"Like {OTHER}. So: {broken}") for broken in ('{"name": "Oslo", "peo', "{'name': 'Oslo'}")],
    *[(City, it) for it in (f'{{"capital": {TEXT}, "largest": ', f"[{TEXT},]", f'{TEXT[:-1]}, "people": 8}}')],
    *[(list[float], it) for it in ('Like [0]. So: [1, "x"]', "", "[NaN]", '[0] or {"value": "x"}')],
    *[(City | Nowhere, f'{{"value": {WRONG[:-1]}, "{key}": "war"}}}}') for key in ("because", "why")],
    (Node | City, '{"value": {"value": 1, "name": "Oslo", "people": "many"}}'),
    (list[City | Nowhere], f"[{TEXT}, {WRONG}]"),
    (Nowhere, '{"error": "I cannot say."}'),
    (Node | None, '{"value": null, "below": 7}'),
    (dict[str, int], '{"a": 1} or {"a": "x"}'),
    (dict[str, int | None] | None, '{"value": null, "other": 1}'),
]


class OutputTests(ServiceContract):
    @promises(READ)
    async def test_the_meant_output_is_found_and_an_unclear_one_refused(self, rig: Rig) -> None:
        answers = [case[1] for case in (*_OBEYING, *_LOOSE, *_UNCLEAR)]
        async with rig.host(*answers, agent={"output_retries": 0}) as host:
            for kind, answer, output in (*_OBEYING, *_LOOSE):
                same((await host.agents.invoke("a", "Go.", output_type=kind)).output, output, answer)
            for kind, answer in _UNCLEAR:
                with refused("invalid_output", answer):
                    await host.agents.invoke("a", "Go.", output_type=kind)
        for request, (_, answer, _) in zip(rig.model.requests, _OBEYING, strict=False):
            fits = validator_for(schema := dict(request.output_schema or {})).is_valid
            found = schema["type"], fits(json.loads(answer)), fits({}), fits({"value": "x"})
            same(found, ("object", True, False, False), f"what {schema} takes")

    @promises(READ)
    async def test_corrections_name_the_fault_and_are_bounded(self, rig: Rig) -> None:
        async with rig.host(*[WRONG] * 3, TEXT, agent={"output_type": City}) as host:
            try:
                await host.agents.invoke("a", "Go.", session_id="s")
            except ParError as error:
                same((error.details["text"], "people" in error.details["error"]), (WRONG, True), "the details")
            same((len(rig.model.requests), (await host.agents.resume("s")).output), (3, OSLO), "tries, and a resume")
        assert all("people" in it.messages[-1].text for it in rig.model.requests[1:]), "the fault is not named"

    @promises(READ)
    async def test_an_output_is_shown_as_it_grows(self, rig: Rig) -> None:
        def break_off(request: ModelRequest) -> ParError:
            request.emit(TextDelta('["a",'))
            return ParError("Cut.", retryable=True, details={"retry_after": 0})

        cases: list[Any] = [
            (list[str], [break_off, '{"value": ["a", "b c"]}'], [["a"], ["a"], ["a", "b "], ["a", "b c"]]),
            (City, [f"```json\n{TEXT}"], [{"name": "Oslo"}, OSLO.model_dump()]),
            (City, [f"Here: {TEXT}"], []),
        ]
        for kind, steps, values in cases:
            async with rig.host(*steps) as host, host.agents.stream("a", "Go.", output_type=kind) as run:
                same([it.value async for it in run if it.type == "partial_output"], values, f"the parts of {steps}")

    @promises(READ)
    async def test_citations_and_state_outlast_a_cut_and_the_host(self, rig: Rig) -> None:
        cited = [Citation(f"https://example.com/{n}", f"Title {n}", n) for n in "ab"]
        said = [Message("assistant", (it.text,), reasoning="Hm.", state="signed", citations=(it,)) for it in cited]
        steps = ModelResponse(said[0], "length", Usage(1, 2)), ModelResponse(said[1], usage=Usage(3, 4))
        async with rig.host(*steps, agent={"max_continuations": 1}) as host:
            first = await host.agents.invoke("a", "Go.", session_id="s")
            same((first.text, [*first.citations], first.usage), ("ab", cited, Usage(4, 6)), "the result")
        async with rig.host(*steps[1:] * 2, agent={"output_guardrails": [lambda text: "*"]}) as host:
            same(await host.agents.resume("s"), first, "the result in another host")
            masked = await host.agents.invoke("a", "More.", session_id="s")
        same([(it.url, it.text) for it in masked.citations], [(cited[1].url, "")], "the citations of a masked answer")
        kept = rig.model.requests[0].messages[1]
        same((kept.reasoning, kept.state, kept.provider), ("Hm.", "signed", "mock"), "what goes back to the provider")
