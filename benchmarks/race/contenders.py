"""Who races, and the virtual environment that each runs in."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import HERE

ROOT = HERE.parents[1]
OUTPUT = ROOT / ".race"
VENVS = Path(os.environ.get("RACE_VENVS") or OUTPUT / "venvs").absolute()
SOURCES = ["pyproject.toml", "README.md", "par_host", "par_host_pytest", "plugins", "providers"]
UV = shutil.which("uv") or shutil.which("uv", path=ROOT / ".venv/bin")


@dataclass(frozen=True)
class Entry:
    label: str
    venv: str  # its folder in VENVS, and its file in pins/
    packages: tuple[str, ...]  # those whose versions are reported


CONTENDERS = {
    "par": Entry("par", "par", ("par-host",)),
    "openai_agents": Entry("openai-agents", "openai_agents", ("openai-agents", "openai")),
    "langgraph": Entry(
        "LangGraph",
        "langgraph",
        ("langgraph", "langchain", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres"),
    ),
    "pydantic_ai": Entry("Pydantic AI", "pydantic_ai_harness", ("pydantic-ai-slim", "pydantic-ai-harness")),
    "agno": Entry("Agno", "agno", ("agno",)),
    "dbos": Entry("DBOS", "dbos", ("dbos",)),
    "pydantic_ai_dbos": Entry("Pydantic AI on DBOS", "dbos", ("pydantic-ai-slim", "dbos")),
    "floor": Entry("bare httpx", "floor", ("httpx",)),
}
FIELD = ["par", "openai_agents", "langgraph", "pydantic_ai", "agno"]
DURABLE_FIELD = ["par", "dbos", "langgraph", "pydantic_ai_dbos"]
PEERS = [name for name in CONTENDERS if name not in ("par", "floor")]


def interpreters(names: Sequence[str], overrides: Sequence[str]) -> dict[str, str]:
    """Each contender's Python: that of a NAME=PATH override, else that of its environment, brought up to date."""
    given = dict(override.split("=", 1) for override in overrides)
    try:
        return {name: os.path.abspath(given[name] if name in given else set_up(name)) for name in names}
    except subprocess.CalledProcessError as error:
        sys.exit(f"The set-up failed: {error} Mend the cause above, or pass --python NAME=PATH.")


def set_up(name: str) -> Path:
    venv = VENVS / CONTENDERS[name].venv
    python = venv / "bin/python"
    pins, installed = HERE / "pins" / f"{venv.name}.txt", venv / "pins.txt"
    if python.exists() and installed.exists() and installed.read_text() == pins.read_text():
        return python
    print(f"Setting up {name} in {venv}.", file=sys.stderr)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    if name != "par":
        installed.unlink(missing_ok=True)
        install(python, "-r", pins)
        shutil.copy(pins, installed)
        return python
    # Built from a copy, since setuptools would put in the wheel whatever an earlier build left in the checkout.
    with tempfile.TemporaryDirectory() as copy:
        for source in SOURCES:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, Path(copy, source))
        install(python, "-c", ROOT / "constraints.txt", f"{copy}[postgres]")
    return python


def install(python: Path, *arguments: str | Path) -> None:
    """With bytecode compiled, so that no cold start pays for that."""
    uv = [UV, "pip", "install", "--python", python, "--exact", "--compile-bytecode"]
    pip = [sys.executable, "-m", "pip", "--python", python, "install"]
    subprocess.run([*(uv if UV else pip), "--quiet", *arguments], check=True, stdout=sys.stderr)


def versions(name: str, python: str) -> dict[str, str]:
    script = (
        "import json, platform, sys; from importlib.metadata import version;"
        "print(json.dumps({name: version(name) for name in sys.argv[1:]} | {'Python': platform.python_version()}))"
    )
    return json.loads(subprocess.check_output([python, "-I", "-c", script, *CONTENDERS[name].packages]))
