import os
import signal
from pathlib import Path

import pytest

from support.cli import par, par_child, par_process, wait_for

NESTED = '''"""Show what arrived."""
def configure(parser):
    show = parser.add_subparsers(required=True).add_parser("show")
    show.add_argument("words", nargs="*")
    show.add_argument("--json", action="store_true")

async def run(invocation):
    invocation.print_json({"words": invocation.args.words, "files": invocation.files, "set": invocation.overrides})
'''


def command(install, body):
    source = (
        "from par_host import ParError\n"
        "def configure(parser): parser.add_argument('--json', action='store_true')\n"
        f"async def run(invocation): {body}\n"
    )
    install("[par_host.commands]\nacme = acme", {"acme.py": source})


@pytest.fixture
def nested(install):
    install("[par_host.commands]\nacme = acme", {"acme.py": NESTED})


def test_shared_options_accumulate_from_anywhere(nested):
    line = "-c a --set x=1 acme -c b --set=y=two show one -c c two --set x=3 -- -c"
    assert par(*line.split()).json == {
        "words": ["one", "two", "-c"],
        "files": ["a", "b", "c"],
        "set": {"x": 3, "y": "two"},
    }


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("false", False),
        ("0.5", 0.5),
        ('["a", "#b"]', ["a", "#b"]),
        ('"7"', "7"),
        ("openai/gpt-5", "openai/gpt-5"),
        ("a=b", "a=b"),
        ("", ""),
        ("C:\\data", "C:\\data"),
        ("7 #1 fan", "7 #1 fan"),
        ("1\nother = 2", "1\nother = 2"),
    ],
)
def test_a_set_value_is_toml_or_else_a_string(nested, text, value):
    assert par("acme", "show", "--set", f"key={text}").json["set"] == {"key": value}


def test_tables_set_twice_merge(nested):
    assert par("acme", "show", "--set", "t={a=1,b=1}", "--set", "t={b=2}").json["set"] == {"t": {"a": 1, "b": 2}}


def test_a_commands_overrides_lie_over_the_users(install, staged):
    host = "invocation.host({'plugins.retry.max_attempts': 7})"
    command(install, f"invocation.print_json(next(m.config for m in {host}.mounts if m.name == 'retry'))")
    config = par("acme", "--set", "plugins.retry.max_attempts=2", "--set", "plugins.retry.max_delay=1").json
    assert (config["max_attempts"], config["max_delay"]) == (7, 1)


def test_help_imports_no_command_and_survives_broken_ones(install):
    trap = "open('imported', 'w').close()\nraise RuntimeError('boom')"
    install(
        "[par_host.commands]\ntrap = acme.trap\ngarbled = acme.garbled\nabsent = acme_absent.command",
        {"acme/__init__.py": trap, "acme/trap.py": f'"""Spring it.\n\nMore."""\n{trap}', "acme/garbled.py": "def ("},
    )
    Path("compose.toml").write_text("not toml")
    shown = par("--help")
    lines = dict(line.split(None, 1) for line in shown.out.splitlines() if line.startswith("  "))
    assert (shown.code, lines["trap"], lines["run"]) == (0, "Spring it.", "Ask an agent once, and print its answer.")
    assert lines["garbled"] == lines["absent"] == "(its source cannot be read)"
    assert not Path("imported").exists()
    called = par("trap")
    assert (called.code, "The command 'trap' raised RuntimeError: boom" in called.err) == (1, True)


def test_nested_help_and_version(nested):
    shown = par("acme", "show", "--help")
    assert (shown.code, "usage: par acme show" in shown.out, "--set KEY=VALUE" in shown.out) == (0, True, True)
    assert par("--version").out.startswith("par-host 0.")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "Name a command: acme, approvals, chat"),
        ("rnu", "Did you mean 'run'?"),
        ("run --agnet a", "See `par run --help`"),
        ("acme shwo", "invalid choice"),
        ("run hi -c", "-c needs a value"),
        ("run hi --set novalue", "KEY=VALUE"),
        ("run hi", "par init"),
    ],
)
def test_a_wrong_call_exits_2_in_text_and_in_json(nested, line, said):
    plain, as_json = par(*line.split()), par("--json", *line.split())
    assert (plain.code, plain.out, as_json.code) == (2, "", 2)
    assert said in plain.err
    assert as_json.json["error"]["category"] == "invalid_input"


def test_two_distributions_cannot_claim_one_command(install):
    install("[par_host.commands]\nrun = acme", {})
    outcome = par("run", "hi")
    assert (outcome.code, "acme 1.2" in outcome.err, "par-host" in outcome.err) == (2, True, True)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return 3", 3),
        ("return None", 0),
        ("raise ParError('No.')", 2),
        ("raise ParError('No.', category='timeout')", 1),
        ("raise ParError('No.', code='session_waiting')", 3),
    ],
)
def test_exit_codes(install, body, code):
    command(install, body)
    outcome = par("acme")
    assert (outcome.code, outcome.err) == (code, "par: No.\n" if "raise" in body else "")


def test_a_crash_names_the_command_and_offers_the_traceback(install, monkeypatch):
    command(install, "1 / 0")
    outcome = par("acme", "--json")
    assert (outcome.code, outcome.json["error"]["code"]) == (1, "command_failed")
    assert "'acme' raised ZeroDivisionError" in outcome.err
    assert "PAR_DEBUG=1" in outcome.err
    assert "Traceback" not in outcome.err
    monkeypatch.setenv("PAR_DEBUG", "1")
    assert 'acme.py", line 3' in par("acme").err


def test_a_failure_after_the_json_value_adds_no_second(install):
    command(install, "invocation.print_json([1]); raise ParError('Late.', category='timeout')")
    outcome = par("acme", "--json")
    assert (outcome.code, outcome.json, outcome.err) == (1, [1], "par: Late.\n")


def test_log_records_cannot_drive_the_terminal(install):
    command(install, "import logging; logging.getLogger('acme').warning('\\x1b[2J')")
    assert par("acme").err == "\\x1b[2J\n"


@pytest.mark.parametrize("words", [("--help",), ("run", "hi")])
def test_a_broken_pipe_is_quiet(staged, words):
    reader, writer = os.pipe()
    os.close(reader)
    with par_process(*words, stdout=writer) as process:
        os.close(writer)
        assert [line for line in process.stderr if not line.startswith(b"[session]")] == []
        process.wait()
    assert Path("stopped").exists() == ("run" in words)


def test_a_closed_stderr_leaves_the_answer_alone(staged):
    with par_process("run", "tool", preexec_fn=lambda: os.close(2)) as process:
        assert (process.stdout.read(), process.wait()) == (b"It said hello\n", 0)


def test_a_terminal_that_is_not_utf8(staged):
    outcome = par_child("run", input="café ☃".encode(), env={"PYTHONIOENCODING": "ascii"})
    assert (outcome.code, outcome.out) == (0, "caf\\xe9 \\u2603\n")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_closes_the_host_and_keeps_the_session(staged, number, code):
    with par_process("run", "hang", "--json", "--session", "s") as process:
        wait_for("hanging")
        process.send_signal(number)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out.count(b'"category": "cancelled"'), b"Traceback" in err) == (code, 1, False)
    assert Path("stopped").exists()
    assert par("run", "history", "--session", "s").out == "hang|history\n"
