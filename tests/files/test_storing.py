"""Where a file's bytes lie, who reads them, and when they go."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, File, Host, Image, ListSessions, ParError, SearchSessions
from par_host.replay.recording import Recording
from par_host.testing import ScriptedModel
from par_host.testing.contract import service_of
from par_host.testing.replaying import rerun
from support.agents import failing
from support.strict import png
from support.strict.files import pdf

STORED = Path(__file__).parents[1] / "formats" / "files_v2"
REPORT = File.from_bytes(pdf("Sales rose", os.urandom(800_000)), name="q3.pdf")
PHOTO = Image.from_bytes(png() + os.urandom(60_000), "image/png")


def host_on(store, model=None, **services):
    tree = {"agents": {"a": {"model": "mock/m"}}, "services": {"session_storage": store, **services}}
    return Host.from_dict(tree, instances={"providers.mock": model or ScriptedModel(*["Seen."] * 9)})


async def kinds(host):
    return sorted(each.header.kind for each in await service_of(host, "session_storage").list())


def intercept(host, name, before):
    storage = service_of(host, "session_storage")
    method = getattr(storage, name)

    async def intercepted(*arguments):
        before(*arguments)
        return await method(*arguments)

    setattr(storage, name, intercepted)


async def test_bytes_are_stored_once_and_apart_and_go_with_their_session(store):
    async with host_on(store, model := ScriptedModel(*["Seen."] * 3)) as host:
        for _ in range(2):
            await host.agents.invoke("a", ["Read.", REPORT, PHOTO], session_id="s", scope="ana")
        assert await kinds(host) == ["conversation", "file", "file"]
        assert len(str(await host.sessions.read("s", scope="ana"))) < 5000

        await host.agents.invoke("a", "Mine.", session_id="s", scope="ben")
        with failing("file_not_found"):
            await host.sessions.read_file("s", REPORT.digest, scope="ben")
        await host.sessions.delete("s", scope="ben")

        await host.sessions.close(await host.sessions.fork("s", child_id="f", scope="ana"))
        await host.sessions.delete("s", scope="ana")
        assert await kinds(host) == ["conversation", "file", "file"]
        model.script("Again.")
        await host.agents.invoke("a", "Again?", session_id="f", scope="ana")
        _, report, photo = model.requests[-1].messages[0].content
        assert (report.data, report.name, photo) == (REPORT.data, "q3.pdf", PHOTO)
        await host.erase("ana")
        assert await kinds(host) == []


@pytest.mark.parametrize("query", ["auto", "scan"])
async def test_listing_searching_reopening_and_following_read_no_bytes(durable, query):
    async with host_on(durable) as host:
        await host.agents.invoke("a", ["Read.", REPORT, PHOTO], session_id="s")
    async with host_on(durable, session_query={"use": query}) as host:
        read = set()
        intercept(host, "read", lambda key, *_: read.add(key[:2]))
        assert [each.id for each in (await host.session_query.query(ListSessions(kind=None))).items] == ["s"]
        assert len((await host.session_query.query(SearchSessions("read"))).items) == 1
        assert [id async for id in host.sessions.ids()] == ["s"]
        await host.sessions.close(await host.sessions.open("s"))
        assert [event async for event in await host.agents.attach("s")]
        report, photo = (await host.conversations.messages("s")).items[0].files
        assert read == {"s-"}
        assert await report.read() == REPORT.data and Image.from_bytes(await photo.read(), "image/png") == PHOTO


async def test_no_failed_write_leaves_an_event_without_its_bytes_or_bytes_without_an_owner():
    for failing_write in range(9):
        async with host_on({"use": "memory"}) as host:
            left = iter(range(failing_write, -99, -1))

            def fail(*_, left=left):
                if next(left) <= 0:
                    raise ParError("The disk is full.", code="storage_failure")

            intercept(host, "append", fail)
            with pytest.raises(ParError):
                await host.agents.invoke("a", [REPORT, PHOTO], session_id="s")
                for id in "fg":
                    await host.sessions.close(await host.sessions.fork("s", child_id=id))
            del service_of(host, "session_storage").append
            for id in [id async for id in host.sessions.ids()]:
                if not id.startswith("plugin:"):
                    assert await host.sessions.verify(id) == []
                await host.sessions.delete(id)
            assert await kinds(host) == []


async def test_a_lost_file_is_reported_and_does_not_end_its_session():
    store, model = {"use": "jsonl", "path": "logs"}, ScriptedModel("Seen.", "Gone.")
    async with host_on(store, model) as host:
        await host.agents.invoke("a", [REPORT, PHOTO], session_id="s")
    max(Path("logs").rglob("*.jsonl"), key=lambda path: path.stat().st_size).unlink()
    async with host_on(store, model) as host:
        assert [damage.seq for damage in await host.sessions.verify("s")] == [1]
        copy = await host.sessions.salvage("s")
        await host.agents.invoke("a", "And?", session_id=copy.id)
    note, photo = model.requests[-1].messages[0].content
    assert "has no file" in note and photo == PHOTO


async def test_retention_takes_the_bytes_too():
    async with host_on({"use": "memory"}, sessions={"retention_days": 1e-6}) as host:
        await host.agents.invoke("a", [REPORT])
        async with asyncio.timeout(10):
            while await kinds(host):
                await asyncio.sleep(0.02)


async def test_a_file_is_written_even_as_the_host_stops():
    async with host_on(store := {"use": "sqlite"}) as host:
        (await host.sessions.create("s")).append("user/message", {"content": [REPORT]}, "append")
    async with host_on(store) as host:
        assert await host.sessions.read_file("s", REPORT.digest) == REPORT.data


async def test_a_file_steers_a_turn_on_another_host(durable):
    began, go = asyncio.Event(), asyncio.Event()

    async def slow(request):
        began.set()
        await go.wait()
        return "One."

    async with host_on(durable, model := ScriptedModel(slow, "Two.")) as one, host_on(durable) as other:
        run = await one.agents.start("a", "Wait.", session_id="s")
        await began.wait()
        await (await other.agents.attach("s")).steer(["Also this.", REPORT])
        go.set()
        assert (await run.result()).text == "Two."
    assert model.requests[-1].messages[-1].content[1].data == REPORT.data


async def test_a_file_of_one_conversation_can_be_sent_to_another_and_replayed():
    async with host_on({"use": "memory"}) as host:
        await host.agents.invoke("a", [REPORT, PHOTO], session_id="s")
        await host.agents.invoke("a", (await host.conversations.messages("s")).items[0].files, session_id="t")
        await host.sessions.delete("s")
        await host.agents.invoke("a", ["And?", PHOTO], session_id="t")
        Path("t.jsonl").write_text("\n".join([line async for line in host.sessions.export("t")]))
    Path("compose.toml").write_text('[providers.mock]\n[agents.a]\nmodel = "mock/m"')
    report = await rerun(await Recording.exported(Path("t.jsonl")), [Path("compose.toml").absolute()], {})
    assert report.difference is None
    tree = {"providers": {"replay": {"file": "t.jsonl"}}, "agents": {"a": {"model": "replay/m"}}}
    async with Host.from_dict(tree) as host:
        assert (await host.agents.invoke("a", [REPORT, PHOTO])).text == "Seen."
        with failing("replay_differs"):
            await host.agents.invoke("a", [File.from_bytes(pdf("Sales fell"), name="q3.pdf"), PHOTO])


async def test_what_was_stored_with_files_opens():
    """Never change the folder `files_v2`."""
    shutil.copytree(STORED / "store", "logs")
    async with host_on({"use": "jsonl", "path": "logs"}) as host:
        exported = (STORED / "export.jsonl").read_text().splitlines()
        await host.sessions.import_(exported, id="copy")
        for id in "s", "copy":
            asked, answer = (await host.conversations.messages(id, scope=ALL_SCOPES)).items
            assert await asked.files[0].read() == pdf("Sales rose")
            assert await answer.tool_calls[0].files[0].text() == "Buy milk"
        assert [json.loads(line) async for line in host.sessions.export("s")] == [*map(json.loads, exported)]
