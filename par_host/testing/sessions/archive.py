"""Cold reads, export and import, damage, and erasure."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from par_host import ALL_SCOPES, RecordBatch, Replace, SessionService, SessionTip, StoredSession, session_corrupt
from par_host.testing.sessions import logs
from par_host.testing.sessions.logs import TWO_TURNS, add, answer, asks, end, note, rewind, start, user
from par_host.testing.sessions.rig import LOADS, SCOPED, VALID, Rig, RigContract, refused

COLD = "The promise of cold reads (no lease, and no change)"
MOVED = "The promise of export (an import is the same session, whole or not at all)"
REPORTED = "The promise of verify (damage is reported by position, and what is readable can be saved)"
ERASED = "The promise of erasure (all of one tenant's sessions go, and nobody else's)"


async def exported(sessions: SessionService, id: str) -> list[str]:
    return [line async for line in sessions.export(id, scope=ALL_SCOPES)]


class ArchiveTests(RigContract):
    async def test_cold_reads_take_no_lease_and_repair_nothing(self, rig: Rig) -> None:
        async with rig as sessions:
            async with sessions.exclusive("s", scope="ana", create=True) as session:
                add(session, start(), user("Go."), asks("a"))
                assert len(await sessions.read("s", scope="ana")) == 3, f"{COLD}: live events count, flushed or not"
            before, other = await rig.store.stored("s"), await rig.another()
            assert [event.seq for event in await other.read("s", 1, 99, scope="ana")] == [1, 2], COLD
            assert (len(await exported(other, "s")), list(await other.verify("s", scope="ana"))) == (4, []), COLD
            assert (await rig.store.stored("s"), rig.stores[1].leases) == (before, {}), COLD
            assert [id async for id in other.ids()] == [], SCOPED
            for reading in (other.read("s"), other.verify("s"), other.salvage("s"), anext(other.export("s"))):
                with refused("session_not_found", SCOPED):
                    await reading

    async def test_an_import_is_the_same_session(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create("s", scope="ana", kind="job"), *TWO_TURNS, *map(note, range(600)))
            session.append(*note("a\u2028b\0"), status="queued", wake_at=5)
            events, surface = await session.snapshot_events(), session.surface
            await sessions.close(session)
            before, lines = await rig.store.stored("s"), await exported(sessions, "s")
            await sessions.delete("s", scope="ana")
            imported = await sessions.import_(["\ufeff" + lines[0], "", *(f"{line}\r\n" for line in lines[1:])])
            tip = SessionTip(session.header, len(events), "queued", 5)
            assert (imported.header, imported.created, imported.added) == (tip.header, True, tip.seq), MOVED
            assert await sessions.tip("s", scope="ana") == tip, MOVED
            if hasattr(sessions, "tips"):
                assert [each async for each in sessions.tips(scope="ana")] == [tip], MOVED
                assert not [each async for each in sessions.tips()], SCOPED
            assert replace(await rig.store.stored("s"), revision=before.revision) == before, MOVED
            again = await (await rig.another()).open("s", scope="ana")
            assert (await again.snapshot_events(), again.surface) == (events, surface), MOVED
            renamed = await sessions.import_(sessions.export("s", scope="ana"), id="t", scope="ben")
            assert await sessions.read(renamed.header.id, scope="ben") == events, MOVED

    async def test_importing_again_adds_only_what_is_new(self, rig: Rig) -> None:
        async with rig as sessions:
            session = add(await sessions.create("s"), note(0))
            await sessions.import_(await exported(sessions, "s"), id="copy")
            lines = await exported(sessions, add(session, note(1), note(2)).id)
            assert [(await sessions.import_(lines, id="copy")).added for _ in "12"] == [2, 0], MOVED
            await sessions.close(add(await sessions.open("copy"), note("its own")))
            with refused("session_exists", f"{MOVED}: logs that have diverged must not be merged"):
                await sessions.import_(await exported(sessions, add(session, note(3), note(4)).id), id="copy")
            assert (await sessions.import_(lines, id="copy", scope="ben")).created, SCOPED
            await logs.write(sessions, "taken", kind="job")
            with refused("session_exists", f"{MOVED}: another session has the id"):
                await sessions.import_(lines, id="taken")

    async def test_a_damaged_export_imports_nothing(self, rig: Rig) -> None:
        async with rig as sessions:
            lines = await exported(sessions, add(await sessions.create("s"), *TWO_TURNS).id)
            wrongs: list[Any] = [
                [],
                lines[1:],
                lines[:-1],
                [*lines[:3], *lines[4:]],
                [*lines[:-1], "{"],
                lines * 2,
                [7],
            ]
            changes: Any = {"wake_at": -1}, {"updated_at": 1.5}, {"updated_at": 2**64}, {"status": ""}, {"session": {}}
            for wrong in wrongs + [[json.dumps(json.loads(lines[0]) | change), *lines[1:]] for change in changes]:
                with refused("invalid_export", MOVED):
                    await sessions.import_(wrong, id="copy")
            assert [id async for id in sessions.ids()] == ["s"], MOVED

    async def test_damage_anywhere_is_reported_and_the_rest_is_salvaged(self, rig: Rig) -> None:
        async with rig as sessions:
            await sessions.close(add(await sessions.create("s"), *TWO_TURNS))
            header, records = (await rig.store.stored("s")).header, await rig.store.records("s", 0, 99)
            for seq in range(len(records)):
                id, damaged = f"d{seq}", [*records[:seq], "#damage#", *records[seq + 1 :]]
                await rig.store.put(RecordBatch(replace(header, id=id), 0, damaged, 1, create=True))
                assert [damage.seq for damage in await sessions.verify(id)][:1] == [seq], REPORTED
                with refused("session_corrupt", f"{LOADS}: damage must not be passed over"):
                    await sessions.read(id)
                copy = await sessions.open((await sessions.salvage(id)).id)
                assert not copy.surface.pending and not await sessions.verify(copy.id), f"{VALID}: after a salvage"
                texts = {message.text for message in copy.surface.messages}
                assert len(texts & {"Look twice.", "Meanwhile.", "Seen.", "Again.", "Seen again."}) >= 4, REPORTED
                assert list(await rig.store.records(id, 0, 99)) == damaged, f"{REPORTED}: the original must stay"
                last = (await copy.snapshot_events())[-1]
                assert (last.type, last.data["source"], last.data["damaged"][0]) == ("session/salvaged", id, seq)
                assert copy.turn and copy.status == copy.turn.status != "running", f"{VALID}: after a salvage"
            for id, damaged in {"doubled": [*records[:2], *records[1:]], "gap": [*records[:2], *records[3:]]}.items():
                await rig.store.put(
                    RecordBatch(replace(header, id=id, scope="ana", kind="job"), 0, damaged, 1, create=True)
                )
                assert [damage.seq for damage in await sessions.verify(id, scope="ana")] == [2], f"{REPORTED}: {id}"
                saved = await sessions.salvage(id, f"{id} saved", scope="ana")
                assert (saved.id, saved.scope, saved.kind) == (f"{id} saved", "ana", "job"), REPORTED
                with refused("session_exists", REPORTED):
                    await sessions.salvage(id, saved.id, scope="ana")

    async def test_damage_that_the_store_finds_is_reported_too(self, rig: Rig) -> None:
        async def read(key: str, start: int, stop: int) -> Sequence[str]:
            if key == torn and start <= 3 < stop:
                raise session_corrupt(key, "a record cannot be read")
            return await rig.store.real.read(key, start, stop)

        async def stat(key: str) -> StoredSession | None:
            if key == torn:
                raise session_corrupt(key, "its header cannot be read")
            return await rig.store.real.stat(key)

        async with rig as sessions:
            await logs.write(sessions, "s", *map(user, "abcdefg"))
            other, torn = await rig.another(), await rig.store.key("s")
            for method, seqs in (read, [3]), (stat, [None, 3]):
                vars(rig.stores[1])[method.__name__] = method
                assert [damage.seq for damage in await other.verify("s")] == seqs, REPORTED
                assert logs.texts(await other.open((await other.salvage("s")).id)) == [*"abcefg"], REPORTED

    async def test_rewinds_and_handoffs_shape_the_surface_of_every_copy(self, rig: Rig) -> None:
        one, two = (2, user("one")), (3, answer("ONE"))
        turns = (
            note(0),
            start(),
            one[1],
            two[1],
            end(),
            start(request_id="r"),
            user("two"),
            answer("TWO"),
            end("failed"),
        )
        alone = start(), logs.handoff(context=False), user("alone")
        cases = [  # What follows those turns, the texts on the surface, the turn's status, and where "r" is found.
            ([rewind(5, requests=["r"])], "one ONE", "completed", 9),
            ([rewind(3, kept=[3, 6])], "one ONE two", "completed", 5),
            ([user("sum", Replace(2, 6)), rewind(5, one, two)], "one ONE", "completed", 5),
            ([*alone, end("failed")], "alone", "failed", 5),
            ([*alone, end()], "one ONE two TWO alone", "completed", 5),
            ([*alone, logs.handoff(), end("failed")], "one ONE two TWO alone", "failed", 5),
            ([*alone, end("failed"), rewind(6)], "one ONE", "completed", 5),
        ]
        async with rig as sessions:
            other = await rig.another()
            for id, (drafts, texts, status, request) in zip("abcdefg", cases, strict=True):
                await logs.write(sessions, id, *turns, *drafts, *map(note, range(300)))
                assert not await sessions.verify(id), REPORTED
                header, records = (await rig.store.stored(id)).header, await rig.store.records(id, 1, 999)
                await rig.store.put(RecordBatch(replace(header, id="torn" + id), 0, ["#", *records], 1, create=True))
                for service, copy in (sessions, id), (other, id), (other, (await other.salvage("torn" + id)).id):
                    async with service.exclusive(copy) as session:
                        found = logs.texts(session), session.turn and session.turn.status
                        assert found == (texts.split(), status), f"{VALID}: {found} after {drafts}"
                        assert await session.find_request("r") == request - (copy != id), f"{MOVED}: its requests"

    async def test_erasing_a_scope_deletes_its_sessions_of_every_kind(self, rig: Rig) -> None:
        async with rig as sessions:
            for scope in ("ana", "ben"):
                parent = add(await sessions.create(scope, scope=scope), user("Hush."))
                for session in (await sessions.fork(parent), await sessions.create(kind="job", parent=parent), parent):
                    await sessions.close(session)
            await (await rig.host()).erase("ana")
            left = [stored.header.scope for stored in await rig.store.real.list()]
            assert left == ["ben"] * 3, ERASED
            with refused("session_not_found", f"{ERASED}: a warm copy must not outlive it"):
                await sessions.open("ana", scope="ana")
