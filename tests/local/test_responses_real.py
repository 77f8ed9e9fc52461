"""`openai_responses` against a real llama.cpp server."""

import pytest

from par_host import Agent, Host, ToolInvoked
from support.llama import llama_server

pytestmark = pytest.mark.real


async def test_a_conversation_with_a_tool_call():
    async with llama_server("default") as llama:
        table = {
            "use": "openai_responses",
            "base_url": f"{llama.url}/v1",
            "api_key": llama.key,
            "body": {"temperature": 0},
        }
        async with Host.from_dict({"providers": {"llama": table}, "plugins": {"basic_tools": {}}}) as host:
            invoked = []
            host.events.subscribe(ToolInvoked, invoked.append)
            host.agents.register(
                Agent(name="a", model="llama/m", instructions="Answer briefly.", tools=["calculator"], max_iterations=2)
            )
            result = await host.agents.invoke("a", "What is 1234 * 5678? Use the calculator.")
    assert "7006652" in result.text.replace(",", "")
    assert len(invoked) == 1
    assert result.usage.cache_read_tokens > 0
