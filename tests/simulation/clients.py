"""The world outside the hosts. It uses only the public API, and knows only what it was told."""

import asyncio
import math
from dataclasses import replace
from functools import cached_property

from par_host import ParError, Schedule, ScheduleService, Task
from simulation.application import AGENTS, PRIVATE, SECRET, SETTINGS, workflow_of

PICK = {"name": "pick", "description": "Ask the user.", "parameters": {"type": "object", "properties": {}}}
TURNS = ("invoke", "start")


class Died(Exception):
    """The host was killed before it answered."""


FAILURES = Died, ParError, TimeoutError


class Client:
    """It sees one job through."""

    def __init__(self, world, number, job):
        self.world, self.job, self.name = world, job, f"job{number}"
        self.id = f"chat{job.chat}" if job.kind in TURNS else self.name
        self.steps = job.steps
        if job.kind in ("task", "tool_task", "schedule"):  # Only a turn that a client began has client tools.
            self.steps = tuple(tuple("refund" if tool == "pick" else tool for tool in step) for step in job.steps)
        if job.kind in ("tool_task", "schedule"):
            first = self.steps[0][0]
            self.steps = (("refund" if job.kind == "schedule" else AGENTS.get(first, first),),)
        self.model_errors, self.had_model_error = [], False
        self.began_at = self.asked_at = self.ended_at = math.inf
        self.tries, self.is_acknowledged = 0, False
        self.failures = []
        """The host and the error of each try that failed."""

    @cached_property
    def workflow(self):
        return workflow_of(self.name, self.steps)

    @cached_property
    def _after(self):
        """A task waits for those of its scope that were accepted before it, unless it has the second chat's number."""
        tasks = [it for it in self.world.clients if it.job.kind in ("task", "tool_task") and it.is_acknowledged]
        earlier = [it.name for it in tasks if it.job.scope == self.job.scope and not self.job.chat]
        return {"depends_on": earlier, "dependency_mode": "all_complete"} if earlier else {}

    def take_model_error(self):
        self.had_model_error |= bool(self.model_errors)
        return self.model_errors.pop() if self.model_errors else None

    async def run(self):
        world, job = self.world, self.job
        await asyncio.sleep(job.delay)
        node = await world.node_at(job.host)
        world.armed += [[fault.after, self, fault] for fault in job.faults]
        world.tally[job.kind] += 1
        self.began_at = world.clock.now
        while True:
            self.tries, self.asked_at = self.tries + 1, world.clock.now
            try:
                world.note(node, "is asked for", self.name, job.kind, self.id)
                await world.ask(node, self._request)
                self.is_acknowledged = True
                break
            except FAILURES as error:
                world.note(node, self.name, "failed:", getattr(error, "code", repr(error)))
                self.failures.append((node, error))
            if job.retries and self.tries < 3:
                await asyncio.sleep(0.1 * self.tries**2)
                node = await world.node_at(job.host + self.tries)
            if not job.retries or self.tries == 3 or world.history.requests_to(self, "cancel", "delete", "erase"):
                world.promises.failed(self)
                break
        if job.kind == "schedule":
            await asyncio.sleep(3)
            await self._unschedule()
        self.ended_at = world.clock.now

    async def _request(self, host):
        kind, scope, name = self.job.kind, self.job.scope, self.name
        if kind in TURNS:
            keys = {"session_id": self.id, "request_id": name, "scope": scope, "deps": f"{SECRET} of {scope}"}
            keys |= {"settings": SETTINGS, "client_tools": [PICK] if "pick" in sum(self.steps, ()) else None}
            outcome = await getattr(host.agents, kind)("desk", f"{name} {PRIVATE}", **keys)
        elif kind == "workflow":
            begin = host.workflows.run if self.job.chat else host.workflows.start
            outcome = await begin(name, run_id=name, scope=scope)
        elif kind == "schedule":
            outcome = await host.get(ScheduleService).set(
                name, Schedule(cron="*/2 * * * * *", workflow=name), scope=scope
            )
        else:
            work = {"agent": "desk", "prompt": name}
            work = work if kind == "task" else {"tool": self.steps[0][0], "args": {"key": f"{name}.0.0."}}
            outcome = await host.tasks.submit(Task(**work, **self._after), id=name, scope=scope)
        self.world.promises.returned(self, outcome)

    async def _unschedule(self):
        async def remove(host):
            try:
                await host.get(ScheduleService).remove(self.name, scope=self.job.scope)
            except ParError as error:
                if error.code != "schedule_not_found":
                    raise

        await insist(self.world, self.job.host, remove)

    async def disturb(self, fault):
        """Cancel, delete or erase this job, from any host. A client that retries repeats an erase that has failed."""
        while not await self._disturb(fault) and fault.kind == "erase" and self.job.retries:
            fault = replace(fault, seconds=0)
            await asyncio.sleep(1)

    async def _disturb(self, fault):
        world, scope, kind = self.world, self.job.scope, self.job.kind
        if kind == "schedule" and fault.kind != "erase":
            return True
        node = await world.node_at(world.random.randrange(3))
        request = world.history.requested(fault.kind, scope, None if fault.kind == "erase" else self.id)

        async def call(host):
            if fault.kind == "erase":
                outcome = await host.erase(scope)
            elif fault.kind == "cancel_child":
                own = world.disk.has(f'"{self.name}', scope)
                headers = [world.disk.sessions[id].header for id in own]
                child = next((it for it in reversed(headers) if it.kind == "conversation" and it.depth), None)
                outcome = child and await host.agents.cancel(child.name, scope=scope)
            elif fault.kind == "delete":
                outcome = await host.sessions.delete(self.id, scope=scope)
            else:
                service = host.agents if kind in TURNS else host.workflows if kind == "workflow" else host.tasks
                outcome = await service.cancel(self.id, scope=scope)
            world.note(node, fault.kind, self.id, "gave", outcome)
            world.promises.granted(request, outcome)

        try:
            await world.ask(node, call, fault.seconds or None)
        except FAILURES as error:
            world.note(node, fault.kind, self.id, "failed:", repr(error))
        request.ended_at = world.clock.now
        return request.is_granted


class Attendant:
    """It stands for the people who decide approvals, answer client calls and resolve steps. Each acts once."""

    def __init__(self, world):
        self._world, self._noticed = world, set()

    def notice(self, header):
        is_a_clients = header.kind == "conversation" and not header.depth
        if (is_a_clients or header.kind in ("approval", "workflow")) and header.id not in self._noticed:
            self._noticed.add(header.id)
            self._world.errand(self._attend(header))

    async def _attend(self, header):
        world, id, scope = self._world, header.name, header.scope
        await asyncio.sleep(0.001)
        self._noticed.discard(header.id)
        if header.kind == "approval":
            records = "".join(world.disk.records.get(header.id, ()))
            if "job" not in records:
                return
            client = world.client_of(records[records.index('"job') + 1 :].split("/")[0].split('"')[0])
            await asyncio.sleep(client.job.decides_after)
            act = lambda host: self._decide(host, client, id)  # noqa: E731
        else:
            await asyncio.sleep(0.05)
            act = lambda host: (self._resolve if header.kind == "workflow" else self._answer)(host, id, scope)  # noqa: E731
        await insist(world, world.random.randrange(3), act)

    async def _decide(self, host, client, id):
        approval = await host.approvals.decide(
            id, approve=client.job.approves, by="lead", scope=client.job.scope, resume=True
        )
        self._world.tally["approvals"] += 1
        self._world.promises.decided(client, approval)

    async def _resolve(self, host, id, scope):
        for step in (await host.workflows.status(id, scope=scope)).unresolved:
            await host.workflows.resolve(id, step, "skip", scope=scope)
            self._world.tally["resolved steps"] += 1

    async def _answer(self, host, id, scope):
        tip = await host.sessions.tip(id, scope=scope)
        events = await host.sessions.read(id, scope=scope) if tip.status == "waiting" else ()
        if calls := next((e.data.get("client_calls") for e in reversed(events) if e.type == "turn/wait"), None):
            answered = {event.data["call_id"] for event in events if event.type == "tool/result"}
            if results := {call["id"]: "picked" for call in calls if call["id"] not in answered}:
                await host.agents.start_resume(id, tool_results=results, scope=scope)
                self._world.tally["client calls"] += 1


async def insist(world, place, call):
    """Repeat a call, on one host after another, for as long as its error says that this may help."""
    while True:
        node = await world.sound_node(place := place + 1)
        try:
            return await world.ask(node, call)
        except FAILURES as error:
            world.note(node, "an errand failed:", repr(error))
            if isinstance(error, ParError) and not (error.retryable or error.code == "lease_lost" or node.is_stopping):
                return None
        await asyncio.sleep(0.3)
