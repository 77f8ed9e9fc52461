"""CPU per turn, bare and with all eleven middlewares: two model calls over HTTP and a tool call, in a new session."""

import argparse
import asyncio
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from par_host import Host

# Every limit is checked on every call, and none is reached.
LIMITS = {f"{span}_{unit}": 10**6 for span in ("turn", "session") for unit in ("calls", "tokens", "money")}
ALL: dict[str, dict[str, Any]] = {
    "arg_validation": {},
    "budget": {**LIMITS, "prices": {"openai/main": {"input": 1, "output": 4}}},
    "fallback": {"models": ["openai/spare"]},
    "logging": {},
    "output_validation": {},
    "pii_mask": {},
    "rate_limit": {"max_requests": 10**6},
    "retry": {},
    "sanitize_tool_output": {},
    "think_tag_strip": {},
    "timeout": {},
}
BARE = {"retry": {"enabled": False}}
ORDER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number", "status"]}


async def find_order(number: int) -> dict[str, Any]:
    """Look up an order."""
    return {"number": number, "status": "shipped", "arrives": "Friday"}


def composition(plugins: dict[str, Any], port: int, store: Path) -> dict[str, Any]:
    return {
        "services": {"session_storage": {"path": str(store)}},
        "providers": {"openai": {"base_url": f"http://127.0.0.1:{port}/v1"}},
        "plugins": plugins,
        "agents": {"clerk": {"model": "openai/main", "instructions": "Help with orders.", "tools": ["*"]}},
    }


async def cpu_per_turn(host: Host, turns: int, guarded: bool) -> float:
    began = time.process_time()
    for _ in range(turns):
        result = await host.agents.invoke("clerk", "Where is order 1042? I am ana@example.com.")
        assert result.text.endswith("Friday.") and ("<think>" not in result.text) == guarded
    return 1000 * (time.process_time() - began) / turns


async def main(turns: int, rounds: int, port: int, folder: Path) -> None:
    logging.basicConfig(filename=folder / "calls.log")
    samples: dict[str, list[float]] = {"bare": [], "all": []}
    async with AsyncExitStack() as stack:
        hosts = {}
        for name, plugins in ("bare", BARE), ("all", ALL):
            hosts[name] = await stack.enter_async_context(Host.from_dict(composition(plugins, port, folder / name)))
            hosts[name].tools.register(find_order, output_schema=ORDER)
            await cpu_per_turn(hosts[name], turns, name == "all")
        for number in range(rounds):
            for name in sorted(hosts, reverse=number % 2 == 1):
                samples[name].append(await cpu_per_turn(hosts[name], turns, name == "all"))
    logging.shutdown()
    assert (folder / "calls.log").read_text().count("tool 'find_order' outcome='ok'") == turns * (rounds + 1)
    bare, full = (statistics.median(times) for times in samples.values())
    low, middle, high = statistics.quantiles([b / a - 1 for a, b in zip(*samples.values(), strict=True)])
    print(f"CPU per turn: {bare:.2f} ms bare, {full:.2f} ms with all eleven")
    print(f"growth within a round: median {middle:.1%}, quartiles {low:.1%} and {high:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10, help="in each round, on each side")
    parser.add_argument("--rounds", type=int, default=151)
    args = parser.parse_args()
    command = [sys.executable, str(Path(__file__).with_name("mock_server.py"))]
    with tempfile.TemporaryDirectory() as temporary, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            asyncio.run(main(args.turns, args.rounds, int(server.stdout.readline()), Path(temporary)))
        finally:
            server.terminate()
