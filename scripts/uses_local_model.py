"""Prints "yes" if `par`, given these arguments, would use a local model. It runs inside .venv."""

import argparse
import sys

from par_host import ParError
from par_host.cli import split
from par_host.kernel.composition import Composition
from par_host.kernel.mounts import select

ONE_AGENT = ("chat", "run")
EVERY_AGENT = ("check", "resume", "worker", "workflow run", "workflow resume")


def uses_local_model(words):
    command, own, files, overrides = split(words)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--agent")
    parser.add_argument("-h", "--help", action="store_true")
    options, rest = parser.parse_known_args(own)
    if command == "workflow":
        command = " ".join([command, *rest[:1]])
    if options.help or command not in (*ONE_AGENT, *EVERY_AGENT):
        return False
    composition = Composition.of_files(files)
    composition.add_overrides(overrides)
    local = {mount.name for mount in select(composition, {}) if (mount.section, mount.use) == ("providers", "local")}
    agents = {name: table for name, table in composition.tree.get("agents", {}).items() if table.get("enabled", True)}
    if command in ONE_AGENT and (options.agent or len(agents) > 1):
        agents = {name: table for name, table in agents.items() if name == (options.agent or "assistant")}
    return not composition.faults and any(
        table.get("model", "").partition("/")[0] in local for table in agents.values()
    )


if __name__ == "__main__":
    try:
        print("yes" if uses_local_model(sys.argv[1:]) else "no")
    except (ParError, argparse.ArgumentError, AttributeError):  # a wrong call or composition, which `par` will explain
        print("no")
