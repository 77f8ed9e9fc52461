"""Concurrent chat streams against `par serve`: errors, and the server's peak memory. It exits 1 if either is missed."""

import argparse
import asyncio
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from mock_server import PACE, WORDS

LIMIT_MB = 250
COMPOSITION = """
[providers.openai]
base_url = "http://127.0.0.1:{port}/v1"
api_key = "none"
max_connections = {streams}

[agents.assistant]
model = "openai/mock"
"""


async def stream(url: str, number: int) -> tuple[float, float, float]:
    """When it was asked for, gave its first text and ended. It raises unless the whole answer came."""
    body = {"model": "assistant", "stream": True, "messages": [{"role": "user", "content": f"Question {number}"}]}
    asked, first, text, done = time.perf_counter(), 0.0, "", False
    async with (
        httpx.AsyncClient(timeout=120, verify=False, trust_env=False) as client,
        client.stream("POST", f"{url}/v1/chat/completions", json=body) as response,
    ):
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line == "data: [DONE]":
                done = True
            elif line.startswith("data: "):
                first = first or time.perf_counter()
                text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
    if not done or text != "".join(f"word{n} " for n in range(WORDS)):
        raise ValueError(f"Stream {number} is not whole: {text[-80:]!r}")
    return asked, first, time.perf_counter()


async def load(url: str, streams: int) -> list[tuple[float, float, float] | BaseException]:
    async with asyncio.timeout(30), httpx.AsyncClient(trust_env=False) as client:
        while True:
            try:
                await client.get(f"{url}/health")
                break
            except httpx.ConnectError:
                await asyncio.sleep(0.1)
    return await asyncio.gather(*[stream(url, number) for number in range(streams)], return_exceptions=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    streams = parser.parse_args().streams
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8 * streams, hard)), hard))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    mock = [sys.executable, str(Path(__file__).with_name("mock_server.py"))]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(mock, stdout=subprocess.PIPE) as model:
        try:
            assert model.stdout
            text = COMPOSITION.format(port=int(model.stdout.readline()), streams=streams)
            Path(folder, "compose.toml").write_text(text)
            command = [str(Path(sys.executable).with_name("par")), "serve", "--port", str(port)]
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
                try:
                    results = asyncio.run(load(f"http://127.0.0.1:{port}", streams))
                    status = Path(f"/proc/{server.pid}/status").read_text()
                finally:
                    server.terminate()
        finally:
            model.terminate()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    errors = [result for result in results if isinstance(result, BaseException)]
    print(f"{streams} streams: {len(errors)} errors {errors[:3] or ''}\npeak resident memory: {peak:.0f} MB")
    if times := [result for result in results if isinstance(result, tuple)]:
        at_once = max(sum(first <= now < end for _, first, end in times) for _, now, _ in times)
        print(f"most streams giving text at once: {at_once}")
        print(f"median first text: {statistics.median(first - asked for asked, first, _ in times):.1f} s")
        print(f"slowest stream: {max(end - asked for asked, _, end in times):.1f} s (the model takes {WORDS * PACE:g})")
    return int(bool(errors) or peak >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
