"""`usage`: the ledger of model and embedding calls. `[plugins.budget]` provides it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from datetime import date
from typing import Literal, Protocol, TypeAlias

from par_host.arguments import explained
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.values import value_type

UsageKey: TypeAlias = Literal["scope", "agent", "model", "day"]


@value_type(frozen=True, slots=True)
class UsageRow:
    """The sum of some calls. A key that the report is not grouped by is None, as is `agent` outside any turn."""

    scope: str | None
    agent: str | None
    model: str | None
    day: str | None
    """As "2027-01-31", in UTC."""
    calls: int
    estimated_calls: int
    """Those whose tokens are an estimate, since they were cut off or the server did not say."""
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost: float | None
    """None if one of the calls had no price when it was made."""

    @classmethod
    @explained
    def to_csv(cls, rows: Iterable["UsageRow"]) -> str:
        """With a header. Text that a spreadsheet would take for a formula gets an apostrophe before it."""
        text = io.StringIO()
        csv.writer(text).writerows([cls.__slots__, *[map(_cell, astuple(row)) for row in rows]])
        return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    # Where the list separator is no comma, a spreadsheet also begins a cell after a semicolon or a tab.
    return (
        re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])", r"\1'", value)
        if isinstance(value, str)
        else value
    )


class UsageService(Protocol):
    async def report(
        self,
        *,
        scope: AnyScope = DEFAULT_SCOPE,
        by: Sequence[UsageKey] = ("scope", "agent", "model", "day"),
        since: date | None = None,
        until: date | None = None,
    ) -> Sequence[UsageRow]:
        """A row for each combination of the keys in `by`, and in their order. Both days are included."""
