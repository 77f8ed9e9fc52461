"""What a seed draws: the hosts, the jobs that clients give them, and what goes wrong during each job."""

from dataclasses import dataclass

from hypothesis import strategies as st

SCOPES = ("ana", "ben")
TOOLS = ("refund", "refund", "lookup", "slow", "report", "gated", "gated", "clerk", "manager")
"""`refund` and `slow` have effects, `lookup` and the slow `report` are idempotent, and `gated` needs approval.
`clerk` is a sub-agent that refunds, and `manager` one whose refund needs approval."""
FAULTS = ("kill", "kill", "kill_later", "drain", "drain", "failed_write", "failed_write", "lost_ack", "outage")
FAULTS += ("lapse", "model_error", "cancel", "cancel", "cancel_child", "delete", "erase", "erase")


@dataclass(frozen=True)
class Fault:
    kind: str
    after: int
    """It comes at this point of its job's scope, counted from the job's start. A point is just before or after a write,
    a model call or a tool's effect."""
    seconds: float
    """How long it lasts, or how long a client that cancels, deletes or erases waits for the answer."""


@dataclass(frozen=True)
class Job:
    kind: str
    scope: str
    chat: int
    """Turns with the same number share a session id, in any scope."""
    host: int
    delay: float
    steps: tuple
    """Each is the tools that are called at once."""
    retries: bool
    """Whether its client repeats a request that failed, under the same id."""
    approves: bool
    decides_after: float
    faults: tuple


@dataclass(frozen=True)
class Scenario:
    jobs: tuple
    workers: tuple
    """Whether each host after the first is a worker. The first always is."""
    signal_loss: float
    chance: int
    """The seed of latencies and ids."""


def several(element, least, most):
    return st.lists(element, min_size=least, max_size=most).map(tuple)


faults = st.builds(Fault, st.sampled_from(FAULTS), st.integers(0, 24), st.sampled_from((0, 0.02, 0.3, 3)))
tools = st.integers(0, 199).flatmap(
    lambda n: st.just("poison") if n == 199 else st.just("pick") if n > 184 else st.sampled_from(TOOLS)
)
jobs = st.builds(
    Job,
    st.sampled_from(("invoke",) * 4 + ("start",) * 4 + ("workflow",) * 3 + ("task", "task", "tool_task", "schedule")),
    st.sampled_from(SCOPES),
    st.sampled_from((0, 0, 1)),
    st.integers(0, 2),
    st.sampled_from((0, 0.01, 0.1, 0.6, 2)),
    several(several(tools, 1, 2), 1, 3),
    st.booleans(),
    st.sampled_from((True, True, True, False)),
    st.sampled_from((0, 0.05, 1)),
    several(faults, 0, 3),
)
scenarios = st.builds(
    Scenario,
    several(jobs, 1, 4),
    st.sampled_from(((True,), (True,), (False,), (False,), (True, False))),
    st.sampled_from((0, 0.5, 1)),
    st.integers(0, 2**30),
)
