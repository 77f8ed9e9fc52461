"""What the file tools and the shell keep apart: each tenant's files, the stores and the secrets."""

import json
import os
import runpy
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from par_host import Host, RunContext, SearchSessions
from par_host.toolkit import Workspace
from support.packaging import ROOT

real = pytest.mark.real


def mounted(files=None, bash=None, **services):
    return Host.from_dict({"services": services, "plugins": {"file_tools": files or {}, "bash": bash or {}}})


async def call(host, scope, name, **arguments):
    result = await host.tools.call(name, arguments, run=RunContext(scope=scope))
    return result.code or result.content


async def run(host, scope, *argv, **more):
    answer = await call(host, scope, "bash", argv=argv, **more)
    return json.loads(answer)["stdout"] if answer.startswith("{") else answer


@pytest.fixture
def sandbox(monkeypatch):
    program = runpy.run_path(str(ROOT / "scripts" / "environment.py"))["find_program"]("bwrap")
    assert program, "`scripts/test --all` installs bubblewrap."
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


@pytest.fixture
def no_sandbox(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **more: None if name == "bwrap" else which(name, **more))


async def test_no_two_scopes_share_a_file_and_erase_takes_only_its_own():
    scopes = ["default", "Default", "a", "A", "a/b", "a\\b", "a/../A", ".", "..", "a.", "\xe9", "e\u0301", "界" * 256]
    async with mounted() as host:
        for number, scope in enumerate(scopes):
            assert await call(host, scope, "ls") == "[]"
            await call(host, scope, "write", path="d/note", content=f"note {number}", create_dirs=True)
        await host.erase("a")
        await host.erase("default")
        for number, scope in enumerate(scopes):
            expected = "file_not_found" if scope == "a" else f"1\tnote {number}"
            for path in ("d/note", os.path.abspath("d/note")):
                assert await call(host, scope, "read", path=path) == expected
    assert Path("d/note").read_text() == "note 0" and len([*Path().rglob("note")]) == len(scopes) - 1


@pytest.mark.parametrize("roots", [["."], [".", ".par"]])
async def test_nobody_reaches_a_tenants_folder(roots):
    Path(".par").mkdir()
    async with mounted({"roots": roots}) as host:
        await call(host, "a", "write", path="note", content="secret")
        [note] = Path.cwd().rglob("note")
        Path("link").symlink_to(note.parent)
        for scope in ("default", "b"):
            for path in (str(note), f"../{note.parent.name}/note", "link/note", os.path.relpath(note)):
                assert await call(host, scope, "read", path=path) != "1\tsecret"
            for path in roots:
                assert await call(host, scope, "find", pattern="note", path=path) == "No matches."


async def test_a_shared_root_is_the_same_for_all_and_outlives_an_erase():
    Path("docs").mkdir()
    async with mounted({"shared": ["docs"]}) as host:
        await call(host, "a", "write", path="docs/faq", content="Yes.")
        await call(host, "a", "write", path="own", content="Mine.")
        assert await call(host, "b", "read", path="docs/../own") == "file_not_found"
        await host.erase("a")
        assert await call(host, "b", "read", path="docs/faq") == "1\tYes."
    assert Path("docs/faq").exists()


async def test_a_folder_that_becomes_a_link_after_the_check_is_not_followed(monkeypatch):
    Path("work/d").mkdir(parents=True)
    Path("outside").mkdir()
    Path("outside/note").write_text("secret")
    locate = Workspace.locate

    def swapped(self, path):
        found = locate(self, path)
        Path("work/d").rmdir()
        Path("work/d").symlink_to("../outside")
        return found

    monkeypatch.setattr(Workspace, "locate", swapped)
    async with mounted({"roots": ["work"]}) as host:
        for name, arguments in [
            ("read", {"path": "d/note"}),
            ("ls", {"path": "d"}),
            ("write", {"path": "d/new/a", "content": "", "create_dirs": True}),
            ("write", {"path": "d/note", "content": ""}),
        ]:
            assert await call(host, "default", name, **arguments) == "file_changed"
            Path("work/d").unlink()
            Path("work/d").mkdir()


@real
@pytest.mark.parametrize("store", ["sqlite", "jsonl"])
async def test_stores_are_out_of_reach_wherever_they_lie(store, no_sandbox):
    Path("keys").write_text("A=needle")
    Path(".env").symlink_to("keys")
    os.link("keys", "hard")
    stores = {"session_storage": {"use": store, "path": "data/hid[1]"}}
    stores |= {"memory": {"path": "data/hid.db"}, "session_query": {"path": "hid"}}
    async with mounted(None, {"approval": "never"}, **stores) as host:
        await host.state.update("k", lambda _: "needle", scope="a")
        await host.memory.add("needle", scope="a")
        await host.session_query.query(SearchSessions("needle"))
        await call(host, "a", "write", path="hid.txt", content="needle")
        Path("data/open").write_text("needle")
        Path("link").symlink_to("data")
        files = [str(path) for path in Path().rglob("*") if "hid" in str(path) and path.is_file()]
        assert len(files) > 3
        for path in (*files, "link/hid.db", "data/hid.db-journal", "keys", "hard"):
            assert await call(host, "default", "read", path=path) == "protected_path", path
            assert await call(host, "default", "write", path=path, content="") == "protected_path", path
        assert await call(host, "default", "grep", pattern="needle") == "data/open:1:needle\n[Not searched: links (1).]"
        assert "hid" not in await call(host, "default", "find", pattern="*") + await call(host, "default", "ls")
        Path("hard").unlink()
        assert await run(host, "default", "grep", "-rl", "needle") == "data/open\n"
        for line in ("find", "find . -mindepth 2 -type f", "find -name * -print", "ls -Ra", "du -a"):
            shown = await run(host, "default", *line.split())
            assert "open" in shown and "hid" not in shown and "tenants" not in shown, line
        for argv in (["cat", "link/hid.db"], ["cp", ".env", "a"], ["sh", "-c", f"cat <'{files[0]}'"]):
            assert await run(host, "default", *argv) == "protected_path"


@real
async def test_with_no_sandbox_a_tenant_reads_its_own_files_or_needs_a_person(no_sandbox):
    async with mounted(None, {"approval": "never"}) as host:
        await call(host, "a", "write", path="note", content="mine")
        assert (await run(host, "a", "cat", "note"), await run(host, "b", "cat", "note")) == ("mine", "")
        assert await run(host, "b", "touch", "new") == "sandbox_unavailable"
    async with mounted(None, {"approval": "never", "sandbox": "none"}) as host:
        await run(host, "b", "sh", "-c", "echo b > $HOME/new")
        assert await call(host, "b", "read", path="new") == "1\tb"
    async with mounted(None, {"shared": ["."], "approval": "never", "sandbox": "none"}) as host:
        assert await run(host, "b", "pwd") == f"{Path.cwd()}\n"
    async with mounted() as host:
        context = RunContext(await host.sessions.create(scope="c"), scope="c")
        touch = {"name": "bash", "arguments": {"argv": ["touch", "new"]}, "run": context, "call_id": "c"}
        [asked] = (await host.tools.call(**touch)).waiting_for
        await host.approvals.decide(asked.id, approve=True, by="ana", scope="c")
        await host.tools.call(**touch | {"run": replace(context, resumed=True)})
        assert await call(host, "c", "read", path="new") == "[The file is empty.]"


@real
@pytest.mark.parametrize("shared", [[], ["."]])
async def test_the_sandbox_confines_a_tenant_by_default(sandbox, shared):
    Path("work").mkdir()
    Path("app/sub").mkdir(parents=True)
    for name in ("work/operators", "app/sub/.env"):
        Path(name).write_text("needle")
    bash = {"roots": ["work"], "shared": shared, "approval": "never"}
    async with mounted({"roots": ["work"]}, bash, session_storage={"use": "jsonl", "path": "data/store"}) as host:
        await host.state.update("k", lambda _: "needle", scope="a")
        await call(host, "a", "write", path="note", content="needle")
        await run(host, "b", "sh", "-c", f"mkdir d; echo needle > d/own; chmod 500 d; cd {Path.cwd()}; mv data moved")
        assert await call(host, "b", "read", path="d/own") == "1\tneedle"
        found = await run(host, "b", "sh", "-c", f"grep -rl needle {Path.cwd()}")
        assert [Path(line).name for line in found.splitlines()] == ["own"]
        await host.erase("b")
    assert not [*Path().rglob("own")] and not Path("moved").exists()


@real
async def test_the_sandbox_hides_tenants_and_stores_from_the_default_scope(sandbox):
    Path("files").mkdir()
    Path("open").write_text("needle")
    bash = {"sandbox": "bubblewrap", "approval": "never"}
    async with mounted({"roots": ["files"]}, bash, session_storage={"path": "s.db"}) as host:
        await host.state.update("k", lambda _: "needle", scope="a")
        await call(host, "a", "write", path="note", content="needle")
        assert await run(host, "default", "sh", "-c", "grep -rl needle .") == "./open\n"


REACH = """
from socket import *
import sys
tries = {
    "tcp": lambda: create_connection(("127.0.0.1", int(sys.argv[1]))),
    "unix": lambda: socket(AF_UNIX).connect("stream"),
    "datagram": lambda: socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b"a", "datagram"),
    "own-pair": socketpair,
    "own-server": lambda: create_connection((server := create_server(("127.0.0.1", 0))).getsockname()),
}
for name, attempt in tries.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


@real
@pytest.mark.parametrize(
    ("scope", "config", "is_open"),
    [
        ("a", {}, False),
        ("a", {"sandbox": "bubblewrap"}, False),
        ("a", {"tenant_network": True}, True),
        ("default", {}, True),
        ("default", {"sandbox": "bubblewrap"}, True),
    ],
)
async def test_a_tenant_reaches_no_service_unless_that_is_allowed(sandbox, monkeypatch, scope, config, is_open):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.realpath(sys.base_prefix)}")  # So a tenant sees Python.
    python = os.path.realpath(sys.executable)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server("stream", family=socket.AF_UNIX),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        datagram.bind("datagram")
        async with mounted(None, {"shared": ["."], "approval": "never", **config}) as host:
            reached = await run(host, scope, python, "-c", REACH, str(tcp.getsockname()[1]))
    assert reached.split() == ["tcp", "unix", "datagram"] * is_open + ["own-pair", "own-server"]
