import signal
from pathlib import Path

import pytest

from support.cli import par, par_child, par_terminal

pytestmark = pytest.mark.usefixtures("staged")


def test_only_ctrl_d_ends_a_chat():
    with par_terminal("chat", "--session", "s1") as terminal:

        def say(keys, *expected):
            terminal.type(keys)
            for text in (*expected, "\n> "):
                terminal.expect(text)

        say("")
        terminal.type("hang\n")
        terminal.expect("Thinking")  # so it streams: this turn never ends by itself
        say("\x03", "[stopped]")
        say("half a li\x03", "Ctrl-D ends")
        say("fail\n", "Half an", "Try later.")
        say("flaky\n", "Withdrawn words\r\n[retry] The text above is withdrawn.\r\nflaky")
        say("hostile\n", "Let me see.", "It said a\\x1b]0;title\\x07b\\x1b[2J\\x9b1mc")
        say(b"\xff\0\n", "not UTF-8")
        say("history\n", "hang|fail|flaky|hostile|history")
        terminal.type("\x04")
        terminal.expect("[session] s1")
        assert terminal.process.wait(timeout=30) == 0
    assert not {"\x1b", "\x07", "\x9b"} & set(terminal.screen)
    assert terminal.screen.count("It said") == 1


def test_sigterm_at_the_prompt_closes_the_host():
    with par_terminal("chat") as terminal:
        terminal.expect("> ")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.process.wait(timeout=30) == 143
    assert Path("stopped").exists()


def test_piped_lines_are_turns_of_one_session():
    outcome = par_child("chat", input=b"one\r\n\nfail\nhistory")
    assert (outcome.code, outcome.out) == (1, "one\none|fail|history\n")
    session = outcome.err.split()[-1]
    assert par("run", "history", "--session", session).out == "one|fail|history|history\n"
