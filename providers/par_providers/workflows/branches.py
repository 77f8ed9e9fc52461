"""Running the branches of a parallel step or a map, and reducing what they give."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from typing import Any

from par_host import ParError, now_ms
from par_host.toolkit import templates
from par_providers.workflows.outcomes import Failed, StepSuspended

MAX_ITEMS = 1_000_000
Branch = Callable[[int, Callable[[], bool]], Awaitable[Any]]
"""Runs the branch at a position, and begins no more steps once the function that it is given says so."""


def items_of(source: Any, names: templates.Names) -> list[Any]:
    """What a map goes through."""
    found = templates.opened(templates.render(source, names))
    if not isinstance(found, list):
        cause = f"A map needs a list, and {source[:80]!r} is {templates.kind_of(found)}."
        remedy = "Name a field that holds one; an agent gives one if it has an output_schema."
        raise ParError(cause, code="template_failed", remedy=remedy)
    if len(found) > MAX_ITEMS:
        cause = f"A map takes at most {MAX_ITEMS:,} items, and this one has {len(found):,}."
        raise ParError(cause, code="template_failed", remedy="Split the list.")
    return found


class Branches:
    """The result depends on the branches' positions, never on which was quicker.

    It may be run again in a later pass, and then visits only the branches that could go further.
    """

    def __init__(self, count: int, reduce: str) -> None:
        self._reduce = reduce
        self._outcomes: list[Any] = [StepSuspended()] * count
        self._needed = count
        """From this position on, no outcome matters any more."""
        self._closed = count
        """From this position on, every branch has ended or been closed."""
        self.names: dict[str, Any] = {}
        """The results of the steps with an id, in the branches of a parallel step."""

    async def run(self, branch: Branch, lanes: int, idle_approvals: Set[str], *, visit_all: bool) -> None:
        now = now_ms()
        due = [
            position
            for position, outcome in enumerate(self._outcomes)
            if isinstance(outcome, StepSuspended) and not outcome.still_holds(idle_approvals, now)
        ]
        positions = iter(due)

        async def lane() -> None:
            for position in positions:
                if position >= self._needed and not visit_all:
                    return
                try:
                    outcome = await branch(position, lambda at=position: at >= self._needed)  # type: ignore[misc]
                    if self._reduce == "first_success":
                        self._needed = min(self._needed, position + 1)
                except (Failed, StepSuspended) as other:
                    outcome = other.with_traceback(None)
                    if self._reduce == "collect" and isinstance(other, Failed):
                        self._needed = 0
                self._outcomes[position] = outcome

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(lanes, len(due))):
                    group.create_task(lane())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def close_unneeded(self, close: Callable[[int], Awaitable[Any]]) -> None:
        """Close the unfinished branches whose outcome no longer matters."""
        for position in range(self._needed, self._closed):
            if isinstance(self._outcomes[position], StepSuspended):
                with suppress(Failed, StepSuspended):
                    await close(position)
        self._closed = self._needed

    def result(self) -> Any:
        """Raises `Failed` and `StepSuspended`. With no branch, only `collect` has a result; the others give null."""
        failures = (outcome for outcome in self._outcomes if isinstance(outcome, Failed))
        # A branch whose closing was cut off fails as cancelled, and must not hide the failure that closed it.
        failure = min(failures, key=lambda each: each.error["code"] == "cancelled", default=None)
        if failure and self._reduce == "collect":
            raise failure
        relevant = self._outcomes[: self._needed]
        if waits := [outcome for outcome in relevant if isinstance(outcome, StepSuspended)]:
            raise StepSuspended.of_all(waits)
        results = [outcome for outcome in relevant if not isinstance(outcome, Failed)]
        if self._reduce == "collect":
            return results
        if not results:
            if failure:
                raise failure
            return None
        if self._reduce == "first_success":
            return results[0]
        keys = [json.dumps(result, sort_keys=True) for result in results]
        return results[keys.index(Counter(keys).most_common(1)[0][0])]  # Of those that tie, the earliest wins.
