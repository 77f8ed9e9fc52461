from pathlib import Path

import pytest

from par_host import BlockingHost, Memory
from support.cli import HOSTILE, par, par_child, par_terminal


@pytest.fixture(autouse=True)
def composition(empty_directory):
    Path("compose.toml").write_text("[providers.mock]\n")


def add(*words):
    outcome = par("memory", "add", *words)
    assert outcome.code == 0, outcome.err
    return outcome.out.strip()


def contents(*words):
    return sorted(memory["content"] for memory in par("memory", *words, "--json").json)


def test_add_list_and_search_reach_every_scope_unless_told():
    added = par(
        "memory", "add", "Ana", "likes trains", "--scope=ana", "--summary=Travel", "--category=a", "--json"
    ).json
    assert (added["scope"], added["summary"], added["categories"]) == ("ana", "Travel", ["a"])
    add("Bo drives trains")
    add("Book a train", "--collection", "plans")
    for action in (["list"], ["search", "who takes", "a train?"]):
        assert contents(*action) == ["Ana likes trains", "Bo drives trains"]
        assert contents(*action, "--scope", "default") == ["Bo drives trains"]
        assert contents(*action, "--collection", "plans") == ["Book a train"]
        assert len(contents(*action, "--all-collections")) == 3
        assert len(contents(*action, "--limit", "1")) == 1
    assert par("memory", "list", "--scope=ana").out.splitlines()[1].split()[:3] == [added["id"], "ana", "facts"]
    assert par("memory", "search", "zebra").err == "No memory matches.\n"


def test_a_long_list_is_cut_except_as_json():
    with BlockingHost.from_file("compose.toml") as host:
        host.memory.upsert_many([Memory(f"m{n}", f"fact {n}") for n in range(501)])
    outcome = par("memory", "list")
    assert len(outcome.out.splitlines()) == 51 and "More than 50" in outcome.err
    assert len(set(contents("list"))) == 501


def test_stored_text_cannot_drive_the_terminal():
    add(HOSTILE)
    out = par("memory", "list").out
    assert "title" in out and not set(out) & set("\x1b\x07\x9b\r")


@pytest.mark.parametrize(
    "words", [["add", " "], ["add", "x", "--scope", ""], ["list", "--limit", "0"], ["search", "x", "--mode", "vector"]]
)
def test_a_wrong_call_exits_2(words):
    assert par("memory", *words).code == 2


def test_delete_takes_all_or_none():
    one, two = add("one", "--scope", "ana"), add("two")
    for wrong in ([one, "absent"], [one, "--scope", "bo"], [one, "--collection", "plans"]):
        outcome = par("memory", "delete", *wrong, "--json")
        assert outcome.code == 2 and "memory_not_found" in outcome.out
    assert contents("list") == ["one", "two"]
    assert par("memory", "delete", one, two, one, "--yes", "--json").json == {"deleted": 2}
    assert contents("list") == []


def test_reembed_shows_progress_and_makes_vector_search_work():
    add("Ana likes trains")
    add("Bo has a cat", "--scope", "bo")
    model = ("--set", "services.memory.embedding_model=mock/embed")
    outcome = par("memory", "reembed", "--json", *model)
    assert outcome.json == {"embedded": 2} and "2 of 2 (100%)" in outcome.err
    assert par("memory", "reembed", "--json", *model).json == {"embedded": 0}
    assert contents("search", "Bo has a cat", "--mode=vector", "--limit=1", *model) == ["Bo has a cat"]


def test_another_plugins_fault_does_not_count():
    Path("compose.toml").write_text("[plugins.absent]\n")
    add("one")
    assert contents("list") == ["one"]


def test_erase_speaks_of_memories_and_removes_them():
    add("one", "--scope", "ana")
    add("two", "--scope", "bo")
    assert "memories" in par("erase", "ana", "--yes").err
    assert contents("list") == ["two"]


@pytest.mark.real
def test_add_reads_a_pipe_and_delete_asks_on_a_terminal():
    id = par_child("memory", "add", "-", input="Café\r\n".encode("utf-16")).out.strip()
    with par_terminal("memory", "delete", id) as terminal:
        terminal.expect("[y/N]")
        terminal.type("n\n")
        assert terminal.process.wait(30) == 1
    assert contents("list") == ["Café"]
