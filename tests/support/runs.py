"""Hosts that share the store in the working directory and notice each other quickly."""

import asyncio

from par_host import ALL_SCOPES
from support.agents import running

POLL = 0.01


def quick(*steps, worker=False, config=None, **more):
    services = {"agents": {"poll_interval": POLL, **(config or {})}}
    return running(*steps, services=services, worker=worker, **more)


async def reaches(host, session_id, status):
    """Wait until the session has this status and no work is due in it."""
    async with asyncio.timeout(20):
        while (tip := await host.sessions.tip(session_id, scope=ALL_SCOPES)).status != status or tip.wake_at:
            await asyncio.sleep(POLL / 2)


async def events(host, session_id, kind=None):
    """Read without the lease."""
    return [event for event in await host.sessions.read(session_id, scope=ALL_SCOPES) if kind in (None, event.type)]


class Bank:
    """`pay` needs approval, and `bump` does not."""

    def __init__(self):
        self.paid, self.bumps = [], 0

    def open_in(self, host, approval=True):
        host.tools.register(self.bump)
        host.tools.register(self.pay, approval=approval)

    async def bump(self) -> str:
        self.bumps += 1
        return "bumped"

    async def pay(self, amount: int) -> str:
        self.paid.append(amount)
        return f"paid {amount}"
