"""The MCP project's own servers and conformance suite, for tests marked `real`."""

import runpy

from support.packaging import ROOT


def npm_program(name):
    """Its command line."""
    found = runpy.run_path(str(ROOT / "scripts" / "environment.py"))["find_npm_program"](name)
    if found is None:
        raise RuntimeError(f"{name} is not installed. `scripts/test --all` installs it.")
    return found
