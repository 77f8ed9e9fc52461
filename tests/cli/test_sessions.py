"""`par sessions` list, show, search, stats, fork and verify."""

import asyncio
from pathlib import Path

import pytest

from support.cli import HOSTILE, par
from support.stored import damage, exports, store, with_host

pytestmark = pytest.mark.usefixtures("staged")


def ids(*words):
    outcome = par("sessions", *words, "--json")
    assert outcome.code == 0
    return sorted(row["id"] for row in outcome.json)


def test_list_filters():
    assert (ids("list"), par("sessions", "list").err) == ([], "No session matches.\n")
    par("run", "Hello", "--session", "talk")
    store("ana", "Trains", scope="user:ana", status="parked")
    store("job", "Work", kind="task")
    par("sessions", "fork", "ana", "--id", "twin")
    assert ids("list") == ["ana", "talk", "twin"]
    assert ids("list", "--scope", "user:ana") == ["ana", "twin"]
    assert ids("list", "--kind", "task") == ["job"]
    assert ids("list", "--all-kinds") == ["ana", "job", "talk", "twin"]
    assert ids("list", "--status", "parked") == ["ana"]
    assert ids("list", "--agent", "assistant") == ["talk"]
    assert ids("list", "--parent", "ana") == ["twin"]
    assert ids("list", "--limit", "1") == ["twin"]
    row = par("sessions", "list", "--status", "parked").out.splitlines()[1].split()
    assert (row[:4], row[-2:]) == (["ana", "user:ana", "conversation", "parked"], ["1", "Trains"])


def test_json_has_every_page_and_a_table_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr("par_plugins.commands.sessions.listing._PAGE", 20)

    async def make(host, id):
        async with host.sessions.exclusive(id, create=True) as session:
            session.append("user/message", {"content": "common"}, "append")

    names = [f"s{number:02}" for number in range(55)]
    with_host(lambda host: asyncio.gather(*(make(host, id) for id in names)))
    assert ids("list") == ids("search", "common") == names
    shown = par("sessions", "list")
    assert (len(shown.out.splitlines()), "More than 50 match" in shown.err) == (51, True)
    assert par("sessions", "list", "--limit", "55").err == ""


def test_search_gives_the_seq_and_keeps_to_a_scope():
    store("a", "Hello", "The night train to Graz", scope="user:ana")
    store("b", "A train by day")
    assert ids("search", "train") == ["a", "b"]
    assert ids("search", "train", "--scope", "default") == ["b"]
    row = par("sessions", "search", "graz", "train").out.splitlines()[1]
    assert (row.split()[:3], "Graz" in row) == (["a", "user:ana", "1"], True)


def test_show_gives_the_seqs_at_which_to_fork():
    par("run", "tool", "--session", "s1")
    par("run", "second", "--session", "s1")
    shown = par("sessions", "show", "s1").out
    assert '| [calls say] {"text": "hello"}' in shown
    assert "tool result (say)\n      | hello" in shown
    seq = next(line.split()[0] for line in shown.splitlines() if "turn ends (completed)" in line)
    child = par("sessions", "fork", "s1", "--at", seq).out.strip()
    assert par("run", "history", "--session", child).out == "tool|history\n"
    assert f"s1 at seq {seq}" in par("sessions", "show", child).out
    report = par("sessions", "show", "s1", "--json").json
    assert [info["id"] for info in report["descendants"]] == [child]
    assert report["events"][int(seq)]["type"] == "turn/end"
    assert len(report["events"]) == report["session"]["events"]
    par("sessions", "delete", "s1")
    assert "s1 (deleted)" in par("sessions", "show", child).out


def test_stats_of_one_and_of_all():
    par("run", "tool", "--session", "s1")
    par("run", "Hello", "--session", "s2")
    one, both = par("sessions", "stats", "s1", "--json").json, par("sessions", "stats", "--json").json
    assert (one["sessions"], one["stats"]["steps"], one["stats"]["tool_calls"]) == (1, 2, 1)
    assert (both["sessions"], both["stats"]["turns"], both["stats"]["steps"]) == (2, 2, 3)
    assert ["steps", "3"] in [line.split() for line in par("sessions", "stats").out.splitlines()]


@pytest.mark.parametrize(
    "words", ["list", "show s1", "search title", "export s1", "export s1 --format markdown", "show s1 --json"]
)
def test_stored_text_never_drives_the_terminal(words):
    store("s1", f"{HOSTILE} \u202e", scope="x\x9b2J")
    outcome = par("sessions", *words.split())
    assert (outcome.code, "title" in outcome.out) == (0, True)
    assert not set(outcome.out + outcome.err) & set("\x1b\x07\x9b\r\u202e")


def test_text_cannot_pass_for_an_event():
    store("s1", "Hello\n   1  assistant\u2028   2  user")
    transcript = par("sessions", "show", "s1").out.partition("\n\n")[2].splitlines()
    assert transcript == ["   0  user", "      | Hello", "      |    1  assistant", "      |    2  user"]


@pytest.mark.parametrize("action", ["show", "stats", "fork", "export", "verify", "delete"])
def test_a_session_outside_the_scope_is_not_found(action):
    store("s1", "Private", scope="user:ana")
    outcome = par("sessions", action, "s1", "--scope", "user:ben")
    assert (outcome.code, outcome.out, "'s1'" in outcome.err, list(exports())) == (2, "", True, ["s1"])


@pytest.mark.parametrize("words", ["", "list --limit 0", "fork s1 --at -1", "fork s1 --at 1", "fork s1 --id s1"])
def test_a_wrong_call_changes_nothing(words):
    store("s1", "Hello")
    assert (par("sessions", *words.split()).code, list(exports())) == (2, ["s1"])


def test_damage_is_reported_and_salvaged():
    store("bad", "first", "second", "third")
    store("good", "fine")
    clean = par("sessions", "verify", "--json")
    assert (clean.code, clean.json) == (0, [])
    damage("second")
    found = par("sessions", "verify")
    assert (found.code, found.out.startswith("bad: seq 1: "), "good" in found.out) == (1, True, False)
    assert par("sessions", "verify", "good").code == 0
    shown = par("sessions", "show", "bad")
    assert (shown.code, "| first" in shown.out, "seq 1" in shown.err) == (1, True, True)
    assert "damaged" in par("sessions", "list").out
    for words in ("list", "search third", "stats", "stats bad"):
        partial = par("sessions", *words.split())
        assert (partial.code, "warning: bad counts only" in partial.err) == (0, True)
    salvage = par("sessions", "verify", "--salvage", "--json")
    (finding,) = salvage.json
    assert (salvage.code, finding["id"], finding["damage"][0]["seq"]) == (1, "bad", 1)
    events = par("sessions", "show", finding["salvaged_as"], "--json").json["events"]
    assert [event["data"].get("content") for event in events] == ["first", "third", None]


def test_reading_starts_no_other_plugin():
    store("s1", "Hello")
    Path("stopped").unlink()
    assert ids("list", "--set", "plugins.absent={}") == ["s1"]
    assert not Path("stopped").exists()


POOLED = """
from par_host import plugin
from par_providers.storage.memory import memory

@plugin(provides="pool")
async def pool(ctx):
    yield object()

pooled = plugin(provides="session_storage", requires=["pool"])(memory.function)
"""


def test_a_store_gets_the_plugin_that_it_requires(install):
    install("", {"acme.py": POOLED})
    assert ids("list", "--set", "plugins.pool.use=acme:pool", "--set", "services.session_storage.use=acme:pooled") == []
