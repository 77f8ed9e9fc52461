"""What share of the mutants of a built-in its contract suite rejects. Needs the dependency group `mutants`.

The operators are mutmut's. Each mutant replaces one function's code in a forked process, so no file is edited.
"""

import argparse
import ast
import contextlib
import difflib
import gc
import importlib
import json
import os
import random
import re
import signal
import sys
import tempfile
import types
from collections import Counter, defaultdict, namedtuple
from pathlib import Path
from time import monotonic

import coverage
import libcst as cst
import pytest
from _pytest.runner import runtestprotocol
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).resolve().parent.parent
P, F, T = "providers/par_providers/", "plugins/par_plugins/", "par_host/toolkit/"

KITS = {  # The suite as tests/ adopts it, a `-k` expression that chooses among its cases, and the source to mutate.
    "Storage": (
        "storage/test_contract.py::TestMemory storage/test_contract.py::TestSqlite",
        "",
        [P + "storage/memory.py", P + "storage/sqlite/__init__.py"],
    ),
    "Sessions": ("sessions/test_contract.py::TestLog", "not sqlite", [P + "sessions/*.py"]),
    "SessionQuery": ("queries/test_contract.py::TestQueries", "", [P + "queries/*.py"]),
    "Conversations": ("stores/test_conversations.py::TestLog", "memory", [P + "conversations/*.py"]),
    "State": ("stores/test_state.py::TestLog", "memory", [P + "state.py"]),
    "Memory": ("contracts/test_memory.py::TestSqlite", "", [P + "memory/*.py"]),
    "Events": ("contracts/test_events.py::TestBus", "", [P + "bus/*.py"]),
    "Signals": (
        "contracts/test_signals.py::TestStores",
        "memory or sqlite",
        [P + "signals.py", T + "stores/signals.py"],
    ),
    # The kits of features.
    "Plugin": (
        "contracts/test_plugin.py::TestBuiltIns",
        "",
        [F + "basic_tools/__init__.py", F + "retry.py", F + "timeout.py"],
    ),
    "ModelProvider": (
        "contracts/test_model_provider.py::TestOpenAI",
        "",
        [T + "models/chat_*.py", T + "models/errors.py"],
    ),
    "Loader": (
        "contracts/test_loader.py::TestBuiltIns",
        "",
        [F + f"documents/loaders/{name}.py" for name in ("text", "markdown", "html", "csv", "json", "files")],
    ),
    "Providers": ("contracts/test_providers.py::TestRegistry", "", [P + "model_registry/*.py"]),
    "Tools": ("contracts/test_tools.py::TestRegistry", "", [P + "tools/*.py"]),
    "Approvals": ("contracts/test_approvals.py::TestLog", "", [P + "approvals/*.py"]),
    "Mcp": ("contracts/test_mcp.py::TestMcp", "", [F + f"mcp/{name}.py" for name in ("service", "tools", "content")]),
    "Skills": ("skills/test_contract.py::TestSkills", "", [F + "skills/*.py"]),
    "Runs": ("contracts/test_runs.py::TestLog", "", [P + "runs/*.py"]),
    "Agents": ("contracts/test_agents.py::TestReact", "", [P + "react/*.py"]),
    "Tasks": ("contracts/test_tasks.py::TestEmbedded", "", [P + "tasks/*.py"]),
    "Workflows": ("contracts/test_workflows.py::TestEmbedded", "", [P + "workflows/*.py"]),
}
NEEDS_A_SERVER = re.compile("postgres|temporal")
UNSAFE = re.compile(r"\b(kill|killpg|terminate|send_signal|rmtree|unlink|rmdir|os\.remove|getaddrinfo)\b|base_url")
"""A function that signals a process, deletes a file or chooses a host is not mutated."""
LOGS = re.compile(r"(_?log(ger)?\.(debug|info|warning|error|exception)|warnings\.warn|.*\.add_note|cast)\(", re.I)
MESSAGE_FIRST = re.compile(r"ParError|check_name")
SQL = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE|CREATE|DROP|PRAGMA|WHERE|AND|OR|ORDER|JOIN|BEGIN|IN|IS|LIMIT)\b")
STRINGS = (cst.SimpleString, cst.FormattedString, cst.ConcatenatedString)

Mutant = namedtuple("Mutant", "path module function lines old new")


def is_wording(module, node):
    if isinstance(node, cst.Arg):
        return (node.keyword and node.keyword.value == "remedy") or is_wording(module, node.value)
    if not isinstance(node, STRINGS):
        return False
    text = module.code_for_node(node)
    return bool(re.search(r"[a-z}] [a-z]{2}|[a-z]{2} [a-z{]", text)) and not SQL.search(text)


def mutants_of(path):
    """Every mutant within a function, but for those of annotations, messages, log lines and the case of SQL."""
    module = cst.parse_module(path.read_text())
    places = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)

    messages = set()

    def walk(node, function, statement):
        if isinstance(node, (cst.Annotation, cst.Decorator)) or node in messages or is_wording(module, node):
            return
        if isinstance(node, cst.Call) and LOGS.match(module.code_for_node(node.func) + "("):
            return
        if isinstance(node, cst.FunctionDef) and not function:
            if UNSAFE.search(module.code_for_node(node)):
                return
            function = node
        if isinstance(node, (cst.BaseStatement, cst.ExceptHandler, cst.MatchCase)):
            statement = node
        parts = node.children
        if isinstance(node, cst.Call) and node.args and MESSAGE_FIRST.fullmatch(module.code_for_node(node.func)):
            messages.add(node.args[0])
        for kind, name, operator in mutation_operators if function else ():
            for new in operator(node) if isinstance(node, kind) else ():
                kept = new.children
                if any(part not in kept and (part in messages or is_wording(module, part)) for part in parts):
                    continue
                if name in ("string.lower", "string.upper") and SQL.search(node.value):
                    continue
                last = places[function if statement is function else node].end.line
                yield Mutant(path, module, function, range(places[statement].start.line, last + 1), node, new)
        for part in parts:
            yield from walk(part, function, statement)

    for mutant in walk(module, None, None):
        first = (mutant.function.decorators or [mutant.function])[0]
        yield mutant._replace(function=(mutant.function.name.value, places[first].start.line))


def install(mutant, source, functions):
    """Gives the live function the mutated code and defaults."""
    tree = ast.parse(source)
    codes = [compile(tree, str(mutant.path), "exec")]
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, types.CodeType))
    code = next(code for code in codes if (code.co_name, code.co_firstlineno) == mutant.function)
    definitions = (node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)))
    given = next(node.args for node in definitions if node.name == code.co_name and node.lineno >= code.co_firstlineno)

    def value(node, old):
        return node.value if isinstance(node, ast.Constant) else old

    if not (live := functions[str(mutant.path), *mutant.function]):
        raise LookupError(f"{code.co_name} is not loaded, so its mutant would pass for a survivor")
    for function in live:
        function.__code__ = code
        function.__defaults__ = tuple(map(value, given.defaults, function.__defaults__ or ())) or None
        for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
            if default:
                function.__kwdefaults__[argument.arg] = value(default, function.__kwdefaults__[argument.arg])


def forked(work, *arguments):
    """The exit code of `work` in a process group of its own, which ends with it."""
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            work(*arguments)
            os._exit(0)
        except BaseException as error:
            print(f"Could not run: {error!r}", file=OUT, flush=True)
        os._exit(2)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # Until it is reaped, no other process can get its id.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Campaign:
    """A pytest plugin that takes over once the cases are collected."""

    def __init__(self, options, paths, folder):
        self.options, self.paths, self.notes = options, paths, folder / "clean.json"
        self.mutated = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo:
            if not self.mutated or self.options.verbose:
                print(f"{item.name} failed: {call.excinfo.exconly()[:900]}", file=OUT, flush=True)
            os._exit(1)

    def run_clean(self, items):
        tracer = coverage.Coverage(data_file=None, config_file=False, include=[*map(str, self.paths)])
        seconds, covering = [], defaultdict(dict)
        tracer.start()
        for number, item in enumerate(items):
            tracer.switch_context(str(number))
            began = monotonic()
            runtestprotocol(item, log=False)
            seconds.append(monotonic() - began)
        tracer.stop()
        for path in map(str, self.paths):
            covering[path] = tracer.get_data().contexts_by_lineno(path)
        self.notes.write_text(json.dumps([seconds, covering, list(sys.modules)]))

    def run_mutant(self, mutant, source, functions, cases):
        self.mutated = True
        install(mutant, source, functions)
        for seconds, item in cases:  # Either timer ends the process. The second catches a busy loop sooner.
            signal.setitimer(signal.ITIMER_REAL, 4 + 6 * seconds)
            signal.setitimer(signal.ITIMER_PROF, 1.5 + 3 * seconds)
            runtestprotocol(item, log=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        options, items = self.options, session.items
        if not items or forked(self.run_clean, items):
            pytest.exit("The suite must pass before anything is mutated.", 1)
        seconds, covering, modules = json.loads(self.notes.read_text())
        for name in modules:  # What the cases import lazily is imported once, and no case has warmed a cache here.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        gc.unfreeze()  # The tests freeze what they import, which hides it from `get_objects`.
        functions = defaultdict(list)
        for each in gc.get_objects():
            if type(each) is types.FunctionType:
                functions[each.__code__.co_filename, each.__code__.co_name, each.__code__.co_firstlineno].append(each)
        mutants = [mutant for path in self.paths for mutant in mutants_of(path)]
        gc.freeze()

        def cases(mutant):
            numbers = {int(n) for line in mutant.lines for n in covering[str(mutant.path)].get(str(line), ()) if n}
            return [(seconds[n], items[n]) for n in sorted(numbers, key=seconds.__getitem__)]

        unreached = [mutant for mutant in mutants if not cases(mutant)]
        print(f"{len(items)} cases in {sum(seconds):.1f} s reach all but {len(unreached)} of {len(mutants)}:", file=OUT)
        for path in self.paths:
            if lines := sorted({mutant.lines[0] for mutant in unreached if mutant.path == path}):
                print(f"  {path.relative_to(ROOT)}:", *lines, file=OUT, flush=True)
        drawn = random.Random(options.seed).sample(mutants, min(options.size, len(mutants)))
        tally = Counter()
        for number, mutant in enumerate(drawn):
            if options.only and number not in options.only:
                continue
            source, chosen = mutant.module.deep_replace(mutant.old, mutant.new).code, cases(mutant)
            code = forked(self.run_mutant, mutant, source, functions, chosen) if chosen else 0
            verdict = {0: "survived", 1: "rejected", 2: "invalid"}.get(code, "hung")
            tally[verdict] += 1
            if verdict != "rejected":
                place = f"{mutant.path.relative_to(ROOT)}:{mutant.lines[0]} {mutant.function[0]}"
                diff = difflib.unified_diff(mutant.module.code.splitlines(), source.splitlines(), n=0, lineterm="")
                print(
                    f"#{number} {verdict} {len(chosen)} cases: {place}", *list(diff)[3:], sep="\n", file=OUT, flush=True
                )
        caught, total = tally["rejected"] + tally["hung"], tally.total() - tally["invalid"]
        share = f"{caught} of {total} rejected ({caught / max(total, 1):.0%}), {tally['hung']} of them by a timeout"
        print(f"{options.kit}Contract, seed {options.seed}: {share}", file=OUT, flush=True)
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", choices=KITS, type=lambda name: name.removesuffix("Contract"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=40, help="0 only lists the lines that no case reaches")
    parser.add_argument("--only", type=int, nargs="+", help="run only the mutants of the sample with these numbers")
    parser.add_argument("--verbose", action="store_true", help="say which case rejected each mutant")
    options = parser.parse_args()
    suites, expression, patterns = KITS[options.kit]
    paths = [
        path for pattern in patterns for path in sorted(ROOT.glob(pattern)) if not NEEDS_A_SERVER.search(path.name)
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), open(os.dup(1), "w") as OUT:
        arguments = [f"{ROOT}/tests/{suite}" for suite in suites.split()]
        arguments += ["--all", "-qq", "-k", expression, "-o", "timeout=0", f"--basetemp={folder}/cases"]
        arguments += [f"-pno:{name}" for name in ("cacheprovider", "xdist", "hypothesispytest", "schemathesis")]
        sys.exit(pytest.main(arguments, [Campaign(options, paths, Path(folder))]))
