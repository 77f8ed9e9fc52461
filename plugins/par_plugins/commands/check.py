"""Check the composition, and show who provides what.

It starts the host and resolves every agent's model, tools and options. It calls no model.
"""

import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from typing import Any

from par_host import CompositionError, Fault, Invocation, Mount, ParError
from par_plugins.support.terminal import note, table

_SECTIONS = ("services", "providers", "plugins")
_KEY_AT_FAULT = {"unknown_tool": "tools", "unknown_plugin": "options", "invalid_options": "options"}
_UNSEEN_TOOL = 'Mount its plugin. `par` sees an application\'s own tools only in a plugin: use = "module:attribute".'


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the mounts and agents, or the faults, as JSON")


async def run(invocation: Invocation) -> None:
    agents: list[dict[str, Any]] = []
    faults = []
    with redirect_stdout(sys.stderr):  # what a plugin prints is no part of the report
        async with invocation.host() as host:
            for agent in host.agents.list() if any(mount.provides == "agents" for mount in host.mounts) else ():
                agents.append({"name": agent.name, "model": agent.model, "tools": list(agent.tools)})
                faults += [_fault(invocation, agent.name, error) for error in await host.agents.check(agent.name)]
    mounts = [_describe(mount) for mount in sorted(host.mounts, key=lambda mount: _SECTIONS.index(mount.section))]
    if not invocation.args.json:
        _show(mounts, agents)
    if faults:
        raise CompositionError(faults)
    if invocation.args.json:
        invocation.print_json({"mounts": mounts, "agents": agents})
    else:
        note("No faults.")


def _fault(invocation: Invocation, agent: str, error: ParError) -> Fault:
    key = ("agents", agent, _KEY_AT_FAULT.get(error.code, "model"))
    remedy = f"{error.remedy} {_UNSEEN_TOOL}" if error.code == "unknown_tool" else error.remedy
    return Fault(invocation.origin(*key), ".".join(key), error.message, remedy)


def _describe(mount: Mount) -> dict[str, Any]:
    return {
        "section": mount.section,
        "name": mount.name,
        "use": mount.use,
        "provides": mount.provides,
        "distribution": mount.installed and mount.installed.distribution,
        "version": mount.installed and mount.installed.version,
        "file": mount.file,
    }


def _show(mounts: list[dict[str, Any]], agents: list[dict[str, Any]]) -> None:
    rows = [("MOUNT", "USE", "PROVIDED BY", "FILE")]
    for mount in mounts:
        offered = f" (provides {mount['provides']})" if mount["provides"] and mount["section"] == "plugins" else ""
        source = f"{mount['distribution']} {mount['version']}" if mount["distribution"] else "the application"
        rows.append((f"{mount['section']}.{mount['name']}{offered}", mount["use"], source, mount["file"]))
    print(table(rows), flush=True)
    if agents:
        listing = [(agent["name"], agent["model"], ", ".join(agent["tools"])) for agent in agents]
        print(f"\n{table([('AGENT', 'MODEL', 'TOOLS'), *listing])}", flush=True)
