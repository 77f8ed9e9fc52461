"""A made-up internet. Whatever a guard does, no query and no packet goes anywhere but to a test's own server."""

import json
import socket
from contextlib import AsyncExitStack

import httpx
import pytest

from par_host import Host

RealTransport = httpx.AsyncHTTPTransport


class Internet(httpx.AsyncBaseTransport):
    def __init__(self):
        self.names = {"site.test": ["93.184.216.34"], "inner.test": ["10.0.0.5"]}
        self.pages, self.down, self.requests, self.lookups = {}, set(), [], []

    def serve(self, path, body=b"", status=200, **headers):
        self.pages[path] = (status, {name.replace("_", "-"): value for name, value in headers.items()}, body)

    def getaddrinfo(self, host, port, *_, **__):
        self.lookups.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(0, socket.SOCK_STREAM, 0, "", (address, port)) for address in self.names[host]]

    async def handle_async_request(self, request):
        self.requests.append(request)
        if request.url.host in self.down:
            raise httpx.ConnectError("down")
        status, headers, body = self.pages.get(request.url.path, (200, {}, b"hello"))
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))


@pytest.fixture(autouse=True)
def net(monkeypatch):
    internet = Internet()
    monkeypatch.setattr(socket, "getaddrinfo", internet.getaddrinfo)
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: internet)
    return internet


@pytest.fixture
def connect_only_to(monkeypatch):
    """Put the real transport back, for one port of 127.0.0.1."""

    def permit(port):
        class Fenced(RealTransport):
            async def handle_async_request(self, request):
                assert (request.url.host, request.url.port) == ("127.0.0.1", port)
                return await super().handle_async_request(request)

        monkeypatch.setattr(httpx, "AsyncHTTPTransport", Fenced)

    return permit


@pytest.fixture
async def web():
    """Mount the plugin. A call gives the tool's JSON, or an error's code and text."""
    async with AsyncExitStack() as stack:

        async def mount(**config):
            host = await stack.enter_async_context(Host.from_dict({"plugins": {"web_tools": config}}))

            async def call(url=None, tool="fetch_url", **arguments):
                result = await host.tools.call(tool, arguments if url is None else {"url": url, **arguments})
                return {"code": result.code, "error": result.content} if result.is_error else json.loads(result.content)

            return call

        yield mount
