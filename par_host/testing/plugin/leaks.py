"""What a block of code leaves running or open."""

import asyncio
import multiprocessing
import os
import subprocess
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

import pytest

CLEAN = "The promise to leak nothing (no task, thread, open file or child process outlives the plugin)"
_DESCRIPTORS = 1024
"""How many are looked at. The system hands out the lowest that is free."""


@asynccontextmanager
async def no_leaks(grace: float) -> AsyncIterator[None]:
    """Fail if something that the block began has not ended `grace` seconds after it."""
    loop, children = asyncio.get_running_loop(), []
    spawn = subprocess.Popen.__init__

    def record(child: "subprocess.Popen[Any]", *arguments: Any, **settings: Any) -> None:
        spawn(child, *arguments, **settings)
        children.append(child)

    def present() -> dict[object, str]:
        # AnyIO keeps idle workers, on behalf of the loop, until the test's own task ends.
        threads = [thread for thread in threading.enumerate() if thread.name != "AnyIO worker thread"]
        return {
            **{task: f"the task {_coroutine_name(task)}" for task in asyncio.all_tasks()},
            **{thread: f"the thread {thread.name}" for thread in threads},
            **{child: f"the child process {child.args!r}" for child in children if child.poll() is None},
            **{child: f"the child process {child.name}" for child in multiprocessing.active_children()},
            **_open_files(),
        }

    before = present()
    loop.set_default_executor(workers := ThreadPoolExecutor(thread_name_prefix="asyncio.to_thread"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess.Popen, "__init__", record)
            try:
                yield
            finally:
                loop.set_default_executor(ThreadPoolExecutor())
                workers.shutdown(wait=False)  # its idle threads end, and a busy one is a leak
        deadline = time.monotonic() + grace
        while left := [name for thing, name in present().items() if thing not in before]:
            assert time.monotonic() < deadline, f"{CLEAN}: it left {', '.join(left)}"
            await asyncio.sleep(0.005)
    finally:
        for child in children:
            if child.poll() is None:
                child.kill()
                child.wait()


def _coroutine_name(task: "asyncio.Task[Any]") -> str:
    return getattr(task.get_coro(), "__qualname__", task.get_name())


def _open_files() -> dict[object, str]:
    """Sockets and pipes too."""
    found: dict[object, str] = {}
    for descriptor in range(_DESCRIPTORS):
        with suppress(OSError):
            status = os.fstat(descriptor)
            found[key := (descriptor, status.st_dev, status.st_ino)] = f"the open file with descriptor {descriptor}"
            found[key] = f"the open file {os.readlink(f'/proc/self/fd/{descriptor}')}"  # where the system tells
    return found
