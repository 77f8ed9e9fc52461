from typing import Literal

import pytest
from pydantic import BaseModel

from support.guards import call_tool


class Box(BaseModel):
    sizes: list[int]


async def tool(n: int = 1, tags: list[str] = (), mode: Literal["Fast", "slow"] = "slow", box: Box | None = None):
    return [n, tags, mode, box]


@pytest.mark.parametrize(
    ("arguments", "content"),
    [
        ({"n": None}, '[1,[],"slow",null]'),
        ({"tags": "a", "mode": "FAST"}, '[1,["a"],"Fast",null]'),
        ({"tags": '["a", 7]'}, '[1,["a","7"],"slow",null]'),
        ({"box": '{"sizes": "3"}'}, '[1,[],"slow",{"sizes":[3]}]'),
        ({"arguments": '{"n": 2}'}, '[2,[],"slow",null]'),
    ],
)
async def test_slips_are_mended(arguments, content):
    assert (await call_tool("arg_validation", tool, arguments)).content == content
    assert (await call_tool("arg_validation", tool, arguments, False)).code == "invalid_arguments"


@pytest.mark.parametrize(
    ("kind", "given", "content"),
    [
        ("integer", "5", "[5]"),
        ("number", "2.5", "[2.5]"),
        ("boolean", "True", "[true]"),
        (["string", "integer"], "5", '["5"]'),
        ("integer", "007", None),
        ("integer", "2.5", None),
        ("number", "0.12345678901234567890123", None),
        ("number", "NaN", None),
        ("object", '{"a": 1, "a": 2}', None),
        ("array", "[1, 2", None),
    ],
)
async def test_nothing_is_lost(kind, given, content):
    schema = {"properties": {"x": {"type": kind}}}
    result = await call_tool("arg_validation", lambda x: [x], {"x": given}, parameters=schema)
    assert result.content == content if content else result.code == "invalid_arguments"


async def test_strict_refuses_what_pydantic_takes():
    assert not (await call_tool("arg_validation", tool, {"n": "5"}, False)).is_error
    assert (await call_tool("arg_validation", tool, {"n": "5"}, {"strict": True})).code == "invalid_arguments"
    assert not (await call_tool("arg_validation", tool, {"n": 5}, {"strict": True})).is_error
