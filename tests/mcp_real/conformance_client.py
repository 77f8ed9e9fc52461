"""The client that the conformance suite runs: it calls every tool of the server whose URL it is given."""

import asyncio
import sys

from par_host import Host, McpService

ARGUMENTS = {"add_numbers": {"a": 2, "b": 3}}


async def main(url):
    tree = {
        "services": {"session_storage": {"use": "memory"}},
        "plugins": {"mcp": {"servers": {"suite": {"url": url}}}},
    }
    async with Host.from_dict(tree) as host:
        host.get(McpService).on_elicitation(lambda form: {})
        [server] = host.get(McpService).servers()
        assert server.status == "ready", server
        for name, original in server.tools.items():
            result = await host.tools.call(name, ARGUMENTS.get(original))
            assert not result.is_error, result


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
