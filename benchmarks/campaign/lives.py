"""Forking workers from a warm process that does nothing else, and killing them.

After a fork, a process takes a fault on each page that it writes. So the one that checks the store does not fork.
"""

import asyncio
import gc
import json
import os
import pickle
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from campaign.worker import Life, Model, Worker, clients, compose
from par_host import Host

LONGEST_LIFE = 60
"""Seconds after which a worker that has not finished is taken to hang."""


class Lives:
    def __init__(self, orders: Connection) -> None:
        self._orders = orders

    def live(self, life: Life, kill_after: tuple[int, float] | None) -> tuple[list[dict[str, Any]], int]:
        """All that a worker told, and its exit status. The kill comes after so many steps and then so many seconds."""
        self._orders.send(life)
        with open(recv_handle(self._orders), "rb") as witness:
            pid, lines = self._orders.recv(), []
            if kill_after:
                try:
                    lines = [witness.readline() for _ in range(kill_after[0])]
                    time.sleep(kill_after[1])
                finally:
                    os.kill(pid, signal.SIGKILL)
            lines += witness.readlines()
        self._orders.send("reap")
        return [json.loads(line) for line in lines if line], self._orders.recv()


@contextmanager
def lives(storage: Mapping[str, Any]) -> Iterator[Lives]:
    model = Model()

    def host(worker: bool) -> Host:
        return Host.from_dict(compose(storage, worker=worker), instances={"providers.strict": model})

    # Every import is done and every cache is filled here, once, so that no forked worker has to.
    with open(os.devnull, "wb") as nobody:
        model.worker = Worker(host(True), Life("warm-up", clients("warm-up"), "first", 0, True, 5), nobody.fileno())
        asyncio.run(model.worker.run())
    hosts = {worker: host(worker) for worker in (False, True)}  # Composing a host costs more than starting it.
    gc.freeze()
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            ours.close()
            gc.disable()  # A collection would copy pages.
            _fork_on_order(theirs, hosts, model)
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            yield Lives(ours)
    finally:
        os.waitpid(pid, 0)


def _fork_on_order(orders: Connection, hosts: Mapping[bool, Host], model: Model) -> None:
    while True:
        order, (heard, told) = orders.recv_bytes(), os.pipe()
        if not (pid := os.fork()):
            os.close(heard)
            signal.alarm(LONGEST_LIFE)
            life = pickle.loads(order)
            model.worker = Worker(hosts[life.is_worker], life, told)
            try:
                asyncio.run(model.worker.run())
            except BaseException:
                model.worker.tell_failure()
            finally:
                os._exit(0)
        os.close(told)
        send_handle(orders, heard, os.getppid())
        os.close(heard)
        orders.send(pid)
        orders.recv()  # It is reaped only after the kill was sent, so that its id cannot be another's by then.
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        orders.send(status)
