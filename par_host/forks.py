"""What becomes of a running host in a forked child: its copy is switched off for good.

The copy has lost its threads, and shares its sockets, subprocesses and event loop's selector with the parent. So none
of its code may run again, not even to clean up. All is done at the fork, so that no call pays for a check.
"""

import asyncio
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from par_host import capabilities
from par_host.errors import ParError

if TYPE_CHECKING:
    from par_host.kernel.lifecycle import Lifecycle

lives: "WeakSet[Lifecycle]" = WeakSet()


def host_forked() -> ParError:
    return ParError(
        "The host was started before this process was forked, and belongs to the parent.",
        category="unsupported",
        code="host_forked",
        remedy='Make and start a new host after the fork, or start processes with the "spawn" method.',
    )


@cache
def _refusing(kind: type) -> type:
    """A service is given this subclass, which also reaches references and bound methods that were taken earlier."""

    def refuse(self: object, name: str) -> Any:
        if name == "__class__":  # `isinstance` asks for it.
            return kind
        raise host_forked()

    return type(kind.__name__, (kind,), {"__slots__": (), "__getattribute__": refuse})


def _switch_off_hosts() -> None:
    running = [life for life in lives if not life.task.done()]
    lives.clear()
    if not running:
        return
    import ctypes

    inherited: list[object] = [running]
    for life in running:
        life.is_forked = True
        for service in life.own_services():
            with suppress(TypeError):  # Some classes allow no subclass. The host still refuses to hand it out.
                object.__setattr__(service, "__class__", _refusing(service.__class__))
    for loop in {life.task.get_loop() for life in running}:
        inherited += _reset(loop)
    # This reference is never dropped, so no finalizer or `finally` block runs, even when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _reset(loop: asyncio.AbstractEventLoop) -> list[object]:
    """Leave the loop with a selector of its own, and no task but the one that forked. Gives what it held.

    The child may run the loop again, as `asyncio.run` does on its way out. asyncio has no public way to do this.
    """
    tasks = asyncio.all_tasks(loop) - {asyncio.current_task(loop)}
    if not isinstance(loop, asyncio.SelectorEventLoop) or loop.is_closed():
        return [tasks]
    state = dict(vars(loop))
    for signal in list(state["_signal_handlers"]):  # Otherwise a signal to the child would wake the parent's handler.
        loop.remove_signal_handler(signal)
    asyncio.SelectorEventLoop.__init__(loop)
    for task in tasks:  # This ends a task without running it, so whoever awaits it is told.
        asyncio.Future.set_exception(task, host_forked())
    vars(loop)["_ready"].clear()
    for _ in state["_ready"]:  # A pass of the loop that is under way has counted these.
        loop.call_soon(lambda: None)
    return [tasks, state]


capabilities.on_fork(in_child=_switch_off_hosts)
