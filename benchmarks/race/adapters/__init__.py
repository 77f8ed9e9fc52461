"""What all adapters share.

An adapter is a module here with `async setup(base_url, db_path) -> Contender`.
It runs in the environment that `CONTENDERS` in contenders.py gives it. The durable race passes a PostgreSQL URL in
place of the path, and does not stream.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

MODEL = "gpt-4o-mini"
API_KEY = "unused"
INSTRUCTIONS = "You add numbers."

# The stress worker puts a side effect here, and the durable race a counter.
TOOL_HOOKS: list[Callable[[], Awaitable[None]]] = []


class Contender(Protocol):
    async def turn(self, session_id: str, text: str) -> str:
        """Run one turn on the session's full history and return the answer."""

    async def stream_turn(self, session_id: str, text: str) -> int:
        """The same, streamed; return the number of non-empty text deltas."""

    async def close(self) -> None: ...


def is_postgres(database: str) -> bool:
    return database.startswith("postgresql://")


async def add(a: int, b: int) -> int:
    """Add two integers."""
    for hook in TOOL_HOOKS:
        await hook()
    return a + b
