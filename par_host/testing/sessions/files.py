"""The files of a session, for a service that has `read_file`."""

import itertools
import json
from base64 import b64encode
from contextlib import suppress
from typing import Any

from par_host import File, Image, ParError
from par_host.testing.sessions.archive import MOVED, REPORTED, exported
from par_host.testing.sessions.logs import Draft, add, asks, write
from par_host.testing.sessions.rig import SCOPED, Rig, RigContract, refused

FILES = "The promise of files (their bytes are stored before their event, and go wherever their session goes)"
REPORT, NOTES = File.from_bytes(b"long " * 200_000, name="report.txt"), File.from_bytes(b"short", name="notes.txt")
LINK = Image("https://example.com/a.png")


def shows(*parts: Any) -> Draft:
    return "user/message", {"content": [*parts]}, "append"


WITH_FILES: tuple[Draft, ...] = (
    *(shows("Read.", REPORT, LINK), asks("a")),
    ("tool/result", {"call_id": "a", "content": "", "files": [NOTES, {"image": LINK.url}, REPORT]}, "append"),
)


class FileTests(RigContract):
    async def test_files_go_wherever_their_session_goes(self, rig: Rig) -> None:
        async with rig as sessions:
            if not hasattr(sessions, "read_file"):
                return
            await write(sessions, "s", *WITH_FILES, scope="ana")
            await write(sessions, "s", scope="ben")
            with refused("file_not_found", SCOPED):
                await sessions.read_file("s", NOTES.digest, scope="ben")
            await sessions.delete("s", scope="ben")
            lines, encoded = await exported(sessions, "s"), b64encode(REPORT.data).decode()
            assert [encoded in line for line in lines] == [False, True, False, False], f"{MOVED}: each file once"
            for altered in f"AAAA{encoded}", f"?{encoded}":
                with refused("invalid_export", f"{MOVED}: a file was altered"):
                    await sessions.import_([line.replace(encoded, altered) for line in lines], id="import")
            await sessions.import_(lines, id="import")
            await sessions.close(await sessions.fork("s", None, "fork", scope="ana"))
            with refused("session_exists", FILES):
                await sessions.fork("s", None, "fork", scope="ana")
            await sessions.salvage("s", "salvage", scope="ana")
            other, ids = await rig.another(), ["s", "fork", "import", "salvage"]
            assert [id async for id in other.ids(scope="ana")] == sorted(ids), f"{FILES}: they are no sessions"
            for id in ids:
                async with other.exclusive(id, scope="ana") as cold:
                    said, _, seen = (message.content for message in cold.surface.messages)
                    assert (said, seen) == (("Read.", REPORT, LINK), ("", NOTES, LINK, REPORT)), f"{FILES}: {id}"
                    notes: Any = seen[1]
                    async with other.exclusive(None, create=True) as stranger:
                        with refused("invalid_event", f"{FILES}: an event without its bytes"):
                            add(stranger, shows(notes))
                    add(cold, shows(notes))
                    assert await notes.read() == NOTES.data, f"{FILES}: {id}"
                assert await other.read_file(id, REPORT.digest, scope="ana") == REPORT.data, f"{FILES}: {id}"
                await other.delete(id, scope="ana")
            assert not await rig.store.real.list(), f"{FILES}: bytes outlived their session"
            await sessions.import_([json.dumps({**json.loads(line), "files": {}}) for line in lines], scope="default")
            assert [damage.seq for damage in await sessions.verify("s")] == [0, 2], f"{REPORTED}: lost files"
            assert len(await exported(sessions, "s")) == 4 and await sessions.salvage("s"), f"{FILES}: after a loss"

    async def test_no_crash_leaves_an_event_without_its_bytes_or_bytes_without_an_owner(self, rig: Rig) -> None:
        async with rig as sessions:
            for writes in itertools.count() if hasattr(sessions, "read_file") else ():
                doomed = await rig.another()
                rig.stores[-1].writes_left = writes
                with suppress(ParError):
                    await write(doomed, "s", shows(NOTES))
                    await doomed.close(await doomed.fork("s", None, "fork"))
                for id in "s", "fork":
                    with suppress(ParError):
                        assert not await sessions.verify(id), f"{FILES}: after {writes} writes"
                    with suppress(ParError):
                        await sessions.delete(id)
                assert not await rig.store.real.list(), f"{FILES}: bytes were left after {writes} writes"
                if not rig.stores[-1].has_crashed:
                    break
