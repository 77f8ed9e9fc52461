"""Does a turn cost as much late in a conversation as early on? One session on SQLite, with compaction.

CPU time per turn is averaged over a window of turns, and divided by that of a fixed workload run between them, which
takes out the machine's changes of speed. It exits with 1 if CPU or memory grew by more than 20%. Linux only.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from par_host import Host, Message, ModelRequest, ModelResponse, SessionCompacted, ToolCall, Usage

EARLY, WINDOW, ALLOWED = 200, 200, 1.2
SAMPLE = [{"role": "user", "content": "word " * 40, "n": n} for n in range(40)]


class Model:
    """Calls the tool and then answers. Unlike `ScriptedModel`, it keeps no requests."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        usage = Usage(sum(len(message.text) // 4 + 5 for message in request.messages), 50)
        if request.tools and request.messages[-1].role == "user":
            return ModelResponse(Message("assistant", tool_calls=(ToolCall("look_up"),)), "tool_calls", usage)
        return ModelResponse(Message("assistant", ("An answer. " * 20,)), "stop", usage)


async def look_up() -> str:
    """Look something up."""
    return os.urandom(300).hex()


def reference() -> float:
    began = time.thread_time()
    for _ in range(5):
        sorted(json.loads(json.dumps(SAMPLE)), key=lambda item: -item["n"])
    return time.thread_time() - began


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


async def measure(turns: int, strategy: str, off: bool) -> bool:
    tree = {
        "services": {"session_storage": {"use": "sqlite"}},
        "plugins": {} if off else {"compaction": {"strategy": strategy, "threshold": 8000}},
        "agents": {"a": {"model": "mock/m", "tools": ["look_up"]}},
    }
    costs, references, memory, compactions = [], [], {}, []
    async with Host.from_dict(tree, instances={"providers.mock": Model()}) as host:
        host.tools.register(look_up)
        host.events.subscribe(SessionCompacted, lambda event: compactions.append(1))
        for turn in range(1, turns + 1):
            began = time.process_time()
            await host.agents.invoke("a", f"Question {turn}. " * 10, session_id="s")
            costs.append(time.process_time() - began)
            references.append(reference())
            if turn in (EARLY, turns):
                memory[turn] = resident_mb()
        print(f"{turns} turns, {(await host.sessions.tip('s')).seq} events, {len(compactions)} compactions")
    relative = []
    for turn, first in (EARLY, EARLY - WINDOW // 2), (turns, turns - WINDOW):
        cost = sum(costs[first : first + WINDOW])
        relative.append(cost / sum(references[first : first + WINDOW]))
        print(f"turn {turn}: {cost / WINDOW * 1000:.2f} ms CPU, {relative[-1]:.2f} references, {memory[turn]:.1f} MB")
    cpu, resident = relative[1] / relative[0], memory[turns] / memory[EARLY]
    print(f"growth: CPU {cpu - 1:+.1%}, memory {resident - 1:+.1%}")
    return max(cpu, resident) <= ALLOWED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5000)
    parser.add_argument("--strategy", default="summarize")
    parser.add_argument("--off", action="store_true", help="without compaction, for comparison")
    arguments = parser.parse_args()
    if arguments.turns < EARLY + WINDOW:
        parser.error(f"--turns must be at least {EARLY + WINDOW}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return 0 if asyncio.run(measure(arguments.turns, arguments.strategy, arguments.off)) else 1


if __name__ == "__main__":
    sys.exit(main())
