"""The runtime's promises, held against what the simulated world has seen. Each message begins with its number in
docs/sessions.md."""

import json
import math
from collections import Counter
from dataclasses import dataclass

from par_host import ALL_SCOPES, ParError
from par_host.toolkit import rebuild_request
from simulation.application import AGENTS, PRIVATE, SECRET, SETTINGS, keyed
from simulation.clients import TURNS

ENDED = (None, "completed", "failed", "cancelled", "interrupted", "kept")


class Violation(AssertionError):
    pass


@dataclass
class Request:
    """To cancel, delete or erase."""

    kind: str
    scope: str
    id: str | None
    began_at: float
    ended_at: float = math.inf
    is_granted: bool = False


class Promises:
    def __init__(self, world):
        self._world, self._disk = world, world.disk
        self.violations, self.deaths, self.is_poisoned = [], 0, False
        self._requests, self._effects, self._keys = [], Counter(), {}
        self._stopped = {}
        """The jobs of which no more may be done, and why."""
        self._approved, self._errors, self._answers, self._asked = set(), set(), Counter(), {}

    def broken(self, message, cause=None):
        self._world.note(None, "VIOLATION", message)
        self.violations.append(violation := Violation(message))
        violation.__cause__ = cause

    def demand(self, holds, message):
        if not holds:
            self.broken(message)

    def unfinished(self):
        """An erase that is cut off must be repeated, and until then leaves children that nothing runs."""
        stored = {(it.header.scope, it.header.name): it for it in self._disk.sessions.values()}
        left = [it for it in stored.values() if it.status not in ENDED or it.wake_at is not None]

        def is_orphan(header):
            parent = stored.get((header.scope, header.parent))
            is_its = parent and parent.header.created_at <= header.created_at
            return is_orphan(parent.header) if is_its else bool(header.parent)

        def is_left_over(header):
            # A child's end is lost if it cannot be stored while its parent goes on, and its host then dies.
            may_be_lost = self._has_lapsed() or self._world.cut_off_at >= self._world.storage_failed_at >= 0
            if header.parent and may_be_lost and stored.get((header.scope, header.parent)) not in left:
                return True
            return self._may_have_orphans(header.scope) and is_orphan(header)

        left = [it for it in left if it.wake_at or not is_left_over(it.header)]
        return [(it.header.name, it.status) for it in left]

    def _may_have_orphans(self, scope):
        """A host that has lost a lease, and does not know it yet, may also make a child of what is gone."""
        return self._has_lapsed() or any(
            it.kind == "erase" and it.scope == scope and not it.is_granted for it in self._requests
        )

    # What happens during the run.

    def stored(self, stored, records):
        for record in records:
            self.demand(SECRET not in record and PRIVATE not in record, "4: Deps or masked text were stored.")

    def conflicted(self, error):
        self.broken(f"5: The holder of a lease met another's write: {error}")

    def tool_began(self, node, key, tool, has_effect):
        client, call = self._world.client_of(key), tool.call_id
        self._world.note(node, "RUNS", key, call)
        self.demand(tool.scope == client.job.scope, f"11: {key} ran in another scope.")
        self.demand(self._keys.setdefault(call, key) == key, f"7: Two calls have the id {call}.")
        if tool.run.agent:
            self.demand(tool.deps == f"{SECRET} of {tool.scope}", f"8: {key} ran without its deps.")
        if node.lapsed_at is None:  # A host cannot know that it has just lost a lease.
            is_recorded = self._disk.has(f'"call_id":"{call}","name"', tool.scope)
            self.demand(is_recorded, f"2: {key} ran, and the store has no record of it.")
            self._check_wanted(client, f"{key} ran")
        if tool.name == "gated":
            self.demand(client.job.approves, f"2: {key} ran though it was rejected.")
        if has_effect:
            self._world.tally["effects"] += 1
            key = (key, tool.run.session.id) if client.job.kind == "schedule" else key
            self._effects[key] += 1
            self.demand(self._effects[key] == 1 or self._was_forgotten(client), f"2: {key} had its effect twice.")

    def model_asked(self, node, client, request):
        pending = []
        for message in request.messages:
            if message.role == "tool":
                self.demand(message.call_id in pending, "1: A result answers no open call.")
                pending = [id for id in pending if id != message.call_id]
                continue
            self.demand(not pending, "1: A call has no result.")
            pending = [call.id for call in message.tool_calls]
            if message.role == "user" and not message.source:
                self.demand(
                    self._world.client_of(message.text.split()[0]).job.scope == request.run.scope, "11: A leak."
                )
        self.demand(not pending and request.messages[-1].role != "assistant", "1: The request has nothing to answer.")
        if client.job.kind in TURNS and request.run.agent == "desk":
            self.demand(request.settings == SETTINGS, f"8: {client.name} has lost its settings.")
        if node.lapsed_at is None:
            self._check_wanted(client, "its model was asked")

    def model_answered(self, client, request, message):
        self._answers[client] += 1
        if not message.tool_calls:
            asked = self._asked.setdefault((request.run.scope, request.run.session.id, message.text), [])
            asked.append([(each.role, each.text) for each in request.messages])

    def model_saw(self, client, key, call, result):
        if not result.is_error:
            is_effective = call.name in ("refund", "slow", "gated")
            self.demand(self._effects[key] or not is_effective, f"2: {key} has a result, and never ran.")
            return
        self._errors.add(key)
        is_dropped = key in self._approved and "not started" in result.text and call.name == "gated"
        if is_dropped and client.job.kind != "invoke" and not self._may_have_ended(client):
            self.broken(f"8: {key} was approved, and then dropped.")

    def decided(self, client, approval):
        if approval.status == "approved":
            self._approved.add(approval.arguments.get("key"))
        is_stored = any(
            approval.id == self._disk.sessions[id].header.name
            for id in self._disk.has("approval/decided", approval.scope)
        )
        self.demand(is_stored or self._was_removed(client), "3: A decision was returned, and is not stored.")

    def returned(self, client, outcome):
        scope, status = client.job.scope, getattr(outcome, "status", None)
        if self._was_removed(client):
            return
        self.demand(self._disk.has(f'"{client.name}', scope), f"3: {client.name} was accepted, and is not stored.")
        if client.job.kind == "invoke" and status == "completed":
            self.demand(outcome.text == f"done:{client.name}:", f"3: {client.name} got another's answer.")
            self.demand(self._disk.has(outcome.text, scope), f"3: The answer of {client.name} is not stored.")
            spent, is_exact = outcome.usage.input_tokens, self._is_untroubled(client)
            is_right = spent == self._answers[client] if is_exact else spent <= self._answers[client]
            self.demand(is_right, f"9: {client.name} counts {spent} of {self._answers[client]} model calls.")

    def failed(self, client, node, error):
        """Its client has been told so, and will not ask again. A workflow's or task's error says that it may go on."""
        if client.job.kind in TURNS and client.tries == 1 and isinstance(error, ParError):
            self._stopped[client] = f"3: {client.name} had failed with {error.code}, and then", node

    def requested(self, kind, scope, id):
        self._requests.append(request := Request(kind, scope, id, self._world.clock.now))
        return request

    def granted(self, request, outcome):
        request.is_granted = True
        named = [each for each in self._world.clients if self._names(request, each) and each.began_at is not None]
        settled = [each for each in named if each.began_at < request.began_at and each.tries == 1]
        if request.kind == "cancel":
            if outcome and len(named) == 1 and settled and not named[0].job.retries:
                self._stopped[named[0]] = f"9: {named[0].name} had been cancelled, and then", None
            return
        for client in settled:
            if client.ended_at is not None and client.ended_at < request.began_at:
                self._stopped[client] = f"9: {client.name} had been removed, and then", None
                left = self._disk.has(f'"{client.name}', request.scope)
                left = [
                    id for id in left if self._disk.sessions[id].header.kind != "task_dependants"
                ]  # It has only ids.
                is_shared = len(self._requests_to(client, "delete", "erase")) > 1
                self.demand(
                    not left or is_shared or self._has_lapsed(), f"9: The {request.kind} of {client.name} left {left}."
                )

    # What excuses what.

    def _names(self, request, client):
        return request.scope == client.job.scope and request.id in (None, client.id)

    def _requests_to(self, client, *kinds):
        """One that had ended before the job began is none of its business."""
        since = math.inf if client.began_at is None else client.began_at
        return [it for it in self._requests if it.kind in kinds and self._names(it, client) and it.ended_at >= since]

    def is_unwanted(self, client):
        return bool(self._requests_to(client, "cancel", "delete", "erase"))

    def _was_removed(self, client):
        return bool(self._requests_to(client, "delete", "erase"))

    def _was_forgotten(self, client):
        """A request that is repeated after its session was deleted is a new one."""
        return client.tries > 1 and self._was_removed(client)

    def _has_lapsed(self):
        return any(node.lapsed_at is not None for node in self._world.lives)

    def _may_have_ended(self, client):
        """By a failure or a request, or because a later turn took its session while it was cut off."""
        rivals = [each for each in self._world.clients if (each.id, each.job.scope) == (client.id, client.job.scope)]
        is_displaced = len(rivals) > 1 and self._world.cut_off_at >= client.began_at
        return self._may_have_failed(client) or self.is_unwanted(client) or is_displaced

    def _may_have_failed(self, client):
        storage = self._world.storage_failed_at >= client.began_at and client.job.kind != "tool_task"
        return storage or client.had_model_error or self.is_poisoned or self.deaths > 4

    def _is_untroubled(self, client):
        return not self._may_have_ended(client) and self._world.cut_off_at < client.began_at

    def _check_wanted(self, client, what):
        if client in self._stopped:
            message, node = self._stopped[client]
            # A failure that its host did not live to store looks like a crash, and nothing can tell them apart.
            could_not_store = node and (node.lapsed_at is not None or not node.process.is_alive)
            if not (could_not_store and self._world.storage_failed_at >= client.began_at):
                self.broken(f"{message} {what}.")

    # What is left in the end.

    async def audit(self, host):
        logs = {}
        async for header in host.sessions.headers(scope=ALL_SCOPES):
            try:
                logs[header.scope, header.id] = header, await host.sessions.read(header.id, scope=header.scope)
            except ParError as error:
                self.broken(f"6: {header.id} does not load: {error}")
        for (scope, id), (header, events) in logs.items():
            is_orphan = header.parent and (scope, header.parent) not in logs
            is_excused = self._may_have_orphans(scope)
            self.demand(not is_orphan or is_excused, f"9: {id} has outlived its parent.")
            if header.kind == "conversation" and not header.parent:
                await self._check_requests(host, header, events)
        for client in self._world.clients:
            if not self._was_removed(client):
                self._check_end(client, logs)

    async def _check_requests(self, host, header, events):
        for event in events:
            if event.type == "assistant/message" and event.data["finish"] == "stop":
                logged = await rebuild_request(host.session_query, header.id, event.seq, scope=header.scope)
                asked = self._asked[header.scope, header.id, event.data["content"]]
                is_same = [(each.role, each.text) for each in logged.messages] in asked
                self.demand(is_same, f"4: The log of {header.id} does not have what the model was asked.")

    def _check_end(self, client, logs):
        job, name = client.job, client.name
        if job.kind == "schedule":
            ran = sum(count for key, count in self._effects.items() if key[0] == f"{name}.0.0.")
            self.demand(
                ran <= (client.ended_at - client.began_at) // 2 + 1, f"2: {name} ran more often than it ticked."
            )
            self.demand(ran or not self._is_untroubled(client), f"10: {name} never ran.")
            return
        end = _end_of(client, logs.get((job.scope, client.id), (None, ()))[1])
        if end is None:
            self.demand(not client.is_acknowledged, f"3: {name} was accepted, and is lost.")
            return
        status = end["status"]
        self._world.tally[f"ended {status}"] += 1
        is_refused = job.kind in ("workflow", "tool_task") and not job.approves
        is_cut_off = job.kind in TURNS and max(self._world.cut_off_at, self._world.storage_failed_at) >= client.began_at
        is_excused = {
            "completed": True,
            "failed": self._may_have_failed(client) or is_refused,
            "cancelled": self.is_unwanted(client) or (is_cut_off and not client.is_acknowledged),
            "interrupted": is_cut_off and (self._may_have_ended(client) or not client.is_acknowledged),
        }
        self.demand(
            is_excused[status],
            f"{11 if status == 'cancelled' else 8}: {name} has no cause to end so: {json.dumps(end)}",
        )
        if status == "completed" and (job.kind in TURNS or self._is_untroubled(client)):
            for number, tools in enumerate(client.steps):
                for key, tool in keyed(name, number, tools):
                    tool = AGENTS.get(tool, tool)
                    is_due = tool in ("refund", "slow") or (tool == "gated" and job.approves)
                    is_done = self._effects[key] or key in self._errors
                    self.demand(is_done or not is_due, f"10: {name} completed without {key}")


def _end_of(client, events):
    if client.job.kind not in TURNS:
        ends = [each.data for each in events if each.type in ("workflow/end", "task/transition")]
        return {"status": ends[-1].get("to"), **ends[-1]} if ends else None
    end, is_its = None, False
    for event in events:
        if event.type == "turn/start":
            is_its = event.data["request_id"] == client.name
        elif event.type == "turn/end" and is_its:
            end = event.data
    return end
