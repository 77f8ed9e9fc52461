from contextlib import AsyncExitStack

import pytest

from par_host import Host, plugin


@pytest.fixture
async def start():
    """Start a host with these `wrap_tool_call` hooks, outermost first, and these settings of the tools service."""
    async with AsyncExitStack() as stack:

        async def start(*wrappers, **settings):
            @plugin
            def hooks(ctx):
                for wrapper in wrappers:
                    wrapper.__name__ = "wrap_tool_call"
                    ctx.hooks.add(wrapper)

            services = {"tools": settings, "session_storage": {"use": "memory"}}
            plugins = {"basic_tools": {}, "hooks": {"use": hooks}}
            return await stack.enter_async_context(Host.from_dict({"services": services, "plugins": plugins}))

        yield start


@pytest.fixture
async def host(start):
    return await start()


@pytest.fixture
def tools(host):
    return host.tools
