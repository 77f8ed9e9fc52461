"""What `log` does beyond the contract: its settings, its warm cache and its record format."""

import asyncio
import json

import pytest

from par_host import CompositionError, Host, ParError, RecordBatch, SessionHeader
from par_host.testing.sessions.events import nested
from par_host.testing.sessions.logs import add, end, extend, note, notes, start, texts, user, write
from par_host.testing.sessions.reopening import converse
from par_host.testing.sessions.rig import Rig


def make_rig(storage="memory", **settings):
    return Rig({"use": "log", **settings}, {"use": storage})


async def records_read(rig, sessions, id):
    before = rig.store.records_read
    await extend(sessions, id)
    return rig.store.records_read - before


async def test_the_session_unused_for_longest_leaves_the_cache():
    async with (rig := make_rig(warm_sessions=2)) as sessions:
        for id in "abac":
            await extend(sessions, id, user("Hello."))
        assert [await records_read(rig, sessions, id) for id in "acb"] == [0, 0, 1]


async def test_the_cache_is_bounded_in_size():
    async with (rig := make_rig(warm_mb=0.1)) as sessions:
        for id, size in {"a": 40_000, "b": 40_000, "c": 40_000, "huge": 200_000}.items():
            await write(sessions, id, user("x" * size), note(0))
        assert [await records_read(rig, sessions, id) for id in ("huge", "c", "b", "a")] == [2, 0, 0, 2]


async def test_request_ids_count_towards_the_size_of_the_cache():
    async with (rig := make_rig(warm_mb=0.01)) as sessions:
        await write(sessions, "s", *[event for n in range(200) for event in (start(request_id=f"r{n}"), end())])
        assert await records_read(rig, sessions, "s") > 0


@pytest.mark.parametrize("key", ["warm_sessions", "warm_mb"])
async def test_the_cache_can_be_turned_off(key):
    async with (rig := make_rig(**{key: 0})) as sessions:
        await write(sessions, "s", user("Hello."))
        assert await records_read(rig, sessions, "s") == 1


async def test_a_warm_session_reads_only_what_another_host_added():
    async with (rig := make_rig()) as sessions:
        session = add(await sessions.create("s"), *[user("Old.")] * 50)
        await asyncio.sleep(0.02)  # a session closed in the millisecond of its creation is not caught up
        await sessions.close(session)
        await extend(await rig.another(), "s", user("New."), user("Newer."))
        assert [await records_read(rig, sessions, "s") for _ in range(2)] == [3, 0]


async def test_a_log_restored_from_a_backup_is_read_afresh():
    async with (rig := make_rig()) as sessions:
        other = await rig.another()
        await write(sessions, "s", user("Saved."))
        await asyncio.sleep(0.02)
        await extend(sessions, "s", user("Lost."))
        backup = RecordBatch(
            (await rig.store.stored("s")).header, 0, await rig.store.records("s", 0, 1), 1, create=True
        )
        await other.delete("s")
        await rig.store.put(backup)
        await extend(other, "s", user("New."), user("Newer."))
        assert texts(await sessions.open("s")) == ["Saved.", "New.", "Newer."]


async def test_a_session_made_again_within_a_millisecond_is_read_afresh(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 10**18)
    async with (rig := make_rig()) as sessions:
        other = await rig.another()
        await write(sessions, "s", user("Old."), user("Same."))
        await other.delete("s")
        await write(other, "s", user("New."), user("Same."), user("More."))
        assert texts(await sessions.open("s")) == ["New.", "Same.", "More."]


async def test_with_no_wait_one_host_still_shares_its_lease():
    async with make_rig("sqlite", wait=0) as sessions:
        await write(sessions, "s")
        first, second = await asyncio.gather(sessions.open("s"), sessions.open("s"))
        assert first is second


async def test_a_turn_that_logs_nothing_leaves_no_session_unless_flushed():
    async with (rig := make_rig()) as sessions:
        await extend(sessions, "idle")
        async with sessions.exclusive("flushed", create=True) as session:
            await sessions.flush(session)
        assert [stored.header.name for stored in await rig.store.list()] == ["flushed"]


async def test_the_limits_count_levels_and_bytes_of_utf8(monkeypatch):
    monkeypatch.setattr("par_providers.sessions.records.MAX_RECORD_BYTES", 2**20)
    async with make_rig() as sessions:
        session = add(await sessions.create(), note(nested(99)), note("x" * (2**20 - 100)))
        for value, code in [(nested(100), "invalid_event"), ("é" * 2**19, "event_too_large")]:
            with pytest.raises(ParError) as caught:
                add(session, note(value))
            assert caught.value.code == code


async def test_a_split_write_stores_the_status_of_its_own_last_event(monkeypatch):
    monkeypatch.setattr("par_providers.sessions.writing.MAX_BATCH_CHARACTERS", 100)
    async with (rig := make_rig()) as sessions:
        session, append, seen = await sessions.create("s"), rig.store.append, []
        rig.store.append = lambda lease, batch: seen.append((batch.start, batch.status)) or append(lease, batch)
        for number in range(5):
            session.append(*note(number), status=f"after {number}")
        await sessions.flush(session)
        assert seen == [(0, "after 1"), (2, "after 3"), (4, "after 4")]


async def test_only_its_own_host_closes_a_session():
    async with (rig := make_rig()) as sessions:
        session, other = await sessions.create("s"), await rig.another()
        for wrong in (session, "s", None):
            with pytest.raises(ParError, match="is not a session of this host"):
                await other.close(wrong)
        assert await notes(add(session, note(0))) == [0]


async def test_a_store_that_fails_to_release_hides_no_other_outcome(caplog):
    async def unreachable(lease):
        raise OSError("no route")

    async with (rig := make_rig()) as sessions:
        rig.store.release = unreachable
        await write(sessions, "s", note(0))
        with pytest.raises(ParError, match="There is no session"):
            await sessions.open("missing")
    assert caplog.text.count("could not be released: no route") == 2


async def test_records_of_format_1_load():
    records = [
        '{"seq":0,"type":"user/message","time":1,"data":{"content":"Old."},"surface":"append"}',
        '{"seq":1,"type":"turn/start","time":1,"data":{"agent":"a","request_id":"r"}}',
        '{"seq":2,"type":"user/message","time":1,"data":{"content":"New."},"surface":[0,0],"checkpoint":'
        '{"surface":[2],"header":null,"requests":{"r":1},"earlier_requests":null,'
        '"turn":{"number":1,"start":1,"agent":"a","status":"running","steps":0,"usage":null}}}',
        '{"seq":3,"type":"turn/end","time":2,"data":{"status":"completed"}}',
    ]
    async with (rig := make_rig()) as sessions:
        await rig.store.put(RecordBatch(SessionHeader("s", version=1), 0, records, 2, create=True))
        session = await sessions.open("s")
        assert (texts(session), session.turn.status, await session.find_request("r")) == (["New."], "completed", 1)


@pytest.mark.parametrize(
    "damage",
    [
        {"surface": [10**6]},
        {"surface": [-1]},
        {"surface": [0]},
        {"surface": 7},
        {"turn": {"x": 1}},
        {"turn": {"usage": 7}},
        {"requests": 7},
    ],
)
async def test_a_damaged_checkpoint_is_reported_with_its_place(damage):
    async with (rig := make_rig()) as sessions:
        async with sessions.exclusive("sound", create=True) as session:
            converse(session, range(70))
        records = [json.loads(record) for record in await rig.store.records("sound", 0, 1000)]
        carrier = [record for record in records if "checkpoint" in record][-1]
        carrier["checkpoint"] |= damage
        lines = [json.dumps(record, separators=(",", ":")) for record in records]
        await rig.store.put(RecordBatch(SessionHeader("s"), 0, lines, 1, create=True))
        with pytest.raises(ParError) as caught:
            await (await sessions.open("s")).find_request("r0")
        assert caught.value.code == "session_corrupt"
        assert caught.value.details == {"session_id": "s", "seq": carrier["seq"]}


@pytest.mark.parametrize("setting", [{"wait": -1}, {"wait": float("nan")}, {"warm_sessions": 1.5}, {"warm_mb": -1}])
def test_a_wrong_setting_is_a_fault(setting):
    with pytest.raises(CompositionError, match=f"services.sessions.{next(iter(setting))}"):
        Host.from_dict({"services": {"sessions": setting}})
