"""A host with one agent, "a", on a scripted model that refuses what real providers refuse."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import pytest

from par_host import ALL_SCOPES, Host, ParError
from par_host.testing import ScriptedModel
from par_host.testing.sessions.logs import is_valid_request

call = ScriptedModel.call


def assert_paired(messages):
    assert is_valid_request(messages), messages


@asynccontextmanager
async def running(*steps, tools=(), agent=None, **tables):
    """Gives the host and its model. `tables` are further tables of the composition."""
    model = ScriptedModel(*steps)
    composition = {"agents": {"a": {"model": "mock/m", "tools": ["*"], **(agent or {})}}, **tables}
    async with Host.from_dict(composition, instances={"providers.mock": model}) as host:
        for tool in tools:
            host.tools.register(tool)
        yield host, model
    for request in model.requests:
        assert_paired(request.messages)


async def logged(host, session_id, kind=None):
    async with host.sessions.exclusive(session_id, scope=ALL_SCOPES) as session:
        return [event for event in await session.snapshot_events() if kind in (None, event.type)]


def said(request):
    return [(message.role, message.text) for message in request.messages]


@contextmanager
def failing(code):
    with pytest.raises(ParError) as caught:
        yield caught
    assert caught.value.code == code, caught.value


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


class Gate:
    """A tool, `wait`, that says when it is running and ends when told."""

    def __init__(self):
        self.entered, self.opened, self.runs, self.cancelled = asyncio.Event(), asyncio.Event(), 0, False

    async def wait(self) -> str:
        self.runs += 1
        self.entered.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return "through"
