"""Peak memory and speed of `par ingest`, for folders of several sizes. Each call is a process of its own."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAR = Path(sys.executable).with_name("par")
WORDS = [f"word{number}" for number in range(20_000)]


def ingest(root: str, expected: str) -> str:
    began = time.perf_counter()
    with subprocess.Popen([PAR, "ingest", "notes"], cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as par:
        said = par.stdout.read().decode().strip()
        usage = os.wait4(par.pid, 0)[2]
    if said != expected:
        raise SystemExit(f"Expected {expected!r}, and got {said!r}.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{said} in {time.perf_counter() - began:.1f} s, peak {megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[500, 2000, 8000])
    chance = random.Random(0)
    for files in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as root:
            Path(root, "compose.toml").touch()
            Path(root, "notes").mkdir()
            for number in range(files):  # about 4 kB each
                paragraphs = (" ".join(chance.choices(WORDS, k=70)) for _ in range(6))
                Path(root, "notes", f"{number}.md").write_text("\n\n".join(paragraphs))
            print(ingest(root, f"{files:,} added"), ingest(root, f"{files:,} unchanged"), sep="; ", flush=True)


if __name__ == "__main__":
    main()
