import asyncio
import sys

import pytest

from par_host import Host, ParError
from par_host.testing.sessions.logs import is_valid_request

CHILD = """
import asyncio, sys
from par_host import Host

async def main():
    async with Host.from_dict({}) as host, host.sessions.exclusive("s", create=True) as session:
        calls = [{"id": id, "name": "refund", "arguments": "{}"} for id in "ab"]
        session.append("turn/start", {"agent": "assistant"}, status="running")
        session.append("assistant/message", {"content": "", "tool_calls": calls}, "append")
        session.append("tool/call", {"call_id": "a", "name": "refund", "arguments": {}})
        await host.sessions.flush(session)
        print("flushed", flush=True)
        sys.stdin.read()

asyncio.run(main())
"""


async def test_a_turn_is_repaired_only_once_its_process_is_dead():
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", CHILD, stdin=pipe, stdout=pipe)
    async with Host.from_dict({"services": {"sessions": {"wait": 0.02}}}) as host:
        try:
            assert (await child.stdout.readline()).strip() == b"flushed"
            with pytest.raises(ParError) as caught:
                await host.sessions.open("s")
            assert caught.value.code == "session_busy" and caught.value.retryable
        finally:
            child.kill()
            await child.communicate()
        session = await host.sessions.open("s")
        codes = [event.data["code"] for event in await session.snapshot_events(3, 5)]
        assert (codes, session.status) == (["outcome_unknown", "not_started"], "interrupted")
        assert is_valid_request(session.surface.messages)
