"""`par check --stored`: the stored runs that the composition could not continue."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

from par_host import Invocation, ParError, RunFault, printable
from par_host.toolkit import without_migration
from par_plugins.commands.shell.terminal import count, note


def sparing_stores(invocation: Invocation) -> AbstractContextManager[None]:
    return without_migration() if invocation.args.stored else nullcontext()


async def run(invocation: Invocation, failure: ParError | None) -> tuple[Sequence[RunFault] | None, ParError | None]:
    """The faults, or None if the store was not checked; and the command's failure, where an earlier one comes first."""
    if not invocation.args.stored:
        return None, failure
    try:
        async with invocation.host(background=False) as host:
            if not any(mount.provides == "runs" for mount in host.mounts) or not hasattr(host.runs, "check"):
                remedy = "Enable [services.runs], with an implementation that has `check`."
                raise ParError("This composition cannot check stored runs.", category="unsupported", remedy=remedy)
            faults = await host.runs.check()
    except ParError as error:
        if failure:
            note("The stored runs were not checked.")
        return None, failure or error
    if blocked := {(fault.scope, fault.id) for fault in faults if not fault.warning}:
        failure = failure or ParError(
            f"This composition could not continue {count(len(blocked), 'stored run')}.",
            code="runs_blocked",
            remedy="Keep what is missing until they have ended, or cancel them. "
            "An application that registers agents, tools or hooks in Python calls `host.runs.check()` itself.",
        )
    return faults, failure


def as_json(invocation: Invocation, faults: Sequence[RunFault] | None) -> dict[str, Any]:
    return {"stored": faults} if invocation.args.stored else {}


def show(faults: Sequence[RunFault]) -> None:
    for (kind, id, scope, status), own in groupby(faults, lambda each: (each.kind, each.id, each.scope, each.status)):
        lines = [f"\n{kind} {id!r} in the scope {scope!r} ({status or 'status unknown'})"]
        lines += [f"  {'warning: ' * each.warning}{each.code}: {each.message} {each.remedy}".rstrip() for each in own]
        print(printable("\n".join(lines)), flush=True)
