import json
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field

from par_host import ToolSpec
from support.local_model import ask as ask_local
from support.local_model import local_host
from support.model_calls import calling_openai
from support.model_server import completion

TOOL = ToolSpec("weather", "Tell the weather.", {"type": "object", "properties": {}})


def holding(value, **more):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], **more}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    visitor: Cat = Field(description="It comes by.")
    default: str | None = None
    next_door: "Home | None" = None


class Anything(BaseModel):
    value: Any


async def sent(server, ask, schema, **fields):
    server.script(completion("{}"))
    await ask(output_schema=schema, **fields)
    return server.requests[-1].json


def nodes(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(child)


async def test_the_strict_form_allows_only_what_the_original_allows(server, ask):
    schema = Home.model_json_schema()
    body = await sent(server, ask, schema, tools=[TOOL])
    form = body["response_format"]["json_schema"]
    assert form["strict"] and body["tools"] and schema == Home.model_json_schema()
    assert form["schema"]["type"] == "object"
    for node in nodes(form["schema"]):
        assert "oneOf" not in node and ("$ref" not in node or len(node) == 1)
        if node.get("type") == "object":
            assert (node["required"], node["additionalProperties"]) == (list(node["properties"]), False)
    answer = {"pet": {"kind": "dog"}, "visitor": {"kind": "cat", "lives": 9}, "default": None, "next_door": None}
    assert jsonschema_rs.is_valid(form["schema"], answer) and jsonschema_rs.is_valid(schema, answer)
    assert not jsonschema_rs.is_valid(form["schema"], {**answer, "visitor": {"kind": "cat", "lives": None}})
    assert form["schema"]["$defs"]["Cat"]["properties"]["lives"]["description"] == "Default: 9"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "string"}},
        {"anyOf": [holding({"type": "string"})]},
        holding({"type": "object"}),
        holding({"type": "string"}, additionalProperties={"type": "integer"}),
        holding({"type": "string"}, required=[]),
        holding({"type": "array", "items": {"type": "string"}, "uniqueItems": True}),
        holding({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        holding({"$ref": "#", "description": "It would be inlined without end."}),
        holding({"$ref": "#/$defs/missing"}),
        holding(True),
        Anything.model_json_schema(),
    ],
)
async def test_a_schema_with_no_strict_form_goes_unchanged(server, ask, schema):
    form = (await sent(server, ask, schema))["response_format"]["json_schema"]
    assert (form["schema"], form["strict"]) == (schema, False)


@pytest.mark.parametrize(
    ("mode", "tools", "native"),
    [("instructions", [], False), ("native_without_tools", [], True), ("native_without_tools", [TOOL], False)],
)
async def test_a_schema_may_go_in_the_instructions(server, mode, tools, native):
    schema = holding({"type": "string"})
    async with calling_openai(server, output_schema=mode) as ask:
        body = await sent(server, ask, schema, tools=tools, instructions="Be brief.")
    system = body["messages"][0]["content"]
    assert ("response_format" in body) == native
    assert system.startswith("Be brief.")
    assert system == "Be brief." if native else json.loads(system.splitlines()[-1]) == schema


@pytest.mark.real
@pytest.mark.timeout(1800)
async def test_the_local_model_obeys_a_schema_and_takes_one_beside_tools():
    from support.llama import TINY

    request = {"output_schema": holding({"type": "string", "enum": ["zig", "zag"]})}
    async with local_host() as host:
        bound = await ask_local(host, TINY, request=request, max_tokens=40)
        assert json.loads(bound.message.text) in ({"a": "zig"}, {"a": "zag"})
        plain = await ask_local(host, TINY, request={"tools": [TOOL]}, max_tokens=1)
        both = await ask_local(host, TINY, request={**request, "tools": [TOOL]}, max_tokens=1)
        assert both.usage.input_tokens > plain.usage.input_tokens + 20
