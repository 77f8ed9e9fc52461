import signal
from pathlib import Path

import pytest

from support.cli import par, par_process, par_terminal
from support.teller import TELLER, ledger, until

pytestmark = pytest.mark.real


@pytest.fixture(autouse=True)
def composition(empty_directory):
    Path("compose.toml").write_text(TELLER)


def test_it_continues_only_the_turn_that_was_left_to_it():
    for session, options in (("kept", ()), ("left", ("--resume",))):
        [approval] = par("run", f"pay:{session}", "--session", session, "--json").json["approvals"]
        assert par("approvals", "approve", approval["id"], *options).code == 0
    assert ledger() == []
    with par_terminal("worker") as worker:
        worker.expect("[turn] left taken up by assistant")
        worker.expect("[turn] left completed")
        worker.type("\x03")
        assert worker.process.wait(timeout=30) == 0
    assert ledger() == ["paid left"]


def test_it_continues_a_killed_turn_and_drains_on_sigterm():
    with par_process("run", "slow:go", "--session", "s1"):
        until(lambda: ledger() == ["began"])
    with par_terminal("worker") as worker:
        until(lambda: ledger() == ["began", "began"])
        worker.process.send_signal(signal.SIGTERM)
        worker.expect("Finishing")
        Path("go").touch()
        worker.expect("[turn] s1 completed")
        assert worker.process.wait(timeout=30) == 0
    assert par("resume", "s1").out == "Results: ended\n"
    assert ledger() == ["began", "began", "ended"]
