"""Has the operating system confine a command, through bubblewrap."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from par_host import BashCommand, ParError
from par_host.toolkit import Workspace
from par_plugins.bash.process import Processes
from par_plugins.bash.sockets import FILTER
from par_plugins.bash.supervisor import HANDED

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/run/systemd/resolve")
"""All that a tenant sees of the machine, apart from the folders on PATH."""
UNSEARCHED = (".git", "node_modules", ".venv", "__pycache__")


class Bubblewrap:
    def __init__(self, home: Path, processes: Processes, *, writable: bool, network: bool, sockets: bool) -> None:
        self._home, self._processes = home.resolve(), processes
        self._writable, self._network = writable, network
        self._filter = b"" if sockets else FILTER
        self._program: str | None = None

    async def confine(self, workspace: Workspace, command: BashCommand) -> tuple[BashCommand, bytes]:
        """The command to run, and the bytes to hand it."""
        self._program = self._program or await self._find(workspace, command)
        options = await asyncio.to_thread(self._options, workspace, command)
        return replace(command, argv=(self._program, *options, *command.argv)), self._filter

    async def _find(self, workspace: Workspace, command: BashCommand) -> str:
        """Try it once, since its own failure would look like a command's."""
        if not (found := shutil.which("bwrap")):
            raise _unusable("there is no `bwrap` on PATH")
        program = os.path.realpath(found)
        if any(program.startswith(os.path.join(root, "")) for root in workspace.roots):
            raise _unusable(f"{program} is inside the workspace, where it could be replaced")
        argv = (program, *await asyncio.to_thread(self._options, workspace, command), "/bin/sh", "-c", ":")
        trial = await self._processes.run(replace(command, argv=argv, timeout=30), self._filter)
        if trial.exit_code != 0:
            raise _unusable(trial.stderr.strip().rstrip(".")[:500] or "`bwrap` failed")
        return program

    def _options(self, workspace: Workspace, command: BashCommand) -> list[str]:
        options = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL", *["--share-net"] * self._network]
        if self._filter:
            options += ["--seccomp", str(HANDED)]
        # A mount covers those above it, so they are made from the top down.
        for path, kind in sorted(self._mounts(workspace, command).items()):
            if kind == "empty":
                options += ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
            else:
                options += [kind, str(path), str(path)] if "bind" in kind else [kind, str(path)]
        options += ["--remount-ro", "/proc", "--setenv", "TMPDIR", "/tmp"]
        return [*options, "--chdir", str(command.cwd), "--"]

    def _mounts(self, workspace: Workspace, command: BashCommand) -> dict[Path, str]:
        roots, hidden = workspace.roots, {*workspace.hidden, *_secrets(workspace)}
        mounts = {Path("/"): "--ro-bind"}
        if workspace.stand_ins:
            theirs = {self._home, *workspace.stand_ins} - {Path("/")}
            programs = [Path(folder) for folder in os.get_exec_path(command.env)]
            programs = [folder for folder in programs if not any(map(folder.resolve().is_relative_to, theirs))]
            seen = [*map(Path, SYSTEM), *programs]
            mounts = {path: "--ro-bind-try" for path in seen if not any(other in path.parents for other in seen)}
            hidden |= theirs
        mounts |= {Path("/tmp"): "empty", Path("/dev"): "--dev", Path("/proc"): "--proc"}
        if not self._network and os.path.isdir("/run"):
            mounts[Path("/run")] = "empty"  # This hides the sockets of the system's services.
        mounts |= dict.fromkeys(roots, "--bind" if self._writable else "--ro-bind")
        # A mount cannot be renamed, so no command can move a store out of hiding, or put a link in a root's place.
        fixed = {folder for path in (*workspace.stores, *workspace.stand_ins, *roots) for folder in path.parents}
        for path in sorted(hidden | fixed):
            above = next((mounts[folder] for folder in path.parents if folder in mounts), "empty")
            if path in roots:
                mounts[path] = "empty" if workspace.hides(path) else mounts[path]
            elif path in hidden and "bind" in above and path.exists():
                mounts[path] = "empty"
            elif above == "--bind" and path.is_dir():
                mounts[path] = above
        return mounts


def _secrets(workspace: Workspace) -> Iterator[Path]:
    """Each `.par` and `.env` in the roots, at any depth."""
    for root in workspace.roots:
        for parent, folders, files in os.walk(root):
            for path in (Path(parent, name) for name in (*folders, *files) if Workspace.PRIVATE.match(name)):
                yield Path(os.path.realpath(path))
            folders[:] = [name for name in folders if name not in UNSEARCHED and not Workspace.PRIVATE.match(name)]


def _unusable(cause: str) -> ParError:
    return ParError(
        f"The bubblewrap sandbox cannot be used: {cause}. The command was not run.",
        category="unsupported",
        code="sandbox_unavailable",
        remedy="Install bubblewrap, on a Linux system that allows user namespaces. "
        'With `sandbox = "none"` a command can reach all that the host can.',
    )
