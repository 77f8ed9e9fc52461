"""Race durable engines on SQLite and on PostgreSQL: workflow steps, backlogs of tasks, idling and agent turns."""

import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import race
import report
from contenders import DURABLE_FIELD, OUTPUT, ROOT
from durable_worker import WARM_UP, server_cpu_ms
from engines import EFFECTS
from harness import HERE, Server, Worker, model_server, process
from worker import Load, Metrics


@dataclass(frozen=True)
class Work:
    kind: str
    store: str
    size: int  # steps, tasks, seconds of idling, or sessions


def workloads(steps: int, backlogs: tuple[int, int], idle_s: int, sessions: int) -> dict[str, Work]:
    works = {}
    for store in ("sqlite", "postgres"):
        works[f"{store}-steps"] = Work("steps", store, steps)
        works[f"{store}-backlog-100"] = Work("backlog", store, backlogs[0])
        works[f"{store}-backlog-500"] = Work("backlog", store, backlogs[1])
        works[f"{store}-idle"] = Work("idle", store, idle_s)
    return works | {"postgres-turn": Work("turn", "postgres", sessions)}


FULL = workloads(steps=200, backlogs=(100, 500), idle_s=4, sessions=60)
QUICK = workloads(steps=10, backlogs=(5, 20), idle_s=1, sessions=20)


class Stores:
    """Makes the databases. PostgreSQL starts on first use, and stops with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack

    @cached_property
    def postgres(self) -> Any:
        server = runpy.run_path(str(ROOT / "tests/support/postgres.py"))["Postgres"]
        return self.stack.enter_context(server(fsync="on", synchronous_commit="on"))

    @contextmanager
    def database(self, store: str, folder: Path) -> Iterator[tuple[str, int | None]]:
        """An empty database, and the process id of its server."""
        if store == "sqlite":
            yield str(folder / "race.db"), None
            return
        dsn = self.postgres.new_database()
        try:
            yield dsn, int(self.postgres.sql("SELECT pg_read_file('postmaster.pid')").split()[0])
        finally:  # Its vacuum and its checkpoint would fall into a later sample.
            self.postgres.sql(f"DROP DATABASE {dsn.rpartition('/')[2]} WITH (FORCE)")


def verify_effects(folder: Path, count: int, *, in_order: bool = False) -> None:
    numbers = [number for number in map(int, (folder / EFFECTS).read_text().split()) if number not in WARM_UP]
    if (numbers if in_order else sorted(numbers)) != list(range(count)):
        raise RuntimeError(f"expected {count} effects, once each, and found {numbers}")


def time_engine(workers: list[Worker], work: Work, folder: Path, database: str, postmaster: int | None) -> Metrics:
    def do(worker: Worker, part: str) -> Metrics:
        worker.tell({"part": part, "size": work.size, "database": database, "postmaster": postmaster})
        return worker.last_answer()

    if work.kind == "idle":
        spent = do(workers[0], "idle")
        verify_effects(folder, 1)
        return {f"{key}_percent": spent[f"{key}_ms"] / spent["wall_ms"] * 100 for key in ("cpu", "server_cpu")}
    if work.kind == "steps":
        spent = do(workers[0], "steps")
    else:
        submit = do(workers[0], "submit")
        verify_effects(folder, 0)
        drain = do(workers[1], "drain")
        spent = {key: submit[key] + drain[key] for key in drain} | {"drain_cpu_ms": drain["cpu_ms"]}
    verify_effects(folder, work.size, in_order=work.kind == "steps")
    return {key: value / work.size for key, value in spent.items()}


def time_turns(workers: list[Worker], sessions: int, model: Server, database: str, postmaster: int | None) -> Metrics:
    def do(team: list[Worker], workload: str, load: Load) -> Metrics:
        """The team shares the sessions."""
        turns, before, server = load.sessions * load.turns, model.get("/stats"), server_cpu_ms(postmaster)
        started_at = time.perf_counter()
        for index, worker in enumerate(team):
            share = replace(load, sessions=load.sessions // len(team), prefix=f"{load.prefix}{index}-")
            worker.tell({"workload": workload, "load": asdict(share)})
        answers = [worker.answer() for worker in team]
        wall_s, server = time.perf_counter() - started_at, server_cpu_ms(postmaster) - server
        race.verify(load, model.get("/stats"), before)
        if (tool_runs := sum(answer["tool_runs"] for answer in answers)) != turns:
            raise RuntimeError(f"the tool ran {tool_runs} times in {turns} turns")
        return {"cpu_ms": answers[0]["cpu_ms"], "server_cpu_ms": server / turns, "turns_per_s": turns / wall_s}

    for worker in workers:  # One by one, since LangGraph cannot make its tables from two processes at once.
        worker.tell({"base_url": model.url, "database": database})
        worker.answer()
    do(workers, "fanout", Load(min(sessions, 16), 1, warmup=0, prefix="warm"))
    alone = do(workers[:1], "turn", Load(sessions, 1, warmup=0, prefix="alone"))
    one = do(workers[:1], "fanout", Load(sessions, 2, warmup=0, prefix="one"))
    two = do(workers, "fanout", Load(sessions, 2, warmup=0, prefix="two"))
    del alone["turns_per_s"]
    return alone | {"one_worker_turns_per_s": one["turns_per_s"], "two_workers_turns_per_s": two["turns_per_s"]}


def main() -> int:
    args = race.arguments(__doc__, DURABLE_FIELD, DURABLE_FIELD, list(FULL), OUTPUT / "durable.json")
    works = {workload: (QUICK if args.quick else FULL)[workload] for workload in args.workloads}

    def prepare(stack: ExitStack, name: str, python: str, workload: str) -> Callable[[], Metrics]:
        work = works[workload]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        module = f"{'adapters' if work.kind == 'turn' else 'engines'}.{name}"
        workers = []
        for _ in range(2 if work.kind in ("backlog", "turn") else 1):
            child = stack.enter_context(process([python, str(HERE / "durable_worker.py"), module], cwd=folder))
            workers.append(Worker(child, args.timeout))
        for worker in workers:
            worker.answer()

        def take() -> Metrics:
            with stores.database(work.store, folder) as database:
                if work.kind != "turn":
                    return time_engine(workers, work, folder, *database)
                with model_server(10 * args.timeout) as model:
                    metrics = time_turns(workers, work.size, model, *database)
                for worker in workers:
                    worker.dismiss()
                return metrics

        return take

    with ExitStack() as stack:
        stores = Stores(stack)
        setting = {}
        if any(work.store == "postgres" for work in works.values()):
            setting["postgres"] = stores.postgres.sql("SHOW server_version")
        fields = {measure.workload: measure.field for measure in report.DURABLE_MEASURES}
        entrants = {workload: [name for name in args.contenders if name in fields[workload]] for workload in works}
        results = race.run(args, works, entrants, prepare, setting)
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
