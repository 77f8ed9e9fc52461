"""What a release stored must open, whole, in every later one.

Each folder here holds one format in every durable store, with the exports that its sessions must give. Never change
one. For a new format, run `python tests/formats/test_stored.py NAME` with tests/ on PYTHONPATH, and commit the result.
"""

import asyncio
import gzip
import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from par_host import ALL_SCOPES, Host, Image, Message, ModelResponse, Replace, SearchSessions, Usage
from support.agents import call, running, said
from support.postgres import postgres_dsn, programs

HERE = Path(__file__).parent
ODD_ID = "../Ana/图书馆: con."


async def fill(storage):
    """Every event type, a checkpoint with request ids, a fork, a child, due work and a turn that was cut off."""

    async def add(a: int, b: int) -> int:
        return a + b

    answer = ModelResponse(Message("assistant", ("Three.",), reasoning="1+2", state="signed"), usage=Usage(9, 2, 4))
    async with running(call("add", a=1, b=2), answer, tools=[add], services={"session_storage": storage}) as (host, _):
        question = ["Add these.\u2028\0", Image.from_bytes(b"png", "image/png")]
        await host.agents.invoke("a", question, session_id="chat", scope="user:ana", request_id="r1")
        async with host.sessions.exclusive("chat", scope="user:ana") as chat:
            chat.append("session/title", {"title": "Sums"})
            chat.append("user/message", {"content": "We added.", "source": "summary"}, Replace(1, 5))
            for number in range(270):
                chat.append("audit/tick", {"n": number})
            job = await host.sessions.create("job", kind="task", parent=chat)
            job.append("task/queued", {}, status="queued", wake_at=1)
            cut = await host.sessions.fork(chat, 4, ODD_ID)
            cut.append("turn/start", {"agent": "a"}, status="running")
            cut.append("user/message", {"content": "Again."}, "append")
            cut.append("turn/wait", {})
            cut.append("turn/resume", {})
        await host.sessions.salvage("job", "saved", scope="user:ana")


async def exports(storage):
    async with Host.from_dict({"services": {"session_storage": storage}}) as host:
        ids = [id async for id in host.sessions.ids(scope=ALL_SCOPES)]
        return {id: [json.loads(line) async for line in host.sessions.export(id, scope=ALL_SCOPES)] for id in ids}


def unpack(folder):
    if folder.name == "postgres":
        dsn, dump = postgres_dsn(), gzip.decompress((folder / "dump.sql.gz").read_bytes())
        subprocess.run([programs() / "psql", "-Xq", "-vON_ERROR_STOP=1", dsn], input=dump, check=True)
        return {"use": "postgres", "dsn": dsn}
    shutil.unpack_archive(folder / "files.zip", ".par")
    return {"use": folder.name}


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(folder, id=f"{folder.parent.name}-{folder.name}", marks=[pytest.mark.real] * (store == "postgres"))
        for store in ("sqlite", "jsonl", "postgres")
        for folder in (version / store for version in sorted(HERE.glob("v[0-9]*")))
    ],
)
async def test_it_opens_whole_and_goes_on(folder):
    storage = unpack(folder)
    assert await exports(storage) == json.loads(gzip.decompress((folder / "exports.json.gz").read_bytes()))
    async with running("More.", "Resumed.", services={"session_storage": storage}) as (host, model):
        question = ["Add these.\u2028\0", Image.from_bytes(b"png", "image/png")]
        first = await host.agents.invoke("a", question, session_id="chat", scope="user:ana", request_id="r1")
        assert (first.text, first.usage) == ("Three.", Usage(9, 2, 4))
        await host.agents.invoke("a", "More?", session_id="chat", scope="user:ana")
        assert said(model.requests[0]) == [("user", "We added."), ("assistant", "Three."), ("user", "More?")]
        assert (await host.agents.resume(ODD_ID, scope="user:ana")).text == "Resumed."
        assert (await host.sessions.claim("task")).id == "job"
        found = await host.session_query.query(SearchSessions("three", scope="user:ana"))
        assert [(hit.id, hit.session.title) for hit in found.items] == [("chat", "Sums")]


async def write(version):
    for store in ("sqlite", "jsonl", "postgres"):
        (folder := HERE.absolute() / version / store).mkdir(parents=True)
        storage = {"use": store, **({"dsn": postgres_dsn()} if store == "postgres" else {})}
        with TemporaryDirectory() as scratch, chdir(scratch):
            await fill(storage)
            if store == "postgres":
                dump = subprocess.check_output([programs() / "pg_dump", "--no-owner", storage["dsn"]])
                # Without the lines that an older server or psql would not know.
                dump = re.sub(rb"(?m)^(\\(un)?restrict|SET transaction_timeout) .*\n", b"", dump)
                (folder / "dump.sql.gz").write_bytes(gzip.compress(dump))
            else:
                shutil.make_archive(str(folder / "files"), "zip", ".par")
            (folder / "exports.json.gz").write_bytes(gzip.compress(json.dumps(await exports(storage)).encode()))


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
