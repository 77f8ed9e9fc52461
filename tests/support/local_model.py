"""What the tests of the `local` provider share."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager, suppress

from par_host import Host, Message, ModelRequest


def local_host(**config):
    """Without `retry`, so that each call is one attempt."""
    plain = {"services": {"session_storage": {"use": "memory"}}, "plugins": {"retry": {"enabled": False}}}
    return Host.from_dict({**plain, "providers": {"local": config}})


async def ask(host, model, text="Hello", *, request=None, **settings):
    messages = [Message("user", (text,))]
    return await host.providers.complete(
        ModelRequest(f"local/{model}", messages, settings=settings, **(request or {})),
    )


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        await asyncio.sleep(0.02)
    return found


@asynccontextmanager
async def host_process(body, **config):
    """Run the lines of `body` in a process that leads its own group, with `host` started and `ask` defined."""
    lines = "".join(f"\n        {line}" for line in body)
    script = f"""
import asyncio, os, signal, sys, time
sys.path[:] = {sys.path!r}
from support.local_model import ask, local_host
async def main():
    async with local_host(**{config!r}) as host:{lines}
asyncio.run(main())
"""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-u", "-c", script, stdin=-1, stdout=-1, stderr=-1, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        await process.communicate()
