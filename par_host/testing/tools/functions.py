"""The many forms of a function, and of what it gives."""

import asyncio
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from par_host import RunContext, ToolContext, ToolResult, Usage
from par_host.testing.agents.rig import Rig, ServiceContract, Work, promises, same
from par_host.testing.tools.calls import CALLED, CHECKED, LIMITED
from par_host.testing.tools.registry import DESCRIBED

_SECTIONS = {  # what a docstring says of the parameters, and what follows that
    "Args:\n    city: Where\n        to look.\n    days (int): How long.\n\n": "Returns:\n    Text.",
    "Args:\n    city: Where to look.\n    days: How long.\n    tool: Hidden.": "",
    "Parameters\n----------\ncity : str\n    Where to look.\ndays : int\n    How long.\n\n": "Notes\n-----\nSlow.",
    ":param city: Where to look.\n:param int days: How long.\n": ":returns: Text.",
}


class Adder:
    """Add."""

    async def __call__(self, n: int, first: int = 1) -> int:
        return n + first


class FunctionTests(ServiceContract):
    @promises(DESCRIBED)
    async def test_each_style_of_docstring_describes_the_parameters(self, rig: Rig) -> None:
        def weather(city: str, tool: ToolContext[Any] | None, days: int = 3, unit: Any = None) -> None: ...

        city = {"type": "string", "description": "Where to look."}
        members = {"city": city, "days": {"type": "integer", "default": 3, "description": "How long."}, "unit": {}}
        schema = {"type": "object", "properties": members, "required": ["city"], "additionalProperties": False}
        async with rig.host() as host:
            for number, (section, rest) in enumerate(_SECTIONS.items()):
                weather.__doc__ = f"Forecast.\n\n{section}{rest}"
                host.tools.register(weather, name=f"t{number}")
                [spec] = host.tools.list([f"t{number}"])
                same((spec.description, spec.parameters), (f"Forecast.\n\n{rest}".strip(), schema), section)

    @promises(CHECKED)
    async def test_any_callable_gets_the_types_that_it_names(self, rig: Rig) -> None:
        @dataclass
        class Point:
            x: date

        def odd(
            json: "Annotated[list[Point], Field(min_length=1)]",
            /,
            tool: "ToolContext[Absent]",  # type: ignore[name-defined]  # noqa: F821
            from_: Annotated[float, Field(alias="from")],
            n: int = Field(default=7, ge=1),
            marker: Any = Adder,
        ) -> Any:
            return [json[0].x.year, tool.name, from_, n, marker is Adder]

        given = {"json": [{"x": "2031-01-02"}], "from": "2"}
        wrongs: Any = {"json": []}, {"n": 0}, {"from_": 1}, {"from": "inf"}, {"json": [{"x": "2031-01-02", "z": 1}]}
        async with rig.host(tools=[Adder(), partial(Work().add, b=1)]) as host:
            host.tools.register(odd)
            host.tools.register(lambda tool=1, **more: more, name="free", parameters={"required": ["a-b"]})
            host.tools.register(lambda a: a, name="narrow", parameters={})
            found = [(it.description, [*it.parameters["properties"]]) for it in host.tools.list(["Adder", "add"])]
            same(found, [("Add.", ["n", "first"]), ("Add two numbers.", ["a"])], "an object's and a partial's specs")
            calls: Any = ("odd", given), ("Adder", {"n": 2}), ("free", {"a-b": 1}), ("narrow", '{"a": [[1]]}')
            texts = [(await host.tools.call(*it)).content for it in calls]
            same(texts, ['[2031,"odd",2.0,7,true]', "3", '{"a-b":1}', "[[1]]"], "the results")
            calls = [("odd", given | it, next(iter(it))) for it in wrongs] + [("add", {"a": 1, "b": 2}, "b")]
            calls += [("free", " ", "a-b"), ("narrow", {}, "a:"), ("narrow", {"a": 1, "bee": 1}, "bee")]
            calls += [("narrow", f'{{"a": {it}}}', "") for it in ("[1e999]", "[" * 99 + "]" * 99)]
            for name, arguments, culprit in calls:
                it = await host.tools.call(name, arguments)
                same((it.code, culprit in it.content), ("invalid_arguments", True), f"{it} for {arguments}")

    @promises(CALLED)
    async def test_a_result_of_a_tools_own_is_checked(self, rig: Rig) -> None:
        async def count() -> Any:
            yield 1

        async def give(n: int) -> Any:
            if isinstance(values[n], BaseException):
                raise values[n]
            return values[n]

        made: Any = ToolResult
        wrongs = [{"usage": it} for it in (7, Usage(-1), Usage(cost=-1))] + [{"files": [7]}, {"waiting_for": [7]}]
        failed = [made("", 1), SystemExit(), asyncio.CancelledError(), *(made("", **it) for it in wrongs)]
        values: list[Any] = [count(), made([1], usage=Usage(0, 1, cost=0)), ["\ud83d"], *failed]
        async with rig.host(tools=[give]) as host:
            run = RunContext(await host.sessions.create())
            results = [await host.tools.call("give", {"n": n}, run=run) for n in range(len(values))]
        expected = ["[1]", "[1]", '["\\\\ud83d"]', *["tool_failed"] * len(failed)]
        same([it.code if it.is_error is True else it.content for it in results], expected, "the results")

    @promises(LIMITED)
    async def test_limited_calls_keep_their_order_and_never_wait_for_themselves(self, rig: Rig) -> None:
        async def note(n: int) -> None:
            began.append(n)
            await asyncio.sleep(0.002)

        async def outer(name: str) -> Any:
            arguments: Any = {"name": name} if name == "outer" else {"n": 0}
            return (await asyncio.gather(*[host.tools.call(name, arguments) for _ in range(2)]))[1]

        began = list[int]()
        async with rig.host() as host:
            for tool in note, outer:
                host.tools.register(tool, max_concurrency=1)
            await host.tools.call("outer", {"name": "note"})
            calls = [asyncio.create_task(host.tools.call("note", {"n": n})) for n in range(1, 5)]
            await asyncio.sleep(0)
            calls[2].cancel()
            await asyncio.wait(calls)
            same(began, [0, 0, 1, 2, 4], "the calls that began")
            same((await host.tools.call("outer", {"name": "outer"})).code, "tool_busy", "a call of itself")
