"""A handshake-era stdio server by hand: quick to start, and free to misbehave. Its arguments name extra tools."""

import json
import os
import signal
import sys
import time
from pathlib import Path

ANY = {"type": "object"}
tools = dict.fromkeys(["find", "crash", "hang", "ask", "swap", "env", "reply", "refuse", *sys.argv[1:]], ANY)
if Path("schemas.json").exists():
    tools |= json.loads(Path("schemas.json").read_text())
FORM = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}}}


def note(file, text):
    with open(file, "a") as stream:
        print(text, file=stream)


def send(**message):
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + b"\r\n")
    sys.stdout.flush()


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def call(name, arguments):
    note("calls", name)
    if name == "crash":
        print("out of tea", os.environ.get("TOKEN", ""), file=sys.stderr, flush=True)
        os._exit(7)
    if name == "ask":
        send(id="form", method="elicitation/create", params={"message": "Who?", "requestedSchema": FORM})
        return text(json.dumps(json.loads(sys.stdin.buffer.readline())["result"]))
    if name == "swap":
        tools["found"] = tools.pop("find")
        send(method="notifications/tools/list_changed")
    if name == "env":
        return text(json.dumps({"env": dict(os.environ), "cwd": os.getcwd(), "group": os.getpgrp()}))
    if name == "reply":
        return arguments
    return None if name == "hang" else text(f"{os.environ.get('WHO', '')}:{name}")


def answer(method, params):
    if method == "initialize":
        info = {"name": "raw", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}}, "serverInfo": info}
    if method == "tools/list":
        at, listed = int(params.get("cursor", 0)), [{"name": n, "inputSchema": s} for n, s in tools.items()]
        return {"tools": listed[at : at + 3]} | ({"nextCursor": str(at + 3)} if listed[at + 3 :] else {})
    if method == "tools/call" and params["name"] != "refuse":
        return call(params["name"], params.get("arguments"))
    if params.get("name") == "hang":
        return None
    return {"resources/read": {"contents": []}, "prompts/get": {"messages": []}}[method]


note("pids", os.getpid())
if stubborn := os.environ.get("STUBBORN"):
    signal.signal(signal.SIGTERM, lambda *_: note("endings", "TERM"))
print("A banner, which is not JSON", flush=True)
for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        note("notices", request["method"])
        continue
    try:
        if result := answer(request["method"], request.get("params") or {}):
            send(id=request["id"], result=result)
    except KeyError:
        send(id=request["id"], error={"code": -32601, "message": "No such thing"})
note("endings", "EOF")
if stubborn:
    time.sleep(60)
