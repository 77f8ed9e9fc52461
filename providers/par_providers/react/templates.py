"""`{{name}}` in instructions. A value is text, and is never filled in again."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from par_host import Agent, ParError, ToolSpec

_VARIABLE = re.compile(r"(\\?)(\{\{ *([A-Za-z_]\w*) *\}\})")


def fill(agent: Agent, given: Mapping[str, Any], tools: Sequence[ToolSpec]) -> str:
    if "{{" not in agent.instructions:
        return agent.instructions
    now = datetime.now(UTC)
    values = {
        "agent": agent.name,
        "tools": ", ".join(tool.name for tool in tools),
        "current_date": now.date().isoformat(),
        "current_time": now.isoformat(timespec="seconds"),
        **agent.variables,
        **given,
    }

    def value_of(match: re.Match[str]) -> str:
        escaped, written, name = match.groups()
        if escaped:
            return written
        if name not in values:
            remedy = (
                f"The instructions of {agent.name!r} use it: pass variables={{{name!r}: ...}}, or write \\{written}."
            )
            raise ParError.unknown("variable", name, values, remedy)
        value = values[name]
        if isinstance(value, dict | list | tuple):  # as it will read when it comes back from the log
            return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)

    return _VARIABLE.sub(value_of, agent.instructions)
