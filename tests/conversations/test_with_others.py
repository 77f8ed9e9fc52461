"""Rewinds and imports, as the other services and plugins meet them."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from par_host import File, Host, ParError, Replace, SearchSessions
from par_host.testing import Recording, ScriptedModel, rerun
from par_host.testing.contract import service_of
from support.postgres import postgres_dsn

pytestmark = pytest.mark.usefixtures("empty_directory")
STORED = Path(__file__).parents[1] / "formats" / "rewound_v2" / "chat.jsonl"
HI = {"role": "user", "content": "Hi"}


def open_host(model, agent=None, **tree):
    tree = {"services": {"session_storage": {"use": "memory"}}, **tree}
    agents = {"a": {"model": "mock/m", **(agent or {})}}
    return Host.from_dict({"agents": agents, **tree}, instances={"providers.mock": model})


async def say(host, *texts, **arguments):
    for text in texts:
        await host.agents.invoke("a", text, session_id="s", **arguments)


async def texts(host, id="s"):
    return [message.text for message in (await host.conversations.messages(id)).items]


async def rewind(host, at):
    await host.conversations.rewind("s", (await host.conversations.messages("s")).items[at].id)


@pytest.mark.parametrize("index", ["sqlite", "scan", pytest.param("postgres", marks=pytest.mark.real)])
async def test_search_and_titles_forget_what_was_rewound(index):
    query = {"use": index} | ({"dsn": postgres_dsn()} if index == "postgres" else {})
    services = {"session_storage": {"use": "memory"}, "session_query": query}
    async with open_host(ScriptedModel("pear", "plum", "fig", "fig"), services=services) as host:

        async def found(word):
            return [hit.seq for hit in (await host.session_query.query(SearchSessions(word))).items]

        await say(host, "apple", "cherry")
        await host.conversations.update("s", title="Orchard")
        assert await found("cherry")
        async with host.sessions.exclusive("s") as session:  # It is searched before the index has the rewind.
            session.append("session/rewound", {"to": session.turn.start})
            assert not await found("cherry")
        assert (await found("plum"), await found("apple"), bool(await found("orchard"))) == ([], [1], True)
        await rewind(host, 0)
        await say(host, "green apple")
        assert not await found("pear") and (await found("apple"))[0] > 10
        assert (await host.conversations.update("s", title="")).title == "green apple"


async def test_a_regenerated_turn_has_the_skill_and_the_context_of_the_first():
    Path("skills/tea").mkdir(parents=True)
    Path("skills/tea/SKILL.md").write_text(
        "---\nname: tea\ndescription: Tea.\ntrigger: Keyword [oolong]\n---\nSteep it."
    )
    model = ScriptedModel("One.", "Two.", "Three.", "Four.")
    async with open_host(model, plugins={"skills": {"paths": ["skills"]}}) as host:

        @host.hooks.add
        async def prepare_turn(turn):
            turn.context.append(("notes", f"Note {len(model.requests)}."))
            turn.input = ["> ", *turn.input]

        await say(host, "oolong", "coffee")
        await rewind(host, 2)
        await host.conversations.regenerate("s")
        await rewind(host, 0)
        await say(host, "coffee")
    first, _, again, edited = model.requests
    assert "Steep it." in first.instructions and (again.instructions, again.messages) == (
        first.instructions,
        first.messages,
    )
    assert "Steep it." not in edited.instructions and [m.text for m in edited.messages] == ["Note 3.", "> coffee"]


async def test_an_import_is_masked_and_its_message_passes_the_guardrails():
    model, mail = ScriptedModel("Done."), "ana@example.com"
    agent = {"input_guardrails": [lambda text: "bomb" not in text and text.replace("Hi", "Hello")]}
    async with open_host(model, agent, plugins={"pii_mask": {}}) as host:
        asks = {"role": "assistant", "tool_calls": [{"id": "c", "name": "mail", "arguments": {"to": mail}}]}
        history = [{**HI, "content": ["To", mail]}, asks, {"role": "tool", "call_id": "c", "content": mail}, HI]
        await host.conversations.create("s", messages=history)
        assert mail not in "".join([line async for line in host.sessions.export("s")])
        await host.conversations.regenerate("s")
        assert model.requests[0].messages[-1].text == "Hello"
        await host.conversations.create(
            "t", messages=[{**HI, "content": "bomb"}, {"role": "assistant", "content": "No"}]
        )
        with pytest.raises(ParError, match="guardrail"):
            await host.conversations.regenerate("t")
        assert await texts(host, "t") == ["bomb", "No"]


@pytest.mark.parametrize("by_regenerating", [False, True])
async def test_an_import_is_no_way_round_the_guardrails(by_regenerating):
    agent = {"input_guardrails": [lambda text: "bomb" not in text and text.replace("Hi", "Hello")]}
    async with open_host(model := ScriptedModel("One.", "Two."), agent) as host:
        await host.conversations.create("s", messages=[{**HI, "content": "bomb"}, HI, {**HI, "content": "Go on."}])
        await (host.conversations.regenerate("s") if by_regenerating else say(host, "Well?"))
        await host.conversations.regenerate("s")
        for request in model.requests:
            assert [m.text for m in request.messages[:3]] == ["(a message that was refused)", "Hello", "Go on."]


async def test_listing_and_reading_load_no_bytes(monkeypatch):
    file = File.from_bytes(b"word " * 100_000, name="words.txt")
    async with open_host(ScriptedModel("One.", "Two.")) as host:
        await say(host, ["Read.", file])
        await host.conversations.regenerate("s")
        storage, sizes = service_of(host, "session_storage"), []

        async def read(*arguments, inner=storage.read):
            sizes.extend(map(len, records := await inner(*arguments)))
            return records

        monkeypatch.setattr(storage, "read", read)
        assert [info.title for info in (await host.conversations.list()).items] == ["Read."]
        [stored] = (await host.conversations.messages("s")).items[0].files
        assert stored == file and max(sizes) < 1000
        assert await stored.read() == file.data and max(sizes) > 100_000


async def test_a_regenerated_answer_keeps_its_sources():
    Path("trains.txt").write_text("Trains leave at nine.")
    async with open_host(ScriptedModel("One.", "Two."), plugins={"documents": {"inject": True}}) as host:
        documents = host.get("documents")
        assert [each.status async for each in documents.ingest("trains.txt")] == ["added"]
        await say(host, "trains")
        await host.conversations.regenerate("s")
        assert [each.source for each in await documents.sources("s")] == ["trains.txt"]
        await rewind(host, 0)
        assert not await documents.sources("s")


async def test_a_rewind_reaches_through_any_number_of_summaries():
    async with open_host(model := ScriptedModel("Done.")) as host:
        async with host.sessions.exclusive("s", create=True) as session:
            for number in range(1100):
                said = session.append("user/message", {"content": str(number)}, "append")
                span = Replace(session.surface.seqs[0], said.seq)
                session.append("user/message", {"content": f"To {number}.", "source": "compaction"}, span)
        await rewind(host, 2)
        await host.conversations.regenerate("s")
        assert [message.text for message in model.requests[0].messages] == ["To 0.", "1"]


async def test_a_regeneration_needs_the_deps_again_and_a_failed_one_keeps_the_message():
    async with open_host(ScriptedModel("One.", ParError("Down."), "Two.")) as host:
        await say(host, "Hi", deps="db")
        with pytest.raises(ParError, match="had deps"):
            await host.conversations.regenerate("s")
        assert await texts(host) == ["Hi", "One."]
        with pytest.raises(ParError, match="Down"):
            await host.conversations.regenerate("s", deps="db")
        assert await texts(host) == ["Hi"]
        await host.agents.resume("s", deps="db")
        assert await texts(host) == ["Hi", "Two."]


async def test_a_rewound_turn_is_neither_followed_nor_taken_up_by_a_worker():
    async with open_host(ScriptedModel()) as host:
        async with host.sessions.exclusive("s", create=True) as session:
            session.append("turn/start", {"agent": "a"})
            session.append("user/message", {"content": "Hi"}, "append")
            session.append("turn/end", {"status": "interrupted"}, status="interrupted", wake_at=1)
        await rewind(host, 0)
        assert not await host.sessions.due()
        with pytest.raises(ParError, match="has no turn"):
            await host.agents.attach("s")


async def summarised_and_rewound(host):
    await say(host, "one", "two", "three")
    async with host.sessions.exclusive("s") as session:
        span = Replace(session.surface.seqs[0], session.surface.seqs[4])
        session.append("user/message", {"content": "Summary.", "source": "compaction"}, span)
    await rewind(host, 4)
    await host.conversations.regenerate("s", request_id="again")
    await host.conversations.update("s", title="Counting", metadata={"pinned": True})


async def test_a_checkpoint_and_a_salvage_keep_what_a_rewind_brought_back():
    model = ScriptedModel("ONE", "TWO", "THREE", "Anew.", "FOUR")
    services = {"session_storage": {"use": "jsonl", "path": "logs"}, "sessions": {"warm_sessions": 0}}
    async with open_host(model, services=services) as host:
        await summarised_and_rewound(host)
        async with host.sessions.exclusive("s") as session:
            for _ in range(300):
                session.append("test/filler", {})
        await say(host, "four")
        assert [m.text for m in model.requests[-1].messages] == ["one", "ONE", "two", "Anew.", "four"]
        assert not await host.sessions.verify("s")
    [path] = Path("logs").rglob("*.session.jsonl")
    assert '"rewinds"' in path.read_text()
    path.write_text(path.read_text().replace('"request/header"', '"request/heater"', 1))
    async with open_host(model, services=services) as host:
        await host.sessions.salvage("s", "saved")
        assert await texts(host, "saved") == ["one", "ONE", "two", "Anew.", "four", "FOUR"]


async def test_a_stored_rewind_opens_and_goes_on():
    lines = STORED.read_text().splitlines()
    assert {(e["type"], e["v"]) for e in map(json.loads, lines) if "v" in e} == {("session/rewound", 2)}
    async with open_host(model := ScriptedModel("FOUR")) as host:
        await host.sessions.import_(lines)
        assert [line async for line in host.sessions.export("s")][1:] == lines[1:]
        assert [info.title for info in (await host.conversations.list(metadata={"pinned": True})).items] == ["Counting"]
        assert (await host.conversations.regenerate("s", request_id="again")).text == "Anew."
        await say(host, "four")
        assert [m.text for m in model.requests[0].messages] == ["one", "ONE", "two", "Anew.", "four"]


async def test_a_replay_follows_rewinds_and_regenerations():
    Path("compose.toml").write_text('[providers.mock]\n[agents.a]\nmodel = "mock/m"\n')
    recording, files = await Recording.exported(STORED), [Path("compose.toml")]
    report = await rerun(recording, files, {})
    assert (report.requests, report.matched, report.difference) == (4, 4, None)


STUCK = """
import asyncio, json, sys, par_host
from par_host.testing import ScriptedModel
async def stuck(request):
    await host.sessions.flush(request.run.session)
    print("asked", flush=True)
    await asyncio.sleep(100)
async def main():
    global host
    instances = {"providers.mock": ScriptedModel(stuck)}
    async with par_host.Host.from_dict(json.loads(sys.argv[1]), instances=instances) as host:
        await host.conversations.regenerate("s")
asyncio.run(main())
"""


@pytest.mark.real
@pytest.mark.parametrize("signals", [True, False])
async def test_another_process_takes_a_title_and_dies_while_it_regenerates(signals):
    services = {} if signals else {"signals": {"enabled": False}}
    async with open_host(ScriptedModel("One.", "Two."), services=services) as host:
        await say(host, "Hi")
        tree = json.dumps({"agents": {"a": {"model": "mock/m"}}, "services": services})
        other = await asyncio.create_subprocess_exec(sys.executable, "-c", STUCK, tree, stdout=asyncio.subprocess.PIPE)
        try:
            assert await other.stdout.readline() == b"asked\n"
            info = await host.conversations.update("s", title="Busy")
            assert (info.title, info.status) == ("Busy", "running")
        finally:
            other.kill()
            await other.communicate()
        assert await texts(host) == ["Hi"]
        assert (await host.conversations.regenerate("s")).text == "Two."
        assert await texts(host) == ["Hi", "Two."]
        assert [event.type for event in await host.sessions.read("s")].count("session/title") == 1


@pytest.mark.parametrize("index", ["sqlite", "scan", pytest.param("postgres", marks=pytest.mark.real)])
async def test_search_finds_only_answers_that_the_validator_passed(index):
    query = {"use": index} | ({"dsn": postgres_dsn()} if index == "postgres" else {})
    services = {"session_storage": {"use": "memory"}, "session_query": query}
    verdicts = {"pear": False, "plum": "prune", "fig": False, "date": False, "lime": True}
    agent = {"output_validator": lambda text: verdicts[text], "output_retries": 1}
    async with open_host(ScriptedModel("lime", "pear", "plum", "fig", "date"), agent, services=services) as host:

        async def found():
            words = [*verdicts, "prune"]
            return [word for word in words if (await host.session_query.query(SearchSessions(word))).items]

        await say(host, "One", "Two")
        with pytest.raises(ParError):
            await say(host, "Three")
        assert await found() == ["lime", "prune"]
        verdicts["date"] = True
        await host.agents.resume("s")
        assert await found() == ["date", "lime", "prune"]
        assert await texts(host) == ["One", "lime", "Two", "prune", "Three", "date"]
