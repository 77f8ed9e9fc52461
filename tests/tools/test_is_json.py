import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel

from par_host import Host, ToolResult


@dataclass
class Point:
    x: int


class Model(BaseModel):
    x: int


class Choice(Enum):
    NUMBER = 1
    TEXT = "1"


async def result_of(value):
    async with Host.from_dict({}) as host:
        host.tools.register(lambda: value, name="give")
        return await host.tools.call("give")


@pytest.mark.parametrize(
    ("value", "read"),
    [
        *[(each, each) for each in (12, 1.5, True, [1], {"a": None})],
        *[((1,), [1]), ({1}, [1]), (Point(1), {"x": 1}), (Model(x=1), {"x": 1}), (Choice.NUMBER, 1)],
    ],
)
async def test_data_is_marked_and_reads_back(value, read):
    result = await result_of(value)
    assert (result.is_json, json.loads(result.content)) == (True, read)


@pytest.mark.parametrize("value", ["12", "[1]", None, Choice.TEXT, Decimal(1), date(2020, 1, 2), ToolResult("12")])
async def test_text_is_not_marked_even_if_it_reads_as_json(value):
    assert not (await result_of(value)).is_json
