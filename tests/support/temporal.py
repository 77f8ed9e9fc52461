"""Temporal's real development server on 127.0.0.1, for tests marked `real` and for benchmarks."""

import atexit
import functools
import os
import runpy
import secrets
import socket
import subprocess
import tempfile
import time

from support.postgres import ENVIRONMENT

# Its input ends when this process does, even by SIGKILL.
SUPERVISOR = '"$@" & read line; kill -9 $!; wait'
OFFLINE = "frontend.enableServerVersionCheck=false"  # or it would call its makers
QUICK = [
    'history.timerProcessorMaxTimeShift="10ms"',  # or each retry takes a second
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Temporal:
    """`with Temporal() as server:` starts one, and then ends it. It keeps nothing on disk. Every call blocks."""

    def __init__(self, *settings):
        self._settings = [OFFLINE, *settings]
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Returns once its namespace answers."""
        program = runpy.run_path(str(ENVIRONMENT))["find_program"]("temporal")
        if program is None:
            raise RuntimeError("Temporal is not installed. `scripts/test --all` installs it.")
        command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self.port)]
        command += [f"--dynamic-config-value={setting}" for setting in self._settings]
        ask = [program, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
            env = {"PATH": os.defpath, "HOME": home}
            self._process = subprocess.Popen(
                ["sh", "-c", SUPERVISOR, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
            atexit.register(self.stop)
            deadline = time.monotonic() + 60
            while subprocess.run(ask, env=env, capture_output=True).returncode:
                if time.monotonic() > deadline:
                    self.stop()
                    log.seek(0)
                    raise RuntimeError(f"Temporal did not start: {log.read()[-2000:]}")
                time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.communicate(b"\n")
            self._process = None

    def engine(self, **settings):
        """A [services.workflows] table, with a task queue of its own."""
        return {"use": "temporal", "address": self.address, "task_queue": secrets.token_hex(6), **settings}


@functools.cache
def shared_temporal():
    """This process's server, ended at exit. A test that stops a server makes its own."""
    return Temporal(*QUICK).__enter__()
