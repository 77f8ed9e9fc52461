"""A redis-server of the tests' own, on a free port of 127.0.0.1."""

import secrets
import socket
import subprocess
import time

# Its input ends when this process does, even by SIGKILL, and the server goes with it.
SUPERVISOR = '"$@" & read line; kill -9 $!; wait'


class RedisServer:
    def __init__(self, folder, program="redis-server"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.program, self.password = folder, program, secrets.token_hex(12)
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """The port and the data stay the same from one start to the next."""
        settings = f"--bind 127.0.0.1 --port {self.port} --requirepass {self.password}"
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        log = self.folder / "log"
        with log.open("w") as output:
            command = ["sh", "-c", SUPERVISOR, "sh", self.program, *settings.split(), *durable]
            self._process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        deadline = time.monotonic() + 20
        while "Ready to accept connections" not in log.read_text():
            if time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self.program} did not start: {log.read_text()}")
            time.sleep(0.01)

    def kill(self):
        self._process.stdin.close()
        self._process.wait()
