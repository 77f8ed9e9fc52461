import re
import shlex
import signal
from pathlib import Path

import pytest

from support.cli import HOSTILE, par, par_process, par_terminal
from support.teller import TELLER, ledger, until

WORKFLOWS = """
[plugins.basic_tools]

[workflows.echo]
description = "Says it back."
steps = [{ id = "say", agent = "assistant", prompt = "{{text}}" }]

[workflows.divide]
steps = [{ id = "sum", tool = "calculator", args = { expression = "6 / {{by}}" } }]

[workflows.refund]
steps = [
  { id = "both", parallel = [
    { id = "ask", approval = "Refund {{price}}?", roles = ["manager"] },
    { id = "pay", tool = "pay", args = { what = "fee" } },
  ] },
  { agent = "assistant", prompt = "{{pay}}" },
]

[workflows.slow]
steps = [{ id = "wait", tool = "slow", args = { what = "go" } }, { agent = "assistant", prompt = "done" }]
"""
RISKY = """
import asyncio
from pathlib import Path
from par_host import plugin

@plugin(requires=["tools"])
def risky(ctx):
    @ctx.tools.register
    async def ship() -> str:
        "Not idempotent."
        with Path("ledger").open("a") as file:
            print("shipped", file=file)
        while not Path("go").exists():
            await asyncio.sleep(0.02)
        return "sent"
"""
SHIP = """
[plugins.risky]
use = "risky:risky"

[workflows.ship]
steps = [{ id = "all", steps = [{ id = "send", tool = "ship" }] }]
"""


@pytest.fixture(autouse=True)
def composition(empty_directory):
    Path("compose.toml").write_text(TELLER + WORKFLOWS)


def define(text):
    Path("compose.toml").write_text(TELLER + WORKFLOWS + text)


def offered(outcome, word):
    """The commands that it printed, as a shell would split them."""
    return [shlex.split(line)[1:] for line in re.findall(r"par (?:workflow|approvals) .*", outcome.err) if word in line]


def test_the_output_goes_to_stdout_and_the_steps_to_stderr():
    done = par("workflow", "run", "echo", "--input", "text=a=b", "--run-id", "r1")
    assert (done.code, done.out) == (0, "Heard a=b\n")
    assert re.fullmatch(r"\[run\] r1\n\[step\] say: agent assistant\n\[step\] say completed \(.* s\)\n", done.err)
    again = par("workflow", "resume", "r1", "--json").json
    assert (again["run_id"], again["status"], again["output"]) == ("r1", "completed", "Heard a=b")


def test_an_input_is_json_unless_that_would_lose_something():
    values = {"20": 20, "1.5": 1.5, "true": True, "null": None, '"20"': "20", '[1, {"a": 2.50}]': [1, {"a": 2.5}]}
    texts = ["", "007", "1.10", "1e5", "-0", " 7", "NaN", "[1e999]", "[0.12345678901234567890]", '{"a":1,"a":2}']
    values |= {text: text for text in [*texts, "9" * 5000, "[" * 5000, "héllo"]}
    names = [f"v{n}" for n in range(len(values))]
    define(f"[workflows.take]\ninputs = {names}\nsteps = [{{ agent = 'assistant', prompt = 'hi' }}]")
    words = [f"--input={name}={text}" for name, text in zip(names, values, strict=True)]
    assert par("workflow", "run", "take", "--run-id", "r1", *words).code == 0
    stored = par("sessions", "show", "r1", "--json").json["events"][0]["data"]["inputs"]
    assert [stored[name] for name in names] == list(values.values())


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run ecoh", "Did you mean 'echo'?"),
        ("run echo", "text"),
        ("run echo --input text", "KEY=VALUE"),
        ("run echo --input text=a --input text=b", "twice"),
        ("run echo --input text=a --run-id=", "run id"),
        ("run echo --input text=a --set workflows.echo.steps=[{tool='absent'}]", "absent"),
        ("resume gone", "no workflow run"),
        ("status gone", "no workflow run"),
        ("cancel gone", "no workflow run"),
        ("resolve gone step retry", "no workflow run"),
        ("list --limit 0", "1 or more"),
    ],
)
def test_a_wrong_call_exits_2_and_starts_nothing(line, said):
    outcome = par("workflow", *line.split(" "), "--json")
    assert (outcome.code, list(outcome.json)) == (2, ["error"])
    assert said in outcome.err
    assert par("workflow", "list", "--json").json == []


def test_a_failed_run_exits_1_with_its_error():
    for words in (("run", "divide", "--input", "by=0", "--run-id", "r1"), ("resume", "r1")):
        failed = par("workflow", *words, "--json")
        assert (failed.code, failed.json["run_id"], failed.json["status"]) == (1, "r1", "failed")
        assert failed.json["error"]["step"] == "sum"
    assert "workflow ends (failed, sum)" in par("sessions", "show", "r1").out


def test_the_printed_commands_take_a_waiting_run_to_its_end():
    Path("compose.toml").rename("my flows.toml")
    waiting = par("workflow", "run", "refund", "--input", "price=5", "--run-id=-r 1", "--json", "-c", "my flows.toml")
    assert (waiting.code, waiting.json["status"], waiting.json["output"]) == (3, "waiting", None)
    assert {approval["tool"] for approval in waiting.json["approvals"]} == {"refund/both.ask", "pay"}
    [resume] = offered(waiting, "resume")
    assert par(*resume).code == 3
    assert offered(par("resume", "-c", "my flows.toml", "--", "-r 1"), "resume") == [resume]
    for words in offered(waiting, "approvals approve"):
        assert offered(par(*words), "resume") == [resume]
    assert par(*resume).out == "Heard paid fee\n"
    assert ledger() == ["paid fee"]


def test_runs_are_listed_shown_and_cancelled_within_their_scope():
    par("workflow", "run", "echo", "--input", f"text={HOSTILE}", "--run-id", "r1")
    par("workflow", "run", "refund", "--input", "price=5", "--run-id", "r2", "--scope", "acme")

    def listed(*options):
        return [line.split()[0] for line in par("workflow", "list", *options).out.splitlines()[1:]]

    assert listed() == ["r2", "r1"]
    assert listed("--scope", "acme") == listed("--status", "waiting") == listed("--limit", "1") == ["r2"]
    assert listed("--definitions") == ["echo", "divide", "refund", "slow"]
    assert not {"\x1b", "\x9b"} & set(par("workflow", "status", "r1").out)
    shown = par("workflow", "status", "r2")
    assert re.search(
        r"\nboth +waiting +parallel\n  both.ask +waiting +approval\n  both.pay +waiting +tool pay", shown.out
    )
    assert len(offered(shown, "approvals approve")) == 2
    assert [step["depth"] for step in par("workflow", "status", "r2", "--json").json["steps"]] == [0, 1, 1]

    assert par("workflow", "cancel", "r2", "--scope", "other").code == 2
    assert par("workflow", "cancel", "r2", "--json").json["status"] == "cancelled"
    assert "Nothing changed" in par("workflow", "cancel", "r1").err
    resumed = par("workflow", "resume", "r2", "--json")
    assert (resumed.code, resumed.json["status"], resumed.json["error"]["category"]) == (1, "cancelled", "cancelled")


def test_the_sessions_of_a_run_read_as_prose():
    par("workflow", "run", "divide", "--input", "by=2", "--run-id", "r1")
    assert 'workflow starts (divide)\n      | {"by": 2}' in par("sessions", "show", "r1").out
    [step] = par("sessions", "show", "r1", "--json").json["descendants"]
    shown = par("sessions", "show", step["id"]).out
    assert "step starts (sum, tool, calculator)" in shown
    assert "step ends (completed)\n      | 3" in shown
    assert offered(par("resume", step["id"]), "resume") == [["workflow", "resume", "r1"]]


def test_a_run_of_many_steps_names_only_its_first_descendants():
    step = "{ tool = 'calculator', args = { expression = '1' } },"
    define(f"[workflows.many]\nsteps = [{step * 12}]")
    par("workflow", "run", "many", "--run-id", "r1")
    assert re.search(r"Descendants +(step_\w+, ){10}and 2 more\n", par("sessions", "show", "r1").out)


def test_the_graph_has_every_path_and_keeps_text_as_text():
    define("""
[workflows.all]
steps = [
  { when = "x > 1", then = { approval = "\\"] --> <b>`a`</b> %%{init}%% #35;" } },
  { parallel = [{ workflow = "slow" }, { map = [1], each = { tool = "pay" } }] },
  { loop = { tool = "wire", on_failure = { agent = "assistant", prompt = "hi" } }, max_rounds = 2 },
]""")
    chart = par("workflow", "graph", "all").out
    nodes = dict(re.findall(r'(?m)^    (n\d+)[(\[{]+"((?:[\w ,.?]|#\d+;)*)"[)\]}]+$', chart))
    arrows = re.findall(r'(?m)^    (n\d+) -->(?:\|"([\w ]+)"\|)? (n\d+)$', chart)
    assert len(nodes) + len(arrows) + 1 == len(chart.splitlines())
    text = {node: re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for node, label in nodes.items()}
    ask, loop = 'approval "] --> <b>`a`</b> %%{init}%% #35;', "loop, at most 2 times"
    assert {(text[a], label, text[b]) for a, label, b in arrows} == {
        ("all", "", "when x > 1"),
        ("when x > 1", "yes", ask),
        ("when x > 1", "no", "parallel"),
        (ask, "", "parallel"),
        ("parallel", "", "workflow slow"),
        ("parallel", "", "map [1]"),
        ("map [1]", "each item", "tool pay"),
        ("tool pay", "", "collect"),
        ("workflow slow", "", "join"),
        ("collect", "", "join"),
        ("join", "", loop),
        (loop, "", "tool wire"),
        ("tool wire", "on failure", "agent assistant"),
        ("tool wire", "", "last round?"),
        ("agent assistant", "", "last round?"),
        ("last round?", "again", loop),
        ("last round?", "done", "end"),
    }


@pytest.mark.real
@pytest.mark.parametrize(
    ("resumed_first", "verdict", "code", "output", "calls"),
    [(False, "skip", 0, None, 1), (False, "retry", 0, "sent", 2), (True, "fail", 1, None, 1)],
)
def test_a_step_that_a_kill_cut_off_is_resolved(resumed_first, verdict, code, output, calls, monkeypatch):
    define(SHIP)
    Path("risky.py").write_text(RISKY)
    monkeypatch.syspath_prepend(Path.cwd())
    with par_process("workflow", "run", "ship", "--run-id", "r1", env={"PYTHONPATH": f".:{Path(__file__).parents[1]}"}):
        until(lambda: ledger() == ["shipped"])
    Path("go").touch()
    words = ["workflow", "resolve", "r1", "send", verdict]
    if resumed_first:
        [words] = offered(par("workflow", "resume", "r1"), f"all.send {verdict}")
    assert par("workflow", "resolve", "r1", "all", verdict).code == 2
    [resume] = offered(par(*words), "resume")
    assert ledger() == ["shipped"]
    ended = par(*resume, "--json")
    assert (ended.code, ended.json["output"], len(ledger())) == (code, output, calls)


@pytest.mark.real
def test_ctrl_c_says_how_to_go_on_and_a_worker_does():
    with par_terminal("workflow", "run", "slow", "--run-id", "r1") as terminal:
        terminal.expect("[step] wait: tool slow")
        terminal.type("\x03")
        terminal.expect("Go on with: par workflow resume r1")
        Path("go").touch()
        assert terminal.process.wait(timeout=30) == 128 + signal.SIGINT
    with par_terminal("worker") as worker:
        worker.expect("[workflow] r1 taken up (slow)")
        worker.expect("[workflow] r1 completed")
    assert ledger() == ["began", "ended"]


@pytest.mark.real
def test_a_terminal_is_asked_and_the_run_goes_on():
    with par_terminal("workflow", "run", "refund", "--input", "price=5", "--role", "manager") as terminal:
        for _ in range(2):
            terminal.expect("[l]ater? ")
            terminal.type("a\n")
        terminal.expect("Heard paid fee")
        assert terminal.process.wait(timeout=30) == 0
