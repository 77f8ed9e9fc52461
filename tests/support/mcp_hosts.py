"""Hosts with MCP servers, and ways to see what became of the servers."""

import asyncio
import subprocess
import sys
from pathlib import Path

from par_host import Host

SERVERS = Path(__file__).parent.parent / "mcp_client"


def raw(*tools, **keys):
    return {"command": sys.executable, "args": ["-IS", str(SERVERS / "raw_server.py"), *tools], **keys}


def tree_of(**servers):
    return {"services": {"session_storage": {"use": "memory"}}, "plugins": {"mcp": {"servers": servers}}}


def host_of(**servers):
    return Host.from_dict(tree_of(**servers))


def noted(file):
    return Path(file).read_text().split() if Path(file).exists() else []


def running(pid):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    if Path("/proc/self").exists():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
        except OSError:
            return False
    return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout.strip()[:1] not in b"Z"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
