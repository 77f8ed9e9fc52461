"""Runs a contract suite in this process, to see what it says of a broken implementation."""

import inspect
import tempfile
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import pytest


def names(suite):
    return sorted(name for name in dir(suite) if name.startswith("test_"))


def failures(suite, mount, only=None, **fixtures):
    """{test name: message} of the tests that fail. `only` is a part of their names, or several.

    `fixtures` are values that stand in for the suite's own. `mount` may be a function, called once for each test.
    A failure that is no assertion begins with its class's name. A test that skips is an error.
    """
    parts = [only] if isinstance(only, str) else only or [""]
    assert all(any(part in name for name in names(suite)) for part in parts), f"{only} names no test"
    found = {}
    for name in names(suite):
        for case in _cases(getattr(suite, name)) if any(part in name for part in parts) else ():
            try:
                _run(suite(), name, mount, {**fixtures, **case})
            except pytest.skip.Exception:
                raise AssertionError(f"{name} skipped") from None
            except (Exception, pytest.fail.Exception) as error:
                found[name] = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
                break
    return found


def _cases(test):
    cases = [{}]
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            keys, rows = mark.args
            keys = keys.replace(",", " ").split() if isinstance(keys, str) else keys
            rows = [dict(zip(keys, row if len(keys) > 1 else [row], strict=True)) for row in rows]
            cases = [{**case, **row} for case in cases for row in rows]
    return cases


def _run(instance, name, mount, given):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        stack.enter_context(chdir(folder))
        values = {"tmp_path": folder, "monkeypatch": stack.enter_context(pytest.MonkeyPatch.context()), **given}
        values["mount"] = mount() if inspect.isfunction(mount) else mount

        def arguments(function):
            return {key: fixture(key) for key in inspect.signature(function).parameters}

        def fixture(key):
            if key not in values:
                function = inspect.unwrap(getattr(type(instance), key)).__get__(instance)
                if inspect.isgeneratorfunction(function):
                    values[key] = stack.enter_context(contextmanager(function)(**arguments(function)))
                else:
                    values[key] = function(**arguments(function))
            return values[key]

        test = getattr(instance, name)
        test(**arguments(test))
