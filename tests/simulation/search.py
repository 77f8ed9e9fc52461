"""Running seeds under Hypothesis, which shrinks the first that breaks a promise."""

import random
import re
from collections import Counter
from contextlib import contextmanager, suppress

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.errors import BackendCannotProceed
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from simulation.scenario import scenarios
from simulation.world import simulate


class Seeds(PrimitiveProvider):
    """A backend that draws each case evenly from one seed. The default one's draws depend on the cases before."""

    left, current = iter(()), None

    @contextmanager
    def per_test_case_context_manager(self):
        Seeds.current = next(Seeds.left, None)
        self._random = random.Random(Seeds.current)
        yield

    def draw_boolean(self, p=0.5):
        return self._random.random() < p

    def draw_integer(self, min_value=None, max_value=None, **_):
        return self._random.randint(min_value, max_value)

    def draw_float(self, *_, **__):
        raise BackendCannotProceed("other")

    draw_string = draw_bytes = draw_float


AVAILABLE_PROVIDERS["seeds"] = "simulation.search.Seeds"


def each_scenario(seeds, visit, *, shrink=False):
    """Calls `visit(seed, scenario)`. While a failure is shrunk, the seed is None."""
    Seeds.left = iter(seeds)

    @settings(
        backend="seeds",
        max_examples=len(seeds) + 1,  # Hypothesis begins with the simplest case.
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(scenarios)
    def case(scenario):
        seed, Seeds.current = Seeds.current, None
        visit(seed, scenario)

    case()


def search(seeds):
    """The tally of what was simulated, and the violation of each seed that had one."""
    tally, found = Counter(), {}

    def visit(seed, scenario):
        if seed is not None:
            tally["seeds"] += 1
            try:
                tally.update(simulate(scenario))
            except AssertionError as violation:
                found[seed] = str(violation)

    each_scenario(seeds, visit)
    return tally, found


def _kind(violation):
    return re.sub(r"(job|chat|_)[\w.]+", "", str(violation))[:30]


def explain(seed, *, shrink):
    """The seed's scenario or the least one that Hypothesis makes of it, its trace, and its violation if it has one."""
    last = None

    def visit(drawn, scenario):
        nonlocal last
        trace = []
        try:
            simulate(scenario, trace)
        except AssertionError as violation:
            if drawn is not None or (last and _kind(violation) == _kind(last[2])):
                last = scenario, trace, violation
                raise
        if drawn is not None:
            last = scenario, trace, None

    with suppress(AssertionError):
        each_scenario([seed], visit, shrink=shrink)
    return last
