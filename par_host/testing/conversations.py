"""The contract of the `conversations` service, which gives a chat screen its list and its messages."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import pytest

from par_host import (
    ALL_SCOPES,
    File,
    Host,
    Image,
    Message,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    Replace,
    RunContext,
    ToolCall,
)
from par_host.testing.agents.rig import promises, refused, same
from par_host.testing.contract import StoreContract, open_store
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.rig import PATIENCE

LISTED = "The promise of the list (a scope's own conversations, the most recently active first)"
SHOWN = "The promise of the view (messages are as a user saw them)"
REWOUND = "The promise of rewinding (what left the conversation is only in the log)"
UNCHANGED = "The promise of refusal (bad input changes nothing)"
WAV = "UklGRiQAAABXQVZFZm10IA=="
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}


def _is_polite(text: str) -> str:
    if text == "No.":
        raise ModelRetry("Be polite.")
    return text.replace("Yes", "Yes, gladly")


class ConversationsRig:
    """Starts hosts on one store, which share one scripted model."""

    def __init__(self, mount: Mapping[str, Any], storage: Mapping[str, Any], query: Mapping[str, Any]) -> None:
        self._services = {"conversations": dict(mount), "session_query": dict(query)}
        self._storage, self._store = storage, None
        self.stack, self.model = AsyncExitStack(), ScriptedModel()

    async def host(self) -> Host:
        if self._store is None:
            self._store = await open_store(self.stack, self._storage)
        agents = {
            "a": {"model": "mock/m", "instructions": "Serve {{who}}.", "variables": {"who": "all"}, "tools": ["look"]},
            "strict": {"model": "mock/m", "output_validator": _is_polite, "max_continuations": 1},
        }
        tree = {"services": {**self._services, "agents": {"poll_interval": 0.02}}, "agents": agents}
        instances = {"session_storage": self._store, "providers.mock": self.model}
        host = await self.stack.enter_async_context(Host.from_dict(tree, instances=instances))
        host.tools.register(lambda: "Seen.", name="look", description="Look.")
        return host

    async def say(self, host: Host, *texts: str, id: str = "s", **arguments: Any) -> None:
        """Each text is answered in capitals."""
        for text in texts:
            self.model.script(text.upper())
            await host.agents.invoke("a", text, session_id=id, **arguments)
            await asyncio.sleep(0.002)  # Times are whole milliseconds.

    async def held_turn(self, host: Host) -> tuple[Any, asyncio.Event]:
        """A turn of "s" that goes on once the event is set."""
        asked, go = asyncio.Event(), asyncio.Event()

        async def answer(request: ModelRequest) -> str:
            asked.set()
            await go.wait()
            return "LATE"

        self.model.script(answer)
        self.stack.callback(go.set)
        run = await host.agents.start("a", "slow", session_id="s")
        await asked.wait()
        return run, go

    @property
    def sent(self) -> list[str]:
        return [message.text for message in self.model.requests[-1].messages]


async def _texts(host: Host, id: str = "s") -> list[str]:
    return [message.text for message in (await host.conversations.messages(id)).items]


async def _ids(host: Host, **arguments: Any) -> list[str]:
    return [info.id for info in (await host.conversations.list(**arguments)).items]


async def _id_of(host: Host, text: str, id: str = "s") -> str:
    return next(each.id for each in (await host.conversations.messages(id)).items if each.text == text)


async def _summarise(host: Host, count: int) -> None:
    async with host.sessions.exclusive("s") as session:
        span = Replace(session.surface.seqs[0], session.surface.seqs[count - 1])
        session.append("user/message", {"content": "Summary.", "source": "compaction"}, span)


class ConversationsContract(StoreContract):
    """`mount` is the `[services.conversations]` table. Override `storage` or `query` for another store or index."""

    timeout: float = PATIENCE

    @pytest.fixture
    def query(self) -> Mapping[str, Any]:
        return {"use": "auto"}

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any], storage: Mapping[str, Any], query: Mapping[str, Any]) -> ConversationsRig:
        return ConversationsRig(mount, storage, query)

    @promises(LISTED)
    async def test_the_list_follows_activity_and_pages(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        for id in "b", "d", "a", "c":
            await rig.say(host, "hi", id=id)
        same(await _ids(host), ["c", "a", "d", "b"], "the list")
        async with host.sessions.exclusive("a") as session:
            await rig.say(host, "child", id="child", parent=RunContext(session))
        await rig.say(host, "hi", id="plugin:own")
        await rig.say(host, "hi", id="other", scope="other")
        await host.sessions.close(await host.sessions.create("job", kind="report"))
        await rig.say(host, "again", id="d")
        await host.conversations.update("b", title="Old", metadata={"pinned": True})
        same(await _ids(host), ["d", "c", "a", "b"], "the list after a message and a new title")
        same(await _ids(host, scope=ALL_SCOPES), ["d", "other", "c", "a", "b"], "the list of all scopes")
        first = await host.conversations.list(limit=2)
        await rig.say(host, "again", id="c")
        await host.sessions.close(await host.sessions.fork("b", None, "fork"))
        same(await _ids(host, cursor=first.cursor), ["a", "b"], "the second page, after changes to the first")
        same(await _ids(host, limit=1), ["fork"], "the latest")
        with refused("invalid_cursor", "a cursor of another filter"):
            await host.conversations.list(cursor=first.cursor, metadata={"pinned": True})

    @promises(LISTED)
    async def test_metadata_is_merged_and_filters(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        chats = host.conversations
        await chats.create("one", title="One", metadata={"pinned": True, "n": 1, "deep": {"a": [1], "b": "é\0"}})
        await chats.create("two", metadata={"pinned": 1, "n": 1.0})
        await chats.create("one", scope="other", metadata={"pinned": True})
        same(await _ids(host, metadata={"pinned": True}), ["one"], "those that have True, which is not 1")
        same(await _ids(host, metadata={"n": 1, "pinned": 1}), ["two"], "those that have two values")
        same(await _ids(host, metadata={"deep": {"b": "é\0", "a": [1]}}), ["one"], "those that have an object")
        info = await chats.update("one", metadata={"pinned": None, "deep": 2})
        same((info.title, info.metadata), ("One", {"n": 1, "deep": 2}), "the labels after an update")
        same(await _ids(await rig.host(), metadata={"pinned": True}), [], "those that have a key that was removed")
        bad: Any
        wide, deep = dict.fromkeys(map(str, range(62)), 0), json.loads('[{"a":' * 9 + "[]" + "}]" * 9)
        same(len((await chats.update("one", metadata=wide | {"deep": deep})).metadata), 64, "the most keys")
        for bad in {"n": float("nan")}, {"n": "é" * 8200}, {"n": object()}, ["n"], {"x": 0}, {"n": [deep]}:
            with refused("invalid_metadata", "metadata that is no small JSON object"):
                await chats.update("one", title="Lost", metadata=bad)
        for bad in "x" * 201, 7:
            with refused("invalid_input", "a title that is no short text"):
                await chats.update("one", title=bad)
        same((await chats.get("one")).title, "One", "the title after refused updates")
        info = await chats.update("two", scope=ALL_SCOPES, title="x" * 200)
        same((info.title, await chats.update("two")), ("x" * 200, info), "the longest title, and an empty update")
        same((await chats.update("one", scope="other", title="Own")).scope, "other", "whose was updated")
        same((await chats.create(scope=ALL_SCOPES)).scope, "default", "the scope of one that was made in all")

    @promises(LISTED)
    async def test_any_host_can_label_a_conversation_during_its_turn(self, rig: ConversationsRig) -> None:
        here, there = await rig.host(), await rig.host()
        run, go = await rig.held_turn(here)
        await there.conversations.update("s", title="Early", metadata={"there": 1})
        await here.conversations.update("s", title="Late", metadata={"here": 1})
        same(await _ids(there, metadata={"there": 1, "here": 1}), ["s"], "the list during the turn")
        go.set()
        same((await run.result()).text, "LATE", "the answer")
        same((await there.conversations.get("s")).title, "Late", "the title after the turn")

    @promises(SHOWN)
    async def test_messages_are_the_originals_without_notes(self, rig: ConversationsRig) -> None:
        host, image = await rig.host(), Image("https://example.com/a.png")

        @host.hooks.add
        async def prepare_turn(turn: Any) -> None:
            turn.context.append(("notes", "A secret note."))

        rig.model.script(["Wait.", rig.model.call("look")], rig.model.call("look"), "Done.")
        await host.agents.invoke("a", ["See.", image], session_id="s")
        await _summarise(host, 4)
        items = (await host.conversations.messages("s")).items
        same(
            [(m.role, m.text, m.files, [(c.name, c.result, c.offset) for c in m.tool_calls]) for m in items],
            [
                ("user", "See.", (image,), []),
                ("assistant", "Wait.", (), [("look", "Seen.", 5)]),
                ("assistant", "Done.", (), [("look", "Seen.", 0)]),
            ],
            "the messages",
        )
        for backward, wanted in (False, [items[:2], items[2:]]), (True, [items[1:], items[:1]]):
            first = await host.conversations.messages("s", limit=2, backward=backward)
            second = await host.conversations.messages("s", limit=2, backward=backward, cursor=first.cursor)
            same([first.items, second.items, second.cursor], [*wanted, None], "the pages")
        same([(await host.conversations.messages("s", limit=n)).items for n in (1, 1000)], [items[:1], items], "pages")
        bad: Any
        for bad in {"limit": 0}, {"limit": 1001}, {"limit": "2"}, {"cursor": "?"}, {"cursor": 2}:
            with refused("invalid_cursor" if "cursor" in bad else "invalid_input", f"a page with {bad}"):
                await host.conversations.messages("s", **bad)
        await host.sessions.delete("s")
        await rig.say(host, *"abcdef")
        same("".join(await _texts(host)), "aAbBcCdDeEfF", "the messages of a conversation that was made again")
        await host.sessions.close(await host.sessions.create("job", kind="report"))
        for call in host.conversations.get, host.conversations.messages, host.conversations.update:
            for id, code in ("job", "not_a_conversation"), ("none", "session_not_found"):
                with refused(code, f"the id {id}"):
                    await call(id)

    @promises(SHOWN)
    async def test_an_answer_is_whole_and_accepted(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        cut = [ModelResponse(Message("assistant", (text,)), "length") for text in ("N", "Y", "Half")]
        rig.model.script(cut[0], "o.", cut[1], "es.", cut[2], "No.", "No.", "No.")
        await host.agents.invoke("strict", "one", session_id="s")
        await host.agents.invoke("a", "two", session_id="s")
        with refused("invalid_output", "an answer that never passes"):
            await host.agents.invoke("strict", "three", session_id="s")
        same(
            [(m.text, m.cut) for m in (await host.conversations.messages("s")).items],
            [("one", False), ("Yes, gladly.", False), ("two", False), ("Half", True), ("three", False)],
            "the messages",
        )

    @promises(REWOUND)
    async def test_a_rewind_reaches_into_a_summary(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        await rig.say(host, "one", "two")
        await _summarise(host, 2)
        await rig.say(host, "three", "four")
        before = await host.sessions.read("s")
        await host.conversations.rewind("s", await _id_of(host, "FOUR"))
        same((await _texts(host))[-2:], ["THREE", "four"], "the messages after a rewind to an answer")
        await _summarise(host, 6)
        await host.conversations.rewind("s", await _id_of(host, "three"))
        with refused("nothing_to_resume", "a resume of a turn that was rewound"):
            await host.agents.resume("s")
        await rig.say(other := await rig.host(), "edited")
        same(rig.sent, ["Summary.", "two", "TWO", "edited"], "the request after a rewind into the second summary")
        await other.conversations.rewind("s", await _id_of(host, "ONE"))
        await rig.say(host, "more")
        same(rig.sent, ["one", "more"], "the request after a rewind into the first summary")
        same(await _texts(other), ["one", "more", "MORE"], "the messages")
        same(await host.sessions.read("s", 0, len(before)), before, "the log's beginning")
        same(list(await host.sessions.verify("s")), [], "the damage")

    @promises(REWOUND)
    async def test_regenerating_keeps_the_message_and_its_arguments(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        await rig.say(host, "one", request_id="r1")
        call: dict[str, Any] = {"variables": {"who": "Ana"}, "model": "mock/big", "settings": {"temperature": 0.5}}
        await rig.say(host, "two", request_id="r2", client_tools=[{"name": "pick"}], **call)
        first, id = rig.model.requests[-1], await _id_of(host, "two")
        await rig.say(host, "three")
        await _summarise(host, 3)
        await host.conversations.rewind("s", await _id_of(host, "three"))
        rig.model.script("Second.", "Third try.")
        chats = (await rig.host()).conversations
        same((await (await chats.start_regenerate("s", request_id="again")).result()).text, "Second.", "the answer")
        same((await chats.regenerate("s", request_id="again")).text, "Second.", "the answer under one request id")
        async with chats.stream_regenerate("s", request_id="third") as run:
            same("".join([e.text async for e in run if e.type == "text_delta"]), "Third try.", "the streamed answer")
        same((await chats.regenerate("s", request_id="third")).text, "Third try.", "a repeat of the streamed request")
        for name in "model", "messages", "instructions", "tools", "settings":
            same(getattr(rig.model.requests[-1], name), getattr(first, name), f"the request's {name}")
        same(await _texts(host), ["one", "ONE", "two", "Third try."], "the messages")
        same(await _id_of(host, "two"), id, "the message's id")
        same((await host.agents.invoke("a", "one", session_id="s", request_id="r1")).text, "ONE", "an earlier repeat")
        with refused("request_superseded", "a repeat of a request that was rewound"):
            await host.agents.invoke("a", "two", session_id="s", request_id="r2")

    @promises(UNCHANGED)
    async def test_a_rewind_needs_its_own_message_and_a_session_at_rest(self, rig: ConversationsRig) -> None:
        host, other = await rig.host(), await rig.host()
        await rig.say(host, "one")
        await rig.say(host, "one", id="t")
        id = await _id_of(host, "one")
        with refused("message_not_found", "a message of another session"):
            await host.conversations.rewind("t", id)
        with refused("session_not_found", "a session of another scope"):
            await host.conversations.rewind("s", id, scope="other")
        with refused("unknown_agent", "a regeneration by no agent"):
            await host.conversations.regenerate("s", agent="nobody")
        run, go = await rig.held_turn(host)
        for chats in host.conversations, other.conversations:
            with refused("session_busy", "a rewind into a running turn"):
                await chats.rewind("s", id)
            with refused("session_busy", "a regeneration of a running turn"):
                await chats.regenerate("s")
        go.set()
        await run.result()
        rig.model.script(rig.model.call("pick"))
        await host.agents.invoke("a", "ask", session_id="s", client_tools=[{"name": "pick"}])
        with refused("session_waiting", "a rewind into a waiting turn"):
            await host.conversations.rewind("s", id)
        same(await _texts(host), ["one", "ONE", "slow", "LATE", "ask", ""], "the messages")
        same(await _texts(host, "t"), ["one", "ONE"], "the other session's messages")

    @promises(SHOWN)
    async def test_an_imported_history_goes_on(self, rig: ConversationsRig) -> None:
        host, url = await rig.host(), "https://example.com/a.png"
        parts = [{"type": "text", "text": "See."}, {"type": "image_url", "image_url": {"url": url}}]
        history: list[Any] = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "A cat."},
            Message("assistant", ("It is a cat.",)),
        ]
        same((await host.conversations.create("s", messages=history)).title, "See.", "the title")
        asked, answer = (await host.conversations.messages("s")).items
        same((asked.files, answer.text, answer.tool_calls[0].result), ((Image(url),), "It is a cat.", "A cat."), "them")
        await rig.say(host, "next")
        same(rig.sent, ["Be brief.", "See.", "", "A cat.", "It is a cat.", "next"], "the request")
        await host.conversations.rewind("s", await _id_of(host, "next"))
        with refused("agent_required", "a regeneration of an imported message by no agent"):
            await host.conversations.regenerate("s")
        rig.model.script("A dog.")
        await host.conversations.regenerate("s", agent="a")
        same(
            (rig.sent, await _texts(host)), (["Be brief.", "See."], ["See.", "A dog."]), "the request and the messages"
        )

    @promises(SHOWN)
    async def test_an_import_takes_every_form_and_passes_the_hooks(self, rig: ConversationsRig) -> None:
        host, url, text = await rig.host(), "https://example.com/a.png", "data:text/plain;base64,aGk="
        bare, named = File.from_base64(text), File.from_base64(text, name="a.txt")
        forms: list[tuple[Any, Image | File]] = [
            *((form, Image(url)) for form in (Image(url), {"image_url": url}, {"image": url}, {"url": url})),
            *((form, named) for form in (named, {"file": {"file_data": text, "filename": "a.txt"}})),
            *((form, bare) for form in ({"file_data": text}, {"url": text}, {"data": text})),
            ({"data": "aGk=", "media_type": "text/csv", "name": "b"}, File.from_bytes(b"hi", "text/csv", "b")),
            ({"input_audio": {"data": WAV, "format": "wav"}}, File.from_base64(WAV, "audio/wav")),
        ]

        @host.hooks.add
        async def prepare_turn(turn: Any) -> None:
            turn.context[:] = [(tag, text.replace("secret", turn.run.scope)) for tag, text in turn.context]
            turn.input = [named if part.name == "secret" else part for part in turn.input]

        texts = [{"type": kind, "text": "secret"} for kind in ("text", "input_text", "output_text")]
        calls = [{"id": "1", "name": "look", "arguments": {"é": "secret"}}, {"id": "2", "name": "look"}, CALL]
        history: list[Any] = [
            *({"role": "developer", "content": "A note."}, Message("user", ("A note.",), "skills")),
            {"role": "user", "content": [*(form for form, _ in forms), "secret"]},
            {"role": "assistant", "content": [*texts, {"refusal": "!"}], "tool_calls": calls},
            {"role": "tool", "call_id": "1", "content": ["secret", File.from_base64(text, name="secret")]},
            *({"role": "tool", "call_id": "2", "is_error": True}, Message("tool", ("3",), call_id="c1", is_error=True)),
            Message("assistant", ("On.",), tool_calls=(ToolCall("look", "[4]", "4"),)),
            *(Message("tool", ("4",), call_id="4"), {"role": "assistant", "refusal": "No."}),
        ]
        await host.conversations.create("s", scope="ana", messages=history)
        asked, *answers = (await host.conversations.messages("s", scope="ana")).items
        same((asked.text, asked.files), ("ana", tuple(file for _, file in forms)), "the user's message")
        same([answer.text for answer in answers], ["anaanaana!", "On.", "No."], "the answers")
        found = [(c.name, json.loads(c.arguments), c.result, c.is_error) for each in answers for c in each.tool_calls]
        wanted = [({"é": "ana"}, "ana", False), ({}, "", True), ({"at": 1}, "3", True), ([4], "4", False)]
        same(found, [("look", *call) for call in wanted], "the calls")
        for file in asked.files[4], *answers[0].tool_calls[0].files:
            assert file == named and isinstance(file, File) and await file.read() == b"hi", f"the bytes of {file}"
        await host.conversations.rewind("s", answers[1].id, scope="ana")
        same(len((await host.conversations.messages("s", scope="ana")).items), 2, "the messages after a rewind")

    @promises(UNCHANGED)
    async def test_a_bad_import_stores_nothing(self, rig: ConversationsRig) -> None:
        host = await rig.host()
        said, asks = {"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [CALL]}
        result = {"role": "tool", "tool_call_id": "c1", "content": "Seen."}
        bad: Any
        for bad in (
            [said, asks],
            [said, result],
            [said, asks, said, result],
            [said, asks, result, result],
            [said, {**asks, "tool_calls": [CALL, CALL]}, result],
            [said, {"role": "robot", "content": "Hi"}],
            [{"role": "user", "content": " "}],
            [{"role": "user", "content": [{"image": "file:///a.png"}]}],
            *(["Hi"], "Hi", "", [{**said, "content": [7]}], [{**said, "tool_calls": [CALL]}]),
            *([{**said, "function_call": CALL}], [{"role": "assistant", "content": [{"url": "https://example.com"}]}]),
            *([{**asks, "tool_calls": calls}, result] for calls in (7, [7], [{"id": "c1"}], [{**CALL, "function": 7}])),
            *([{**asks, "tool_calls": [{**CALL, "id": id}]}, {**result, "tool_call_id": id}] for id in ("", 7)),
            *([{**asks, "tool_calls": [{"id": "c1", "name": "n", "arguments": a}]}, result] for a in ({1}, [1e999])),
        ):
            with refused("invalid_history", f"the history {bad}"):
                await host.conversations.create("s", messages=bad)
        with refused("event_too_large", "a message that the log cannot hold"):
            await host.conversations.create("s", scope="ana", messages=[said, {**said, "content": "x" * 2**25}])
        same([id async for id in host.sessions.ids(scope=ALL_SCOPES)], [], "the sessions")
        await host.conversations.create("s")
        with refused("session_exists", "an import under an id that is taken"):
            await host.conversations.create("s", messages=[said])
        racers = [host.conversations.create("t", messages=[said]) for _ in range(2)]
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        same(sorted(getattr(each, "code", "") for each in outcomes), ["", "session_exists"], "two imports at once")
        with refused("nothing_to_regenerate", "a regeneration with no message"):
            await host.conversations.regenerate("s")
        same(await _texts(host), [], "the messages")
