"""The runtime's promises, held against what the simulated world has seen. Each message begins with its number in
docs/sessions.md."""

import json
from collections import Counter

from par_host import ALL_SCOPES, ParError
from par_host.toolkit import rebuild_request
from simulation.application import AGENTS, PRIVATE, SECRET, SETTINGS, keyed
from simulation.clients import TURNS

ENDED = (None, "completed", "failed", "cancelled", "interrupted", "kept")

IDS_ONLY = ("approval_changes", "task_dependants")
"""These kinds hold no content. One that is made during its parent's deletion is left if its writer is cut off."""


class Violation(AssertionError):
    pass


class Promises:
    def __init__(self, world):
        self._world, self._disk, self._history = world, world.disk, world.history
        self.violations, self._effects, self._keys = [], Counter(), {}
        self._stopped, self._cancelled = {}, set()
        """The jobs of which no more may be done, and why; and those whose cancel was confirmed."""
        self._approved, self._errors, self._answers, self._asked = set(), set(), Counter(), {}

    def broken(self, message, cause=None):
        self._world.note(None, "VIOLATION", message)
        self.violations.append(violation := Violation(message))
        violation.__cause__ = cause

    def demand(self, holds, message):
        if not holds:
            self.broken(message)

    def unfinished(self):
        """Without those children that the docs allow to be left, which nothing runs."""
        stored = {(it.header.scope, it.header.name): it for it in self._disk.sessions.values()}
        left = [it for it in stored.values() if it.status not in ENDED or it.wake_at is not None]

        def is_orphan(header):
            parent = stored.get((header.scope, header.parent))
            is_its = parent and parent.header.created_at <= header.created_at
            return is_orphan(parent.header) if is_its else bool(header.parent)

        def is_left_over(header):
            has_ended_parent = header.parent and stored.get((header.scope, header.parent)) not in left
            if has_ended_parent and self._history.may_have_lost_an_end(header.scope):
                return True
            if self._history.had_lapse(header.scope) and (parent := stored.get((header.scope, header.parent))):
                return is_left_over(parent.header)
            return self._history.may_have_orphans(header.scope) and is_orphan(header)

        return [(it.header.name, it.status) for it in left if it.wake_at or not is_left_over(it.header)]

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
        if not self._history.is_unaware(node, tool.scope):
            is_recorded = self._disk.has(f'"call_id":"{call}","name"', tool.scope)
            self.demand(is_recorded, f"2: {key} ran, and the store has no record of it.")
            self._check_wanted(client, f"{key} ran")
            if tool.name == "gated":
                granted = {*self._disk.has('"approve":true', tool.scope)} & {*self._disk.has(f'"{call}"', tool.scope)}
                self.demand(granted, f"2: {key} ran, and the store has no approval of it.")
        if has_effect:
            self._world.tally["effects"] += 1
            key = (key, tool.run.session.id) if client.job.kind == "schedule" else key
            self._effects[key] += 1
            is_new = client.tries > 1 and self._history.was_removed(client)  # A repeat finds no record of the first.
            self.demand(self._effects[key] == 1 or is_new, f"2: {key} had its effect twice.")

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
        if not self._history.is_unaware(node, request.run.scope):
            self._check_wanted(client, "its model was asked")

    def model_answered(self, client, request, message):
        self._answers[client] += 1
        if not message.tool_calls:
            asked = self._asked.setdefault((request.run.scope, request.run.session.id, message.text), [])
            asked.append(_content_of(request))

    def model_saw(self, client, key, call, result):
        if not result.is_error:
            is_effective = call.name in ("refund", "slow", "gated")
            self.demand(self._effects[key] or not is_effective, f"2: {key} has a result, and never ran.")
            return
        self._errors.add(key)
        is_dropped = key in self._approved and "not started" in result.text and call.name == "gated"
        if is_dropped and client.job.kind != "invoke" and not self._history.may_have_ended(client):
            self.broken(f"8: {key} was approved, and then dropped.")

    def decided(self, client, approval):
        if approval.status == "approved":
            self._approved.add(approval.arguments.get("key"))
        is_stored = any(
            approval.id == self._disk.sessions[id].header.name
            for id in self._disk.has("approval/decided", approval.scope)
        )
        self.demand(is_stored or self._history.was_removed(client), "3: A decision was returned, and is not stored.")

    def returned(self, client, outcome):
        scope, status = client.job.scope, getattr(outcome, "status", None)
        if self._history.was_removed(client):
            return
        self.demand(self._disk.has(f'"{client.name}', scope), f"3: {client.name} was accepted, and is not stored.")
        if client.job.kind == "invoke" and status == "completed":
            self.demand(outcome.text == f"done:{client.name}:", f"3: {client.name} got another's answer.")
            self.demand(self._disk.has(outcome.text, scope), f"3: The answer of {client.name} is not stored.")
            spent, is_exact = outcome.usage.input_tokens, self._history.is_undisturbed(client)
            is_right = spent == self._answers[client] if is_exact else spent <= self._answers[client]
            self.demand(is_right, f"9: {client.name} counts {spent} of {self._answers[client]} model calls.")

    def failed(self, client):
        """Every try was answered with a failure. A workflow's or a task's error says that it may go on."""
        if client.job.kind in TURNS and all(isinstance(error, ParError) for _, error in client.failures):
            hosts = [node for node, _ in client.failures]
            self._stopped[client] = f"3: {client.name} had failed with {client.failures[-1][1].code}, and then", hosts

    def granted(self, request, outcome):
        request.is_granted, request.outcome = True, outcome
        named = [each for each in self._world.clients if request.names(each) and each.began_at <= self._world.clock.now]
        client = named[0] if request.kind == "cancel" and outcome and len(named) == 1 else None
        # A repeat of the request that was under way may continue the job.
        if client and client.asked_at < request.began_at and (client.tries == 1 or client.ended_at < request.began_at):
            self._stopped[client] = f"9: {client.name} had been cancelled, and then", ()
            self._cancelled.add(client)
        for client in named if request.kind in ("delete", "erase") else ():
            if client.ended_at < request.began_at:
                self._stopped[client] = f"9: {client.name} had been removed, and then", ()
                self._check_removed(request, client)

    def _check_removed(self, request, client):
        """A deletion leaves to another, or to an erase that was cut off, the part which that has taken over."""
        others = [it for it in self._history.requests_to(client, "delete", "erase") if it is not request]
        is_shared = request.kind == "delete" and any(
            not it.is_granted or it.ended_at > request.began_at for it in others
        )
        left = [self._disk.sessions[id].header for id in self._disk.has(f'"{client.name}', request.scope)]
        kinds = {it.kind for it in left if it.kind != "task" or it.name == client.id}  # Its dependants name it.
        if not (is_shared or self._history.had_lapse(request.scope)):
            self.demand(kinds <= {*IDS_ONLY}, f"9: The {request.kind} of {client.name} left {sorted(kinds)}.")

    def _check_wanted(self, client, what):
        if client in self._stopped:
            message, hosts = self._stopped[client]
            # A failure that its host could not store while it had the lease looks like a crash.
            is_gone = any(not node.process.is_alive for node in hosts) or self._history.had_lapse(client.job.scope)
            if not (hosts and is_gone and self._history.may_have_lost_an_end(client.job.scope)):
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
            is_cut_off = self._history.was_cut_off(0) or self._history.had_storage_failure(scope)
            is_excused = self._history.may_have_orphans(scope) or (header.kind in IDS_ONLY and is_cut_off)
            is_excused |= header.kind == "conversation" and self._history.may_have_lost_an_end(scope)
            self.demand(not is_orphan or is_excused, f"9: {id} has outlived its parent.")
            if header.kind == "conversation":
                await self._check_requests(host, header, events)
        for client in self._world.clients:
            if not self._history.was_removed(client):
                self._check_end(client, logs)

    async def _check_requests(self, host, header, events):
        for event in events:
            if event.type == "assistant/message" and event.data["finish"] == "stop":
                logged = await rebuild_request(host.session_query, header.id, event.seq, scope=header.scope)
                asked = self._asked[header.scope, header.id, event.data["content"]]
                is_same = _content_of(logged) in asked
                self.demand(is_same, f"4: The log of {header.id} does not have what the model was asked.")

    def _check_end(self, client, logs):
        job, name = client.job, client.name
        if job.kind == "schedule":
            ran = sum(count for key, count in self._effects.items() if key[0] == f"{name}.0.0.")
            self.demand(
                ran <= (client.ended_at - client.began_at) // 2 + 1, f"2: {name} ran more often than it ticked."
            )
            self.demand(ran or self._history.cuts or not self._history.is_undisturbed(client), f"10: {name} never ran.")
            return
        end = _end_of(client, logs.get((job.scope, client.id), (None, ()))[1])
        if end is None:
            self.demand(not client.is_acknowledged, f"3: {name} was accepted, and is lost.")
            return
        status = end["status"]
        self._world.tally[f"ended {status}"] += 1
        history, is_unheard = self._history, job.kind in TURNS and not client.is_acknowledged
        is_excused = {
            "completed": True,
            "failed": (end.get("error") or {}).get("code") in history.failure_codes(client),
            "cancelled": history.may_be_cancelled(client) or (is_unheard and history.was_cut_off(client.began_at)),
            "interrupted": history.is_displaced(client) or (is_unheard and history.is_troubled(client)),
        }
        is_cancelled = status == "cancelled" or history.had_lapse(job.scope)
        self.demand(is_cancelled or client not in self._cancelled, f"9: {name} was cancelled, and ended as {status}.")
        self.demand(
            is_excused[status],
            f"{11 if status == 'cancelled' else 8}: {name} has no cause to end so: {json.dumps(end)}",
        )
        if status == "completed" and (job.kind in TURNS or self._history.is_undisturbed(client)):
            for number, tools in enumerate(client.steps):
                for key, tool in keyed(name, number, tools):
                    tool = AGENTS.get(tool, tool)
                    is_due = tool in ("refund", "slow") or (tool == "gated" and job.approves)
                    is_done = self._effects[key] or key in self._errors
                    self.demand(is_done or not is_due, f"10: {name} completed without {key}")


def _content_of(request):
    messages = [(each.role, each.text, each.tool_calls, each.call_id, each.is_error) for each in request.messages]
    return request.model, request.instructions, dict(request.settings), [tool.name for tool in request.tools], messages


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
