"""A provider's `auth` and `transport`."""

import asyncio
import gc
import gzip
import hashlib
import json
import logging
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import httpx
import pytest

from par_host import Host
from par_host.testing import paid_calls
from par_host.toolkit.http import body
from support.authority import Authority
from support.cli import par
from support.model_calls import calling_openai
from support.model_server import ModelServer, Reply, completion, delta, error, finish, plain, stream, until

ANSWER = completion("ok").pieces[0]


class Signing(httpx.Auth):
    requires_request_body = True

    def auth_flow(self, request):
        request.headers["signature"] = hashlib.sha256(request.content).hexdigest()
        yield request


class SigningAsync(httpx.Auth):
    async def async_auth_flow(self, request):
        request.headers["signature"] = hashlib.sha256(await request.aread()).hexdigest()
        yield request


class SigningSync(httpx.Auth):
    def sync_auth_flow(self, request):
        request.headers["signature"] = hashlib.sha256(request.read()).hexdigest()
        yield request


class Refreshing(httpx.Auth):
    requires_response_body = True

    def __init__(self, issuer):
        self.issuer, self.token = issuer, "stale-token"

    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {self.token}"
        response = yield request
        if b"expired" in response.content:
            self.token = (yield httpx.Request("POST", self.issuer, data={"grant": "refresh"})).json()["token"]
            request.headers["authorization"] = f"Bearer {self.token}"
            yield request


@pytest.fixture(params=["auth", "auth that reads bodies", "transport"])
def custom(request, server):
    """The keys of a provider that still reaches `server`."""
    if request.param == "transport":
        return {"transport": httpx.AsyncHTTPTransport}
    return {"auth": Signing() if request.param == "auth" else Refreshing(server.url)}


def told(failure):
    return "".join(traceback.format_exception(failure)) + repr(failure.details)


@pytest.mark.parametrize("auth", [Signing, SigningAsync, SigningSync])
async def test_every_kind_of_flow_signs_each_request_on_one_connection(server, auth):
    server.script(completion("a"), stream(delta("b"), finish()), completion("c"))
    async with calling_openai(server, auth=auth(), headers={"x-team": "blue"}) as ask:
        assert [(await ask(instructions=str(n))).message.text for n in range(3)] == ["a", "b", "c"]
    for request in server.requests:
        assert request.headers["signature"] == hashlib.sha256(request.body).hexdigest()
        assert request.headers["x-team"] == "blue"
    assert server.connections == 1
    await until(lambda: not server.open_connections)


async def test_a_flow_refreshes_after_a_401(server):
    server.script(error(401, message="expired"), completion("a"), stream(delta("b"), finish()))
    async with ModelServer(plain({"token": "fresh-token"})) as issuer:
        async with calling_openai(server, auth=Refreshing(f"{issuer.url}/token"), api_key="the-key") as ask:
            assert [(await ask()).message.text for _ in range(2)] == ["a", "b"]
        await until(lambda: not issuer.open_connections)
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer stale-token", "Bearer fresh-token", "Bearer fresh-token"]
    assert issuer.requests[0].body == b"grant=refresh" and "authorization" not in issuer.requests[0].headers


async def test_an_issuer_that_is_down_is_named(server):
    server.script(error(401, message="expired"))
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        issuer = f"http://127.0.0.1:{bound.getsockname()[1]}"
        async with calling_openai(server, auth=Refreshing(f"{issuer}/token?secret=hunter2")) as ask:
            failure = await ask.failure()
    assert f"no answer from {issuer} " in failure.message and failure.retryable and "hunter2" not in told(failure)


async def test_blocking_flows_leave_the_loop_free_even_with_a_lock_held_across_a_request(server):
    lock, entered, loop_ran = threading.RLock(), threading.Event(), threading.Event()

    class Blocking(httpx.Auth):
        def auth_flow(self, request):
            with lock:
                entered.set()
                assert loop_ran.wait(10)
                yield request

    server.default = completion("ok")
    async with calling_openai(server, auth=Blocking()) as ask:
        calls = asyncio.gather(*[ask() for _ in range(40)])  # more than the loop's own threads
        await until(entered.is_set)
        loop_ran.set()
        assert {response.message.text for response in await calls} == {"ok"}
    await until(lambda: not any(thread.name.startswith("par-auth") for thread in threading.enumerate()))


async def test_deltas_arrive_before_the_answer_ends_and_cancelling_leaks_nothing(server, custom):
    server.default = stream(delta("a"), done=False, end="hang")
    async with calling_openai(server, max_connections=1, **custom) as ask:
        # httpx's own transport leaks a socket if it is cancelled while it connects.
        for ticks in [None] if "transport" in custom else [*range(40), None]:
            ask.events.clear()
            task = asyncio.create_task(ask(stream=True))
            for _ in range(ticks or 0):
                await asyncio.sleep(0)
            await until(lambda ticks=ticks: ticks is not None or ask.shown())
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        await until(lambda: not server.open_connections)
        server.script(completion("ok"))
        assert (await ask()).message.text == "ok"
    gc.collect()


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Reply(status=None, end="hang"), "timeout"),
        (stream(delta("a"), done=False, end="hang"), "timeout"),
        (Reply([b"\n", 0.01] * 1000), "timeout"),
        (stream(delta("a"), done=False, end="cut"), "incomplete_stream"),
        (error(429), "rate_limited"),
        (error(503, end="cut"), "server_error"),
        (error(401, end="hang"), "authentication_failed"),
        (Reply(status=307, headers={"location": "/elsewhere"}), "redirected"),
        (Reply([b"junk"], headers={"content-encoding": "gzip"}), "invalid_response"),
        (Reply([gzip.compress(b"{" * 100_000)], headers={"content-encoding": "gzip"}), "response_too_large"),
    ],
)
async def test_failures_are_those_of_the_plain_path(server, custom, monkeypatch, reply, code):
    monkeypatch.setattr(body, "MAX_RESPONSE_BYTES", 50_000)
    server.script(reply)
    # A refusal whose body never ends is reported at the timeout too, but its status must have come by then.
    timeout = {"timeout": 0.5, "authentication_failed": 1}.get(code, 30)
    async with calling_openai(server, timeout=timeout, **custom) as ask:
        assert (await ask.failure(stream=True)).code == code
    await until(lambda: not server.open_connections)


async def test_a_refused_connection_and_an_untrusted_certificate(server, custom):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        async with calling_openai(server, base_url=f"http://127.0.0.1:{bound.getsockname()[1]}", **custom) as ask:
            assert (await ask.failure()).code == "connection_failed"
    async with ModelServer(tls=Authority().server()) as secure, calling_openai(secure, **custom) as ask:
        assert (await ask.failure()).code == "tls_failed"


async def test_an_idle_connection_that_died_fails_no_signed_call(server):
    server.script(stream(delta("a"), end="close"), completion("b"), Reply(status=None, end="cut"), completion("c"))
    async with calling_openai(server, auth=Signing()) as ask:
        assert [(await ask()).message.text for _ in range(3)] == ["a", "b", "c"]


async def test_a_transport_records_and_replays_and_is_closed_with_the_host(server):
    tape, closed = [], []

    class Recording(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            tape.append(await response.aread())
            return response

        async def aclose(self):
            closed.append(True)
            await super().aclose()

    server.script(Reply([gzip.compress(ANSWER)], headers={"content-encoding": "gzip"}))
    async with calling_openai(server, transport=Recording(), auth=Signing()) as ask:
        assert (await ask()).message.text == "ok" and not closed
    replaying = httpx.MockTransport(lambda request: httpx.Response(200, content=tape.pop()))
    async with calling_openai(server, transport=replaying) as ask:
        assert (await ask()).message.text == "ok"
    assert closed and not tape and ["signature" in request.headers for request in server.requests] == [True]


async def test_code_that_never_returns_times_out(server):
    async def silence(_=None):
        await asyncio.Event().wait()

    async def endless():
        yield b"data: %b\n\n" % json.dumps(delta("a")).encode()
        await silence()

    class Silent(httpx.Auth):
        async def async_auth_flow(self, request):
            yield await silence()

    for config, code in [
        ({"transport": httpx.MockTransport(silence)}, "timeout"),
        ({"transport": httpx.MockTransport(lambda _: httpx.Response(200, content=endless()))}, "timeout"),
        ({"auth": Silent()}, "authentication_failed"),
    ]:
        async with calling_openai(server, timeout=0.05, connect_timeout=0.05, **config) as ask:
            failure = await ask.failure()
            assert (failure.code, failure.retryable) == (code, True)


@pytest.mark.parametrize(
    ("key", "raised", "code", "retryable"),
    [
        ("auth", KeyError, "authentication_failed", False),
        ("auth", httpx.ConnectError, "authentication_failed", True),
        ("transport", KeyError, "transport_failed", False),
        ("transport", httpx.ConnectError, "connection_failed", True),
        ("transport", httpx.ReadError, "incomplete_stream", True),
    ],
)
async def test_an_error_of_the_applications_code_is_told_without_its_text(server, key, raised, code, retryable):
    def fail(request):
        raise raised("hunter" + "2")

    class Failing(httpx.Auth):
        def auth_flow(self, request):
            yield fail(request)

    async with calling_openai(server, **{key: Failing() if key == "auth" else httpx.MockTransport(fail)}) as ask:
        failure = await ask.failure()
    assert (failure.code, failure.retryable) == (code, retryable)
    assert raised is not KeyError or f"KeyError at {__file__}:" in failure.message
    assert "hunter2" not in told(failure) and not server.requests


@pytest.mark.parametrize("status", [200, 401])
async def test_no_error_or_log_shows_a_token_that_the_flow_added(server, caplog, status):
    caplog.set_level(logging.INFO)
    server.script(error(status, message="Refused: stale-token."))
    async with calling_openai(server, base_url=f"{server.url}?key=hunter2", auth=Refreshing(server.url)) as ask:
        failure = await ask.failure()
    assert "Refused: ***" in failure.message and "hunter2" not in told(failure) + caplog.text
    assert server.requests[0].target.endswith("?key=hunter2")


async def test_the_guard_against_paid_calls_holds_and_lets_a_recording_pass(server, custom, monkeypatch):
    monkeypatch.setattr(paid_calls, "_is_this_machine", lambda host: False)  # the test's server stands for a vendor
    paid_calls.refuse_paid_calls(monkeypatch, refused := [])
    async with calling_openai(
        server, transport=httpx.MockTransport(lambda _: httpx.Response(200, content=ANSWER))
    ) as ask:
        assert (await ask()).message.text == "ok" and not refused
    async with calling_openai(server, **custom) as ask:
        assert (await ask.failure()).code == "paid_model_call"
    assert refused and not server.connections


MODULE = """
import httpx

login = httpx.BasicAuth("ana", "pw")
number = 5

def make(): return login
def needy(scope): return login
async def later(): return login
def broken(): raise ValueError("hunter2")
"""


@pytest.fixture
def naming(monkeypatch):
    """Writes a composition in a folder of its own, with a module beside it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("app").mkdir()
    Path("app/my_login.py").write_text(MODULE)
    Path("app/my_broken.py").write_text("import absent_library")

    def write(line, url="http://127.0.0.1:1/v1"):
        Path("app/base.toml").write_text(f'[providers.openai]\nbase_url = "{url}"\n{line}')
        Path("compose.toml").write_text('extends = ["app/base.toml"]\n[agents.a]\nmodel = "openai/m"')

    yield write
    sys.modules.pop("my_login", None)


@pytest.mark.parametrize("name", ["login", "make"])
async def test_a_file_names_an_object_or_a_factory_beside_it(server, naming, name):
    server.script(completion("ok"))
    naming(f'auth = "my_login:{name}"', server.url)
    async with Host.from_file() as host:
        assert (await host.agents.invoke("a", "Hi")).text == "ok"
    assert server.requests[0].headers["authorization"] == "Basic YW5hOnB3"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('auth = "Bearer hunter2"', 'not of the form "module:name"'),
        ('auth = "ana:hunter2"', "neither on sys.path nor beside"),
        ('auth = "my_login:hunter2"', "my_login has nothing of that name"),
        ('auth = "my_broken:login"', "absent_library"),
        ('auth = "my_login:number"', "is no httpx.Auth"),
        ('auth = "my_login:later"', "coroutine"),
        ('auth = "my_login:needy"', "without arguments, it raised TypeError"),
        ('auth = "my_login:broken"', "my_login.py:10"),
        ('auth = ["ana", "hunter2"]', "is no httpx.Auth"),
        ('transport = "httpx:HTTPTransport"', "is no httpx.AsyncBaseTransport"),
    ],
)
def test_par_check_reports_a_wrong_value(naming, line, words):
    naming(line)
    outcome = par("check", "--explain")
    assert outcome.code == 2 and f"providers.openai.{line.split()[0]}: " in outcome.err and words in outcome.err
    assert "hunter2" not in outcome.out + outcome.err


async def test_without_either_key_httpx_is_not_imported(server):
    server.script(completion("ok"))
    program = f"""
import asyncio, sys
from support.model_calls import calling
async def main():
    async with calling({{"openai": {{"base_url": "{server.url}"}}}}) as ask:
        print((await ask()).message.text, {{"httpx", "truststore"}} & sys.modules.keys())
asyncio.run(main())
"""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{program}"]
    assert await asyncio.to_thread(subprocess.check_output, command, text=True) == "ok set()\n"
