"""Runs a command under its supervisor, and keeps the start of its output."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from par_host import BashCommand, ParError

MAX_BYTES = 51_200
MAX_LINES = 2_000
GRACE = 5
"""Seconds for a supervisor to kill its command, after which it is killed itself."""
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]PX^_][^\x07\x1b\n]*\x07?|[ -/]*[0-~]?)|\x9b[0-?]*[ -/]*[@-~]?")


class Output:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._kept += data[: MAX_BYTES - len(self._kept)]

    def read(self) -> tuple[str, bool]:
        """The text, and whether it was cut."""
        *lines, rest = self._kept.split(b"\n", MAX_LINES)
        kept = self._kept[: len(self._kept) - len(rest)] if len(lines) == MAX_LINES else self._kept
        text = _ESCAPES.sub("", kept.decode(errors="replace"))
        if len(kept) == self._size:
            return text, False
        return f"{text}\n[Cut: these are the first {len(kept)} of {self._size} bytes.]", True


@dataclass(frozen=True)
class Ending:
    stdout: str
    stderr: str
    truncated: bool
    exit_code: int | None
    signal: int | None
    timed_out: bool


class _Reader(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.streams = {1: Output(), 2: Output()}
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.streams[fd].add(data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


class Processes:
    """The commands that are running."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Ending], socket.socket] = {}

    async def run(self, command: BashCommand, handed: bytes) -> Ending:
        ours, theirs = socket.socketpair()
        task = asyncio.create_task(_supervise(command, handed, ours, theirs))
        self._running[task] = ours
        task.add_done_callback(self._running.pop)
        try:
            return await asyncio.shield(task)  # The shield keeps a cancel from interrupting the cleanup.
        finally:
            _let_go(ours)
            await asyncio.wait([task])

    async def stop(self) -> None:
        for line in self._running.values():
            _let_go(line)
        await asyncio.gather(*self._running, return_exceptions=True)


def _let_go(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_WR)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def _supervise(command: BashCommand, handed: bytes, ours: socket.socket, theirs: socket.socket) -> Ending:
    loop = asyncio.get_running_loop()
    order = json.dumps(
        {"args": command.argv, "cwd": str(command.cwd), "env": dict(command.env), "handed": handed.hex()}
    )
    script = (sys.executable, "-I", "-S", "-Xutf8", str(Path(__file__).with_name("supervisor.py")))
    # Some builds of Python cannot start without this variable.
    env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    facts: dict[str, Any] = {}
    with ours:
        try:
            with theirs:
                transport, reader = await loop.subprocess_exec(
                    _Reader, *script, stdin=theirs.fileno(), env=env, start_new_session=True
                )
        except OSError as error:
            raise _not_started(str(error)) from None
        try:
            ours.setblocking(False)
            with suppress(OSError):
                await loop.sock_sendall(ours, order.encode() + b"\n")
            timed_out = not await _within(command.timeout, reader.exited)
            _let_go(ours)
            await _within(GRACE, reader.exited)
            with suppress(OSError):
                for line in ours.recv(65_536).splitlines():
                    facts |= json.loads(line)
            if "pid" in facts and "status" not in facts:  # The supervisor was killed, or is stuck.
                with suppress(OSError):
                    os.killpg(facts["pid"], signal.SIGKILL)
            await _within(1, reader.drained)  # A process that escaped the kill may hold the pipes open.
        finally:
            transport.close()
    await _within(GRACE, reader.drained)
    if "pid" not in facts and not timed_out:
        raise _not_started(facts.get("error", "its supervisor ended early"))
    (stdout, cut), (stderr, also_cut) = reader.streams[1].read(), reader.streams[2].read()
    status = facts.get("status", -signal.SIGKILL)
    exit_code, killer = (None, None) if timed_out else (status, None) if status >= 0 else (None, -status)
    return Ending(stdout, stderr, cut or also_cut, exit_code, killer, timed_out)


def _not_started(cause: str) -> ParError:
    remedy = "Check `cwd`, and give the program alone as argv[0], with each argument as an item of its own."
    return ParError(f"The command could not start: {cause}.", code="command_not_started", remedy=remedy)
