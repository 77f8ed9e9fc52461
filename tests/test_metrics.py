import asyncio

import pytest

from par_host import Event, Host, Message, MetricsService, ModelRequest, ModelResponse, ParError, Usage, now_ms
from par_host.testing import ScriptedModel
from support.bare import bare


def measured(*replies, events=None, **config):
    tree = {
        "services": {"session_storage": {"use": "memory"}, "events": events or {}},
        "plugins": {"metrics": config},
        "agents": {"a": {"model": "mock/m", "tools": ["ping"]}},
    }
    return Host.from_dict(tree, instances={"providers.mock": ScriptedModel(*replies)})


def values(metrics, name):
    return {tuple(sample.labels.values()): sample.value for sample in metrics.snapshot() if sample.name == name}


async def ping() -> str:
    """Answer."""
    return "pong"


async def test_turns_move_every_counter():
    called = [ModelResponse(Message("assistant", tool_calls=(ScriptedModel.call(n),))) for n in ("ping", "made_up")]
    cut = ModelResponse(Message("assistant", ("Onc",)), "length", Usage(10, 4, 6, 2, 1))
    async with measured(*called, cut, ParError("No.", code="nope"), buckets=[600, 0]) as host:
        metrics = host.get(MetricsService)
        host.tools.register(ping)
        await host.agents.invoke("a", "Go", scope="ana")
        with pytest.raises(ParError):
            await host.agents.invoke("a", "Go")
    assert values(metrics, "par_model_requests_total") == {("mock/m",): 4}
    assert values(metrics, "par_model_failures_total") == {("mock/m", "nope"): 1}
    assert values(metrics, "par_model_truncations_total") == {("mock/m",): 1}
    tokens = {"input": 10, "output": 4, "cache_read": 6, "cache_write": 2, "reasoning": 1}
    assert values(metrics, "par_model_tokens_total") == {("mock/m", kind): n for kind, n in tokens.items()}
    assert values(metrics, "par_tool_calls_total") == {("ping", "ok"): 1, ("(other)", "unknown_tool"): 1}
    assert values(metrics, "par_turns_total") == {("a", "completed"): 1, ("a", "failed"): 1}
    assert values(metrics, "par_turn_seconds_bucket") == {("a", "0.0"): 0, ("a", "600.0"): 2, ("a", "+Inf"): 2}
    assert values(metrics, "par_model_seconds_count") == {("mock/m",): 4}
    assert values(metrics, "par_tool_seconds_sum")["ping",] > 0
    assert "# TYPE par_turn_seconds histogram\n" in metrics.prometheus() and "ana" not in metrics.prometheus()


async def test_label_sets_are_bounded_and_escaped():
    async with measured(*"xxxx", max_series=1) as host:
        metrics = host.get("metrics")
        for model in ['a"\\\n', "b", "c", 'a"\\\n']:
            await host.providers.complete(ModelRequest(f"mock/{model}", []))
    assert [line for line in metrics.prometheus().splitlines() if line.startswith("par_model_requests")] == [
        r'par_model_requests_total{model="mock/a\"\\\n"} 2',
        'par_model_requests_total{model="(other)"} 2',
    ]


async def test_events_are_counted_even_when_the_metrics_miss_them():
    async with measured(events={"queue_size": 1}) as host:
        for _ in range(3):
            host.events.publish(Event())
        assert "\npar_events_published_total 3\n" in host.get("metrics").prometheus()
        assert values(host.get("metrics"), "par_events_dropped_total") == {("overflow",): 2}


async def test_health_follows_the_model_and_the_hosts_life():
    began = now_ms()
    async with measured("one", ParError("No.", code="nope")) as host:
        metrics = host.get("metrics")
        host.tools.register(ping)
        assert await metrics.health() == (True, "ok", None, None)
        await host.agents.invoke("a", "Go")
        assert (await metrics.health()).last_model_outcome == "ok"
        with pytest.raises(ParError):
            await host.agents.invoke("a", "Go")
    health = await metrics.health()
    assert (health.live, health.last_model_outcome) == (False, "nope") and health.last_model_call >= began


@pytest.mark.parametrize("state", ["timeout", "storage_failure"])
async def test_health_tells_when_storage_does_not_answer(state, monkeypatch):
    async def broken(*arguments):
        if state == "timeout":
            await asyncio.Event().wait()
        raise ParError("The disk is gone.", code=state)

    async with measured(health_timeout=0.01) as host:
        monkeypatch.setattr("par_providers.storage.memory.MemoryStorage.stat", broken)
        async with asyncio.timeout(1):
            assert (await host.get("metrics").health()).storage == state


async def test_health_needs_no_storage():
    async with bare(keep=["events"], plugins={"metrics": {}}) as host:
        assert (await host.get("metrics").health()).storage == "absent"
