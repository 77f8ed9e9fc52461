"""Calling a model through a host that has no other service."""

from contextlib import asynccontextmanager

import pytest

from par_host import Host, Message, ModelRequest, ParError, RunContext
from support.bare import DEFAULTS


def user(*content):
    return Message("user", content)


class Caller:
    def __init__(self, host, model):
        self.host, self.model, self.events = host, model, []

    async def __call__(self, *messages, model=None, options=None, **fields):
        run = RunContext(options=options or {})
        request = ModelRequest(
            model or self.model, messages or [user("hi")], emit=self.events.append, run=run, **fields
        )
        return await self.host.providers.complete(request)

    async def failure(self, *messages, **fields):
        with pytest.raises(ParError) as caught:
            await self(*messages, **fields)
        return caught.value

    def shown(self, kind="text_delta"):
        return [event.text for event in self.events if event.type == kind]


@asynccontextmanager
async def calling(providers=None, *, retry=None, plugins=None, instances=None):
    """Retry is off unless its table is given. The first provider is the one called."""
    composition = {
        "services": {name: {"enabled": False} for name in DEFAULTS["services"].keys() - {"events", "providers"}},
        "providers": providers or {},
        "plugins": {"retry": {"enabled": False} if retry is None else retry, **(plugins or {})},
    }
    async with Host.from_dict(composition, instances=instances or {}) as host:
        yield Caller(host, f"{next(iter(providers or ['mock']))}/m")


def calling_openai(server, *, retry=None, **config):
    return calling({"openai": {"base_url": server.url, **config}}, retry=retry)
