"""The support desk: its own tests, and its client on two servers that are killed."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import pytest

from support.model_server import ModelServer, call, delta, finish, stream, until
from support.packaging import ROOT
from support.postgres import postgres_dsn

pytestmark = pytest.mark.real
# Each execution is noted ahead of the ledger, whose key would hide a second one.
SERVER = """
import os, sys
from par_desk.payments import Payments
from par_host.cli import main

async def noted(self, order, cents, *, key, pay=Payments.refund):
    with open("executions", "a") as file:
        print(self.shop, order, cents, file=file)
    open(f"paid-by-{os.getpid()}", "w").close()
    await pay(self, order, cents, key=key)

Payments.refund = noted
main(["serve", "--port", "0", *sys.argv[1:]])
"""


@pytest.fixture(autouse=True)
def desk(empty_directory, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each worker would compile everything again
    litter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "examples" / "support_desk", ".", ignore=litter, dirs_exist_ok=True)


def test_its_own_tests_pass():
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "--basetemp", ".tmp"], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


class Balancer(httpx.AsyncHTTPTransport):
    """It sends each request to the first of its servers, by their ports."""

    def __init__(self, servers):
        super().__init__(verify=False)
        self.servers = servers

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=next(iter(self.servers)))
        return await super().handle_async_request(request)


@asynccontextmanager
async def two_servers(words, env):
    async with AsyncExitStack() as stack:
        processes = []
        for _ in range(2):
            command = [sys.executable, "-u", "-c", SERVER, *words]
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            processes.append(process)
        lines = [await asyncio.to_thread(process.stdout.readline) for process in processes]
        yield {int(line.rpartition(b":")[2]): process for line, process in zip(lines, processes, strict=True)}


@pytest.mark.parametrize("store", [pytest.param("sqlite", marks=pytest.mark.release), "postgres"])
async def test_a_refund_is_paid_once_and_its_answer_outlives_the_server(store, monkeypatch):
    monkeypatch.syspath_prepend(".")
    from par_desk.client import Chat

    asking = stream(
        delta(tool_calls=[{"index": 0, **call("refund", '{"order": "7", "cents": 500}')}]), finish("tool_calls")
    )
    half = stream(delta("It is "), done=False, end="hang")
    async with ModelServer(asking, half, stream(delta("It was "), delta("paid."), finish())) as model:
        # The script speaks Chat Completions, on which the default model takes no tools.
        settings = [f"providers.openai.base_url={model.url}", "agents.support.model=openai/gpt-5.4-mini"]
        settings.append('plugins.budget.prices={"openai/gpt-5.4-mini" = {input = 1, output = 1}}')
        words, env = [f"--set={each}" for each in settings], {}
        if store == "postgres":
            words, env = [*words, "-c", "postgres.toml"], {"DATABASE_URL": postgres_dsn()}
        async with (
            two_servers(words, env) as servers,
            httpx.AsyncClient(base_url="http://127.0.0.1", transport=Balancer(servers), trust_env=False) as http,
            httpx.AsyncClient(verify=False, trust_env=False) as direct,
        ):
            shown = []

            async def kill_in_mid_answer():
                """A result is written while the model answers, and until it is stored an idempotent tool runs again."""
                await until(lambda: "It is " in shown)
                holder, other = sorted(servers, key=lambda port: not Path(f"paid-by-{servers[port].pid}").exists())
                log = f"http://127.0.0.1:{other}/api/sessions/c1/events"
                while '"tool/result"' not in (await direct.get(log, headers=http.headers)).text:
                    await asyncio.sleep(0.01)
                servers.pop(holder).kill()

            chat = Chat(http, "c1", shown.append)
            http.headers["Authorization"] = "Bearer demo-ana"
            Path("receipt.txt").write_text("Order 7, 500 cents")
            [approval] = (await chat.say("Refund this.", Path("receipt.txt"), key="k1"))["approvals"]
            assert "Order 7, 500 cents" in str(model.requests[0].messages)
            http.headers["Authorization"] = "Bearer demo-mia"
            result, _ = await asyncio.gather(chat.decide(approval["id"], approve=True), kill_in_mid_answer())
            assert result["text"] == shown[-1] == "It was paid."
            assert len(servers) == 1 and {*shown} <= {"", "It is ", "It was ", "It was paid."}
            assert (await chat.say("Refund this.", Path("receipt.txt"), key="k1"))["text"] == "It was paid."
            assert [message["text"] for message in await chat.messages()] == ["Refund this.", "It was paid."]
            assert await chat.call("GET", "plugins/desk/refunds") == [{"order": "7", "cents": 500}]
    assert Path("executions").read_text() == "acme 7 500\n"
    assert Path(".par/sessions.db").exists() == (store == "sqlite")
