"""The file tools, on files and links that each test makes in its own folder."""

import asyncio
import codecs
import json
import os
import select
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from par_host import Host, ParError, capabilities

STUCK = {"pattern": "(a+)+$", "path": "a.txt"}


def mounted(**config):
    return Host.from_dict({"services": {"session_storage": {"use": "memory"}}, "plugins": {"file_tools": config}})


def put(name, data=""):
    path = Path("work", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def edits(*pairs):
    return [{"old": old, "new": new} for old, new in pairs]


@pytest.fixture
async def call():
    """Gives a tool's text, or its error's code."""
    Path("work").mkdir()
    async with mounted(roots=["work"]) as host:

        async def call(tool, **arguments):
            result = await host.tools.call(tool, arguments)
            return result.code if result.is_error else result.content

        yield call


@pytest.fixture(params=[pytest.param(True, marks=pytest.mark.real), False], ids=["process", "thread"])
def either_worker(request):
    with capabilities.override("processes", request.param):
        yield


@pytest.fixture
def children(monkeypatch):
    started, start = asyncio.Queue(), asyncio.create_subprocess_exec

    async def noted(*command, **options):
        started.put_nowait(process := await start(*command, **options))
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noted)
    return started


async def test_read_pages_and_says_what_it_cut(call):
    put("a", "one\ntwo\x0c\nthree\n")
    assert (
        await call("read", path="a", offset=1, limit=1)
        == "2\ttwo\x0c\n[Cut after line 2 of 3. Continue with offset=2.]"
    )
    assert "ends at line 3" in await call("read", path="a", offset=3)
    put("b", ("x" * 5000 + "\n") * 100)
    text = await call("read", path="b")
    assert len(text) < 51_000 and "line cut" in text and "Continue with offset=24" in text


async def test_changes_keep_encoding_line_ends_and_mode(call):
    marked = [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")]
    for bom, encoding in [*marked, (b"", "utf-8"), (b"", "utf-16-le"), (b"", "cp1252")]:
        path = put("a", bom + "café\r\n5 €\r\nend".encode(encoding))
        path.chmod(0o751)
        assert await call("read", path="a") == "1\tcafé\n2\t5 €\n3\tend"
        await call("edit", path="a", edits=edits(("é\n5", "e\n\n6")))
        assert path.read_bytes() == bom + "cafe\r\n\r\n6 €\r\nend".encode(encoding)
        await call("write", path="a", content="né\n")
        assert path.read_bytes() == bom + "né\r\n".encode(encoding)
        assert path.stat().st_mode & 0o777 == 0o751
    assert await call("write", path="a", content="雪") == "unencodable"
    put("a", "a\r\nb\nc\r\nd\n")
    await call("edit", path="a", edits=edits(("\nd", "\nD"), ("b", "B")))
    assert path.read_bytes() == b"a\r\nB\nc\nD\n"


@pytest.mark.parametrize(
    ("text", "encoding", "new"),
    [("列車は五時に中央駅から出発します。 x", "cp932", "雪"), ('<meta charset="koi8-r"> x', "utf-8", "é")],
)
async def test_an_edit_is_written_in_the_files_encoding_and_ascii_as_utf8(call, text, encoding, new):
    path = put("a", text.encode(encoding))
    await call("edit", path="a", edits=edits((" x", new)))
    assert path.read_bytes() == text.replace(" x", new).encode(encoding)


async def test_a_failed_change_leaves_the_file_alone(call, monkeypatch):
    path = put("a", "one two aaa")
    for old, code in [("six", "text_not_found"), ("aa", "text_ambiguous"), ("e t", "edits_overlap")]:
        assert await call("edit", path="a", edits=edits(("one", "1"), (old, "x"))) == code

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert await call("write", path="a", content="x") == "file_error"
    assert path.read_text() == "one two aaa" and os.listdir("work") == ["a"]
    monkeypatch.setattr(os, "fsync", lambda descriptor: path.write_text("theirs"))
    assert await call("write", path="a", content="x") == "file_changed"
    path.chmod(0o444)
    assert await call("write", path="a", content="x") == "permission_denied"
    assert path.read_text() == "theirs"


async def test_concurrent_edits_lose_nothing(call):
    path = put("a", "".join(f"<{n}>" for n in range(20)))
    await asyncio.gather(*(call("edit", path="a", edits=edits((f"<{n}>", "."))) for n in range(20)))
    assert path.read_text() == "." * 20


async def test_folders_are_made_on_request_and_listed(call):
    assert await call("write", path="d/", content="a") == "not_a_file"
    assert await call("write", path="d/a", content="é") == "file_not_found"
    assert await call("write", path="d/a", content="é", create_dirs=True) == "Wrote 2 bytes to d/a."
    Path("work/d/b").symlink_to("a")
    listed = json.loads(await call("ls", path="d"))
    assert [(e["name"], e["type"], e["size"]) for e in listed] == [("a", "file", 2), ("b", "link", 1)]
    assert await call("ls", path="d/a") == "not_a_folder"
    for n in range(501):
        put(f"many/{n}")
    assert "Cut after 500 of 501" in await call("ls", path="many")


async def test_nothing_leads_out_of_the_roots_or_to_private_files(call, either_worker):
    put("../work-other/secret", "secret")
    for name in ("sub/.par/log", "sub/.env", ".env.local", "data/log"):
        put(name, "secret")
    links = {"out": "../work-other", "file": "../work-other/secret", "dangling": "../work-other/new", "loop": "loop"}
    for name, target in {**links, "alias": "sub/.env", ".par": "data"}.items():
        Path("work", name).symlink_to(target)
    refused = {
        "outside_workspace": ["../work-other/secret", os.path.abspath("work-other"), "out/secret", "file", "dangling"],
        "protected_path": ["sub/.par/log", "sub/.ENV", ".env.local", "alias", ".par/log", "data/log"],
        "invalid_path": ["loop", "a\0", "a" * 5000],
    }
    for code, paths in refused.items():
        for path in paths:
            assert await call("read", path=path) == await call("grep", pattern="s", path=path) == code
            assert await call("write", path=path, content="x", create_dirs=True) == code
    assert await call("read", path="loop/../out/secret") in refused
    assert await call("grep", pattern="secret") == "No matches.\n[Not searched: links (5).]"
    assert (await call("find", pattern="*")).split() == ["alias", "dangling", "file", "loop", "out", "sub/"]
    assert await call("ls", path="sub") == "[]"
    assert os.listdir("work-other") == ["secret"]


async def test_settings_and_the_composition():
    Path("app.toml").write_text("[plugins.file_tools]\n")
    async with mounted() as host:
        for path, content in [("app.toml", ""), ("compose.toml", ""), ("new.toml", "[plugins.bash]")]:
            assert (await host.tools.call("write", {"path": path, "content": content})).code == "protected_path"
        assert not (await host.tools.call("write", {"path": "pyproject.toml", "content": "[project]"})).is_error
    async with mounted(roots=[".", "app.toml"]) as host:
        assert not (await host.tools.call("write", {"path": "app.toml", "content": ""})).is_error
    async with mounted(read_only=True) as host:
        assert {t.name: t.idempotent for t in host.tools.list()} == dict.fromkeys(["read", "ls", "find", "grep"], True)
    with pytest.raises(ParError, match="does not exist"):
        await mounted(roots=["missing"]).start()


async def test_unusable_files_are_named_as_such(call, either_worker):
    put("binary", bytes(range(256)))
    os.truncate(put("huge"), 11 * 2**20)
    os.mkfifo("work/pipe")
    codes = {"binary": "binary_file", "huge": "file_too_large", "pipe": "not_a_file", "none": "file_not_found"}
    for path, code in codes.items():
        assert await call("read", path=path) == await call("grep", pattern="a", path=path) == code
        assert await call("edit", path=path, edits=edits(("a", "b"))) == code
    assert "special files (3)" in await call("grep", pattern="a")


async def test_a_database_in_use_is_not_opened(call):
    with closing(sqlite3.connect("work/db")) as database:
        database.executescript("pragma journal_mode=wal; create table t(a)")
        for path in ("db", "db-shm"):
            async with mounted() as host:
                assert "database in use" in (await host.tools.call("read", {"path": f"work/{path}"})).content


async def test_globs_and_matches(call, either_worker):
    for name in ("a.py", "apy", "src/b.py", "src/x/c.ts", "node_modules/d.py"):
        put(name, "first\r\nsay héllo\r\n".encode("utf-16"))
    globs = {
        "*.py": "a.py src/b.py",
        "src/*.py": "src/b.py",
        "src/**/?.{py,ts}": "src/b.py src/x/c.ts",
        "./*.py": "a.py",
        "src/**": "src/b.py src/x/ src/x/c.ts",
        "x/": "src/x/",
        "{[!b].py,src/*/*}": "a.py src/x/c.ts",
    }
    for pattern, found in globs.items():
        assert (await call("find", pattern=pattern)).split() == found.split()
    assert await call("grep", pattern="él+o$", path="src", glob="*.ts") == "src/x/c.ts:2:say héllo"
    assert await call("grep", pattern="(") == await call("find", pattern="{a,b}" * 30) == "invalid_pattern"
    assert await call("find", pattern="{a,../b}") == await call("find", pattern="/a") == "invalid_pattern"
    put("long", "x" * 9000 + "needle\n" + "needle\n" * 2000)
    lines = (await call("grep", pattern="needle")).splitlines()
    assert "needle [line cut" in lines[0] and lines[-1].startswith("[Cut after 1000 results")


async def test_a_runaway_pattern_is_answered(call, either_worker):
    put("a.txt", "a" * 60 + "!")
    assert await call("grep", **STUCK) == "runaway_pattern"


@pytest.mark.real
async def test_a_cancel_kills_the_worker(call, children):
    put("a.txt", "a" * 60 + "!")
    search = asyncio.create_task(call("grep", **STUCK))
    worker = await children.get()
    search.cancel()
    await asyncio.wait([search])
    assert await worker.wait() == -9


DYING_HOST = """
import asyncio, os
from par_host import Host

start = asyncio.create_subprocess_exec

async def watched(*command, **options):
    process = await start(*command, **options, pass_fds=[%d])
    asyncio.get_running_loop().call_later(0.3, os._exit, 9)
    return process

async def main():
    asyncio.create_subprocess_exec = watched
    async with Host.from_dict({"plugins": {"file_tools": {"roots": ["work"]}}}) as host:
        await host.tools.call("grep", %r)

asyncio.run(main())
"""


@pytest.mark.real
def test_a_stuck_worker_ends_after_its_host_dies():
    put("a.txt", "a" * 60 + "!")
    reader, writer = os.pipe()  # reads as ended once the worker, its last holder, is gone
    with open(reader, "rb") as pipe:
        with open(writer, "wb"):
            host = subprocess.run([sys.executable, "-c", DYING_HOST % (writer, STUCK)], pass_fds=[writer])
        assert host.returncode == 9
        assert select.select([pipe], [], [], 60)[0] and pipe.read() == b""


@pytest.mark.parametrize("data", ["Grüße für Zoë x".encode() + b"\x92s", b"\xf1 x"])
async def test_a_file_whose_encoding_is_in_doubt_takes_only_ascii(call, data):
    path = put("a", data)
    assert "may be wrong" in await call("read", path="a")
    assert await call("edit", path="a", edits=edits((" x", " é"))) == "unknown_encoding"
    await call("edit", path="a", edits=edits((" x", " y")))
    assert path.read_bytes() == data.replace(b" x", b" y")


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
async def test_a_damaged_byte_spoils_no_other_text_and_outlasts_an_edit(call, bom):
    path = put("a", data := bom + "Größe x\r\n".encode() + b"a\xffb\r\n")
    assert "1\tGröße x\n2\ta\ufffdb\n" in await call("read", path="a")
    assert "a:1:Größe x" in await call("grep", pattern="öß")
    await call("edit", path="a", edits=edits(("Größe x", "Größe y")))
    assert path.read_bytes() == data.replace(b" x", b" y")
    await call("edit", path="a", edits=edits(("a\ufffdb", "ab")))
    assert path.read_bytes() == bom + "Größe y\r\nab\r\n".encode()


async def test_an_edit_never_changes_other_bytes(call):
    path = put("a", data := "列車は五時に中央駅から出発します。 x".encode("cp932") + b"\xfb\xfc")
    assert await call("edit", path="a", edits=edits((" x", " y"))) == "unknown_encoding"
    assert path.read_bytes() == data
