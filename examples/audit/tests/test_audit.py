"""AUDIT_TEST_STORES may hold a JSON list of further [services.session_storage] tables to run on."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from par_host import Host, ParError, new_id, testing
from par_host.testing import ScriptedModel

DURABLE = [{"use": "sqlite"}, {"use": "jsonl"}, *json.loads(os.environ.get("AUDIT_TEST_STORES", "[]"))]
COMPOSITION = """
[plugins.audit]
[providers.mock]
[agents.assistant]
model = "mock/any"
tools = ["*"]
[services.session_storage]
"""


def on(*stores):
    return pytest.mark.parametrize("store", stores, ids=lambda store: store["use"])


@pytest.fixture
def scope(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return new_id("user")


def host_on(store, *steps, **overrides):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in store.items())
    Path("compose.toml").write_text(COMPOSITION + keys)
    return Host.from_file("compose.toml", overrides=overrides, instances={"providers.mock": ScriptedModel(*steps)})


def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}."


def par(*words):
    return subprocess.run([Path(sys.executable).with_name("par"), *words], capture_output=True, text=True)


class TestPlugin(testing.PluginContract):
    @pytest.fixture
    def mount(self):
        return {"use": "audit"}


@on({"use": "memory"}, *DURABLE)
async def test_every_outcome_is_counted(store, scope):
    calls = [ScriptedModel.call("refund", order=order) for order in (7, 8, "nine")]
    async with host_on(store, calls, "Done.", ParError("No.", code="refused")) as host:
        host.tools.register(refund)
        id = (await host.agents.invoke("assistant", "Refund them.", scope=scope)).session_id
        with pytest.raises(ParError):
            await host.agents.invoke("assistant", "More.", session_id=id, scope=scope)
        assert await host.get("audit").state(id, scope=scope) == {
            ("model", "mock/any", "ok"): 2,
            ("model", "mock/any", "refused"): 1,
            ("tool", "refund", "ok"): 2,
            ("tool", "refund", "invalid_arguments"): 1,
        }


@on(*DURABLE)
async def test_the_command_reads_what_another_process_logged(store, scope):
    async with host_on(store, "One.", "Two.", "Three.") as host:
        for tenant in (scope, scope, "another"):
            await host.agents.invoke("assistant", "Hello.", scope=tenant)
    faulty, expired = "providers.mock.use=missing", "services.sessions.retention_days=0.0000001"
    done = par("audit", "--scope", scope, "--json", "--set", faulty, "--set", expired)  # neither may matter
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [{"kind": "model", "name": "mock/any", "outcome": "ok", "calls": 2}]


async def test_an_ignored_tool_is_left_out(scope):
    steps = ScriptedModel.call("refund", order=7), "Done."
    async with host_on({"use": "memory"}, *steps, **{"plugins.audit.ignore": ["refund"]}) as host:
        host.tools.register(refund)
        result = await host.agents.invoke("assistant", "Refund it.")
        assert await host.get("audit").state(result.session_id) == {("model", "mock/any", "ok"): 2}


async def test_a_call_that_waited_counts_once(scope):
    async with host_on({"use": "memory"}, ScriptedModel.call("refund", order=7), "Done.") as host:
        host.tools.register(refund, approval=True)
        [approval] = (await host.agents.invoke("assistant", "Refund it.", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"order": 8})
        await host.agents.resume("s")
        assert (await host.get("audit").state("s"))["tool", "refund", "ok"] == 1


async def test_a_cancelled_call_is_recorded(scope):
    async def hang(request):
        turn.cancel()
        await asyncio.Event().wait()

    async with host_on({"use": "memory"}, hang) as host:
        turn = asyncio.create_task(host.agents.invoke("assistant", "Hello.", session_id="s"))
        await asyncio.wait([turn])
        assert await host.get("audit").state("s") == {("model", "mock/any", "cancelled"): 1}
