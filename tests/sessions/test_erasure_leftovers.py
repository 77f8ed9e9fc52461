"""What an erase or a deletion could overlook."""

import asyncio
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, Host, ListSessions, TraceLineage
from support.agents import failing

JSONL = {"services": {"session_storage": {"use": "jsonl"}}}


async def say(host, id="s", scope="ana"):
    async with host.sessions.exclusive(id, scope=scope, create=True) as session:
        session.append("user/message", {"content": "zebra"}, "append")


def traces():
    return [path for path in Path().rglob("*") if path.is_file() and b"zebra" in path.read_bytes()]


async def test_scan_erases_from_the_index_that_was_used_before():
    async with Host.from_dict({}) as host:
        await say(host)
        await host.session_query.query(ListSessions(scope="ana"))
    assert any("index" in path.parts for path in traces())
    async with Host.from_dict({"services": {"session_query": {"use": "scan"}}}) as host:
        await host.erase("ana")
    assert traces() == []


@pytest.mark.parametrize("legible", [True, False])
async def test_a_damaged_header_is_erased_or_named(legible):
    async with Host.from_dict(JSONL) as host:
        await say(host)
    (file,) = traces()
    file.write_text(file.read_text().replace('"conversation"', '"conversatiox"' if legible else "####"))
    async with Host.from_dict(JSONL) as host:
        await host.sessions.salvage("s", "copy", scope=ALL_SCOPES)
        if not legible:
            with failing("erase_incomplete") as caught:
                await host.erase("ana")
            assert "'copy', 's'" in str(caught.value)
            for id in ("s", "copy"):
                await host.sessions.delete(id, scope=ALL_SCOPES)
        await host.erase("ana")
    assert traces() == []


@pytest.mark.parametrize("scope", ["ana", "ben"])
async def test_a_session_that_takes_a_deleted_parents_id_is_no_relative(scope):
    async with Host.from_dict({}) as host:
        await say(host)
        await host.sessions.close(await host.sessions.fork("s", None, "f", scope="ana"))
        await host.sessions.delete("s", scope="ana")
        await asyncio.sleep(0.002)
        await say(host, scope=scope)
        fork, stranger = [await host.session_query.query(TraceLineage(id, scope=ALL_SCOPES)) for id in "fs"]
    assert (list(fork.ancestors), fork.missing_parent, list(stranger.descendants)) == ([], "s", [])
