"""`rate_limit` holds across processes, on every store."""

import asyncio
import json
import sys

import pytest

CALLER = """
import asyncio, json, sys, time
from par_host import *
from par_plugins import rate_limit

rate_limit.WRITES = 3

class Model:
    async def complete(self, request):
        print(time.time())
        return ModelResponse(Message("assistant", ("ok",)))

async def main():
    limit = {"max_requests": 10, "window": 2}
    tree = {"services": {"session_storage": json.loads(sys.argv[1])}, "plugins": {"rate_limit": limit}}
    async with Host.from_dict(tree, instances={"providers.p": Model()}) as host:
        print(flush=True)
        input()
        for _ in range(3):
            await asyncio.gather(*(host.providers.complete(ModelRequest("p/m", [])) for _ in range(3)))

asyncio.run(main())
"""


@pytest.mark.real
async def test_processes_share_a_window(durable):
    store = json.dumps(durable)
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    callers = [await asyncio.create_subprocess_exec(sys.executable, "-c", CALLER, store, **pipes) for _ in range(3)]
    for caller in callers:
        await caller.stdout.readline()
    outputs = await asyncio.gather(*(caller.communicate(b"\n") for caller in callers))
    began = sorted(float(line) for output, _ in outputs for line in output.split())
    assert len(began) == 27
    # Apart, they would all begin at once. The margin is for a process that is held up just before it calls.
    assert min(late - early for early, late in zip(began, began[10:], strict=False)) > 1.2
