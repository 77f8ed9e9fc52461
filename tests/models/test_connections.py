"""The pool of connections under the openai provider."""

import asyncio
import ctypes
import gc
import socket
import ssl
import struct
import subprocess
from contextlib import closing, suppress

import httpx
import pytest

from par_host.toolkit import network
from par_host.toolkit.http import sockets
from par_host.toolkit.http.route import Route
from par_host.toolkit.network import proxy_for
from support.model_calls import calling, calling_openai
from support.model_server import ModelServer, Reply, completion, delta, finish, stream, until


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def proxied_loopback(monkeypatch):
    """So that a test's own server can stand for a distant one."""
    monkeypatch.setattr(network, "LOOPBACK", ())


@pytest.fixture
def opened(monkeypatch):
    """The sockets that connect."""
    found, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda self, to: found.append(self) or connect(self, to))
    return found


async def test_one_connection_serves_many_calls_and_closes_with_the_host(server):
    server.script(completion("a"), stream(delta("b"), finish()), completion("c"))
    async with calling_openai(server) as ask:
        assert [(await ask()).message.text for _ in range(3)] == ["a", "b", "c"]
    assert server.connections == 1
    await until(lambda: not server.open_connections)


async def test_calls_past_the_cap_wait_their_turn(server):
    server.default = stream(0.02, delta("ok"), finish())
    async with calling_openai(server, max_connections=3) as ask:
        await asyncio.gather(*[ask() for _ in range(10)])
    assert (server.connections, len(server.requests)) == (3, 10)


async def test_an_idle_connection_that_died_fails_no_call(server, ask):
    server.script(stream(delta("a"), end="close"), completion("b"), Reply(status=None, end="cut"), completion("c"))
    assert [(await ask()).message.text for _ in range(3)] == ["a", "b", "c"]
    assert server.connections == 3


async def test_cancelling_at_any_moment_leaks_nothing(server):
    server.default = stream(delta("a"), done=False, end="hang")
    async with calling_openai(server, max_connections=1) as ask:
        for ticks in range(60):
            task = asyncio.create_task(ask(stream=True))
            for _ in range(ticks):
                await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert ask.shown(), "no call got as far as the body"
        await until(lambda: not server.open_connections)
        server.script(completion("ok"))
        assert (await ask()).message.text == "ok"
    gc.collect()


@pytest.mark.parametrize(
    "reply",
    [
        Reply(status=None, end="hang"),
        stream(delta("a"), done=False, end="hang"),
        stream(*[b": waiting\n\n", 0.01] * 1000),
        Reply([b"\n", 0.01] * 1000),
    ],
)
async def test_a_stalled_server_times_out(server, reply):
    server.script(reply)
    async with calling_openai(server, timeout=0.1) as ask:
        failure = await ask.failure(stream=True)
        assert (failure.category, failure.retryable) == ("timeout", True)
        await until(lambda: not server.open_connections)


@pytest.mark.real
async def test_a_slow_stream_may_outlast_the_timeout(server):
    server.script(stream(*[delta("a"), 0.02] * 60, finish()))
    async with calling_openai(server, timeout=1) as ask:
        assert (await ask(stream=True)).message.text == "a" * 60


async def test_a_refused_connection_says_what_to_do():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        async with calling({"openai": {"base_url": url}}) as ask:
            failure = await ask.failure()
    assert (failure.code, failure.retryable) == ("connection_failed", True)
    assert f"{url}/chat/completions (refused). Check that the server is running" in str(failure)


async def test_a_handshake_that_times_out_or_is_cancelled(server):
    url = server.url.replace("http:", "https:")  # the server takes the greeting for half a request, and waits
    async with calling_openai(server, base_url=url, connect_timeout=0.05) as ask:
        assert "(timed out)" in str(await ask.failure())
    async with calling_openai(server, base_url=url) as ask:
        before, task = server.connections, asyncio.create_task(ask())  # The first may have timed out before it came.
        await until(lambda: server.connections > before)
        await asyncio.sleep(0.02)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await until(lambda: not server.open_connections)


def patience_of(connection):
    """Seconds until a dead peer is noticed: while nothing is under way, and while sent data is unacknowledged."""
    assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT
    idle, interval, count, unacknowledged = (connection.getsockopt(socket.IPPROTO_TCP, name) for name in options)
    return idle + interval * count, unacknowledged / 1000


async def test_connections_are_kept_alive(server, opened, ask):
    server.script(completion("ok"))
    await ask()
    assert patience_of(opened[0]) == (90, 90)


@pytest.mark.real
async def test_a_peer_that_vanishes_fails_the_call_long_before_the_timeout(server, ask, monkeypatch):
    monkeypatch.setattr(sockets, "KEEP_ALIVE", {"idle": 1, "interval": 1, "count": 1, "unacknowledged_ms": 2000})
    server.script(stream(delta("a"), done=False, end="hang"))
    call = asyncio.create_task(ask.failure(stream=True))
    await until(ask.shown)
    # A packet filter of one instruction, "return 0", makes the server's socket deaf. SO_ATTACH_FILTER is 26.
    program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    (writer,) = server._open.values()
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(program)))
    failure = await call
    assert (failure.code, failure.retryable) == ("incomplete_stream", True)


def certified(name):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([*make.split(), "-addext", f"subjectAltName={name}"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    return tls


async def pipe(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.mark.parametrize("auth", [None, httpx.Auth()])
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_https_goes_through_a_connect_proxy(monkeypatch, proxied_loopback, opened, scheme, auth):
    heads, tunnels, tls = [], [], certified("IP:127.0.0.1")

    async def tunnel(reader, writer):  # whatever is asked for, it leads to the test's server
        tunnels.append(asyncio.current_task())
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with (
        ModelServer(default=completion("ok"), tls=tls) as server,
        await asyncio.start_server(tunnel, "127.0.0.1", 0, ssl=tls if scheme == "https" else None) as proxy,
    ):
        monkeypatch.setenv("https_proxy", f"{scheme}://ana:pw@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        async with calling_openai(server, api_key="the-key", auth=auth) as ask:
            assert [(await ask()).message.text for _ in range(2)] == ["ok", "ok"]
            assert opened[0].getpeername() == proxy.sockets[0].getsockname() and patience_of(opened[0]) == (90, 90)
        await asyncio.gather(*tunnels)
    (head,), inner = heads, server.requests[0].headers
    assert head.startswith(f"CONNECT 127.0.0.1:{server.port} ") and "Basic YW5hOnB3" in head and "the-key" not in head
    assert inner["authorization"] == "Bearer the-key" and "proxy-authorization" not in inner


@pytest.mark.parametrize("manner", ["works", "silent", "junk", "hangs up"])
async def test_a_socks_proxy_is_used_and_a_faulty_one_is_named_and_let_go(
    server, monkeypatch, proxied_loopback, opened, manner
):
    server.default, ended = completion("ok"), asyncio.Event()

    async def socks(reader, writer):
        with closing(writer):
            await reader.readexactly(3)
            if manner == "works":
                writer.write(b"\x05\x00")
                assert (await reader.read(100)).endswith(server.port.to_bytes(2))
                writer.write(b"\x05\x00\x00\x01" + bytes(6))
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
                await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
            elif manner != "hangs up":
                writer.write(b"HTTP/1.1 400 No\r\n\r\n" if manner == "junk" else b"")
                await reader.read()
        ended.set()

    async with await asyncio.start_server(socks, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("http_proxy", f"socks5://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        patience = 0.5 if manner == "silent" else 20
        async with calling_openai(server, connect_timeout=patience) as ask:
            if manner == "works":
                assert (await ask()).message.text == "ok"
                assert patience_of(opened[0]) == (90, 90)
            else:
                failure = await ask.failure()
                assert failure.code == "connection_failed" and "through the proxy" in failure.message
                await ended.wait()
        await ended.wait()


async def test_tls_is_verified(monkeypatch):
    async with ModelServer(default=completion("ok"), tls=certified("IP:127.0.0.1")) as server:
        async with calling_openai(server) as ask:
            failure = await ask.failure()
            assert (failure.code, failure.retryable) == ("tls_failed", False)
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        async with calling_openai(server) as ask:
            assert [(await ask()).message.text for _ in range(2)] == ["ok", "ok"]
        assert server.connections == 1


async def test_a_certificate_for_another_name_is_refused(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    async with ModelServer(tls=certified("DNS:other.invalid")) as server, calling_openai(server) as ask:
        assert (await ask.failure()).code == "tls_failed"


@pytest.mark.parametrize("secure", [False, True])
async def test_megabytes_pass_both_ways(monkeypatch, secure):
    text = "".join(map(str, range(500_000)))
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    tls = certified("IP:127.0.0.1") if secure else None
    async with ModelServer(default=completion(text), tls=tls) as server, calling_openai(server) as ask:
        assert [(await ask(instructions=text)).message.text == text for _ in range(2)] == [True, True]
        assert text in str(server.requests[1].body) and server.connections == 1


@pytest.mark.parametrize(
    "url",
    [
        "https://API.example.com:443/v1/chat",
        "http://user:pw@[::1]:8080/a b/%C3%A9/é?api-version=2024-01&k=a+b/c",
        "https://bücher.example",
        "http://my_host:81/v1",
    ],
)
def test_a_url_is_read_as_httpx_reads_it(url):
    request, expected = Route(url, {}).request(b"", {}), httpx.URL(url)
    assert (request.url.host, request.url.port) == (expected.raw_host, expected.port)
    assert (request.url.target, dict(request.headers)[b"host"]) == (expected.raw_path, expected.netloc)


async def test_plain_http_loads_no_certificates(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    server.script(completion("ok"))
    async with calling_openai(server) as ask:
        assert (await ask()).message.text == "ok"
    async with calling_openai(server, base_url=server.url.replace("http:", "https:")) as ask:
        assert "SSL_CERT_FILE" in (await ask.failure()).remedy


async def test_the_environments_proxy_serves_all_but_loopback(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"ana:pw@127.0.0.1:{server.port}")
    server.default = completion("ok")
    for exempt in ((), network.LOOPBACK):
        monkeypatch.setattr(network, "LOOPBACK", exempt)
        async with calling_openai(server) as ask:
            await ask()
    proxied, direct = server.requests
    assert proxied.target == f"{server.url}/chat/completions"
    assert proxied.headers["proxy-authorization"] == "Basic YW5hOnB3"
    assert direct.target == "/v1/chat/completions"


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("", "a.test", False),
        ("*", "a.test", True),
        ("b.test, .A.test", "x.a.test", True),
        ("a.test", "xa.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("[2001:db8::1]:443", "2001:db8::1", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, host, exempt):
    monkeypatch.setenv("all_proxy", "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for("https", host, 443) == (None if exempt else "http://proxy.test")


ANSWER = b'{"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}'
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(ANSWER), ANSWER)
LENGTH = b"OK\r\nContent-Length: %d" % len(ANSWER)


@pytest.mark.parametrize("read_bytes", [7, 1 << 16])
@pytest.mark.parametrize(
    ("sent", "hangs_up", "connections"),
    [
        pytest.param(WHOLE, False, 1, id="whole"),
        pytest.param(WHOLE.replace(b"\r\n", b"\n"), False, 1, id="bare line feeds"),
        pytest.param(WHOLE.replace(b"OK", b"OK\r\nx: a\r\n b"), False, 1, id="a folded header"),
        pytest.param(WHOLE.replace(b"OK", b"OK\r\nx: a\x01b"), False, 1, id="a control character in a header"),
        pytest.param(b"HTTP/1.1 103 Early\r\ncontent-encoding: br\r\n\r\n" + WHOLE, False, 1, id="an interim answer"),
        pytest.param(CHUNKED + b"0\r\ncontent-encoding: br\r\n\r\n", False, 1, id="a trailer"),
        pytest.param(WHOLE.replace(b"OK", b"OK\r\nConnection: close"), False, 2, id="not to be kept"),
        pytest.param(WHOLE + WHOLE.replace(b"ok", b"no"), False, 2, id="an answer too many"),
        pytest.param(b"HTTP/1.0 200 OK\r\n\r\n" + ANSWER, True, 2, id="ended by hanging up"),
        pytest.param(WHOLE.replace(b"OK", LENGTH), False, 1, id="a length twice"),
        pytest.param(WHOLE.replace(b"length:", b"length: %d," % len(ANSWER)), False, 1, id="a list of one length"),
        pytest.param(WHOLE.replace(b"OK", LENGTH).replace(b"\r", b""), False, 1, id="a length twice, with line feeds"),
        pytest.param(CHUNKED.replace(b"OK", LENGTH + b"0") + b"0\r\n\r\n", False, 1, id="chunks and a length"),
        pytest.param(CHUNKED.replace(b"chunked", b"chunked\t") + b"0\r\n\r\n", False, 1, id="a tab after a value"),
        pytest.param(b"HTTP/1.0 100 Continue\r\n\r\n" + WHOLE, False, 1, id="an old proxy's interim answer"),
        pytest.param(WHOLE.replace(b" OK", b""), False, 1, id="no reason"),
        pytest.param(WHOLE.replace(b"1.1", b"1.2"), False, 1, id="a later version"),
        pytest.param(WHOLE.replace(b"OK", b"OK\r\nConnection: close") + b"junk", False, 2, id="data after the last"),
        pytest.param(WHOLE.replace(b"OK", LENGTH + b"0"), False, None, id="two lengths"),
        pytest.param(WHOLE.replace(b"length:", b"length: 1,"), False, None, id="a list of two lengths"),
        pytest.param(WHOLE[:-1], True, None, id="short of its length"),
        pytest.param(CHUNKED, True, None, id="short of its last chunk"),
        pytest.param(b"SSH-2.0-OpenSSH\r\n", False, None, id="another protocol"),
        pytest.param(b"HTTP/1.1 200 OK\r\nx: " + b"y" * 2**20, False, None, id="an endless header"),
    ],
)
async def test_the_framing_of_an_answer(monkeypatch, sent, hangs_up, connections, read_bytes):
    monkeypatch.setattr("par_host.toolkit.http.connection.READ_BYTES", read_bytes)
    served = []

    async def serve(reader, writer):
        served.append(asyncio.current_task())
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(head.rpartition(b"content-length:")[2]))
                writer.write(sent)
                if hangs_up:
                    break

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        async with calling({"openai": {"base_url": f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"}}) as ask:
            if connections:
                assert [(await ask()).message.text for _ in range(2)] == ["ok", "ok"]
            else:
                assert (await ask.failure()).code == "incomplete_stream"
        await asyncio.wait(served)
    assert len(served) == (connections or 1)
