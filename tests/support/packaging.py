"""Clean installs, for tests marked `real`. Each takes pytest's `tmp_path_factory`; two are made only once."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import wraps
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def call(*command, check=True, env=None, **settings):
    """Run a program that cannot see this checkout."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    settings.setdefault("input", "")
    done = subprocess.run(command, capture_output=True, text=True, env=inherited | (env or {}), **settings)
    assert not (check and done.returncode), f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


@dataclass(frozen=True)
class Venv:
    folder: Path

    def run(self, program, *words, **settings):
        return call(self.folder / "bin" / program, *words, **settings)

    def install(self, *requirements):
        call(UV, "pip", "install", "--quiet", "--python", self.folder, *requirements)
        return self


def pip_venv(factory, requirement):
    """As the README has a user do it."""
    venv = Venv(factory.mktemp("venv"))
    call(sys.executable, "-m", "venv", venv.folder)
    venv.run("pip", "install", "--quiet", requirement)
    return venv


def uv_venv(factory, *requirements, constraints=ROOT / "constraints.txt"):
    """Many times quicker, from uv's cache."""
    venv = Venv(factory.mktemp("venv"))
    call(UV, "venv", "--no-project", "--python", sys.executable, venv.folder)
    return venv.install("--constraint", constraints.as_uri(), *requirements)


def fresh_clone(factory):
    """The working tree as a repository of its own, without what git ignores, such as a stale build/."""
    folder = factory.mktemp("clone")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        call(*git, *step)
    return folder


def _once(make):
    """For the whole session, which a fixture imported into each test module would not be."""
    made = []

    @wraps(make)
    def get(factory):
        if not made:
            made.append(make(factory))
        return made[0]

    return get


@_once
def built_wheel(factory):
    """Built from the source distribution, so that a file missing from either shows."""
    folder = factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--installer", "uv", "--outdir", folder, fresh_clone(factory))
    [wheel] = folder.glob("*.whl")
    return wheel


@_once
def wheel_venv(factory):
    """The wheel with no extra. It is shared, so to install more use `uv_venv`."""
    return pip_venv(factory, built_wheel(factory))
