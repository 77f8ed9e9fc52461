"""Simulate hosts, clients and faults on a virtual clock, and hold each run against the runtime's promises.

Exits 1 if one was broken. A seed gives the same run each time, and `--show` prints it.
"""

import argparse
import os
import re
import sys
import traceback
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

BATCH = 250
"""Seeds for each forked process, so that none inherits much from those before it."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's scenario and events")
    parser.add_argument("--shrink", action="store_true", help="with --show: the least scenario that still fails")
    parser.add_argument("--put-back", metavar="FAULT", help="break the runtime in a known way, and stop once it shows")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # It decides the order of a set of strings.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from simulation import known_faults, search

    put_back, symptom = known_faults.FAULTS[options.put_back] if options.put_back else (lambda: None, "")
    put_back()
    if options.show is not None:
        scenario, trace, violation = search.explain(options.show, shrink=options.shrink)
        print(*trace, scenario, sep="\n")
        if violation:
            traceback.print_exception(violation.__cause__ or violation, limit=-6, file=sys.stdout)
        return bool(violation)

    seeds, size = range(options.first, options.first + options.seeds), 25 if options.put_back else BATCH
    tally, failures = Counter[str](), 0
    search.search(range(-60, 0))  # This does the imports and fills the caches, once for all processes.
    with get_context("fork").Pool(options.processes, maxtasksperchild=1) as pool:
        for more, found in pool.imap(search.search, [seeds[at : at + size] for at in range(0, len(seeds), size)]):
            found = {seed: violation for seed, violation in found.items() if re.search(symptom, violation)}
            tally, failures = tally + more, failures + len(found)
            for seed, violation in found.items():
                print(f"seed {seed}: {violation[:200]}", flush=True)
            if failures and options.put_back:
                break
    print(", ".join(f"{count:,} {name}" for name, count in sorted(tally.items())))
    print(f"{tally['seeds']:,} seeds, {failures:,} with a violation")
    return bool(failures)


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # The simulated processes must not be finalised.
