"""The code in README.md and docs/ runs, and their links lead somewhere.

Each page runs in a process and an empty folder of its own, block by block:

- ```toml is a composition, laid over the defaults. It must have no faults, and is not started.
- ```python is run, with top-level await. The blocks of a page share one namespace and one event loop.
- A block whose first line is a comment that names a file (`# myapp.py`) is written there instead. A composition
  among them is checked once the file blocks next to it are written too.
- In ```console, each `$ ` line that calls `par` must exit 0. Output is not compared. ```sh is never run.
"""

import ast
import asyncio
import inspect
import os
import re
import socket
import subprocess
import sys
import textwrap
import tomllib
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *(?P<fence>`{3,})(?P<language>\w*).*\n(?P<code>(?s:.*?))^ *(?P=fence) *$", re.MULTILINE)
RUNNABLE = re.compile(r"```(toml|python|console)")
FILE_NAME = re.compile(r"# *((?:[\w-]+/)*[\w.-]*\.\w+) *\n")
PAR_LINE = re.compile(r"^\$ ((?:.*[|&] *)?(?:\w+=\S* +)*par\b(?:.*\\\n)*.*)", re.MULTILINE)
NOT_COMPOSITIONS = {"pyproject.toml", "ruff.toml"}


def each_page(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.relative_to(ROOT).as_posix())


def run_page(page):
    """This part runs in the page's own process."""
    from par_host import Host

    text = page.read_text(encoding="utf-8")
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0] = os.getcwd()
    unchecked = []

    def check_compositions():
        while unchecked:
            Host.from_file(unchecked.pop())

    with asyncio.Runner() as runner:
        for block in FENCE.finditer(text):
            language, code = block["language"], textwrap.dedent(block["code"])
            line = text.count("\n", 0, block.start("code"))
            print(f"-- {page.name}:{line}", flush=True)
            if language != "console" and (named := FILE_NAME.match(code)):
                path = Path(named[1])
                if path in unchecked:
                    check_compositions()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(code, encoding="utf-8")
                sys.path_importer_cache.clear()
                if path.suffix == ".toml" and path.name not in NOT_COMPOSITIONS:
                    unchecked.append(path)
            elif language == "toml":
                unchecked.append(Path(f"line-{line}.toml"))
                unchecked[-1].write_text(code, encoding="utf-8")
            elif language == "python":
                check_compositions()
                compiled = compile("\n" * line + code, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(result := eval(compiled, vars(module))):
                    runner.run(result)
            elif language == "console":
                check_compositions()
                for command in PAR_LINE.findall(code):
                    subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True)
        check_compositions()


def failure_of(page):
    """What went wrong on a page, or nothing."""
    with socket.socket() as refusing:  # as the proxy, it keeps an example that forgets the mock off the network
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        env = {
            **os.environ,
            **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy),
            "HF_HUB_OFFLINE": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONWARNINGS": "error",
        }
        done = subprocess.run([sys.executable, __file__, page], env=env, input="", capture_output=True, text=True)
    # A warning raised in a finalizer, as for an unclosed file, changes no exit code.
    return done.stdout + done.stderr if done.returncode or "Exception ignored" in done.stderr else ""


def broken_links(page):
    def prose(path):
        return FENCE.sub("", path.read_text(encoding="utf-8"))

    def anchors(path):
        headings = re.findall(r"^#+ +(.*)", prose(path), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}

    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if ":" not in name and not (
            target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))
        ):
            broken.append(link)
    return broken


@each_page(page for page in PAGES if RUNNABLE.search(page.read_text(encoding="utf-8")))
@pytest.mark.real
def test_the_code_runs(page):
    failure = failure_of(page)
    assert not failure, failure


@each_page(PAGES)
def test_the_links_resolve(page):
    assert broken_links(page) == []


def test_the_examples_links_resolve():
    assert [link for page in ROOT.glob("examples/*/README.md") for link in broken_links(page)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.real
def test_the_readmes_refund_is_made_once():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    script, shown = (block["code"] for block in FENCE.finditer(readme) if "refund.py" in block["code"])
    Path("refund.py").write_text(script)
    first, second = (subprocess.run([sys.executable, "refund.py"], capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, second.returncode) == (-9, 0)
    assert shown.endswith(f"goes on\n{second.stdout}$ cat payments.txt\n{Path('payments.txt').read_text()}")
    assert Path("payments.txt").read_text() == "refunded A7\n"


def test_the_tables_name_only_flags_that_exist():
    sources = [*(ROOT / "par_host").rglob("*.py"), *(ROOT / "plugins").rglob("*.py"), *ROOT.glob("benchmarks/*.py")]
    known = set(re.findall(r'"(--[a-z-]+)"', "".join(path.read_text(encoding="utf-8") for path in sources)))
    usages = [re.findall(r"^\| `([^`]*)`", page.read_text(encoding="utf-8"), re.MULTILINE) for page in PAGES]
    named = {flag for page in usages for usage in page for flag in re.findall(r"--[a-z][a-z-]*", usage)}
    assert "--status" in named
    assert named - known == set()


def test_the_table_of_extras_is_whole():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    table = (ROOT / "docs/quickstart.md").read_text(encoding="utf-8").split("\n## Extras\n")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `([\w-]+)` \|", table, re.MULTILINE)) == set(extras)


@pytest.mark.parametrize(
    ("blocks", "said"),
    [
        ("```toml\n# compose.toml\n[plugins.retyr]\n```", "plugins.retyr"),
        ("```python\nimport warnings\n```\n```python\nasync def f(): warnings.warn('old')\nawait f()\n```", "old"),
        ("```console\n$ par rnu\n```", "Did you mean 'run'?"),
    ],
    ids=["toml", "python", "console"],
)
def test_a_wrong_example_fails(blocks, said, tmp_path):
    (tmp_path / "page.md").write_text(blocks)
    assert said in failure_of(tmp_path / "page.md")


def test_a_wrong_link_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `par` call\n[a](#the-par-call) [b](page.md#gone) [c](gone.md) [d](https://example.com/x)")
    assert broken_links(page) == ["page.md#gone", "gone.md"]


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
