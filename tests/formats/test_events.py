"""Exported logs with the events that no stored fixture has. Each is named after its event. Never change one."""

import json
from pathlib import Path

import pytest

from par_host import Host

FILES = sorted((Path(__file__).parent / "events_v1").glob("*.jsonl"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_a_stored_event_is_read_whole(file):
    lines = file.read_text(encoding="utf-8").splitlines()
    async with Host.from_dict({}) as host:
        header = (await host.sessions.import_(lines)).header
        events = await host.sessions.read(header.id, scope=header.scope)
        assert not await host.sessions.verify(header.id, scope=header.scope)
    assert [(each.type, each.data) for each in events] == [(e["type"], e["data"]) for e in map(json.loads, lines[1:])]
    assert file.stem.replace("-", "/") in [event.type for event in events]
