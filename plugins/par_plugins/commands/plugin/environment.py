"""A throwaway virtual environment, in which the name par-host can only mean the running one.

Every install names a local wheel of it, and every installer call is constrained to that wheel's unique version. So
whoever asks for par-host (the plugin, a dependency or a build, with any extras or version) gets that or a conflict.
"""

import asyncio
import os
import shutil
import signal
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from par_host import capabilities
from par_plugins.commands.plugin import this_host

# These would let in code, or test options, from outside.
_UNSET = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONWARNINGS",
    "PYTEST_",
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_USER",
    "UV_OVERRIDE",
)


@dataclass(frozen=True)
class Outcome:
    ok: bool
    output: str


class Environment:
    def __init__(self, work: Path) -> None:
        self.uv = shutil.which("uv")
        self._work, self._folder = work, work / "venv"
        self._scripts = sysconfig.get_path("scripts", "venv", {"base": str(self._folder)})
        version = this_host.unique_version()
        self._host = this_host.pack(work, version).as_uri()
        # As URLs, since both installers split some lists of paths at spaces.
        self._only_this_wheel = self._constraints("wheel.txt", [f"par-host @ {self._host}"])
        # An older pip crashes where a URL constraint meets an extra.
        self._only_this_version = self._constraints("version.txt", [f"par-host=={version}"])
        self._same_versions = self._constraints("versions.txt", this_host.pins())

    @property
    def python(self) -> str:
        return shutil.which("python", path=self._scripts) or str(Path(self._scripts, "python"))

    async def create(self) -> Outcome:
        if self.uv:
            return await self.run(self.uv, "venv", "--no-project", "--python", sys.executable, self._folder)
        return await self.run(sys.executable, "-I", "-m", "venv", self._folder)

    async def build(self, source: Path, into: Path) -> Outcome:
        if self.uv:
            return await self.run(self.uv, "build", *self._uv_options(), "--wheel", "--out-dir", into, source)
        return await self.run(
            self.python, "-I", "-m", "pip", "wheel", "--no-deps", "-f", self._work, "-w", into, source
        )

    async def install(self, requirement: str, *, host: str = "par-host") -> Outcome:
        wanted = ("--constraint", self._same_versions, f"{host} @ {self._host}", requirement)
        if self.uv:
            return await self.run(self.uv, "pip", "install", *self._uv_options(), *wanted)
        return await self.run(self.python, "-I", "-m", "pip", "install", "--no-compile", *wanted)

    async def run(self, *command: str | Path, cwd: Path | None = None) -> Outcome:
        """Run a program to its end. What it started ends with it, also on cancellation."""
        grouped = capabilities.has("process_groups")
        with tempfile.TemporaryFile(dir=self._work) as output:  # a pipe would stay open in a server that a test left
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd,
                env=self._variables(),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=grouped,
            )
            try:
                await process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL) if grouped else process.kill()
                await process.wait()
            output.seek(0)
            return Outcome(process.returncode == 0, output.read().decode(errors="replace"))

    def _constraints(self, name: str, lines: list[str]) -> str:
        path = self._work / name
        path.write_text("\n".join(lines), encoding="utf-8")
        return path.as_uri()

    def _uv_options(self) -> tuple[str, ...]:
        return ("--python", self.python, "--no-sources", "--build-constraints", self._only_this_wheel)

    def _variables(self) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_UNSET)}
        for name in ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"):  # which one reaches a build depends on pip's version
            variables[name] = self._only_this_version
        path = os.pathsep.join([self._scripts, *os.get_exec_path()])
        return variables | {"PATH": path, "VIRTUAL_ENV": str(self._folder), "NO_COLOR": "1"}
