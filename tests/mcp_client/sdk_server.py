"""A server made with the SDK, over stdio or, given a transport, on a free port of 127.0.0.1 that it prints."""

import asyncio
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sample", log_level="CRITICAL")
cancelled = asyncio.Event()


@server.tool()
async def add(a: int, b: int, ctx: Context) -> int:
    """Add two numbers."""
    await ctx.report_progress(1, 4, "Adding")
    return a + b


@server.tool()
async def whoami(ctx: Context) -> str:
    await asyncio.sleep(0.05)
    headers = ctx.request_context.request.headers
    return f"{headers.get('authorization', '').rpartition('-')[2]}/{headers.get('x-team')}"


@server.tool()
async def hang(ctx: Context) -> str:
    cancelled.clear()
    try:
        await ctx.report_progress(0, None, "Waiting")
        await asyncio.Event().wait()
    finally:
        cancelled.set()


@server.tool()
async def await_cancel() -> str:
    await cancelled.wait()
    return "cancelled"


@server.tool()
async def grow(name: str, ctx: Context) -> str:
    server.add_tool(lambda: "new", name=name)
    await ctx.notify_tools_changed()
    return "grown"


@server.resource("note://today")
def today() -> str:
    return "Buy tea."


@server.resource("bytes://{count}")
def zeros(count: int) -> bytes:
    return bytes(count)


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


if len(sys.argv) == 1:
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
