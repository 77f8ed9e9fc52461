"""What all engines of the durable race share.

An engine is a module here with `start(database, role) -> Engine`. `database` is a PostgreSQL URL or the path of an
SQLite file. A "client" takes no queued work; a "busy" or an "idle" worker does.
"""

import threading
from collections.abc import Callable
from typing import Protocol

EFFECTS = "effects"
LOOK_S = 0.02  # between two looks at whether the last tasks are stored as ended


class Engine(Protocol):
    """One without a queue has only `workflow` and `close`."""

    def workflow(self, numbers: range) -> Callable[[], int]:
        """What runs one stored step for each number, in turn, and returns the last one's output."""

    def submit(self, numbers: range) -> None:
        """Queue one task for each number, each in a call of its own."""

    def drain(self) -> None:
        """Work until `tally` is reached and no task is still running."""

    def completed(self) -> int:
        """How many tasks the store holds as completed."""

    def rest(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Tally:
    """Tells when the effects are done, so that no engine has to poll its store until then."""

    def __init__(self) -> None:
        self.awaited: set[int] = set()
        self.reached = threading.Event()


tally = Tally()


def effect(number: int) -> int:
    with open(EFFECTS, "a") as file:
        file.write(f"{number}\n")
    tally.awaited.discard(number)
    if number >= 0 and not tally.awaited:
        tally.reached.set()
    return number
