"""What installed but unselected plugins add to start-up (import, compose, start), in CPU time of fresh processes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

START = """
import asyncio, time
from par_host import Host

async def main():
    async with Host.from_dict({}):
        print(time.process_time())

asyncio.run(main())
"""
# The least that any user of entry points pays.
SCAN = """
import time, importlib_metadata
began = time.process_time()
importlib_metadata.entry_points(group="par_host.plugins")
print(time.process_time() - began)
"""


def install(site: Path, count: int) -> None:
    site.mkdir()
    for name in (f"extra{number}" for number in range(count)):
        (info := site / f"{name}-1.0.dist-info").mkdir()
        head = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: par-host\n"
        (info / "METADATA").write_text(head + "\n" + "A line of the README.\n" * 200)
        (info / "entry_points.txt").write_text(f"[par_host.plugins]\n{name} = {name}:feature\n")
        (site / f"{name}.py").write_text("raise SystemExit('An unselected plugin was imported.')")


def main(count: int, rounds: int, folder: Path) -> None:
    install(folder / "none", 0)
    install(folder / "many", count)
    samples: dict[tuple[str, str], list[float]] = {(c, site): [] for c in (START, SCAN) for site in ("none", "many")}
    for _ in range(rounds + 1):
        for (code, site), times in samples.items():
            env = {**os.environ, "PYTHONPATH": str(folder / site)}
            times.append(1000 * float(subprocess.check_output([sys.executable, "-c", code], env=env, cwd=folder)))
    for name, pick in (("least", min), ("median", statistics.median)):  # other work only ever adds to a sample
        bare, crowded, scan_bare, scan_crowded = (pick(times[1:]) for times in samples.values())
        scan = scan_crowded - scan_bare
        print(f"{name}: start-up {bare:.0f} ms, and {crowded:.0f} ms with {count} unselected plugins")
        print(f"  one scan of their metadata {scan:.1f} ms; growth beyond it {(crowded - bare - scan) / bare:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugins", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(args.plugins, args.rounds, Path(temporary))
