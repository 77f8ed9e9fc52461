"""DBOS with plain functions, which cost it less than coroutines. A task is a queued workflow of one step."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing

from adapters import is_postgres
from dbos import DBOS

from . import LOOK_S, Engine, effect, tally

QUEUE = "marks"
mark = DBOS.step()(effect)


@DBOS.workflow()
def marks(first: int, stop: int) -> int:
    for number in range(first, stop):
        output = mark(number)
    return output


class Dbos:
    def __init__(self, database: str, role: str) -> None:
        if not is_postgres(database):
            with closing(sqlite3.connect(database)) as db:  # DBOS leaves SQLite on its slower rollback journal.
                db.execute("PRAGMA journal_mode=WAL")
            database = f"sqlite:///{database}"
        # By default it starts a thread for each task of a backlog, which costs more.
        config = {"max_executor_threads": 4, "enable_otlp": False, "log_level": "ERROR"}
        DBOS(config={"name": "race", "system_database_url": database, **config})
        DBOS.listen_queues([] if role == "client" else [QUEUE])
        DBOS.launch()
        if role != "busy":  # A busy worker finds the queue in the database.
            DBOS.register_queue(QUEUE, polling_interval_sec=0.5 if role == "idle" else 0.05)

    def workflow(self, numbers: range) -> Callable[[], int]:
        return lambda: marks(numbers.start, numbers.stop)

    def submit(self, numbers: range) -> None:
        for number in numbers:
            DBOS.enqueue_workflow(QUEUE, marks, number, number + 1)

    def count(self, *statuses: str, limit: int | None = None) -> int:
        bare = {"load_input": False, "load_output": False}
        return len(DBOS.list_workflows(queue_name=QUEUE, status=list(statuses), limit=limit, **bare))

    def drain(self) -> None:
        tally.reached.wait()
        while self.count("PENDING", limit=1):
            time.sleep(LOOK_S)

    def completed(self) -> int:
        return self.count("SUCCESS")

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        DBOS.destroy()


def start(database: str, role: str) -> Engine:
    return Dbos(database, role)
