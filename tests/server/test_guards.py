import asyncio
import socket

import httpx
import pytest

from par_host import CompositionError, ParError, ServerService
from support.serving import TOKENS, bearer, client_of, eventually, open_host, refusal, served
from support.teller import ledger

pytestmark = pytest.mark.usefixtures("empty_directory")
JSON = {"content-type": "application/json"}
POST = b"POST /api/runs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


async def send_raw(client, data):
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(data)
    return reader, writer


@pytest.mark.parametrize(
    "tokens",
    [
        {"a": {"token": " "}},
        {"a": {"token": "hush hush"}},
        {"a": {"token": "hush"}, "b": {"token": "hush"}},
        {"a": {"token": "hush", "scope": "x", "all_scopes": True}},
    ],
)
def test_unsound_tokens_are_refused_and_not_shown(tokens):
    with pytest.raises(CompositionError) as caught:
        open_host(tokens=tokens)
    assert "hush" not in str(caught.value)


async def test_without_tokens_it_serves_only_this_machine(monkeypatch):
    async with open_host(host="0.0.0.0") as host:
        server = host.get(ServerService)
        monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It opened a socket."))
        with pytest.raises(ParError, match="only on loopback"):
            await server.listen().__aenter__()
        for peer, headers, status in [("192.0.2.1", {}, 403), ("::1", {}, 200), ("::1", {"forwarded": "for=x"}, 403)]:
            async with client_of("http://localhost", transport=httpx.ASGITransport(server, client=(peer, 1))) as client:
                assert (await client.get("/api/me", headers=headers)).status_code == status


async def test_tokens_hosts_origins_and_hidden_agents():
    site = "https://app.test"
    async with served(tokens=TOKENS, allowed_hosts=["Par.test"], allowed_origins=[site], agents=["assistant"]) as (
        _,
        client,
    ):
        assert (await client.get("/api/me")).json() == {
            "name": "ana",
            "scope": "a",
            "all_scopes": False,
            "roles": ["manager"],
            "staff": True,
            "variables": None,
            "max_body_bytes": 10_000_000,
        }
        assert [agent["name"] for agent in (await client.get("/api/agents")).json()["items"]] == ["assistant"]
        assert refusal(await client.post("/api/runs", json={"agent": "hidden", "input": "x"})) == (404, "unknown_agent")
        assert "hidden" not in (await client.post("/api/runs", json={"agent": "hiden", "input": "x"})).text
        del client.headers["authorization"]
        assert refusal(await client.get("/api/me?token=ana")) == (401, "unauthorized")
        assert (await client.get("/v1/models")).json()["error"]["type"] == "authentication_error"
        for headers, status in [
            ({}, 200),
            ({"host": "par.test:1"}, 200),
            ({"host": "other.test"}, 403),
            ({"host": "localhost.other.test"}, 403),
            ({"host": "par.test", "origin": "https://par.test"}, 200),
            ({"origin": "http://localhost:1"}, 403),
            ({"origin": "null"}, 403),
        ]:
            assert (await client.get("/health", headers=headers)).status_code == status, headers
        for method, headers, status in [("OPTIONS", {}, 204), ("GET", {}, 401), ("GET", bearer("ben"), 200)]:
            reply = await client.request(method, "/api/me", headers={"origin": site, **headers})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, site)


async def test_bad_bodies():
    async def endless():
        for _ in range(3):
            yield b" " * 4000

    good = b'{"agent": "assistant", "input": "x"'
    async with served(max_body_bytes=10_000) as (_, client):
        for body, expected in [
            (good, (400, "invalid_json")),
            (b"[" * 5000, (400, "invalid_json")),
            (b"\xff", (400, "invalid_json")),
            (b'{"agent": "assistant", "input": "\\ud800"}', (400, "invalid_json")),
            (good + b', "options": {"budget": false}}', (400, "invalid_request")),
            (good + b', "scope": "b"}', (400, "invalid_request")),
            (b" " * 10_001, (413, "body_too_large")),
            (endless(), (413, "body_too_large")),
        ]:
            assert refusal(await client.post("/api/runs", content=body, headers=JSON)) == expected
        assert refusal(await client.post("/api/runs", content=good + b"}")) == (415, "unsupported_media_type")
        assert refusal(await client.put("/api/runs")) == (405, "method_not_allowed")
        assert (await client.post("/api/runs", content=b"\xef\xbb\xbf" + good + b"}", headers=JSON)).status_code == 200


async def test_clients_that_leave_leave_nothing_behind():
    async with served() as (host, client):
        await client.post("/api/runs", json={"agent": "assistant", "input": "x"})
        before = len(asyncio.all_tasks())
        body = b'{"agent": "assistant", "input": "slow:never", "session_id": "s"}'
        _, runner = await send_raw(client, POST % len(body) + body)
        await eventually(lambda: asyncio.sleep(0, ledger()))
        reader, follower = await send_raw(client, b"GET /api/sessions/s/stream HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(b"event: log")
        follower.close()
        runner.close()
        await eventually(lambda: asyncio.sleep(0, len(asyncio.all_tasks()) <= before))
        assert (await host.sessions.tip("s")).status == "cancelled"


@pytest.mark.real
async def test_clients_that_stall_are_dropped():
    async with served(client_timeout=1) as (host, client):
        for _ in range(4):
            await host.agents.invoke("assistant", "x" * 2_000_000, session_id="s")
        stalls = [
            b"",
            b"GET /health HT",
            POST % 9 + b"{",
            b"GET /api/sessions/s/stream?cursor=0 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        ]
        connections = [await send_raw(client, data) for data in stalls]
        assert (await client.get("/health")).status_code == 200
        await asyncio.sleep(3)
        async with asyncio.timeout(10):
            silent, headless, bodiless, deaf = [await reader.read() for reader, _ in connections]
        for _, writer in connections:
            writer.close()
        assert silent == headless == b""
        assert bodiless.startswith(b"HTTP/1.1 408")
        assert b"event: log" in deaf
        assert b"event: end" not in deaf


async def test_a_request_that_outlasts_the_drain_is_cancelled():
    async with open_host(drain_timeout=0.05) as host:
        async with host.get(ServerService).listen(port=0) as url, client_of(url) as client:
            body = b'{"agent": "assistant", "input": "slow:never", "session_id": "s"}'
            _, writer = await send_raw(client, POST % len(body) + body)
            await eventually(lambda: asyncio.sleep(0, ledger()))
        writer.close()
        assert (await host.sessions.tip("s")).status == "cancelled"
