"""Process plumbing shared by the races and stress.py."""

import http.client
import json
import os
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker import ANSWER_MARK

Json = dict[str, Any]
HERE = Path(__file__).resolve().parent

# A worker's whole environment: telemetry off, and no inherited keys, proxies or endpoints.
WORKER_ENV = {
    "PATH": os.defpath,
    "PYTHONHASHSEED": "0",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "RACE_STORAGE": os.environ.get("RACE_STORAGE") or "sqlite",
}


@contextmanager
def process(command: Sequence[str], cwd: str | Path | None = None, **env: str) -> Iterator["subprocess.Popen[str]"]:
    """A child that never outlives the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=cwd, env=WORKER_ENV | env, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def result_of(child: "subprocess.Popen[str]", timeout_s: float) -> Any:
    """The JSON on a worker's last line."""
    output, _ = child.communicate(timeout=timeout_s)
    if child.returncode:
        raise RuntimeError(f"worker exited with {child.returncode}")
    return json.loads(output.splitlines()[-1])


@dataclass
class Worker:
    """A child that takes orders and gives answers, each a line of JSON."""

    child: "subprocess.Popen[str]"
    timeout_s: float  # for one answer

    def tell(self, order: Json) -> None:
        assert self.child.stdin
        os.write(self.child.stdin.fileno(), f"{json.dumps(order)}\n".encode())

    def answer(self) -> Any:
        assert self.child.stdout
        watchdog = threading.Timer(self.timeout_s, self.child.kill)
        watchdog.start()
        try:
            for line in self.child.stdout:
                if line.startswith(ANSWER_MARK):
                    return json.loads(line.removeprefix(ANSWER_MARK))
            code = self.child.wait()
            late = watchdog.finished.wait(0.1)
        finally:
            watchdog.cancel()
        raise RuntimeError(f"no answer within {self.timeout_s:g} s" if late else f"worker exited with {code}")

    def last_answer(self) -> Any:
        answer = self.answer()
        self.dismiss()
        return answer

    def dismiss(self) -> None:
        """End its input, and wait for it to exit."""
        self.child.communicate(timeout=self.timeout_s)
        if self.child.returncode:
            raise RuntimeError(f"worker exited with {self.child.returncode}")


@dataclass
class Server:
    port: int
    certificate: Path | None

    @property
    def url(self) -> str:
        return f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.port}/v1"

    @property
    def trust(self) -> dict[str, str]:
        """The environment in which a client accepts this server. Verification stays on."""
        return {"SSL_CERT_FILE": str(self.certificate)} if self.certificate else {}

    def get(self, path: str) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=10, context=context)
        with closing(connection):
            connection.request("GET", path)
            return json.load(connection.getresponse())


def make_certificate(folder: Path) -> Path:
    """A throwaway certificate for 127.0.0.1, with its key beside it."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=race"
        " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "server.pem"


@contextmanager
def model_server(
    lifetime_s: float, *, chunks: int = 20, latency_ms: int = 0, pace_ms: int = 0, tls: bool = False
) -> Iterator[Server]:
    flags = [f"--lifetime={lifetime_s}", f"--chunks={chunks}", f"--latency-ms={latency_ms}", f"--pace-ms={pace_ms}"]
    with tempfile.TemporaryDirectory() as folder:
        certificate = make_certificate(Path(folder)) if tls else None
        flags += [f"--certificate={certificate}"] if certificate else []
        with process([sys.executable, str(HERE / "model_server.py"), *flags]) as child:
            assert child.stdout
            yield Server(int(child.stdout.readline()), certificate)
