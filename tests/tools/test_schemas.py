from __future__ import annotations

import asyncio
import enum
import functools
import json
import socket
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field

from par_host import ParError, RunContext, ToolContext, ToolResult

if TYPE_CHECKING:
    from nowhere import Deps


class Size(enum.Enum):
    SMALL = "small"


class Book(BaseModel, strict=True):
    title: str
    published: date
    sequel: Book | None = None


@dataclass
class Point:
    x: int


def spec_of(tools, function, **settings):
    tools.register(function, name="t", **settings)
    return tools.list(["t"])[0]


async def test_rich_types_arrive_as_objects(tools):
    class Local(BaseModel):
        n: int

    got = []

    def take(book: Book, points: list[Point], size: Size, local: Local):
        got.extend([book, points, size, local])

    schema = spec_of(tools, take).parameters
    assert json.dumps(schema).count('"title"') == 2  # the book's own field, in properties and in required
    book = {"title": "A", "published": "2020-01-02"}
    await tools.call("t", {"book": book, "points": [{"x": "1"}], "size": "small", "local": {"n": 2}})
    assert got == [Book(title="A", published=date(2020, 1, 2)), [Point(1)], Size.SMALL, Local(n=2)]


async def test_awkward_names_and_defaults(tools):
    missing = object()

    def odd(
        json: int,
        /,
        schema: int,
        model_config: int,
        _private: int,
        from_: Annotated[str, Field(alias="from", description="Source.")],
        p0: int = Field(default=7, ge=1),
        made: list[int] = Field(default_factory=list),  # noqa: B008
        *,
        marker=missing,
    ):
        return [json, schema, model_config, _private, from_, p0, made, marker is missing]

    properties = spec_of(tools, odd).parameters["properties"]
    assert list(properties) == ["json", "schema", "model_config", "_private", "from", "p0", "made", "marker"]
    assert (properties["from"]["description"], properties["p0"]["minimum"]) == ("Source.", 1)
    arguments = {"json": 1, "schema": 2, "model_config": 3, "_private": 4, "from": "C"}
    assert (await tools.call("t", arguments)).content == '[1,2,3,4,"C",7,[],true]'
    for wrong in ({"p0": 0}, {"#1": 1}, {"from_": "C"}):
        assert (await tools.call("t", arguments | wrong)).code == "invalid_arguments"


async def test_kinds_of_callable(tools):
    class Adder:
        """Add."""

        async def __call__(self, n: int):
            return n + 1

        def method(self, n: int):
            """Add."""
            return n + 1

    async def add(first: int, n: int, key: str):
        """Add."""
        return first + n

    @functools.wraps(Adder().__call__, assigned=())
    def decorated(**keywords):
        return asyncio.sleep(0, keywords["n"] + 1)

    functions = {"Adder": Adder(), "method": Adder().method, "add": functools.partial(add, 1, key="secret")}
    for name, function in functions.items():
        tools.register(function)
        (spec,) = tools.list([name])
        assert (spec.description, spec.parameters["properties"]) == ("Add.", {"n": {"type": "integer"}})
    tools.register(decorated)
    for name in [*functions, "decorated"]:
        assert await tools.call(name, {"n": 2}) == ToolResult("3")
    assert (await tools.call("add", {"n": 2, "key": "mine"})).code == "invalid_arguments"


async def test_context_stays_out_of_the_schema(tools):
    def who(a: ToolContext, b: ToolContext[Deps], c: ToolContext[int] | None = None) -> Deps:
        return [a.call_id, b.deps, c.scope]

    assert spec_of(tools, who).parameters["properties"] == {}
    result = await tools.call("t", run=RunContext(deps=5, scope="ana"), call_id="c1")
    assert result.content == '["c1",5,"ana"]'
    assert (await tools.call("t", {"a": 1})).code == "invalid_arguments"


async def test_types_that_json_cannot_carry(tools):
    def unresolved(value: Deps): ...

    def opaque(value: socket.socket): ...

    for function, cause in ((unresolved, "Deps"), (opaque, "socket")):
        with pytest.raises(ParError, match=f"no usable schema.*{cause}"):
            tools.register(function)


async def test_a_refusal_says_how_to_correct_the_call(tools):
    def pay(amount: int, to: Point, note: str = ""): ...

    tools.register(pay)
    result = await tools.call("pay", {"amout": 1, "to": {"x": "far", "z": 1}})
    for part in ("amout: Unknown", "amount: Field required", "to.x: ", "to.z: ", "amount, to, note (optional)"):
        assert part in result.content


async def test_given_schema(tools):
    def echo(tool: ToolContext, **keywords):
        return keywords

    schema = {"properties": {"a-b": {"$ref": "#/$defs/n"}}, "required": ["a-b"], "$defs": {"n": {"maximum": 3}}}
    assert spec_of(tools, echo, parameters=schema).parameters == {**schema, "type": "object"}
    schema["required"].clear()
    assert (await tools.call("t", {"a-b": 3, "more": 1})).content == '{"a-b":3,"more":1}'
    assert "a-b: 4 is greater" in (await tools.call("t", {"a-b": 4})).content
    tools.register(lambda a: a, name="narrow", parameters={})
    for name, wrong in (("t", {}), ("t", {"a-b": 1, "tool": 1}), ("narrow", {}), ("narrow", {"a": 1, "b": 1})):
        assert (await tools.call(name, wrong)).code == "invalid_arguments"


async def test_bad_given_schemas_are_refused_and_nothing_is_fetched(tools, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        members = [{"type": "text"}, {"$ref": "#/nowhere"}, {"$ref": url}, {"$ref": file.as_uri()}]
        for schema in [{"type": "string"}, [], {"$schema": url}, *({"properties": {"a": m}} for m in members)]:
            with pytest.raises(ParError, match="no usable schema"):
                tools.register(lambda **_: 1, name="t", parameters=schema)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_return_values(tools):
    class Custom:
        def __str__(self):
            return "custom"

    cases = [
        ('say "é"', 'say "é"'),
        (None, ""),
        (3, "3"),
        (2.5, "2.5"),
        (True, "true"),
        ({"城": [1, None, Custom()]}, '{"城":[1,null,"custom"]}'),
        (Point(1), '{"x":1}'),
        (Book(title="é", published=date(2020, 1, 2)), '{"title":"é","published":"2020-01-02","sequel":null}'),
        (Size.SMALL, "small"),
        (Decimal("1.10"), "1.10"),
        (date(2020, 1, 2), "2020-01-02"),
        ("é".encode(), "é"),
        ("a\udc80", "a\\udc80"),
        (Custom(), "custom"),
    ]
    tools.register(lambda n: cases[n][0], name="give")
    for n, (_, text) in enumerate(cases):
        assert await tools.call("give", {"n": n}) == ToolResult(text)
    own = ToolResult("No.", True, "mine")
    tools.register(lambda: own, name="own")
    assert await tools.call("own") is own
