"""Rounds of kills on one store, with the checks that follow each kill."""

import asyncio
import json
import random
import shutil
import signal
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from campaign.jobs import JobLedger
from campaign.lives import Lives, lives
from campaign.turns import TurnLedger
from campaign.worker import Life, clients
from par_host import Host, ParError, SessionEvent

KILLS_PER_ROUND = 20
"""Then a process that is left alive finishes the work. The runtime gives a run up only after 25 recoveries."""
MOST_STEPS, MOST_SECONDS = 24, 0.005
"""A kill comes after a random number of the worker's steps, and then a random delay. So it suits any machine's pace."""
_NOT_IN_FLIGHT = ("idle", "sent, not stored", "ended, not acknowledged")


@dataclass
class Findings:
    figures: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    faults: set[tuple[str, str]] = field(default_factory=set)


class Round:
    """A client of each kind, in a scope of their own."""

    def __init__(self, scope: str, findings: Findings) -> None:
        self.scope, self._figures = scope, findings.figures
        self.ledgers = clients(scope)
        self.faults: set[tuple[str, str]] = set()
        self.marks: list[Mapping[str, Any]] = []
        self.logs: dict[str, list[SessionEvent]] = {}
        self._recovering: set[str] = set()

    def hear(self, mark: Mapping[str, Any]) -> None:
        self.marks.append(mark)
        if mark["what"] == "failed":
            self.faults.add(("worker failed", mark["why"]))
        if not (ledger := self.ledgers.get(mark.get("client") or "")):
            return
        ledger.hear(mark)
        figures = self._figures[f"{ledger.kind}s"]
        match mark["what"]:
            case "recovering":
                self._recovering.add(ledger.name)
                figures[f"recoveries by: {mark['how']}"] += 1
            case "recovered":
                self._recovering.discard(ledger.name)
            case "hurried":
                figures["recoveries helped by runs.resume"] += 1
            case "resolved":
                figures[f"steps resolved: {mark['action']}"] += 1

    async def check(self, reader: Host, *, killed: bool) -> None:
        """It takes no lease and repairs nothing: that is left to the next worker."""
        async with reader as host:
            await self._check_logs(host, is_last=not killed)
            in_flight = set()
            for ledger in self.ledgers.values():
                if isinstance(ledger, TurnLedger):
                    log = self.logs.get(ledger.name, ())
                    faults, phase = [*ledger.faults(log)], ledger.phase(log)
                else:
                    faults, phase = await self._check_jobs(host, ledger)
                if killed:
                    self._figures[f"where kills left {ledger.kind}s"][phase] += 1
                    self._figures[f"{ledger.kind}s"]["recoveries cut off"] += ledger.name in self._recovering
                    if phase not in _NOT_IN_FLIGHT:
                        in_flight.add(ledger.kind)
                elif phase != "idle":
                    faults.append(("never ended", f"{ledger.name}: {phase}"))
                self.faults.update((f"{ledger.kind}: {kind}", what) for kind, what in faults)
        self._recovering.clear()
        if killed:
            self._figures["kills with a stored, unfinished run of the kind"].update(in_flight or ["none"])

    async def _check_logs(self, host: Host, *, is_last: bool) -> None:
        """What each has gained is read after every kill. At the end, each must verify and be the sum of those reads."""
        sessions, scope = host.sessions, self.scope
        tips = {tip.header.id: tip async for tip in sessions.tips(scope=scope)}
        for id in [id for id, seen in self.logs.items() if id not in tips or tips[id].seq < len(seen)]:
            self.faults.add(("stored events lost", id))
            del self.logs[id]

        async def check(id: str) -> None:
            seen = self.logs.get(id, [])
            try:
                if not is_last:
                    self.logs[id] = [*seen, *await sessions.read(id, len(seen), scope=scope)]
                elif damage := await sessions.verify(id, scope=scope):
                    self.faults.add(("damaged log", f"{id}: {damage[0].cause}"))
                else:
                    self.logs[id] = [*await sessions.read(id, scope=scope)]
                    if self.logs[id][: len(seen)] != seen:
                        self.faults.add(("log rewritten", f"{id}: its first {len(seen)} events have changed"))
            except ParError as error:
                self.faults.add(("damaged log", f"{id}: {error}"))

        await asyncio.gather(*(check(id) for id in tips if is_last or tips[id].seq > len(self.logs.get(id, ()))))
        if is_last:
            self.faults.update(("session left running", id) for id, tip in tips.items() if tip.status == "running")

    async def _check_jobs(self, host: Host, ledger: JobLedger) -> tuple[list[tuple[str, str]], str]:
        faults, phase = [], "idle"
        for job in ledger.unchecked:
            faults += job.faults(stored := await job.read(host, self.scope))
            if job is ledger.open:
                job.kills += 1
                phase = job.phase(stored)
        ledger.unchecked = {ledger.open} if ledger.open else set()
        return faults, phase

    def sum_up(self) -> None:
        for ledger in self.ledgers.values():
            figures, effects = self._figures[f"{ledger.kind}s"], ledger.effects
            figures["tool effects"] += len(effects)
            figures["idempotent calls run again"] += len(effects) - len({effect["key"] for effect in effects})
            if isinstance(ledger, TurnLedger):
                figures["acknowledged"] += len(ledger.answers)
                results = (event.data for event in self.logs.get(ledger.name, ()) if event.type == "tool/result")
                figures.update(f"{result['code']} results" for result in results if result.get("code"))
            else:
                figures["acknowledged"] += sum(job.is_acknowledged for job in ledger.jobs.values())


class Campaign:
    """It works in the current folder, and empties that before each round."""

    def __init__(self, storage: Mapping[str, Any], seed: str, evidence: Path | None) -> None:
        self._seed, self._random, self._evidence = seed, random.Random(seed), evidence
        self._storage, self._findings = storage, Findings()
        self._reader = Host.from_dict({"services": {"session_storage": storage}})

    def run(self, kills: int) -> Findings:
        with lives(self._storage) as workers:
            for first in range(0, kills, KILLS_PER_ROUND):
                self._play(workers, f"r{self._seed}-{first}", min(KILLS_PER_ROUND, kills - first))
        return self._findings

    def _play(self, workers: Lives, scope: str, kills: int) -> None:
        for left in Path().iterdir():  # A new process lists a JSONL store file by file, so the store is kept small.
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        round = Round(scope, self._findings)
        for life in range(kills):
            self._live(workers, round, str(life), killed=True)
        self._live(workers, round, "last", killed=False)
        round.sum_up()
        self._findings.faults |= round.faults
        if round.faults and self._evidence:
            logs = {id: [*map(asdict, log)] for id, log in round.logs.items()}
            facts = {"faults": sorted(round.faults), "witness": round.marks, "logs": logs}
            self._evidence.mkdir(parents=True, exist_ok=True)
            (self._evidence / f"{scope}.json").write_text(json.dumps(facts, indent=1))

    def _live(self, workers: Lives, round: Round, name: str, *, killed: bool) -> None:
        chance = self._random
        life = Life(round.scope, round.ledgers, name, chance.random(), chance.random() < 0.5, None if killed else 1)
        moment = (chance.randrange(MOST_STEPS), chance.uniform(0, MOST_SECONDS)) if killed else None
        marks, status = workers.live(life, moment)
        self._findings.figures["totals"]["kills"] += status == -signal.SIGKILL
        if status not in (0, -signal.SIGKILL):
            round.faults.add(("worker hung" if status == -signal.SIGALRM else "worker failed", f"status {status}"))
        for mark in {"what": "life", "name": name, "is_worker": life.is_worker}, *marks:
            round.hear(mark)
        asyncio.run(round.check(self._reader, killed=killed))
