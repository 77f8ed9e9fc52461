"""`log`: the sessions service, over any `session_storage`."""

from collections.abc import AsyncIterator

from par_host import Context, plugin
from par_providers.sessions.service import Config, Sessions


@plugin(provides="sessions", requires=["session_storage"])
async def log(ctx: Context, config: Config) -> AsyncIterator[Sessions]:
    sessions = Sessions(ctx.get("session_storage"), config)
    yield sessions
    await sessions.shut_down()
