"""The contract of the `session_query` service."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

import pytest

from par_host import (
    ALL_SCOPES,
    LOG_VERSION,
    Host,
    ListConversations,
    ListSessions,
    ReadEvents,
    RecordBatch,
    Replace,
    SearchSessions,
    SessionHeader,
    SessionInfo,
    SessionStats,
    SumSessions,
    TraceLineage,
    Usage,
)
from par_host.testing.contract import StoreContract, service_of
from par_host.testing.sessions.logs import Draft, add, answer, asks, end, handoff, result, rewind, start, user
from par_host.testing.sessions.rig import SCOPED, WatchedStorage, refused
from par_host.testing.storage.harness import files_holding

LISTS = "The promise of listings (newest first, by every filter, in pages that changes do not upset)"
FINDS = "The promise of search (a text is found by its words, and no character is an operator)"
TELLS = "The promise of summaries (titles, statistics and lineage follow from the log)"
FRESH = "The promise of freshness (a query sees the store as it is now, and this host's unflushed events)"
COLD = "The promise of cold reads (a query takes no lease and changes no session)"
DAMAGE = "The promise about damage (it is reported by position, and harms no other session)"
REFUSES = "The promise about bad requests (they get a clear error)"

SEARCHES = {
    # A text: the queries that find it, and those that do not.
    "Move rack-17 at six o'clock": (["rack-17", "RACK", "17 rack", "o'clock", "o\u2019clock"], ["rack-1", "17-rack"]),
    "I write C++, not C#": (["c++", "c#", "NOT", '"write', "(write*", "^write"], ["c", "write OR read", "writ*"]),
    "Plain C has a:b": (["c", "a:b", "-plain"], ["c++", "b:a", "terms:plain", "", " ", '"', "*", "\x00", "\ud800"]),
    "left\x00right snake_case": (["left\x00right", "right", "snake", "snake_case"], ["leftright"]),
    "She was running libraries": (["run", "runs", "library"], ["runner", "run away"]),
    "Café STRAßE Łódź \uff21\uff29": (["cafe", "cafe\u0301", "strasse", "lodz", "ai"], ["caf"]),
    "周末去图书馆借小说": (["图书馆", "小说", "周", "书", "说", "小说 周末"], ["图馆", "书店", "说周"]),
    "湖北\uff0c京东用Python写": (["湖北", "京东", "python", "用python写"], ["北京"]),
    "ガス 서울에서 किताब 👍": (["ガス", "서울", "किताब", "👍"], ["カス", "कातिब", "👎"]),
}


def _title(text: str) -> Draft:
    return "session/title", {"title": text}, None


def _note(source: str, text: str = "note") -> Draft:
    return "user/message", {"content": text, "source": source}, "append"


def _ends(status: str, **data: Any) -> Draft:
    return "turn/end", {"status": status, **data}, None


_ASKED, _CHECKED = (start(), user("ask"), answer("pear")), (start(needs=["output_validator"]), user("ask"))
LOGS: list[tuple[list[Draft], str, dict[str, int]]] = [
    # A log, its title, and the seq at which each of "ask", "pear", "plum" and "note" is found, if it is.
    ([user("ask"), answer("pear"), user("plum"), rewind(1)], "ask", {"ask": 0}),
    ([user("ask"), answer("pear"), rewind(1), answer("plum"), rewind(0), user("pear")], "pear", {"pear": 5}),
    ([user("ask"), _title("plum"), answer("pear"), rewind(0), user("pear")], "plum", {"plum": 1, "pear": 4}),
    ([_title("plum"), user("ask"), answer("pear"), rewind(2), _title("")], "ask", {"plum": 0, "ask": 1}),
    ([*_ASKED, _note("agents"), answer("plum"), end()], "ask", {"ask": 1, "plum": 4}),
    ([*_ASKED, _note("continuation", "on"), answer("plum"), end()], "ask", {"ask": 1, "pear": 2, "plum": 4}),
    ([*_ASKED, _note("continuation", "on"), answer("plum"), _note("agents")], "ask", {"ask": 1}),
    ([*_ASKED, user("plum"), _note("agents")], "ask", {"ask": 1, "pear": 2, "plum": 3, "note": 4}),
    ([*_ASKED, _note("memory"), end("failed")], "ask", {"ask": 1, "pear": 2, "note": 3}),
    ([*_ASKED, _ends("completed", text="plum")], "ask", {"ask": 1, "plum": 3}),
    ([*_ASKED, _ends("failed", error={"code": "invalid_output"})], "ask", {"ask": 1}),
    ([*_ASKED, handoff(needs=["output_validator"]), answer("plum"), end("failed")], "ask", {"ask": 1, "pear": 2}),
    ([*_CHECKED, answer("pear"), _note("continuation", "on"), end("failed")], "ask", {"ask": 1, "pear": 2}),
    ([*_CHECKED, asks("a"), result("a", text="plum"), answer("pear"), end("failed")], "ask", {"ask": 1, "plum": 3}),
    ([*_ASKED, end("failed"), rewind(3), _note("agents")], "ask", {"ask": 1, "pear": 2, "note": 5}),
    ([user("words " * 20)], "words " * 9 + "words…", {}),
    ([user("a " + "b" * 60), user("c")], "a " + "b" * 58 + "…", {}),
    ([user("a" * 60)], "a" * 60, {}),
]


class Bench:
    """A host to query, and another that writes to the same store behind its back."""

    def __init__(self, host: Host, store: WatchedStorage, other: Host) -> None:
        self.host, self.store, self.other = host, store, other.sessions
        self.query = host.session_query.query

    async def put(self, id: str, time: int, *texts: str, status: str | None = None, **header: Any) -> None:
        made = SessionHeader(id, created_at=time, **header)
        await self.store.put(RecordBatch(made, 0, [], time, status, create=True))
        if texts:
            await self.say(id, *texts)

    async def say(self, id: str, *texts: str) -> None:
        async with self.other.exclusive(id, scope=ALL_SCOPES) as session:
            for text in texts:
                session.append("user/message", {"content": text}, "append")

    async def pages(self, request: Any) -> list[Any]:
        pages = [await self.query(request)]
        while pages[-1].cursor:
            pages.append(await self.query(replace(request, cursor=pages[-1].cursor)))
        return pages

    async def ids(self, text: str | None = None, **fields: Any) -> list[str]:
        request: Any = ListSessions(**fields) if text is None else SearchSessions(text, **fields)
        return [item.id for item in (await self.query(request)).items]


@asynccontextmanager
async def _bench(mount: Mapping[str, Any], storage: Mapping[str, Any]) -> AsyncIterator[Bench]:
    async with AsyncExitStack() as stack:
        tree = {"services": {"session_storage": dict(storage), "session_query": {"enabled": False}}}
        other = await stack.enter_async_context(Host.from_dict(tree))
        store = WatchedStorage(service_of(other, "session_storage"))
        host = Host.from_dict({"services": {"session_query": dict(mount)}}, instances={"session_storage": store})
        await stack.enter_async_context(host)
        stack.callback(store.writable.set)
        yield Bench(host, store, other)


class SessionQueryContract(StoreContract):
    """Subclass it and supply `mount`, the `[services.session_query]` table."""

    @pytest.fixture
    def bench(self, mount: Mapping[str, Any], storage: Mapping[str, Any]) -> Any:
        return _bench(mount, storage)

    async def test_filters(self, bench: Any) -> None:
        async with bench as b:
            await b.put("a", 3, "word", status="done")
            await b.put("b", 1, "word", parent="a")
            await b.put("c", 2, "word")
            await b.put("job", 4, "word", kind="task")
            async with b.other.exclusive("c") as session:
                session.append("turn/start", {"agent": "clerk"})
            cases: list[tuple[dict[str, Any], list[str]]] = [
                ({}, ["a", "c", "b"]),
                ({"kind": None}, ["job", "a", "c", "b"]),
                ({"kind": "task"}, ["job"]),
                ({"ids": ["b", "a", "z"]}, ["a", "b"]),
                ({"ids": []}, []),
                ({"status": "done"}, ["a"]),
                ({"agent": "clerk"}, ["c"]),
                ({"parent": "a"}, ["b"]),
                ({"created_from": 2}, ["a", "c"]),
                ({"created_from": 1, "created_to": 2}, ["c", "b"]),
            ]
            for filters, ids in cases:
                assert await b.ids(**filters) == await b.ids("word", **filters) == ids, f"{LISTS}: {filters}"
                assert (await b.query(SumSessions(**filters))).sessions == len(ids), f"{LISTS}: {filters}"

    @pytest.mark.parametrize("first", [ListSessions(limit=2), SearchSessions("word", limit=2)], ids=["list", "search"])
    async def test_pages_outlast_changes(self, bench: Any, first: ListSessions) -> None:
        async with bench as b:
            for id in "abcde":
                await b.put(id, 5, "word")
            page = await b.query(first)
            assert [item.id for item in page.items] == ["e", "d"], LISTS
            await b.other.delete("d")
            await b.put("new", 6, "word")
            await b.say("a", "word again")
            last = await b.query(replace(first, cursor=page.cursor, limit=3))
            assert ([item.id for item in last.items], last.cursor) == (["c", "b", "a"], None), LISTS
            cursors: list[Any] = ["", "nonsense", "é", page.cursor[:-4], 7]
            for wrong in [replace(first, cursor=page.cursor, kind=None), *(replace(first, cursor=c) for c in cursors)]:
                with refused("invalid_cursor", REFUSES):
                    await b.query(wrong)

    async def test_words(self, bench: Any) -> None:
        async with bench as b:
            for number, (text, (hits, misses)) in enumerate(SEARCHES.items()):
                await b.put(id := f"s{number}", number, text)
                for query in hits:
                    assert await b.ids(query, ids=[id]), f"{FINDS}: {query!a} must find {text!a}"
                for query in misses:
                    assert not await b.ids(query, ids=[id]), f"{FINDS}: {query!a} must not find {text!a}"

    async def test_a_common_word_is_found_as_a_rare_one_is(self, bench: Any) -> None:
        async with bench as b:
            for time, id in enumerate("abcdefghijk"):
                await b.put(id, time, "other", *["word"] * (800 if id < "c" else 0))
            for fields, ids in ({}, "ba"), ({"limit": 1}, "b"), ({"created_to": 0}, "a"), ({"scope": "ana"}, ""):
                hits = (await b.query(SearchSessions("word", **fields))).items
                assert [(hit.id, hit.seq) for hit in hits] == [(id, 1) for id in ids], f"{FINDS}: {fields}"

    async def test_what_is_searched_and_counted(self, bench: Any) -> None:
        async with bench as b:
            async with b.other.exclusive("s", create=True) as session:
                call = {"id": "1", "name": "look", "arguments": "{}"}
                reply = {"content": "banana", "tool_calls": [call], "usage": {"input_tokens": 7}, "ms": 30}
                session.append("turn/start", {"agent": "clerk"}, status="running")
                session.append("request/header", {"model": "m", "instructions": "hidden", "tools": [], "settings": {}})
                session.append("user/message", {"content": "note", "source": "memory"}, "append")
                session.append("user/message", {"content": [{"image": "hidden"}, " An\napple "]}, "append")
                session.append("assistant/message", reply, "append")
                long = "filler " * 5000 + "cherry apples" + " filler" * 500
                session.append("tool/result", {"call_id": "1", "content": long, "ms": 4}, "append")
                session.append("assistant/message", {"content": "summary", "ms": 1}, Replace(2, 5))
            stats = SessionStats(1, 1, 1, Usage(7), 30, 4)
            [info] = (await b.query(ListSessions())).items
            told = (info.title, info.agent, info.status, info.events, info.stats)
            assert told == ("An apple", "clerk", "running", 7, stats), TELLS
            async with b.other.exclusive("s") as session:
                session.append("session/title", {"title": "Fruit"})
            for word, seq in {"apple": 3, "banana": 4, "cherry apple": 5, "summary": 6, "fruit": 7}.items():
                [hit] = (await b.query(SearchSessions(word))).items
                assert (hit.seq, hit.session.title) == (seq, "Fruit"), f"{FINDS}: {word}"
                assert word in hit.snippet.lower() and len(hit.snippet) < 300, f"{FINDS}: the snippet of {word}"
            assert await b.ids("hidden") == await b.ids("banana cherry") == [], FINDS
            await b.other.close(await b.other.fork("s"))
            totals = await b.query(SumSessions())
            assert (totals.sessions, totals.stats) == (2, stats), f"{TELLS}: a fork counts only its own events"

    @pytest.mark.parametrize("live", [False, True])
    async def test_what_left_a_conversation_is_not_found(self, bench: Any, live: bool) -> None:
        async with bench as b:
            for number, (drafts, title, seqs) in enumerate(LOGS):
                id, sessions = f"s{number}", b.host.sessions if live else b.other
                session = add(await sessions.create(id), *drafts[:2])
                await sessions.flush(session)
                await b.ids()  # An index has the beginning, and must take back what the rest undoes.
                add(session, *drafts[2:])
                if not live:
                    await sessions.close(session)
                pages = {
                    word: await b.query(SearchSessions(word, ids=[id])) for word in ("ask", "pear", "plum", "note")
                }
                found = {word: hit.seq for word, page in pages.items() for hit in page.items}
                assert found == seqs, f"{FINDS}: {found} in {drafts}"
                assert (await b.query(ListSessions(ids=[id]))).items[0].title == title, f"{TELLS}: {drafts}"

    async def test_conversations_follow_activity_and_metadata(self, bench: Any) -> None:
        async with bench as b:
            for time, id in enumerate(["a", "b", "c", "d", "plugin:own"], 1):
                await b.put(id, time)
            await b.put("child", 6, parent="a")
            await b.put("fork", 7, parent="a", inherited=0)
            await b.put("job", 8, kind="task")
            await b.put("theirs", 9, scope="ana")
            await b.say("b", "word")
            for id, values in [
                ("a", {"n": 1, "x": [0.5]}),
                ("b", {"n": 1.0}),
                ("c", {"n": True}),
                ("d", {"n": 1}),
                ("d", {"n": None}),
            ]:
                async with b.other.exclusive(id) as session:
                    session.append("conversation/metadata", {"set": values})
            cases: list[tuple[dict[str, Any], str]] = [
                ({}, "b fork d c a"),
                ({"scope": ALL_SCOPES}, "b theirs fork d c a"),
                ({"metadata": {"n": 1}}, "b a"),
                ({"metadata": {"n": True}}, "c"),
                ({"metadata": {"x": [0.5], "n": 1.0}}, "a"),
                ({"metadata": {"n": 1}, "ids": ["a", "c"]}, "a"),
            ]
            for fields, ids in cases:
                pages = await b.pages(ListConversations(limit=2, **fields))
                assert [info.id for page in pages for info in page.items] == ids.split(), f"{LISTS}: {fields}"
            async with b.other.exclusive("d") as session:
                said = session.append(*user("word"))
                session.append("turn/start", {"agent": "clerk"})
                session.append("turn/usage", {"usage": {"output_tokens": 2}})
                last = session.append("turn/usage", {"usage": {"output_tokens": 5}, "child": "c"}, wake_at=2**50)
            info = SessionInfo(
                "d",
                "default",
                "conversation",
                "word",
                "clerk",
                None,
                2**50,
                4,
                last.time,
                None,
                None,
                6,
                SessionStats(1, usage=Usage(0, 2)),
                None,
                said.time,
            )
            assert (await b.query(ListConversations(limit=1))).items == [info], TELLS

    async def test_lineage(self, bench: Any) -> None:
        async with bench as b:
            for time, (id, parent) in enumerate({"a": "gone", "b": "a", "c": "b", "d": "c", "e": "b"}.items()):
                await b.put(id, time, parent=parent, kind="task" if id == "c" else "conversation")
            lineage = await b.query(TraceLineage("b"))
            below = [info.id for info in lineage.descendants]
            assert ([info.id for info in lineage.ancestors], lineage.missing_parent) == (["a"], "gone"), TELLS
            assert sorted(below) == ["c", "d", "e"] and below.index("c") < below.index("d"), TELLS
            await b.put("gone", 9, parent="d")
            cycle = await b.query(TraceLineage("b"))
            assert len(cycle.ancestors) + len(cycle.descendants) == 5, f"{TELLS}: a cycle must name each session once"

    async def test_event_pages(self, bench: Any) -> None:
        async with bench as b:
            async with b.other.exclusive("s", create=True) as session:
                for seq in range(600):
                    session.append("app/other" if seq % 250 else "app/rare", {})
            cases: list[tuple[dict[str, Any], Any]] = [
                ({}, range(600)),
                ({"start": 590, "limit": 4}, range(590, 600)),
                ({"start": 600}, []),
                ({"backward": True, "start": 9999}, range(599, -1, -1)),
                ({"backward": True, "start": 5, "limit": 2}, range(5, -1, -1)),
                ({"backward": True, "types": ["app/rare"], "limit": 2}, [500, 250, 0]),
            ]
            for fields, seqs in cases:
                pages = await b.pages(request := ReadEvents("s", **fields))
                assert [event.seq for page in pages for event in page.items] == list(seqs), f"{LISTS}: {fields}"
                assert all(len(page.items) <= request.limit for page in pages), f"{LISTS}: {fields}"

    async def test_scopes(self, bench: Any) -> None:
        async with bench as b:
            await b.put("theirs", 1, "word xyzzy7", scope="ana")
            await b.put("mine", 2, "word", parent="theirs")
            await b.put("below", 3, "word", scope="ana", parent="mine")
            async with b.host.sessions.exclusive("live", scope="ana", create=True) as session:
                session.append("user/message", {"content": "word"}, "append")
                assert await b.ids() == await b.ids("word") == ["mine"], SCOPED
                assert await b.ids("word", scope="ana") == ["live", "below", "theirs"], SCOPED
                assert await b.ids(ids=["theirs", "live"]) == [] and len(await b.ids(scope=ALL_SCOPES)) == 4, SCOPED
                assert (await b.query(SumSessions())).sessions == 1, SCOPED
                lineage = await b.query(TraceLineage("mine"))
                assert not lineage.ancestors and not lineage.descendants, SCOPED
                for request in (kind(id) for kind in (TraceLineage, ReadEvents) for id in ("theirs", "live", "none")):
                    with refused("session_not_found", SCOPED):
                        await b.query(request)
            await b.host.erase("ana")
            assert await b.ids("word", scope=ALL_SCOPES) == ["mine"], f"{FRESH}: after an erase"
            assert not await files_holding("xyzzy7"), f"{FRESH}: an erased text is left in a file"

    async def test_an_id_that_several_tenants_have(self, bench: Any) -> None:
        async with bench as b:
            await b.store.put(RecordBatch(SessionHeader("s", "ana", created_at=1), 0, [], 1, create=True), plain=True)
            await b.put("s", 1, scope="ben")
            for scope in "ana", "ben":
                await b.put("child", 2, scope=scope, parent="s")
                async with b.other.exclusive("s", scope=scope) as session:
                    session.append("user/message", {"content": f"word {scope}"}, "append")
            async with b.host.sessions.exclusive("s", scope="cy", create=True) as session:
                session.append("user/message", {"content": "word cy"}, "append")
                for scope in "ana", "ben", "cy":
                    [hit] = (await b.query(SearchSessions("word", scope=scope))).items
                    [event] = (await b.query(ReadEvents("s", scope=scope))).items
                    assert (hit.id, hit.snippet, event.data["content"]) == ("s", *[f"word {scope}"] * 2), SCOPED
                below = (await b.query(TraceLineage("s", scope="ben"))).descendants
                assert [(info.id, info.scope) for info in below] == [("child", "ben")], SCOPED
                for kind in TraceLineage, ReadEvents:
                    with refused("session_ambiguous", SCOPED):
                        await b.query(kind("s", scope=ALL_SCOPES))
                request, seen = ListSessions(scope=ALL_SCOPES, ids=["s"], limit=1), list[str]()
                for _ in range(3):
                    page = await b.query(request)
                    seen += [info.scope for info in page.items]
                    request = replace(request, cursor=page.cursor)
                assert (seen, page.cursor) == (["cy", "ben", "ana"], None), f"{LISTS}: of one id and one time"
            await b.host.sessions.delete("s", scope="ana")
            await b.other.delete("s", scope="cy")
            hits = (await b.query(SearchSessions("word", scope=ALL_SCOPES))).items
            assert [hit.session.scope for hit in hits] == ["ben"], f"{FRESH}: after deletions in other scopes"

    async def test_changes_by_others(self, bench: Any) -> None:
        async with bench as b:
            await b.put("s", 1, "one")
            assert await b.ids("one") == ["s"], FRESH
            await b.say("s", "two")
            assert await b.ids("one") == await b.ids("two") == ["s"], FRESH
            for texts in (["three", "four", "five"], ["six"]):  # made again with the same header: longer, then shorter
                await b.other.delete("s")
                await b.put("s", 1, *texts)
                assert (await b.ids("two"), await b.ids(texts[0])) == ([], ["s"]), f"{FRESH}: made again"
            await b.other.delete("s")
            assert await b.ids() == await b.ids("six") == [], f"{FRESH}: deleted"

    async def test_unflushed_events(self, bench: Any) -> None:
        async with bench as b:
            await b.put("s", 1, "stored", status="old")
            b.store.writable.clear()
            async with b.host.sessions.exclusive("s") as old, b.host.sessions.exclusive("new", create=True) as new:
                try:
                    for session in (old, new):
                        session.append("turn/start", {"agent": "clerk"}, status="running")
                        session.append("user/message", {"content": "stored later"}, "append")
                    hits = (await b.query(SearchSessions("stored", status="running"))).items
                    assert [(hit.id, hit.seq) for hit in hits] == [("new", 1), ("s", 0)], FRESH
                    assert (await b.ids("later"), await b.ids(status="old")) == (["new", "s"], []), FRESH
                    assert (await b.query(SumSessions())).stats.turns == 2, FRESH
                    assert len((await b.query(ReadEvents("new"))).items) == 2, FRESH
                    pages = await b.pages(ListSessions(limit=1))
                    assert [info.id for page in pages for info in page.items] == ["new", "s"], f"{LISTS}: live pages"
                finally:
                    b.store.writable.set()
            assert (await b.query(SumSessions())).stats.turns == 2, f"{FRESH}: once flushed, they still count once"

    async def test_cold_reads(self, bench: Any) -> None:
        async with bench as b:
            async with b.other.exclusive("s", create=True) as session:
                session.append("turn/start", {"agent": "clerk"})  # opening it would end this turn
            before = await b.store.find("s")
            for request in (ListSessions(), SearchSessions("x"), SumSessions(), TraceLineage("s"), ReadEvents("s")):
                await b.query(request)
            assert not b.store.leases and await b.store.find("s") == before, COLD

    async def test_damage(self, bench: Any) -> None:
        async with bench as b:
            await b.put("fine", 1, "word")
            await b.put("torn", 2, "first", "second", "word")
            await b.store.put(RecordBatch((await b.store.stored("torn")).header, 3, ["{torn", "torn}"], 2))
            await b.put("newer", 3, version=LOG_VERSION + 1)
            newer, torn, fine = (await b.query(ListSessions())).items
            assert "seq 3" in str(torn.damage) and "seq 0" in str(newer.damage) and not fine.damage, DAMAGE
            assert (torn.title, torn.events) == ("first", 3), f"{DAMAGE}: the part before it still counts"
            page = await b.query(SearchSessions("word"))
            assert [hit.id for hit in page.items] == ["torn", "fine"], DAMAGE
            for told in (page, await b.query(SearchSessions("absent")), await b.query(SumSessions())):
                assert sorted(told.damaged) == ["newer", "torn"], f"{DAMAGE}: none is passed over in silence"
            assert len((await b.query(ReadEvents("torn", limit=3))).items) == 3, DAMAGE
            with refused("session_corrupt", DAMAGE):
                await b.query(ReadEvents("torn"))

    async def test_bad_requests(self, bench: Any) -> None:
        wrong: dict[str, list[Any]] = {
            "limit": [0, 1001, "5", None],
            "scope": ["", None],
            "ids": ["abc", [1]],
            "agent": [1, "\ud800"],
            "created_from": ["today", 2**70],
            "text": [None, "x" * 10**6],
        }
        async with bench as b:
            requests: list[Any] = [replace(SearchSessions("x"), **{name: one}) for name in wrong for one in wrong[name]]
            filters: list[Any] = [["n"], {"n": None}, {1: 1}, {"n": float("nan")}, {"n": {1}}]
            requests += [*(ListConversations(metadata=each) for each in filters), ReadEvents("s", backward=filters[0])]
            assert not await b.ids("x" * 1000, limit=1000, created_from=0), REFUSES
            for request in [*requests, "list", ListSessions, ReadEvents("s", start=-1), ReadEvents("s", types="a/b")]:
                with refused("invalid_input", f"{REFUSES}: {ascii(request)[:200]}"):
                    await b.query(request)
