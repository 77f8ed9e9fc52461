"""The `anthropic` provider against the Messages endpoint of the real llama.cpp."""

import pytest

from par_host import Agent, Host, ToolInvoked
from support.llama import llama_server

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]  # the first run on a machine fetches the model


async def test_a_conversation_with_a_tool():
    async with llama_server("default") as llama:
        table = {"base_url": llama.url, "api_key": llama.key, "max_tokens": 64, "body": {"temperature": 0}}
        async with Host.from_dict({"providers": {"anthropic": table}, "plugins": {"basic_tools": {}}}) as host:
            invoked = []
            host.events.subscribe(ToolInvoked, invoked.append)
            host.agents.register(
                Agent(name="a", model="anthropic/any", instructions="Answer briefly.", tools=["calculator"])
            )
            result = await host.agents.invoke("a", "What is 1234 * 5678? Use the calculator.")
    assert "7006652" in result.text.replace(",", "")
    assert len(invoked) == 1
    assert 0 < result.usage.cache_read_tokens < result.usage.input_tokens
