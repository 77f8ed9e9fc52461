"""Event-loop lag while `find` and `grep` walk a large tree."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from par_host import Host, capabilities

CALLS = {"find": {"pattern": "*999.txt"}, "grep": {"pattern": r"needle \d+"}}


async def measure(root: str) -> None:
    async with Host.from_dict({"plugins": {"file_tools": {"roots": [root]}}}) as host:
        for tool, arguments in CALLS.items():
            began, lag, busy = time.perf_counter(), 0.0, 0.0
            call = asyncio.create_task(host.tools.call(tool, arguments))
            while not call.done():
                due, cpu = time.perf_counter() + 0.001, time.process_time()
                await asyncio.sleep(0.001)
                lag = max(lag, time.perf_counter() - due)
                busy = max(busy, time.process_time() - cpu)  # the part of a lag that is not other programs' load
            seconds, result = time.perf_counter() - began, call.result()
            if result.is_error or "[Cut" in result.content:
                raise SystemExit(f"{tool} did not finish: {result.content[-200:]}")
            print(f"{tool}: {result.content.count('.txt')} results in {seconds:.1f} s, worst lag {lag * 1000:.1f} ms")
            print(f"  most CPU time of the host between two ticks: {busy * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--no-processes", action="store_true", help="search in a thread")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, capabilities.override("processes", not options.no_processes):
        for number in range(options.files):
            folder = Path(root, str(number // 100))
            if number % 100 == 0:
                folder.mkdir()
            last = f"a needle {number}\n" if number % 1000 == 999 else "the end\n"
            (folder / f"{number}.txt").write_text("an ordinary line of text\n" * 19 + last)
        asyncio.run(measure(root))


if __name__ == "__main__":
    main()
