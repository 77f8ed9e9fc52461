"""The process that crashes.py kills: turns, workflow runs and tasks at once, each step told to a witness.

The witness is a pipe, written without a buffer, so what it heard is what had happened when the process died.
"""

import asyncio
import json
import os
import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from campaign.jobs import WORKFLOWS, Job, JobLedger
from campaign.turns import TurnLedger
from par_host import Host, Message, ModelRequest, ModelResponse, ParError, Task, ToolCall, ToolContext
from par_host.testing.sessions.logs import is_valid_request

Ledger = TurnLedger | JobLedger

TURN_RECOVERIES = ("resume", "repeat", "new message", "open, then resume", "open, then repeat")
AGENTS = {
    "parallel": {"model": "strict/m", "tools": ["*"]},
    "in_turn": {"model": "strict/m", "tools": ["*"], "parallel_tools": False},
}
PATIENCE = 0.04
"""Seconds for which a job that was cut off more than once is left to the runtime, which may be backing off from it."""


@dataclass
class Life:
    scope: str
    ledgers: Mapping[str, Ledger]
    name: str
    seed: float
    is_worker: bool
    more: int | None
    """How many requests each client sends once it has taken up what was cut off. With None it never stops."""


def clients(scope: str) -> dict[str, Ledger]:
    ledgers = (
        TurnLedger(f"{scope}-turn"),
        JobLedger("workflow", f"{scope}-workflow"),
        JobLedger("task", f"{scope}-task"),
    )
    return {ledger.name: ledger for ledger in ledgers}


def compose(storage: Mapping[str, Any], *, worker: bool) -> dict[str, Any]:
    def step(id: str) -> dict[str, Any]:
        return {"id": id, "tool": id.rstrip("0123456789"), "args": {"key": "{{job}}/" + id}}

    workflows = {
        name: {"steps": [{"parallel": [*map(step, ids)]} if ids[1:] else step(ids[0]) for ids in stages]}
        for name, stages in WORKFLOWS.items()
    }
    services = {"session_storage": storage, "tasks": {"poll_interval": 0.015 if worker else 0.1}}
    return {"worker": worker, "services": services, "agents": AGENTS, "workflows": workflows}


class Model:
    """A request's text is its id, and decides all that the model does with it."""

    worker: "Worker"

    async def complete(self, request: ModelRequest) -> ModelResponse:
        if not is_valid_request(request.messages):
            self.worker.tell("unpaired", request.run.session_id)
            raise ParError("A tool call has no result.", remedy="Answer each call.")
        self.worker.tell("asked", request.run.session_id)
        await self.worker.pause()
        asked = max(at for at, message in enumerate(request.messages) if message.role == "user")
        text = request.messages[asked].text
        step = sum(message.role == "assistant" for message in request.messages[asked:])
        if step >= random.Random(text).choice((0, 1, 1, 2)):
            return ModelResponse(Message("assistant", (f"{text} answered {os.urandom(4).hex()}",)))
        plan = random.Random(f"{text}/{step}")
        calls = [
            ToolCall(plan.choice(("pay", "pay", "look")), json.dumps({"key": f"{text}/{step}/{n}"}), "", "call_0")
            for n in range(plan.randint(1, 3))
        ]
        return ModelResponse(Message("assistant", tool_calls=tuple(calls)), "tool_calls")


class Worker:
    """One life of a host, with its tools and a client for each ledger."""

    def __init__(self, host: Host, life: Life, witness: int) -> None:
        self._host, self._scope, self._ledgers, self._more = host, life.scope, life.ledgers, life.more
        self._witness, self._name, self._random = witness, life.name, random.Random(life.seed)

    def tell(self, what: str, client: str | None, **facts: Any) -> None:
        mark = {"what": what, "client": client, **facts}
        os.write(self._witness, f"{json.dumps(mark)}\n".encode())
        if client:  # This process's copy of the ledger stays current, so that it resolves steps truthfully.
            self._ledgers[client].hear(mark)

    def tell_failure(self) -> None:
        self.tell("failed", None, why=traceback.format_exc(limit=-3)[-1500:])

    async def pause(self) -> None:
        await asyncio.sleep(self._random.choice((0, 0.001, 0.002)))

    async def run(self) -> None:
        async with self._host as host:
            host.tools.register(self._tool("pay"), name="pay")
            host.tools.register(self._tool("look"), name="look", idempotent=True)
            try:
                await asyncio.gather(*(self._serve(ledger) for ledger in self._ledgers.values()))
            except Exception:  # It is told at once, since the kill may come while the host drains.
                self.tell_failure()
                raise

    def _tool(self, name: str) -> Callable[..., Any]:
        async def tool(key: str, context: ToolContext[None]) -> str:
            await self.pause()
            receipt = os.urandom(4).hex()
            self.tell("effect", key.split(".")[0], tool=name, key=key, call_id=context.call_id, receipt=receipt)
            await self.pause()
            return receipt * self._random.choice((1, 1, 1, 1000))  # Some writes span pages.

        return tool

    async def _serve(self, ledger: Ledger) -> None:
        if isinstance(ledger, TurnLedger):
            if ledger.latest:
                await self._recover_turn(ledger.name, ledger.latest)
        elif job := ledger.open:
            await self._recover_job(job)
        for number in count() if self._more is None else range(self._more):
            request = f"{ledger.name}.{self._name}.{number}"
            if isinstance(ledger, TurnLedger):
                await self._send(ledger.name, request)
            else:
                self.tell("sent", ledger.name, request=request)
                await self._finish(ledger.jobs[request], self._random.choice(self._ways(ledger.kind)))
            await self.pause()

    @contextmanager
    def _recovering(self, client: str, how: str) -> Iterator[None]:
        self.tell("recovering", client, how=how)
        yield
        self.tell("recovered", client)

    async def _recover_turn(self, session: str, latest: str) -> None:
        host, scope = self._host, self._scope
        with self._recovering(session, how := self._random.choice(TURN_RECOVERIES)):
            with _ignoring("session_not_found", "nothing_to_resume"):  # It died before the input was stored.
                if how.startswith("open"):
                    await host.sessions.close(await host.sessions.open(session, scope=scope))
                if how.endswith("resume"):
                    self.tell("acknowledged", session, text=(await host.agents.resume(session, scope=scope)).text)
            if how.endswith("repeat"):
                await self._send(session, latest)

    async def _send(self, session: str, request: str) -> None:
        self.tell("sent", session, request=request)
        agent = random.Random(f"agent of {request}").choice(("parallel", "parallel", "in_turn"))
        result = await self._host.agents.invoke(
            agent, request, session_id=session, request_id=request, scope=self._scope
        )
        self.tell("acknowledged", session, text=result.text)

    def _ways(self, kind: str) -> Sequence[str]:
        """To send a job, for the first time or again."""
        if kind == "workflow":
            return "run", "start"
        return ("submit", "submit for a worker") if self._host.worker else ("submit",)

    async def _recover_job(self, job: Job) -> None:
        ways = [*self._ways(job.kind)]
        if job.is_stored and self._host.worker:
            ways += ["worker"] * 4
        elif job.is_stored and job.kind == "workflow":
            ways += ["resume", "resolve, then resume"]
        with self._recovering(job.client, how := self._random.choice(ways)):
            finishing = asyncio.create_task(self._finish(job, how))
            # The first recovery has no back-off, so there the runtime gets no help.
            if job.kills > 1 and job.is_stored and (job.kind == "task" or how == "worker"):
                await asyncio.wait([finishing], timeout=PATIENCE)
                if not finishing.done() and not self._host.sessions.get(job.id, scope=self._scope):
                    self.tell("hurried", job.client)
                    await self._host.runs.resume(job.id, scope=self._scope)
            await finishing

    async def _finish(self, job: Job, how: str) -> None:
        output = await (self._finish_task(job, how) if job.kind == "task" else self._finish_run(job, how))
        self.tell("acknowledged", job.client, request=job.id, output=job.brief(output))

    async def _finish_run(self, job: Job, how: str) -> Any:
        workflows, scope = self._host.workflows, self._scope

        async def go_on() -> Any:
            if how != "worker":
                return await workflows.resume(job.id, scope=scope)
            async for _ in self._host.runs.follow(job.id, scope=scope):
                pass
            return await workflows.status(job.id, scope=scope)

        if how == "start":
            await workflows.start(job.shape, {"job": job.id}, run_id=job.id, scope=scope)
            self.tell("accepted", job.client, request=job.id)
        elif how == "resolve, then resume":
            steps = await workflows.steps(job.id, scope=scope)
            await self._resolve(job, job.id, [it.path for it in steps if it.name == "pay" and it.status == "running"])
        run = await (workflows.run(job.shape, {"job": job.id}, run_id=job.id, scope=scope) if how == "run" else go_on())
        while run.status in ("waiting", "running"):
            await self._resolve(job, job.id, run.unresolved)
            run = await go_on()
        if run.status != "completed":
            raise RuntimeError(f"The run {job.id} is {run.status}: {run.error}")
        return run.output

    async def _finish_task(self, job: Job, how: str) -> Any:
        tasks, scope = self._host.tasks, self._scope
        if how != "worker":
            if job.shape in WORKFLOWS:
                task = Task(workflow=job.shape, inputs={"job": job.id})
            else:
                task = Task(tool=job.shape, args={"key": f"{job.id}/tool"})
            for _ in range(self._random.choice((1, 1, 1, 2))):
                await tasks.submit(task, id=job.id, scope=scope, run_here=how == "submit")
                self.tell("accepted", job.client, request=job.id)
        if (record := await tasks.wait(job.id, until=["suspended"], scope=scope)).status == "suspended":
            await self._resolve(job, record.run_id, record.unresolved)
            record = await tasks.wait(job.id, scope=scope)
        if record.status != "completed":
            raise RuntimeError(f"The task {job.id} is {record.status}: {record.error}")
        return record.output

    async def _resolve(self, job: Job, run_id: str, paths: Sequence[str]) -> None:
        for path in paths:
            step = path.rpartition(".")[2]
            action = "skip" if job.receipts(step) else "retry"
            self.tell("resolving", job.client, request=job.id, step=step, action=action)
            with _ignoring("nothing_to_resolve"):  # An earlier life resolved it, or its tool was never called.
                await self._host.workflows.resolve(run_id, path, action, scope=self._scope)
                self.tell("resolved", job.client, action=action)


@contextmanager
def _ignoring(*codes: str) -> Iterator[None]:
    try:
        yield
    except ParError as error:
        if error.code not in codes:
            raise
