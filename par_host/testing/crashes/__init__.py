"""Runs a scenario once for each point at which its host could be killed, and recovers it each time."""

import inspect
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from par_host import Host, ModelProvider
from par_host.testing.crashes.life import Life, Write
from par_host.testing.crashes.model import Understudy
from par_host.testing.sandbox import Sandbox
from par_host.testing.scripted import ScriptedModel

Step = Callable[[Host], object]
_RECOVERIES = {True: "a worker, and then by the application", False: "the application at once"}


@dataclass
class Crashes:
    sandbox: Callable[[ModelProvider], Sandbox]
    """Gives a new one, with no data."""
    model: ScriptedModel
    test: str
    only: str | None

    def __call__(
        self,
        scenario: Step,
        check: Step,
        *,
        setup: Step | None = None,
        reset: Callable[[], object] | None = None,
        recover: Step | None = None,
        timeout: float = 30,
    ) -> list[str]:
        """Give the points that were tried, or raise an `AssertionError` that names the first one to fail."""
        __tracebackhide__ = True
        if not (callable(scenario) and callable(check)):
            raise TypeError("`scenario` and `check` must be functions that take a host.")
        model = Understudy(self.model)

        def attempt(point: str | None = None, worker_first: bool = False) -> Life:
            __tracebackhide__ = True
            if reset and inspect.iscoroutine(unawaited := reset()):
                unawaited.close()
                raise TypeError("`reset` runs outside any event loop, so give a plain function.")
            model.restart()
            writes: list[Write] = []
            sandbox = self.sandbox(model)
            lives = [first := Life(sandbox, writes, point)]
            try:
                first.run(setup, [scenario], check, timeout)
                if first.was_killed:
                    model.forget_unstored(first.answers)
                    lives.append(Life(sandbox, writes, None))
                    lives[1].run(setup, [None] * worker_first + [recover or scenario], check, timeout)
                if model.fault:
                    raise AssertionError(model.fault)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # `pytest.fail` raises no `Exception`.
                cause = model.fault or f"{type(error).__name__}: {error}"
                if not first.was_killed:
                    again = "is not repeatable: run again, it " if model.is_replaying else ""
                    hint = f"\n{_REPEATABLE}" if again else ""
                    raise AssertionError(f"The scenario {again}fails with no crash. {cause}{hint}") from error
                raise AssertionError(
                    f"The scenario fails when killed {point}, and recovered by {_RECOVERIES[worker_first]}.\n{cause}\n"
                    f"To run only this point: pytest {shlex.quote(self.test)} --par-crash={shlex.quote(point or '')}"
                ) from error
            finally:
                for life in lives:
                    life.end(timeout)
            return first

        clean = attempt()
        if not clean.points:
            raise AssertionError("The scenario has no point at which to crash. Have it use the host that it is given.")
        with model.replaying():
            if odd := clean.certain ^ attempt().certain:
                raise _unrepeatable(min(odd))
            if self.only and self.only not in clean.reached:
                raise AssertionError("\n  ".join([f"There is no point {self.only!r}. There are:", *clean.points]))
            tried = []
            for point in [self.only] if self.only else clean.points:
                killed = [attempt(point, worker_first).was_killed for worker_first in _RECOVERIES]
                if not all(killed) and point in clean.certain:
                    raise _unrepeatable(point)
                if any(killed):
                    tried.append(point)
        return tried


_REPEATABLE = "Clear what outlives a run in `reset=`, and let neither chance nor the clock choose what it does."


def _unrepeatable(point: str) -> AssertionError:
    return AssertionError(f"The scenario is not repeatable: only some runs reach the point {point!r}.\n{_REPEATABLE}")
