"""Concurrent chat streams against `par serve`: errors, and the server's peak memory. It exits 1 if either is missed.

All are asked for at once, of a server that has just started. The clients and the model share this process, and the
clients parse nothing until all have ended, so that two cores leave one to the server. Linux only.
"""

import argparse
import asyncio
import http.client
import io
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from mock_server import PACE, WORDS, serve

LIMIT_MB = 250
COMPOSITION = """
[providers.openai]
base_url = "http://127.0.0.1:{port}/v1"
api_key = "none"
max_connections = {streams}

[agents.assistant]
model = "openai/mock"
"""
HEAD = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json"


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.asked, self.received = time.perf_counter(), bytearray()
        self.first, self.end = loop.create_future(), loop.create_future()

    async def ask(self, port: int, number: int) -> None:
        messages = [{"role": "user", "content": f"Question {number}"}]
        body = json.dumps({"model": "assistant", "stream": True, "messages": messages})
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        transport.write(f"{HEAD}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def data_received(self, data: bytes) -> None:
        self.received += data
        if not self.first.done() and b"word0" in self.received:
            self.first.set_result(time.perf_counter())

    def connection_lost(self, exc: Exception | None) -> None:
        for moment in self.first, self.end:
            if not moment.done():
                moment.set_result(time.perf_counter())

    def is_whole(self) -> bool:
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(self.received)))
        try:
            response.begin()
            *chunks, last = [line[6:] for line in response.read().splitlines() if line.startswith(b"data: ")]
            text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)
        except (http.client.HTTPException, ValueError, KeyError):
            return False
        return (response.status, text, last) == (200, "".join(f"word{n} " for n in range(WORDS)), b"[DONE]")


def cpu_of(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def load(port: int, streams: int, pid: int) -> int:
    began, clients = cpu_of(pid), [Client() for _ in range(streams)]
    await asyncio.gather(*[client.ask(port, number) for number, client in enumerate(clients)])
    firsts, opened = await asyncio.gather(*[client.first for client in clients]), cpu_of(pid)
    ends, ended = await asyncio.gather(*[client.end for client in clients]), cpu_of(pid)
    peak = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    errors = [bytes(client.received[-200:]) for client in clients if not client.is_whole()]
    print(f"{streams} streams: {len(errors)} errors {errors[:3] or ''}\npeak resident memory: {peak:.0f} MB")
    at_once = max(sum(first <= now < end for first, end in zip(firsts, ends, strict=True)) for now in firsts)
    print(f"most streams giving text at once: {at_once}")
    waits = [client.first.result() - client.asked for client in clients]
    print(f"median first text: {statistics.median(waits):.2f} s, and the latest: {max(waits):.2f} s")
    slowest = max(client.end.result() - client.asked for client in clients)
    print(f"slowest stream: {slowest:.1f} s (the model takes {WORDS * PACE:g})")
    print(f"server's CPU: {opened - began:.2f} s until all have text, and {ended - began:.1f} s in all")
    return int(bool(errors) or peak >= LIMIT_MB)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    if (streams := parser.parse_args().streams) < 1:
        parser.error("--streams must be 1 or more")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8 * streams, hard)), hard))
    # A connection that finds the backlog full is tried again only after a second.
    model = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=streams)
    with tempfile.TemporaryDirectory() as folder:
        text = COMPOSITION.format(port=model.sockets[0].getsockname()[1], streams=streams)
        Path(folder, "compose.toml").write_text(text)
        command = [Path(sys.executable).with_name("par"), "serve", "--port", "0"]
        server = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=asyncio.subprocess.PIPE)
        try:
            async with asyncio.timeout(120):
                assert server.stdout
                port = int((await server.stdout.readline()).rpartition(b":")[2])
                await asyncio.sleep(0.5)  # The socket listens before the server has finished starting.
                return await load(port, streams, server.pid)
        finally:
            server.terminate()
            await server.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
