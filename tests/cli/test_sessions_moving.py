"""`par sessions` export, import and copy."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from support.cli import par, par_child, par_process
from support.stored import damage, exports, store, with_host

TEXT = "Grüße\u2028你好\x85😀\r\nend"
OTHER = ("-c", "other.toml")


@pytest.fixture(autouse=True)
def compositions(empty_directory):
    Path("compose.toml").touch()
    Path("other.toml").write_text('[services.session_storage]\nuse = "jsonl"\npath = "other"')


def export(*ids):
    return "".join(par("sessions", "export", id).out for id in ids)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").rstrip().encode(),
        lambda text: text.replace('{"session"', '\n\ufeff{"session"').encode(),
        lambda text: text.replace("\\u2028", "\u2028").replace("\\u0085", "\x85").encode(),
        lambda text: "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines()).encode(),
    ],
)
def test_exports_come_back_however_they_were_saved(save):
    store("a", TEXT, "session", scope="user:ana", status="parked")
    store("b", TEXT, kind="task")
    Path("both.jsonl").write_bytes(save(export("a", "b")))
    outcome = par("sessions", "import", "both.jsonl", *OTHER)
    assert (outcome.code, outcome.out) == (0, "a: created with 2 events\nb: created with 1 event\n")
    assert exports("other.toml") == exports()


@pytest.mark.real
def test_a_pipe_carries_utf8_whatever_the_locale():
    store("a", TEXT * 20_000)
    env = {"LC_ALL": "C", "PYTHONIOENCODING": "cp1252"}
    exported = par_child("sessions", "export", "a", env=env).out
    assert "你好" in exported
    assert par_child("sessions", "import", *OTHER, input=exported.encode("utf-16"), env=env).code == 0
    assert exports("other.toml") == exports()


def test_import_renames_one_session_only():
    store("a", "Hello")
    Path("one").write_text(export("a"))
    Path("two").write_text(export("a", "a"))
    assert par("sessions", "import", "one").out == "a: 0 events added\n"
    assert par("sessions", "import", "two", "--id", "b").code == 2
    assert par("sessions", "import", "one", "one", "--id", "b").code == 2
    assert list(exports()) == ["a"]
    assert par("sessions", "import", "one", "--id", "b", "--scope", "user:ben").code == 0
    assert json.loads(exports()["b"][0])["session"]["scope"] == "user:ben"


def test_import_names_each_bad_file_and_goes_on(monkeypatch):
    monkeypatch.setattr("par_plugins.commands.sessions.importing.MAX_LINE", 1000)
    for id in "abc":
        store(id, "Grüße", "More")
    cut = export("b").rpartition('{"seq"')[0]
    files = {
        "cut": ((export("a") + cut + export("c")).encode(), "cut, from line 4: The export of 'b' is cut short"),
        "latin": (export("b").encode("cp1252"), "latin: Line 2 is not UTF-8"),
        "empty": (b"", "empty: The export is empty"),
        "prose": (b"\n# Session", "prose: Line 2 of the export"),
        "long": (b"x" * 1001, "long: Line 1 is over the limit"),
    }
    for name, (data, _) in files.items():
        Path(name).write_bytes(data)
    outcome = par("sessions", "import", "missing", *files, *OTHER)
    assert (outcome.code, list(exports("other.toml"))) == (2, ["a", "c"])
    for message in ("missing: It cannot be read", *(message for _, message in files.values())):
        assert message in outcome.err


def test_a_file_is_written_whole_or_not_at_all():
    store("a", TEXT, "second")
    Path("out").mkdir()
    assert par("sessions", "export", "a", "-o", "out/a.jsonl").code == 0
    whole = export("a").encode()
    damage("second")
    assert par("sessions", "export", "a", "-o", "out/a.jsonl").code == 1
    assert par("sessions", "export", "a", "-o", "out/a.md", "--format", "markdown").code == 1
    assert (os.listdir("out"), Path("out/a.jsonl").read_bytes()) == (["a.jsonl"], whole)
    assert "nowhere/a cannot be written" in par("sessions", "export", "a", "-o", "nowhere/a").err


def test_text_cannot_leave_its_place_in_markdown():
    text = "```\n# Forged\n``\r``\n~~~\n<script>x</script> ![i](u)\n````` *end* `"
    name = "` <b>x</b> `` # *y*"

    async def work(host):
        async with host.sessions.exclusive(name, create=True, scope=name) as session:
            call = {"id": "c", "name": text, "arguments": text}
            session.append("user/message", {"content": text, "source": text}, "append")
            session.append("assistant/message", {"content": text, "tool_calls": [call]}, "append")
            session.append("tool/result", {"call_id": "c", "content": text}, "append")

    with_host(work)
    tokens = MarkdownIt().parse(par("sessions", "export", name, "--format", "markdown").out)
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h2", "h2"]
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "code_inline"}
    user, _, result = (token.content for token in tokens if token.type == "fence")
    assert user == result == text.replace("\r", "") + "\n"


def fill(number, text=TEXT):
    async def make(host, index):
        header = {"scope": f"user:{index % 2}", "kind": ("conversation", "task", "approval")[index % 3]}
        async with host.sessions.exclusive(f"s{index}", create=True, **header) as session:
            session.append("user/message", {"content": text}, "append", status="due", wake_at=index)

    with_host(lambda host: asyncio.gather(*(make(host, index) for index in range(number))))


def test_copy_moves_everything_and_then_only_what_is_new(monkeypatch):
    monkeypatch.setattr("par_plugins.commands.sessions.copying.LARGE", 10)
    fill(40)
    copy = ("sessions", "copy", "--to", "other.toml")
    assert "20 of 20 sessions: 20 copied" in par(*copy, "--scope", "user:1").err
    store("s1", "Later", scope="user:1")
    outcome = par(*copy)
    assert (outcome.code, outcome.out) == (0, "")
    assert "40 of 40 sessions: 21 copied, 19 there already, 0 failed; 21 new events." in outcome.err
    assert exports("other.toml") == exports()
    assert "Nothing was new" in par(*copy).err


def test_copy_goes_on_past_damage_and_conflict():
    for id in ("broken", "clash", "sound"):
        store(id, f"text of {id}")
    store("clash", "Another's", file="other.toml")
    theirs, sound = exports("other.toml"), exports()["sound"]
    damage("text of broken")
    outcome = par("sessions", "copy", "--to", "other.toml")
    assert (outcome.code, "broken was not copied" in outcome.err, "clash was not" in outcome.err) == (1, True, True)
    assert exports("other.toml") == {**theirs, "sound": sound}


def test_copy_stops_when_the_target_fails_as_a_whole():
    fill(3)
    Path("other").write_text("A file, where a folder should be.")
    outcome = par("sessions", "copy", "--to", "other.toml")
    assert (outcome.code, outcome.err.count("par: ")) == (1, 1)


@pytest.mark.parametrize("storage", ["", 'path = "x/../.par/sessions.db"', 'use = "memory"'])
def test_copy_refuses_a_target_that_would_keep_no_copy(storage):
    store("a", "Hello")
    Path("other.toml").write_text(f"[services.session_storage]\n{storage}")
    assert par("sessions", "copy", "--to", "other.toml").code == 2


def test_set_applies_to_the_source_of_a_copy_only():
    store("a", "Hello", file="other.toml")
    source = ("--set", 'services.session_storage={use = "jsonl", path = "other"}')
    assert par("sessions", "copy", "--to", "compose.toml", *source).code == 0
    assert list(exports()) == ["a"]


@pytest.mark.release
def test_a_killed_copy_resumes():
    fill(400)
    with par_process("sessions", "copy", "--to", "other.toml") as process:
        while process.poll() is None and not list(Path("other").rglob("*.jsonl")):
            pass
    assert 0 < len(list(Path("other").rglob("*.jsonl"))) < 400
    assert par("sessions", "copy", "--to", "other.toml").code == 0
    assert exports("other.toml") == exports()
