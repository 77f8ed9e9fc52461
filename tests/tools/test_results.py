import itertools
import json
import math
import sqlite3
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any
from uuid import UUID

import numpy as np
import pytest
from pydantic import BaseModel, PlainSerializer, SecretStr

from par_host import Host, ToolError

Level, Side = IntEnum("Level", "LOW"), StrEnum("Side", "LEFT")
Pair = Enum("Pair", {"ONE": (1, 2)})
LOOP = []
LOOP += [LOOP, LOOP]


class Opaque:
    def __repr__(self):
        return "Opaque(hush)"


class Shortened:
    def __len__(self):
        return 1000

    def __str__(self):
        return "[hush ... 999]"


@dataclass
class Box:
    inside: Any


class Report(BaseModel):
    limit: float = math.inf
    key: SecretStr = SecretStr("hush")
    more: Any = None


class Broken(BaseModel):
    n: Annotated[int, PlainSerializer(lambda _: {}["hush"])] = 1


async def results_of(*values):
    async with Host.from_dict({}) as host:
        host.tools.register(lambda n: values[n], name="give")
        return [await host.tools.call("give", {"n": n}) for n in range(len(values))]


async def check_whole(*cases):
    for result, (_, expected) in zip(await results_of(*(value for value, _ in cases)), cases, strict=True):
        assert result.is_json, result.content
        assert json.loads(result.content, parse_constant=pytest.fail) == expected


async def pages(*items):
    for item in items:
        yield item


async def test_a_result_arrives_whole():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("SELECT 1 AS id, 'é' AS name").fetchone()
    await check_whole(
        ([math.nan, -math.inf, 10**400], ["NaN", "-Infinity", 10**400]),
        (Report(more=np.arange(2)), {"limit": "Infinity", "key": "**********", "more": [0, 1]}),
        (Report(limit=1, more=[math.inf]), {"limit": 1, "key": "**********", "more": ["Infinity"]}),
        ({1: 0, date(2031, 1, 2): 0, Side.LEFT: 0, np.int8(7): 0}, dict.fromkeys(["1", "2031-01-02", "left", "7"], 0)),
        ([{10, 9}, frozenset("cab"), {"b": 1, "a": 2}.keys()], [[9, 10], ["a", "b", "c"], ["b", "a"]]),
        ([{"a": 1}.items(), {"a": 1}.values(), range(2), deque([1])], [[["a", 1]], [1], [0, 1], [1]]),
        ([Level.LOW, Side.LEFT, Pair.ONE, PurePosixPath("a/b"), b"ab"], [1, "left", [1, 2], "a/b", "ab"]),
        ([UUID(int=1), datetime(2031, 1, 2, tzinfo=UTC)], [str(UUID(int=1)), "2031-01-02T00:00:00Z"]),
        (Box(SimpleNamespace(n=MappingProxyType({"d": Decimal("1.10")}))), {"inside": {"n": {"d": "1.10"}}}),
        ({"a\udc80": ["b\udc81"]}, {"a\\udc80": ["b\\udc81"]}),
        (row, {"id": 1, "name": "é"}),
        (map(str, range(2)), ["0", "1"]),
        (pages(1, Box(2)), [1, {"inside": 2}]),
        (np.arange(3000).reshape(2, -1), [[*range(1500)], [*range(1500, 3000)]]),
        ([np.float32(0.1), np.float64(0.5), np.bool_(True), np.str_("a"), np.uint64(7)], [0.1, 0.5, True, "a", 7]),
        (np.array(["2031-01-02T03:04"], "datetime64[ns]"), ["2031-01-02T03:04:00.000000000"]),
        ([np.datetime64("2031-01-02"), np.timedelta64(90 * 10**9, "ns")], ["2031-01-02", "PT1M30S"]),
        (np.array([(1, 0.5)], [("id", int), ("share", float)]), [{"id": 1, "share": 0.5}]),
        (np.ma.masked_array([1, 2], [False, True]), [1, None]),
    )


@pytest.mark.release
async def test_a_table_keeps_its_rows_and_its_labels():
    import pandas as pd

    sales = pd.DataFrame({"town": ["Oslo", "Oslo", "Pisa"], "sum": [1.5, None, 2]})
    rows = [{"town": "Oslo", "sum": 1.5}, {"town": "Oslo", "sum": None}, {"town": "Pisa", "sum": 2}]
    await check_whole(
        (sales, rows),
        (sales.set_index("town"), rows),
        (sales.set_index("town", drop=False), rows),
        (sales.set_index("town")["sum"], rows),
        (sales[2:], [{"index": 2, **rows[2]}]),
        (sales[:0], []),
        (Box(sales.groupby("town")["sum"].sum()), {"inside": {"Oslo": 1.5, "Pisa": 2}}),
        (pd.DataFrame({"id": [2**60 + 1], "x": np.float32([0.1])}), [{"id": 2**60 + 1, "x": 0.1}]),
        (pd.Series(pd.to_datetime(["2031-01-02T03:00Z", None])), ["2031-01-02T03:00:00Z", None]),
        ([pd.NA, pd.NaT, pd.Timedelta(hours=1), sales.columns], [None, None, "PT1H", ["town", "sum"]]),
    )
    [twice] = await results_of(pd.concat([sales, sales], axis=1))
    assert "repeated column" in twice.content


async def test_what_cannot_arrive_whole_fails_by_name():
    cases = {
        "'inside.0' is of the type Opaque": Box([Opaque()]),
        "it is of the type Opaque": Report(more=Opaque()),
        "of the type Shortened": Shortened(),
        "'sum' is bytes that are not UTF-8": {"sum": b"\xff"},
        "two keys that read the same": {1: "a", "1": "b"},
        "contains itself": LOOP,
        "thousands of digits": [10**5000],
        "over 1,000,000 items": itertools.count(),
        "'0' is of the type async_generator": [pages()],
        "a Broken that pydantic cannot write": Broken(),
    }
    for result, says in zip(await results_of(*cases.values()), cases, strict=True):
        assert says in result.content and "hush" not in result.content
        assert (result.code, result.is_json, "did run" in result.content) == ("invalid_result", False, True)


async def test_a_generator_that_raises_is_the_tools_failure():
    async def halting():
        yield 1
        raise ToolError("No more.", code="halted")

    halted, raised = await results_of(halting(), {"rows": (int(cell) for cell in ["1", "hush"])})
    assert (halted.code, raised.code, "hush" in raised.content) == ("halted", "tool_failed", False)


async def test_an_exception_that_is_returned_is_an_error_whose_text_stays_private():
    alone, gathered = await results_of(ValueError("hush"), [1, ValueError("hush")])
    assert (alone.is_error, gathered.is_error) == (True, False) and gathered.content.startswith('[1,{"error":')
    assert all("ValueError" in each.content and "hush" not in each.content for each in (alone, gathered))
