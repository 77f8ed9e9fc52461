"""The real transport, against servers on 127.0.0.1."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest

pytestmark = pytest.mark.real
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@pytest.fixture
def serving(net, connect_only_to):
    net.names = {"site.test": ["127.0.0.1"], "other.test": ["127.0.0.1"]}

    @asynccontextmanager
    async def serve(reply, tls=None):
        heads, tasks = [], []

        async def answer(reader, writer):
            tasks.append(asyncio.current_task())
            with suppress(OSError, EOFError):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(reply)
                await reader.read()
            writer.transport.abort()

        async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
            connect_only_to(port := server.sockets[0].getsockname()[1])
            yield port, heads
            await asyncio.gather(*tasks)

    return serve


async def test_a_proxy_in_the_environment_is_not_used(web, serving, monkeypatch):
    async with serving(OK) as (port, heads):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        url = f"http://site.test:{port}/a?b=c"
        assert (await (await web())(url))["code"] == "address_not_allowed"
        assert not heads
        assert (await (await web(allow=["site.test"]))(url))["content"] == "hi"
        assert heads[0].startswith(b"GET /a?b=c ") and f"Host: site.test:{port}\r\n".encode() in heads[0]


async def test_a_body_that_never_ends_is_left_at_the_limit_of_bytes_or_time(web, serving):
    async with serving(b"HTTP/1.1 200 OK\r\n\r\n" + b"a" * 1000) as (port, _):
        url = f"http://site.test:{port}/"
        assert (await (await web(allow_private=True, max_bytes=500))(url))["content"] == "a" * 500
        assert "within 0.5 seconds" in (await (await web(allow_private=True, timeout=0.5))(url))["error"]


async def test_tls_is_verified_against_the_name(web, serving, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=DNS:site.test"], check=True, capture_output=True)
    tls, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain("cert.pem", "key.pem")
    tls.sni_callback = lambda _, name, __: names.append(name)
    async with serving(OK, tls) as (port, heads):
        url = f"https://site.test:{port}/"
        assert (await (await web(allow_private=True))(url))["code"] == "tls_failed"
        monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
        assert "cannot be loaded" in (await (await web(allow_private=True))(url))["error"]
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        call = await web(allow_private=True)
        assert (await call(url))["content"] == "hi"
        assert (await call(f"https://other.test:{port}/"))["code"] == "tls_failed"
        assert (names, len(heads)) == (["site.test", "site.test", "other.test"], 1)
