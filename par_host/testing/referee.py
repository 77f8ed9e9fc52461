"""Fails a test for what its application may have swallowed: a broken script, or a refused model call."""

from collections.abc import Generator

import pytest

from par_host.testing.paid_calls import refuse_paid_calls
from par_host.testing.scripted import ScriptedModel


class Watch:
    """One test's model, and the calls that it was refused."""

    def __init__(self) -> None:
        self.model = ScriptedModel()
        self.refused: list[str] = []
        self.patches = pytest.MonkeyPatch()
        self.passed = False

    def judge(self) -> None:
        faults = list(dict.fromkeys(self.refused))
        try:
            self.model.assert_done()
        except AssertionError as error:
            faults.append(f"{error} Give par_model.script(...) one step for each model call.")
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)


_WATCH = pytest.StashKey[Watch]()


class Referee:
    """A pytest plugin, registered on first use. `everywhere` watches also the tests that use none of the fixtures."""

    def __init__(self, *, everywhere: bool) -> None:
        self._everywhere = everywhere

    def watch(self, item: pytest.Item) -> Watch:
        if _WATCH not in item.stash:
            watch = item.stash[_WATCH] = Watch()
            if not item.get_closest_marker("par_allow_paid_models"):
                refuse_paid_calls(watch.patches, watch.refused)
        return item.stash[_WATCH]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._everywhere or "par_model" in getattr(item, "fixturenames", ()):
            self.watch(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except Exception as error:
            for refusal in dict.fromkeys(item.stash[_WATCH].refused if _WATCH in item.stash else ()):
                if refusal not in str(error):
                    error.add_note(refusal)
            raise
        if watch := item.stash.get(_WATCH, None):
            watch.judge()
            watch.passed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        finally:
            if watch := item.stash.get(_WATCH, None):
                watch.patches.undo()
                del item.stash[_WATCH]
        if watch and watch.passed:  # a plugin may call a model as it stops
            watch.judge()
