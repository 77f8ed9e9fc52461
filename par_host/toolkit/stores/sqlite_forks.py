"""Keeping SQLite sound across a fork.

A child inherits SQLite's record of the locks that the process holds, and not the locks. Its own connections would then
take none, and the parent could remove the write-ahead log under them. So the child closes the inherited connections,
which is safe only between transactions.
"""

import threading
from contextlib import ContextDecorator
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from par_host import capabilities

if TYPE_CHECKING:
    import sqlite3


class ForkGate(ContextDecorator):
    """A fork waits until no thread is inside. Blocks must not nest, and each must end its transactions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Taking it directly spares every statement four calls in Python.
        self._changed, self._inside, self._forks = threading.Condition(self._lock), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            while self._forks:
                self._changed.wait()
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._forks:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._inside)

    def in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        ForkGate.__init__(self)
        for connection in list(_connections):
            connection.close()


fork_gate = ForkGate()
_connections: "WeakSet[sqlite3.Connection]" = WeakSet()
capabilities.on_fork(before=fork_gate.before_fork, in_parent=fork_gate.in_parent, in_child=fork_gate.in_child)


@cache
def tracked_connection() -> "type[sqlite3.Connection]":
    """The `factory` of a connection that a forked child closes."""
    import sqlite3

    class Connection(sqlite3.Connection):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            _connections.add(self)

    return Connection


class GatedConnection:
    """As much of a connection as is used for single statements. Each runs, with its fetch, inside the gate."""

    def __init__(self, connection: "sqlite3.Connection") -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Any = ()) -> "_Rows":
        with fork_gate:
            return _Rows(self._connection.execute(sql, parameters).fetchall())

    def close(self) -> None:
        with fork_gate:
            self._connection.close()


class _Rows(list[Any]):
    def fetchall(self) -> list[Any]:
        return self
