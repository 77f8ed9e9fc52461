"""A script that runs one command, and kills all that it started once it ends or the host disconnects.

Its standard input is a socket to the host, which the system closes however the host dies. It reads the command from
there as a line of JSON, and answers with a line for the command's `pid` and one for its `status`, or with an `error`.
"""

import json
import os
import select
import signal
import subprocess
import threading
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36
HANDED = 9
"""The descriptor from which a command reads the few bytes that are handed to it."""


def adopt_orphans() -> None:
    """Where the system can, make what leaves the process group a child of this process when its parent dies."""
    with suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_orphans() -> None:
    with suppress(OSError):  # The error ends the loop when no child is left to wait for.
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
                    if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(pid), signal.SIGKILL)
            os.wait()


def tell(**facts: object) -> None:
    with suppress(OSError):
        os.write(0, json.dumps(facts).encode() + b"\n")


def main() -> None:
    host = os.getppid()
    with open(0, "rb", closefd=False) as line:
        order = json.loads(line.readline())
    adopt_orphans()
    try:
        if handed := bytes.fromhex(order.pop("handed")):
            outlet, inlet = os.pipe()
            os.write(inlet, handed)
            os.close(inlet)
            order["pass_fds"] = [os.dup2(outlet, HANDED)]
        child = subprocess.Popen(**order, stdin=subprocess.DEVNULL, process_group=0)
    except (OSError, ValueError) as error:
        tell(error=str(error))
        return

    def kill(*_: object) -> None:
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()  # The child may have left the process group.

    def watch() -> None:
        while os.getppid() == host and not select.select([0], [], [], 1)[0]:  # A fork of the host may hold the socket.
            pass
        kill()

    signal.signal(signal.SIGTERM, kill)
    threading.Thread(target=watch, daemon=True).start()
    tell(pid=child.pid)
    status = child.wait()
    kill()
    kill_orphans()
    tell(status=status)


if __name__ == "__main__":
    main()
