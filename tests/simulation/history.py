"""What has gone wrong so far, and so which outcomes a job may have."""

import math
from collections import defaultdict
from dataclasses import dataclass

STORAGE_CODES = ("storage_failure", "lease_lost", "session_busy", "outcome_unknown", "approval_withdrawn")
UNAWARE = 6
"""Seconds for which a host may not have noticed that it has lost a lease: a slow tool, and then writes that fail."""


@dataclass
class Request:
    """To cancel, delete or erase."""

    kind: str
    scope: str
    id: str | None
    began_at: float
    ended_at: float = math.inf
    outcome: object = "unknown"
    is_granted: bool = False

    def names(self, client):
        return self.scope == client.job.scope and self.id in (None, client.id)


class History:
    def __init__(self, clock, clients):
        self._clock, self._clients = clock, clients
        self.requests, self.lapses, self.kills, self.cuts = [], [], 0, []
        self._failures, self._deleted = defaultdict(list), {}

    def storage_failed(self, scope):
        """The scope is None for a read."""
        self._failures[scope].append(self._clock.now)

    def lapsed(self, node, scopes):
        self.lapses += [(self._clock.now, node, scope) for scope in scopes]
        self.cut_off()
        for scope in scopes:
            self.storage_failed(scope)

    def cut_off(self):
        self.cuts.append(self._clock.now)

    def deleted(self, header):
        self._deleted[header.scope, header.name] = self._clock.now

    def requested(self, kind, scope, id):
        self.requests.append(request := Request(kind, scope, id, self._clock.now))
        return request

    def requests_to(self, client, *kinds):
        """One that had ended before the job began is none of its business."""
        return [it for it in self.requests if it.kind in kinds and it.names(client) and it.ended_at >= client.began_at]

    def may_be_cancelled(self, client):
        return any(it.outcome is not False for it in self.requests_to(client, "cancel", "erase"))

    def was_removed(self, client):
        if client.job.kind == "schedule":
            return bool(self.requests_to(client, "erase"))
        return self._deleted.get((client.job.scope, client.id), -1) >= client.began_at

    def had_storage_failure(self, scope, since=0):
        return any(at >= since for at in self._failures[scope] + self._failures[None])

    def was_cut_off(self, since):
        return any(at >= since for at in self.cuts)

    def may_have_lost_an_end(self, scope):
        """Whether a write failed, and a host was then cut off before it had surely made up for it."""
        failures = self._failures[scope] + self._failures[None]
        return any(0 <= cut - at < UNAWARE for at in failures for cut in self.cuts)

    def is_unaware(self, node, scope=None):
        """Whether this host may still believe that it holds a session of the scope."""
        recent = (each for each in self.lapses if self._clock.now < each[0] + UNAWARE)
        return any(loser is node and scope in (None, lost) for _, loser, lost in recent)

    def had_lapse(self, scope):
        return any(lost == scope for _, _, lost in self.lapses)

    def may_have_orphans(self, scope):
        """After an erase that is not complete, or by a host that made a child under a lease which it had lost."""
        erasures = [it for it in self.requests if it.kind == "erase" and it.scope == scope]
        done = max((it.began_at for it in erasures if it.is_granted), default=-1)
        return self.had_lapse(scope) or any(not it.is_granted and it.ended_at > done for it in erasures)

    def is_displaced(self, client):
        """A later turn ends one that was cut off in its session."""
        rivals = [each for each in self._clients if (each.id, each.job.scope) == (client.id, client.job.scope)]
        return len(rivals) > 1 and self.is_troubled(client)

    def is_troubled(self, client):
        return self.was_cut_off(client.began_at) or self.had_storage_failure(client.job.scope, client.began_at)

    def failure_codes(self, client):
        """Those with which the job has cause to fail."""
        tools, job = sum(client.steps, ()), client.job
        had_storage_failure = self.had_storage_failure(job.scope, client.began_at)
        causes = {
            "model_down": client.had_model_error,
            "run_crashed": self.kills >= 5 or (had_storage_failure and self.kills),
            "approval_rejected": not job.approves and {"gated", "pick"} & {*tools},
            "cancelled": self.requests_to(client, "cancel_child") or self.may_be_cancelled(client),
            **dict.fromkeys(STORAGE_CODES, had_storage_failure and job.kind != "tool_task"),
        }
        causes["approval_withdrawn"] = had_storage_failure or causes["cancelled"]
        return {code for code, has_cause in causes.items() if has_cause}

    def may_have_ended(self, client):
        return (
            self.failure_codes(client) - {"approval_rejected"}
            or self.may_be_cancelled(client)
            or self.is_displaced(client)
        )

    def is_undisturbed(self, client):
        return not (self.may_have_ended(client) or self.is_troubled(client) or self.was_removed(client))
