import json
import sys
from pathlib import Path

import pytest

from par_host import testing
from support.cli import HOSTILE, par

TINY = str(Path(testing.__file__).with_name("_mcp_server.py"))
TOOLS = {f"mcp__tiny__{name}": name for name in ("add", "ask", "fail", "quit", "show", "swap")}
REFUSER = """
import json, sys
for line in sys.stdin:
    error = {"code": -32603, "message": sys.argv[1]}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line).get("id"), "error": error}), flush=True)
"""


def server(name, *args, more=""):
    with open("compose.toml", "a") as file:
        command = f"command = {json.dumps(sys.executable)}\nargs = {json.dumps(['-I', *args])}"
        file.write(f"[plugins.mcp.servers.{name}]\n{command}\n{more}\n")


def test_no_servers(staged):
    plain, as_json = par("mcp", "list"), par("mcp", "list", "--json")
    assert (plain.code, plain.out, as_json.code, as_json.json) == (0, "", 0, [])
    assert "[plugins.mcp.servers.NAME]" in plain.err


@pytest.mark.real
def test_states_and_tools():
    server("tiny", TINY)
    server("off", TINY, more="disabled = true")
    plain, as_json = par("mcp", "list"), par("mcp", "list", "--json")
    assert (plain.code, as_json.code) == (0, 0)
    tools = [f"  {name}" for name in TOOLS]
    assert plain.out.splitlines() == ["tiny (stdio): ready, 6 tools", *tools, "off (stdio): disabled"]
    tiny = {"name": "tiny", "transport": "stdio", "status": "ready", "error": None, "tools": TOOLS, "skipped": {}}
    assert as_json.json == [tiny, {**tiny, "name": "off", "status": "disabled", "tools": {}}]


@pytest.mark.real
def test_a_failed_server_exits_1_and_cannot_drive_the_terminal():
    server("bad", "-c", REFUSER, HOSTILE)
    server("tiny", TINY)
    plain, as_json = par("mcp", "list"), par("mcp", "list", "--json")
    assert (plain.code, as_json.code) == (1, 1)
    first, error, second, *_ = plain.out.splitlines()
    assert (first, second) == ("bad (stdio): failed", "tiny (stdio): ready, 6 tools")
    assert error.startswith("  error: ") and "title" in error
    assert (plain.out + plain.err).replace("\n", "").isprintable()
    assert [(it["status"], it["error"] and it["error"]["code"]) for it in as_json.json] == [
        ("failed", "mcp_unavailable"),
        ("ready", None),
    ]
