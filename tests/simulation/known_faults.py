"""Faults that the runtime once had, to be put back. The simulator must find each with no hint."""

from par_host import ToolResult
from par_providers.react import subagents
from par_providers.runs import holder, service
from par_providers.sessions.removal import Removal
from par_providers.tools.guard import GuardedCall


def failed_invoke():
    """A failure that cannot be stored is forgotten, so a worker runs the turn after all."""

    async def nothing(self, run):
        pass

    holder.Holder._secure = nothing


def second_refund():
    """A sub-agent's failure reaches its parent's model with no word of what it had done."""
    subagents._failure = lambda call, error: ToolResult(str(error), True, error.code)


def broken_erase():
    """An erase cancels nothing, and deletes whichever sessions it can."""

    async def nothing(*_):
        pass

    async def erase(self, scope):
        for error in (await self._delete_each(sorted(await self._ids(scope)), scope)).values():
            raise error

    service.end_runs, Removal.erase = nothing, erase


def stale_cancel():
    """A stored request to cancel outlives its turn, and ends the next one under that id."""

    async def always(session, cancel):
        return holder.is_unfinished(session)

    holder._is_still_meant = always


def lost_approval():
    """A drain answers the calls that have not begun, and so uses up their approvals."""
    make = GuardedCall.make

    async def make_and_repair(self, arguments):
        try:
            return await make(self, arguments)
        except BaseException:
            if self._by_model and (active := self._active_run()) and active.suspended:
                self._session.repair()
            raise

    GuardedCall.make = make_and_repair


FAULTS = {
    "failed_invoke": (failed_invoke, r"3: job. had failed with .* ran"),
    "second_refund": (second_refund, "had its effect twice"),
    "broken_erase": (broken_erase, "had its effect twice"),
    "stale_cancel": (stale_cancel, r"no cause to end so: .*cancelled"),
    "lost_approval": (lost_approval, "approved, and then dropped"),
}
"""By name: what puts it back, and the violation that counts as finding it."""
