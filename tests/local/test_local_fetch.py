"""Real downloads and conversions of the smallest model, from a hub on 127.0.0.1 that can misbehave."""

import asyncio
import filecmp
import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from par_host import ParError
from support.llama import TINY, llama_server
from support.local_model import ask, host_process, local_host, until

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

NAME = "acme/tiny/model.gguf"
CUT = 20 << 20


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, self.name = self.server, self.path[1:].replace("/resolve/main", "")
        hub.agents.add(self.headers["User-Agent"])
        if self.name not in hub.files:
            return self.send_error(404)
        content = hub.files[self.name]
        ranged = hub.ranges and self.headers["Range"]
        self.start = int(ranged[6:-1]) if ranged else 0
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", hub.claimed_size or len(content) - self.start)
        self.send_header("ETag", hub.claimed_etag or hashlib.sha256(content).hexdigest())
        return self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        hub = self.server
        hub.sent.append((self.name, self.start))
        with suppress(ConnectionError):
            self.wfile.write(memoryview(hub.files[self.name])[self.start : CUT if hub.fault else None])
        if hub.fault == "stall":
            hub.released.wait()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def gguf():
    async def fetched():
        async with llama_server() as llama:
            return llama.gguf

    return asyncio.run(fetched())


@pytest.fixture(scope="session")
def sources():
    """The real files, kept in the hub client's own cache."""
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    script = f"import huggingface_hub as hub\nfor name in {names}: print(hub.hf_hub_download({TINY!r}, name))"
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    paths = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()
    return {f"{TINY}/{name}": Path(path).read_bytes() for name, path in zip(names, paths, strict=True)}


@pytest.fixture
def hub(gguf, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.sent, hub.agents = {NAME: gguf.read_bytes()}, [], set()
        hub.ranges, hub.released = True, threading.Event()
        hub.fault = hub.claimed_size = hub.claimed_etag = None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", "hf-home")  # with no token of the developer's
        monkeypatch.setenv("AI_AGENT", "tests")  # which the client's telemetry would report
        for name in ("HF_TOKEN", "HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.released.set()
        hub.shutdown()


def cached():
    return sorted(file.name for file in Path("cache").rglob("*") if file.is_file() and file.suffix != ".lock")


def has_stalled():
    return any(file.stat().st_size == CUT for file in Path("cache").rglob("*.partial/*"))


async def fetch(name):
    async with local_host(cache_dir="cache") as host:
        return await ask(host, name, max_tokens=1)


@pytest.mark.release
async def test_a_download_resumes_after_a_cancel_and_is_then_used_offline(hub, gguf, capsys, monkeypatch):
    hub.fault = "stall"
    call = asyncio.create_task(fetch(NAME))
    await until(has_stalled)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    [note] = capsys.readouterr().err.splitlines()
    assert note.startswith(f"Downloading {NAME} (92 MB)")

    hub.fault = None
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    await fetch(NAME)
    shown = capsys.readouterr()
    assert "71 MB left of 92 MB" in shown.err
    assert shown.err.splitlines()[-1].startswith("Downloading: 100%")
    assert not shown.out
    assert hub.sent == [(NAME, 0), (NAME, CUT)]
    assert filecmp.cmp(f"cache/{NAME}", gguf, shallow=False)
    assert sorted(file.name for file in Path("cache/acme/tiny").iterdir()) == ["model.gguf", "model.gguf.lock"]

    assert [agent for agent in hub.agents if "agent/" in agent] == []
    hub.agents.clear()
    await fetch(NAME)
    assert not hub.agents


@pytest.mark.release
@pytest.mark.parametrize("change", ["no ranges", "new version"])
async def test_a_broken_download_starts_over_where_it_cannot_resume(hub, change):
    hub.fault = "drop"
    with pytest.raises(ParError, match="could not be downloaded") as raised:
        await fetch(NAME)
    assert raised.value.retryable
    assert has_stalled()
    hub.fault = None
    if change == "no ranges":
        hub.ranges = False
    else:
        hub.files[NAME] = hub.files[NAME].replace(b"SmolLM2-135M", b"SmolLM2-135m", 1)
    await fetch(NAME)
    assert hub.sent == [(NAME, 0), (NAME, 0)]
    assert cached() == ["model.gguf"]
    assert Path("cache", NAME).read_bytes() == hub.files[NAME]


@pytest.mark.release
async def test_a_conversion_survives_a_killed_host_while_another_waits(hub, gguf, sources):
    """The second process takes over, downloads nothing again, and keeps only the result."""
    hub.files |= sources
    async with host_process([f"await ask(host, {TINY!r})"], cache_dir="cache") as first:
        assert b"(269 MB), to convert it and keep 92 MB" in await first.stderr.readline()
        async with host_process([f"await ask(host, {TINY!r}, max_tokens=1)"], cache_dir="cache") as second:
            assert b"Waiting for another process" in await second.stderr.readline()
            await until(lambda: any(file.stat().st_size for file in Path("cache").rglob("model.gguf")))
            first.kill()
            assert gguf.name not in cached()
            _, shown = await second.communicate()
            assert second.returncode == 0
    assert b"(0 MB left of 269 MB), to convert it" in shown
    assert len(hub.sent) == 3
    assert cached() == [gguf.name]
    weights = slice(-89_000_000, None)  # the head holds a chat template, which may be newer than the user's copy
    assert Path("cache", TINY, gguf.name).read_bytes()[weights] == gguf.read_bytes()[weights]


@pytest.mark.release
async def test_what_cannot_work_is_refused_before_the_weights(hub, sources):
    config = json.loads(sources[f"{TINY}/config.json"])
    hub.files["acme/qwen/config.json"] = json.dumps({**config, "model_type": "qwen2"}).encode()
    with pytest.raises(ParError, match=r"model_type is 'qwen2'.*GGUF build"):
        await fetch("acme/qwen")
    with pytest.raises(ParError, match=r"HTTP 404.*HF_TOKEN"):
        await fetch("acme/tiny/absent.gguf")
    hub.claimed_size = 10**17
    with pytest.raises(ParError, match=r"needs 100000000\.0 GB of disk.*cache_dir"):
        await fetch(NAME)
    assert hub.sent == [("acme/qwen/config.json", 0)]
    assert not cached()


async def test_damaged_bytes_never_enter_the_cache(hub):
    hub.claimed_etag = "0" * 64
    with pytest.raises(ParError, match="arrived damaged"):
        await fetch(NAME)
    assert not cached()


async def test_a_cache_that_cannot_be_written_is_explained(hub):
    Path("cache").touch()
    with pytest.raises(ParError, match=r"cannot be stored.*cache_dir"):
        await fetch(NAME)
