"""One run of a scenario: the hosts, their lives, and the faults that strike them."""

import asyncio
import contextvars
import json
import logging
import random
from collections import Counter

from par_host import ParError
from par_host.toolkit import ScopedStorage
from simulation.application import make_host
from simulation.clients import Attendant, Client, Died
from simulation.clock import Process, simulated
from simulation.history import History
from simulation.promises import Promises, Violation
from simulation.scenario import SCOPES
from simulation.store import Connection, Disk

LIMIT = 600
"""Virtual seconds in which all must have ended."""


class Node:
    """One life of a host."""

    def __init__(self, world, place, is_worker):
        self.place, self.is_worker = place, is_worker
        self.process = Process(world.clock, f"host{place}/{len(world.lives)}")
        self.process.node = self
        self.store, self.host = Connection(world, self), None
        self.is_up = self.is_stopping = False
        self.answers = []


class World:
    def __init__(self, scenario, clock, trace):
        self.scenario, self.clock, self.trace = scenario, clock, trace
        self.random, self.disk = random.Random(scenario.chance), Disk()
        self.slow_reads = (0, 0.1, 0.7)[scenario.chance % 3]
        self.outside = Process(clock, "client")
        self.clients = [Client(self, number, job) for number, job in enumerate(scenario.jobs)]
        self.tools = {tool for client in self.clients for step in client.steps for tool in step}
        self.has_schedules = any(job.kind == "schedule" for job in scenario.jobs)
        self.history = History(clock, self.clients)
        self.promises, self.attendant = Promises(self), Attendant(self)
        self.nodes, self.lives, self.errands, self.armed = {}, [], [], []
        self.tally = Counter()
        self._context = contextvars.copy_context()
        """What a fault sets off must not inherit the context of the run that it strikes."""

    def note(self, node, *words):
        if self.trace is not None:
            self.trace.append(
                f"{self.clock.now:8.3f} {node.process.name if node else 'client':8} " + " ".join(map(str, words))
            )

    def stored(self, node, stored, records):
        if self.trace is not None:
            events = [json.JSONDecoder().raw_decode(record, record.index("{"))[0] for record in records]
            told = [f"{event['type']} {_gist(event['data'])}".strip() for event in events]
            state = f"{stored.status}{'' if stored.wake_at is None else ', due'}"
            self.note(node, f"{stored.header.scope}/{stored.header.name[:12]}:", "; ".join(told), f"({state})")
        self.promises.stored(stored, records)
        if stored.status == "waiting":
            self.attendant.notice(stored.header)

    def client_of(self, key):
        return self.clients[int(key.split(".")[0].removeprefix("job"))]

    def errand(self, work):
        """Something that the outside world does. The run is not over until all have ended."""
        self.errands.append(self.outside.create_task(work, context=self._context.copy()))

    async def main(self):
        self.boot(0)
        for client in self.clients:
            self.errand(client.run())
        while True:
            await asyncio.sleep(0.25)
            for task in self.errands:
                if task.done():
                    task.result()
            self.errands = [task for task in self.errands if not task.done()]
            if not (self.errands or self.disk.leases or self.promises.unfinished()):
                break
        self.armed.clear()
        self.slow_reads = 0
        node = await self.sound_node(0)
        node.store.broken.clear()
        await self.ask(node, self.promises.audit)

    def boot(self, place):
        node = self.nodes[place] = Node(self, place, (True, *self.scenario.workers)[place])
        self.lives.append(node)

        async def start():
            node.host = make_host(self, node)
            await node.host.start()
            node.is_up = True

        node.process.create_task(start(), context=self._context.copy()).add_done_callback(lambda task: task.result())

    async def node_at(self, place):
        """Starting a host is the dearest part of a run, so one is started only when it is needed."""
        place %= 1 + len(self.scenario.workers)
        while True:
            if place not in self.nodes:
                self.boot(place)
            elif self.nodes[place].is_up:
                return self.nodes[place]
            await asyncio.sleep(
                0.002 if self.nodes[place].process.is_alive and not self.nodes[place].is_stopping else 0.1
            )

    async def sound_node(self, place):
        """A host that has lost a lease goes by its memory of that session, until its next write fails."""
        while self.history.is_unaware(node := await self.node_at(place)):
            await asyncio.sleep(0.5)
            place += 1
        return node

    async def ask(self, node, call, patience=None):
        """What `call(host)` gives in that process. Raises `Died`, `TimeoutError` and `ParError`."""
        answer = self.outside.create_future()

        async def serve():
            try:
                async with asyncio.timeout(patience):
                    outcome = await call(node.host)
            except (ParError, TimeoutError, Violation) as error:
                outcome = error
            except BaseException as error:
                outcome = Violation(f"The API raised {error!r}, which is no ParError.")
                outcome.__cause__ = error
            if not answer.done():
                answer.set_result(outcome)

        node.answers.append(answer)
        node.process.create_task(serve())
        if isinstance(outcome := await answer, Exception):
            raise outcome
        return outcome

    async def point(self, node, scope):
        """A moment at which a fault may strike this host."""
        for armed in self.armed:
            left, client, fault = armed
            if client.job.scope == scope:
                armed[0] -= 1
                if left == 0:
                    self.tally[fault.kind] += 1
                    self.note(node, "FAULT", fault, "of", client.name)
                    self.strike(node, client, fault)
        if not node.process.is_alive:
            await node.process.create_future()

    def strike(self, node, client, fault):
        if fault.kind == "kill":
            self.kill(node, fault.seconds)
        elif fault.kind == "kill_later":
            self.errand(self.kill_later(node, fault.seconds))
        elif fault.kind == "drain":
            self.errand(self.drain(node, fault.seconds))
        elif fault.kind == "lapse":
            held = [id for id, line in self.disk.leases.items() if line[0].owner is node.store]
            self.history.lapsed(node, [scope for scope in SCOPES if any(_is_in(id, scope) for id in held)])
            self.disk.revoke(node.store, waiting_too=False)
        elif fault.kind == "model_error":
            client.model_errors.append(fault.seconds + 0.1)
        elif fault.kind in ("cancel", "cancel_child", "delete", "erase"):
            self.errand(client.disturb(fault))
        else:
            node.store.broken[fault.kind] = self.clock.now + fault.seconds, False

    def kill(self, node, downtime, *, is_clean=False):
        if node.process.is_alive:
            self.note(node, "ends")
            node.process.is_alive = node.is_up = False
            self.history.cut_off()
            self.history.kills += not is_clean
            self.disk.revoke(node.store, waiting_too=True)
            for answer in node.answers:
                if not answer.done():
                    answer.set_result(Died())
            self.outside.call_later(downtime, self._replace, node.place)

    def _replace(self, place):
        del self.nodes[place]
        if 0 not in self.nodes and not any(node.is_worker and node.is_up for node in self.nodes.values()):
            self.boot(0)

    async def die(self, node):
        self.kill(node, 0.1)
        await node.process.create_future()

    async def kill_later(self, node, seconds):
        await asyncio.sleep(seconds + self.random.random() / 200)
        self.kill(node, 0.1)

    async def drain(self, node, seconds):
        await asyncio.sleep(seconds / 3)
        if node.is_up:
            node.is_up, node.is_stopping = False, True
            self.history.cut_off()
            self.note(node, "drains")
            try:
                await self.ask(node, lambda host: host.close())
            except (Died, ParError) as error:
                self.note(node, "stopped with", repr(error))
            await asyncio.sleep(0.01)
            self.kill(node, 0.1, is_clean=True)


def _is_in(key, scope):
    return key.endswith(ScopedStorage.key("any", scope)[-16:])


def _gist(data):
    shown = ("request_id", "path", "name", "status", "to", "code", "content", "error", "approve", "before")
    return " ".join(str(data[key])[:90] for key in shown if data.get(key))


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.note(None, "LOG", record.getMessage()[:300])
        if record.exc_info and record.name == "par_host.errors":
            self._world.promises.broken(f"The runtime raised {record.exc_info[1]!r}.", record.exc_info[1])


def simulate(scenario, trace=None):
    """Raises `Violation`. Gives a tally of what happened, and adds a line to `trace` for each event."""
    logger = logging.getLogger("par_host")
    with simulated(scenario.chance) as clock:
        world = World(scenario, clock, trace)
        logger.addHandler(log := _Log(world))
        try:
            has_ended = clock.run(main := world.outside.create_task(world.main()), LIMIT)
        finally:
            logger.removeHandler(log)
        errors = [error for node in world.lives for error in node.process.errors] + world.outside.errors
        failure = next(iter(world.promises.violations), None) or (main.exception() if has_ended else None)
        if not failure and (errors or not has_ended):
            stuck = f"10: Work never ended: {world.promises.unfinished() or world.errands or [*world.disk.leases]}"
            failure = Violation(errors[0] if errors else stuck)
        tally = world.tally + Counter(writes=world.disk.writes, hosts=len(world.lives), seconds=round(clock.now))
    if failure:
        raise failure
    return tally
