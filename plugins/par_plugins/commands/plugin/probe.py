"""The part of `par plugin check` that runs in the clean environment: `probe STEP DISTRIBUTION REPORT`."""

import json
import pkgutil
import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import importlib_metadata

from par_host import PLUGIN_API, Host, InstalledPlugin, ParError, Plugin, installed_plugins
from par_plugins.commands.plugin import imports

_GROUP = re.compile(r"par_host\.(plugins|providers|commands|loaders|services\.\w+)")
_GROUPS = "par_host.plugins, par_host.providers, par_host.services.<service>, par_host.loaders or par_host.commands"
_CONTRACTS = {"par_host.providers": "ModelProviderContract", "par_host.loaders": "LoaderContract"}
_SERVICES = "agents approvals conversations events mcp memory providers runs sessions signals skills state tasks tools"
_SERVICE_CONTRACTS = {name: f"{name.title()}Contract" for name in [*_SERVICES.split(), "workflows"]}
_SERVICE_CONTRACTS |= {"session_storage": "StorageContract", "session_query": "SessionQueryContract"}


def load(name: str) -> dict[str, Any]:
    if not (points := _entry_points(name)):
        remedy = f'In pyproject.toml, add one under [project.entry-points."<group>"], where the group is {_GROUPS}.'
        raise ParError("The wheel has no par_host entry point.", code="no_entry_point", remedy=remedy)
    for point in points:
        try:
            _load(point)
        except (Exception, SystemExit) as error:
            if not isinstance(error, ParError):
                traceback.print_exc()
            failure = ParError.wrap(error, "Importing it", quote=True)
            remedy = failure.remedy or "Mend it. All that it imports must be in the wheel or among its dependencies."
            raise ParError(f"Cannot use {point}. {failure.message}", code="load_failed", remedy=remedy) from None
    imports.check(name)
    return {
        "entry_points": [{"group": point.group, "name": point.name, "target": point.target} for point in points],
        "extras": importlib_metadata.metadata(name).get_all("Provides-Extra", []),
    }


def _entry_points(name: str) -> list[InstalledPlugin]:
    spelled = importlib_metadata.distribution(name).name
    return [point for point in installed_plugins() if point.distribution == spelled]


def _load(point: InstalledPlugin) -> None:
    if not _GROUP.fullmatch(point.group):
        raise ParError(f"No host reads the group {point.group}.", remedy=f"Use {_GROUPS}.")
    for other in installed_plugins() if point.group != "par_host.loaders" else ():  # config chooses among loaders
        if (other.group, other.name) == (point.group, point.name) and other.distribution != point.distribution:
            raise ParError(f"Its name is taken by the {other}.", remedy="Rename it.")
    found = pkgutil.resolve_name(point.target)
    if point.group == "par_host.commands":
        if ":" in point.target or not all(callable(getattr(found, name, None)) for name in ("configure", "run")):
            raise ParError("It is not a command.", remedy="Name a module that defines `configure` and `run`.")
    elif point.group == "par_host.loaders":
        if not callable(found):
            raise ParError("It is not a loader.", remedy="Name a function that takes a path.")
    elif not isinstance(found, Plugin):
        raise ParError("It is not a plugin.", remedy="Name a function that is decorated with @plugin.")
    elif found.api > PLUGIN_API:
        cause = f"It was written for plugin API {found.api}, and this par-host has {PLUGIN_API}."
        raise ParError(cause, remedy="Upgrade par-host.")
    else:
        _ = found.config_type  # reading it refuses wrong parameters


class _Tally:
    """A pytest plugin that holds what ran against what the adopted contracts promise."""

    def __init__(self) -> None:
        self.contracts: set[str] = set()
        self.owed: set[str] = set()
        self.passed = 0
        self.failed: list[str] = []
        self.skipped: list[str] = []
        self.first_cause = ""
        self.subjects: list[tuple[str, object]] = []
        """Each contract's name, with a plugin or loader on which it ran."""
        self._promises: dict[str, str] = {}
        self._running: Any = None

    def pytest_runtest_setup(self, item: Any) -> None:
        self._running = item if item.nodeid in self._promises else None

    def pytest_runtest_call(self, item: Any) -> None:
        self._met(item.funcargs.get("loader") if self._running else None)

    def starting(self, host: Host) -> None:
        table = getattr(getattr(self._running, "instance", None), "table", None)
        for mount in host.mounts:
            self._met(mount.plugin, beside=table != ".".join(mount.key))

    def _met(self, subject: object, *, beside: bool = False) -> None:
        for suite in self._running.cls.__mro__ if self._running and subject else ():
            # Only this suite can run a plugin of its own kind without testing it.
            if _is_ours(suite) and not (beside and suite.__name__ == "PluginContract"):
                self.subjects.append((suite.__name__, subject))

    def pytest_itemcollected(self, item: Any) -> None:
        if suites := [base for base in getattr(getattr(item, "cls", None), "__mro__", ()) if _is_ours(base)]:
            self.contracts.add(suites[0].__name__)
            names = {name for suite in suites for name in vars(suite) if name.startswith("test_")}
            self.owed |= {f"{item.parent.nodeid}::{name}" for name in names}
            if _is_ours(item.function):  # and not replaced by the author's own
                self._promises[item.nodeid] = f"{item.parent.nodeid}::{item.originalname}"

    def pytest_collectreport(self, report: Any) -> None:
        # A contract reports a skip as a failure.
        is_skip = report.skipped or (isinstance(report.longrepr, str) and "skipped test has failed" in report.longrepr)
        if not report.passed:
            (self.skipped if is_skip else self.failed).append(report.nodeid)
        if report.failed and not self.first_cause:
            self.first_cause = getattr(getattr(report.longrepr, "reprcrash", None), "message", "").partition("\n")[0]

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.pytest_collectreport(report)
        if report.passed and report.when == "call":
            self.passed += 1
            self.owed.discard(self._promises.get(report.nodeid, ""))


def _is_ours(thing: Any) -> bool:
    return bool(thing.__module__.startswith("par_host.testing."))


def test(name: str) -> dict[str, Any]:
    import pytest

    tally = _Tally()
    in_this_process = ["-n0"] if find_spec("xdist") else []
    options = ["-q", "--tb=short", "-rfEsx", "--rootdir=.", "-Wignore::pytest.PytestAssertRewriteWarning"]
    start = Host.start

    async def watched(host: Host) -> None:
        tally.starting(host)
        await start(host)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Host, "start", watched)
        code = pytest.main([*options, *in_this_process], plugins=[tally])
    has_only_skips = code == pytest.ExitCode.TESTS_FAILED and tally.skipped and not tally.failed
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not has_only_skips:
        cause = f"Tests failed: {_some(tally.failed)}." if tally.failed else "pytest could not run the tests."
        remedy = "Mend what pytest's output names. Packages that only tests need belong in the extra `test`."
        if tally.first_cause and "ModuleNotFoundError" not in tally.first_cause:
            remedy = f"The first: {tally.first_cause}"
        raise ParError(cause, code="test_failed", remedy=remedy)
    if left_out := tally.skipped or sorted(tally.owed):
        cause = f"Tests were skipped, deselected or replaced: {_some(left_out)}."
        raise ParError(cause, code="test_skipped", remedy="Let each one run, and provide what it needs.")
    for point in _entry_points(name):
        found = pkgutil.resolve_name(point.target)
        if (contract := _contract(point, found)) and (contract, found) not in tally.subjects:
            cause = f"No {contract} ran on the {point}." + ("" if tally.contracts else " No contract test ran at all.")
            remedy = f"In tests/, subclass par_host.testing.{contract} as Test..., with fixtures that select it."
            raise ParError(cause, code="no_contract", remedy=remedy)
    if not tally.passed:
        raise ParError("The package has no tests.", code="no_contract", remedy="In tests/, test its command.")
    return {"contracts": sorted(tally.contracts), "passed": tally.passed}


def _contract(point: InstalledPlugin, found: object) -> str | None:
    """The suite of its kind. A command has none."""
    if point.group == "par_host.commands":
        return None
    service = point.group.partition(".services.")[2] or getattr(found, "provides", None) or ""
    return _CONTRACTS.get(point.group) or _SERVICE_CONTRACTS.get(service, "PluginContract")


def _some(tests: list[str]) -> str:
    return ", ".join(tests[:3]) + (f" and {len(tests) - 3} more" if len(tests) > 3 else "")


def main(step: str, name: str, path: str) -> None:
    try:
        report = {"load": load, "test": test}[step](name)
    except ParError as error:
        report = {"error": {"code": error.code, "message": error.message, "remedy": error.remedy}}
    Path(path).write_text(json.dumps(report), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
