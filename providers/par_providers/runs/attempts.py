"""The count of a run's recoveries, and of the time that it is put off, so that every run comes to an end."""

from dataclasses import dataclass

from par_host import LogicalSession, ParError, now_ms

MAX_IN_A_ROW, MAX_IN_ALL = 5, 25
SUSPECT_FROM = 3
"""From this attempt on, a worker takes one such run at a time, which spares those that only shared its process."""
_DAY, _MAX_DAYS = 86_400_000, 30
MAX_STALLED = _MAX_DAYS * _DAY
"""Far longer than a deploy or a rollback, during which a run must not be lost."""
_PAGE = 256


@dataclass
class Attempts:
    in_a_row: int = 0
    in_all: int = 0
    latest: int = 0
    """The time of the latest one."""
    was_released: bool = False
    """Whether its host let go of it in good order, so that taking it up is no recovery."""

    @classmethod
    async def read(cls, session: LogicalSession) -> "Attempts":
        attempts, is_reset, first = cls(), False, session.turn.start if session.turn else 0
        for stop in range(session.seq, first, -_PAGE):
            for event in reversed(await session.snapshot_events(max(stop - _PAGE, first), stop)):
                attempts.was_released |= event.type == "worker/released" and event.seq == session.seq - 1
                is_reset |= event.type == "worker/progressed"
                if event.type in ("worker/attempt", "worker/postponed") and "in_all" in event.data:
                    attempts.in_a_row = 0 if is_reset else event.data["in_a_row"]
                    attempts.in_all, attempts.latest = event.data["in_all"], event.time
                    return attempts
        return attempts

    @property
    def counts(self) -> dict[str, int]:
        return {"in_a_row": self.in_a_row, "in_all": self.in_all}

    @property
    def pause(self) -> float:
        """Seconds until the next attempt: 1, 2, 4 and then 8 after the last."""
        return (self.latest - now_ms()) / 1000 + 2.0 ** (self.in_a_row - 1) if self.in_a_row else 0

    @property
    def failure(self) -> ParError | None:
        if self.in_a_row < MAX_IN_A_ROW and self.in_all < MAX_IN_ALL:
            return None
        return ParError(
            f"The run was cut off again after each of {self.in_all} recoveries, so it is given up.",
            category="internal",
            code="run_crashed",
            remedy="Look for a tool that kills its process, or a store that cannot be written.",
        )

    def record(self, session: LogicalSession) -> None:
        more = not self.was_released
        session.append("worker/attempt", {name: count + more for name, count in self.counts.items()})


async def stalled_for(session: LogicalSession, seq: int) -> int:
    """For how many milliseconds the run had been put off, with nothing between, when its log had this length."""
    last = await session.event_at(seq - 1)
    if last is None or last.type != "worker/postponed" or "stalled" not in last.data:
        return 0
    # A long time without any worker says little about what the workers lack.
    return int(last.data["stalled"]) + min(max(now_ms() - last.time, 0), _DAY)


def stalled(cause: ParError) -> ParError:
    return ParError(
        f"No worker could continue the run for {_MAX_DAYS} days: {cause.message}",
        category="internal",
        code="run_stalled",
        remedy="Mend that. Then resume a turn, or start other work anew.",
    )
